"""A Keras generator over small .npy files."""

import random
import sys
from pathlib import Path

import keras
import numpy as np

import loaderd as ld

BATCH_SIZE = 64
paths = sorted(Path(sys.argv[1]).glob("x/*.npy"))


def generate():
    while True:
        random.shuffle(paths)
        for start in range(0, len(paths) - BATCH_SIZE + 1, BATCH_SIZE):
            chosen = paths[start : start + BATCH_SIZE]
            x = np.stack([np.load(path) for path in chosen])
            y = np.stack([np.load(path.parent.parent / "y" / path.name.replace("x_", "y_")) for path in chosen])
            yield x, y


x, y = next(generate())
model = keras.Sequential(
    [keras.Input(x.shape[1:]), keras.layers.GlobalAveragePooling1D(), keras.layers.Dense(y.shape[1])]
)
model.compile("adam", "mse")
model.fit(ld.watch(generate()), steps_per_epoch=len(paths) // BATCH_SIZE, epochs=1000, shuffle=False, verbose=0)
