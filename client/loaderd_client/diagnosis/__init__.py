"""Find out why a training loop is slow. A Loader and `ld.watch` both do it with this code.

Start at `recorder.py`, which adds up a loop's timings into `Stats`. Now and then it takes a snapshot of them and of the
kernel's counters (`process_tree.py`), and `monitor.py` warns of what three rules find in those (`history.py`):
`step_growth.py`, `leaks.py` and `waiting.py`. The rules only compute.
"""
