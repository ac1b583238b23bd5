"""Indices, rows and windows give what NumPy gives, and read no more than they need."""

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

import loaderd as ld
from every_route import check, fresh, refused, save
from formats.located import regions, seeded
from loaderd.arrays import extents
from loaderd.arrays.layout import Layout
from loaderd.arrays.lazy import LazyArray
from loaderd.storage.registry import open_file

EDGES = st.sampled_from(["drop", "zero", "repeat"])


def counting(shape):
    return np.arange(1, np.prod(shape, dtype=int) + 1).reshape(shape)


@st.composite
def indices(draw, shape):
    """Any NumPy index that suits the shape: basic, advanced or both."""
    if not shape or 0 in shape or draw(st.booleans()):
        index = draw(npst.basic_indices(shape, allow_newaxis=True))
        return index if shape else ...
    block, items = draw(st.sampled_from([(1,), (3,), (2, 2)])), []
    for length in shape[: draw(st.integers(1, len(shape)))]:
        numbers = st.integers(-length, length - 1)
        items += [None] * draw(st.sampled_from([0, 0, 0, 1]))
        items.append(draw(st.slices(length) | numbers | npst.arrays(np.int64, block, elements=numbers)))
    masked = (*[slice(None)] * (len(shape) - 1), np.arange(shape[-1]) % 2 == 0)
    return draw(st.sampled_from([tuple(items), tuple(items), masked, (..., [0, -1]), counting(shape) % 3 == 1]))


def window(array, begin, length, axis, edge):
    """A window and its mask, by np.pad."""
    margin, size = abs(begin) + length, array.shape[axis]
    widths = [(margin, margin) if at == axis else (0, 0) for at in range(array.ndim)]
    places = np.arange(begin, begin + length)
    padded = np.pad(array, widths, "edge" if edge == "repeat" else "constant")
    return padded.take(places + margin, axis), (places >= 0) & (places < size)


@seeded(300)
@given(shape=npst.array_shapes(max_dims=4, max_side=4), data=st.data())
def test_lazy_indexing_is_numpy_indexing(shape, data):
    expected = array = counting(shape)
    lazy = LazyArray.whole(array.__getitem__, array.dtype, shape)
    for _ in range(3):
        index = data.draw(indices(expected.shape))
        lazy, expected = lazy[index], np.asarray(expected[index])
        np.testing.assert_array_equal(lazy.load(), expected, strict=True)


@seeded(60)
@given(shape=npst.array_shapes(max_dims=3, max_side=9), order=st.sampled_from("CF"), data=st.data())
def test_strided_ranges_are_read_in_pieces(tmp_path, monkeypatch, shape, order, data):
    monkeypatch.setattr(extents, "GAP_BYTES", data.draw(st.sampled_from([8, 40, 200])))
    monkeypatch.setattr(extents, "SPAN_BYTES", data.draw(st.sampled_from([64, 500])))
    array, region = np.array(counting(shape), order=order), data.draw(regions(shape))
    (tmp_path / "x").write_bytes(b"head" + array.tobytes(order))
    with open_file(str(tmp_path / "x")) as file:
        read = extents.Extent.of(Layout(array.dtype, shape, array.strides), 4, region).read(file)
    np.testing.assert_array_equal(read, array[region], strict=True)


