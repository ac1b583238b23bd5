"""Read from S3, GCS, Azure and plain HTTP.

Start with `store.ObjectStore`. Its `catalog` fixes the version of every object, and each read asks for that version.
`file` is an open object, and `range_reader` hands on a whole batch's ranges.

obstore hangs in a process that is forked after any request, whoever made it. Trainers, indexers and the workers for
user code all fork or are forked, so none of them calls it. A clean process does, the `gateway`, which they reach
through a `connection`. It also holds what they have prefetched, as the kernel does for local files. `link` is
one socket to it, and `wire` defines the frames on that.
"""
