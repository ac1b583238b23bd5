"""The parts of `sampling.py`."""
