"""Reading in the caller's own process, with the workers' code and no daemon.

`feed.py` makes the batches for `num_workers=0`. `dataset.py` serves `len(ds)`, `ds[i]`, `repr(ds)` and `ds.column`.
"""
