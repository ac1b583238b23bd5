"""JSON Lines, against json.loads on each line."""

import codecs
import gzip
import json
import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import loaderd as ld
from every_route import check, fresh, refused
from loaderd.formats.text import lines

ROWS = [{"text": f"line {n} \u2028é", "ids": list(range(n + 1)), "meta": {"score": n / 2}} for n in range(7)]
CLEAN = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS).encode()
AS_SAVED = {
    "clean": CLEAN,
    "BOM": codecs.BOM_UTF8 + CLEAN,
    "CRLF": CLEAN.replace(b"\n", b"\r\n"),
    "CR": CLEAN.replace(b"\n", b"\r"),
    "no last newline": CLEAN[:-1],
    "blank lines": b"\n \t\r\n" + CLEAN.replace(b"\n", b"\n\n") + b"  ",
    "indented": b" " + CLEAN.replace(b"\n", b" \n "),
    "joined files with BOMs": codecs.BOM_UTF8.join([b"", *CLEAN.splitlines(keepends=True)]),
}


def rows_of(folder, content, key=None, **options):
    (folder / "data.jsonl").write_bytes(content)
    return ld.dataset(x=ld.jsonl("data.jsonl", key, **options).rows(), root=folder)


@pytest.mark.parametrize("saved", AS_SAVED)
def test_a_file_as_users_save_it_reads_like_a_clean_one(tmp_path, address, saved):
    (tmp_path / "data.jsonl").write_bytes(AS_SAVED[saved])
    text, ids, score = (ld.jsonl("data.jsonl", key).rows() for key in ("text", "ids", ("meta", "score")))
    check(
        ld.dataset(text=text, ids=ids, score=score, root=tmp_path),
        address,
        text=[row["text"] for row in ROWS],
        ids=[np.array(row["ids"]) for row in ROWS],
        score=list(np.arange(7) / 2),
    )


@settings(max_examples=40)
@given(
    st.lists(st.lists(st.tuples(st.text(max_size=40), st.sampled_from(["", " ", "\r"])), max_size=6), max_size=3),
    st.sampled_from(["\n", "\r\n", "\n\n"]),
    st.integers(1, 64),
)
def test_lines_are_found_wherever_blocks_end(tmp_path, files, end, block_bytes):
    folder, files = fresh(tmp_path), [*files, [("last", "")]]
    for number, rows in enumerate(files):
        content = "".join(json.dumps([text], ensure_ascii=False) + space + end for text, space in rows)
        (folder / f"{number}.jsonl").write_bytes(content.encode())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lines, "BLOCK_BYTES", block_bytes)
        data = ld.dataset(x=ld.jsonl("{n}.jsonl", 0).rows(), root=folder)
        check(data, None, x=[text for rows in files for text, _ in rows])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("[[1, 2], [3, 4]]", np.array([[1, 2], [3, 4]])),
        ("[1, 2.5, NaN, -Infinity]", np.array([1, 2.5, np.nan, -np.inf])),
        ("[true, false]", np.array([True, False])),
        ("[[1], [2, 3]]", [np.array([1]), np.array([2, 3])]),
        ("[1, null]", [1, None]),
        ('[1, "2"]', [1, "2"]),
        (f"[{2**63 + 1}, 1]", np.array([2**63 + 1, 1], np.uint64)),
        (f"[{2**53 + 1}, 0.5]", [2**53 + 1, 0.5]),
        (f'{{"id": {2**70}, "box": [1, 2]}}', {"id": 2**70, "box": np.array([1, 2])}),
    ],
)
def test_lists_of_numbers_are_arrays_and_nothing_is_rounded(tmp_path, address, text, expected):
    check(rows_of(tmp_path, f"{text}\n".encode() * 2), address, x=[expected] * 2)


def test_tokens_are_cast_and_padded(tmp_path, address):
    data = rows_of(tmp_path, b"[1, 2, 3]\n[]\n[4]\n", dtype="int32")
    with ld.Loader(data, 3, pad=-1, framework="numpy", address=address) as loader:
        [batch] = loader
    assert batch["x"].dtype == np.int32
    assert (batch["x"].tolist(), batch["x_length"].tolist()) == ([[1, 2, 3], [-1] * 3, [4, -1, -1]], [3, 0, 1])


