"""A stand-in for the part of torch.cuda that loaderd uses. It runs on the CPU, and copies as late as a GPU might."""

import ctypes
import threading
import weakref
from collections import Counter, deque
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from types import SimpleNamespace
from unittest.mock import patch

import torch

from loaderd.system.mapping import address_of
from loaderd_client.transport import ring

GARBAGE = 0xA5
_to, _empty, _zeros, _map_file = torch.Tensor.to, torch.empty, torch.zeros, ring.map_file


class Stream:
    """Work that runs in order, and only once somebody waits for it."""

    def __init__(self, cuda):
        self.cuda, self.pending, self.finished = cuda, deque(), 0
        self.awaited = Counter()  # how much of each other stream's work comes before what is queued next

    def enqueue(self, work):
        self.pending.append(work)
        return self._end()

    def record_event(self):
        self.cuda.calls["record_event"] += 1
        return self._end()

    def wait_event(self, event):
        self.cuda.calls["wait_event"] += 1
        self.awaited[event.stream] = max(self.awaited[event.stream], event.position)
        self.enqueue(event.finish)

    def finish(self, position=float("inf")):
        while self.pending and self.finished < position:
            self.pending.popleft()()
            self.finished += 1

    def _end(self):
        return Event(self, self.finished + len(self.pending))


@dataclass
class Event:
    """A place in a stream. It is reached when the host waits for it, or has asked more than `patience` times."""

    stream: Stream
    position: int
    queries: int = 0

    def query(self):
        self.stream.cuda.calls["query"] += 1
        self.queries += 1
        if self.queries > self.stream.cuda.patience:
            self.finish()
        return self.stream.finished >= self.position

    def synchronize(self):
        self.stream.cuda.calls["synchronize"] += 1
        self.finish()

    def finish(self):
        self.stream.finish(self.position)


@dataclass
class Allocation:
    """What is known about a storage on the GPU: when its copy ends, and which streams the allocator guards it for."""

    written: Event
    guarded: set = field(default_factory=set)


class Current(threading.local):
    def __init__(self, stream):
        self.device, self.stream = 0, stream


