"""Read and write sizes in bytes as people do: "2GB", "512MiB"."""

import re

SMALLEST_SIZE, LARGEST_SIZE = 1000, 2**62  # a smaller one, except 0, has lost its unit
# No single value is decoded, inflated or unpickled beyond this size: a few bytes of header can claim terabytes.
DECODED_LIMIT = 8 * 2**30


def parse_bytes(text: str) -> int:
    """Parse a size such as "2GB" (powers of 1000) or "512MiB" (powers of 1024). Raises ValueError if it is none."""
    if not (size := re.fullmatch(r"\s*(\d+\.?\d*)\s*(?:([KMGT])(I?))?B?\s*", text.upper())):
        raise ValueError(f"{text!r} is no size; write it like '2GB' or '512MiB'")
    count = float(size[1]) * (1024 if size[3] else 1000) ** " KMGT".index(size[2] or " ")
    if 0 < count < SMALLEST_SIZE or count > LARGEST_SIZE:
        raise ValueError(f"{text!r} is {count:g} bytes, which can hardly be meant; write it like '2GB' or '512MiB'")
    return int(count)


def format_bytes(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.0f} {unit}" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:,.1f} TiB"
