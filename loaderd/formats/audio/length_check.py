"""Check the length in an audio file's header against the file itself.

libsndfile does not: it reads a cut file short, stops where a stale header says, and guesses the length of an MP3,
all without an error. A length that can be recovered is mended in what the library sees. Any other is a ValueError if
bytes are missing, and a DataError if another program could still read them all.
"""

import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

from loaderd.errors import DataError
from loaderd.formats.audio.mended_file import MendedFile
from loaderd.formats.file_kinds import TO_FLAC, id3_end, kind_of
from loaderd.storage.file import File

_ID3V1_BYTES = 128  # a tag that may follow the audio of any format
_SEARCH_BYTES = 2**18
# How a file begins, in bytes that no audio holds by chance, by its first four.
_BEGINNINGS = {
    b"RIFF": b"WAVEfmt ",
    b"RF64": b"WAVEds64",
    b"riff": b"riff\x2e\x91\xcf\x11",
    b"fLaC": b"fLaC\0\0\0\x22",
    b"OggS": b"OggS\0\x02\0\0\0\0",
    b"caff": b"caff\0\x01\0\0",
    b"NIST": b"NIST_1A\n",
    b".snd": b".snd\0\0\0",
    b"FORM": b"AIFFCOMM",
}


@dataclass(frozen=True)
class LengthCheck:
    """The result of `check_length`: what libsndfile does not find out, or does not tell."""

    mended: MendedFile | None = None  # to be decoded in place of the file
    frames: int | None = None  # replaces the library's count
    samples_offset: int | None = None  # of a little-endian WAV file
    is_whole: bool = False  # whether the header accounts for every byte, so that no second file can follow


def check_length(file: File) -> LengthCheck:
    """Check a file's declared length, as its container requires. Raises if it is beyond mending."""
    start, head = 0, file.read(0, 64)
    if head.startswith(b"ID3"):
        head = file.read(start := id3_end(file), 64)
    if head.startswith((b"RIFF", b"RIFX")) and head[8:12] == b"WAVE":
        return _check_wav(file, start, "little" if head.startswith(b"RIFF") else "big")
    if head.startswith(b"fLaC"):
        return _check_flac(file, start, head)
    if head.startswith(b"OggS"):
        _check_ogg_end(file)
        return LengthCheck(_untagged(file, start), is_whole=True)
    if head.startswith(b"NIST_1A"):
        count = re.search(rb"\nsample_count -i (\d+)", file.read(start, 1024))
        return LengthCheck(frames=int(count[1]) if count else None)
    if start or head[:2] >= b"\xff\xe0" or (file.path.lower().endswith(".mp3") and not kind_of(file)):
        return _check_mp3(file, start)
    return LengthCheck(is_whole=head.startswith(b"FORM") and 8 + int.from_bytes(head[4:8]) == file.stat.size)


def check_log(file: File, log: str) -> None:
    """Raise if libsndfile's log notes a wrong size, which for some containers it does before carrying on."""
    wrong = re.search(r"(SSND|Data Size|data|Riff size|riff) *: (\d+) \(should be (\d+)\)", log)
    if wrong and wrong.group(1, 2) != ("SSND", "0"):  # which is a streamed AIFF file, and is read to its end
        raise wrong_length(file, int(wrong[3]), int(wrong[2]), "bytes")


def check_single(file: File, start: int = 0) -> None:
    """Raise if another file of the same format begins after `start`, as `cat` leaves it. This reads all the rest."""
    first = id3_end(file)
    if not (beginning := _BEGINNINGS.get(file.read(first, 4))):
        return
    own, size = file.read(first, 1024).find(beginning), file.stat.size
    for offset in range(max(start, first + own + 1), size if own >= 0 else 0, _SEARCH_BYTES):
        piece = file.read(offset, min(_SEARCH_BYTES + len(beginning), size - offset))
        if piece.rfind(beginning) >= 0:  # three times as fast as searching forwards
            raise _several(file)


def wrong_length(file: File, actual: int, declared: int, unit: str) -> Exception:
    lengths = f"it has {actual:,} {unit} of audio, but its header declares {declared:,}"
    if actual < declared:
        return ValueError(f"it is truncated: {lengths}")
    remedy = f"Files may have been joined, or a recorder stopped early. {TO_FLAC}, and check the result's length"
    return DataError(file.path, f"its header is stale: {lengths}", remedy)


