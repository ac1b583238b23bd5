"""Files from torch.save: a pickle of views, and the storages as plain bytes. Reading them needs no PyTorch."""

from __future__ import annotations

from functools import cache
from typing import Any

from loaderd.formats.containers import zip_archive
from loaderd.formats.containers.blobs import Blob
from loaderd.formats.file_kinds import INTO_ZIP
from loaderd.formats.unpickling.nodes import Call
from loaderd.formats.unpickling.recorder import Recorder
from loaderd.formats.unpickling.source import PickleTree, TreeSource
from loaderd.formats.unpickling.tensors import attach_storages, read_legacy
from loaderd.storage.archives.zip import MAGIC as ZIP_MAGIC
from loaderd.system.extras import require


class PtSource(TreeSource):
    """A file from torch.save, in either the zip format or the legacy one."""

    def record(self) -> PickleTree:
        file = Blob.of_file(self)
        zipped = file.head(len(ZIP_MAGIC)) == ZIP_MAGIC
        root, calls = self._read_archive() if zipped else read_legacy(file)

        def load() -> Any:
            return require("torch", extra="torch").load(file.stream(), map_location="cpu", weights_only=False)

        return PickleTree(self, root, calls, load)

    def _read_archive(self) -> tuple[Any, list[Call]]:
        archive = zip_archive.Archive(self)
        # All members lie in one folder, which is named after the file as it was first saved.
        members = {name.partition("/")[2]: name for name in archive.names if not name.startswith("__MACOSX/")}
        if "constants.pkl" in members:
            raise self.error("it is a TorchScript program, not data", "Save its tensors with torch.save")
        if "data.pkl" not in members:
            raise self.error(
                "it is a zip archive that torch.save did not write", f"Read a .npz file with ld.npz. {INTO_ZIP}"
            )
        if len({name for name in archive.names if name.partition("/")[2] == "data.pkl"}) > 1:
            surprise = f"it holds several saved values, and only {members['data.pkl']} is read"
            self.warn("surplus", surprise, "Save each value to a file of its own")

        @cache
        def storage(key: str) -> Blob:
            if f"data/{key}" not in members:
                raise ValueError(f"its storage {key} is missing")
            return archive.member(members[f"data/{key}"])

        recorder = Recorder(archive.member(members["data.pkl"]))
        root = recorder.load()
        big_endian = "byteorder" in members and archive.member(members["byteorder"]).head(8) == b"big"
        attach_storages(recorder.calls, storage, big_endian)
        return root, recorder.calls
