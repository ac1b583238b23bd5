"""The store for Linux file systems: descriptors, direct reads, memory maps, and what stays in the page cache.

Start with `store` and `file`. `range_reader` chooses among the ways to read a batch: `mapped` gathers from memory maps,
and `direct` reads past the page cache, through the kernel's queue in `aio`. `page_cache` decides which stripes do that.
"""
