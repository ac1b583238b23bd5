"""The parts of compare.py. The smaller benchmarks borrow its data and its meters."""
