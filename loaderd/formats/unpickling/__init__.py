"""Read pickles without running them.

`recorder` turns opcodes into inert `nodes`, seeking over array bytes. `meanings`, `arrays` and `tensors` say what the
few known calls stand for, from checked arguments and only when a value is asked for. `walkers` follow keys, and
`tree` serves them to a Source: under trust=True it turns to the real library for the rest.
"""