def test_the_list_can_be_cut_in_other_ways(tmp_path, address):
    (tmp_path / "data.jsonl").write_bytes(CLEAN)
    scores, halves = ld.jsonl("data.jsonl", ("meta", "score")), np.arange(7) / 2
    for field, expected in (
        (scores, [halves]),
        (scores[-1], [halves[-1]]),
        (scores[2:4].rows(), list(halves[2:4])),
        (scores.windows(3, stride=2), [halves[:3], halves[2:5], halves[4:]]),
        (ld.jsonl("data.jsonl").rows()["ids"][-1], list(np.arange(7))),
    ):
        check(ld.dataset(x=field, root=tmp_path), address, x=expected)


def test_each_line_can_be_cut_again(tmp_path, address):
    (tmp_path / "data.jsonl").write_bytes(CLEAN)
    ids, text = (ld.jsonl("data.jsonl", key).rows() for key in ("ids", "text"))
    windows = [(n, start) for n in range(7) for start in range(0, n - 2, 2)]
    check(
        ld.dataset(x=ids.windows(4, stride=2), text=text, root=tmp_path),
        address,
        x=[np.arange(start, start + 4) for _, start in windows],
        text=[ROWS[n]["text"] for n, _ in windows],
    )
    long_enough = ld.dataset(x=ids.random_window(6, edge="drop"), text=text, root=tmp_path)
    assert [sample["text"] for sample in long_enough] == [row["text"] for row in ROWS[5:]]
    check(
        ld.dataset({"line": [3, 1]}, x=ld.jsonl("data.jsonl", "ids").rows(name="line").rows(), root=tmp_path),
        address,
        x=list(np.array([0, 1, 2, 3, 0, 1])),
    )


GAPS = b'{"y": 1}\n\n{"y": null}\n{"z": 3}\n{"y": 4}\n'


def test_missing_stands_in_for_null_and_for_an_absent_key(tmp_path, address):
    check(rows_of(tmp_path, GAPS, "y", missing=-1, dtype="int8"), address, x=list(np.array([1, -1, -1, 4], "int8")))
    check(rows_of(tmp_path, GAPS, "y", missing=None), address, x=[1, None, None, 4])


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (GAPS.replace(b"null", b"2"), ["line 4", "no key 'y'", "its keys are z"]),
        (b'{"y": 1}\n\n{"y": 2,}\n{"y": 3}\n', ["line 3", "not JSON"]),
        (b'{"y": 1}\n{"y": "\xe9"}\n', ["line 2", "not UTF-8"]),
        (b'{"y": 1}\n[2]\n', ["line 2", "holds a list"]),
        (b'{"y": 1}\n' + b"[" * 1_000_000 + b"\n", ["line 2", "too deeply"]),
        (b'{"y": 1}\n{"y": 2', ["truncated", "line 2"]),
        (b'{\n  "y": 1\n}\n', ["line 1", "ld.json"]),
        ('{"y": 1}\n'.encode("utf-16"), ["UTF-16"]),
        (gzip.compress(CLEAN), ["gzip", "Decompress"]),
        (b"version https://git-lfs.github.com/spec/v1\n", ["git lfs pull"]),
        (b"\n\n", ["no samples"]),
    ],
    ids=lambda value: value[0] if isinstance(value, list) else "",
)
def test_a_fault_is_named_with_its_line(tmp_path, address, content, words):
    refused(rows_of(tmp_path, content, "y"), address, "data.jsonl", *words)


def test_a_line_is_counted_across_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(lines, "BLOCK_BYTES", 16)
    refused(rows_of(tmp_path, b"1234\n\n" * 50 + b"oops\n1\n"), None, "line 101,")


