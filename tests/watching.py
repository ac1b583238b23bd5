"""See and disturb what workers do. A Loader with user code forks them from the test, patches included."""

import os
from contextlib import suppress

import loaderd as ld

# A worker_init_fn leaves the route as it is in a daemon's own workers. A transform needs each sample apart.
ROUTES = {"in place": {"worker_init_fn": lambda _: None}, "by sample": {"transform": lambda sample: sample}}


def forked_loader(route, data, batch_size, shuffle, **keywords):
    keywords = {"framework": "numpy", "num_workers": 2, "seed": 3} | ROUTES[route] | keywords
    return ld.Loader(data, batch_size, shuffle, **keywords)


class Notes:
    """Lines that any process may add."""

    def __init__(self, path):
        self._path = path
        path.touch()

    def add(self, line):
        with self._path.open("a") as file:
            file.write(f"{line}\n")

    def read(self):
        return self._path.read_text().splitlines()


def spy(monkeypatch, folder, owner, name, describe=lambda *_, **__: ""):
    """Notes each call of a function, from every process."""
    notes, real = Notes(folder / f"calls of {name}"), getattr(owner, name)

    def noting(*arguments, **keywords):
        notes.add(describe(*arguments, **keywords))
        return real(*arguments, **keywords)

    monkeypatch.setattr(owner, name, noting)
    return notes


def die_once(monkeypatch, folder, owner, name, after):
    """The first worker to make more than `after` calls of a function is killed in the next one."""
    real, calls = getattr(owner, name), []

    def dying(*arguments, **keywords):
        calls.append(None)
        if len(calls) > after:
            with suppress(FileExistsError):
                (folder / "died").touch(exist_ok=False)
                os.kill(os.getpid(), 9)
        return real(*arguments, **keywords)

    monkeypatch.setattr(owner, name, dying)
