"""Fresh processes, clocks and tables."""

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from statistics import median


def afresh(function, *arguments, **keywords):
    """Calls the function in a new process."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments, **keywords).result()


def take_turns(calls, rounds):
    """Makes each of the named calls afresh, once in each round. Returns each name's results."""
    results = [{name: afresh(call) for name, call in calls.items()} for _ in range(rounds)]
    return {name: [result[name] for result in results] for name in calls}


def medians(figures):
    """Of dicts with the same keys."""
    return {name: median(each[name] for each in figures) for name in figures[0]}


def seconds_since(began):
    return time.perf_counter() - began


def show(label, *cells, form="", target=None):
    text = "".join(f"{cell:>16}" if isinstance(cell, str) else f"{cell:>16{form}}" for cell in cells)
    print(f"{label:<52}{text}{f'   target: {target}' if target else ''}", flush=True)


def heading(title, *columns):
    print()
    show(title, *columns)
