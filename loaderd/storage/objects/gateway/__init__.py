"""The process that makes all requests to object stores, for a daemon's workers or for a trainer and its forks.

Start with `server`, which answers their calls. `read_ahead` holds what has been asked for, and `client` fetches it,
with as many requests at once as `concurrency` allows. `listing` divides large folders. `configuration` and `failures`
translate to and from obstore.
"""
