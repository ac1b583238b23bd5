"""The worker processes: how they are forked, what they do with the daemon's messages, and how they end.

Start at `Worker.run` in `process`. The batches themselves are made by `loaderd.batch`.

fork_server   forks and reaps workers for the daemon
process       takes tasks, maps their slots, and answers
slot_filling  makes a task's batches in its slot
indexer       builds a dataset's index, with `scan_pool` to scan its files in parallel
parent_death  ends a worker with its parent
memory_growth tells when a worker has leaked too much
"""
