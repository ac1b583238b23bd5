"""Group the surveyed files and values by the patterns that their names follow.

Start with `file_sets` for paths and `series` for keys. Both rest on `name_patterns`. `partitions` knows Hive's folders,
`tables` finds the files that a CSV table names, and `sidecars` the texts that lie beside the samples.
"""
