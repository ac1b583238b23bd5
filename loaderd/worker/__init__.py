"""Filling one slot: reading, user code and collation, and the processes that do it."""
