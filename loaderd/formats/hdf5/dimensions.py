"""netCDF's unlimited dimensions. Each is as long as its longest variable, while HDF5 stores only what was written."""

from contextlib import suppress
from typing import Any

import h5py


class UnlimitedDimensions:
    """Measures the unlimited dimensions that one source's variables have, once each."""

    def __init__(self) -> None:
        self._lengths: dict[tuple[str, str], int] = {}  # by file and name

    def shortfall(self, variable: h5py.Dataset, path: str) -> str:
        """Say along which dimension a variable is shorter than netCDF shows it, if any."""
        attributes, file = variable.attrs, variable.file
        for axis in (axis for axis, limit in enumerate(variable.maxshape) if limit is None):
            with suppress(KeyError, IndexError, TypeError, ValueError):  # other writers leave references dangling
                is_coordinate = axis == 0 and "REFERENCE_LIST" in attributes
                scale = variable if is_coordinate else file[attributes["DIMENSION_LIST"][axis][0]]
                if (path, scale.name) not in self._lengths:
                    self._lengths[path, scale.name] = _length(scale)
                if (written := variable.shape[axis]) < (length := self._lengths[path, scale.name]):
                    name = scale.name.rpartition("/")[2]
                    return f"only {written:,} of the {length:,} steps of its unlimited dimension '{name}' were written"
        return ""


def _length(scale: Any) -> int:
    if "_Netcdf4Dimid" not in scale.attrs:  # HDF5's own scales say nothing of length
        return 0
    users = [(scale, 0), *((scale.file[user], axis) for user, axis in scale.attrs["REFERENCE_LIST"])]
    # For the shape of a virtual dataset, HDF5 would open its sources.
    return max((int(user.shape[axis]) for user, axis in users if user.chunks), default=0)
