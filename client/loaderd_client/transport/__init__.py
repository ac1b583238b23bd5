"""Getting batches from a daemon: the sockets, the ring of shared-memory slots, and reading ahead.

Start at `DaemonFeed.get` in `feed.py`. It waits on the ring (`ring.py`), which sends a `Fill` for each request through
`connection.py`. `bundling.py` decides how many batches share a request.
"""
