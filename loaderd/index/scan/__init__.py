"""Open the files that a field matched, and locate the values in them.

Start with `scanner.scan_files`. `cache` keeps its results between runs.
"""
