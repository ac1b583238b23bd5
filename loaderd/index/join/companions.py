"""Notice that a placeholder has matched a sample's companion, as "{key}.png" matches 17.seg.png beside 17.png."""

import re

import numpy as np

from loaderd.index.join.relations import Relation
from loaderd.index.match.entries import OWN, Vocabulary

COMPANION_REMEDY = "If it is no sample, list the samples in a table, or keep such files in a folder of their own"
_BEFORE_SUFFIX = re.compile(r"[._-](?=[^\W\d])")  # a number after it more likely counts samples


def find_companion(groups: Relation, vocabulary: Vocabulary) -> tuple[int, str] | None:
    """Find a group with a value that is another of its placeholder's values and a suffix. Also describes that."""
    for name, codes in groups.codes.items():
        if name.startswith(OWN):
            continue
        known = set(texts := vocabulary.texts(name))
        for group in np.sort(np.unique(codes, return_index=True)[1]).tolist():
            text = texts[codes.item(group)]
            for at in (match.start() for match in _BEFORE_SUFFIX.finditer(text)):
                if text[:at] in known:
                    return group, (
                        f"{{{name}}} has matched the suffix {text[at:]!r} too, "
                        f"so this seems to belong to the sample {name}={text[:at]}"
                    )
    return None
