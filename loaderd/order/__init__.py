"""Shuffling: which sample stands at which position of an epoch.

Start with `epoch.samples_at`, which builds on the keyed permutation in `permutation`. These are pure functions, and
saved loader states depend on their results, so those must not change.
"""
