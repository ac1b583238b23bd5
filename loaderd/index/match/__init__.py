"""Find the files and keys that each field's patterns name.

Start with `fields.match_fields`. For each field it builds a `query.FieldQuery`, finds its files (`paths`) and the
values in them (`keys`), and returns `entries.Entries`. `table` holds the rows that fill placeholders.
"""
