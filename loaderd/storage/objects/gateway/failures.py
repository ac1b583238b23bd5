"""Say why a request has failed, and whether to make it again.

obstore tells that only as text, which also has the signed URL and the server's answer. Either may hold credentials, so
nothing is passed on but a status, an error code and loaderd's own words.
"""

import re
from enum import Enum, auto

from obstore.exceptions import NotSupportedError

CHECK_CREDENTIALS = "Check the credentials and their permissions. A public bucket needs skip_signature"
CHECK_ADDRESS = "Check the URL, the endpoint and the network"
_REDECLARE = "Finish writing to the bucket, then declare the dataset again"


class FailureKind(Enum):
    """What is at fault when a request fails."""

    ABSENT = auto()
    OBJECT = auto()  # any other fault of that one object
    REFUSED = auto()  # the bucket, the credentials or the options are at fault
    BUSY = auto()  # the store itself throttles, or fails
    PASSING = auto()  # the network fails, or whatever stands before the store


class Failure(Exception):
    """A request's failure, as the parts of a DataError."""

    def __init__(self, kind: FailureKind, cause: str, remedy: str) -> None:
        self.kind, self.cause, self.remedy = kind, cause, remedy
        self.may_pass = kind in (FailureKind.BUSY, FailureKind.PASSING)


# Stores differ in what they answer to a conditional read of a deleted object.
CHANGED = FailureKind.OBJECT, "the object has changed since it was indexed, or has been deleted", _REDECLARE
CUT_SHORT = FailureKind.PASSING, "the store's answers break off", "Check the network"
IMPOSTOR = FailureKind.PASSING, "the answer is not an object store's", CHECK_ADDRESS
_BAD_KEY = (
    FailureKind.OBJECT,
    "this key, or one in this folder, has a control character, an empty name, '.' or '..', which obstore refuses",
    "Rename that object",
)
_NO_RANGES = (
    FailureKind.REFUSED,
    "the server does not serve byte ranges",
    "Use one that heeds Range headers, as nginx does",
)
# By a phrase in obstore's message. The first that is found counts.
_WITHOUT_STATUS = {
    "redirect without LOCATION": (
        FailureKind.REFUSED,
        "the bucket lies in another region",
        "Set region, or $AWS_REGION",
    ),
    "non-partial response": _NO_RANGES,
    "Content-Range": _NO_RANGES,
    "Content-Length Header missing": (
        FailureKind.REFUSED,
        "the server does not tell sizes",
        "Serve the files as they are",
    ),
    "InvalidCertificate": (
        FailureKind.REFUSED,
        "the server's certificate is not trusted",
        "Point $SSL_CERT_FILE at its issuer's",
    ),
    "InvalidMessage": (
        FailureKind.REFUSED,
        "the server does not speak TLS",
        "Check whether its address begins with http://",
    ),
    "BadScheme": (FailureKind.REFUSED, "the server redirects from https:// to http://", CHECK_ADDRESS),
    "invalid list response": IMPOSTOR,
    "dns error": (FailureKind.PASSING, "the host's name cannot be resolved", CHECK_ADDRESS),
    "ConnectionRefused": (FailureKind.PASSING, "the connection is refused", CHECK_ADDRESS),
    "Too many open files": (FailureKind.PASSING, "a process has too many open files", "Raise the limit (ulimit -n)"),
    "kind: Timeout": (FailureKind.PASSING, "the store does not answer in time", CHECK_ADDRESS),
    "kind: Connect": (FailureKind.PASSING, "no connection can be made", CHECK_ADDRESS),
    "HttpError": (FailureKind.PASSING, "the connection breaks off", CHECK_ADDRESS),
    "empty path segment": _BAD_KEY,
    "whilst parsing path segment": _BAD_KEY,
}
_STATUS, _CODE = re.compile(r"non-2xx status code: (\d{3})"), re.compile(r"<Code>([A-Za-z]{1,60})</Code>")
_TOKEN_REQUEST = re.compile(r"token request|TokenRequest|Error performing (PUT|POST)")


def diagnose(error: Exception, *, is_store: bool) -> Failure:
    """Turn one of obstore's errors into a Failure.

    An object store's 404 counts only with its code: a proxy that has lost its store may answer that too.
    """
    if isinstance(error, Failure):
        return error
    if isinstance(error, NotSupportedError):
        return Failure(*_NO_RANGES)
    if _TOKEN_REQUEST.search(text := str(error)):
        return Failure(FailureKind.PASSING, "no credentials were given, and none could be fetched", CHECK_CREDENTIALS)
    if status := _STATUS.search(text):
        return _of_answer(int(status[1]), code[1] if (code := _CODE.search(text)) else "", is_store)
    unknown = FailureKind.PASSING, f"the request fails with obstore's {type(error).__name__}", "Check storage_options"
    return Failure(*next((known for phrase, known in _WITHOUT_STATUS.items() if phrase in text), unknown))


def _of_answer(status: int, code: str, is_store: bool) -> Failure:
    answer = f"{status} {code}".strip()
    if code in ("NoSuchBucket", "ContainerNotFound", "InvalidBucketName"):
        return Failure(FailureKind.REFUSED, f"the bucket does not exist ({answer})", "Check its name, and the endpoint")
    if status in (404, 410) and is_store and not code:
        return Failure(
            FailureKind.PASSING, f"the server answers {status}, and not as an object store would", CHECK_ADDRESS
        )
    if status in (404, 410):
        return Failure(FailureKind.ABSENT, f"the server knows no such place ({answer})", CHECK_ADDRESS)
    if status in (412, 416):
        return Failure(*CHANGED)
    if status in (408, 429) or status >= 500 or code == "RequestTimeout":
        kind = FailureKind.BUSY if code or status == 429 else FailureKind.PASSING
        return Failure(kind, f"the store keeps answering {answer}", "Try again once it has recovered")
    if code == "InvalidObjectState":
        return Failure(FailureKind.OBJECT, "the object lies in an archive tier", "Restore it")
    if status in (401, 403) or "Token" in code:
        return Failure(FailureKind.REFUSED, f"access is denied ({answer})", CHECK_CREDENTIALS)
    return Failure(FailureKind.REFUSED, f"the store answers {answer}", "Check the URL, the endpoint and the region")
