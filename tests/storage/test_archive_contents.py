"""An archive's members have the bytes that tarfile and zipfile give, or there is an error that says why not."""

import bz2
import gzip
import io
import lzma
import struct
import tarfile
import zipfile
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import loaderd as ld
from every_route import arrays, check, fresh, refused
from loaderd.storage.archives import decompression
from loaderd.storage.registry import STORES, store_for
from storage.memory_store import ROOT, MemoryStore
from storage.packing import KINDS, ZIP_METHODS, npy, pack, packed

TAR_FORMATS = [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT]
THREE = {f"{number}.npy": npy(np.full(300, number)) for number in range(3)}


@pytest.fixture
def contents(monkeypatch):
    """Returns a function that gives every file in an archive's bytes, by its path."""
    monkeypatch.setitem(STORES, "memory", memory := MemoryStore(delay_s=0))
    monkeypatch.setattr("loaderd.system.cache_files.CacheFile.save", lambda *_, **__: None)

    def below(folder):
        folders, files, links = (store := store_for(folder)).list(folder)
        for name in files + links:
            if name in links and store.is_folder(f"{folder}/{name}"):
                folders.append(name)
            else:
                with store.open(f"{folder}/{name}") as file:
                    yield name, file.read(0, file.stat.size)
        for name in folders:
            yield from ((f"{name}/{path}", content) for path, content in below(f"{folder}/{name}"))

    def contents(archive, kind="tar"):
        memory.put(path := f"{ROOT}/a.{kind}", bytes(archive))
        return dict(below(path))

    return contents


def special(name, kind, target="", **pax):
    header = tarfile.TarInfo(name)
    header.type, header.linkname, header.pax_headers = kind, target, pax
    return header, b""


def with_field(archive, start, value):
    """A tar whose first header has this value from `start` on, and a checksum that fits."""
    archive = bytearray(archive)
    archive[start : start + len(value)], archive[148:156] = value, b" " * 8
    archive[148:156] = b"%06o\0 " % sum(archive[:512])
    return archive


def with_listed(archive, at, format, value):
    """A zip whose list has this value in its first member's record."""
    struct.pack_into(format, archive := bytearray(archive), archive.index(b"PK\x01\x02") + at, value)
    return archive


SEGMENTS = st.sampled_from(["a", "b", "two words", "é猫", "x.y", "long" * 12])
NAMES = st.builds(
    "{}{}.bin".format, st.sampled_from(["", "./"]), st.lists(SEGMENTS, min_size=1, max_size=4).map("/".join)
)
CONTENTS = st.builds(bytes.__mul__, st.binary(max_size=4), st.sampled_from([1, 128, 3000]))
MEMBERS = st.lists(st.tuples(NAMES, CONTENTS), max_size=8)


@settings(max_examples=60)
@given(members=MEMBERS, format=st.sampled_from(TAR_FORMATS))
def test_a_tar_holds_what_tarfile_finds(contents, members, format):
    with tarfile.open(fileobj=io.BytesIO(archive := packed(members, "tar", format=format))) as library:
        expected = {member.name.removeprefix("./"): library.extractfile(member).read() for member in library}
    assert contents(archive) == expected


class Unseekable(io.BytesIO):
    """Makes zipfile write each member's sizes after its data."""

    def seek(self, *_):
        raise OSError


@pytest.mark.filterwarnings("ignore:Duplicate name")
@settings(max_examples=60)
@given(
    members=MEMBERS,
    methods=st.lists(st.sampled_from([*ZIP_METHODS.values()]), min_size=8, max_size=8),
    stream=st.sampled_from([io.BytesIO, Unseekable]),
    is_zip64=st.booleans(),
    prefix=st.sampled_from([b"", b"#!/bin/sh\n", bytes(600)]),
    comment=st.sampled_from([b"", b"a comment"]),
)
def test_a_zip_holds_what_zipfile_finds(contents, members, methods, stream, is_zip64, prefix, comment):
    with pytest.MonkeyPatch.context() as patch:
        if is_zip64:
            patch.setattr(zipfile, "ZIP_FILECOUNT_LIMIT", 0)
        with zipfile.ZipFile(out := stream(), "w") as library:
            library.comment = comment
            for (name, content), library.compression in zip(members, methods, strict=False):
                with library.open(name, "w", force_zip64=is_zip64) as member:
                    member.write(content)
    with zipfile.ZipFile(io.BytesIO(archive := prefix + out.getvalue())) as library:
        expected = {member.filename.removeprefix("./"): library.read(member) for member in library.infolist()}
    assert contents(archive, "zip") == expected


