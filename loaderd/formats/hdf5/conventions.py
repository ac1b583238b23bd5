"""What netCDF, MATLAB, pandas and AnnData mean by what they store in HDF5. Attributes say so."""

from typing import Any, NamedTuple

import h5py
import numpy as np
from h5py import h5a, h5d

from loaderd.arrays.cf_packing import ATTRIBUTES, CfPacking
from loaderd.arrays.layout import Layout
from loaderd.formats.source import Source
from loaderd.formats.unpacking import AS_STORED, packing_to_apply, with_parsed_fills
from loaderd.protocol.declaration import Key

_DIMENSION = "This is a netCDF dimension but not a netCDF variable"
_KNOWN = {name.encode() for name in ATTRIBUTES} | {b"NAME", b"encoding-type", b"categories", b"PSEUDOATOM"}
_KNOWN |= {b"MATLAB_class", b"MATLAB_empty", b"MATLAB_sparse", b"MATLAB_object_decode", b"value_type", b"shape"}
_KNOWN |= {b"DIMENSION_LIST", b"REFERENCE_LIST"}
_MATLAB_TYPES = {"double": "f8", "single": "f4", "logical": "u1", "char": "u2", "cell": "O", "struct": "O"}
_MATLAB_TYPES |= {f"{sign}int{bits}": f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)}
_ANNDATA_PARTS = {
    "csr_matrix": "data, indices and indptr",
    "csc_matrix": "data, indices and indptr",
    "categorical": "codes and categories",
    "nullable-integer": "values and mask",
    "nullable-boolean": "values and mask",
    "nullable-string-array": "values and mask",
}


class Meaning(NamedTuple):
    """How a dataset's value differs from what it stores."""

    empty: bool = False  # it stores the dimensions of an empty array
    packing: CfPacking | None = None


class NoArray(NamedTuple):
    """Why an object that its writer shows as a variable has no array to read."""

    cause: str
    remedy: str
    is_data: bool = True  # whether passing over it deserves a warning


class Attributes:
    """The attributes of one object. It is false if no convention knows any of them, which is quickly found out."""

    def __init__(self, owner: Any) -> None:
        names: list[bytes] = []
        if h5a.get_num_attrs(owner):
            h5a.iterate(owner, names.append)
        self._owner, self._names = owner, _KNOWN.intersection(names)

    def __bool__(self) -> bool:
        return bool(self._names)

    def __contains__(self, name: str) -> bool:
        return name.encode() in self._names

    def get(self, name: str) -> Any:
        """Return an attribute's value, with text as `str`, or None."""
        value = h5py.HLObject(self._owner).attrs[name] if name in self else None
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    def text(self, name: str) -> str:
        return value if isinstance(value := self.get(name), str) else ""

    @property
    def has_dimensions(self) -> bool:
        return "DIMENSION_LIST" in self or "REFERENCE_LIST" in self

    def packing(self) -> dict[str, Any]:
        return with_parsed_fills({name: self.get(name) for name in ATTRIBUTES if name in self})


def why_no_array(attributes: Attributes) -> NoArray | None:
    """Recognise a dataset that only stands in for a variable, or a group that holds the parts of one."""
    if not attributes:
        return None
    if attributes.text("NAME").startswith(_DIMENSION):
        return NoArray("it is a netCDF dimension without a variable, so it has no values", "Name a variable", False)
    if "MATLAB_sparse" in attributes:
        return NoArray("it is a sparse MATLAB matrix", "Save it after full(), or read its parts: data, ir and jc")
    if parts := _ANNDATA_PARTS.get(kind := attributes.text("encoding-type")):
        return NoArray(f"it is AnnData's {kind}, not an array", f"Store it as an array, or read its parts: {parts}")
    return None


def holds_data(node: Any) -> bool:
    """Whether an object is an array. Writers leave a scalar or an empty one for a group that is absent."""
    if not isinstance(node, h5d.DatasetID) or "MATLAB_empty" in Attributes(node):
        return False
    # For the shape of a virtual one, HDF5 would open its sources.
    return node.get_create_plist().get_layout() == h5d.VIRTUAL or (bool(node.shape) and 0 not in node.shape)


def meaning_of(source: Source, dataset: Any, attributes: Attributes, key: Key) -> Meaning:
    """Find what a dataset's attributes make of it under the field's `unpack`. Warns of those that are not applied."""
    if not attributes:
        return Meaning()
    if "MATLAB_empty" in attributes and np.any(attributes.get("MATLAB_empty")):
        return Meaning(empty=True)
    if source.options.get("unpack") is False:
        return Meaning()
    if "MATLAB_object_decode" in attributes:
        cause = f"it is a MATLAB object of class {attributes.text('MATLAB_class')}, and stores only a handle"
        raise source.error(cause, "Save it as numbers or char", key)
    if "value_type" in attributes and attributes.text("shape").endswith("\n."):  # PyTables pickles a tuple
        cause = "it is the placeholder that pandas stores for an empty array"
        raise source.error(cause, "Leave this table out, or write it with format='table'", key)
    if surprise := _surprise(attributes):
        source.warn("encoded", surprise, f"Decode it in a transform, and pass {AS_STORED}", key)
    return Meaning(packing=packing_to_apply(source, dataset.dtype, attributes.packing(), key))


def check_source_packing(source: Source, own: dict[str, Any], origin: Any, path: str, key: Key) -> None:
    """Warn, or raise under `unpack=True`, if a virtual dataset does not state the packing of one of its sources."""
    if (unpack := source.options.get("unpack")) is False or not (stated := Attributes(origin).packing()):
        return
    differing = {name: it for name, it in stated.items() if list(np.ravel(it)) != list(np.ravel(own.get(name, ())))}
    try:
        changes = (packing := CfPacking.of(origin.dtype, differing)) and packing.changes
    except ValueError:
        changes = "scale_factor or add_offset"
    if changes:
        cause = f"its virtual source {path} has its own {changes}, which a virtual dataset does not apply"
        if unpack:
            raise source.error(cause, "Declare the source files themselves, with a pattern", key)
        source.warn("packed", cause, f"Declare the source files with unpack=True, or pass {AS_STORED}", key)


def empty_layout(dimensions: np.ndarray, attributes: Attributes) -> Layout:
    """Describe an empty MATLAB array. Its axes are reversed, like those of every other."""
    shape = tuple(int(length) for length in dimensions.ravel()[::-1])
    dtype = np.dtype(_MATLAB_TYPES.get(attributes.text("MATLAB_class"), "f8"))
    return Layout(dtype, shape if 0 in shape else (0, 0))  # a struct without fields has a size


def _surprise(attributes: Attributes) -> str:
    if attributes.text("MATLAB_class") == "char":
        return "it is MATLAB text, and arrives as its UTF-16 codes"
    if attributes.text("PSEUDOATOM") == "object":
        return "it holds Python objects, and arrives as the bytes of their pickles"
    if isinstance(attributes.get("categories"), h5py.Reference):
        return "it is an AnnData categorical, and arrives as codes that may differ from file to file"
    return ""
