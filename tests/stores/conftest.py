"""An S3 server and a plain HTTP one, each behind a proxy. `make test-stores` runs these tests.

`bucket` and `website` are empty folders there, and `remote` is each in turn. They have `root`, `options`, `put`,
`delete`, `upload` and `proxy`; see benchmarks/servers. Never call obstore in this process, whose forks would then hang.
"""

import os
import uuid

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