@settings(max_examples=12)
@given(
    values=arrays(shapes=st.tuples(st.integers(1, 7), st.integers(1, 3), st.integers(1, 40))),
    kind=st.sampled_from(["tar", *ZIP_METHODS]),
    shards=st.integers(1, 3),
)
def test_every_route_gives_the_packed_arrays(tmp_path, address, values, kind, shards):
    root = fresh(tmp_path)
    for shard, part in enumerate(np.array_split(values, min(shards, len(values)))):
        pack(root / f"{shard}.{kind}", {f"x/{number}.npy": npy(value) for number, value in enumerate(part)})
    field = ld.npy(f"{{shard}}.{kind}/x/{{id}}.npy")
    check(ld.dataset(x=field, root=root), address, x=list(values))
    check(ld.dataset(x=field.rows(), root=root), address, x=list(np.concatenate(values)))


@pytest.mark.parametrize("kind", ["tar", *ZIP_METHODS])
def test_mutated_bytes_give_the_members_or_a_data_error(contents, kind):
    members = {"a/" + "long" * 30: b"first" * 9, "é": b"second" * 9, "c": b""}
    sound, generator, refusals = packed(members, kind), np.random.default_rng(0), 0
    for _ in range(250):
        mutated = bytearray(sound)
        mutated[generator.integers(len(sound.rstrip(b"\0")))] = generator.choice([0, 1, 45, 57, 128, 255])
        try:
            found = contents(mutated, kind)
        except ld.DataError:
            refusals += 1
        else:  # stored data and PAX headers have no checksum that is compared
            assert len(found) == len(members) if kind in ("tar", "zip") else found == members
    assert refusals > 50


def test_mutated_tar_headers_whose_checksums_fit_raise_nothing_else(contents):
    sound, generator, refusals = packed({"é": b"first", "b": b"second"}, "tar"), np.random.default_rng(0), 0
    for start in [*range(124, 136), 156, 157, 257, 345, 482] * 12:
        try:
            contents(with_field(sound, start, bytes([generator.choice(list(b"\0 -_0125789LKSgx\x80\xff"))])))
        except ld.DataError:
            refusals += 1
    assert refusals > 50


