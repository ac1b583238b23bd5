"""Version 1 of an export's folder opens, and a damaged one is an error."""

import json
import os

import ml_dtypes
import numpy as np
import pytest
from export_tools import plain

import loaderd as ld


def version_1(out, **changes):
    out.mkdir()
    arrays = {
        "y-000000": np.array([7, 8], "<i8"),
        "y-000001": np.array([9], "<i8"),
        "a_mel-000000": np.array([1, 2, 3, 4, 5, 6], "<f4"),
        "a_mel-000000.index": np.array([[0, 1, 2], [2, 2, 2]], "<i8"),
        "a_mel-000001": np.array([[[7, 8]]], "<f4"),
        "half-000000": np.frombuffer(b"\x80\x3f\x00\x40", "V2"),
        "half-000001": np.frombuffer(b"\x40\x40", "V2"),
    }
    for stem, first, second, third in [
        ("name", b"n\xc3\xa9", b"", b"z\0"),
        ("raw", b"\xff", b"\0", b""),
        ("meta", b'["a"]', b"null", b'{"k": "v"}'),
    ]:
        arrays[f"{stem}-000000"] = np.frombuffer(first + second, "u1")
        arrays[f"{stem}-000000.index"] = np.array([[0, len(first)], [len(first), len(second)]], "<i8")
        arrays[f"{stem}-000001"] = np.frombuffer(third, "u1")
        arrays[f"{stem}-000001.index"] = np.array([[0, len(third)]], "<i8")
    for name, array in arrays.items():
        np.save(out / f"{name}.npy", array)
    content = {
        "format": "loaderd-export",
        "version": 1,
        "settings": {},
        "position": {"state": {}, "batches": 2, "draws": ""},
        "finished": True,
        "samples": 3,
        "shards": 2,
        "fields": {
            "y": {"stem": "y", "type": "<i8", "shape": []},
            "a.Mel": {"stem": "a_mel", "type": "<f4", "shape": [None, 2]},
            "half": {"stem": "half", "type": "bfloat16", "shape": []},
            "name": {"stem": "name", "type": "text", "shape": [None]},
            "raw": {"stem": "raw", "type": "bytes", "shape": [None]},
            "meta": {"stem": "meta", "type": "json", "shape": [None]},
        },
    }
    (out / "export.json").write_text(json.dumps(content | changes))


def test_version_1_opens(out):
    version_1(out)
    assert ld.exported(out)[0]["half"].dtype == ml_dtypes.bfloat16
    assert [plain(sample) for sample in ld.exported(out)] == [
        {"y": 7, "a.Mel": [[1, 2]], "half": 1, "name": "né", "raw": b"\xff", "meta": ["a"]},
        {"y": 8, "a.Mel": [[3, 4], [5, 6]], "half": 2, "name": "", "raw": b"\0", "meta": None},
        {"y": 9, "a.Mel": [[7, 8]], "half": 3, "name": "z\0", "raw": b"", "meta": {"k": "v"}},
    ]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": 3, "fields": None}, "version 3.*Upgrade"),
        ({"finished": False}, "unfinished"),
        ({"finished": "no"}, "damaged"),
        ({"shards": 10**12}, "damaged"),
        ({"shards": 0, "samples": 0}, "no samples"),
        ({"fields": {"y": {"stem": "../y", "type": "<i8", "shape": []}}}, "damaged"),
    ],
)
def test_other_manifests_are_refused(out, changes, message):
    version_1(out, **changes)
    with pytest.raises(ld.DataError, match=message):
        ld.exported(out)


@pytest.mark.parametrize(
    "damage",
    [
        lambda out: (out / "export.json").unlink(),
        lambda out: [file.unlink() for file in out.glob("*-000001*")],
        lambda out: (out / "a_mel-000000.index.npy").unlink(),
        lambda out: os.truncate(out / "name-000000.npy", 129),
        lambda out: os.truncate(out / "name-000000.index.npy", 140),
        lambda out: np.save(out / "y-000001.npy", np.array([9.0])),
        lambda out: np.save(out / "y-000001.npy", np.array([9, 10])),
        lambda out: np.save(out / "a_mel-000000.index.npy", np.array([[0, 1, 2], [3, 2, 2]])),
    ],
)
def test_a_damaged_folder_is_an_error(out, damage):
    version_1(out)
    damage(out)
    with pytest.raises(ld.DataError):
        list(ld.exported(out))


@pytest.mark.parametrize("lost", ["y-000001.npy", "*-000000.npy"])
def test_a_lost_shard_is_named_with_its_remedy(out, lost):
    version_1(out)
    for file in out.glob(lost):
        file.unlink()
    with pytest.raises(ld.DataError, match=f"{lost.lstrip('*')}.*export again"):
        len(ld.exported(out))
