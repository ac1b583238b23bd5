"""Whatever one client sends, the shared daemon lives, reads only under its roots, and other jobs do not notice."""

import os
import pickle
import socket
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from itertools import islice

import h5py
import msgpack
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from service_tools import NUMPY, bare_channel, expected, open_files, open_job, opening

import loaderd as ld
from loaderd.daemon.indexing import DECLARATION_LIMIT
from loaderd.protocol import messages as m
from loaderd.protocol.channel import PACKET_BYTES
from loaderd.protocol.declaration import Concat, Part, Split, Subset
from loaderd.protocol.parcel import parcel_bytes
from loaderd.protocol.requests import Order, Request, Settings
from loaderd.system import memfd
from loaderd.system.descriptors import closing_fd
from loaderd.system.mapping import create_memfd
from loaderd_client.transport.connection import Connection, ConnectionLost
from support import Served, numbered, numbers_in, wait_until

COUNT = 64
ORDER = Order(COUNT, 0)
SOUND = Request(ORDER, 0, 0, 4, 1)
scalars = st.none() | st.booleans() | st.integers(-(2**63), 2**64 - 1) | st.floats() | st.text() | st.binary()
values = st.recursive(scalars, lambda inner: st.lists(inner, max_size=4), max_leaves=6)
FIELDS = {
    int: st.integers(-2, 3) | st.integers(-(2**63), 2**64 - 1),
    float: st.floats(),
    bool: st.booleans(),
    str: st.text(),
    bytes: st.binary(),
    list: st.lists(scalars, max_size=3),
    dict: st.just({}),
}
well_typed = st.one_of(
    st.tuples(st.just(name), *map(FIELDS.get, types)) for name, (_, types) in m.Message._kinds.items()
)
packets = st.binary(min_size=1) | (values | well_typed).map(msgpack.packb)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("root")


@pytest.fixture(scope="module")
def data(root):
    return numbered(root / "numbered", COUNT, 2**14)


@pytest.fixture(scope="module")
def served(tmp_path_factory, root):
    with Served(tmp_path_factory.mktemp("daemon"), root, "--workers", "2") as daemon:
        yield daemon


@pytest.fixture(autouse=True)
def bystander(served, data, caplog):
    """A job that is in the middle of its epoch throughout each test."""
    wait_until(lambda: not served.status()["jobs"])
    workers = {worker["pid"] for worker in served.status()["workers"]}
    with ld.Loader(data, 4, address=served.address, **NUMPY) as loader:
        numbers = numbers_in(islice(batches := iter(loader), 1))
        yield
        assert numbers + numbers_in(batches) == expected(data)
    assert {worker["pid"] for worker in served.status()["workers"]} == workers
    assert "was lost" not in caplog.text and "internal error" not in served.log.read_text()
    wait_until(lambda: not any("memfd:" in target for target in open_files(served.process.pid)))


def assert_dropped(channel):
    with pytest.raises(EOFError):
        while True:
            assert isinstance(channel.receive()[0], m.Welcome)


def answer_to(connection, request):
    connection.send(m.Fill(0, request, False, -1))
    while True:
        message, fd = connection.receive(wait=True)
        with closing_fd(fd):
            if not isinstance(message, m.Buffer):
                return message


@settings(max_examples=50)
@given(st.booleans(), st.lists(packets, min_size=1, max_size=3))
def test_anything_on_the_channel(served, is_greeted, sent):
    with bare_channel(served.address) as channel, suppress(EOFError, ConnectionError):
        for packet in [m.Hello(m.PROTOCOL_VERSION).encode()] * is_greeted + sent:
            channel.socket.send(packet)
        channel.socket.shutdown(socket.SHUT_WR)
        while True:
            channel.receive()


@settings(max_examples=15)
@given(st.lists(st.lists(packets, min_size=1, max_size=2), min_size=1, max_size=3))
def test_anything_over_zeromq(served, data, sent):
    with open_job(served.address, data._declaration) as connection, pytest.raises(ConnectionLost):
        for frames in [*sent, [b"the end"]]:
            connection._control.send_multipart(frames)
        while True:
            connection.hear()


@pytest.mark.parametrize(
    "message",
    [
        m.Fill(-1, b"", False, -1),
        m.Fill(m.SLOT_LIMIT, b"", False, -1),
        m.Pace(float("nan"), 0.0),
        m.Filled(0, 0, 0),
        m.Dismiss(),
    ],
)
def test_a_wrong_control_message_drops_its_client(served, data, message):
    with open_job(served.address, data._declaration) as connection, pytest.raises(ConnectionLost):
        connection.send(message)
        connection.hear()


def test_oversized_messages(served, data):
    with bare_channel(served.address) as channel:
        channel.socket.send(bytes(PACKET_BYTES + 1))
        assert_dropped(channel)
    with open_job(served.address, data._declaration) as connection:
        with pytest.raises(ValueError, match="over the limit"):
            connection.send(m.Fill(0, bytes(m.MESSAGE_LIMIT), False, -1))
        with pytest.raises(ValueError, match="over the limit"):
            connection.tell(opening(bytes(m.MESSAGE_LIMIT)))
        connection._control.send(bytes(m.MESSAGE_LIMIT + 1))


