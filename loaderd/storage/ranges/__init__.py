"""Read all of a batch's byte ranges at once, and those of later batches ahead of time, from any store.

Start with `reader.RangeReader`. Two probes tell it how the storage behaves: `latency_probe` whether its calls wait, and
`cache_probe` whether the data is cached. Where they wait, `prefetch` queues reads for `read_threads`.
`file_list` opens a field's files by number.
"""