def _several(file: File) -> DataError:
    cause = "it holds several streams, one after another, as joining files with cat leaves them"
    return DataError(file.path, cause, "Keep them as separate files, or join them with sox or ffmpeg")


def _untagged(file: File, start: int) -> MendedFile | None:
    """Hide a leading tag. libsndfile refuses some, and takes the length of others off the audio's."""
    return MendedFile(file, start, file.stat.size - start) if start else None


def _tail(file: File, count: int) -> bytes:
    return file.read(max(0, file.stat.size - count), count)


# WAV: chunks, each a name, a size and that many bytes, padded to an even count.

_CHUNK_NAME = re.compile(rb"(?!RIFF)[\w ]{4}")
_WAV_HEADER_BYTES = 44
_PADDING_BYTES = 2**16  # some recorders fill their last disk block with zeros


def _check_wav(file: File, start: int, order: Literal["little", "big"]) -> LengthCheck:
    offset = start + 12
    while not (chunk := file.read(offset, 8)).startswith(b"data") or len(chunk) < 8:
        if len(chunk) < 8 or not any(chunk):
            raise ValueError("it is truncated or damaged before its audio begins")
        length = int.from_bytes(chunk[4:], order)
        offset += 8 + length + length % 2
    offset += 8
    declared, actual = int.from_bytes(chunk[4:], order), file.stat.size - offset
    samples_offset = offset if order == "little" else None
    if declared <= actual and _audio_ends_at(file, offset + declared, order):
        if actual - declared > _WAV_HEADER_BYTES:
            check_single(file, offset + declared)
        return LengthCheck(_untagged(file, start), samples_offset=samples_offset, is_whole=True)
    # A writer that cannot seek back leaves zero, or about the largest signed or unsigned size.
    is_placeholder = declared == 0 or 0x7FFF0000 <= declared <= 0x80000000 or declared >= 0xFFFF0000
    if is_placeholder and actual < 2**32:
        mended = MendedFile(file, start, file.stat.size - start, actual.to_bytes(4, order), offset - 4 - start)
        return LengthCheck(mended, samples_offset=samples_offset)
    raise wrong_length(file, actual, declared, "bytes")


def _audio_ends_at(file: File, end: int, order: Literal["little", "big"]) -> bool:
    """Whether what lies from `end` on is padding or metadata, and not more audio."""
    rest = file.read(end, min(_PADDING_BYTES, file.stat.size - end))
    if len(rest) < _PADDING_BYTES and not rest.strip(b"\0").strip(b"\r\n"):
        return True
    for chunk in (rest[:8], rest[1:9]):  # writers disagree on the byte that pads an odd size
        is_chunk = _CHUNK_NAME.match(chunk) and end + 8 + int.from_bytes(chunk[4:], order) <= file.stat.size
        if is_chunk or chunk.startswith((b"ID3", b"TAG", b"LIST", b"APETAGEX")):
            return True
    return False


# FLAC: each block of samples is numbered, so the last one gives the true length.

_FLAC_SYNCS = (b"\xff\xf8", b"\xff\xf9")
_FLAC_HEADER_BYTES = 42
_FLAC_BLOCK_HEADER_BYTES = 16  # at most
_FLAC_BLOCK_SIZES = {1: 192} | {code: 144 << code for code in range(2, 6)} | {code: 1 << code for code in range(8, 16)}
_FLAC_FRAMES_MASK = 2**36 - 1


def _check_flac(file: File, start: int, head: bytes) -> LengthCheck:
    if len(head) < _FLAC_HEADER_BYTES:
        raise ValueError("it is truncated inside its header")
    block_size, block_bytes, packed = (int.from_bytes(field) for field in (head[10:12], head[15:18], head[18:26]))
    declared, channels = packed & _FLAC_FRAMES_MASK, (packed >> 41 & 7) + 1
    block_bytes = block_bytes or 5 * channels * block_size  # a streaming encoder leaves this open too
    tail = _tail(file, 2 * block_bytes + _ID3V1_BYTES)
    last = next(_flac_blocks_backwards(tail, block_size), None)
    if last and last.stop == declared:
        return LengthCheck(_untagged(file, start))
    blocks = list(_flac_blocks_backwards(tail, block_size))
    # Compressed bytes can look like a block's header, but hardly like the one that continues another.
    starts = {0, *(block.stop for block in blocks)}
    actual = max((block.stop for block in blocks if block.start in starts), default=declared)
    if actual < declared:
        raise wrong_length(file, actual, declared, "frames")
    if not actual:
        raise ValueError("it holds no audio frames")
    if declared:
        check_single(file)
    return LengthCheck(MendedFile(file, start, file.stat.size - start, (packed - declared + actual).to_bytes(8), 18))


