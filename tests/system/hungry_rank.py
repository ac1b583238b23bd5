"""A rank that takes whatever it is allowed: deep read-ahead of large batches, which it also caches.

    python hungry_rank.py FOLDER          one rank, placed by its launcher's variables
    python hungry_rank.py FOLDER RANKS    starts so many, as mp.spawn does

Each writes a line once it has read its batches, and holds its memory until its input ends.
"""

import multiprocessing
import os
import sys
from itertools import islice

import loaderd as ld

ROW_BYTES, BATCH_SIZE, BATCHES = 2**20, 8, 8


def train(folder, **place):
    data = ld.dataset(x=ld.h5("zeros.h5", "x").rows(), root=folder)
    with ld.Loader(data, BATCH_SIZE, output="x", framework="numpy", prefetch_factor=16, **place) as loader:
        rows = sum(len(batch) for batch in islice(loader, BATCHES))
        os.write(1, b"%d\n" % rows)
        os.read(0, 1)


def train_spawned(folder, barrier, **place):
    barrier.wait()  # where a script would call init_process_group
    train(folder, **place)


if __name__ == "__main__" and len(sys.argv) == 2:
    train(sys.argv[1], distributed=True)
elif __name__ == "__main__":
    context, ranks = multiprocessing.get_context("spawn"), int(sys.argv[2])
    arguments = sys.argv[1], context.Barrier(ranks)
    for rank in range(ranks):
        context.Process(target=train_spawned, args=arguments, kwargs={"rank": rank, "world_size": ranks}).start()
    for process in multiprocessing.active_children():
        process.join()
