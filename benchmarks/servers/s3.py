"""SeaweedFS as an S3 server that accepts one pair of dummy keys, and folders in its bucket."""

import os
import shutil
import socket
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from .process import LOOPBACK, running

BUCKET = "loaderd-data"
ACCESS_KEY, SECRET_KEY, REGION = "DUMMYACCESSKEY", "dummy-secret-key", "us-east-1"
SERVICES = ("s3", "master", "volume", "filer")  # each has an HTTP port and a gRPC port
START_S = 90
UPLOADING_THREADS = 8
# S3's own default. Without a type, SeaweedFS compresses what it can, and inflates up to 8 MiB for each range.
CONTENT_TYPE = "binary/octet-stream"


def environment(endpoint):
    """Variables with which AWS clients ask only this endpoint, and read none of the user's configuration."""
    return {
        "AWS_ACCESS_KEY_ID": ACCESS_KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
        "AWS_REGION": REGION,
        "AWS_DEFAULT_REGION": REGION,
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    }


def inherited_variables():
    """The names of those that could lead a client to a real account, or through a proxy."""
    clouds = ("AWS_", "AZURE_", "GOOGLE_")
    return [name for name in os.environ if name.startswith(clouds) or name.lower().endswith("_proxy")]


def client_of(endpoint):
    config = Config(proxies={}, retries={"total_max_attempts": 1}, request_checksum_calculation="when_required")
    return boto3.Session(ACCESS_KEY, SECRET_KEY, region_name=REGION).client("s3", endpoint_url=endpoint, config=config)


@contextmanager
def seaweedfs():
    """Runs the program that $WEED names, or else `weed`. Gives its endpoint once BUCKET can be used."""
    if not (weed := shutil.which(os.environ.get("WEED", "weed"))):
        raise RuntimeError("SeaweedFS is missing. Use the Makefile's target, or set WEED to the path of `weed`.")
    reservations = ExitStack()
    ports = {f"{service}.port{kind}": _reserve_port(reservations) for service in SERVICES for kind in ("", ".grpc")}
    options = ports | {
        "dir": ".",
        "ip": LOOPBACK,
        "ip.bind": LOOPBACK,
        "master.telemetry": "false",
        "master.volumeSizeLimitMB": 1024,
        "master.peers": "none",
        "volume.max": 64,
        "volume.minFreeSpace": "100MiB",
        "filer.localSocket": "filer.sock",
        "s3": "true",
        "s3.localSocket": "s3.sock",
        "s3.port.iceberg": 0,
    }
    command = [os.path.abspath(weed), "server", *(f"-{name}={value}" for name, value in options.items())]
    with ExitStack() as stack:
        for service in SERVICES:  # no option moves these sockets
            stack.callback(Path(f"/tmp/seaweedfs-{service}-grpc-{ports[f'{service}.port.grpc']}.sock").unlink, True)
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="seaweedfs-"))
        log = stack.enter_context(tempfile.TemporaryFile("w+"))
        variables = {"AWS_ACCESS_KEY_ID": ACCESS_KEY, "AWS_SECRET_ACCESS_KEY": SECRET_KEY, "HOME": folder}
        server = stack.enter_context(running(command, cwd=folder, env=variables, stdout=log, stderr=log))
        with reservations:
            is_usable = _becomes_usable(server, endpoint := f"http://{LOOPBACK}:{ports['s3.port']}")
        if not is_usable:
            log.seek(0)
            raise RuntimeError(f"SeaweedFS did not start:\n{log.read()[-3000:]}")
        yield endpoint


def _reserve_port(held):
    """The server may bind it meanwhile, but the kernel gives it to nobody else."""
    (reservation := held.enter_context(socket.socket())).setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reservation.bind((LOOPBACK, 0))
    return reservation.getsockname()[1]


def _becomes_usable(server, endpoint):
    deadline = time.monotonic() + START_S
    with closing(client_of(endpoint)) as client:
        while server.poll() is None and time.monotonic() < deadline:
            with suppress(BotoCoreError, ClientError):
                client.create_bucket(Bucket=BUCKET)
            with suppress(BotoCoreError, ClientError):
                for _ in range(2):  # all writes but the first wait until the server is 15 s old
                    client.put_object(Bucket=BUCKET, Key="ready", Body=b"yes")
                return True
            time.sleep(0.2)
    return False


class Bucket:
    """A prefix of BUCKET. `root` and `options` lead through the proxy; writes go past it, and leave no socket open."""

    def __init__(self, client, prefix, proxy):
        self._client, self.prefix, self.proxy = client, prefix, proxy
        self.root = f"s3://{BUCKET}/{prefix}"
        self.options = {"endpoint": proxy.url, "access_key_id": ACCESS_KEY, "secret_access_key": SECRET_KEY}

    def put(self, name, content):
        """Returns the object's URL."""
        with closing(self._client):
            self._put(name, content)
        return f"{self.root}/{name}"

    def delete(self, name):
        with closing(self._client):
            self._client.delete_object(Bucket=BUCKET, Key=f"{self.prefix}/{name}")

    def upload(self, folder):
        """Puts all files below the folder here, by their relative paths. Returns `root`."""
        paths = [path for path in Path(folder).rglob("*") if path.is_file()]
        with closing(self._client), ThreadPoolExecutor(UPLOADING_THREADS) as threads:
            list(threads.map(lambda path: self._put(path.relative_to(folder), path.read_bytes()), paths))
        return self.root

    def _put(self, name, content):
        self._client.put_object(Bucket=BUCKET, Key=f"{self.prefix}/{name}", Body=content, ContentType=CONTENT_TYPE)
