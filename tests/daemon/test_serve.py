"""`loaderd serve` as an operator meets it: options, sockets, limits, logs, status, metrics and systemd's protocol."""

import json
import os
import pty
import signal
import socket
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from http.client import HTTPConnection
from itertools import islice
from pathlib import Path

import numpy as np
import psutil
import pytest
from click.testing import CliRunner
from prometheus_client.parser import text_string_to_metric_families
from service_tools import NUMPY, bare_channel, expected, is_alive, open_files, open_job, opening, with_patch

import loaderd as ld
from loaderd.cli import main
from loaderd.daemon import shared_daemon
from loaderd.daemon.config import Config
from loaderd.daemon.server import SPARE_CONNECTIONS
from loaderd.errors import printable
from loaderd.protocol.messages import ATTACH_SOCKET, PROTOCOL_VERSION, Refused
from loaderd.system import limits
from loaderd_client.transport import connection
from support import LOADERD, REPOSITORY, Served, numbered, numbers_in, wait_until

HOSTILE_LABEL = '[bold]x[/red] :smile: "q"\\\n\x1b[2J\udcff'
MIB = 2**20


def run(*arguments, env=None):
    return CliRunner().invoke(main, list(map(str, arguments)), env=env)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    port = free_port()
    options = f"--workers 2 --memory 16MiB --max-jobs 4 --log-format json --metrics-port {port}"
    with Served(tmp_path_factory.mktemp("daemon"), tmp_path_factory.getbasetemp(), *options.split()) as daemon:
        daemon.port = port
        yield daemon


@pytest.fixture
def idle(served):
    wait_until(lambda: not served.status()["jobs"])
    return served


@pytest.fixture
def parse(monkeypatch):
    """What `serve` makes of its options."""

    def parse(*arguments, env=None):
        calls = []
        monkeypatch.setattr(shared_daemon, "serve", lambda *settings: calls.append(settings))
        monkeypatch.setattr("loaderd.cli.serve.start_logging", lambda *settings: calls.append(settings))
        result = run("serve", *arguments, env=env)
        return (*calls[0], *calls[1]) if result.exit_code == 0 else result.output

    return parse


def test_every_option_is_a_flag_a_variable_and_a_key(parse, tmp_path):
    roots = [str(tmp_path), str(tmp_path.parent)]
    options = {
        "address": "a",
        "workers": 3,
        "memory": "1MiB",
        "cache": 7000,
        "max-jobs": 5,
        "timeout": 2.5,
        "group": "root",
    }
    options |= {"disk-cache": str(tmp_path), "disk-cache-size": 8000}
    options |= {"metrics-port": 9, "metrics-host": "::1", "log-format": "json", "log-level": "error"}
    flags = {option.opts[0] for option in main.get_command(None, "serve").params}
    assert flags == {f"--{name}" for name in (*options, "root", "config")}
    (config := tmp_path / "c.toml").write_text(
        "\n".join(f"{name} = {json.dumps(value)}" for name, value in (options | {"root": roots}).items())
    )
    variables = {f"LOADERD_{name.upper().replace('-', '_')}": str(value) for name, value in options.items()}
    wanted = (
        "json",
        "error",
        shared_daemon.ListenOptions("a", 0, ("::1", 9)),
        Config(3, MIB, tuple(roots), 5, 2.5, 7000, disk_cache=str(tmp_path), disk_cache_size=8000),
    )
    assert parse(*(f"--{name}={value}" for name, value in options.items()), *(f"--root={r}" for r in roots)) == wanted
    assert parse(env=variables | {"LOADERD_ROOT": ":".join(roots)}) == wanted
    assert parse("--config", config) == parse(env={"LOADERD_CONFIG": str(config)}) == wanted
    *_, mixed = parse("--config", config, "--workers=7", env={"LOADERD_WORKERS": "6", "LOADERD_MAX_JOBS": "8"})
    assert (mixed.workers, mixed.max_jobs, mixed.timeout_s) == (7, 8, 2.5)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("wrokers = 2", "wrokers"),
        ("workers = ", "not TOML"),
        ("workers = 2.5", "--workers"),
        ("workers = 0", "--workers"),
        ("timeout = -1", "0 or more seconds"),
        ("timeout = nan", "0 or more seconds"),
        ("memory = 'lots'", "2GB"),
        ("cache = 8", "8 bytes, which can hardly be meant"),
        ("group = 'no such group'", "no group"),
    ],
)
def test_a_bad_configuration_is_refused(parse, tmp_path, text, message):
    (tmp_path / "c.toml").write_text(f"address = 'a'\nroot = '{tmp_path}'\n{text}")
    assert message in parse("--config", tmp_path / "c.toml")


