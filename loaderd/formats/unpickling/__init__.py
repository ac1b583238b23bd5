"""Read pickles without running them.

Start with `recorder`, which turns opcodes into inert `nodes`, seeking over array bytes. `known_calls`, `arrays` and
`tensors` interpret the few known calls, from checked arguments and only when a value is asked for. `walkers` follow
keys, and `list_to_array` makes arrays of lists of scalars. `source` serves the keys to a Source: under trust=True it
turns to the real library for the rest.
"""
