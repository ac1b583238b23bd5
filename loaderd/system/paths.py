"""Make a path absolute without changing which file it names."""

import os


def absolute(path: str | os.PathLike[str]) -> str:
    """Like `os.path.abspath`, which drops `link/..` as text, although the kernel goes up from the link's target."""
    text, kept = os.fspath(path), "/"
    for name in (text if os.path.isabs(text) else os.path.join(os.getcwd(), text)).split("/"):
        if name == ".." and not kept.endswith("/..") and os.path.isdir(kept) and not os.path.islink(kept):
            kept = os.path.dirname(kept)
        elif name not in ("", "."):
            kept = os.path.join(kept, name)
    return kept
