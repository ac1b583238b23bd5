"""A Zarr store that is damaged, unreadable or changed gives a DataError: never its fill value, and no stale one."""

import errno
import json
import multiprocessing
import os
import pickle
import shutil
import struct
import time
from contextlib import closing, suppress

import numcodecs
import numpy as np
import pytest
import zarr
from hypothesis import given
from hypothesis import strategies as st
from zarr.codecs import BloscCodec, BytesCodec, Crc32cCodec, ShardingCodec, ZstdCodec

import loaderd as ld
from every_route import assert_same, check, refused
from formats.located import mutations, seeded
from loaderd.formats.opening import open_source, opened
from loaderd.formats.zarr import compression, shards
from loaderd.storage.local.file import LocalFile

VALUES = np.random.default_rng(0).integers(9, size=(8, 40), dtype="i4") + 1
UNCHECKED_SHARDS = ShardingCodec(chunk_shape=(1, 40), index_codecs=[BytesCodec()])
NESTED_SHARDS = ShardingCodec(chunk_shape=(2, 40), codecs=[ShardingCodec(chunk_shape=(1, 20))])
LAYOUTS = {
    "zstd": {},
    "raw": {"compressors": None},
    "blosc": {"compressors": BloscCodec(clevel=0)},
    "shards": {"chunks": (1, 40), "shards": (4, 40)},
    "unchecked shards": {"serializer": UNCHECKED_SHARDS, "compressors": None},
    "nested shards": {"serializer": NESTED_SHARDS, "compressors": None},
    "checksum": {"chunks": (1, 40), "shards": (4, 40), "compressors": [ZstdCodec(), Crc32cCodec()]},
    **{
        f"2 {name}": {"zarr_format": 2, "compressors": getattr(numcodecs, name)()}
        for name in ("LZ4", "GZip", "Zlib", "BZ2", "LZMA")
    },
}


def store(folder, layout="zstd", values=VALUES):
    """Write the array "x" in two files. Returns its rows as a dataset, and its second file."""
    group = zarr.create_group(folder / "s.zarr", zarr_format=LAYOUTS[layout].get("zarr_format", 3), overwrite=True)
    options = {"chunks": (4, 40)} | {name: it for name, it in LAYOUTS[layout].items() if name != "zarr_format"}
    array = group.create_array("x", data=values, **options)
    return rows_in(folder), folder / "s.zarr/x" / array.metadata.encode_chunk_key((1, 0))


def rows_in(folder):
    return ld.dataset(x=ld.zarr("s.zarr", "x").rows(), root=folder)


def read(folder):
    with opened("zarr", str(folder / "s.zarr"), {}) as source:
        shape = source.locate_existing(("x",)).layout.shape
        return source.read(("x",), tuple(slice(0, min(length, 99), 1) for length in shape))


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def let_the_clock_tick():
    time.sleep(0.02)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_truncated_file_is_an_error_wherever_it_ends(tmp_path, layout):
    _, file = store(tmp_path, layout)
    content = file.read_bytes()
    for length in {0, 1, 5, 17, len(content) // 2, len(content) - 4, len(content) - 1}:
        file.write_bytes(content[:length])
        with pytest.raises(ld.DataError, match=r"s\.zarr, key 'x': .*(c/1/0|1\.0) is damaged"):
            read(tmp_path)


@pytest.mark.parametrize("layout", ["zstd", "blosc", "2 LZ4", "2 Zlib"])
@pytest.mark.parametrize("rows", [3, 5])
def test_a_sound_chunk_of_the_wrong_size_is_an_error(tmp_path, layout, rows):
    _, file = store(tmp_path, layout)
    codec = {"zstd": numcodecs.Zstd(), "blosc": numcodecs.Blosc()}.get(layout) or LAYOUTS[layout]["compressors"]
    file.write_bytes(codec.encode(VALUES[:rows]))
    refused(rows_in(tmp_path), None, "is damaged", batch_size=8)


def test_a_wrong_checksum_fails_its_own_rows_alone(tmp_path, address):
    data, file = store(tmp_path, "checksum")
    file.write_bytes(b"\0" + file.read_bytes()[1:])
    refused(data, address, "the chunk at [4, 0] in its shard c/1/0", "CRC-32C")
    with ld.Loader(data, 8, num_workers=0, on_error="skip", framework="numpy", output="x") as loader:
        assert_same(np.concatenate(list(loader)), np.delete(VALUES, 4, axis=0))


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda file: file.symlink_to("nowhere"), "chunk c/1/0 cannot be read: it is a link to nowhere"),
        (lambda file: file.mkdir(), "chunk c/1/0 cannot be read: it is not a regular file"),
        (lambda file: (file.parent.rmdir(), file.parent.symlink_to("nowhere")), "it is a link to nowhere"),
        (lambda file: (file.parent.rmdir(), file.parent.touch()), "should be a folder of chunks"),
    ],
)
def test_what_stands_in_a_chunks_place_is_not_taken_for_unwritten(tmp_path, spoil, cause):
    data, file = store(tmp_path)
    file.unlink()
    spoil(file)
    refused(data, None, "s.zarr", cause)


