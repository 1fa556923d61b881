"""Some fsspec backends report a failure as an empty folder or a missing file.

A job would then start afresh. These functions ask again, in a way that shows the failure.
"""

from typing import Any


def raise_if_unreachable(fs: Any) -> None:
    """Arrow's HDFS reports every failure of `info` as a missing file, even for the root."""
    from fsspec.implementations.arrow import ArrowFSWrapper

    if isinstance(fs, ArrowFSWrapper) and not fs.exists("/"):
        raise ConnectionError("the server does not answer")


def has_bucket(fs: Any, bucket: str) -> bool:
    try:
        if _is_ossfs(fs):  # Its `info` needs the right to list all buckets.
            _list_one_object(fs, bucket)
        else:
            fs.info(bucket)
    except FileNotFoundError:
        return False
    except PermissionError:  # The credentials may be for one folder of it.
        if not _is_ossfs(fs):
            raise
    return True


def confirm_empty(fs: Any, folder: str) -> list[Any]:
    """An empty listing, unless it was denied, which ossfs does not report."""
    if _is_ossfs(fs):
        _list_one_object(fs, folder)
    return []


def _is_ossfs(fs: Any) -> bool:
    return fs.protocol == "oss" and hasattr(fs, "_call_oss") and not fs.async_impl


def _list_one_object(fs: Any, folder: str) -> None:
    bucket, key = fs.split_path(folder)
    try:
        fs._call_oss("list_objects", bucket=bucket, prefix=key and f"{key}/", max_keys=1)
    except PermissionError as error:
        raise PermissionError(f"the server answered AccessDenied: {error}") from error
