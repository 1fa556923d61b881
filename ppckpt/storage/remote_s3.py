"""S3, through s3fs's client. Its file methods lack conditions, and take a lost bucket for empty."""

import contextlib
import errno
import posixpath
import secrets
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any

from ppckpt.storage.base import Entry, Writable
from ppckpt.storage.remote_connection import Connection, LastingExecutor, TransientError
from ppckpt.storage.remote_objects import FOLDER, ChangedError, Objects, Tail

PART_BYTES = 5 << 20  # The least that S3 takes. A part on its way is in memory twice.
# One request copies at most 5 GB, and should answer well within the read timeout.
COPY_PART_BYTES = 256 << 20
_PARTS_AT_ONCE = 4
_MAX_PARTS = 10_000
# Listings do not show an unfinished upload, so an object with this suffix stands for it.
_UPLOADING = ".uploading"
_TRANSIENT_STATUSES = (408, 409, 429, 500, 502, 503, 504)
_TRANSIENT_CODES = (
    "BadDigest",
    "IncompleteBody",
    "InternalError",
    "RequestTimeout",
    "SlowDown",
    "XAmzContentSHA256Mismatch",
)


class _RefusedError(OSError):
    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class S3Objects(Objects):
    def __init__(self, connection: Connection, bucket: str) -> None:
        self._connection = connection
        self._bucket = bucket

    def key(self, url: str) -> str:
        return url.partition("://")[2].partition("/")[2]

    def stat(self, key: str) -> Entry | None:
        with contextlib.suppress(FileNotFoundError):
            head = self.call("head_object", Key=key) if key else None
            if head and "directory" not in head.get("ContentType", ""):
                return _entry(head, head["ContentLength"])
        # Unlike the answer to HEAD, this one tells a missing bucket from a missing key.
        page = self.call("list_objects_v2", Prefix=_folder(key), Delimiter="/", MaxKeys=1)
        return FOLDER if not key or page.get("Contents") or page.get("CommonPrefixes") else None

    def list_dir(self, key: str) -> dict[str, Entry]:
        prefix = _folder(key)
        entries: dict[str, Entry] = {}
        following: dict[str, str] = {}
        while True:
            page = self.call("list_objects_v2", Prefix=prefix, Delimiter="/", **following)
            for folder in page.get("CommonPrefixes", ()):
                entries.setdefault(folder["Prefix"][len(prefix) : -1], FOLDER)
            for item in page.get("Contents", ()):
                entries[item["Key"][len(prefix) :]] = _entry(item, item["Size"])
            if not page.get("IsTruncated"):
                return {name: entry for name, entry in entries.items() if name and "/" not in name}
            following = {"ContinuationToken": page["NextContinuationToken"]}

    def tail(self, key: str, size: int) -> Tail:
        if not key:
            raise IsADirectoryError(errno.EISDIR, "Is a bucket", self._bucket)
        try:
            answer = self.call("get_object", Key=key, Range=f"bytes=-{size}")
        except _RefusedError as error:
            if error.status != 416:
                raise
            answer = self.call("get_object", Key=key)  # An empty object has no range.
        if "directory" in answer.get("ContentType", ""):
            raise IsADirectoryError(errno.EISDIR, "Is a directory", key)
        whole = answer.get("ContentRange", "").rpartition("/")[2] or len(answer["Body"])
        return Tail(answer["Body"], int(whole), answer["ETag"])

    def read(self, key: str, version: object, start: int, stop: int) -> bytes:
        span = f"bytes={start}-{stop - 1}"
        answer = self.call("get_object", Key=key, Range=span, IfMatch=version)
        if answer["ETag"] != version:  # Not every server honours the condition.
            raise ChangedError(key)
        if len(answer["Body"]) != stop - start:
            raise OSError("the server does not answer requests for a range of bytes")
        return answer["Body"]

    def put(self, key: str, data: bytes) -> None:
        self.call("put_object", Key=key, Body=data)

    def put_if(self, key: str, data: bytes, version: object) -> bool:
        condition = {"IfNoneMatch": "*"} if version is None else {"IfMatch": version}
        try:
            self.call("put_object", Key=key, Body=data, **condition)
        except (ChangedError, FileNotFoundError):
            return False
        except _RefusedError as error:
            if error.status not in (0, 400, 501):
                raise
            self.put(key, data)  # The server, or an old botocore, has no conditional writes.
        return True

    @contextlib.contextmanager
    def upload(self, key: str) -> Iterator[Writable]:
        with _Upload(self, key) as upload:
            yield upload

    def move(self, source: str, target: str) -> None:
        size = self.call("head_object", Key=source)["ContentLength"]
        origin = {"Bucket": self._bucket, "Key": source}
        if size <= COPY_PART_BYTES:
            self.call("copy_object", Key=target, CopySource=origin)
        else:
            with _Upload(self, target, marker_beside=source) as upload:
                upload.copy(origin, size)
        self.delete(source)

    def delete(self, key: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self.call("delete_object", Key=key)

    def delete_tree(self, key: str) -> None:
        for name, entry in self.list_dir(key).items():
            if name.endswith(_UPLOADING):
                # Aborting takes a permission of its own, and a lifecycle rule can stand in for it.
                with contextlib.suppress(_RefusedError, FileNotFoundError):
                    self.abort_uploads(self.tail(f"{key}/{name}", 4096).data.decode())
            (self.delete_tree if entry.is_dir else self.delete)(f"{key}/{name}")
        # Some servers keep a folder that has become empty.
        with contextlib.suppress(_RefusedError):
            self.delete(_folder(key))

    def make_dirs(self, key: str) -> None:
        return

    def abort_uploads(self, key: str) -> None:
        for upload in self.call("list_multipart_uploads", Prefix=key).get("Uploads", ()):
            if upload["Key"] == key:
                self.call("abort_multipart_upload", Key=key, UploadId=upload["UploadId"])

    def call(self, method: str, **arguments: Any) -> dict[str, Any]:
        from fsspec.asyn import sync

        async def request(fs: Any) -> dict[str, Any]:
            answer = await fs._call_s3(method, fs.req_kw, Bucket=self._bucket, **arguments)
            if stream := answer.get("Body"):
                with contextlib.closing(stream):
                    answer["Body"] = await stream.read()
            return answer

        def attempt() -> dict[str, Any]:
            try:
                fs = self._connection.fs
                return sync(fs.loop, request, fs)
            except Exception as error:
                raise self._translated(error, arguments.get("Key", "")) from error

        return self._connection.retried(attempt)

    def _translated(self, error: Exception, key: str) -> OSError:
        from botocore import exceptions

        response = getattr(error.__cause__, "response", None)
        if not isinstance(response, dict):
            # Of botocore's own errors, the rest are about settings and credentials.
            passing = (
                exceptions.ConnectionError,
                exceptions.HTTPClientError,
                exceptions.IncompleteReadError,
                exceptions.FlexibleChecksumError,
            )
            lasting = (exceptions.BotoCoreError, ValueError, TypeError, NotImplementedError)
            if isinstance(error, lasting) and not isinstance(error, passing):
                return _RefusedError(str(error), 0)
            return TransientError(str(error) or type(error).__name__)
        code = response.get("Error", {}).get("Code", "")
        status = response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
        message = f"the server answered {code}: {response.get('Error', {}).get('Message', '')}"
        if code in ("NoSuchKey", "NoSuchUpload") or (code == "404" and _is_head(error)):
            return FileNotFoundError(errno.ENOENT, "No such object", f"s3://{self._bucket}/{key}")
        if code == "NoSuchBucket":
            return OSError(f"the bucket {self._bucket} does not exist")
        if status == 412:
            return ChangedError(key)
        if status in _TRANSIENT_STATUSES or code in _TRANSIENT_CODES:
            return TransientError(message)
        advice = " (check the credentials and the bucket's policy)" if status in (401, 403) else ""
        return _RefusedError(message.rstrip(". ") + advice, status)


class _Upload:
    """One PUT if the content fits in a part, and otherwise a multipart upload."""

    def __init__(self, objects: S3Objects, key: str, marker_beside: str | None = None) -> None:
        self._objects = objects
        self._key = key
        folder, name = posixpath.split(marker_beside or key)
        self._marker = posixpath.join(folder, f".{name}{_UPLOADING}")
        self._token = secrets.token_hex(8)
        self._id: str | None = None
        self._marked = False
        self._part = bytearray()
        self._pool = LastingExecutor(_PARTS_AT_ONCE, "ppckpt-upload")
        self._sending: deque[Future[str]] = deque()
        self._etags: list[str] = []

    def __enter__(self) -> "_Upload":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        finished = False
        try:
            if kind is None:
                self._finish()
                finished = True
        finally:
            self._pool.shutdown()  # A part that arrived after the abort would stay.
            with contextlib.suppress(OSError):  # Then the marker stays, for a later cleanup.
                if self._id and not finished:
                    self._call("abort_multipart_upload")
                if self._marked:
                    self._objects.delete(self._marker)

    def write(self, data: bytes | bytearray | memoryview) -> None:
        rest = memoryview(data)
        while rest:
            # Doubling after each thousand parts reaches the largest object that S3 allows.
            limit = PART_BYTES << min(len(self._etags) // 1000, 9)
            if len(self._part) >= limit:
                self._send_part()
            room = limit - len(self._part)
            self._part += rest[:room]
            rest = rest[room:]

    def copy(self, origin: dict[str, str], size: int) -> None:
        step = max(COPY_PART_BYTES, -(-size // _MAX_PARTS))
        for start in range(0, size, step):
            span = f"bytes={start}-{min(start + step, size) - 1}"
            self._add_part("upload_part_copy", CopySource=origin, CopySourceRange=span)

    def _begin(self) -> None:
        if self._id is None:
            self._marked = True
            self._objects.put(self._marker, self._key.encode())
            self._id = self._objects.call(
                "create_multipart_upload", Key=self._key, Metadata={"upload": self._token}
            )["UploadId"]

    def _send_part(self) -> None:
        body, self._part = bytes(self._part), bytearray()
        self._add_part("upload_part", Body=body)

    def _add_part(self, method: str, **arguments: Any) -> None:
        """Returns while the part is on its way, so that the caller can fill the next."""

        def send(number: int) -> str:
            answer = self._call(method, PartNumber=number, **arguments)
            return answer.get("CopyPartResult", answer)["ETag"]

        self._begin()
        if len(self._sending) == _PARTS_AT_ONCE:
            self._etags.append(self._sending.popleft().result())
        self._sending.append(self._pool.submit(send, len(self._etags) + len(self._sending) + 1))

    def _finish(self) -> None:
        if self._id is None:
            return self._objects.put(self._key, bytes(self._part))
        if self._part:
            self._send_part()
        etags = [*self._etags, *(future.result() for future in self._sending)]
        parts = [{"PartNumber": number, "ETag": etag} for number, etag in enumerate(etags, 1)]
        try:
            self._call("complete_multipart_upload", MultipartUpload={"Parts": parts})
        except FileNotFoundError:
            # The first attempt may have worked, with only its answer lost.
            metadata = self._objects.call("head_object", Key=self._key)["Metadata"]
            if self._token not in metadata.values():
                raise

    def _call(self, method: str, **arguments: Any) -> dict[str, Any]:
        return self._objects.call(method, Key=self._key, UploadId=self._id, **arguments)


def _is_head(error: Exception) -> bool:
    """Any other bare 404 comes from something that is not S3, such as a wrong endpoint."""
    return getattr(error.__cause__, "operation_name", None) == "HeadObject"


def _folder(key: str) -> str:
    return f"{key}/" if key else ""


def _entry(fields: dict[str, Any], size: int) -> Entry:
    return Entry(False, size, fields["LastModified"].timestamp(), fields["ETag"])