@pytest.mark.parametrize("code", [errno.EACCES, errno.EIO, errno.ESTALE])
@pytest.mark.parametrize("call", ["open", "pread"])
def test_a_failing_call_names_the_chunk(tmp_path, monkeypatch, call, code):
    data, file = store(tmp_path)
    real = getattr(os, call)

    def failing(first, *others, **keywords):
        if str(first if call == "open" else os.readlink(f"/proc/self/fd/{first}")) == str(file):
            raise OSError(code, os.strerror(code))
        return real(first, *others, **keywords)

    monkeypatch.setattr(os, call, failing)
    error = refused(data, None, "chunk c/1/0 cannot be read", os.strerror(code))
    assert (error.path, error.key) == (str(tmp_path / "s.zarr"), "x")


@pytest.mark.parametrize("ending", ["", ".zip"])
@pytest.mark.parametrize("content", ["", "{", "version https://git-lfs.github.com/spec/v1"])
def test_a_store_with_damaged_metadata_is_named_and_can_be_skipped(tmp_path, ending, content):
    for name in "ab":
        store(tmp_path / name)
    (tmp_path / "b/s.zarr/x/zarr.json").write_text(content)
    for path in tmp_path.glob("*/s.zarr"):
        shutil.make_archive(path, "zip", path)
    data = ld.dataset(x=ld.zarr("{name}/s.zarr" + ending, "x"), root=tmp_path)
    error = refused(data, None, {"": "is empty", "{": "no JSON"}.get(content, "Git LFS"))
    assert (error.path, error.key) == (f"{tmp_path}/b/s.zarr{ending}", "x")
    with ld.Loader(data, 2, num_workers=0, on_error="skip", framework="numpy", output="x") as loader:
        assert_same(list(loader), [VALUES[None]])


def test_nested_chunks_that_the_metadata_does_not_mention_are_an_error(tmp_path):
    zarr.create_array(tmp_path, data=VALUES, zarr_format=2, chunk_key_encoding={"name": "v2", "separator": "/"})
    edit(tmp_path / ".zarray", dimension_separator=".")
    refused(ld.dataset(x=ld.zarr(tmp_path)), None, "dimension_separator")


def test_a_shared_daemon_follows_no_link_out_of_its_root(tmp_path, address):
    data, file = store(tmp_path)
    file.unlink()
    file.symlink_to(__file__)
    with (
        pytest.raises(ld.DataError, match="chunk c/1/0 .* outside the folders"),
        ld.Loader(data, address=address) as run,
    ):
        list(run)
    with pytest.raises(ld.DataError, match="outside the folders"):
        ld.Loader(ld.dataset(x=ld.zarr(os.path.dirname(__file__))), address=address)


def write_row(folder):
    zarr.open_array(folder / "s.zarr/x")[5] = 77


