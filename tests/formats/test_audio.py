import io
import os
import re
from contextlib import closing
from functools import cache

import numpy as np
import pytest
import soundfile
import soxr
from hypothesis import given
from hypothesis import strategies as st

from formats.located import load, mutations, read_located, regions, seeded
from loaderd.errors import DataError
from loaderd.formats import source
from loaderd.formats.opening import open_source

LOSSLESS = [
    *(("WAV", subtype) for subtype in ("PCM_U8", "PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE", "ULAW")),
    ("WAVEX", "PCM_24"),
    ("WAVEX", "FLOAT"),
    ("FLAC", "PCM_16"),
    ("FLAC", "PCM_24"),
    *((container, "PCM_16") for container in ("RF64", "W64", "AIFF", "AU", "CAF", "NIST")),
]
LOSSY = [("OGG", "VORBIS"), ("OGG", "OPUS"), ("MP3", "MPEG_LAYER_III"), ("WAV", "IMA_ADPCM")]
FRAMES = 20_000
WAV_SIZE, FLAC_FRAMES = slice(40, 44), slice(22, 26)  # where a plain header has its length
ID3V2, ID3V1 = b"ID3\x03\0\0\0\0\x01\x02" + bytes(130), b"TAG" + bytes(125)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "clip"


@cache
def encoded(container, subtype=None, frames=FRAMES, channels=2, rate=48_000, **options):
    """Noise that fades, so that a variable bit rate varies."""
    samples = np.random.default_rng(0).uniform(-0.5, 0.5, (frames, channels)) * np.linspace(1, 0, frames)[:, None] ** 4
    file = io.BytesIO()
    soundfile.write(file, samples, rate, subtype, format=container, **options)
    return file.getvalue()


def by_hand(content, rate=None, mono=False):
    samples, stored_rate = soundfile.read(io.BytesIO(content), dtype="float32", always_2d=True)
    samples = samples.mean(axis=1) if mono else samples
    return (samples if rate in (None, stored_rate) else soxr.resample(samples, stored_rate, rate)).T


def loaded(path, content, rate=None, mono=False):
    path.write_bytes(content)
    return load("audio", path, rate=rate, mono=mono)


def clip(path, content, rate=None, mono=False):
    path.write_bytes(content)
    return closing(open_source("audio", str(path), {"rate": rate, "mono": mono}))


def replaced(content, place, field):
    return content[: place.start] + field + content[place.stop :]


def without_xing_block(mp3):
    return mp3[mp3.index(mp3[:2], mp3.index(b"LAME") + 36) :]


@pytest.mark.parametrize(("container", "subtype"), LOSSLESS + LOSSY)
def test_every_encoding_equals_soundfile(path, container, subtype):
    content = encoded(container, subtype)
    for options in ({}, {"mono": True}, {"rate": 16_000}):
        np.testing.assert_array_equal(loaded(path, content, **options), by_hand(content, **options), strict=True)


@seeded(100)
@given(
    encoding=st.sampled_from([("WAV", "PCM_16"), ("WAV", "FLOAT"), ("FLAC", "PCM_24"), ("OGG", "VORBIS")]),
    frames=st.integers(6, 9000),
    channels=st.sampled_from([1, 2, 3, 7, 8]),
    stored_rate=st.sampled_from([8000, 11_025, 16_000, 44_100, 48_000]),
    rate=st.sampled_from([None, 8000, 16_000, 22_050, 44_100]),
    mono=st.booleans(),
    data=st.data(),
)
def test_windows_are_slices_of_the_whole(path, encoding, frames, channels, stored_rate, rate, mono, data):
    content = encoded(*encoding, frames, channels, stored_rate)
    expected = by_hand(content, rate, mono)
    with clip(path, content, rate, mono) as audio:
        assert audio.locate(()).layout.rate == (0 if rate else stored_rate)
        for region in data.draw(st.lists(regions(expected.shape), min_size=2, max_size=2)):
            np.testing.assert_allclose(read_located(audio, (), region), expected[region], 0, 1e-6 if rate else 0)
        np.testing.assert_array_equal(read_located(audio), expected, strict=True)


