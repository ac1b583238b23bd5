"""The servers and the proxy do what the other tests here rely on."""

import http.client
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from urllib.error import HTTPError, URLError

import boto3
import pytest
from botocore.exceptions import ClientError
from servers import s3

CONTENT = bytes(range(256)) * 4000


def get(url, headers=(), timeout=20):
    try:
        with urllib.request.urlopen(urllib.request.Request(url, headers=dict(headers)), timeout=timeout) as answer:
            return answer.status, answer.headers, answer.read()
    except HTTPError as error:
        with error:
            return error.code, error.headers, b""


def test_the_bucket_accepts_only_its_keys(bucket):
    bucket.put("a", CONTENT)
    where = {"Bucket": s3.BUCKET, "Key": f"{bucket.prefix}/a"}
    with closing(boto3.Session().client("s3")) as client:
        assert client.get_object(**where, Range="bytes=1-4")["Body"].read() == CONTENT[1:5]
    assert bucket.proxy.requests() == [("GET", f"/{s3.BUCKET}/{bucket.prefix}/a", "bytes=1-4", None, None, 206)]
    assert get(f"{bucket.proxy.url}/{s3.BUCKET}/{bucket.prefix}/a")[0] == 403
    for keys in [(s3.ACCESS_KEY, "wrong"), ("WRONG", s3.SECRET_KEY)]:
        with closing(boto3.Session(*keys).client("s3")) as client, pytest.raises(ClientError) as caught:
            client.get_object(**where)
        assert caught.value.response["ResponseMetadata"]["HTTPStatusCode"] == 403


def test_the_website_heeds_ranges_and_versions_unless_told_not_to(website):
    status, headers, body = get(url := website.put("a", CONTENT), {"Range": "bytes=-3"})
    assert (status, body) == (206, CONTENT[-3:])
    website.put("a", CONTENT[::-1])
    old = {"If-Match": headers["ETag"]}
    assert get(url, old)[0] == 412
    status, headers, body = get(f"{website.without('ETag', 'If-Match', 'Range').root}/a", old | {"Range": "bytes=0-1"})
    assert (status, headers["ETag"], body) == (200, None, CONTENT[::-1])
    website.delete("a")
    assert get(url)[0] == 404


def test_the_proxy_breaks_requests_in_every_way(website):
    url, proxy = website.put("a", CONTENT), website.proxy
    proxy.break_one_in(1)
    assert [get(url)[0] for _ in range(3)] == [503, 429, 500]
    for error in (ConnectionResetError, http.client.IncompleteRead, TimeoutError, TimeoutError):
        with pytest.raises(error):
            get(url, timeout=0.5 if error is TimeoutError else 20)
    proxy.break_one_in(0)
    proxy.go_down()
    with pytest.raises(URLError, match="refused"):
        get(url)
    proxy.come_up()
    assert get(url)[2] == CONTENT


def test_the_proxy_tells_requests_at_once_from_requests_in_turn(website):
    url, proxy = website.put("a", CONTENT), website.proxy
    for _ in range(3):
        get(url)
    requests, size, most_in_flight, round_trips = proxy.counts()
    assert (requests, size // len(CONTENT), most_in_flight, round_trips) == (3, 3, 1, 3)
    proxy.forget()
    proxy.delay(1)
    with ThreadPoolExecutor(3) as threads:
        list(threads.map(get, [url] * 3))
    assert proxy.counts()[2:] == (3, 1)