def test_a_bad_line_can_be_skipped(tmp_path, address):
    data = rows_of(tmp_path, b"1\n2\noops\n4\n")
    with ld.Loader(data, 4, on_error="skip", output="x", framework="numpy", address=address) as loader:
        assert np.concatenate(list(loader)).tolist() == [1, 2, 4]


def test_a_file_that_changes_is_not_read_by_its_old_lines(tmp_path):
    data = rows_of(tmp_path, b"11\n22\n")
    assert data[1]["x"] == 22
    (tmp_path / "data.jsonl").write_bytes(b"1\n2\n3\n4\n")
    with pytest.raises(ld.DataError, match="changed"):
        data[1]


def test_mutated_bytes_give_the_parsers_values_or_an_error(tmp_path):
    generator, errors = random.Random(0), 0
    for _ in range(150):
        content = bytearray(CLEAN[: generator.randint(len(CLEAN) - 9, len(CLEAN))])
        content[generator.randrange(len(content))] = generator.choice(b'\n\r\0\xff "7{')
        try:
            found = [sample["x"] for sample in rows_of(fresh(tmp_path), content, "text")]
        except ld.DataError:
            errors += 1
        else:
            assert found == [json.loads(line)["text"] for line in content.split(b"\n") if line.strip()]
    assert 0 < errors < 150


def test_a_null_that_must_be_cast_asks_for_missing(tmp_path, address):
    refused(rows_of(tmp_path, b"1\nnull\n", dtype="float32"), address, "line 2", "null", "missing=")


def test_an_integer_beyond_pythons_limit_is_named(tmp_path):
    refused(rows_of(tmp_path, b"1\n" + b"9" * 5000 + b"\n"), None, "line 2", "more digits")


def test_an_empty_list_gives_a_window_of_padding(tmp_path, address):
    (path := tmp_path / "data.jsonl").write_text("[]\n[1, 2]\n[3]\n")
    windows, masks = np.array([[0, 0], [1, 2], [3, 0]]), np.array([[0, 0], [1, 1], [1, 0]], bool)
    check(ld.dataset(x=ld.jsonl(path).rows().random_window(2)), address, x=list(windows), x_mask=list(masks))


@pytest.mark.parametrize(("labels", "words"), [(4, ["x.jsonl: it has 3 rows", "y.npy"]), (2, ["y.npy: it has 2 rows"])])
def test_missing_does_not_stand_in_for_lost_lines(tmp_path, labels, words):
    (tmp_path / "x.jsonl").write_text("[1]\n[2]\nnull\n")
    np.save(tmp_path / "y.npy", np.arange(labels))
    x, y = ld.jsonl("x.jsonl", missing=0).rows().random_window(1), ld.npy("y.npy", missing=0).rows()
    refused(ld.dataset(x=x, y=y, root=tmp_path), None, *words)


def test_zeros_in_the_place_of_lines_are_refused(tmp_path):
    lines = b"123\n" * 2000
    (path := tmp_path / "data").write_bytes(lines + bytes(4096) + lines)
    for field in ld.jsonl(path).rows(), ld.text(path).rows(), ld.text(path):
        refused(ld.dataset(x=field), None, "zeros at byte 8,000")
    path.write_bytes(lines + b"a\0b")
    assert ld.dataset(x=ld.text(path).rows())[2000]["x"] == "a\0b"


def test_a_misspelt_key_draws_a_warning_although_missing_stands_in(tmp_path, caplog):
    assert len(rows_of(tmp_path, GAPS, "Y", missing=-1)) == 4
    assert "none of 4 lines" in caplog.text and "no key 'Y'; its keys are y" in caplog.text


def test_an_empty_list_is_padded_like_the_arrays_beside_it(tmp_path):
    data = rows_of(tmp_path, b"[]\n[[1, 2], [3, 4]]\n", dtype="int8")
    [batch] = ld.Loader(data, 2, pad=0, framework="numpy", num_workers=0)
    assert (batch["x"].tolist(), batch["x_length"].tolist()) == ([[[0, 0]] * 2, [[1, 2], [3, 4]]], [[0, 0], [2, 2]])
