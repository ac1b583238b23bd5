"""Reach the bytes inside zip archives and compressed files, for the formats that are stored in them.

Start with `blobs.Blob`, a lazily read run of bytes. `zip_archive` and `compression` both return blobs.
"""