def replace_keeping_the_time(folder):
    other = shutil.copy(folder / "s.zarr/x/c/0/0", folder / "other")
    shutil.copystat(folder / "s.zarr/x/c/1/0", other)
    other.replace(folder / "s.zarr/x/c/1/0")


CHANGES = {
    "rewritten": (write_row, "c/1/0 has changed since it was indexed"),
    "replaced": (replace_keeping_the_time, "c/1/0 has changed since it was indexed"),
    "lost": (lambda folder: (folder / "s.zarr/x/c/1/0").unlink(), "c/1/0 cannot be read: the file does not exist"),
    "resized": (lambda folder: zarr.open_array(folder / "s.zarr/x").resize((6, 40)), "metadata has changed"),
    "deleted": (lambda folder: shutil.rmtree(folder / "s.zarr/x"), "has gone"),
    "unmounted": (lambda folder: (folder / "s.zarr").rename(folder / "elsewhere"), "has gone"),
}


def assert_noticed(folder, data, change, cause):
    """Both by a source that is open meanwhile, and by one that has only the index to go by."""
    with opened("zarr", str(folder / "s.zarr"), {}) as source:
        source.locate(("x",))
        let_the_clock_tick()
        change(folder)
        with pytest.raises(ld.DataError, match=cause):
            source.read(("x",), (slice(5, 6, 1), slice(0, 40, 1)))
    with pytest.raises(ld.DataError, match=f"{cause}|s.zarr: the file does not exist"):
        data[5]


