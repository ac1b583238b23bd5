"""Audio through libsndfile, as float32, mixed down and resampled on request. A window costs only its own frames."""

import errno
import math
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import reduce
from typing import Any

import numpy as np

from loaderd.arrays.layout import Layout, Region
from loaderd.errors import DataError
from loaderd.formats.audio.length_check import check_length, check_log, check_ogg_pages, check_single, wrong_length
from loaderd.formats.audio.mended_file import MendedFile
from loaderd.formats.file_kinds import kind_of
from loaderd.formats.source import Source, Stored
from loaderd.protocol.declaration import Key
from loaderd.system.extras import require

soundfile = require("soundfile", extra="audio")
soxr = require("soxr", extra="audio")
_FFI = require("cffi", extra="audio").FFI()  # soundfile calls through it

FLOAT32 = np.dtype("<f4")
# The resampling filter's reach, in frames of the lower rate. Beyond 128 its effect is below float32's rounding.
RESAMPLING_MARGIN = 256
# Rates further apart come from a damaged header, and would keep the resampler busy for minutes.
RATE_RATIO_LIMIT = 1000
# The containers in which a cut is noticed. libsndfile knows a dozen historical ones besides.
_LOGGED_CONTAINERS = ("RF64", "W64", "AIFF", "AU", "CAF")
_CONTAINERS = ("WAV", "WAVEX", "NIST", "FLAC", "OGG", "MP3", *_LOGGED_CONTAINERS)
_TO_WAV = "Convert it to plain WAV, as with 'ffmpeg -i FILE -c:a pcm_f32le out.wav'"
# FLAC counts as PCM. A lossy decoder gives other values after a seek than on its way through.
_EXACT_SEEKING = ("PCM_", "FLOAT", "DOUBLE", "ULAW", "ALAW")


