"""List a folder with all that lies below it, and a large one in parallel, by dividing its keys at prefixes.

Each page of a listing needs the last key of the one before, so half a million keys would take 500 round trips. But a
listing may begin after any key. Such a listing includes the subfolders. That spares each small one a request, and is
given up at a large one, which may not be wanted at all.
"""

import asyncio
from collections.abc import Awaitable, Callable
from itertools import chain, count, pairwise

from loaderd.storage.objects.wire import Version

PAGE_KEYS = 1000
CHILD_KEYS = 10  # on average in a page, for each of the folder's own files and subfolders
SERIAL_PAGES = 4  # dividing costs some dozens of requests, which a smaller folder does not repay

Listed = list[tuple[str, Version]]
Page = Callable[[str], Awaitable[Listed]]  # the next PAGE_KEYS keys after the given one, or as many as there are


class NotThisWay(Exception):
    """The folder has large subfolders, or the store does not list in order."""


async def list_tree(prefix: str, page_after: Page) -> Listed:
    """Return the objects whose keys begin with this folder's prefix, in order. Raises NotThisWay."""

    async def between(after: str, last: str | None, serial_pages: int) -> Listed:
        found: Listed = []
        for number in count(1):
            is_full = len(page := await page_after(after)) == PAGE_KEYS
            while is_full and len(page) > 1 and page[-1][0].endswith("/"):  # obstore cannot begin after a marker
                page.pop()
            _check_order(after, page)
            found += (each for each in page if last is None or each[0] <= last)
            if not is_full or (last is not None and page[-1][0] >= last):
                break
            after, children = page[-1][0], _children(prefix, page)
            if len(page) > CHILD_KEYS * len(children):
                raise NotThisWay
            cuts = _cuts(prefix, children, last) if number >= serial_pages else []
            if cuts:
                stretches = zip([after, *cuts], [*cuts, last], strict=True)
                return found + await _together([between(*stretch, 1) for stretch in stretches])
        return found

    return await between("", None, SERIAL_PAGES)


def _check_order(after: str, page: Listed) -> None:
    if any(earlier >= later for earlier, later in pairwise([after, *(key for key, _ in page)])):
        raise NotThisWay


def _children(prefix: str, page: Listed) -> list[str]:
    """Return the keys of the folder's own files, and the prefixes of its subfolders."""
    return list(dict.fromkeys(key[: key.find("/", len(prefix)) + 1 or None] for key, _ in page))


def _cuts(prefix: str, keys: list[str], last: str | None) -> list[str]:
    """Guess prefixes that divide the keys after this page, up to `last`, into stretches of several pages each."""
    middle, latest = keys[len(keys) // 2], keys[-1]
    shared = next((at for at, char in enumerate(middle) if char != latest[at]), len(middle))
    stems = (key[shared:].partition(".")[0] for key in keys)
    alphabet = sorted(filter(str.isalnum, set("".join(stems))))
    cuts = (latest[:at] + char for at in range(len(prefix), shared - 1) for char in alphabet if char > latest[at])
    return sorted(cut for cut in cuts if last is None or cut < last)


async def _together(listings: list[Awaitable[Listed]]) -> Listed:
    tasks = list(map(asyncio.ensure_future, listings))
    try:
        return list(chain(*await asyncio.gather(*tasks)))
    finally:
        for task in tasks:
            task.cancel()
