"""Open the files below a path, and note what each holds or why it cannot be read.

Start with `survey`, which opens the files that `walk` finds. `values`, `rows`, `tokens` and `sparse` describe their
contents. In a bucket, `sampling` chooses which to open.
"""
