"""The architecture page is a map of the code, so whatever it names must be there."""

import re

from support import REPOSITORY

PAGE = (REPOSITORY / "docs/architecture.md").read_text()
FOLDERS = [REPOSITORY / name for name in ("", "client", "client/loaderd_client", "loaderd", "loaderd/daemon")]


def find(path):
    return next((folder / path for folder in FOLDERS if (folder / path).exists()), None)


def test_its_files_exist():
    paths = set(re.findall(r"`([\w/]+\.py)`", PAGE))
    assert len(paths) > 20 and [path for path in paths if not find(path)] == []


def test_each_step_of_a_batch_is_in_its_file():
    steps = re.findall(r"^\| \d+ \| `(.+?)` \|(.*)", PAGE, re.MULTILINE)
    assert len(steps) > 10
    for path, rest in steps:
        for owner, method in re.findall(r"`([A-Z]\w+)\.(\w+)`", rest):
            assert re.search(rf"class {owner}\b.*def {method}\(", find(path).read_text(), re.DOTALL), (path, method)
