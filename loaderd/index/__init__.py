"""Turn a declaration into an index: flat arrays that say where every sample's values lie.

Start with `model`, which defines the index, and then `build.build_index`. For each part, `build_part` runs these steps:

- `match/` finds the files and keys that each field's `patterns/` name.
- `scan/` opens those files, where that is needed, to locate their values.
- `join/` pairs the fields' values into groups of samples, which `operations` cuts out of them.

`select/` then applies subsets, splits, packing and mixing. `class_codes` numbers the classes of encoded fields across
the parts, and `lengths` and `varying_axes` find the samples' shapes. `fingerprint` identifies the result, `summary`
sums it up for the loader, and `decoded_cache_layout` lays out the decoded cache. `runs` is the run-length arithmetic
that they share.
"""
