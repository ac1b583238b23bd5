"""Notice files that a pattern passes over only because their extension is spelled another way."""

from collections.abc import Collection, Iterable, Iterator

from loaderd.errors import examples, printable
from loaderd.index.model import Texts
from loaderd.index.patterns.syntax import Pattern

_SYNONYMS = "jpg jpeg jpe jfif", "tif tiff", "h5 hdf5 hdf", "nc nc4", "pkl pickle", "pt pth", "aif aiff", "wav wave"


def respellings(pattern: Pattern, listed: Collection[str]) -> list[Pattern]:
    """Return the pattern with each of the `listed` extensions that is another spelling of its own."""
    own = pattern.extension.lower()
    same = next((names.split() for names in _SYNONYMS if own in names.split()), [own])
    spellings = {spelling for spelling in listed if spelling.lower() in same} - {pattern.extension}
    return [pattern.with_extension(spelling) for spelling in sorted(spellings) if own]


def near_miss_warnings(near_misses: dict[str, str], used: Iterable[Texts]) -> Iterator[str]:
    """Yield a warning for each pattern whose near misses, given by path, are not among the files that are `used`."""
    if not (unused := dict(near_misses)):
        return
    for files in used:
        for number in range(len(files)):
            unused.pop(files[number], None)
    for pattern in dict.fromkeys(unused.values()):
        paths = sorted(path for path, missed_by in unused.items() if missed_by == pattern)
        yield printable(
            f"the pattern '{pattern}' passes over {len(paths):,} file(s) whose extension is spelled otherwise: "
            f"{examples(paths, len(paths))}. To read them too, end the pattern in .* or add a dataset of them with +. "
            "To leave them out, list the wanted files in a table."
        )