def test_roots_may_be_urls(parse, tmp_path):
    roots = {
        "s3://bucket/a/../data/": "s3://bucket/data",
        str(tmp_path): str(tmp_path),
        "http://127.0.0.1:9/a%20b": "http://127.0.0.1:9/a b",
        "gs://bucket": "gs://bucket",
        f"file://{tmp_path.parent}": str(tmp_path.parent),
        "https://[::1]:9": "https://[::1]:9",
    }
    (config := tmp_path / "c.toml").write_text(f"root = {json.dumps(list(roots))}")
    for parsed in (
        parse("--address=a", *(f"--root={root}" for root in roots)),
        parse("--address=a", env={"LOADERD_ROOT": ":".join(roots)}),
        parse("--address=a", "--config", config),
    ):
        assert parsed[-1].roots == tuple(roots.values())


@pytest.mark.parametrize(
    ("root", "message"),
    [
        ("s3://key:hidden@bucket/data", "cannot have a user or a query"),
        ("s3://key:hidden/hidden@bucket/data", "cannot have a user or a query"),
        ("http://127.0.0.1:9/data?token=hidden:hidden", "credentials in the environment"),
        ("ftp://key:hidden@host/data", "cannot read ftp:// URLs"),
        ("S3://key:hidden@bucket", "cannot read S3:// URLs"),
        ("file://key:hidden@host/data", "names a host"),
        ("s3:///data", "names no bucket"),
    ],
)
def test_a_bad_url_is_refused_and_not_shown(parse, root, message):
    for output in parse("--address=a", "--root", root), parse("--address=a", env={"LOADERD_ROOT": f"/:{root}"}):
        assert message in output and "hidden" not in output


def test_an_unusable_resident_limit_is_refused_at_the_start(parse, tmp_path):
    assert "LOADERD_RESIDENT is unusable" in parse("--address=a", "--root", tmp_path, env={"LOADERD_RESIDENT": "abc"})


def test_the_example_configuration_is_valid(parse, tmp_path):
    *_, options, config = parse("--config", REPOSITORY / "deploy/loaderd.toml", "--address=a", "--root", tmp_path)
    assert config.workers == 4 and options.metrics is None


@pytest.mark.parametrize(
    ("line", "files"),
    [
        ("0::/pod/own", {"memory.max": 900, "memory.current": 400, "memory.stat": "active_file 60\ninactive_file 40"}),
        (
            "4:memory:/pod/own",
            {
                "memory.limit_in_bytes": 900,
                "memory.usage_in_bytes": 400,
                "memory.stat": "total_active_file 60\ntotal_inactive_file 40",
            },
        ),
    ],
    ids=["v2", "v1"],
)
def test_the_default_budget_is_half_of_what_the_cgroup_leaves(parse, tmp_path, monkeypatch, line, files):
    (group := tmp_path / line.split(":")[1] / "pod").mkdir(parents=True)
    for name, content in files.items():
        (group / name).write_text(f"{content}\n")
    (tmp_path / "cgroup").write_text(line)
    monkeypatch.setattr(limits, "CGROUPS", tmp_path)
    monkeypatch.setattr(limits, "MEMBERSHIP", tmp_path / "cgroup")
    assert parse("--address=a", "--root", tmp_path)[-1].memory_bytes == (900 - 400 + 100) // 2


def test_a_budget_beyond_the_available_memory_admits_no_more(tmp_path):
    program = with_patch("import loaderd.system.limits as m; m.available_memory = lambda: 2**20")
    with Served(tmp_path, tmp_path, "--memory", "1GB", program=program) as daemon:
        with pytest.raises(ld.DaemonError, match="only 1.0 MiB"):
            ld.Loader(numbered(tmp_path, 16, 2**14), 16, address=daemon.address, **NUMPY)
        assert "only the 1.0 MiB available" in daemon.log.read_text()


