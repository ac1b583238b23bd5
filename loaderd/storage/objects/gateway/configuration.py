"""Make obstore's stores from `storage_options`, the environment and AWS's profiles."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Any, NamedTuple

from obstore.exceptions import UnknownConfigurationKeyError
from obstore.store import HTTPStore, ObjectStore, from_url

from loaderd.protocol.urls import url_scheme
from loaderd.storage.objects.gateway.failures import CHECK_ADDRESS, Failure, FailureKind

PATIENCE_S = 180.0  # for an outage, as in obstore
CONNECT_S, STALL_S = 4.0, 10.0
CREDENTIALS_TTL = timedelta(minutes=10)  # botocore renews them 15 minutes before they expire
# Only obstore can repeat one page of a plain listing. After a stall or a cut body, all of it is begun again.
_PAGE_RETRIES = {"max_retries": 8, "retry_timeout": timedelta(seconds=2)}
_NO_RETRIES = {"max_retries": 0}
_OWN_CREDENTIALS = re.compile(r"access_key|skip_signature|role_arn|web_identity|container_|metadata_endpoint")
_ENDPOINT = re.compile(r"(azure_(storage_)?)?endpoint|(google_)?base_url")
_ENDPOINT_VARIABLES = {"az": "AZURE_STORAGE_ENDPOINT", "gs": "GOOGLE_BASE_URL"}
_KEYS = "access_key_id", "secret_access_key", "session_token"

# obstore would mix these into whatever the options say, and even put this endpoint before theirs.
_ENVIRONMENT = {name: os.environ.pop(f"AWS_{name.upper()}", "") for name in (*_KEYS, "endpoint_url_s3")}


class Retrying(NamedTuple):
    """What obstore's `retry_config` says, with seconds for its durations."""

    patience_s: float
    most_retries: float
    init_backoff: float = 0.05
    max_backoff: float = 5.0
    base: float = 2.0

    def pause_s(self, retries: int) -> float:
        return min(self.max_backoff, self.init_backoff * self.base ** min(retries, 32))


class Configured(NamedTuple):
    """A bucket's stores, and how their requests are repeated."""

    store: ObjectStore  # which repeats none
    lister: ObjectStore
    retrying: Retrying


def configure(url: str, options: dict[str, Any], patience_s: float) -> Configured:
    """Make a bucket's stores, or raise a Failure that names no value of the options."""
    try:
        return _configure(url, dict(options), patience_s)
    except Failure:
        raise
    except UnknownConfigurationKeyError as error:
        _, name, *_ = str(error).split("'")
        cause = f"obstore has no option '{name}' for this store"
        remedy = "Use its names, such as endpoint, region, access_key_id and skip_signature"
    except Exception as error:
        cause = f"obstore cannot use the storage options or the environment's ({type(error).__name__})"
        remedy = "Check their values. In client_options, a duration is a timedelta or text such as '30s'"
    raise Failure(FailureKind.REFUSED, cause, remedy)


def _configure(url: str, options: dict[str, Any], patience_s: float) -> Configured:
    client, retry = options.pop("client_options", {}), options.pop("retry_config", {})
    if unknown := retry.keys() - {"retry_timeout", "max_retries", "backoff"}:
        raise Failure(
            FailureKind.REFUSED,
            f"retry_config has no key '{min(unknown)}'",
            "Use retry_timeout, max_retries or backoff",
        )
    patience_s = min(patience_s, retry.get("retry_timeout", PATIENCE_S))
    retrying = Retrying(patience_s, retry.get("max_retries", math.inf), **retry.get("backoff", {}))
    given = options.pop("config", {}) | options
    config = {name.lower().removeprefix("aws_").replace("endpoint_url", "endpoint"): given[name] for name in given}
    if config and url.startswith("http"):
        cause = f"a web server takes no option '{min(config)}'"
        raise Failure(
            FailureKind.REFUSED, cause, "Use client_options, or for a bucket a root such as s3://bucket/folder"
        )
    arguments = _for_s3(config) if url.startswith("s3:") else {"config": config} if config else {}
    endpoint = _checked_endpoint(url, arguments.get("config", {}))
    client = {
        **({"allow_http": True} if endpoint.startswith("http://") else {}),
        "connect_timeout": timedelta(seconds=min(CONNECT_S, max(patience_s, 1) / 2)),
        "read_timeout": timedelta(seconds=min(STALL_S, max(patience_s, 1) / 2)),
        "timeout": timedelta(days=1),  # a slow answer is no stall
    } | client
    # obstore's own choice would take a public https:// address of a cloud's for its bucket, and look for credentials.
    kind: Callable[..., ObjectStore] = HTTPStore.from_url if url.startswith("http") else from_url
    make = partial(kind, url, client_options=client, **arguments)
    return Configured(make(retry_config=_NO_RETRIES), make(retry_config=_PAGE_RETRIES), retrying)


