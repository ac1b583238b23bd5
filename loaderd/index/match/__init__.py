"""Find the files and keys that each field's patterns name.

Start with `fields.match_fields`. For each field it builds a `query.FieldQuery`, finds its files (`paths`) and the
values in them (`keys`), and returns `entries.Entries`. `table` holds the rows that fill placeholders.

`records` joins the files' lists of records, and `named_rows` makes a placeholder of rows' numbers. `aliases` warns of
files that are matched twice, and `near_misses` of those that are passed over.
"""
