"""The steps of `loaderd inspect`.

Read them in order. `survey` opens the files that `walk` finds, and `values`, `rows`, `tokens` and `sparse` describe
what they hold. In a bucket, `sampling` chooses which to open.
`file_sets` and `series` group those files and values with the help of `name_patterns`, `partitions` and `tables`, and
`sidecars` adds the texts beside them. `readings` decides what a sample is, along the `sample_axis`.
`proposal` writes the code as a `snippet` with the help of `fields`, `pictures`, `batching`, `left_out` and
`pairing_doubts`.
`trial` runs that code, `verdict` says how it went, and `report` prints it all.
"""
