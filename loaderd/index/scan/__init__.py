"""Open the files that a field matched, and locate the values in them.

Start with `cached_scans.scan_files`. `scanner` scans one file, `cache` keeps where its values lie between runs, and
`shared_scans` lets ranks that start together scan once. `records` is what a scan keeps of a list of records.
"""
