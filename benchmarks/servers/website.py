"""A plain HTTP server of files, with ranges and conditions but no listings, and folders on it.

A file's URL is /without:HEADERS/PATH. The server neither heeds nor sends the headers that are listed there.
"""

import os
import re
import shutil
import sys
from contextlib import contextmanager, suppress
from email.utils import formatdate, parsedate_to_datetime
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

from .process import LOOPBACK, serving


@contextmanager
def file_server(folder):
    """Gives the server's URL."""
    with serving(__name__, Path(folder).resolve()) as (port,):
        yield f"http://{LOOPBACK}:{port}"


class Website:
    """A folder directly below the served one, with the methods of a `Bucket`. `root` leads through the proxy."""

    def __init__(self, folder, proxy, left_out=()):
        self._folder, self.proxy = folder, proxy
        self.root, self.options = f"{proxy.url}/without:{','.join(left_out)}/{folder.name}", {}

    def without(self, *headers):
        """The same files, on a server that lacks some of ETag, Last-Modified, If-Match, If-Unmodified-Since, Range."""
        return Website(self._folder, self.proxy, headers)

    def put(self, name, content):
        """Returns the file's URL."""
        (path := self._folder / name).parent.mkdir(parents=True, exist_ok=True)
        (draft := self._folder.with_suffix(".draft")).write_bytes(content)
        draft.replace(path)  # at once, and with another inode, which changes the ETag
        return f"{self.root}/{name}"

    def delete(self, name):
        (self._folder / name).unlink()

    def upload(self, folder):
        """Puts all files below the folder here, by their relative paths. Returns `root`."""
        shutil.copytree(folder, self._folder, dirs_exist_ok=True, copy_function=shutil.copyfile)
        return self.root


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def log_message(self, *_):
        pass

    def do_GET(self):
        switches, _, name = unquote(urlsplit(self.path).path).lstrip("/").partition("/")
        self._left_out = switches.removeprefix("without:").split(",")
        for header in self._left_out:
            del self.headers[header]
        if (path := Path(name).resolve()).is_relative_to(Path.cwd()) and path.is_file():
            with path.open("rb") as file:
                self._send(file)
        else:
            self._begin(HTTPStatus.NOT_FOUND)

    do_HEAD = do_GET

    def _send(self, file):
        stat = os.fstat(file.fileno())
        etag, modified = f'"{stat.st_ino:x}-{stat.st_mtime_ns:x}-{stat.st_size:x}"', int(stat.st_mtime)
        if not self._conditions_hold(etag, modified):
            return self._begin(HTTPStatus.PRECONDITION_FAILED)
        headers = {"ETag": etag, "Last-Modified": formatdate(modified, usegmt=True)}
        status, part = HTTPStatus.OK, range(stat.st_size)
        if asked := re.fullmatch(r"bytes=(\d*)-(\d*)", self.headers.get("Range", "")):
            first, last = asked.groups()
            part = part[int(first) : int(last) + 1 if last else None] if first else part[-int(last) :]
            if not part:
                return self._begin(HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE)
            status, headers["Content-Range"] = HTTPStatus.PARTIAL_CONTENT, f"bytes {part[0]}-{part[-1]}/{stat.st_size}"
        self._begin(status, len(part), headers)
        if self.command == "GET" and part:
            self.connection.sendfile(file, part.start, len(part))
        return None

    def _conditions_hold(self, etag, modified):
        if expected := self.headers["If-Match"]:
            return expected in (etag, "*")
        since = self.headers["If-Unmodified-Since"]
        return not since or modified <= parsedate_to_datetime(since).timestamp()

    def _begin(self, status, size=0, headers=()):
        self.send_response(status)
        for name, value in dict(headers, **{"Content-Length": size}).items():
            if name not in self._left_out:
                self.send_header(name, value)
        self.end_headers()


class _Server(ThreadingHTTPServer):
    request_queue_size = 1024


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    with _Server((LOOPBACK, 0), _Handler) as server:
        print(server.server_port, flush=True)
        server.serve_forever()
