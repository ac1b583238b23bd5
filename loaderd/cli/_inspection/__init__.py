"""The steps of `loaderd inspect`.

Read them in order. `survey` opens the files that `walk` finds, and `values` and `rows` describe what they hold.
In a bucket, `sampling` chooses which to open.
`series` groups those values with the help of `name_patterns` and `tables`, and `sidecars` adds the texts beside them.
`proposal` writes a declaration as a `snippet` with the help of `fields` and `pictures`, and `report` prints it all.
"""