@seeded(120)
@given(
    shape=npst.array_shapes(min_dims=2, max_dims=3, min_side=2, max_side=5),
    storage=st.sampled_from(["C", "F", "chunks"]),
    data=st.data(),
)
def test_chains_of_operations(tmp_path, address, shape, storage, data):
    folder, samples = fresh(tmp_path), [counting(shape)]
    if storage == "chunks":
        with h5py.File(folder / "x", "w") as file:
            file.create_dataset("x", data=samples[0], chunks=True)
    else:
        save(folder, {"x": np.array(samples[0], order=storage)})
    field = ld.h5("x", "x") if storage == "chunks" else ld.npy("x")
    for operation in data.draw(st.lists(st.sampled_from(["index", "rows", "windows"]), min_size=1, max_size=3)):
        if not (shape := samples[0].shape) or 0 in shape:
            break
        axis = data.draw(st.integers(-len(shape), len(shape) - 1))
        if operation == "index":
            index = data.draw(indices(shape))
            field, samples = field[index], [np.asarray(sample[index]) for sample in samples]
        elif operation == "rows":
            field, samples = field.rows(axis), [row for sample in samples for row in np.moveaxis(sample, axis, 0)]
        else:
            length, stride = data.draw(st.integers(1, shape[axis])), data.draw(st.integers(1, 3))
            starts = range(0, shape[axis] - length + 1, stride)
            field = field.windows(length, stride=stride, axis=axis)
            samples = [sample.take(range(start, start + length), axis) for sample in samples for start in starts]
    check(ld.dataset(x=field, root=folder), address if len(samples) == 4 else None, x=samples)


@seeded(80)
@given(
    sizes=st.lists(st.integers(1, 9), min_size=1, max_size=3),
    specs=st.lists(st.tuples(st.integers(1, 4), st.integers(-3, 3), EDGES), min_size=1, max_size=2),
    stride=st.integers(1, 3),
    axis=st.integers(0, 1),
)
def test_paired_windows_share_their_starts(tmp_path, sizes, specs, stride, axis):
    folder = fresh(tmp_path)
    sources = [np.moveaxis(counting((size, 2)) + 100 * n, 0, axis) for n, size in enumerate(sizes)]
    save(folder, {f"{n}.npy": source for n, source in enumerate(sources)})
    fields, expected = {}, {}
    for name, (length, shift, edge) in zip("xy", specs, strict=False):
        fields[name] = ld.npy("{n}.npy").windows(length, stride=stride, shift=shift, axis=axis, edge=edge)
        for source, size in zip(sources, sizes, strict=True):
            for start in range(0, size, stride):
                if all(0 <= start + by <= size - n for n, by, other_edge in specs if other_edge == "drop"):
                    values, mask = window(source, start + shift, length, axis, edge)
                    expected.setdefault(name, []).append(values)
                    if edge != "drop":
                        expected.setdefault(f"{name}_mask", []).append(mask)
    if expected:
        check(ld.dataset(root=folder, **fields), None, **expected)
    else:
        refused(ld.dataset(root=folder, **fields), None, "no samples")


def test_a_mask_follows_later_operations(tmp_path, address):
    save(tmp_path, {"x.npy": (array := counting((3, 2)))})
    padded = ld.npy("x.npy").windows(4, stride=3, edge="zero")
    values, mask = window(array, 0, 4, 0, "zero")
    check(ld.dataset(x=padded[::-1, 1], root=tmp_path), address, x=[values[::-1, 1]], x_mask=[mask[::-1]])
    check(ld.dataset(x=padded.rows(), root=tmp_path), address, x=list(values), x_mask=list(mask))
    check(ld.dataset(x=padded.rows(1), root=tmp_path), address, x=list(values.T), x_mask=[mask, mask])


def test_members_of_a_compound_type(tmp_path, address):
    array = np.zeros(4, [("id", ">i4"), ("pose", "f4", (2, 3)), ("name", "U2")])
    array["id"], array["pose"], array["name"] = range(4), counting((4, 2, 3)), list("abcd")
    save(tmp_path, {"x.npy": array})
    whole = ld.npy("x.npy")
    fields = {"a": whole["pose"][:, 1].rows(), "b": whole.rows()["id"], "c": whole[["name", "id"]][::-1].rows()}
    expected = {"a": array["pose"][:, 1], "b": array["id"], "c": array[["name", "id"]][::-1]}
    check(ld.dataset(root=tmp_path, **fields), address, **expected)
    refused(ld.dataset(x=whole["absent"], root=tmp_path), None, "x.npy", "absent")