def _checked_endpoint(url: str, config: dict[str, Any]) -> str:
    """Return where the requests go, if that is not a cloud's own address. obstore would crash on these mistakes."""
    for name, value in config.items():
        if isinstance(value, str) and name in (*_KEYS, "token", "region", "endpoint") and re.search(r"[^!-~]", value):
            raise Failure(
                FailureKind.REFUSED, f"the {name} holds a space, a line break or a special character", "Remove it"
            )
    in_environment = os.environ.get(_ENDPOINT_VARIABLES.get(url_scheme(url), ""), "")
    endpoint = next((value for name, value in config.items() if _ENDPOINT.fullmatch(name)), in_environment)
    if endpoint and not re.match(r"https?://[^/]", endpoint):
        raise Failure(FailureKind.REFUSED, "the endpoint is no URL", "Begin it with http:// or https://")
    if (port := re.match(r"https?://[^/]*:(\d+)(/|$)", endpoint or url)) and int(port[1]) >= 2**16:
        raise Failure(FailureKind.REFUSED, f"there is no port {port[1]}", CHECK_ADDRESS)
    return endpoint or url


def _for_s3(config: dict[str, Any]) -> dict[str, Any]:
    """Fill in what the options leave out: from the environment, and else as AWS's own tools do."""
    endpoints = _ENVIRONMENT["endpoint_url_s3"], os.environ.get("AWS_ENDPOINT_URL"), os.environ.get("AWS_ENDPOINT")
    found = {"endpoint": next(filter(None, endpoints), None)}
    arguments: dict[str, Any] = {}
    if not any(_OWN_CREDENTIALS.match(name) for name, value in config.items() if value not in (False, "false")):
        if _ENVIRONMENT["access_key_id"]:
            found |= {name: _ENVIRONMENT[name] for name in _KEYS}
        elif os.environ.get("AWS_SKIP_SIGNATURE", "").lower() != "true":
            arguments["credential_provider"] = _credential_provider()
    if not (found["endpoint"] or "endpoint" in config):
        found["endpoint"] = _profile().get("endpoint_url")
    if not ({"AWS_REGION", "AWS_DEFAULT_REGION"} & os.environ.keys() or "region" in config):
        found["region"] = _profile().get("region")
    return arguments | {"config": {name: value for name, value in found.items() if value} | config}


def _profile() -> dict[str, Any]:
    from botocore.exceptions import BotoCoreError
    from botocore.session import Session

    try:
        return dict(Session().get_scoped_config())
    except BotoCoreError as error:
        cause = f"AWS's profile cannot be read ({type(error).__name__})"
    raise Failure(FailureKind.REFUSED, cause, "Check $AWS_PROFILE, and the file ~/.aws/config")


def _credential_provider() -> Any:
    """Return a provider of the credentials of a profile, a container or the machine's role."""
    from botocore.exceptions import BotoCoreError, ClientError
    from botocore.session import Session
    from obstore.auth.boto3 import Boto3CredentialProvider

    try:
        provider = Boto3CredentialProvider(Session(), ttl=CREDENTIALS_TTL)
        provider()  # here its error still has a type, as for a login that has expired
        return provider
    except (BotoCoreError, ClientError) as error:
        cause = f"no credentials were found ({type(error).__name__})"
    except ValueError:
        cause = "no credentials were found"
    remedy = "Set $AWS_PROFILE or the AWS_ keys, or pass them in storage_options. A public bucket needs skip_signature"
    raise Failure(FailureKind.REFUSED, cause, remedy)
