"""Read Zarr stores of versions 2 and 3.

Start with `source.ZarrSource`. `metadata` describes an array, and `arrays` puts its regions together from chunks.
`chunk_files` knows which files an array has, and `shards` finds the chunks in one. `codecs` decodes them, through
`compression` or else zarr-python.

zarr-python parses metadata and decodes bytes that it is given. It never sees a path, and leaves no thread behind.
"""
