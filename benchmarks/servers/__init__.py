"""Servers on loopback that stand in for a cloud, for `buckets.py` and for the tests in tests/stores.

`s3.py` is a real S3 server and `website.py` a plain HTTP one. `proxy.py` goes in front of either, to delay, break and
count requests. Each runs in a process of its own, so its user may fork.
"""
