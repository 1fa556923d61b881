"""Mocks of the native APIs of Alibaba's OSS and Baidu's BOS. Each has one bucket, `runs`."""

import email.utils
import hashlib
import json
import re
import secrets
import time
from typing import NamedTuple
from urllib.parse import quote, unquote

from remote.servers.http_mock import HttpMock

BUCKET = "runs"
_PAGE = 7  # The services' pages hold up to 1,000 names.


class _Object(NamedTuple):
    data: bytes
    seconds: int

    @property
    def etag(self):
        return hashlib.md5(self.data[:4096] + self.data[-4096:]).hexdigest()

    def time(self, pattern):
        return time.strftime(pattern, time.gmtime(self.seconds))


class _BucketMock(HttpMock):
    """What the two APIs have in common."""

    def __init__(self):
        super().__init__()
        self.objects, self._uploads = {}, {}

    def answer(self, method, path, query, headers, body):
        bucket, _, key = path.lstrip("/").partition("/")
        if not bucket:  # As for most credentials, which are for one bucket.
            return self.error(403, "AccessDenied")
        if bucket != BUCKET:
            return self.error(404, "NoSuchBucket")
        if not key:
            return self.describe_bucket(method, query) or self._list(query)
        if "uploads" in query or "uploadId" in query:
            return self.multipart(method, key, query, body)
        if method == "PUT":
            return self._put(key, headers.get(f"x-{self.vendor}-copy-source"), body)
        if method == "DELETE":
            return self.deleted(self.objects.pop(key, None) is not None)
        return self._get(key, headers.get("Range", ""))

    def store(self, key, data):
        self.objects[key] = _Object(data, int(time.time()))
        return self.objects[key]

    def _put(self, key, source, body):
        if source is None:
            return 200, {"ETag": f'"{self.store(key, body).etag}"'}, b""
        source = unquote(source).removeprefix(f"/{BUCKET}/")
        if source not in self.objects:
            return self.error(404, "NoSuchKey")
        return self.copied(self.store(key, self.objects[source].data))

    def _get(self, key, asked):
        if key not in self.objects:
            return self.error(404, "NoSuchKey")
        found = self.objects[key]
        size = len(found.data)
        headers = {
            "ETag": f'"{found.etag}"',
            "Last-Modified": email.utils.formatdate(found.seconds, usegmt=True),
        }
        if not (span := re.fullmatch(r"bytes=(\d+)-(\d+)", asked)):
            return 200, headers, found.data
        first, last = map(int, span.groups())  # Both are included.
        if first >= size:
            return self.error(416, "InvalidRange")
        headers["Content-Range"] = f"bytes {first}-{min(last, size - 1)}/{size}"
        return 206, headers, found.data[first : last + 1]

    def _list(self, query):
        prefix, names = query.get("prefix", ""), set()
        for key in self.objects:
            if key.startswith(prefix):
                first, slash, _ = key.removeprefix(prefix).partition("/")
                names.add(prefix + first + slash if query.get("delimiter") else key)
        names = sorted(name for name in names if name > query.get("marker", ""))
        page = names[:_PAGE]
        files = {name: self.objects[name] for name in page if name in self.objects}
        folders = [name for name in page if name not in files]
        return self.listing(files, folders, page[-1] if len(names) > _PAGE else None)


def _xml(tag, fields):
    if isinstance(fields, list):
        return "".join(_xml(tag, each) for each in fields)
    if isinstance(fields, dict):
        fields = "".join(_xml(*item) for item in fields.items())
    return f"<{tag}>{fields}</{tag}>"


class OssMock(_BucketMock):
    vendor = "oss"

    def _document(self, tag, fields, status=200):
        headers = {"Content-Type": "application/xml", "x-oss-request-id": "1"}
        return status, headers, _xml(tag, fields).encode()

    def error(self, status, code):
        return self._document("Error", {"Code": code, "Message": code}, status)

    def deleted(self, existed):
        return 204, {}, b""

    def copied(self, copy):
        return self._document("CopyObjectResult", {"ETag": copy.etag})

    def describe_bucket(self, method, query):
        # The right to this is granted apart from the rights to list, read and write.
        return self.error(403, "AccessDenied") if "bucketInfo" in query else None

    def listing(self, files, folders, marker):
        contents = [
            {
                "Key": quote(key),
                "LastModified": found.time("%Y-%m-%dT%H:%M:%S.000Z"),
                "ETag": f'"{found.etag}"',
                "Type": "Normal",
                "Size": len(found.data),
                "StorageClass": "Standard",
            }
            for key, found in files.items()
        ]
        fields = {
            "EncodingType": "url",
            "IsTruncated": "true" if marker else "false",
            "NextMarker": quote(marker or ""),
            "Contents": contents,
            "CommonPrefixes": [{"Prefix": quote(folder)} for folder in folders],
        }
        return self._document("ListBucketResult", fields)

    def multipart(self, method, key, query, body):
        if "uploads" in query:
            self._uploads[upload := secrets.token_hex(8)] = {}
            return self._document("InitiateMultipartUploadResult", {"UploadId": upload})
        parts = self._uploads[query["uploadId"]]
        if method == "PUT":
            parts[int(query["partNumber"])] = body
            return 200, {"ETag": '"part"'}, b""
        if method == "GET":
            return self._document(
                "ListPartsResult", {"IsTruncated": "false", "NextPartNumberMarker": 0}
            )
        whole = self.store(key, b"".join(parts[number] for number in sorted(parts)))
        return self._document("CompleteMultipartUploadResult", {"ETag": whole.etag})


class BosMock(_BucketMock):
    vendor = "bce"

    def _document(self, fields, status=200):
        return status, {"Content-Type": "application/json"}, json.dumps(fields).encode()

    def error(self, status, code):
        return self._document({"code": code, "message": code, "requestId": "1"}, status)

    def deleted(self, existed):
        return (204, {}, b"") if existed else self.error(404, "NoSuchKey")

    def copied(self, copy):
        return self._document({"eTag": copy.etag})

    def describe_bucket(self, method, query):
        return (200, {}, b"") if method == "HEAD" else None

    def listing(self, files, folders, marker):
        contents = [
            {
                "key": key,
                "lastModified": found.time("%Y-%m-%dT%H:%M:%SZ"),
                "eTag": found.etag,
                "size": len(found.data),
            }
            for key, found in files.items()
        ]
        return self._document(
            {
                "isTruncated": marker is not None,
                "nextMarker": marker,
                "contents": contents,
                "commonPrefixes": [{"prefix": folder} for folder in folders],
            }
        )
