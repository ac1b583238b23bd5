"""Whole files of text, JSON and bytes."""

import codecs
import json

import numpy as np
import pytest

import loaderd as ld
from every_route import check, refused


def written(folder, extension, *contents):
    for number, content in enumerate(contents):
        (folder / f"{number}.{extension}").write_bytes(content)
    return folder / f"{{n}}.{extension}"


def test_text_loses_one_final_line_end(tmp_path, address):
    saved = b"a\nb", b"a\nb\n", b"a\r\nb\r\n", b"a\rb\r", codecs.BOM_UTF8 + b"a\nb\n", " é\n\n".encode(), b""
    check(ld.dataset(x=ld.text(written(tmp_path, "txt", *saved))), address, x=["a\nb"] * 5 + [" é\n", ""])


def test_the_rows_of_text_are_its_lines(tmp_path, address):
    path = written(tmp_path, "txt", codecs.BOM_UTF8 + b"a\r\n\r\n b \r\n", b"", "c\rd\u2028\ne".encode())
    check(ld.dataset(x=ld.text(path).rows()), address, x=["a", "", " b ", "c\rd\u2028", "e"])


def test_a_slice_before_the_rows_skips_a_header(tmp_path, address):
    path = written(tmp_path, "txt", b"label\n1\n2\n", b"", b"label\n", b"label\n3")
    check(ld.dataset(x=ld.text(path)[1:]), address, x=["abel\n1\n2", "", "abel", "abel\n3"])
    check(ld.dataset(x=ld.text(path)[1:].rows()), address, x=["1", "2", "3"])
    check(ld.dataset(x=ld.text(path, dtype="int64")[:0:-1].rows(name="line")), address, x=[2, 1, 3])
    written(tmp_path, "txt", b"label\n1\ncat\n")
    refused(ld.dataset(x=ld.text(path, dtype="int64")[1:].rows()), address, "0.txt", "line 3")


def test_text_is_parsed_like_a_cell(tmp_path, address):
    path = written(tmp_path, "cls", b"7", b" -3\r\n", b"2.0\n")
    for field in ld.text(path, dtype="int16"), ld.text(path, dtype="int16").rows():
        check(ld.dataset(y=field), address, y=list(np.array([7, -3, 2], "int16")))


def test_lines_pair_with_the_rows_of_an_array(tmp_path, address):
    np.save(tmp_path / "0.npy", np.eye(2))
    fields = {"x": ld.npy(tmp_path / "{n}.npy").rows(), "y": ld.text(tmp_path / "{n}.txt").rows()}
    written(tmp_path, "txt", b"cat\ndog\n")
    check(ld.dataset(**fields), address, x=list(np.eye(2)), y=["cat", "dog"])
    written(tmp_path, "txt", b"cat\ndog\n\n")
    refused(ld.dataset(**fields), address, "2 rows", "has 3")


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"1\ncat\n", ["line 2", "'cat' is not a number"]),
        (b"1\n\xe9\n", ["line 2", "not UTF-8"]),
        ("1\n".encode("utf-16"), ["UTF-16"]),
        (b"\x89PNG\r\n\x1a\n\0\0", ["PNG", "ld.image"]),
    ],
)
def test_a_line_that_is_no_number_or_no_text_is_named(tmp_path, address, content, words):
    path = written(tmp_path, "txt", content)
    refused(ld.dataset(y=ld.text(path, dtype="int64").rows()), address, "0.txt", *words)
    refused(ld.dataset(y=ld.text(path, dtype="int64")), address, "0.txt")


def test_binary_gives_every_byte(tmp_path, address):
    contents = [bytes(range(256)) * 400, b"", b"\0\0", b"a\r\n"]
    check(ld.dataset(x=ld.binary(written(tmp_path, "bin", *contents))), address, x=contents)


def test_an_absent_file_is_missing(tmp_path, address):
    written(tmp_path, "bin", b"a", b"b")
    written(tmp_path, "txt", b"5")
    fields = {"x": ld.binary("{n}.bin"), "y": ld.text("{n}.txt", dtype="int8", missing=-1)}
    data = ld.dataset(**fields, z=ld.text("{n}.txt", missing=None), root=tmp_path)
    check(data, address, x=[b"a", b"b"], y=list(np.array([5, -1], "int8")), z=["5", None])


DOCUMENT = {
    "caption": "é",
    "label": 3,
    "boxes": [[0, 1.5], [2, 3]],
    "objects": [{"id": 1, "at": [1, 2]}, {"id": 2, "at": [3, 4]}],
    "by_name": {"a": {"y": 5}, "b": {"y": 6}, "version": "1.0"},
    "notes": ["a", None],
}


def test_keys_reach_into_a_document(tmp_path, address):
    path = written(tmp_path, "json", codecs.BOM_UTF8 + json.dumps(DOCUMENT, indent=1, ensure_ascii=False).encode())
    boxes, places = np.array(DOCUMENT["boxes"]), np.array([[1, 2], [3, 4]])
    for field, expected in (
        (ld.json(path, "caption"), ["é"]),
        (ld.json(path, "label", dtype="float32"), [np.float32(3)]),
        (ld.json(path, "boxes"), [boxes]),
        (ld.json(path)["boxes"].rows(), list(boxes)),
        (ld.json(path, ("objects", -1)), [{"id": np.int64(2), "at": places[1]}]),
        (ld.json(path, "objects").rows()["at"], list(places)),
        (ld.json(path, ("by_name", "{name}", "y")), list(np.array([5, 6]))),
        (ld.json(path, "notes").rows(), ["a", None]),
        (ld.json(path, "notes"), [["a", None]]),
    ):
        check(ld.dataset(x=field), address, x=expected)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b'{"z": 1}', ["key 'y'", "keys include z"]),
        (b'{"y": 1}\n{"y": 2}\n', ["line 2", "ld.jsonl"]),
        (b'{"y": [1, ', ["truncated"]),
        (b'{"y": "\xe9"}', ["not UTF-8"]),
        (b"[1]", ["holds a list"]),
        (b"", ["empty"]),
    ],
)
def test_a_bad_document_is_named(tmp_path, address, content, words):
    refused(ld.dataset(x=ld.json(written(tmp_path, "json", content), "y")), address, "0.json", *words)