@pytest.mark.parametrize("channels", [1, 2, 3, 7, 8, 11])
@pytest.mark.parametrize("mono", [False, True])
def test_every_16_bit_value_is_the_librarys_float(path, channels, mono):
    values, file = np.arange(-(2**15), 2**15, dtype="i2"), io.BytesIO()
    samples = np.stack([np.roll(values, 1001 * channel) for channel in range(channels)], axis=1)
    soundfile.write(file, samples, 8000, "PCM_16", format="WAV")
    assert loaded(path, file.getvalue(), mono=mono).tobytes() == by_hand(file.getvalue(), mono=mono).tobytes()


def test_resampled_lengths_that_end_in_a_half(path):
    for frames in range(1040, 6000, 160):  # 80 frames become 73.5
        content = encoded("WAV", "PCM_16", frames, 1)
        expected = by_hand(content, 44_100, mono=True)
        with clip(path, content, 44_100, mono=True) as audio:
            assert audio.locate(()).layout.shape == expected.shape
            for length in (5, 150, 300):
                end = (slice(len(expected) - length, len(expected), 1),)
                np.testing.assert_allclose(read_located(audio, (), end), expected[end], 0, 1e-6)


@pytest.mark.parametrize("rate", [None, 16_000])
def test_a_window_decodes_only_its_own_frames(path, rate):
    content = encoded("FLAC", frames=60_000)
    damaged = replaced(content, slice(1000, 1050), bytes(50))
    with clip(path, damaged, rate, mono=True) as audio:
        with pytest.raises(soundfile.LibsndfileError):
            read_located(audio)
        window = (slice(15_000, 15_100, 1),)
        np.testing.assert_allclose(read_located(audio, (), window), by_hand(content, rate, True)[window], 0, 1e-6)
        assert audio.retained_bytes == 0


def test_lossy_audio_is_decoded_once_and_kept_read_only(path):
    with clip(path, encoded("MP3"), mono=True) as audio:
        windows = [read_located(audio, (), (slice(start, start + 10, 1),)) for start in (0, 5)]
        assert np.shares_memory(*windows)
        assert not windows[0].flags.writeable
        assert audio.retained_bytes == FRAMES * 4


def test_float_wav_is_a_plain_range_unless_it_must_change(path):
    for options, is_plain in [({}, True), ({"rate": 48_000}, True), ({"mono": True}, False), ({"rate": 8000}, False)]:
        with clip(path, encoded("WAV", "FLOAT"), **options) as audio:
            assert (audio.locate(()).offset is not None) == is_plain
    big_endian = encoded("WAV", "FLOAT", endian="BIG")
    np.testing.assert_array_equal(loaded(path, big_endian), by_hand(big_endian))


@pytest.mark.parametrize("size", [0, 0x7FFFF000, 0x80000000, 0xFFFFFFFF])
def test_streamed_wav_is_read_to_its_end(path, size):
    field = size.to_bytes(4, "little")
    streamed = replaced(replaced(encoded("WAV"), WAV_SIZE, field), slice(4, 8), field)
    np.testing.assert_array_equal(loaded(path, streamed), by_hand(encoded("WAV")))


@pytest.mark.parametrize("declared", [0, 1000, 16_384])
@pytest.mark.parametrize("rate", [48_000, 11_025])
def test_flac_that_understates_its_length_is_read_to_its_end(path, declared, rate):
    content = encoded("FLAC", rate=rate)
    streamed = replaced(replaced(content, FLAC_FRAMES, declared.to_bytes(4)), slice(12, 18), bytes(6))
    np.testing.assert_array_equal(loaded(path, streamed), by_hand(content))


def test_mp3_whose_xing_block_was_never_filled_in(path):
    content = encoded("MP3")
    counts = content.index(b"Xing") + 8
    value = loaded(path, replaced(content, slice(counts, counts + 8), bytes(8)))
    whole = by_hand(content)
    assert any(np.allclose(value[:, delay : delay + FRAMES], whole, 0, 1e-6) for delay in (0, 1105))


@pytest.mark.parametrize("flags", [0, 1, 2, 3])
def test_mp3_whose_xing_block_leaves_counts_out(path, flags):
    content = encoded("MP3")
    at = content.index(b"Xing") + 4
    kept = b"".join(content[at + 4 * flag : at + 4 * flag + 4] for flag in (1, 2) if flags & flag)
    value = loaded(path, replaced(content, slice(at, at + 152), (flags.to_bytes(4) + kept).ljust(152, b"\0")))
    assert any(np.allclose(value[:, delay : delay + FRAMES], by_hand(content), 0, 1e-6) for delay in (576, 1105))


