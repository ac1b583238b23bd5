"""Work out which of the indexed parts' samples a dataset holds, and in which rows or sources.

Start with `steps`, which evaluates `+`, `subset`, `split`, `pack` and `ld.mix`. `splitting` draws a split's samples by
the columns that `labels` looks up, `packing` lays out packed rows, and `sources` checks a mixture's.
"""
