"""Recognise the arrays that together store a sparse matrix, so that its non-zeros are never taken for samples."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from loaderd.arrays.layout import Layout
from loaderd.cli._inspection.surveying.values import Contents, FoundValue
from loaderd.protocol.declaration import Key

_SCHEMES = (
    {"data", "indices", "indptr"},  # CSR, CSC and BSR, from SciPy, AnnData and 10x Genomics
    {"data", "row", "col", "shape"},  # COO. Without its shape it may as well be a table
    {"data", "coords", "shape"},
    {"data", "offsets", "shape", "format"},  # DIA
    {"data", "ir", "jc"},  # MATLAB
    {"values", "crow_indices", "col_indices"},  # PyTorch's names
    {"values", "ccol_indices", "row_indices"},
    {"values", "indices", "dense_shape"},  # TensorFlow's
)
_DESCRIPTIONS = {"shape", "format", "_is_array", "fill_value"}
_PART = re.compile(rf"(.*?[._-])??({'|'.join(sorted(_DESCRIPTIONS.union(*_SCHEMES)))})", re.DOTALL)
_SPARSE = frozenset(["sparse"])


class _Matrix(NamedTuple):
    """The keys of one sparse matrix."""

    key: Key  # of its group, or a pattern for its parts where they share a prefix, as adj_data and adj_indptr do
    stored: Key  # of its non-zeros
    parts: list[Key]


def with_sparse_matrices(contents: Contents) -> Contents:
    """Replace the parts of each sparse matrix in a file by one value, which has the trait "sparse"."""
    values = dict(contents)
    for matrix in list(_matrices(values)):
        if stored := values[matrix.stored]:
            size = sum(part.layout.nbytes for key in matrix.parts if (part := values.pop(key)))
            values[matrix.key] = FoundValue(Layout(stored.layout.dtype, stored.layout.shape), traits=_SPARSE, size=size)
    return tuple(values.items())


def traits_of_sparse_files(paths: Iterable[str]) -> dict[str, str]:
    """Find the files that each hold one part of a sparse matrix, and give each "sparse" or "sparse part"."""
    by_key = {tuple(os.path.splitext(path)[0].split("/")): path for path in paths}
    return {
        by_key[key]: "sparse" if key == matrix.stored else "sparse part"
        for matrix in _matrices(by_key)
        for key in matrix.parts
    }


def _matrices(keys: Iterable[Key]) -> Iterator[_Matrix]:
    groups: dict[Key, dict[str, Key]] = defaultdict(dict)
    for key in keys:
        if key and (match := _PART.fullmatch(key[-1])):
            groups[(*key[:-1], f"{match[1]}*") if match[1] else key[:-1]][match[2]] = key
    for group, members in groups.items():
        if scheme := next((scheme for scheme in _SCHEMES if scheme <= members.keys()), None):
            parts = [key for name, key in members.items() if name in scheme | _DESCRIPTIONS]
            yield _Matrix(group, members["data" if "data" in scheme else "values"], parts)