def test_a_job_that_cannot_fit_is_refused_with_the_numbers(idle, tmp_path):
    data = numbered(tmp_path, 240, 2**14)
    with ld.Loader(data, 80, address=idle.address, **NUMPY) as large:
        with pytest.raises(ld.DaemonError, match=r"batches of 3\.0 MiB .* need 6\.\d MiB, but only 4\.\d MiB .* 16.0"):
            ld.Loader(data, 48, address=idle.address, **NUMPY)
        with ld.Loader(data, 16, address=idle.address, **NUMPY) as small:
            assert numbers_in(list(large)) == numbers_in(list(small)) == expected(data)
            assert sum(job["ring_bytes"] for job in idle.status()["jobs"]) <= 16 * MIB


def test_a_job_that_outgrows_the_budget_is_stopped_alone(idle, tmp_path):
    np.save(tmp_path / "0.npy", np.zeros(1, "uint8"))
    np.save(tmp_path / "1.npy", np.zeros(20 * MIB, "uint8"))
    data, growing = numbered(tmp_path / "other", 50), ld.dataset(x=ld.npy("{n}.npy"), root=tmp_path)
    with ld.Loader(data, 4, address=idle.address, **NUMPY) as other:
        with (
            ld.Loader(growing, address=idle.address, framework="numpy") as loader,
            pytest.raises(ld.DaemonError, match="has grown to"),
        ):
            for _ in range(50):
                list(loader)
        assert numbers_in(other) == expected(data)


def test_jobs_share_an_index_until_the_data_changes(idle, tmp_path):
    def indexes():
        with suppress(FileNotFoundError):  # the daemon has just closed one
            fds = Path(f"/proc/{idle.process.pid}/fd").iterdir()
            return len({fd.stat().st_ino for fd in fds if "memfd:" in str(fd.readlink())})

    data = numbered(tmp_path, 50)
    with ExitStack() as stack:
        first, second = (stack.enter_context(ld.Loader(data, n, address=idle.address, **NUMPY)) for n in (4, 5))
        status = idle.status()
        assert [job["index_bytes"] for job in status["jobs"]] == [status["memory"]["index_bytes"]] * 2
        assert 0 < status["memory"]["index_bytes"] < status["memory"]["used_bytes"]
        wait_until(lambda: indexes() == 1)
        first.close()
        assert numbers_in(second) == expected(data)
        third = stack.enter_context(ld.Loader(changed := numbered(tmp_path, 60), 4, address=idle.address, **NUMPY))
        assert numbers_in(third) == expected(changed)
        assert (status := idle.status())["memory"]["index_bytes"] == sum(job["index_bytes"] for job in status["jobs"])


def test_jobs_and_connections_are_limited(idle, tmp_path):
    data = numbered(tmp_path, 8)
    with ExitStack() as stack:
        for _ in range(4):
            stack.enter_context(ld.Loader(data, address=idle.address, **NUMPY))
        with pytest.raises(ld.DaemonError, match="limit of 4 jobs"):
            ld.Loader(data, address=idle.address, **NUMPY)
        *_, last = (stack.enter_context(bare_channel(idle.address)) for _ in range(SPARE_CONNECTIONS + 1))
        assert isinstance(refusal := last.receive()[0], Refused) and "connections" in refusal.error[1]
    wait_until(lambda: run("status", "--address", idle.address).exit_code == 0)


def test_a_worker_that_hangs_is_replaced_after_the_timeout(tmp_path):
    """The daemon can here neither see nor continue a stopped worker, which is thus like one stuck on a dead disk."""
    program = with_patch("""
        from loaderd.daemon import pool, supervisor
        from loaderd.system.processes import ProcessState
        supervisor.state_of, pool.Pool.wake = lambda pid: ProcessState("D", ""), lambda self: None
    """)
    with Served(tmp_path, tmp_path, "--workers=1", "--timeout=1", program=program) as daemon:
        with ld.Loader(data := numbered(tmp_path, 20), 4, address=daemon.address, **NUMPY) as loader:
            os.kill(daemon.status()["workers"][0]["pid"], signal.SIGSTOP)
            assert numbers_in(loader) == expected(data)
        assert "passed the timeout of 1 s" in daemon.log.read_text()


