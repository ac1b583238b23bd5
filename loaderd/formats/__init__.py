"""Understand file formats: where a file's arrays lie, and how to decode those that are not plain bytes.

Start with `source.Source`, the interface that each format implements, and `registry`, which names each format's module.
`raw` and `safetensors` are short examples. `opening` opens a file as a Source, and `embedded` one that is another's
value. `diagnosis` explains why that failed, with what `file_kinds` recognises.

Several formats share `containers/`, `unpickling/`, `chunks`, `records`, `unpacking` and `watched_reads`. `csv/` and
`tables` read a part's table; `csv/` is not a Source.
"""
