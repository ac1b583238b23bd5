"""The words by which people name the parts of a dataset, in paths, keys and columns."""

import re

TRAINING = {"train", "training"}
HELD_OUT = {"val", "valid", "validation", "test", "testing", "dev", "eval"}
ACTIONS = {"action", "actions"}
STEP_ROLES = {"obs", "observation", "observations", "next"}  # in keys only, since a class may be called so

_LABELS = {"label", "labels"}
_TARGET_ROLES = {"y", "target", "targets", *_LABELS}
_MASK_ROLES = {"mask", "masks", "seg", "gt", "truth", "annotations", "depth", *_LABELS}

# An array that has a label for each sample.
TARGETS = {"class", "classes", "gnd", *_TARGET_ROLES}
# A picture whose numbers are classes or measurements, and no colours.
MASKS = {"segmentation", "annotation", "trimap", "trimaps", "disparity", *_MASK_ROLES}
# The commonest names of fields, which set a field apart from a class or an id.
ROLES = {
    *("x", "input", "inputs", "output", "outputs", "source", "src", "tgt", "data", "feature", "features"),
    *("image", "images", "img", "imgs", "rgb"),
    *("noisy", "clean", "mix", "mixture", "lr", "hr", "blur", "sharp", "left", "right", "before", "after"),
    *_TARGET_ROLES,
    *_MASK_ROLES,
}

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")


def words(text: str) -> set[str]:
    """Split text into its lower-case words, at changes of case too."""
    return {word.lower() for word in _WORD.findall(text)}