def test_mp3_whose_xing_block_counts_itself(path):
    content = encoded("MP3").replace(b"LAME", b"none")
    count = slice(at := content.index(b"Xing") + 8, at + 4)
    one_more = replaced(content, count, (int.from_bytes(content[count]) + 1).to_bytes(4))
    np.testing.assert_array_equal(loaded(path, one_more), by_hand(content))


def test_mp3_that_was_recorded_from_the_middle_of_a_block(path):
    blocks = without_xing_block(encoded("MP3"))
    np.testing.assert_array_equal(loaded(path.with_suffix(".mp3"), b"\1\2\3" * 50 + blocks), loaded(path, blocks))
    with pytest.raises(DataError, match="holds no MP3 audio"):
        loaded(path.with_suffix(".mp3"), bytes(4096) + blocks)


def test_streamed_aiff_is_read_to_its_end(path):
    content = encoded("AIFF")
    size = content.index(b"SSND") + 4
    np.testing.assert_array_equal(loaded(path, replaced(content, slice(size, size + 4), bytes(4))), by_hand(content))


@pytest.mark.parametrize("frames", [FRAMES // 2, FRAMES, 2 * FRAMES])
@pytest.mark.parametrize("container", ["WAV", "FLAC", "OGG", "RF64", "W64", "AIFF", "AU", "CAF", "NIST"])
def test_joined_files_are_not_read_as_the_first(path, container, frames):
    with pytest.raises(DataError, match="several streams, one after another.* Keep them as separate files"):
        loaded(path, encoded(container) + encoded(container, frames=frames))


@pytest.mark.parametrize("subtype", ["PCM_16", "FLOAT"])
def test_joined_wav_files_that_were_tagged_or_streamed(path, subtype):
    content = encoded("WAV", subtype)
    size = content.index(b"data") + 4
    for first in (content + b"LIST\x04\0\0\0INFO", replaced(content, slice(size, size + 4), b"\xff" * 4)):
        with pytest.raises(DataError, match="several streams"):
            loaded(path, first + content)


def test_a_descriptor_that_fails_is_not_taken_for_the_end(path):
    """libsndfile's descriptor is swapped for one that cannot be read, while the source's own still can."""
    with clip(path, encoded("WAV", "IMA_ADPCM")) as audio:
        for name in os.listdir("/proc/self/fd"):
            if int(name) != audio.file.fd and os.path.realpath(f"/proc/self/fd/{name}") == str(path):
                with open(path, "ab") as write_only:
                    os.dup2(write_only.fileno(), int(name))
                break
        else:
            pytest.fail("libsndfile has no descriptor")
        np.testing.assert_array_equal(read_located(audio), by_hand(encoded("WAV", "IMA_ADPCM")))


def test_flac_with_blocks_numbered_in_two_bytes(path):
    content = encoded("FLAC", frames=200_000, channels=1, compression_level=0)
    np.testing.assert_array_equal(loaded(path, replaced(content, FLAC_FRAMES, bytes(4))), by_hand(content))


@pytest.mark.parametrize("rate", [8000, 22_050, 44_100])
@pytest.mark.parametrize("mode", ["CONSTANT", "VARIABLE"])
def test_mp3_without_a_length_is_counted(path, rate, mode):
    content = encoded("MP3", rate=rate, bitrate_mode=mode, compression_level=0.5)
    value = loaded(path, ID3V2 + without_xing_block(content) + ID3V1)
    delay = 1105  # of the encoder and the decoder, which only the Xing block tells a reader to drop
    np.testing.assert_allclose(value[:, delay : delay + FRAMES], by_hand(content), 0, 1e-6)
    assert value.shape[1] < delay + FRAMES + 2 * 1152


@pytest.mark.parametrize(
    ("container", "before", "after"),
    [
        ("WAV", b"", b"LIST\x04\0\0\0INFO"),
        ("WAV", b"", b"id3 \x02\0\0\0ab"),
        ("WAV", b"", bytes(30_000)),
        ("WAV", b"", b"\r\n"),
        ("WAV", b"", ID3V1),
        ("WAV", ID3V2, b""),
        ("WAVEX", ID3V2, ID3V1),
        ("FLAC", ID3V2, ID3V1),
        ("FLAC", b"ID3\4\0\x10\0\0\0\2" + bytes(12), b""),  # with a footer
        ("OGG", b"", ID3V1),
        ("OGG", ID3V2, b""),
        ("MP3", ID3V2, ID3V1),
        ("MP3", ID3V2 + bytes(20), b"APETAGEX" + bytes(500)),
    ],
    ids=lambda value: repr(value[:4]),
)
def test_tags_and_padding_are_not_audio(path, container, before, after):
    np.testing.assert_array_equal(loaded(path, before + encoded(container) + after), by_hand(encoded(container)))


@pytest.mark.parametrize(("container", "subtype"), LOSSLESS + LOSSY)
def test_a_cut_file_is_an_error(path, container, subtype):
    content = encoded(container, subtype)
    for size in (30, len(content) // 2, len(content) - 9):
        with pytest.raises(DataError, match="truncated"):
            loaded(path, content[:size])


@pytest.mark.parametrize("subtype", ["VORBIS", "OPUS"])
def test_no_damaged_ogg_page_is_skipped(path, subtype):
    content = encoded("OGG", subtype, frames=100_000)
    pages = [found.start() for found in re.finditer(b"OggS", content)]
    assert len(pages) > 4
    for at in (page + 40 for page in pages):
        with pytest.raises(DataError, match="cannot be read as audio"):
            loaded(path, replaced(content, slice(at, at + 1), bytes([content[at] ^ 1])))


BAD_FILES = {
    "the file is empty": lambda: b"",
    "Git LFS pointer": lambda: b"version https://git-lfs.github.com/spec/v1\n",
    "its header is not that of": lambda: b"\1\2" + bytes(100),
    "holds no audio frames. Delete": lambda: encoded("WAV", frames=0),
    "holds no audio frames": lambda: replaced(encoded("FLAC"), FLAC_FRAMES, bytes(4))[:86],
    "holds no MP3 audio": lambda: ID3V2,
    "stale: it has 80,000 bytes .* declares 4,000": lambda: replaced(encoded("WAV"), WAV_SIZE, b"\xa0\x0f\0\0"),
    "20,000 frames of audio, but its header declares 4,294,967,295": lambda: replaced(
        encoded("FLAC"), FLAC_FRAMES, b"\xff" * 4
    ),
    "stale: it has 39 blocks .* declares 19": lambda: encoded("MP3") * 2,
    "truncated inside its last block": lambda: without_xing_block(encoded("MP3"))[:-9],
    "its last page does not end the stream": lambda: encoded("OGG")[: encoded("OGG").rindex(b"OggS")],
    "several streams": lambda: encoded("OGG") + ID3V1 + encoded("OGG", frames=500),
    "it is AAC audio": lambda: ID3V2 + b"\xff\xf1\x4c\x40" + bytes(500),
    "WAV with a rare codec": lambda: replaced(encoded("WAV"), slice(20, 22), b"\0\x20"),
    "cannot decode its codec": lambda: encoded("CAF").replace(b"lpcm", b"aac "),
    "its audio ends after .* of": lambda: b"".join(
        without_xing_block(encoded("MP3", rate=rate)) for rate in (48_000, 22_050)
    ),
    "PCM_16 in VOC is not supported": lambda: encoded("VOC"),
    "rate of 2 Hz is too far from 48,000 Hz": lambda: encoded("WAV", rate=2),
}


@pytest.mark.parametrize("message", BAD_FILES)
def test_bad_files_are_explained_and_leak_no_descriptor(path, message):
    descriptors = len(os.listdir("/proc/self/fd"))
    with pytest.raises(DataError, match=message):
        loaded(path, BAD_FILES[message](), rate=48_000)
    assert len(os.listdir("/proc/self/fd")) <= descriptors


def test_the_size_limit_applies_to_what_is_decoded(path, monkeypatch):
    monkeypatch.setattr(source, "DECODED_LIMIT", 10_000)
    for container in ("WAV", "OGG"):
        with pytest.raises(DataError, match="over the limit"):
            loaded(path, encoded(container))
    with clip(path, encoded("WAV"), mono=True) as audio:
        assert read_located(audio, (), (slice(0, 100, 1),)).any()


@seeded(250)
@given(
    container=st.sampled_from(["WAV", "FLAC", "OGG", "MP3", "NIST"]), rate=st.sampled_from([None, 8000]), data=st.data()
)
def test_mutated_bytes_give_audio_or_a_data_error(path, container, rate, data):
    content = data.draw(mutations(encoded(container, frames=5000), header_bytes=48))
    try:
        assert loaded(path, content, rate).size
    except DataError as error:
        assert error.path == str(path)
