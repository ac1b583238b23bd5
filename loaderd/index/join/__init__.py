"""Join the entries that each field's patterns matched, and the table's rows, into groups of samples.

Start with `pairing`. `counting` says how many samples each entry holds, `relations` does the joins on integer codes,
and `columns` builds the fields whose values are placeholders or cells of the table. `masks` checks that a mask
will stay on its image.
"""
