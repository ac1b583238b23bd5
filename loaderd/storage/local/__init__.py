"""The store for Linux file systems: descriptors, direct reads, memory maps, and what stays in the page cache.

Start with `store` and `file`. `range_reader` chooses among the ways to read a batch, which the others provide.
"""
