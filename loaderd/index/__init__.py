"""Turn a declaration into an index: flat arrays that say where every sample's values lie.

Start with `model`, which defines the index, and then `build.build_index`. For each part, `build_part` runs these steps:

- `match/` finds the files and keys that each field's `patterns/` name.
- `scan/` opens those files, where that is needed, to locate their values.
- `join/` pairs the fields' values into groups of samples, which `operations` and `crops` cut out of them.

`buckets` finds the object stores to do that in, and `archives` adds where members lie. `class_codes` numbers the
classes of encoded fields across the parts. `select/` then applies subsets, splits, packing and mixing, and `lengths`
and `varying_axes` find the samples' shapes.

`fingerprint` and `identity` hash the result, `summary` sums it up for the loader, and `decoded_cache_layout` lays out
the decoded cache. `runs` is the run-length arithmetic that they share, and `record_numbers` finds a sample's record.
"""
