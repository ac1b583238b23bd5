"""The shared memory in which workers keep data for each other.

Start with `decoded`, which keeps decoded arrays from one epoch to the next. `pictures` is its part for images
of unknown size. `shuffle_buffer` holds the blocks that block order is mixing, for data that no cache keeps, in a
`block_cache` for each field.
"""