class LateCuda(ExitStack):
    """While it is entered, torch finds two GPUs. A copy's target holds garbage until the copy has run, if `poisons`.

    Like a real GPU it holds the address of a slot, and nothing that keeps the slot mapped. `calls` counts the calls.
    """

    def __init__(self, *, poisons=True):
        super().__init__()
        self.patience, self.pins_left, self.failing_copies = float("inf"), float("inf"), ()
        self.calls, self.faults, self.uploaded_bytes = Counter(), [], 0
        self.registered = {}  # sizes by address
        self.pinned_by = Counter()  # the allocations of torch's pinned memory, by thread and its current device
        self.streams = [Stream(self)]
        self._poisons, self._current, self._reading = poisons, Current(self.streams[0]), Counter()

    def __enter__(self):
        runtime = SimpleNamespace(cudaHostRegister=self._register, cudaHostUnregister=self._unregister)
        functions = {
            "is_available": lambda: True,
            "device_count": lambda: 2,
            "cudart": lambda: runtime,
            "current_device": lambda: self._current.device,
            "set_device": self._set_device,
            "device": lambda device: self._switched("device", device.index),
            "Stream": lambda device=None: self.streams.append(Stream(self)) or self.streams[-1],
            "stream": lambda stream: self._switched("stream", stream),
            "current_stream": self._current_stream,
            "synchronize": self.finish,
        }
        methods = {
            "to": lambda tensor, *arguments, **keywords: self._to(tensor, *arguments, **keywords),
            "record_stream": lambda tensor, stream: self._record_stream(tensor, stream),
            "pin_memory": lambda tensor: self._empty(tensor.shape, dtype=tensor.dtype, pin_memory=True).copy_(tensor),
            "is_pinned": lambda tensor: hasattr(tensor.untyped_storage(), "is_torchs_pinned"),
        }
        self.enter_context(patch.multiple(torch.cuda, **functions))
        self.enter_context(patch.multiple(torch.Tensor, **methods))
        self.enter_context(patch.multiple(torch, empty=self._empty, zeros=lambda *size, **keywords: _zeros(*size)))
        self.enter_context(patch.object(ring, "map_file", self._map_file))
        return self

    def finish(self):
        for stream in self.streams:
            stream.finish()

    def use(self, tensor):
        """Return what a kernel would read that follows the tensor's copy on its stream."""
        assert not self.faults
        tensor.untyped_storage().on_gpu.written.finish()
        return tensor

    def _set_device(self, device):
        self.calls["set_device"] += 1
        self._current.device = getattr(device, "index", device)

    def _current_stream(self, device=None):
        self.calls["current_stream"] += 1
        return self._current.stream

    @contextmanager
    def _switched(self, kind, value):
        self.calls[f"switch {kind}"] += 1
        before = getattr(self._current, kind)
        setattr(self._current, kind, value)
        try:
            yield
        finally:
            setattr(self._current, kind, before)

    def _map_file(self, *arguments, **keywords):
        memory = _map_file(*arguments, **keywords)
        weakref.finalize(memory, self._note_unmapped, address_of(memory)).atexit = False
        return memory

    def _note_unmapped(self, address):
        if address in self.registered:
            self.faults.append("unmapped while pinned")

    def _register(self, address, size, flags):
        self.calls["register"] += 1
        assert address not in self.registered
        if self.calls["register"] > self.pins_left:
            return 1
        self.registered[address] = size
        return 0

    def _unregister(self, address):
        self.calls["unregister"] += 1
        if self._reading[address]:
            self.faults.append("unpinned under a copy")
            self.finish()
        del self.registered[address]

    def _empty(self, *size, pin_memory=False, **keywords):
        tensor = _empty(*size, **keywords)
        if pin_memory:
            self.pinned_by[threading.current_thread(), self._current.device] += 1
            tensor.untyped_storage().is_torchs_pinned = True
        return tensor

    def _record_stream(self, tensor, stream):
        self.calls["record_stream"] += 1
        tensor.untyped_storage().on_gpu.guarded.add(stream)

    def _to(self, source, *arguments, **keywords):
        if allocation := getattr(source.untyped_storage(), "on_gpu", None):
            return self._copy_within(source, allocation, *arguments, **keywords)
        if arguments and isinstance(arguments[0], torch.device) and arguments[0].type == "cuda":
            return self._upload(source, **keywords)
        return _to(source, *arguments, **keywords)

    def _upload(self, source, *, non_blocking):
        assert non_blocking and source.is_contiguous()
        address, owner = source.data_ptr(), source if source.is_pinned() else None
        slots = [start for start, size in self.registered.items() if start <= address <= start + size - source.nbytes]
        assert slots or owner is not None, "a copy from pageable memory blocks"

        def copy(target, owner=owner):
            assert not self.faults
            ctypes.memmove(target.data_ptr(), address, target.nbytes)
            self._reading.subtract(slots)

        target = self._start_copy("upload", source.shape, source.dtype, copy)
        self._reading.update(slots)
        self.uploaded_bytes += target.nbytes
        return target

    def _copy_within(self, source, allocation, dtype, *, copy):
        stream, written = self._current.stream, allocation.written
        assert copy
        if stream is not written.stream:
            assert stream.awaited[written.stream] >= written.position, "this stream did not wait for the upload"
            assert stream in allocation.guarded, "the allocator may reuse the upload while this stream reads it"
        return self._start_copy("copy within", source.shape, dtype, lambda target: target.copy_(source))

    def _start_copy(self, kind, shape, dtype, copy):
        self.calls[kind] += 1
        if (kind, self.calls[kind]) in self.failing_copies:
            raise torch.cuda.OutOfMemoryError
        target = _empty(shape, dtype=dtype)
        if self._poisons:
            ctypes.memset(target.data_ptr(), GARBAGE, target.nbytes)
        target.untyped_storage().on_gpu = Allocation(self._current.stream.enqueue(lambda: copy(target)))
        return target
