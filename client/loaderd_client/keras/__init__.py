"""`ld.keras`, which feeds Keras from a loader.

Start at `adapter.py`, which checks the arguments. `py_dataset.py` is the object that Keras gets, and imports Keras.
"""
