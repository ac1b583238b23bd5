"""Which batches this rank asks for, and in what order. No data is read here.

Start at `plan.py`: a plan turns an epoch into requests, which wait in the queue of `request_queue.py`. `own_order.py`
chooses between `sharded_plan.py` and `bucket_plan.py`, and `user_plans.py` follows a sampler or an iterable.
`dataset_epoch.py` calls an iterable's `set_epoch`, and `self_sharding.py` guesses whether it minds its rank.
`early_draws.py` tells whether a sampler may be read ahead, and `sampler_view.py` is the default `loader.sampler`.
"""
