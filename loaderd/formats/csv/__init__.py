"""Read a CSV table as people, spreadsheets and corpora save it.

Start with `table`. `header` finds its separator and names, `quoting` what its marks mean, and `rows` its rows.
"""
