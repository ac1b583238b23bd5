"""Turning a filled slot into the arrays or tensors that the user gets, on the host or on a GPU.

Start at `Delivery` in `host.py`. `cuda.py` is the delivery for a GPU, and `pinned.py` that for `pin_memory=True`.
Both go through `cuda_calls.py`. `map_tensors.py` moves a batch that was made in this process.
"""
