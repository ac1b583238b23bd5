"""Match patterns with placeholders against a tree of names: folders, or the keys inside a file.

Start with `syntax.Pattern`. `walker` matches patterns against one of the `namespaces`, and `name_search` narrows down
long listings for it.
"""
