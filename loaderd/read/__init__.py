"""Turn an index and sample numbers into arrays.

Start with `dataset_reader.DatasetReader`, which has a `field_reader.FieldReader` for each field. A field takes one of
three routes:

- `in_place/` reads a whole batch straight into the array that a `sinks.Sink` has allocated.
- `records/` gathers a whole batch of samples that differ in size, such as lines.
- `value_reader` reads one sample at a time. It handles every case, and is the fallback for the others.

All take a batch as `located` holds it. They use `decoder` for values that need their format's library, whose files
`open_sources` keeps open, and `loaderd.storage` for plain bytes. For `value_reader`, `unscanned` opens the files that
the index has not, `embedded_checks` checks encoded values, and `missing` makes what stands in for an absent one.

`resources` holds what a process's readers share, `stores` makes a job's stores, and `cache/` is what the workers share.
`residency` decides how much stays in the page cache, and `limit` stops a bundle that overruns. `amplification` warns of
layouts that shuffle badly, and `staleness` of labels that have changed.

Two modules build on a DatasetReader: `packed_reader` fills packed rows, and `whole_field` reads labels for a split.
"""
