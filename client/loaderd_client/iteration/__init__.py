"""Iterate over a Loader, and keep its position.

Start at `LoaderIterator.__next__` in `iterator.py`, which takes batches from the pass in `epoch_pass.py`. What outlives
a pass is in `loader_state.py`, and `state_dict.py` is its saved form.
"""
