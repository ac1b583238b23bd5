"""Warn of a mask that random crops and flips would move off its image."""

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress

import numpy as np

from loaderd.errors import DataError, printable
from loaderd.formats.opening import stored_layout
from loaderd.index.model import NONE, FileTable
from loaderd.protocol.declaration import NEAREST_MODES, CenterCrop, RandomFlip, RandomResizedCrop

PAIRS_OPENED = 4
PROPORTIONS_TOLERANCE = 0.02  # a mask of a lower resolution has rounded sides


def mask_warnings(tables: Mapping[str, FileTable]) -> Iterator[str]:
    """Compare each field of stored values or palette indices with the part's pictures."""
    images = {name: table for name, table in tables.items() if table.spec.decoding.format == "image"}
    pictures = {name: own for name, own in images.items() if own.spec.decoding.options["mode"] not in NEAREST_MODES}
    for name, mask in images.items() if pictures else ():
        if name not in pictures and all(problems := [_mismatch(mask, picture) for picture in pictures.values()]):
            yield printable(f"if '{name}' is a mask of '{next(iter(pictures))}', it will not stay on it: {problems[0]}")


def _mismatch(mask: FileTable, picture: FileTable) -> str:
    """Say why two fields' random operations choose other parts, or return ""."""
    if _random_steps(mask) != _random_steps(picture):
        return "their random crops and flips differ. Give both the same ones, with the same scale, ratio and p."
    steps = mask.spec.operations + picture.spec.operations
    is_cut_first = any(isinstance(step, CenterCrop) for step in steps)  # the files' proportions then say nothing
    are_files = mask.spec.format == picture.spec.format == "image"
    if are_files and not is_cut_first and any(isinstance(step, RandomResizedCrop) for step in steps):
        for group in np.flatnonzero((mask.file != NONE) & (picture.file != NONE))[:PAIRS_OPENED].tolist():
            with suppress(DataError):  # reading will report it
                (own, path), (other, _) = _proportions(mask, group), _proportions(picture, group)
                if not math.isclose(own, other, rel_tol=PROPORTIONS_TOLERANCE):
                    return f"{path} has other proportions than its picture. Check exif=, or give both the same size=."
    return ""


def _random_steps(table: FileTable) -> list[object]:
    steps = (step for step in table.spec.operations if isinstance(step, RandomResizedCrop | RandomFlip))
    return [step if isinstance(step, RandomFlip) else (step.scale, step.ratio) for step in steps]


def _proportions(table: FileTable, group: int) -> tuple[float, str]:
    path = table.files[table.file.item(group)]
    height, width, _ = stored_layout(table.spec.format, path, table.spec.options).shape
    return width / height, path
