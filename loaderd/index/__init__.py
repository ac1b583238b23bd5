"""From a declaration to a sample table: patterns, scans and their cache, joins and selections."""
