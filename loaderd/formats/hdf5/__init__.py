"""Read HDF5 files.

Start with `source.Hdf5Source`. `files` opens a file, `links` walks to a key, and `datasets` reads what is stored there:
through `chunks`, `virtual`, `external` or h5py. `conventions` knows what netCDF, MATLAB and others mean by it, and
`chunk_ranges` finds chunks for prefetching. `dimensions` and `superblock` notice rows that HDF5 leaves out.
`selections` copies the elements that a virtual dataset maps.

HDF5 is never left to open a file that another one names, since it reads zeros where that fails. `dependencies` does.
"""