@pytest.mark.parametrize("layout", ["raw", "shards"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_after_indexing_is_an_error(tmp_path, layout, change):
    data, _ = store(tmp_path, layout)
    assert_same(data[0]["x"], VALUES[0])
    assert_noticed(tmp_path, data, *CHANGES[change])


@pytest.mark.parametrize(("change", "cause"), [CHANGES["rewritten"], CHANGES["unmounted"]])
def test_a_chunk_counts_as_unwritten_only_while_it_is(tmp_path, change, cause):
    data, file = store(tmp_path)
    file.unlink()
    assert not data[5]["x"].any()
    assert_noticed(tmp_path, data, change, cause)


LABEL_CHANGES = {
    "rewritten": lambda labels: labels.set_basic_selection(20, 99),
    "added": lambda labels: labels.set_basic_selection(0, 99),
    "removed": lambda labels: labels.set_basic_selection(slice(32, 40), 0),
    "resized": lambda labels: labels.resize((48,)),
}


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("change", LABEL_CHANGES)
def test_changed_labels_keep_their_values_with_a_warning(tmp_path, change):
    values = np.arange(40) // 8
    labels = zarr.create_group(tmp_path).create_array("x", data=values, chunks=(8,))
    data = ld.dataset(x=ld.zarr(tmp_path, "x").rows())
    with ld.Loader(data, 40, num_workers=0, framework="numpy", output="x") as loader:
        assert_same(list(loader), [values])
        let_the_clock_tick()
        LABEL_CHANGES[change](labels)
        with pytest.warns(RuntimeWarning, match="has changed, but 'x' keeps the values"):
            assert_same(list(loader), [values])


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_fork_reads_shards_while_another_thread_was_looking_up_an_index(tmp_path):
    store(tmp_path, "shards")
    child = multiprocessing.get_context("fork").Process(target=read, args=[tmp_path])
    with shards._indexes._lock:
        child.start()
    child.join(20)
    child.kill()
    child.join()
    assert child.exitcode == 0
    child.close()


def test_a_chmod_is_no_change(tmp_path):
    data, _ = store(tmp_path, "shards")
    assert_same(data[0]["x"], VALUES[0])
    let_the_clock_tick()
    for path in (tmp_path / "s.zarr").rglob("*"):
        path.chmod(0o755)
    check(data, None, x=list(VALUES))


def test_a_new_loader_sees_a_rewritten_chunk_beside_one_that_has_cached_it(tmp_path, address):
    values = np.tile(VALUES, (3, 1))
    data, _ = store(tmp_path, "raw", values)
    options = {"address": address, "framework": "numpy", "output": "x"}
    with ld.Loader(data, 24, **options) as old:
        assert_same(list(old), [values])
        write_row(tmp_path)  # which leaves the metadata, the size, and the first and last chunks as they are
        with ld.Loader(rows_in(tmp_path), 24, **options) as new:
            assert_same(list(new), [zarr.open_array(tmp_path / "s.zarr/x")[...]])
            assert_same(list(old), [values])  # all from its own cache


def test_a_source_serves_each_index_its_own_chunks(tmp_path):
    store(tmp_path, "raw")
    row = slice(5, 6, 1), slice(0, 40, 1)

    def index():
        with opened("zarr", str(tmp_path / "s.zarr"), {}) as source:
            source.locate(("x",))
            return source.dependencies

    with opened("zarr", str(tmp_path / "s.zarr"), {}) as shared:
        shared.indexed = index()
        assert_same(shared.read(("x",), row), VALUES[row])
        let_the_clock_tick()
        write_row(tmp_path)
        shared.indexed = index()
        assert (shared.read(("x",), row) == 77).all()


def test_reopening_a_sparse_array_does_not_go_through_its_gaps(tmp_path):
    class Watched(list):
        def __iter__(self):
            raise AssertionError("the whole stamp is copied")

        def __eq__(self, other):
            raise AssertionError("the whole stamp is compared")

    values = VALUES * (np.arange(8) % 2)[:, None].astype("i4")
    zarr.create_array(tmp_path, data=values, chunks=(1, 40))
    with opened("zarr", str(tmp_path), {}) as first, opened("zarr", str(tmp_path), {}) as second:
        first.locate(())
        second.indexed = {name: Watched(stamp) for name, stamp in first.dependencies.items()}
        for row in range(8):
            assert_same(second.read((), (slice(row, row + 1, 1), slice(0, 40, 1))), values[row : row + 1])


def test_a_state_is_refused_for_another_store_of_the_same_shape(tmp_path):
    def loader(name):
        return ld.Loader(
            ld.dataset(x=ld.zarr(tmp_path / name / "s.zarr", "x").rows()), num_workers=0, framework="numpy"
        )

    store(tmp_path / "first", "raw")
    store(tmp_path / "other", "raw", VALUES + 1)
    shutil.copytree(tmp_path / "first", tmp_path / "copy", copy_function=shutil.copy)
    next(iter(first := loader("first")))
    loader("copy").load_state_dict(first.state_dict())
    with pytest.raises(ValueError, match="other"):
        loader("other").load_state_dict(first.state_dict())


def test_prefetching_asks_for_the_wanted_chunks_and_reads_each_index_once(tmp_path, monkeypatch):
    _, file = store(tmp_path, "shards")
    let_the_clock_tick()
    asked, indexes, read_index = [], [], shards.Sharding._read_index
    monkeypatch.setattr(LocalFile, "prefetch", lambda file, *place: asked.append((file.path, *place)))
    monkeypatch.setattr(shards.Sharding, "_read_index", lambda *given: indexes.append(1) or read_index(*given))
    for _ in range(2):
        with closing(open_source("zarr", str(tmp_path / "s.zarr"), {})) as source:
            source.prefetch(("x",), [(slice(row, row + 1, 1), slice(0, 40, 1)) for row in (5, 6)])
    _, (offset, size), (_, next_size), _ = np.frombuffer(file.read_bytes()[-68:-4], "<u8").reshape(4, 2).tolist()
    assert asked == [(str(file), offset, size + next_size)] * 2
    assert len(indexes) == 1


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


PICKLE = {"name": "numcodecs.pickle", "configuration": {}}
BYTES = {"name": "bytes", "configuration": {"endian": "little"}}


@pytest.mark.parametrize(
    "changes",
    [
        {"dtype": "|O", "filters": [{"id": "pickle"}], "compressor": None},
        {"compressor": {"id": "pickle"}},
        {"codecs": [BYTES, PICKLE]},
        {"codecs": [BYTES, {"name": "numcodecs.crc32", "configuration": {"id": "pickle"}}]},
    ],
)
def test_pickles_are_never_loaded(tmp_path, changes):
    data, file = store(tmp_path, "zstd" if "codecs" in changes else "2 Zlib")
    edit(tmp_path / "s.zarr/x" / ("zarr.json" if "codecs" in changes else ".zarray"), **changes)
    file.write_bytes(pickle.dumps(Trap(str(tmp_path / "sprung"))))
    refused(data, None, "Python objects", "pickle")
    assert not (tmp_path / "sprung").exists()


def test_chunks_and_values_over_the_limit_are_refused_unread(tmp_path):
    for name, chunks in ("one chunk", (2**20, 2**20)), ("unwritten", (2**10, 2**10)):
        zarr.create_array(tmp_path / name, shape=(2**20, 2**20), chunks=chunks, dtype="f4")
        with pytest.raises(ld.DataError, match="over the limit"):
            ld.dataset(x=ld.zarr(tmp_path / name))[0]


@pytest.mark.parametrize("codec", ["Zstd", "Blosc", "LZ4", "GZip", "Zlib", "BZ2", "LZMA"])
def test_text_that_inflates_beyond_the_limit_is_refused(tmp_path, monkeypatch, codec):
    array = zarr.create_array(tmp_path, shape=(1,), dtype=str, zarr_format=2, compressors=getattr(numcodecs, codec)())
    array[:] = np.array(["a" * 2**20], object)
    monkeypatch.setattr(compression, "DECODED_LIMIT", 2**19)
    refused(ld.dataset(x=ld.zarr(tmp_path)), None, "more than the limit")


def test_a_chunk_of_text_cannot_claim_billions_of_items(tmp_path):
    zarr.create_array(tmp_path, shape=(2,), chunks=(2,), dtype=str, compressors=None)[:] = np.array(["a", "b"], object)
    (tmp_path / "c/0").write_bytes(struct.pack("<I", 2**31 - 1) + bytes(9))
    refused(ld.dataset(x=ld.zarr(tmp_path)), None, "2,147,483,647 items instead of 2")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_mutated_files_give_a_value_or_an_error(tmp_path, layout):
    _, chunk = store(tmp_path, layout)
    metadata = tmp_path / "s.zarr/x" / (".zarray" if layout.startswith("2") else "zarr.json")
    originals = {path: path.read_bytes() for path in (chunk, metadata)}

    @seeded(30)
    @given(st.sampled_from([chunk, chunk, metadata]), st.data())
    def mutate(path, data):
        path.write_bytes(data.draw(mutations(originals[path], header_bytes=16)))
        with suppress(ld.DataError):
            values = read(tmp_path)
            if path == chunk:
                assert (values.dtype, values.shape) == (VALUES.dtype, VALUES.shape)
                assert_same(values[:4], VALUES[:4])
                assert layout != "checksum" or (values == VALUES).all()
        path.write_bytes(originals[path])

    mutate()


ODD_VALUES = [None, -1, 0, "|O", [], {}, [0, 0], [3], [2**40, 2**40], [-4, 40]]


@pytest.mark.parametrize("layout", ["shards", "2 Zlib"])
def test_odd_metadata_gives_a_value_or_an_error(tmp_path, layout):
    store(tmp_path, layout)
    path = tmp_path / "s.zarr/x" / ("zarr.json" if layout == "shards" else ".zarray")
    original, errors = json.loads(path.read_text()), 0

    def variants(value):
        yield from ODD_VALUES
        for name, item in value.items() if isinstance(value, dict) else ():
            yield from (value | {name: variant} for variant in variants(item))
        if isinstance(value, list) and value and isinstance(value[0], dict):
            yield from ([variant, *value[1:]] for variant in variants(value[0]))

    for document in variants(original):
        path.write_text(json.dumps(document))
        try:
            if len(data := rows_in(tmp_path)):
                data[0]
        except ld.DataError as error:
            errors += "s.zarr" in error.path
    assert errors > 50
