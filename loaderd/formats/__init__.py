"""Understand file formats: where a file's arrays lie, and how to decode those that are not plain bytes.

Start with `source.Source`, the interface that each format implements, and `registry`, which lists the formats. `raw`
and `safetensors` are short examples. `opening` opens a file as a Source, and `diagnosis` explains why one failed.

`containers/`, `unpickling/`, `chunks` and `records` serve several formats, and `embedded` opens a file that is
another's value. `csv/` reads a part's table, and is not a Source.
"""
