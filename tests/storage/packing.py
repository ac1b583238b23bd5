"""Write archives with Python's own libraries."""

import io
import shutil
import tarfile
import zipfile
from pathlib import Path

import numpy as np

KINDS = ["tar", "zip", "deflated.zip"]  # each is also its archive's extension
ZIP_METHODS = {
    "zip": zipfile.ZIP_STORED,
    "deflated.zip": zipfile.ZIP_DEFLATED,
    "bzip2.zip": zipfile.ZIP_BZIP2,
    "lzma.zip": zipfile.ZIP_LZMA,
}


def npy(value):
    np.save(saved := io.BytesIO(), value)
    return saved.getvalue()


def packed(members, kind, **options):
    """The bytes of an archive. `members` is a dict of contents by name, or a list of such pairs."""
    out, pairs = io.BytesIO(), members.items() if isinstance(members, dict) else members
    if kind == "tar":
        with tarfile.open(fileobj=out, mode="w", **options) as archive:
            for name, content in pairs:
                header = name if isinstance(name, tarfile.TarInfo) else tarfile.TarInfo(name)
                header.size = len(content)
                archive.addfile(header, io.BytesIO(content))
    else:
        with zipfile.ZipFile(out, "w", ZIP_METHODS[kind], **options) as archive:
            for name, content in pairs:
                archive.writestr(name, content)
    return out.getvalue()


def pack(path, members, **options):
    """Write an archive of the kind that its extensions name."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(packed(members, path.name.partition(".")[2], **options))
    return path


def pack_folder(folder, kind):
    """Replace a folder by an archive beside it, and return that."""
    files = {str(path.relative_to(folder)): path.read_bytes() for path in filter(Path.is_file, folder.rglob("*"))}
    shutil.rmtree(folder)
    return pack(folder.with_name(f"{folder.name}.{kind}"), files)