def _flac_blocks_backwards(data: bytes, block_size: int) -> Iterator[range]:
    """The frames of each block whose header lies in `data`."""
    at = len(data)
    while (at := data.rfind(b"\xff", 0, at)) >= 0:
        if not data.startswith(_FLAC_SYNCS, at):
            continue
        header = data[at : at + _FLAC_BLOCK_HEADER_BYTES].ljust(_FLAC_BLOCK_HEADER_BYTES, b"\0")
        size_code, rate_code = divmod(header[2], 16)
        leading_ones = 8 - (header[4] ^ 0xFF).bit_length()  # the number is coded as UTF-8 codes a character
        number_end = 4 + max(1, leading_ones)
        size_end = number_end + {6: 1, 7: 2}.get(size_code, 0)
        if _crc8(header[: size_end + {12: 1, 13: 2, 14: 2}.get(rate_code, 0) + 1]):
            continue
        number = header[4] & 0x7F >> leading_ones
        for byte in header[5:number_end]:
            number = number << 6 | byte & 0x3F
        first = number if header[1] & 1 else number * block_size  # blocks of varying size are numbered by frame
        count = _FLAC_BLOCK_SIZES.get(size_code) or int.from_bytes(header[number_end:size_end]) + 1
        if count <= block_size:
            yield range(first, first + count)


def _crc8(data: bytes) -> int:
    """Compute FLAC's CRC-8, which is zero for bytes that end in their own checksum."""
    crc = 0
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc << 1 ^ (0x107 if crc & 0x80 else 0)
    return crc


# Ogg: no header gives the length, but the last page is marked as such.

_OGG_PAGE_BYTES = 65_307  # at most
_OGG_HEADER_BYTES = 27  # the last of them counts the segments, whose sizes follow
_OGG_FLAGS, _OGG_LAST_PAGE = 5, 0x04
_OGG_CHECKSUM = slice(22, 26)
_BITS_REVERSED = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))


def check_ogg_pages(file: File) -> None:
    """Verify every page's checksum, and that the file holds only one stream.

    The decoder skips a damaged page. If that is the first or the last, the length shrinks to match.
    """
    offset = id3_end(file)
    while page := _ogg_page(file.read(offset, _OGG_PAGE_BYTES)):
        # Ogg's checksum is zlib's with every bit in the opposite order, and without its two inversions.
        blanked = page[: _OGG_CHECKSUM.start] + bytes(4) + page[_OGG_CHECKSUM.stop :]
        checksum = zlib.crc32(blanked.translate(_BITS_REVERSED), 0xFFFFFFFF) ^ 0xFFFFFFFF
        if checksum.to_bytes(4).translate(_BITS_REVERSED) != page[_OGG_CHECKSUM]:
            break
        offset += len(page)
        if page[_OGG_FLAGS] & _OGG_LAST_PAGE:
            if file.read(offset, 4) == b"OggS":
                raise _several(file)
            return check_single(file, offset)  # a tag may lie between them
    raise ValueError(f"its page at byte {offset:,} is damaged")


def _check_ogg_end(file: File) -> None:
    tail = _tail(file, _OGG_PAGE_BYTES + _ID3V1_BYTES)
    page = _ogg_page(tail[tail.rfind(b"OggS\0") :])
    if not page:
        raise ValueError("it is truncated inside its last page")
    if not page[_OGG_FLAGS] & _OGG_LAST_PAGE:
        cause = "its last page does not end the stream, so it was either cut there or recorded from a live stream"
        raise DataError(file.path, cause, "If it is complete, rewrite it with 'ffmpeg -i FILE -c copy out.ogg'")


def _ogg_page(data: bytes) -> bytes:
    """The page that `data` begins with; empty if that is incomplete."""
    if len(data) < _OGG_HEADER_BYTES:
        return b""
    body = _OGG_HEADER_BYTES + data[_OGG_HEADER_BYTES - 1]
    end = body + sum(data[_OGG_HEADER_BYTES:body])
    return data[:end] if end <= len(data) else b""


# MP3: a run of blocks. The first may hold no audio but a Xing header, which counts the others.

