"""Files that do not describe themselves: the declaration gives an item's type and shape, and the size their count."""

from loaderd.arrays.layout import Layout
from loaderd.formats.diagnosis import POINTERS
from loaderd.formats.registry import format_beginning_with
from loaderd.formats.source import Source, Stored
from loaderd.protocol.declaration import Key
from loaderd.protocol.dtypes import dtype_from_text


class RawSource(Source):
    """A file of fixed-size items after an optional header, read as one array with a row for each item."""

    scanned = False

    def open(self) -> None:
        head = self.file.read(0, 32)
        if not head or head.startswith(POINTERS):
            raise ValueError("it holds no data")
        if format_beginning_with(head, certainly=True) and not self.options["header_bytes"]:
            raise ValueError("its header would be taken for data")

    def locate(self, key: Key) -> Stored:
        dtype = dtype_from_text(self.options["stored_dtype"])
        shape = (*self.options["shape"], *dtype.shape)
        item_bytes = Layout(dtype.base, shape).nbytes
        if dtype.hasobject or item_bytes <= 0:
            raise self.error(f"it cannot hold items of {dtype.base} and shape {shape}", "Check stored_dtype and shape")
        size, header_bytes = self.file.stat.size, self.options["header_bytes"]
        if size <= header_bytes:
            raise self.error(
                f"it has {size:,} bytes, so no data follows a header of {header_bytes:,}",
                "Check header_bytes, and that the file is complete",
            )
        count, left_over = divmod(size - header_bytes, item_bytes)
        if left_over:
            raise self.error(
                f"its {size - header_bytes:,} bytes of data are not a whole number of {item_bytes:,}-byte items "
                f"({dtype.base}, shape {shape}): {count:,} fit, with {left_over:,} left over",
                "Check stored_dtype, shape and header_bytes, and that the file is complete",
            )
        return self.plain(Layout(dtype.base, (count, *shape)), header_bytes)
