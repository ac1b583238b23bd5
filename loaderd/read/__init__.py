"""Turn an index and sample numbers into arrays.

Start with `dataset_reader.DatasetReader`, which has a `field_reader.FieldReader` for each field. A field takes one of
three routes:

- `in_place/` reads a whole batch straight into the array that a `sinks.Sink` has allocated.
- `records/` gathers a whole batch of samples that differ in size, such as lines.
- `value_reader` reads one sample at a time. It handles every case, and is the fallback for the others.

All use `decoder` for values that need their format's library, and `loaderd.storage` for plain bytes. `unscanned` opens
the files that the index has not. `resources` holds what a process's readers share, and `cache/` what the workers share.
`residency` decides how much stays in the page cache, `amplification` warns of layouts that shuffle badly, and `limit`
stops a bundle that overruns. `packed_reader` fills packed rows with a DatasetReader's samples.
"""
