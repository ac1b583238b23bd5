"""Which batches this rank asks for, and in what order. No data is read here.

Start at `plans.py`, which turns an epoch into requests. They wait in the queue of `request_queue.py`.
`dataset_epoch.py` calls an iterable's `set_epoch`, and `self_sharding.py` guesses whether it minds its rank.
"""
