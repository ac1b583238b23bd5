"""Make one batch from a request: fetch its samples, run the user's code on them, and collate them.

The same code runs in a worker and, with `num_workers=0`, in the caller. Start at `BatchMaker.make` in `maker`.

positions         turns a request's positions into dataset indices
fetchers          reads the samples of declared and map-style datasets; `iterables` does so for iterables
sample_loop       transforms each sample, and skips those that fail
field_transforms  applies functions to single fields; `vision` fits torchvision's to images
collate           joins samples into a batch, whose arrays `stacking` writes, or `uneven` if they are padded or joined
length_rules      says which fields are padded or joined, and to which shape
structures        arranges a batch's fields
pickling          carries user code's batches and exceptions from a worker to the trainer
seeding           seeds user code's random generators, through `random_state`
batch_stats       collects a batch's statistics
datapipes         shards and seeds torch's DataPipes
user_code         holds the user's objects, and prepares a forked worker to run them
"""
