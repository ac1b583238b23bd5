"""What crosses a process boundary, and the sockets that carry it.

Start with `messages`, which lists every control message and who sends it. `requests` holds a loader's settings and
requests. `declaration` describes a dataset, with the help of `cells` for its table, `urls` for its root and
`pillow_settings` for its images. `parcel` lays out batches and indexes in shared memory, with `dtypes` as text.
`channel` and `zeromq` are the sockets, and `launch` starts a process with a channel to it.
"""
