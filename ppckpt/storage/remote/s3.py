"""Storage on S3 and on the stores that speak its protocol, through botocore."""

import contextlib
import errno
import functools
import os
import secrets
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

from ppckpt.storage.base import Entry, Writable
from ppckpt.storage.remote import s3_client
from ppckpt.storage.remote.base import DRAFT, FOLDER, RemoteStorage, Tail, hidden_beside, not_found
from ppckpt.storage.remote.retries import OutageError
from ppckpt.storage.remote.s3_client import DeniedError, RefusedError
from ppckpt.storage.remote.threads import LastingExecutor, send_in_time

PART_BYTES = 5 << 20  # The least that S3 takes. A part on its way is in memory twice.
COPY_PART_BYTES = 256 << 20  # One copy should answer well within the read timeout.
_PARTS_AT_ONCE = 4


class S3Storage(RemoteStorage):
    def __init__(self, backend: Any, scheme: str, root: str, options: dict[str, Any]) -> None:
        # Fixed now, so that a later change of the environment cannot redirect a running job.
        endpoint = (
            options.get("endpoint_url")
            or options.get("client_kwargs", {}).get("endpoint_url")
            or os.environ.get("AWS_ENDPOINT_URL_S3")
            or os.environ.get("AWS_ENDPOINT_URL")
        )
        super().__init__(backend, scheme, root, {**options, "endpoint_url": endpoint})
        self._extra = dict(options.get("s3_additional_kwargs") or {})
        if options.get("requester_pays"):
            self._extra["RequestPayer"] = "requester"
        for name in ("SSECustomerAlgorithm", "SSECustomerKey", "SSECustomerKeyMD5"):
            if name in self._extra:  # A copy must be given its source's key too.
                self._extra.setdefault(f"CopySource{name}", self._extra[name])
        self._honours_delete_if: bool | None = None

    @property
    def has_buckets(self) -> bool:
        return True

    def _connect(self) -> Any:
        return s3_client.connect(self._options)

    def stat(self, path: str) -> Entry | None:
        with contextlib.suppress(FileNotFoundError):
            if entry := self._head(path):
                return entry
            # Unlike the answer to HEAD, this one tells a missing bucket from a missing key.
            if any(map(_last_name_in, self._pages(path, MaxKeys=1))) or not self._key(path):
                return FOLDER
        return None

    def list_dir(self, path: str) -> dict[str, Entry]:
        entries: dict[str, Entry] = {}
        with contextlib.suppress(FileNotFoundError):
            for page in self._pages(path):
                for folder in page.get("CommonPrefixes", ()):
                    entries.setdefault(folder["Prefix"][:-1].rpartition("/")[2], FOLDER)
                for item in page.get("Contents", ()):
                    entries[item["Key"].rpartition("/")[2]] = _entry(item, item["Size"])
        entries.pop("", None)
        return entries

    def read(self, path: str, version: object, start: int, stop: int) -> bytes | None:
        with contextlib.suppress(FileNotFoundError):
            answer = self._call(
                "get_object", Key=self._key(path), Range=f"bytes={start}-{stop - 1}"
            )
            if answer["ETag"] == version and len(answer["Body"]) != stop - start:
                raise OSError("the server does not answer requests for a range of bytes")
            return answer["Body"] if answer["ETag"] == version else None
        return None

    @contextlib.contextmanager
    def create(self, path: str) -> Iterator[Writable]:
        with contextlib.ExitStack() as stack:
            output = _Parts(lambda: stack.enter_context(self._multipart(path)), self._options)
            yield output
            if output.count:
                output.send()
            else:
                self.replace(path, bytes(output.part))

    def replace_if(self, path: str, data: bytes, version: Any) -> bool:
        # Ceph, and so DigitalOcean, matches an ETag only without its quotes.
        matches = [{"IfMatch": etag} for etag in (version, version.strip('"'))] if version else []
        for condition in matches or [{"IfNoneMatch": "*"}]:
            try:
                self._call("put_object", Key=self._key(path), Body=data, **condition)
                return True
            except FileNotFoundError:
                return False
            except RefusedError as error:
                if error.status not in (400, 412, 501):
                    raise
        entry = self._head(path)  # It changed, or the store cannot tell.
        if is_unchanged := (entry.version if entry else None) == version:
            self.replace(path, data)
        return is_unchanged

    def copy(self, source: str, target: str) -> None:
        key, origin = self._key(target), {"Bucket": self._root, "Key": self._key(source)}
        is_draft = DRAFT.fullmatch(source.rpartition("/")[2])  # And so, small.
        size = 0 if is_draft else self._call("head_object", Key=origin["Key"])["ContentLength"]
        if size <= COPY_PART_BYTES:
            self._call("copy_object", Key=key, CopySource=origin)
            return
        step = max(COPY_PART_BYTES, -(-size // 10_000))
        try:
            with self._multipart(target) as add_part:
                for start in range(0, size, step):
                    span = f"bytes={start}-{min(start + step, size) - 1}"
                    add_part("upload_part_copy", CopySource=origin, CopySourceRange=span)
        except (RefusedError, OutageError):  # Google's store copies only whole objects.
            try:
                self._call("copy_object", Key=key, CopySource=origin)
            except RefusedError:
                super().copy(source, target)

    def remove(self, path: str) -> None:
        """Delete one version where the store can, since that is harmless when it lands late."""
        if entry := self._head(path):
            if self._has_delete_if(path):
                self._delete_if(path, entry.version)
            else:
                super().remove(path)

    def withdraw(self, path: str, placeholder: bytes = b"") -> None:
        if self._has_delete_if(path):
            self.remove(path)
        else:
            super().withdraw(path, placeholder)

    def _has_delete_if(self, near: str) -> bool:
        """Whether the store heeds the condition of a delete, which only a trial shows."""
        if self._honours_delete_if is None:
            probe = self._new_draft(near)
            try:
                etag = self._call("put_object", Key=self._key(probe), Body=b"?")["ETag"]
                ignored = self._delete_if(probe, f'"{0:032}"')
                self._honours_delete_if = not ignored and self._delete_if(probe, etag)
            except RefusedError:
                self._honours_delete_if = False
            finally:
                self._discard(probe)
        return self._honours_delete_if

    def _delete_if(self, path: str, etag: object) -> bool:
        try:
            with contextlib.suppress(FileNotFoundError):
                self._call("delete_object", Key=self._key(path), IfMatch=etag)
        except RefusedError as error:
            if error.status != 412:
                raise
            return False
        return True

    def _key(self, path: str) -> str:
        return "/".join(self._parts_inside_root(path)[1:])

    def _head(self, path: str) -> Entry | None:
        with contextlib.suppress(FileNotFoundError, IsADirectoryError):
            head = self._call("head_object", Key=self._key(path))
            return _entry(head, head["ContentLength"])
        return None

    def _pages(self, path: str, **arguments: Any) -> Iterator[Any]:
        """The pages of a folder's listing."""
        prefix = f"{self._key(path)}/".lstrip("/")
        arguments |= {"Prefix": prefix, "Delimiter": "/"}
        method = "list_objects_v2"
        position: dict[str, str] = {}
        earlier_positions: list[dict[str, str]] = []
        while True:
            try:
                page = self._call(method, **arguments, **position)
            except DeniedError:
                if position or not self._retried(lambda: self._is_out_of_bounds(prefix)):
                    raise
                return
            yield page
            if not page["IsTruncated"]:
                return
            earlier_positions.append(position)
            if token := page.get("NextContinuationToken"):
                position = {"ContinuationToken": token}
            elif marker := page.get("NextMarker") or _last_name_in(page):
                # Baidu's store answers in the first version of this call, which pages by marker.
                method, position = "list_objects", {"Marker": marker}
            if position in earlier_positions:
                raise OSError("the server does not give the rest of a listing")

    def _tail_once(self, path: str, size: int) -> Tail:
        try:
            answer = self._request("get_object", Key=self._key(path), Range=f"bytes=-{size}")
        except RefusedError as error:
            if error.status != 416:
                raise
            answer = self._request("get_object", Key=self._key(path))  # Empty, so it has no range.
        whole = answer.get("ContentRange", "").rpartition("/")[2] or len(answer["Body"])
        return answer["Body"], int(whole), answer["ETag"]

    def _put_once(self, key: str, data: bytes) -> None:
        self._request("put_object", Key=key, Body=data)

    def _move(self, source: str, target: str) -> None:
        self.copy(source, target)
        self._delete(source)

    def _delete_once(self, key: str) -> None:
        self._request("delete_object", Key=key)

    def _delete(self, path: str) -> None:
        folder, _, name = path.rpartition("/")
        if name.endswith(".uploading"):
            key = self._key(f"{folder}/{name[1:].removesuffix('.uploading')}")
            # Aborting takes permissions of its own, and a lifecycle rule can stand in for it.
            with contextlib.suppress(RefusedError, FileNotFoundError):
                for upload in self._call("list_multipart_uploads", Prefix=key).get("Uploads", ()):
                    if upload["Key"] == key:
                        self._call("abort_multipart_upload", Key=key, UploadId=upload["UploadId"])
        super()._delete(path)

    def _remove_folder(self, path: str) -> None:
        with contextlib.suppress(RefusedError, FileNotFoundError):  # Some servers keep it.
            self._call("delete_object", Key=f"{self._key(path)}/")

    @contextlib.contextmanager
    def _multipart(self, path: str) -> Iterator[Callable[..., None]]:
        """Upload in parts. It needs no draft: an upload that has ended takes no more requests."""
        key, token = self._key(path), secrets.token_hex(8)
        parts: list[Future[dict[str, Any]]] = []

        def send(number: int, method: str, arguments: dict[str, Any]) -> dict[str, Any]:
            answer = self._call(method, Key=key, UploadId=upload, PartNumber=number, **arguments)
            facts = answer.get("CopyPartResult", answer)
            part = {"PartNumber": number, "ETag": facts["ETag"]}
            # An upload that names an algorithm ends only with each part's checksum.
            checksum = f"Checksum{self._extra.get('ChecksumAlgorithm', '').upper()}"
            if checksum in facts:
                part[checksum] = facts[checksum]
            return part

        def add_part(method: str, **arguments: Any) -> None:
            if len(parts) >= _PARTS_AT_ONCE:
                parts[-_PARTS_AT_ONCE].result()
            parts.append(pool.submit(send, len(parts) + 1, method, arguments))

        marker = hidden_beside(path, "uploading")  # Listings do not show an unfinished upload.
        try:
            self._call("put_object", Key=self._key(marker), Body=b"")
            upload = self._call("create_multipart_upload", Key=key, Metadata={"upload": token})
            upload = upload["UploadId"]
            with LastingExecutor(_PARTS_AT_ONCE, "ppckpt-upload") as pool:
                yield add_part
            sent = {"Parts": [part.result() for part in parts]}
            try:
                self._call(
                    "complete_multipart_upload", Key=key, UploadId=upload, MultipartUpload=sent
                )
            except FileNotFoundError:  # The first attempt may have worked, with its answer lost.
                if token not in self._call("head_object", Key=key)["Metadata"].values():
                    raise
        finally:
            self._discard(marker)

    def _call(self, method: str, **arguments: Any) -> Any:
        return self._retried(functools.partial(self._request, method, **arguments))

    def _request(self, method: str, **arguments: Any) -> Any:
        """Make a request once."""
        if arguments.get("Key") == "":
            raise IsADirectoryError(errno.EISDIR, "Is a bucket", self._root)

        def send() -> Any:
            return s3_client.send(lambda: self._client, method, self._root, arguments, self._extra)

        try:
            return send_in_time(send)
        except RefusedError as error:
            is_denied_read = error.status == 403 and method in ("head_object", "get_object")
            if is_denied_read and self._is_absent_or_out_of_bounds(arguments["Key"]):
                raise not_found(f"s3://{self._root}/{arguments['Key']}") from error
            raise

    def _is_absent_or_out_of_bounds(self, key: str) -> bool:
        """Whether a key that we may not read can count as absent."""
        try:
            page = self._request("list_objects_v2", Prefix=key, MaxKeys=1)
        except DeniedError:  # Unlike the answer to HEAD, any other refusal of this names its cause.
            return self._is_out_of_bounds(key)
        return all(item["Key"] != key for item in page.get("Contents", ()))

    def _is_out_of_bounds(self, key: str) -> bool:
        """Whether this denied key lies outside the user's folders, of which one can be listed.

        Credentials for `run/*` are denied `run`, `run.pdparams` and the folder above, where a
        reader looks too.
        """
        prefixes = [f"{self._key(url)}/".lstrip("/") for url in list(self.named_urls)]
        if key.startswith(tuple(prefixes)):
            return False
        for prefix in prefixes:
            with contextlib.suppress(DeniedError):
                self._request("list_objects_v2", Prefix=prefix, MaxKeys=1)
                return True
        return False


class _Parts:
    """Cuts a stream into parts. The upload begins only when there is more than one."""

    def __init__(self, begin: Callable[[], Callable[..., None]], options: dict[str, Any]) -> None:
        self.part, self.count = bytearray(), 0
        self._begin = functools.cache(begin)
        # Cloudflare's store takes only equal parts.
        self._fixed_bytes = options.get("fixed_upload_size") and 10 * PART_BYTES

    def write(self, data: bytes | bytearray | memoryview) -> None:
        rest = memoryview(data)
        while rest:
            # Doubling after each thousand parts reaches the largest object that S3 allows.
            room = (self._fixed_bytes or PART_BYTES << self.count // 1000) - len(self.part)
            if not room:
                self.send()
            self.part += rest[:room]
            rest = rest[room:]

    def send(self) -> None:
        body, self.part, self.count = bytes(self.part), bytearray(), self.count + 1
        self._begin()("upload_part", Body=body)


def _last_name_in(page: Any) -> str | None:
    """A file's if there is one, since some servers put folders from beyond the cut on a page."""
    files = [item["Key"] for item in page.get("Contents", ())]
    folders = [folder["Prefix"] for folder in page.get("CommonPrefixes", ())]
    return max(files or folders, default=None)


def _entry(fields: dict[str, Any], size: int) -> Entry:
    return Entry(False, size, fields["LastModified"].timestamp(), fields.get("ETag"))
