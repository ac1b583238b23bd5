"""The part of loaderd that runs in the trainer. Import its public names from `loaderd`.

`dataset.py`, `fields.py` and `field_operations.py` declare data, and `loader.py` is the Loader.

To follow a batch, start in `iteration/`. A pass there takes the next request from a queue (`sampling/`), and gets its
batch from a daemon (`transport/`) or from this process (`in_process/`), as arrays or tensors (`devices/`). `keras/` and
`exporting/` build on the Loader. `diagnosis/` finds out why a loop is slow, and `watching/` does so for other loaders.
"""
