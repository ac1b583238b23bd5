"""Choose the crop, the flip and the masks' modes for the image fields of a proposal."""

import os
import warnings
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

import loaderd as ld
from loaderd.cli._inspection.grouping.file_sets import escaped
from loaderd.cli._inspection.grouping.series import Series
from loaderd.cli._inspection.lexicon import MASKS, words
from loaderd.cli._inspection.proposing.fields import call_of
from loaderd.cli._inspection.snippet import FieldCall, FirstChannel, MethodCall
from loaderd.errors import LoaderError

TINY_SIDE = 64  # pictures of one size up to this, such as CIFAR's, are trained on as they are
CROP_SIDE, RESIZED_SIDE = 224, 256  # what most pretrained models expect

_ANNOTATIONS = {"annotation", "annotations", "instances"}
_FIRST = MethodCall("channels_first")
_FOR_TRAINING = MethodCall("random_resized_crop", (CROP_SIDE,)), MethodCall("random_flip")
_FOR_EVALUATION = MethodCall("center_crop", (CROP_SIDE,), {"resize": RESIZED_SIDE})


@dataclass(frozen=True)
class Pictures:
    """The image series of a sample.

    Attributes:
        have_coordinates: Other fields may refer to places in them.
        annotations: The texts and documents that may refer to such places. Empty if the pictures have labels.
    """

    root: str
    series: Sequence[Series]
    are_held_out: bool
    have_coordinates: bool
    annotations: Collection[str]

    @cached_property
    def are_cropped(self) -> bool:
        return self._may_move and not self._are_tiny and self._are_aligned

    def has_mode(self, series: Series) -> bool:
        """Whether a series is declared with its stored numbers. Without a crop, only a palette is cause enough."""
        return id(series) in self._masks and (self.are_cropped or series.has_palette)

    def prepared(self, series: Series, call: FieldCall) -> FieldCall:
        """Return a series' field with its keywords and operations, if it holds pictures."""
        if series.files.format != "image":
            return call
        keywords: dict[str, object] = {}
        crop = (_FOR_EVALUATION,) if self.are_held_out else _FOR_TRAINING
        methods = [*crop, _FIRST] if self.are_cropped else []
        if self.has_mode(series):
            mode, is_flat = self._reading_of(series)
            keywords["mode"] = mode
            if is_flat:  # as losses take their classes
                methods[-1:] = [FirstChannel()]
        if self._are_turned:
            keywords["exif"] = True
        return replace(call, keywords={**call.keywords, **keywords}, methods=tuple(methods))

    def notes(self) -> Iterator[str]:
        if self.are_cropped and self.are_held_out:
            yield f"These seem to be held out. To train, use {_chain(_FOR_TRAINING)} in place of the crop."
        elif self.are_cropped:
            yield f"For validation, use {_FOR_EVALUATION} in place of the random crop and flip."
        elif self.series and self._are_tiny:
            crop = MethodCall("random_resized_crop", (self.series[0].layouts[0].shape[:2],), {"scale": (0.5, 1.0)})
            yield f"Small pictures are left as they are. To augment them, add {crop}.random_flip()."
        elif self._annotation:
            yield f"The pictures are not cropped or flipped, since files such as {self._annotation} may hold boxes."
        elif self.series:
            yield "The pictures are not cropped or flipped, since other fields may depend on their geometry."
        if self.series and not self.are_cropped:
            but = ", except to a mask. Its crops and flips go before [..., 0]" * any(map(self.has_mode, self.series))
            yield f"For PyTorch's order of axes, add {_FIRST}{but}."
        if self._are_turned:
            yield "exif=True turns the pictures upright that ask for it."
        elif any(series.traits["exif"] for series in self.series):
            yield "Some pictures ask to be turned. Pass exif=True if their labels were made upright, else exif=False."
        if self.are_cropped and len(self.series) > 1:
            yield "A sample's pictures share their crop and flip."
        if any(map(self.has_mode, self.series)):
            yield "Fields with a mode= keep their stored numbers, which resizing does not blend."
        elif len(self.series) > 1:
            yield 'Images arrive as RGB colours. For the class numbers in a mask, give its field mode="P".'

    @property
    def _may_move(self) -> bool:
        """Whether there are pictures, and nothing seems to refer to places in them."""
        return bool(self.series) and not (self.have_coordinates or self._annotation)

    @cached_property
    def _are_tiny(self) -> bool:
        return all(len(_sizes(series)) == 1 and max(*_sizes(series).pop()) <= TINY_SIDE for series in self.series)

    @cached_property
    def _are_aligned(self) -> bool:
        """Whether a sample's pictures have one size, unlike those for super-resolution. A mask may be coarser."""
        first, *others = (series for series in self.series if id(series) not in self._masks)
        return all(
            value.layout.shape[:2] == own.layout.shape[:2]
            for series in others
            for ids, value in series.values.items()
            if value and (own := first.values.get(ids))
        )

    @cached_property
    def _are_turned(self) -> bool:
        """Whether some ask to be turned, and nothing else may have been made for them as they are stored."""
        return self._may_move and all(series.traits["exif"] for series in self.series)

    @cached_property
    def _annotation(self) -> str | None:
        """A file that annotates the pictures: one of those that most of them have by their names, or one for all."""
        if len(self.series) != 1 or not self.annotations:
            return None
        by_stem = {_stem(path): path for path in self.annotations}
        own = [by_stem.get(_stem(file.path)) for _, file in self.series[0].files.members]
        if 2 * own.count(None) < len(own):
            return next(filter(None, own))
        return next((path for path in self.annotations if words(path) & _ANNOTATIONS), None)

    @cached_property
    def _masks(self) -> set[int]:
        """The ids of the series that are masks or measurements: by their names, or by a palette beside a photo."""
        if len(self.series) < 2:
            return set()
        shared = set.intersection(*(series.words for series in self.series))
        has_photo = not all(series.has_palette for series in self.series)
        masks = [
            series for series in self.series if (series.words - shared) & MASKS or (has_photo and series.has_palette)
        ]
        if len(masks) == len(self.series):
            masks.remove(max(masks, key=lambda series: (not series.has_palette, series.nbytes)))
        return set(map(id, masks))

    def _reading_of(self, series: Series) -> tuple[str | None, bool]:
        """Choose a mask's mode by its first sound file, and say whether that has one channel."""
        stored = self._first_of(series, None)
        is_flat = stored is not None and stored.shape[2] == 1
        has_indices = stored is not None and stored.dtype == "uint8" and self._first_of(series, "P") is not None
        return "P" if has_indices else None, is_flat

    def _first_of(self, series: Series, mode: str | None) -> np.ndarray | None:
        stored = series.whole or series
        path = next(file.path for ids, file in stored.files.members if stored.values.get(ids))
        cut = () if stored is series else (MethodCall("rows"),)
        call = replace(call_of(stored, f"./{escaped(path)}", cut), keywords={"mode": mode})
        try:
            with warnings.catch_warnings(action="ignore"):  # those of the declaration itself are reported
                return np.asarray(ld.dataset(x=call.build(), root=self.root)[0]["x"])
        except (LoaderError, ValueError):
            return None


def _stem(path: str) -> str:
    return os.path.splitext(os.path.basename(path))[0]


def _sizes(series: Series) -> set[tuple[int, ...]]:
    return {layout.shape[:2] for layout in series.layouts}


def _chain(methods: Sequence[MethodCall]) -> str:
    return "".join(map(str, methods))
