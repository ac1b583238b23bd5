"""Make one bucket's requests, and repeat those that fail."""

from __future__ import annotations

import asyncio
import logging
import math
import random
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from functools import cached_property, partial
from itertools import compress, count, pairwise
from typing import TYPE_CHECKING, TypeVar

from loaderd.errors import DataError, ShortageError, printable
from loaderd.protocol.urls import url_scheme
from loaderd.storage.objects.gateway.concurrency import Concurrency
from loaderd.storage.objects.gateway.configuration import Configured, configure
from loaderd.storage.objects.gateway.failures import CHANGED, CUT_SHORT, IMPOSTOR, Failure, FailureKind, diagnose
from loaderd.storage.objects.gateway.listing import PAGE_KEYS, Listed, NotThisWay, list_tree
from loaderd.storage.objects.wire import Greeting, Version
from loaderd.storage.traffic import Traffic

if TYPE_CHECKING:
    from obstore import GetOptions, ObjectMeta

FIRST_CONTACT_S = 3.0  # for a store that has never answered, whose address is probably wrong
CALL_PATIENCES = 2.5  # so that a request which fails by itself can still tell the cause
WARNING_AFTER_S, WARNING_INTERVAL_S = 15.0, 60.0

_LISTING_FROM_ANY_KEY = "s3", "gs"
_Result = TypeVar("_Result")
logger = logging.getLogger("loaderd")


