"""`ld.keras`, which feeds Keras from a loader.

Start at `factory.py`, which checks the arguments. `py_dataset.py` is the object that Keras gets, and imports Keras.
`sources.py` adapts generators and PyDatasets, and `stream.py` cuts a source without a length into epochs.
`own_place.py` and `stale_copy.py` notice sources that a worker's copy would get wrong, from what `reach.py` finds.
"""
