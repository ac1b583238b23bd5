"""A store that holds its files in memory and makes every call wait, as an object store would."""

import itertools
import pickle
import shutil
import time
from pathlib import Path

from loaderd.storage.file import MemoryFile, Stat
from loaderd.storage.registry import STORES
from loaderd.storage.store import FolderEntries, Store, no_such_file

ROOT = "memory://bucket"
DELAY_S = 0.003  # long enough for a worker to leave its reads to threads
READ_BYTES = 2**16  # it gives no more at a time
_serials = itertools.count(1)


class MemoryStore(Store):
    def __init__(self, delay_s=DELAY_S):
        self._files, self._delay_s = {}, delay_s

    def put(self, path, content):
        serial = next(_serials)
        self._files[path] = Stat(len(content), serial, serial, serial), content

    def wait(self):
        time.sleep(self._delay_s)

    def list(self, folder):
        self.wait()
        prefix = folder.rstrip("/") + "/"
        below = [path.removeprefix(prefix).partition("/") for path in self._files if path.startswith(prefix)]
        folders, files = ({name for name, slash, _ in below if slash == kind} for kind in ("/", ""))
        return FolderEntries([*folders], [*files], []) if below else None

    def stat(self, path):
        self.wait()
        return self._files[path][0] if path in self._files else None

    def open(self, path):
        if self.stat(path) is None:
            raise no_such_file(path)
        return _Object(self, path)

    def now(self, path):
        return MemoryFile(path, *self._files[path])


class _Object(MemoryFile):
    """Each read gets what the store holds at that moment."""

    def __init__(self, store, path):
        self._store, self.path, self.stat = store, path, store.now(path).stat

    def readv(self, offset, buffers):
        self._store.wait()
        room, shortened = READ_BYTES, []
        for buffer in buffers:
            shortened.append(memoryview(buffer)[:room])
            room -= len(shortened[-1])
        return self._store.now(self.path).readv(offset, shortened)

    def current_stat(self):
        return self._store.now(self.path).stat


def upload(folder, monkeypatch):
    """Move a folder's files into a store that this process and those that it starts will find. Returns their root."""
    store, site = MemoryStore(), folder.with_name(f"{folder.name}-site")
    for path in filter(Path.is_file, folder.rglob("*")):
        store.put(f"{ROOT}/{path.relative_to(folder)}", path.read_bytes())
    shutil.rmtree(folder)
    site.mkdir()
    (site / "sitecustomize.py").write_text(
        "import pickle\nfrom loaderd.storage.registry import STORES\n"
        f"STORES['memory'] = pickle.loads({pickle.dumps(store)!r})"
    )
    monkeypatch.setitem(STORES, "memory", store)
    monkeypatch.setenv("PYTHONPATH", f"{site}:{Path(__file__).parents[1]}", prepend=":")
    return ROOT
