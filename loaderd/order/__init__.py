"""Which sample stands at which position of an epoch, and at which place of a packed row.

Start with `epoch.samples_at`, which builds on the keyed permutation in `permutation`. `mixing` and `weights` draw
samples instead, `buckets` regroups any of these by length, and `packing` fills rows. All are pure functions, and saved
loader states depend on their results, so those must not change.
"""