def odd_descriptor(kind, folder, stack):
    if kind == "pipe":
        fd, writer = os.pipe()
        stack.callback(os.close, writer)
    elif kind == "socket":
        fd = socket.socket(socket.AF_UNIX).detach()
    elif kind == "folder":
        fd = os.open(folder, os.O_RDONLY)
    else:
        fd = os.open(folder / "file", os.O_RDWR | os.O_CREAT) if kind == "file" else memfd.create("unsealed")
        os.ftruncate(fd, 2**40 if kind == "huge" else 100)
    return stack.enter_context(closing_fd(fd)) or fd


@pytest.mark.parametrize("kind", ["pipe", "socket", "folder", "file", "unsealed", "huge"])
def test_odd_descriptors(served, tmp_path, kind):
    with ExitStack() as stack:
        fd = odd_descriptor(kind, tmp_path, stack)
        for packet, fds in ((opening().encode(), [fd]), (b"\xc1", [fd]), (opening().encode(), [fd] * 20)):
            with bare_channel(served.address) as channel:
                channel.send(m.Hello(m.PROTOCOL_VERSION))
                socket.send_fds(channel.socket, [packet], fds)
                assert_dropped(channel)
    assert not any(str(tmp_path) in target or "unsealed" in target for target in open_files(served.process.pid))


def test_a_declaration_over_the_limit_is_refused_unread(served):
    with closing(Connection(served.address)) as connection:
        with closing_fd(fd := memfd.create("sparse")):
            os.ftruncate(fd, DECLARATION_LIMIT + 1)
            memfd.seal_size(fd)
            connection.tell(opening(), fd)
        with pytest.raises(ld.DaemonError, match="over the limit of 1.0 GiB"):
            connection.hear()


@pytest.mark.parametrize("numbers", [{"batch_size": -5}, {"prefetch": 0}, {"timeout_s": float("nan")}])
def test_impossible_numbers(served, data, numbers):
    with pytest.raises(ConnectionLost), open_job(served.address, data._declaration, opening(**numbers)):
        pass


def test_a_tiny_timeout_cannot_end_other_jobs_workers(served, data):
    with open_job(served.address, data._declaration, opening(timeout_s=1e-9)) as connection:
        for _ in range(50):
            assert isinstance(answer_to(connection, Request(ORDER, 0, 0, COUNT, 1).to_bytes()), m.Filled)


def test_a_shared_daemon_adopts_no_fork_server(served, data):
    with open_job(served.address, data._declaration) as connection, socket.socket(socket.AF_UNIX) as theirs:
        connection.tell(m.Adopt(os.getpid(), 1, True), theirs.fileno())
        with pytest.raises(ConnectionLost):
            connection.hear()


def test_garbage_declarations(served, data):
    part, none = data._declaration, np.zeros(0, int)
    field = part.fields["x"]
    broken_fields = (replace(field, format="os:system"), replace(field, operations=(5,)), replace(field, path=None))
    for garbage in (
        None,
        [1, 2],
        Settings(),
        Part(3, {}, None, "name"),
        Concat(()),
        Subset(part, np.array([10**12]), np.array([5]), None),
        Subset(part, none, np.array([1.5]), None),
        Split(part, "half", None, (), False),
        *(replace(part, fields={"x": broken}) for broken in broken_fields),
    ):
        with pytest.raises((ld.LoaderError, ValueError, TypeError, IndexError)), open_job(served.address, garbage):
            pass
    with closing(Connection(served.address)) as connection, closing_fd(fd := create_memfd(100)):
        os.write(fd, b"\xff" * 100)
        connection.tell(opening(), fd)
        with pytest.raises((ld.LoaderError, ValueError)):
            connection.hear()


@pytest.mark.parametrize(
    "garbage", [b"", b"\xff" * 100, parcel_bytes(5), parcel_bytes(Settings(3)), parcel_bytes(Settings("no such"))]
)
def test_garbage_settings(served, data, garbage):
    with open_job(served.address, data._declaration, opening(garbage)) as connection:
        assert isinstance(answer_to(connection, SOUND.to_bytes()), m.Failed)


class Touches:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_garbage_requests(served, data, tmp_path):
    with open_job(served.address, data._declaration) as connection:
        for garbage in (
            b"",
            b"\xff\0",
            msgpack.packb([[1], 2]),
            SOUND._replace(step=0).to_bytes(),
            SOUND._replace(stop=2**62).to_bytes(),
            SOUND._replace(indices=[COUNT]).to_bytes(),
            SOUND._replace(indices=["a"]).to_bytes(),
            SOUND._replace(indices=pickle.dumps(Touches(tmp_path / "ran"))).to_bytes(),
            Request(Order(0, 0, True), 0, 0, 4, 1).to_bytes(),
            Request(Order(10**9, 0), 0, 10**6, 10**6 + 4, 1).to_bytes(),
        ):
            assert isinstance(answer_to(connection, garbage), m.Failed), garbage
        assert isinstance(answer_to(connection, SOUND.to_bytes()), m.Filled)
    assert not (tmp_path / "ran").exists()


