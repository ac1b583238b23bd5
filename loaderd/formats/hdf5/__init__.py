"""Read HDF5 files.

Start with `source.Hdf5Source`. `chunks` decodes the common kinds of chunk, `chunk_ranges` finds chunks for prefetching,
and `links` checks the other files that a file refers to.
"""
