"""Read a field of a whole batch straight into its final place, where every sample is one run of bytes.

These readers only ever say "done" or "not by this route". Whatever is odd or broken is left to `ValueReader`,
which gets the value or explains why there is none.

Start with `base.InPlaceReader`. `byte_ranges` reads what the index has located, `whole_files` reads unscanned files
that hold one sample each, and `decoded_rows` reads rows that a library must decode.
"""
