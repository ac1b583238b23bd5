"""Map sequences to sequences with a Keras LSTM, from one small .npy file for each sample and field."""

import argparse

import keras

import loaderd as ld

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder")
parser.add_argument("--epochs", type=int, default=5)
args = parser.parse_args()

data = ld.dataset(
    x=ld.npy("x/x_{id}.npy", dtype="float32"),
    y=ld.npy("y/y_{id}.npy", dtype="float32"),
    root=args.folder,
)
train, validation = data.split(0.9)
model = keras.Sequential(
    [
        keras.Input(data[0]["x"].shape),
        keras.layers.LSTM(64, return_sequences=True),
        keras.layers.Dense(data[0]["y"].shape[-1]),
    ]
)
model.compile(keras.optimizers.Adam(0.01), loss="mean_absolute_error")
model.fit(
    ld.keras(train, batch_size=32, shuffle=True, output=("x", "y")),
    validation_data=ld.keras(validation, batch_size=32, output=("x", "y")),
    epochs=args.epochs,
    verbose=2,
)
predictions = model.predict(ld.keras(data, batch_size=32, output="x"), verbose=0)
print(f"predicted {len(predictions)} samples")
