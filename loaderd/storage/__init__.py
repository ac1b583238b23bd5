"""Get bytes from wherever the user's files lie. Nothing above this package opens, lists or stats one of them.

The exception is HDF5's library, which opens a local file again by its path.

Start with the three interfaces:

- `store.Store` lists folders and opens files. `registry` chooses one for a path.
- `file.File` is an open file, and `file.Stat` says whether a file is still the same one.
- `ranges.reader.RangeReader` reads all of a batch's byte ranges at once, and ahead of time.

`local/` implements them for Linux file systems, and `objects/` for buckets. `archives/` makes a folder of each tar and
zip file in any store, and `cache/` keeps copies of its files on a local disk.

The rest serves any store. `open_files` keeps files open, `confinement` holds a shared daemon's workers to its roots,
`concurrent_calls` overlaps slow listings, `byte_runs` copies many ranges at once, and `traffic` counts requests.
"""
