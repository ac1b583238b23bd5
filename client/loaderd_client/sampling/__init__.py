"""Which batches this rank asks for, and in what order. No data is read here.

Start at `plans.py`, which turns an epoch into requests. They wait in the queue of `request_queue.py`.
"""