def test_every_request_is_answered(served, data):
    numbers = st.integers(-2, 2 * COUNT) | st.sampled_from([-(2**63), 2**31, 2**63 - 1, 2**64 - 1, 0.5, None])
    orders = st.builds(Order, st.just(COUNT) | numbers, numbers, st.booleans(), numbers, numbers)
    with open_job(served.address, data._declaration, opening(timeout_s=10.0)) as connection:

        @settings(max_examples=200)
        @given(orders, numbers, st.integers(-2, 2 * COUNT), st.integers(-2, 8), st.integers(-2, 3))
        def check(order, epoch, start, length, step):
            answer = answer_to(connection, Request(order, epoch, start, start + length, step).to_bytes())
            assert isinstance(answer, m.Filled) or "timeout" not in " ".join(answer.error)

        check()


def load(served, **declared):
    with ld.Loader(ld.dataset(**declared), 2, address=served.address, framework="numpy") as loader:
        return list(loader)


@pytest.mark.parametrize(("trust", "error"), [(True, ld.DaemonError), (False, ld.DataError)])
def test_no_code_from_files_runs(served, root, tmp_path, trust, error):
    (root / "code_0.pkl").write_bytes(pickle.dumps(Touches(tmp_path / "ran")))
    with pytest.raises(error, match="trust"):
        load(served, x=ld.pickle("code_{n}.pkl", trust=trust), root=root)
    assert not (tmp_path / "ran").exists()


def escapes(inside, outside):
    """Each way in which a dataset under the root can lead to a file that is not."""
    np.save(outside / "a_0.npy", np.arange(4))
    np.arange(4).tofile(outside / "bytes")
    (outside / "table.csv").write_text("n\n0\n")
    with h5py.File(outside / "a.h5", "w") as file:
        file["x"] = np.arange(4)
    (inside / "link_0.npy").symlink_to(outside / "a_0.npy")
    np.save(inside / "late_0.npy", np.arange(4))
    (inside / "late_1.npy").symlink_to(outside / "a_0.npy")
    (inside / "folder").symlink_to(outside)
    with h5py.File(inside / "a.h5", "w") as file:
        file["link"] = h5py.ExternalLink(str(outside / "a.h5"), "x")
        file["group"] = h5py.ExternalLink(str(outside / "a.h5"), "/")
        file["soft"] = h5py.SoftLink("/group/x")
        file.create_dataset("stored", (4,), int, external=[(str(outside / "bytes"), 0, 32)])
        for name, source in (("virtual", (str(outside / "a.h5"), "x")), ("virtual_link", (".", "link"))):
            layout = h5py.VirtualLayout((4,), int)
            layout[:] = h5py.VirtualSource(*source, shape=(4,))
            file.create_virtual_dataset(name, layout)
    yield {"x": ld.npy(outside / "a_{n}.npy")}
    yield {"x": ld.npy(os.path.relpath(outside / "a_0.npy", inside)).rows()}
    yield {"x": ld.npy("link_{n}.npy")}
    yield {"x": ld.npy("late_{n}.npy")}
    yield {"x": ld.npy("late_{n}.npy", missing=0)}
    yield {"x": ld.npy("folder/a_{n}.npy")}
    yield {"x": ld.npy("{name}.npy"), "table": {"name": ["late_0", "folder/a_0"]}}
    yield {"x": ld.npy("late_{n}.npy"), "table": str(outside / "table.csv")}
    for key in ("link", "group/x", "soft", "stored", "virtual", "virtual_link"):
        yield {"x": ld.h5("a.h5", key).rows()}
    yield {"x": ld.h5("a.h5", "group/{key}")}


def test_nothing_outside_the_roots_is_read(served, root, tmp_path, address):
    (inside := root / "escapes").mkdir()
    (outside := root.with_name(f"{root.name}-sibling")).mkdir()
    for declared in escapes(inside, outside):
        with ld.Loader(ld.dataset(root=inside, **declared), address=address, framework="numpy") as unconfined:
            assert list(unconfined)
        with pytest.raises(ld.DataError, match="outside the folders"):
            load(served, root=inside, **declared)


def test_a_link_that_is_swapped_in_after_indexing_is_refused(served, root, tmp_path):
    (inside := root / "swapped").mkdir()
    for path in (inside / "0.npy", inside / "1.npy", tmp_path / "secret.npy"):
        np.save(path, np.arange(100))
    with ld.Loader(ld.dataset(x=ld.npy("{n}.npy"), root=inside), 2, address=served.address, **NUMPY) as loader:
        (inside / "1.npy").unlink()
        (inside / "1.npy").symlink_to(tmp_path / "secret.npy")
        with pytest.raises(ld.DataError, match="outside the folders"):
            list(loader)
