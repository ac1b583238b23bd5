"""Choose the crop, the flip and the masks' modes for the image fields of a proposal."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import loaderd as ld
from loaderd.cli._inspection.name_patterns import HELD_OUT, TRAINING
from loaderd.cli._inspection.series import Series, escaped
from loaderd.cli._inspection.snippet import FieldCall, MethodCall
from loaderd.errors import LoaderError

TINY_SIDE = 64  # pictures of one size up to this, such as CIFAR's, are trained on as they are
CROP_SIDE, RESIZED_SIDE = 224, 256  # what most pretrained models expect

_MASKS = {"mask", "masks", "seg", "segmentation", "annotation", "annotations", "label", "labels", "trimap", "trimaps"}
_MEASUREMENTS = {"depth", "disparity"}
_FIRST = MethodCall("channels_first")
_FOR_TRAINING = MethodCall("random_resized_crop", (CROP_SIDE,)), MethodCall("random_flip")
_FOR_EVALUATION = MethodCall("center_crop", (CROP_SIDE,), {"resize": RESIZED_SIDE})


@dataclass(frozen=True)
class Pictures:
    """The image series of a sample. `have_coordinates` says that other fields may refer to places in them."""

    root: str
    series: Sequence[Series]
    have_coordinates: bool

    @cached_property
    def are_cropped(self) -> bool:
        return bool(self.series) and not (self._are_tiny or self.have_coordinates) and self._are_aligned

    def prepared(self, series: Series, call: FieldCall) -> FieldCall:
        """Return a series' field with its mode and operations, if the pictures are cropped."""
        if not self.are_cropped:
            return call
        mode = {"mode": self._modes[id(series)]} if id(series) in self._modes else {}
        crop = (_FOR_EVALUATION,) if self._are_held_out else _FOR_TRAINING
        return replace(call, keywords={**call.keywords, **mode}, methods=(*crop, _FIRST))

    def notes(self) -> Iterator[str]:
        if self.are_cropped and self._are_held_out:
            yield f"These seem to be held out. To train, use {_chain(_FOR_TRAINING)} in place of the crop."
        elif self.are_cropped:
            yield f"For validation, use {_FOR_EVALUATION} in place of the random crop and flip."
        elif self.series and self._are_tiny:
            crop = MethodCall("random_resized_crop", (self.series[0].layouts[0].shape[:2],), {"scale": (0.5, 1.0)})
            yield f"Small pictures are left as they are. To augment them, add {crop}.random_flip()."
        elif self.series:
            yield "The pictures are not cropped or flipped, since other fields may depend on their geometry."
        if self.series and not self.are_cropped:
            yield f"For PyTorch's order of axes, add {_FIRST}."
        if self.are_cropped and len(self.series) > 1:
            yield "A sample's pictures share their crop and flip."
        if self.are_cropped and self._modes:
            yield "Fields with a mode= keep their stored numbers, which resizing does not blend."
        elif len(self.series) > 1:
            yield 'Images arrive as RGB colours. For the class numbers in a mask, give its field mode="P".'

    @cached_property
    def _are_tiny(self) -> bool:
        return all(len(_sizes(series)) == 1 and max(*_sizes(series).pop()) <= TINY_SIDE for series in self.series)

    @cached_property
    def _are_aligned(self) -> bool:
        """Whether a sample's pictures have one size, unlike those for super-resolution. A mask may be coarser."""
        first, *others = (series for series in self.series if id(series) not in self._modes)
        return all(
            value.layout.shape[:2] == own.layout.shape[:2]
            for series in others
            for ids, value in series.values.items()
            if value and (own := first.values.get(ids))
        )

    @cached_property
    def _are_held_out(self) -> bool:
        said = self.series[0].words | {re.sub(r"[\d_-]+$", "", os.path.basename(self.root).lower())}
        return bool(said & HELD_OUT) and not said & TRAINING

    @cached_property
    def _modes(self) -> dict[int, str | None]:
        """The modes of the series whose names say that they are masks or measurements, by the series' ids."""
        shared = set.intersection(*(series.words for series in self.series))
        named = [series for series in self.series if (series.words - shared) & (_MASKS | _MEASUREMENTS)]
        if len(named) == len(self.series):
            named.remove(max(named, key=lambda series: series.nbytes))
        return {id(series): "P" if self._has_indices(series) else None for series in named}

    def _has_indices(self, series: Series) -> bool:
        """Whether a series' first sound file has a palette or 8-bit grey."""
        path = next(file.path for ids, file in series.files.members if series.values.get(ids))
        try:
            mask, stored = (ld.image(f"./{escaped(path)}", mode) for mode in ("P", None))
            return bool(ld.dataset(mask=mask, stored=stored, root=self.root)[0]["stored"].dtype == "uint8")
        except (LoaderError, ValueError):
            return False


def _sizes(series: Series) -> set[tuple[int, ...]]:
    return {layout.shape[:2] for layout in series.layouts}


def _chain(methods: Sequence[MethodCall]) -> str:
    return "".join(map(str, methods))
