"""Join the entries that each field's patterns matched, and the table's rows, into groups of samples.

Start with `pairing`. `counting` says how many samples each entry holds, `relations` does the joins on integer codes,
and `columns` builds the fields whose values are placeholders or cells of the table.

Three modules look for mistakes: `masks` for a mask that would not stay on its image, `companions` for a file that was
taken for a sample of its own, and `missing_shape` for a `missing=` that has no shape to fill.
"""
