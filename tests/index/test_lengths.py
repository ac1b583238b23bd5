"""`ds.lengths` agrees with the samples that are delivered."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile

import loaderd as ld
from sequences import WAYS, save_documents

LENGTHS = [5, 1, 30, 12, 12, 300, 2, 9, 17]
DOCUMENTS = [np.arange(length) for length in LENGTHS]


def assert_as_delivered(dataset, name="x", axis=0):
    lengths = dataset.lengths(name)
    assert lengths.dtype == np.int64 and lengths.tolist() == [np.shape(sample[name])[axis] for sample in dataset]
    return lengths.tolist()


@pytest.mark.parametrize("way", WAYS)
def test_every_way_of_saving_with_operations_and_selections(tmp_path, way):
    whole = save_documents(tmp_path, way, DOCUMENTS)
    assert assert_as_delivered(whole) == LENGTHS
    cut = save_documents(tmp_path, way, DOCUMENTS, lambda field: field[1:20:2])
    assert_as_delivered((whole + cut).subset([17, 2, 3, 11, 2]))
    assert_as_delivered(whole.split(0.5)[1])


@pytest.mark.parametrize("way", ["npy", "parquet", "jsonl"])
def test_windows(tmp_path, way):
    assert set(
        assert_as_delivered(save_documents(tmp_path, way, DOCUMENTS, lambda field: field.windows(4, stride=3)))
    ) == {4}


def test_audio_counts_frames_at_the_delivered_rate(tmp_path):
    for number, frames in enumerate([800, 1234, 77]):
        soundfile.write(tmp_path / f"{number}.flac", np.sin(np.arange(2 * frames)).reshape(-1, 2) / 2, 8000)
    pq.write_table(pa.table({"a": [(tmp_path / f"{n}.flac").read_bytes() for n in range(3)]}), tmp_path / "a.parquet")
    for path in "{n}.flac", ld.parquet("a.parquet", "a").rows():
        stereo, mono = (
            ld.dataset(x=field, root=tmp_path) for field in (ld.audio(path), ld.audio(path, rate=16000, mono=True))
        )
        assert assert_as_delivered(stereo, axis=1) == [800, 1234, 77]
        assert assert_as_delivered(mono) == [1600, 2468, 154]
        rows = np.concatenate([row["x"] for row in mono.subset([1]).pack(1000)])
        assert rows[:2468] == pytest.approx(mono[1]["x"], abs=1e-6) and rows.any()
        with pytest.raises(ValueError, match="mono=True"):
            len(stereo.pack(1000))


def test_other_sample_rates_are_refused_in_a_mixture_or_a_row_and_warned_of_in_a_sum(tmp_path, caplog):
    for rate in 8000, 16000:
        soundfile.write(tmp_path / f"{rate}.wav", np.zeros(100), rate)
    slow, fast = (ld.dataset(x=ld.audio(f"{rate}.wav", mono=True), root=tmp_path) for rate in (8000, 16000))
    for dataset in ld.mix([slow, fast], [1, 1]), (slow + fast).pack(10):
        with pytest.raises(ValueError, match=r"8000 Hz in .*8000\.wav.* and 16000 Hz"):
            len(dataset)
    assert len(slow + fast) == 2 and "Pass rate=" in caplog.text


def test_lists_nested_lists_and_cells_of_a_table(tmp_path):
    columns = {"words": [["a", "b"], [], ["c"]], "frames": [[[1.0, 2.0]] * 3, [[3.0, 4.0]], [[5.0, 6.0]] * 2]}
    pq.write_table(pa.table(columns), tmp_path / "a.parquet")
    fields = {name: ld.parquet("a.parquet", name).rows() for name in columns}
    data = ld.dataset({"cell": DOCUMENTS[:3]}, cell=ld.column("cell"), pair="position", root=tmp_path, **fields)
    assert [assert_as_delivered(data, name) for name in (*columns, "cell")] == [[2, 0, 1], [3, 1, 2], LENGTHS[:3]]


def test_a_missing_value_has_the_length_of_its_stand_in(tmp_path):
    pq.write_table(pa.table({"x": [[1, 2], None]}), tmp_path / "a.parquet")
    (tmp_path / "a.jsonl").write_text(json.dumps({"x": [1, 2]}) + "\n{}\n")
    for read, path in (ld.parquet, "a.parquet"), (ld.jsonl, "a.jsonl"):
        assert assert_as_delivered(ld.dataset(x=read(path, "x", missing=[0] * 3).rows(), root=tmp_path)) == [2, 3]
        assert ld.dataset(x=read(path, "x", missing=None).rows(), root=tmp_path).lengths("x").tolist() == [2, 0]


def test_an_unreadable_sample_has_none_and_a_warning(tmp_path, caplog):
    data = save_documents(tmp_path, "npy", DOCUMENTS[:3])
    (tmp_path / "1.npy").write_bytes(b"broken")
    assert data.lengths("x").tolist() == [5, 0, 30] and "1.npy" in caplog.text


def test_what_has_no_axis_is_refused(tmp_path):
    pq.write_table(pa.table({"text": ["a", "bc"], "label": [1, 2]}), tmp_path / "a.parquet")
    (tmp_path / "a.jsonl").write_text('"a"\n"bc"\n')
    fields = {name: ld.parquet("a.parquet", name).rows() for name in ("text", "label")}
    data = ld.dataset(line=ld.jsonl("a.jsonl").rows(), path=ld.path("text"), root=tmp_path, **fields)
    for name in "text", "label", "line", "path":
        with pytest.raises(ValueError, match=f"'{name}' has no lengths"):
            data.lengths(name)


def test_too_many_samples_are_refused(tmp_path):
    with open(tmp_path / "tokens.bin", "wb") as file:
        file.truncate(2**32)
    windows = ld.dataset(x=ld.raw("tokens.bin", "uint8").windows(8, stride=1), root=tmp_path)
    with pytest.raises(ValueError, match="at most 2,147,483,648 samples"):
        windows.lengths("x")
