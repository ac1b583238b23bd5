"""What crosses a process boundary, and the means to carry it.

Start with `messages`, which lists every control message and who sends it. `declaration` describes a dataset, `requests`
holds a loader's settings and requests, and `parcel` lays out batches and indexes in shared memory, with `dtypes` as
text. `channel` and `zeromq` are the sockets, and `launch` starts a process with a channel to it.
"""
