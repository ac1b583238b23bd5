"""Open the files that a field matched, and locate the values in them.

Start with `cached_scans.scan_files`. `scanner` scans one file, and `cache` keeps where its values lie between runs.
"""
