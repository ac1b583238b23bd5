"""Guess a dataset and its Loader from the series that were found, and say where the guess is in doubt.

Start with `proposal`. `readings` decides what a sample is, along the `sample_axis`. `fields`, `pictures` and `batching`
write the calls, and `left_out` and `pairing_doubts` the comments and doubts.
"""