class BucketClient:
    """Makes one bucket's requests.

    Its methods raise DataError for a fault of an object or of the declaration, and ShortageError for an outage.
    """

    def __init__(self, greeting: Greeting) -> None:
        self._greeting, self._concurrency = greeting, Concurrency()
        self._has_answered, self._next_warning = greeting.is_indexed, 0.0
        self._is_store = not greeting.url.startswith("http")  # and not a plain web server

    @asynccontextmanager
    async def deadline(self) -> AsyncIterator[None]:
        """Limit a reader's wait, however its requests queue, stall or trickle. Its own timeout would blame a sample."""
        limit_s = CALL_PATIENCES * self._greeting.patience_s
        try:
            async with asyncio.timeout(limit_s if math.isfinite(limit_s) else None):
                yield
        except TimeoutError:
            remedy = "Check the network, or raise the Loader's timeout"
            raise ShortageError(f"{self._greeting.url}: the store does not answer in time. {remedy}.") from None

    async def head(self, key: str, traffic: Traffic) -> Version | None:
        async def attempt() -> Version:
            try:
                return _version(await self._configured.store.head_async(key))
            except Exception as error:
                is_absent = (failure := diagnose(error, is_store=False)).kind is FailureKind.ABSENT
                if not (is_absent and self._is_store) and (self._has_answered or failure.may_pass):
                    raise
            # Only a body tells of a wrong bucket or credentials, and whether a 404 is the store's own.
            traffic.requests += 1
            version = _version((await self._configured.store.get_async(key)).meta)
            if is_absent and not version.size:  # some stores answer so for a folder
                raise failure
            return version

        try:
            return await self._persist(key, attempt, traffic)
        except Failure as failure:
            if failure.kind is FailureKind.ABSENT:
                return None
            raise self._error(key, failure) from None

    async def list(self, prefix: str, traffic: Traffic) -> tuple[Sequence[str], Listed]:
        """Return the keys of the subfolders that have not been entered, and of the objects with their versions."""

        async def page_after(key: str) -> Listed:
            def attempt() -> Awaitable[Sequence[ObjectMeta]]:
                return anext(self._configured.store.list(prefix, offset=key or None, chunk_size=PAGE_KEYS), [])

            try:
                return await self._with_markers(_listed(await self._persist(prefix, attempt, traffic)), traffic)
            except Failure as failure:
                if failure.may_pass:
                    raise
                raise NotThisWay from None  # the plain listing may be allowed, or else tells the cause

        try:
            if url_scheme(self._greeting.url) in _LISTING_FROM_ANY_KEY:
                with suppress(NotThisWay):
                    return (), await list_tree(prefix, page_after)
            whole = await self._persist(
                prefix, partial(self._configured.lister.list_with_delimiter_async, prefix), traffic
            )
        except Failure as failure:
            raise self._error(prefix, failure) from None
        return whole["common_prefixes"], _listed(whole["objects"])

    async def get(
        self, key: str, version: Version, start: int, stop: int, traffic: Traffic, *, is_urgent: bool
    ) -> memoryview:
        """Return a range of this version of an object."""
        options: GetOptions = {} if stop - start == version.size else {"range": (start, stop)}
        if version.etag and not version.etag.startswith("W/"):  # a weak one never matches
            options["if_match"] = version.etag

        async def attempt() -> memoryview:
            response = await self._configured.store.get_async(key, options=options)
            if version.etag and not response.meta["e_tag"]:
                raise Failure(*IMPOSTOR)
            if not version.is_same(_version(response.meta)):  # not every server heeds the condition
                raise Failure(*CHANGED)
            if len(content := memoryview(await response.bytes_async())) != stop - start:
                raise Failure(*CUT_SHORT)
            traffic.network_bytes += len(content)
            return content

        try:
            return await self._persist(key, attempt, traffic, is_urgent=is_urgent)
        except Failure as failure:
            known = Failure(*CHANGED) if failure.kind is FailureKind.ABSENT else failure
            raise self._error(key, known) from None

    async def _with_markers(self, page: Listed, traffic: Traffic) -> Listed:
        """Restore the slash that obstore drops from the empty objects by which consoles mark folders."""
        following = {key: after for (key, version), (after, _) in pairwise(page + page[-1:]) if not version.size}
        doubtful = [key for key, after in following.items() if not after.startswith(f"{key}/")]
        try:
            versions = await asyncio.gather(*(self.head(key, traffic) for key in doubtful))
        except DataError:
            raise NotThisWay from None
        markers = following.keys() - compress(doubtful, versions)
        return [(f"{key}/" if key in markers else key, version) for key, version in page]

    @cached_property
    def _configured(self) -> Configured:
        return configure(self._greeting.url, self._greeting.options, self._greeting.patience_s)

    async def _persist(
        self, key: str, attempt: Callable[[], Awaitable[_Result]], traffic: Traffic, *, is_urgent: bool = True
    ) -> _Result:
        """Repeat a request, with growing pauses, until it succeeds or a Failure stands."""
        retrying, began = self._configured.retrying, time.monotonic()
        for retries in count():
            await self._concurrency.acquire(is_urgent=is_urgent)
            traffic.requests, traffic.retries = traffic.requests + 1, traffic.retries + bool(retries)
            try:
                result, self._has_answered = await attempt(), True
                return result
            except Exception as error:
                failure = diagnose(error, is_store=self._is_store)
            finally:
                self._concurrency.release()
            self._has_answered |= failure.kind in (FailureKind.ABSENT, FailureKind.BUSY)
            patience_s = retrying.patience_s if self._has_answered else min(retrying.patience_s, FIRST_CONTACT_S)
            left_s = patience_s - (waited_s := time.monotonic() - began)
            if not failure.may_pass or (left_s <= 0 and retries) or retries >= retrying.most_retries:
                break
            self._warn(key, failure, waited_s, left_s)
            await asyncio.sleep(min(left_s, retrying.pause_s(retries) * random.uniform(0.5, 1)))
        raise failure

    def _warn(self, key: str, failure: Failure, waited_s: float, left_s: float) -> None:
        if waited_s > WARNING_AFTER_S and time.monotonic() > self._next_warning:
            self._next_warning = time.monotonic() + WARNING_INTERVAL_S
            logger.warning("%s: %s; trying for %.0f s more", printable(self._path(key)), failure.cause, left_s)

    def _error(self, key: str, failure: Failure) -> DataError | ShortageError:
        """Blame the data only if it is at fault, or the declaration is. Otherwise its sample could be skipped."""
        error = DataError(self._path(key), failure.cause, failure.remedy)
        if failure.kind is FailureKind.OBJECT:
            return error
        is_outage = self._has_answered if failure.may_pass else self._greeting.is_indexed
        return ShortageError(str(error)) if is_outage else error

    def _path(self, key: str) -> str:
        return f"{self._greeting.url}/{key}"


def _version(meta: ObjectMeta) -> Version:
    return Version(meta["size"], int(meta["last_modified"].timestamp()), meta["e_tag"] or "")


def _listed(objects: Sequence[ObjectMeta]) -> Listed:
    return [(meta["path"], _version(meta)) for meta in objects]