def test_random_windows(tmp_path, address):
    save(tmp_path, {f"{n}.npy": counting(size) for n, size in enumerate([8] * 30 + [3])})
    source = ld.npy("{n}.npy")
    dataset = ld.dataset(x=source.random_window(4), y=source.random_window(4, shift=1), root=tmp_path)

    def epochs(seed, batch_size, **where):
        with ld.Loader(dataset, batch_size, seed=seed, framework="numpy", **where) as loader:
            passes = [list(loader) for _ in range(2)]
        return [{name: np.concatenate([b[name] for b in one]).tolist() for name in one[0]} for one in passes]

    first, second = epochs(0, 31, num_workers=0)
    assert [first, second] == epochs(0, 4, address=address) != epochs(1, 31, num_workers=0)
    assert first["x"] == [sample["x"].tolist() for sample in dataset] != second["x"]
    assert {x[0] for x in first["x"] + second["x"]} == {1, 2, 3, 4}
    assert all(
        x + y[-1:] == x[:1] + y == list(range(x[0], x[0] + 5))
        for x, y in zip(first["x"][:30], first["y"], strict=False)
    )
    assert (first["x"][30], first["y"][30], first["y_mask"][30]) == ([1, 2, 3, 0], [2, 3, 0, 0], [1, 1, 0, 0])
    assert len(ld.dataset(x=source.random_window(4, edge="drop"), root=tmp_path)) == 30


def test_operations_that_do_not_apply(tmp_path):
    save(tmp_path, {"x.npy": counting((5, 2)), "y.npy": counting(4), "scalar.npy": 1})
    x, y = ld.npy("x.npy"), ld.npy("y.npy")
    for fields, cause in [
        ({"x": x[5]}, "out of bounds"),
        ({"x": x[0, 0, 0].rows()}, "too many indices"),
        ({"x": x[[True, False]]}, "does not fit"),
        ({"x": x.rows(2)}, "along axis 2"),
        ({"x": ld.npy("scalar.npy").rows()}, "no rows"),
        ({"x": x.windows(10**12, stride=1)}, "no samples"),
        ({"x": x.windows(2, stride=2), "y": y.windows(2, stride=2)}, "has 4 steps"),
        ({"x": x.random_window(2), "y": y.random_window(2)}, "has 4 steps"),
    ]:
        refused(ld.dataset(root=tmp_path, **fields), None, ".npy", cause)
    with pytest.raises(ValueError, match="one stride"):
        len(ld.dataset(x=x.windows(2, stride=1), y=x.windows(2, stride=2), root=tmp_path))


def test_ten_billion_windows(tmp_path, address):
    size, length = 2_500_000_007, 8
    for n in range(4):
        with open(tmp_path / f"{n}.bin", "wb") as file:  # sparse, so it takes no room
            file.seek(size - length)
            file.write(bytes(range(n, n + length)))
    dataset = ld.dataset(x=ld.raw("{n}.bin", "uint8").windows(length, stride=1), n=ld.column("n"), root=tmp_path)
    assert len(dataset) == 10**10
    assert dataset[-1]["x"].tolist() == list(range(3, 11))

    quarter, rest = dataset.split(0.25, by="n")
    assert (len(quarter), len(rest)) == (2_500_000_000, 7_500_000_000)
    for shuffle in True, "blocks":
        with ld.Loader(rest, 64, shuffle, seed=0, framework="numpy", address=address) as loader:
            assert len(loader) == 117_187_500
            batch = next(iter(loader))
        assert batch["x"].shape == (64, length)
        assert set(batch["n"]) == {"0", "1", "2", "3"} - {quarter[0]["n"]}
    tail = dataset.subset(range(10**10 - 2, 10**10))
    check(tail, address, x=np.array([[0, *range(3, 10)], range(3, 11)], "u1"), n=["3", "3"])
