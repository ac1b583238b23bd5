"""An unpickler that imports nothing, calls nothing and hashes nothing: it writes down what the pickle asks for."""

import pickle
import re
import struct
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

from loaderd.formats.containers.blobs import Blob
from loaderd.formats.unpickling import arrays
from loaderd.formats.unpickling.nodes import SHORT_BYTES, Call, Encoded, Global, as_fields, as_text

PERSISTENT = "a persistent id"  # the name of the Call that stands for one

LONG_TEXT_BYTES = 64 * 2**10  # longer text stays in the file: in protocols 1 and 2 it is most likely an array
BYTES_PER_OPCODE = 48  # roughly what the nodes take in memory

_RENAMED = {"__builtin__": "builtins", "copy_reg": "copyreg"}
_BYTES_TYPES = {"_codecs.encode": bytes, "builtins.bytes": bytes, "builtins.bytearray": bytearray}
_LATIN1 = ("latin1", "latin-1")
_NUMBER_OPCODES = pickle.BININT1, pickle.BININT2, pickle.BININT, pickle.BINFLOAT
_NUMBERS = re.compile(rb"(?:K.|M..|J....|G........){8,}", re.DOTALL)  # the same opcodes, with their arguments
_Handler = Callable[[Any], None]


class Recorder(pickle._Unpickler):
    """Reads one dump after another from a blob. The standard library handles the stack, the memo and the scalars."""

    dispatch: ClassVar[dict[int, _Handler]] = dict(pickle._Unpickler.dispatch)
    memo: dict[int, Any]
    pop_mark: Callable[[], list[Any]]

    def __init__(self, blob: Blob) -> None:
        self._blob, self._stream = blob, blob.stream()
        super().__init__(self._stream)
        self.read, self.readline = self._stream.read, self._stream.readline
        self.calls: list[Call] = []
        self.uses_joblib = False
        self._skipped_bytes = self._numbers = 0

    @property
    def rest(self) -> Blob:
        """The part of the blob that has not been read yet."""
        position = self._stream.tell()
        return self._blob.part(position, self._blob.size - position)

    def load(self) -> Any:
        """Record the next dump and return its root node. Raises ValueError if it is truncated or malformed.

        Frames only batch reads, so reading straight through them keeps every offset true.
        """
        self.memo, self._skipped_bytes, self._numbers = {}, 0, 0
        self.metastack: list[list[Any]] = []
        self.stack: list[Any] = []
        self.append = self.stack.append
        start, read, dispatch, count = self._stream.tell(), self.read, self.dispatch, 0
        try:
            while (opcode := read(1)) != b".":
                dispatch[opcode[0]](self)
                count += 1
            value = self.stack.pop()
        except (LookupError, AttributeError, TypeError, struct.error, pickle.UnpicklingError) as error:
            if not self.rest.size:
                raise ValueError("it is truncated: it ends inside a pickle") from error
            raise ValueError(f"its pickle makes no sense at byte {self._stream.tell() - 1:,}") from error
        count += self._numbers
        self._blob.source.retained_bytes += self._stream.tell() - start - self._skipped_bytes + count * BYTES_PER_OPCODE
        return value

    def find_class(self, module: str, name: str, /) -> Global:
        return Global(f"{_RENAMED.get(module, module)}.{name}".replace("numpy.core.", "numpy._core."))

    def get_extension(self, code: int) -> None:
        self.append(Global(f"the copyreg extension {code}"))

    def persistent_load(self, pid: Any, /) -> Call:
        self.calls.append(call := Call(PERSISTENT, (pid,)))
        return call

    def _instantiate(self, callee: Any, args: Any) -> None:
        """Record a call.

        This is the standard library's hook for INST and OBJ, and the other calls pass through it too.
        """
        if not isinstance(callee, Global | Call) or not isinstance(args, tuple | list):
            raise pickle.UnpicklingError
        name = callee.name if isinstance(callee, Global) else "the result of another call"
        if name in _BYTES_TYPES and (spelled := self._spelled_bytes(_BYTES_TYPES[name], args)):
            self.append(spelled)
        else:
            self.calls.append(call := Call(name, tuple(args)))
            self.append(call)

    def _spelled_bytes(self, kind: type, args: Any) -> Encoded | None:
        """Recognise a call that only makes bytes or a bytearray, or return None.

        Older protocols have no opcodes for those, and spell them as calls on Latin-1 text.
        """
        match args:
            case ():
                return Encoded(Blob.holding(self._blob.source, b""), kind)
            case (Blob() as blob,) | (Encoded(blob, verbatim=True),):
                return Encoded(blob, kind)
            case (str(text), codec) if as_text(codec) in _LATIN1:
                return Encoded(Blob.decoding(self._blob.source, len(text), partial(text.encode, "latin1")), kind)
            case (Encoded(blob, verbatim=False), *codec) if all(as_text(name) in _LATIN1 for name in codec):
                return Encoded(blob, lambda data: kind(data.decode().encode("latin1")), verbatim=False)
        return None

    def _decode_string(self, data: bytes) -> Encoded:
        """The standard library's hook for protocol 0's escaped strings."""
        return Encoded(Blob.holding(self._blob.source, data), _python2_text)

    def _size(self, width: int) -> int:
        return int.from_bytes(self.read(width), "little")

    def _take(self, size: int) -> Blob:
        """Consume the next `size` bytes as a blob. Short ones are read, and longer ones are skipped."""
        blob = self._blob.part(self._stream.tell(), size)
        if size <= SHORT_BYTES:
            blob.known = self.read(size)
        else:
            self._stream.seek(size, 1)
            self._skipped_bytes += size
        return blob

    def _load_text(self, width: int) -> None:
        size = self._size(width)
        if size <= LONG_TEXT_BYTES:
            self.append(_text(self.read(size)))
        else:
            self.append(Encoded(self._take(size), _text, verbatim=False))

    def _load_mark(self) -> None:
        """Begin a group of items. The numbers that it begins with go to the C unpickler, which is far quicker."""
        self.metastack.append(self.stack)
        self.stack = []
        self.append = self.stack.append
        while run := _NUMBERS.match(self._stream.peek()):
            self.stack += (numbers := pickle.loads(pickle.MARK + self.read(run.end()) + pickle.LIST + pickle.STOP))
            self._numbers += len(numbers)
            if self._stream.peek()[:1] in _NUMBER_OPCODES:  # it lies across the end of the stream's buffer
                self.dispatch[self.read(1)[0]](self)

    def _load_long4(self) -> None:
        self.append(int.from_bytes(self._take(self._size(4)).load(), "little", signed=True))

    def _load_call(self) -> None:
        args = self.stack.pop()
        self._instantiate(self.stack.pop(), args)

    def _load_call_with_keywords(self) -> None:
        keywords, args = self.stack.pop(), self.stack.pop()
        self._instantiate(self.stack.pop(), (args, keywords))

    def _load_dict(self) -> None:
        items = self.pop_mark()
        self.append(Call("builtins.dict", pairs=list(zip(items[::2], items[1::2], strict=True))))

    def _load_frozenset(self) -> None:
        items = self.pop_mark()
        self.append(Call("builtins.frozenset", items=items))

    def _load_next_buffer(self) -> None:
        raise self._blob.source.error(
            "its arrays were pickled out of band, so their bytes are not in the file", "Save it without buffer_callback"
        )

    def _load_build(self) -> None:
        state, call = self.stack.pop(), self.stack[-1]
        if not isinstance(call, Call):
            raise pickle.UnpicklingError
        call.state = state
        if call.name.endswith("joblib.numpy_pickle.NumpyArrayWrapper"):
            self.stack[-1] = self._joblib_array(as_fields(state))

    def _joblib_array(self, wrapper: dict[str, Any]) -> Any:
        """Record the array that follows a joblib wrapper.

        joblib interrupts the pickle after each wrapper with the array's bytes, or a whole pickle of its objects.
        """
        self.uses_joblib = True
        layout = arrays.layout_of(wrapper["dtype"], wrapper["shape"], wrapper["order"])
        if arrays.holds_objects(layout):
            inner = Recorder(self.rest)
            array = inner.load()
            self.calls += inner.calls
            self._take(self.rest.size - inner.rest.size)
            return array
        if wrapper.get("numpy_array_alignment_bytes") is not None:
            self.read(self._size(1))
        return arrays.filled(layout, self._take(layout.nbytes))

    dispatch[pickle.FRAME[0]] = lambda self: self.read(8)
    dispatch[pickle.SHORT_BINBYTES[0]] = lambda self: self.append(self._take(self._size(1)))
    dispatch[pickle.BINBYTES[0]] = lambda self: self.append(self._take(self._size(4)))
    dispatch[pickle.BINBYTES8[0]] = lambda self: self.append(self._take(self._size(8)))
    dispatch[pickle.BYTEARRAY8[0]] = lambda self: self.append(Encoded(self._take(self._size(8)), bytearray))
    dispatch[pickle.SHORT_BINSTRING[0]] = lambda self: self.append(Encoded(self._take(self._size(1)), _python2_text))
    dispatch[pickle.BINSTRING[0]] = lambda self: self.append(Encoded(self._take(self._size(4)), _python2_text))
    dispatch[pickle.BINUNICODE[0]] = lambda self: self._load_text(4)
    dispatch[pickle.BINUNICODE8[0]] = lambda self: self._load_text(8)
    dispatch[pickle.MARK[0]] = _load_mark
    dispatch[pickle.LONG4[0]] = _load_long4
    dispatch[pickle.EMPTY_DICT[0]] = lambda self: self.append(Call("builtins.dict"))
    dispatch[pickle.DICT[0]] = _load_dict
    dispatch[pickle.EMPTY_SET[0]] = lambda self: self.append(Call("builtins.set"))
    dispatch[pickle.FROZENSET[0]] = _load_frozenset
    dispatch[pickle.REDUCE[0]] = dispatch[pickle.NEWOBJ[0]] = _load_call
    dispatch[pickle.NEWOBJ_EX[0]] = _load_call_with_keywords
    dispatch[pickle.BUILD[0]] = _load_build
    dispatch[pickle.NEXT_BUFFER[0]] = _load_next_buffer


def _text(data: bytes) -> str:
    return data.decode("utf-8", "surrogatepass")


def _python2_text(data: bytes) -> str | bytes:
    """Decode a Python 2 string as UTF-8, or else keep its bytes: Python 2 had one type for both."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data