@pytest.mark.parametrize("kind", KINDS)
def test_a_truncated_archive_is_never_a_shorter_one(contents, kind):
    whole = packed({"é.npy": THREE["0.npy"], "inner.npz": packed(THREE, "zip"), **THREE}, kind)
    end = -(-len(whole.rstrip(b"\0")) // 512) * 512 if kind == "tar" else len(whole) - 1
    for size in {*range(0, end, 512), *range(1, end, 97), end}:
        with pytest.raises(ld.DataError, match=r"truncated|no sound"):
            contents(whole[:size], kind)


def test_a_tar_that_is_cut_between_members_names_the_last(tmp_path, address):
    (tmp_path / "a.tar").write_bytes(packed(THREE, "tar")[: 2 * 3072])
    error = refused(
        ld.dataset(x=ld.npy("a.tar/{n}.npy"), root=tmp_path), address, "truncated", "after its member 1.npy"
    )
    assert error.path == f"{tmp_path}/a.tar"


@pytest.mark.parametrize(
    "damage",
    [
        lambda tar: tar[:3072] + bytes(2**21),  # a download that has reserved its space
        lambda tar: tar[:3072] + bytes(len(tar) - 3072),
        lambda tar: tar[:3072] + bytes(3072) + tar[6144:],
        lambda tar: tar + b"junk",
        lambda tar: tar + tar[:3072],
        lambda tar: bytes(2**20),
    ],
)
def test_zeros_do_not_end_a_tar_early(contents, damage):
    with pytest.raises(ld.DataError, match="truncated or damaged"):
        contents(damage(packed([*THREE.items()] * 2, "tar")))


def test_concatenated_tars_are_read_to_the_end(contents):
    first, second, third = (packed([member], "tar") for member in THREE.items())
    assert contents(first[: 3072 + 1024] + second + third) == THREE  # the first as Go writes it, without padding


@pytest.mark.parametrize("size", [9216 + 512, 9216 + 1024, 2**16, 2**20])
def test_a_tar_may_be_padded_to_any_usual_size(contents, size):
    assert contents(packed(THREE, "tar")[:9216].ljust(size, b"\0")) == THREE


def test_concatenated_zips_are_refused(contents):
    with pytest.raises(ld.DataError, match="several archives"):
        contents(packed({"a": b"1"}, "zip") + packed(THREE, "zip"), "zip")


def test_the_last_of_repeated_members_is_read_with_a_warning(tmp_path, caplog):
    pack(tmp_path / "a.tar", [*THREE.items(), ("./1.npy", npy(np.full(300, 7))), ("notes", b""), ("notes", b"")])
    data = ld.dataset(x=ld.npy("a.tar/{n}.npy")[0], root=tmp_path)
    check(data, None, x=list(np.array([0, 7, 2])))
    assert "1 file(s) are in their archive more than once" in caplog.text and "a.tar/1.npy" in caplog.text


@pytest.mark.parametrize("kind", ["tar", "zip"])
def test_names_are_those_that_unpacking_gives(contents, kind):
    members = {"/rooted": b"1", "../up/x": b"2", "a//b/./c": b"3", "empty/": b"", "./": b""}
    assert contents(packed(members, kind), kind) == {"rooted": b"1", "up/x": b"2", "a/b/c": b"3"}


@pytest.mark.parametrize("format", TAR_FORMATS)
def test_a_tar_may_have_names_that_are_not_utf8(tmp_path, address, format):
    pack(tmp_path / "a.tar", {"caf\udce9.npy": THREE["1.npy"]}, format=format)
    data = ld.dataset(x=ld.npy("a.tar/{name}.npy")[0], root=tmp_path)
    check(data, address, x=[np.int64(1)])
    assert list(data.column("name")) == ["caf\udce9"]


@pytest.mark.parametrize(("recorded", "name"), [(b"d\\ab", "d/ab"), ("café".encode()[1:], "afé"), (b"caf\x82", "café")])
def test_zip_names_from_windows_and_macos(contents, recorded, name):
    assert contents(packed({"????": b"1"}, "zip").replace(b"????", recorded), "zip") == {name: b"1"}


def test_sizes_in_base_256_and_in_pax_headers(contents):
    plain = packed({"a": b"12345"}, "tar")
    assert contents(with_field(plain, 124, b"\x80" + (5).to_bytes(11))) == {"a": b"12345"}
    extended = packed([(special("a", tarfile.REGTYPE, size="5")[0], b"12345")], "tar", pax_headers={"comment": "all"})
    assert contents(extended[:2048] + with_field(extended[2048:], 124, b"0" * 11)) == {"a": b"12345"}


LINKS = [
    ("data/0.npy", THREE["0.npy"]),
    special("data/1.npy", tarfile.LNKTYPE, "./data/0.npy"),
    special("data/2.npy", tarfile.SYMTYPE, "../" + "later" * 30),
    ("later" * 30, THREE["2.npy"]),
    special("alias", tarfile.SYMTYPE, "data"),
]


@pytest.mark.parametrize("format", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
@pytest.mark.parametrize("folder", ["data", "a*s"])
def test_links_in_a_tar_are_followed(tmp_path, address, format, folder):
    pack(tmp_path / "a.tar", LINKS, format=format)
    data = ld.dataset(x=ld.npy(f"a.tar/{folder}/{{n}}.npy"), root=tmp_path)
    check(data, address, x=[np.full(300, number) for number in (0, 0, 2)])


def test_links_in_a_zip_are_followed(contents):
    (link := zipfile.ZipInfo("link")).external_attr = 0o120777 << 16
    assert contents(packed([("file", b"content"), (link, b"file")], "zip"), "zip")["link"] == b"content"


@pytest.mark.parametrize(
    ("member", "cause"),
    [
        (special("3.npy", tarfile.SYMTYPE, "gone.npy"), "link to gone.npy, which is not in the archive"),
        (special("3.npy", tarfile.SYMTYPE, "../beside.npy"), "not in the archive"),
        (special("3.npy", tarfile.SYMTYPE, "/0.npy"), "not in the archive"),
        (special("3.npy", tarfile.SYMTYPE, "3.npy"), "cycle of links"),
        (special("3.npy", tarfile.LNKTYPE, "gone.npy"), "hard link"),
        (special("3.npy", tarfile.FIFOTYPE), "not a regular file"),
        (special("3.npy", tarfile.GNUTYPE_SPARSE), "sparse"),
        (special("x/y", tarfile.REGTYPE, **{"GNU.sparse.major": "1", "GNU.sparse.name": "3.npy"}), "sparse"),
    ],
)
def test_a_tar_member_that_cannot_be_read_is_named_and_harms_no_other(tmp_path, address, member, cause):
    np.save(tmp_path / "beside.npy", np.zeros(300, int))
    pack(tmp_path / "a.tar", [member, *THREE.items()])
    data = ld.dataset(x=ld.npy("a.tar/{n}.npy"), root=tmp_path)
    assert refused(data, address, cause).path == f"{tmp_path}/a.tar/3.npy"
    assert [data[number]["x"][0] for number in range(3)] == [0, 1, 2]


@pytest.mark.parametrize(
    ("field", "cause"),
    [((8, "<H", 1), "encrypted"), ((10, "<H", 9), "Deflate64"), ((16, "<I", 5), "checksum"), ((24, "<I", 99), "size")],
)
def test_a_zip_member_that_cannot_be_read_is_named_and_harms_no_other(tmp_path, address, field, cause):
    (tmp_path / "a.zip").write_bytes(with_listed(packed(THREE, "deflated.zip"), *field))
    data = ld.dataset(x=ld.npy("a.zip/{n}.npy"), root=tmp_path)
    assert refused(data, address, cause).path == f"{tmp_path}/a.zip/0.npy"
    assert data[1]["x"][0] == 1


def test_a_member_over_the_decoded_limit_is_not_decompressed(tmp_path, monkeypatch):
    monkeypatch.setattr(decompression, "DECODED_LIMIT", 1000)
    monkeypatch.setattr(zlib, "decompressobj", None)
    refused(ld.dataset(x=ld.npy("{n}.npy"), root=pack(tmp_path / "a.deflated.zip", THREE)), None, "over the limit")


@pytest.mark.parametrize(
    ("name", "compress", "program"),
    [
        ("a.tar.gz", gzip.compress, "gzip"),
        ("a.tgz", gzip.compress, "gzip"),
        ("a.tar", gzip.compress, "gzip"),
        ("a.tar.bz2", bz2.compress, "bzip2"),
        ("a.tar.xz", lzma.compress, "xz"),
        ("a.tar.zst", lambda tar: b"\x28\xb5\x2f\xfd" + tar, "zstd"),
    ],
)
def test_a_compressed_tar_is_refused_with_the_command_that_helps(tmp_path, name, compress, program):
    (tmp_path / name).write_bytes(compress(packed(THREE, "tar")))
    for path in (f"{name}/{{n}}.npy", f"{name}/0.npy", f"{{shard}}{name[1:]}/{{n}}.npy"):
        assert refused(ld.dataset(x=ld.npy(path), root=tmp_path), None, f"{program} -dc").path == f"{tmp_path}/{name}"


@pytest.mark.parametrize(("content", "cause"), [(b"", "empty"), (b"version https://git-lfs.github.com", "git-lfs")])
def test_what_is_no_archive_is_refused(contents, content, cause):
    with pytest.raises(ld.DataError, match=cause):
        contents(content)


def test_the_content_decides_between_tar_and_zip(contents):
    assert contents(packed(THREE, "zip"), "tar") == contents(packed(THREE, "tar"), "zip") == THREE
