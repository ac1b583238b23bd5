"""Stand in for a source of batches, so closely that frameworks take it for the source."""

import copy
from collections.abc import Callable
from functools import cache, partial
from multiprocessing.reduction import ForkingPickler
from typing import Any

from loaderd_client.stats import Stats
from loaderd_client.watching.timer import BatchTimer

# Python looks these up on the type, and a proxy must have only those that its source has.
_PASSED_ON = ("__bool__", "__contains__", "__reversed__", "__call__", "__exit__", "__repr__")
_EPOCH_HOOKS = ("on_epoch_begin", "on_epoch_end")


class Watched:
    """What `ld.watch` returns."""

    __slots__ = ()
    _loaderd_timer: BatchTimer

    def stats(self) -> Stats:
        """Return the figures of the run so far. Print them for the bottleneck and what to try."""
        return self._loaderd_timer.stats()


class _Proxy(Watched):
    """Passes everything on to its source, and times the calls that give batches."""

    __slots__ = ("__weakref__", "_loaderd_source", "_loaderd_timer")
    _loaderd_source: Any

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Satisfy `isinstance`, by which Keras tells a generator from a PyDataset."""
        return type(self._loaderd_source)

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._loaderd_source, name)
        return partial(self._loaderd_timer.between_passes, value) if name in _EPOCH_HOOKS else value

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._loaderd_source, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._loaderd_source, name)

    def __dir__(self) -> list[str]:
        return [*dir(self._loaderd_source), "stats"]

    def __copy__(self) -> Any:
        return _watch_anew(proxy, copy.copy(self._loaderd_source))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _watch_anew, (proxy, self._loaderd_source)


def proxy(source: Any, timer: BatchTimer) -> Any:
    stand_in = object.__new__(_proxy_class(type(source)))  # type: ignore[arg-type]
    object.__setattr__(stand_in, "_loaderd_source", source)
    object.__setattr__(stand_in, "_loaderd_timer", timer)
    return stand_in


def subclassed(source: Any, timer: BatchTimer) -> Any:
    """Return a twin of a DataLoader that shares its attributes, as an instance of a subclass.

    A proxy will not do: to insert a sampler, Lightning makes another instance of a DataLoader's type.
    """
    base = type(source)

    class Twin(Watched, base):  # type: ignore[misc, valid-type]
        __slots__ = ("_loaderd_source",)  # not in a closure, since only the cycle collector frees a class
        _loaderd_timer = timer

        def __iter__(self) -> Any:
            return proxy(timer.begin_pass(super().__iter__), timer)

        def __len__(self) -> int:
            return timer.note_length(super().__len__())

        def __reduce_ex__(self, protocol: Any) -> Any:
            return _watch_rebuilt, (base, self.__getstate__())

        def __getstate__(self) -> Any:
            state = super().__getstate__()
            return state[0] if isinstance(state, tuple) else state  # without the slot

        def __del__(self) -> None:
            """Leave the clean-up of shared attributes to their owner."""
            if hasattr(base, "__del__") and not hasattr(self, "_loaderd_source"):
                super().__del__()

    Twin.__name__ = Twin.__qualname__ = base.__name__
    twin = object.__new__(Twin)
    object.__setattr__(twin, "__dict__", vars(source))
    object.__setattr__(twin, "_loaderd_source", source)
    return twin


@cache
def _proxy_class(kind: type) -> type[_Proxy]:
    own = {"__len__": _length, "__iter__": _iterate, "__next__": _next, "__getitem__": _getitem, "__enter__": _enter}
    methods = {name: _passing_on(name) for name in _PASSED_ON} | own
    members = {name: method for name, method in methods.items() if any(name in vars(base) for base in kind.__mro__)}
    proxy_class = type(kind.__name__, (_Proxy,), {"__slots__": (), **members})
    ForkingPickler.register(proxy_class, lambda self: (proxy, (self._loaderd_source, self._loaderd_timer)))
    return proxy_class


def _passing_on(name: str) -> Callable[..., Any]:
    return lambda self, *arguments, **keywords: getattr(self._loaderd_source, name)(*arguments, **keywords)


def _length(self: _Proxy) -> int:
    return self._loaderd_timer.note_length(len(self._loaderd_source))


def _iterate(self: _Proxy) -> Any:
    source, timer = self._loaderd_source, self._loaderd_timer
    iterator = timer.begin_pass(source.__iter__)
    return self if iterator is source else proxy(iterator, timer)


def _next(self: _Proxy) -> Any:
    return self._loaderd_timer.time(self._loaderd_source.__next__)


def _getitem(self: _Proxy, index: Any) -> Any:
    return self._loaderd_timer.time(self._loaderd_source.__getitem__, index)


def _enter(self: _Proxy) -> Any:
    entered = self._loaderd_source.__enter__()
    return self if entered is self._loaderd_source else entered


def _watch_anew(wrap: Callable[[Any, BatchTimer], Any], source: Any) -> Any:
    return wrap(source, BatchTimer(source))


def _watch_rebuilt(kind: type, attributes: dict[str, Any]) -> Any:
    source: Any = object.__new__(kind)
    source.__dict__.update(attributes)
    return _watch_anew(subclassed, source)
