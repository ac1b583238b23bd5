"""An S3 server and a plain HTTP one, each behind a proxy. `make test-stores` runs these tests.

`bucket` and `website` are empty folders there, and `remote` is each in turn. They have `root`, `options`, `put`,
`delete`, `upload` and `proxy`; see benchmarks/servers. Never call obstore in this process, whose forks would then hang.
"""

import gc
import os
import time
import uuid
from contextlib import suppress

import psutil
import pytest
from servers import s3
from servers.proxy import proxy_to
from servers.website import Website, file_server


@pytest.fixture(scope="session")
def cloud():
    """The S3 server's client, and its proxy."""
    with pytest.MonkeyPatch.context() as patch:
        for name in s3.inherited_variables():
            patch.delenv(name)
        patch.setenv("AWS_CONFIG_FILE", os.devnull)
        with s3.seaweedfs() as endpoint, proxy_to(endpoint) as proxy:
            yield s3.client_of(endpoint), proxy


@pytest.fixture(scope="session")
def web(tmp_path_factory):
    """The folder that the HTTP server serves, and its proxy."""
    with file_server(folder := tmp_path_factory.mktemp("web")) as url, proxy_to(url) as proxy:
        yield folder, proxy


@pytest.fixture(scope="session", autouse=True)
def only_loopback(cloud, tmp_path_factory):
    """Gives every process dummy keys and the proxy as its endpoint. Without keys, clients ask a metadata address."""
    _, proxy = cloud
    with pytest.MonkeyPatch.context() as patch:
        for name, value in (s3.environment(proxy.url) | {"HOME": str(tmp_path_factory.mktemp("home"))}).items():
            patch.setenv(name, value)
        yield


@pytest.fixture(autouse=True)
def no_lingering(no_leaks):
    """Ends the test's gateways once nobody is connected, which spares each test the second for which they linger."""
    yield
    for child in psutil.Process().children():
        with suppress(psutil.Error):
            if any("objects.gateway" in word for word in child.cmdline()) and _becomes_unused(child):
                child.kill()
                child.wait()


def _becomes_unused(gateway):
    for attempt in range(10):
        if sum("loaderd-gateway" in link.laddr for link in gateway.net_connections("unix")) == 1:  # the listener
            return True
        if attempt == 1:
            gc.collect()
        time.sleep(0.02)
    return False


@pytest.fixture
def bucket(cloud):
    client, proxy = cloud
    proxy.forget()
    yield s3.Bucket(client, uuid.uuid4().hex, proxy)
    proxy.restore()


@pytest.fixture
def website(web):
    folder, proxy = web
    proxy.forget()
    yield Website(folder / uuid.uuid4().hex, proxy)
    proxy.restore()


@pytest.fixture(params=["s3", "http"])
def remote(request, bucket, website):
    return bucket if request.param == "s3" else website
