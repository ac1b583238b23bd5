"""The steps of `loaderd inspect`.

Read them in order: `survey` opens the files, `series` groups their values with the help of `name_patterns` and
`tables`, `proposal` writes a declaration as a `snippet` with the help of `pictures`, and `report` prints it all.
"""
