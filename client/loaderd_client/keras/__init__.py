"""`ld.keras`, which feeds Keras from a loader.

Start at `factory.py`, which checks the arguments. `py_dataset.py` is the object that Keras gets, and imports Keras.
`sources.py` adapts generators and PyDatasets, and `stream.py` cuts a source without a length into epochs.
"""