class AudioSource(Source):
    """One recording, as (channels, frames), or as (frames,) with `mono`.

    A codec that cannot seek exactly is decoded whole, once, and kept for further windows.
    """

    def open(self) -> None:
        try:
            self._open()
        except (ValueError, DataError):
            if (kind := kind_of(self.file)) and "audio" not in kind.readers:
                raise ValueError(f"it is {kind.name}") from None  # the diagnosis has the way out
            check_single(self.file)  # which would be the cause of any other complaint
            raise

    def _open(self) -> None:
        self._length = check_length(self.file)
        self._mended, self._is_single = self._length.mended, self._length.is_whole
        self._sound = self._open_decoder()
        # soundfile searches for these each time.
        self._container, self._subtype = self._sound.format, self._sound.subtype
        self._mono: bool = self.options.get("mono", False)
        self._rate: int = self.options.get("rate") or self._sound.samplerate
        self._stored_frames: int = self._length.frames or self._sound.frames
        self._frames = self._resampled_length(self._stored_frames)
        self._seeks_exactly = self._subtype.startswith(_EXACT_SEEKING)
        self._retained: np.ndarray | None = None
        try:
            self._check_header()
        except BaseException:
            self._sound.close()
            raise

    def locate(self, key: Key) -> Stored:
        channels = self._sound.channels
        shape = (self._frames,) if self._mono else (channels, self._frames)
        rate = 0 if self.options.get("rate") else self._rate
        is_unchanged = self._rate == self._sound.samplerate and (channels == 1 or not self._mono)
        if is_unchanged and self._subtype == "FLOAT" and self._length.samples_offset is not None:
            self._check_single()
            interleaved = (FLOAT32.itemsize, FLOAT32.itemsize * channels) if channels > 1 else None
            return self.plain(Layout(FLOAT32, shape, interleaved, rate=rate), self._length.samples_offset)
        return Stored(Layout(FLOAT32, shape, rate=rate))

    def read(self, key: Key, region: Region) -> np.ndarray:
        *channels, frames = region
        if self._seeks_exactly:
            return self._window(frames.start, max(frames.start, frames.stop)).T[*channels, :: frames.step]
        if self._retained is None:
            if self._container == "OGG":
                check_ogg_pages(self.file)
            self._retained = self._window(0, self._frames).T
            self._retained.flags.writeable = False
            self.retained_bytes += self._retained.nbytes
        return self._retained[region]

    def close(self) -> None:
        self._sound.close()
        super().close()

    def _open_decoder(self) -> Any:
        if not self._mended and self.file.fd is not None:
            descriptor = os.dup(self.file.fd)  # some versions close one on failure even when told not to
            os.lseek(descriptor, 0, os.SEEK_SET)
            with suppress(soundfile.LibsndfileError, OSError), _checking_errno():
                return soundfile.SoundFile(descriptor, "r")
        mended = self._read_here()
        mended.seek(0)
        try:
            with mended.reads:
                return soundfile.SoundFile(mended, "r")
        except soundfile.LibsndfileError as error:  # most of its reasons may be false, such as that there is no file
            if re.search("unsupported encoding|unimplemented format", error.error_string):
                raise self.error("libsndfile cannot decode its codec or its depth", _TO_WAV) from None
            raise ValueError("its header is not that of a valid WAV, FLAC, Ogg, MP3 or AIFF file") from None

    def _read_here(self) -> MendedFile:
        """Make the library read through `file` from now on, which is slower than a descriptor but hides no failure."""
        self._mended = self._mended or MendedFile(self.file, 0, self.file.stat.size)
        return self._mended

    def _check_single(self) -> None:
        if not self._is_single:
            check_single(self.file)
            self._is_single = True

    def _check_header(self) -> None:
        file, container, subtype = self._sound, self._container, self._subtype
        if container not in _CONTAINERS or (subtype.startswith("MPEG") and container != "MP3"):
            raise self.error(f"{subtype} in {container} is not supported", "Convert it to plain WAV or FLAC")
        if container in _LOGGED_CONTAINERS:
            check_log(self.file, file.extra_info)
        if self._stored_frames > file.frames:
            raise wrong_length(self.file, file.frames, self._stored_frames, "frames")
        if not 1 / RATE_RATIO_LIMIT <= self._rate / file.samplerate <= RATE_RATIO_LIMIT:
            raise self.error(
                f"its rate of {file.samplerate:,} Hz is too far from {self._rate:,} Hz to resample",
                "Check rate=, which is in Hz, and the file's header",
            )
        if not self._frames:
            when = f" once it is resampled to {self._rate:,} Hz" if self._stored_frames else ""
            raise self.error(f"it holds no audio frames{when}", "Delete it, or declare the dataset without it")
        if not self._seeks_exactly:
            self._check_size(max(self._frames, self._stored_frames))

    def _check_size(self, frames: int) -> None:
        self.check_decoded_size(frames * self._sound.channels * FLOAT32.itemsize)

    def _resampled_length(self, stored_frames: int) -> int:
        """Count the frames after resampling, by soxr's own arithmetic, so that an exact half rounds the same way."""
        return int(stored_frames / (self._sound.samplerate / self._rate) + 0.5)

    def _window(self, start: int, stop: int) -> np.ndarray:
        """Decode and resample these frames of the result, with time as the first axis."""
        stored_rate = self._sound.samplerate
        if self._rate == stored_rate:
            return self._decode(start, stop)
        self._check_size(stop - start)
        # Frames of the two rates coincide once a period. Resampling from there gives the values of a whole read.
        periods_a_second = math.gcd(stored_rate, self._rate)
        stored_period, period = stored_rate // periods_a_second, self._rate // periods_a_second
        margin = math.ceil(RESAMPLING_MARGIN * max(1, self._rate / stored_rate))
        first, last = max(0, start - margin) // period, math.ceil((stop + margin) / period)
        samples = self._decode(first * stored_period, min(last * stored_period, self._stored_frames))
        start, stop = start - first * period, stop - first * period
        if self._resampled_length(len(samples)) < stop:  # the whole's length rounded up, and this part's down
            samples = np.concatenate([samples, np.zeros_like(samples[:1])])
        resampled: np.ndarray = soxr.resample(samples, stored_rate, self._rate)
        return resampled[start:stop]

    def _decode(self, start: int, stop: int) -> np.ndarray:
        """Decode these frames of the file, mixed down on request."""
        self._check_size(stop - start)
        if 2 * stop - start >= self._stored_frames:  # only near the end, so that the windows share its cost
            self._check_single()
        is_16_bit = self._subtype == "PCM_16"  # NumPy makes the same floats of these several times as fast
        samples = self._read_frames(start, stop, "int16" if is_16_bit else "float32")
        samples = samples.astype(FLOAT32, copy=False)
        if is_16_bit:
            samples *= 2**-15
        return _mix_down(samples) if self._mono else samples

    def _read_frames(self, start: int, stop: int, dtype: str) -> np.ndarray:
        if self._sound.closed:
            self._sound = self._open_decoder()
        mended = self._mended
        try:
            with mended.reads if mended else _checking_errno():
                if self._sound.seekable() and self._sound.tell() != start:
                    self._sound.seek(start)
                samples: np.ndarray = self._sound.read(stop - start, dtype, always_2d=True)
            if len(samples) < stop - start:
                raise ValueError(f"its audio ends after {start + len(samples):,} of {self._stored_frames:,} frames")
        except Exception:
            self._sound.close()  # a decoder that has failed once would fail on the intact parts too
            if mended:
                raise
            self._read_here()
            return self._read_frames(start, stop, dtype)
        return samples


@contextmanager
def _checking_errno() -> Iterator[None]:
    """Raise if a system call has failed inside. libsndfile carries on after a failed read, with what it has."""
    _FFI.errno = 0
    yield
    if (number := _FFI.errno) not in (0, errno.ENOENT):  # it looks for a resource fork before it tries MP3
        raise OSError(number, os.strerror(number))


def _mix_down(samples: np.ndarray) -> np.ndarray:
    """Average the channels. For a few of them, adding one by one is ten times faster than `samples.mean(axis=1)`."""
    channels = samples.shape[1]
    if channels == 1:
        return samples[:, 0]
    # From eight channels on NumPy adds in pairs, and so rounds differently.
    total: np.ndarray = reduce(np.add, samples.T) if channels < 8 else samples.sum(axis=1)
    total /= channels
    return total