def test_a_second_daemon_refuses_and_the_first_goes_on(served, tmp_path):
    command = [*LOADERD, "serve", "--address", served.address, "--root", tmp_path]
    second = subprocess.run(command, capture_output=True, text=True)
    assert second.returncode == 1 and f"another daemon already serves {served.address}" in second.stderr
    with ld.Loader(data := numbered(tmp_path, 8), address=served.address, **NUMPY) as loader:
        assert numbers_in(loader) == expected(data)


def test_a_daemon_whose_workers_cannot_start_gives_up(tmp_path):
    program = with_patch("import loaderd.protocol.launch as launch; launch._BOOT = 'raise SystemExit(3)'")
    with Served(tmp_path, tmp_path, program=program) as daemon:
        assert daemon.process.wait() == 1 and "workers cannot start" in daemon.log.read_text()


def test_a_daemon_is_small_and_private_and_stops_cleanly(tmp_path):
    with Served(tmp_path / ("long" * 40), tmp_path) as daemon:
        with open_job(daemon.address, numbered(tmp_path, 8)._declaration, opening(label=HOSTILE_LABEL)):
            own = psutil.Process(daemon.process.pid)
            assert not [m.path for m in own.memory_maps() if "numpy" in m.path] and not own.net_connections("inet")
            assert own.memory_info().rss < 80e6
            folder = Path(daemon.address)
            assert [stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.iterdir())] == [0o700, 0o600, 0o600]
            helpers = own.children(recursive=True)
            daemon.process.terminate()
            assert daemon.process.wait() == 0
        assert not list(folder.iterdir()) and not any(map(is_alive, helpers))
        assert f"INFO job 1 began: {printable(HOSTILE_LABEL)}\n" in daemon.log.read_text()


@pytest.mark.parametrize("has_stale_socket", [False, True])
def test_without_a_daemon_the_wait_is_bounded(tmp_path, monkeypatch, has_stale_socket):
    monkeypatch.setenv("LOADERD_WAIT", "0.1")
    monkeypatch.chdir(tmp_path)
    if has_stale_socket:
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as stale:
            stale.bind(ATTACH_SOCKET)
    with pytest.raises(ld.DaemonError, match=f"no daemon answered at {tmp_path} within 0.1 s"):
        ld.Loader(numbered(tmp_path, 4), address=tmp_path, **NUMPY)
    for command in ("status", "top"):
        result = run(command, "--address", tmp_path)
        assert result.exit_code == 1 and str(tmp_path) in result.output
        assert "--address" in result.output and "private" not in result.output


@pytest.mark.parametrize("is_under_nohup", [False, True])
def test_a_hangup_stops_the_daemon_cleanly_unless_it_is_ignored(tmp_path, is_under_nohup):
    program = with_patch(
        f"import signal; signal.signal(signal.SIGHUP, signal.SIG_{'IGN' if is_under_nohup else 'DFL'})"
    )
    with Served(tmp_path / "daemon", tmp_path, "--workers", "1", program=program) as daemon:
        daemon.process.send_signal(signal.SIGHUP)
        if is_under_nohup:
            assert daemon.status()["workers"] and daemon.status()["workers"]
        else:
            assert daemon.process.wait() == 0 and not os.listdir(daemon.address)


def test_a_version_mismatch_names_both(served, tmp_path, monkeypatch):
    monkeypatch.setattr(connection, "PROTOCOL_VERSION", 99)
    with pytest.raises(ld.DaemonError, match=f"version {PROTOCOL_VERSION}, and this client version 99"):
        ld.Loader(numbered(tmp_path, 4), address=served.address, **NUMPY)


def test_status_shows_whether_a_job_waits(idle, tmp_path):
    def job():
        return json.loads(run("status", "--json", env={"LOADERD_ADDRESS": idle.address}).output)["jobs"][0]

    def is_resting(status):
        return any(status["history"]) and (status["ring_fill"], status["wait_fraction"]) == (1, 0)

    with ld.Loader(numbered(tmp_path, 4000, 2**10), 64, address=idle.address, **NUMPY) as loader:
        list(islice(batches := iter(loader), 2))
        # These figures are sampled once a second, and a sample may fall before the first batch or amid the filling.
        resting = wait_until(lambda: is_resting(now := job()) and now)
        assert resting["bottleneck"] == "consumer" and resting["samples"] > 128
        assert f"pid {os.getpid()}" in resting["label"]

        def has_waited():
            list(batches), list(loader)
            return job()["wait_fraction"] > 0

        wait_until(has_waited)