_MP3_SYNC = re.compile(rb"\xff[\xe2\xe3\xf2\xf3\xfa\xfb]")  # layer III of MPEG 2.5, 2 and 1
_MP3_BLOCK_BYTES = 1441  # at most
_MP3_RATES = (44_100, 48_000, 32_000)  # halved in MPEG 2, and again in MPEG 2.5
_MPEG1_KILOBITS = (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 0)
_MPEG2_KILOBITS = (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160, 0)
# After the block's header and its side information: flags, then the counts of blocks and of bytes, if they say so.
_XING = re.compile(rb".{13,36}?(?:Xing|Info)\0\0\0([\0-\x0f])(.{4})(.{4})", re.DOTALL)
_HAS_BLOCKS, _HAS_BYTES = 1, 2
_EXACT_ENCODERS = re.compile(rb"LAME|Lav[cf]")  # some others count the Xing block too


def _check_mp3(file: File, start: int) -> LengthCheck:
    head = file.read(start, 192)
    xing = _XING.match(head) if _mp3_block_bytes(head, 0) else None
    declared, size = _xing_counts(xing)
    if declared and file.stat.size - start - size in (0, _ID3V1_BYTES) and _EXACT_ENCODERS.search(head):
        return LengthCheck(is_whole=True)
    data = file.read(start, max(0, file.stat.size - start))
    blocks = list(_mp3_blocks(data))
    # Other bytes can look like a block or two. Without a tag, only the end of a cut block may precede the first.
    is_mp3 = blocks and (not blocks[0].start or _are_adjacent(blocks[:3]))
    if not is_mp3 or (not start and blocks[0].start >= _MP3_BLOCK_BYTES):
        raise ValueError("it holds no MP3 audio")
    first, end = blocks[0].start, blocks[-1].stop
    declared, size = _xing_counts(xing := _XING.match(data, first))
    actual = len(blocks) - bool(xing)
    counts_itself = declared == actual + 1 and size == end - first
    if declared not in (0, actual) and not counts_itself:
        raise wrong_length(file, actual, declared, "blocks")
    if end > len(data):
        raise ValueError("it is truncated inside its last block")
    if xing and declared:
        return LengthCheck(MendedFile(file, start + first, end - first, actual.to_bytes(4), xing.start(2) - first))
    # The library guesses the length from the size and the first block, and decodes no further: make it guess high.
    padded = MendedFile(file, start + first, len(data) + len(blocks) * _MP3_BLOCK_BYTES)
    return LengthCheck(padded, frames=actual * (576 if _mp3_halvings(data, first) else 1152))


def _xing_counts(xing: re.Match[bytes] | None) -> tuple[int, int]:
    """The blocks and the bytes that a Xing header declares. Either is 0 if it does not, and both without the first."""
    if not xing or not xing[1][0] & _HAS_BLOCKS:
        return 0, 0
    return int.from_bytes(xing[2]), int.from_bytes(xing[3]) if xing[1][0] & _HAS_BYTES else 0


def _are_adjacent(blocks: list[range]) -> bool:
    return len(blocks) > 2 and all(one.stop == other.start for one, other in pairwise(blocks))


def _mp3_blocks(data: bytes) -> Iterator[range]:
    """The bytes of each block. After a tag or other foreign bytes, a block counts only if another follows it."""
    at = end = 0
    while sync := _MP3_SYNC.search(data, at):
        at = sync.start()
        length = _mp3_block_bytes(data, at)
        if length and (at == end or _mp3_block_bytes(data, at + length)):
            yield range(at, at + length)
            at = end = at + length
        else:
            at += 1


def _mp3_block_bytes(data: bytes, at: int) -> int:
    """Return the size of the block that begins at `at`, or 0 if none does."""
    if not _MP3_SYNC.match(data, at) or at + 2 >= len(data):
        return 0
    bit_rate_code, rate_code, padding = data[at + 2] >> 4, data[at + 2] >> 2 & 3, data[at + 2] >> 1 & 1
    halvings = _mp3_halvings(data, at)
    kilobits = (_MPEG2_KILOBITS if halvings else _MPEG1_KILOBITS)[bit_rate_code]
    if not kilobits or rate_code == len(_MP3_RATES):
        return 0
    return (72_000 if halvings else 144_000) * kilobits // (_MP3_RATES[rate_code] >> halvings) + padding


def _mp3_halvings(data: bytes, at: int) -> int:
    """How often the block's MPEG version halves the rates of MPEG 1."""
    return {3: 0, 2: 1, 0: 2}[data[at + 1] >> 3 & 3]
