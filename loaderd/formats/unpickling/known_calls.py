"""The calls that a pickle may make without trust, and the node that each stands for.

A meaning refers to its call's arguments and never copies them, since a small pickle can repeat a large call at will.
"""

from collections.abc import Callable, Container, Iterable
from typing import Any

from loaderd.formats.containers.blobs import Blob
from loaderd.formats.unpickling import arrays, tensors
from loaderd.formats.unpickling.nodes import (
    SHORT_BYTES,
    Call,
    DictNode,
    Encoded,
    Global,
    NeedsTrust,
    SetNode,
    Unsupported,
    as_sizes,
)
from loaderd.formats.unpickling.recorder import PERSISTENT


def resolve(node: Any, exposed_ids: Container[int] = ()) -> Any:
    """Interpret a recorded node, one level deep. The result is never a Call or a Global.

    Raises NeedsTrust if that would take running code, or if the node is among `exposed_ids`.
    """
    if id(node) in exposed_ids:
        raise NeedsTrust("a value that another class may change")
    if isinstance(node, Call):
        if node.meaning is None:
            node.meaning = _meaning(node)
        return resolve(node.meaning, exposed_ids)
    if isinstance(node, Global):
        raise NeedsTrust(node.name)
    if isinstance(node, Blob | Encoded) and (node if isinstance(node, Blob) else node.blob).size <= SHORT_BYTES:
        return node.load()
    return node


def exposed(calls: Iterable[Call]) -> set[int]:
    """Find the ids of the lists and calls that unknown code receives. If it ran, it could change them."""
    seen: dict[int, Any] = {}
    waiting: list[Any] = [call for call in calls if call.name not in _MEANINGS]
    while waiting:
        node = waiting.pop()
        if isinstance(node, Call | list | tuple) and id(node) not in seen:
            seen[id(node)] = node
            waiting += (node.args, node.state, node.items, node.pairs) if isinstance(node, Call) else node
    return {identity for identity, node in seen.items() if not isinstance(node, tuple)}


def _meaning(call: Call) -> Any:
    if call.name in tensors.NOT_ARRAYS:
        raise Unsupported(*tensors.NOT_ARRAYS[call.name])
    if call.name not in _MEANINGS:
        # Protocols 0 and 1 make instances through a helper, whose name would tell the user nothing.
        named = call.args[0] if call.name.startswith("copyreg.") and call.args else None
        raise NeedsTrust(named.name if isinstance(named, Global) else call.name)
    try:
        return _MEANINGS[call.name](call)
    except ValueError as error:
        raise ValueError(f"an array or a container in it is malformed: {error}") from error
    except (LookupError, AttributeError, TypeError) as error:
        raise ValueError(f"its arguments for {call.name} are malformed") from error


def _dict_node(call: Call) -> Any:
    """Interpret a call that makes a dict. A Counter is made from a dict, and Python 2's OrderedDict from pairs."""
    if not call.args:
        return DictNode(call.pairs)
    (content,) = call.args
    return DictNode(content) if isinstance(content, list) else content


def _items(call: Call) -> list[Any] | tuple[Any, ...]:
    items = call.args[0] if call.args and call.args[0] else call.items
    if not isinstance(items, list | tuple):
        raise TypeError
    return items


def _complex(call: Call) -> complex:
    real, imaginary = call.args
    return complex(real, imaginary)


_MEANINGS: dict[str, Callable[[Call], Any]] = {
    "builtins.dict": _dict_node,
    "builtins.set": lambda call: SetNode(set, _items(call)),
    "builtins.frozenset": lambda call: SetNode(frozenset, _items(call)),
    "builtins.complex": _complex,
    "collections.OrderedDict": _dict_node,
    "collections.Counter": _dict_node,
    "collections.defaultdict": lambda call: DictNode(call.pairs),  # a plain dict, so its factory never runs
    "collections.deque": _items,
    "numpy.dtype": arrays.dtype_of,
    "numpy._core.multiarray._reconstruct": arrays.reconstructed,
    "numpy._core.multiarray.scalar": arrays.scalar,
    "numpy._core.numeric._frombuffer": arrays.from_buffer,
    PERSISTENT: tensors.storage,
    "torch.Size": lambda call: as_sizes(*call.args),
    "torch.storage._load_from_bytes": tensors.embedded_storage,
    "torch.tensor._rebuild_from_type": tensors.with_attributes,
    "torch._tensor._rebuild_from_type": tensors.with_attributes,
    "torch._tensor._rebuild_from_type_v2": tensors.with_attributes,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": lambda call: tensors.device_tensor(call, resolve),
    "torch._utils._rebuild_device_tensor_from_numpy": lambda call: tensors.device_tensor(call, resolve),
    "torch._utils._rebuild_xla_tensor": lambda call: tensors.device_tensor(call, resolve),
    "torch._utils._rebuild_parameter": lambda call: call.args[0],
    "torch._utils._rebuild_parameter_with_state": lambda call: call.args[0],
    "torch._utils._rebuild_tensor": lambda call: tensors.tensor(call, resolve),
    "torch._utils._rebuild_tensor_v2": lambda call: tensors.tensor(call, resolve),
    "torch._utils._rebuild_tensor_v3": lambda call: tensors.tensor(call, resolve),
}