def test_labels_stay_text_in_tables_logs_and_metrics(idle, tmp_path):
    shown, data = printable(HOSTILE_LABEL), numbered(tmp_path, 8)
    with ld.Loader(data, 8, address=idle.address, **NUMPY) as loader:
        list(loader)
    with open_job(idle.address, data._declaration, opening(label=HOSTILE_LABEL)):
        for command in ("status", "top"):
            assert shown in run(command, "--address", idle.address).output
        with closing(HTTPConnection("127.0.0.1", idle.port)) as scrape:
            scrape.request("GET", "/metrics")
            families = text_string_to_metric_families(scrape.getresponse().read().decode())
    metrics = {sample.name: sample for family in families for sample in family.samples}
    assert metrics["loaderd_job_samples_total"].labels["client"] == shown
    assert metrics["loaderd_samples_total"].value >= 8 and metrics["loaderd_memory_budget_bytes"].value == 16 * MIB
    listening = [c.laddr for c in psutil.Process(idle.process.pid).net_connections("inet") if c.status == "LISTEN"]
    assert listening == [("127.0.0.1", idle.port)]
    entries = [json.loads(line) for line in idle.log.read_text().splitlines()]
    assert any(entry["message"] == f"job {entry.get('job')} began: {shown}" for entry in entries)


def test_top_runs_in_a_terminal_until_ctrl_c(idle, tmp_path):
    screen, terminal = pty.openpty()
    command = [*with_patch("import signal; signal.signal(2, signal.default_int_handler)"), "top"]
    environment = os.environ | {"LOADERD_ADDRESS": idle.address, "TERM": "xterm", "COLUMNS": "120"}
    with open(screen, "rb", 0) as output, open(terminal, "wb") as tty:
        top, seen = subprocess.Popen(command, stdout=tty, env=environment), b""
        while b"0 job(s)" not in seen:
            seen += output.read(2**16)
        with open_job(idle.address, numbered(tmp_path, 8)._declaration, opening(label="latecomer")):
            while b"latecomer" not in seen:
                seen += output.read(2**16)
        top.send_signal(signal.SIGINT)
        while b"\x1b[?1049l" not in seen:  # it gives the screen back
            seen += output.read(2**16)
        assert top.wait() == 0


@pytest.mark.parametrize("is_abstract", [False, True])
def test_systemd_hears_of_readiness_life_and_the_end(tmp_path, is_abstract):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind("" if is_abstract else str(tmp_path / "n"))
        name = f"@{manager.getsockname()[1:].decode()}" if is_abstract else manager.getsockname()
        manager.settimeout(30)
        heard = []
        with ThreadPoolExecutor(1) as thread:  # the socket queues only ten messages
            listening = thread.submit(heard.extend, iter(lambda: manager.recv(64), b"STOPPING=1"))
            with Served(tmp_path, tmp_path, env={"NOTIFY_SOCKET": name, "WATCHDOG_USEC": "300000"}) as daemon:
                wait_until(lambda: len(heard) >= 4)
                assert "NOTIFY_SOCKET" not in psutil.Process(daemon.status()["workers"][0]["pid"]).environ()
            listening.result()
        assert heard == [b"READY=1", *[b"WATCHDOG=1"] * (len(heard) - 1)]


def test_a_client_of_a_shared_daemon_loads_no_reader(served, tmp_path):
    numbered(tmp_path, 8)
    script = (
        "import sys, loaderd as ld; data = ld.dataset(y=ld.npy('y_{n}.npy').rows())\n"
        "assert len(list(ld.Loader(data, framework='numpy'))) == 8\n"
        "assert not {'h5py', 'uvloop', 'torch', 'loaderd.formats'} & sys.modules.keys()"
    )
    environment = os.environ | {"LOADERD_ADDRESS": served.address}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, check=True)
    wait_until(lambda: not any("memfd:" in target for target in open_files(served.process.pid)))
