"""Single requests to S3, through botocore, with the options that users give s3fs.

s3fs itself will not do. Its HTTP client sends a request again without telling, which hides that
the first may still land.
"""

import base64
import errno
import hashlib
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from ppckpt.storage.remote.retries import TransientError
from ppckpt.text import decode

_TRANSIENT_STATUSES = (404, 408, 409, 429, 500, 502, 503, 504)
_TRANSIENT_CODES = (
    "BadDigest",
    "IncompleteBody",
    "InternalError",
    "RequestTimeout",
    "SlowDown",
    "XAmzContentSHA256Mismatch",
)
# How Alibaba's, Tencent's and Huawei's stores refuse a bucket's name in the path.
_PATH_STYLE_CODES = (
    "SecondLevelDomainForbidden",
    "PathStyleDomainForbidden",
    "VirtualHostDomainRequired",
)
_VIRTUAL_HOST_SETTING = '{"s3": {"addressing_style": "virtual"}}'
# What an answer lacks when it comes from a gateway or a login page, and not from the store.
_REQUIRED_FIELD = {
    **dict.fromkeys(("get_object", "put_object", "upload_part"), "ETag"),
    **dict.fromkeys(("list_objects", "list_objects_v2"), "IsTruncated"),
    "head_object": "LastModified",
    "complete_multipart_upload": "ETag",
    "copy_object": "CopyObjectResult",
    "upload_part_copy": "CopyPartResult",
    "create_multipart_upload": "UploadId",
}


class RefusedError(OSError):
    """The request would fail again. A status of 0 means that the client itself refused it."""

    def __init__(self, message: str, status: int = 0, code: str = "") -> None:
        super().__init__(message)
        self.status, self.code = status, code


class DeniedError(RefusedError, PermissionError):
    """The credentials are valid, and do not allow the request."""


def connect(options: Mapping[str, Any]) -> Any:
    """A client that sends each request once."""
    import botocore.session
    from botocore.config import Config

    settings = {
        "connect_timeout": 5,
        "max_pool_connections": 64,  # A save of many ranks deletes and moves many files at once.
        # Else botocore sends aws-chunked bodies, which many stores refuse.
        "request_checksum_calculation": "when_required",
        "response_checksum_validation": "when_required",
    }
    for name, value in (options.get("config_kwargs") or {}).items():
        if name in Config.OPTION_DEFAULTS:  # The others are aiobotocore's.
            settings[name] = value
    if options.get("anon"):
        settings["signature_version"] = botocore.UNSIGNED
    settings["retries"] = {"total_max_attempts": 1}
    arguments = {
        "aws_access_key_id": options.get("key") or options.get("username"),
        "aws_secret_access_key": options.get("secret") or options.get("password"),
        "aws_session_token": options.get("token"),
        "use_ssl": options.get("use_ssl", True),
        **(options.get("client_kwargs") or {}),
        "endpoint_url": options.get("endpoint_url"),
    }
    if options.get("session"):
        session = _session_like(options["session"])
    else:
        session = botocore.session.Session(profile=options.get("profile"))
    return session.create_client("s3", config=Config(**settings), **arguments)


def _session_like(given: Any) -> Any:
    """A session with the settings and credentials of s3fs's, whose own clients are asynchronous."""
    import botocore.credentials
    import botocore.session
    from fsspec.asyn import get_loop, sync

    async def awaited(call: Any) -> Any:
        result = call()
        return await result if inspect.isawaitable(result) else result

    class Borrowed(botocore.credentials.Credentials):  # type: ignore[misc]
        def get_frozen_credentials(self) -> Any:
            """Asks for each request, so that temporary credentials are renewed."""
            credentials = sync(get_loop(), awaited, given.get_credentials)
            return sync(get_loop(), awaited, credentials.get_frozen_credentials)

    class Provider:
        def load_credentials(self) -> Any:
            has_any = sync(get_loop(), awaited, given.get_credentials) is not None
            return Borrowed("", "") if has_any else None

    session = botocore.session.Session()
    for name, value in given.instance_variables().items():
        session.set_config_variable(name, value)
    session.register_component("credential_provider", Provider())
    return session


def send(
    get_client: Callable[[], Any],
    method: str,
    bucket: str,
    arguments: dict[str, Any],
    extra: Mapping[str, Any],
) -> Any:
    """Make one request, with those of `extra` that it takes. Any failure is an `OSError`."""
    key = arguments.get("Key", "")
    if "Body" in arguments:  # The one checksum that every store takes, and Object Lock needs.
        digest = hashlib.md5(arguments["Body"], usedforsecurity=False).digest()
        arguments = {**arguments, "ContentMD5": decode(base64.b64encode(digest))}
    try:
        client = get_client()
        operation = client.meta.method_to_api_mapping[method]
        accepted = client.meta.service_model.operation_model(operation).input_shape.members
        arguments = {name: extra[name] for name in extra if name in accepted} | arguments
        answer = getattr(client, method)(Bucket=bucket, **arguments)
        if "Body" in answer:
            answer["Body"] = answer["Body"].read()
    except Exception as error:
        raise _translated(error, bucket, key) from error
    content_type = answer["ResponseMetadata"]["HTTPHeaders"].get("content-type", "")
    if "directory" in content_type and method in ("get_object", "head_object"):
        raise IsADirectoryError(errno.EISDIR, "Is a directory", key)
    lacks_field = method in _REQUIRED_FIELD and answer.get(_REQUIRED_FIELD[method]) in (None, {})
    if lacks_field or ("html" in content_type and _is_web_page(method, key, answer)):
        raise TransientError("the answer is a web page, or otherwise not from an S3 server")
    return answer


def _is_web_page(method: str, key: str, answer: Any) -> bool:
    """Some stores call every answer HTML, so the content type alone shows nothing."""
    if method == "delete_object":
        return answer["ResponseMetadata"]["HTTPStatusCode"] != 204
    if ".htm" in key.lower():
        return False
    return method == "head_object" or b"<" in answer.get("Body", b"")[:512]


def _translated(error: Exception, bucket: str, key: str) -> OSError:
    from botocore import exceptions as boto

    if not isinstance(error, boto.ClientError):
        # Of botocore's own errors, the rest are about settings and credentials.
        passing = boto.ConnectionError, boto.HTTPClientError, boto.IncompleteReadError
        lasting = boto.BotoCoreError, ValueError, TypeError, NotImplementedError
        if isinstance(error, lasting) and not isinstance(error, passing):
            return RefusedError(str(error))
        return TransientError(str(error)[:200] or type(error).__name__)
    details = error.response.get("Error", {})
    code, status = (
        details.get("Code", ""),
        error.response["ResponseMetadata"].get("HTTPStatusCode", 0),
    )
    # Any other bare 404 was cut short, or comes from something that is not S3.
    is_head = error.operation_name == "HeadObject"
    if code in ("NoSuchKey", "NoSuchUpload") or (code == "404" and is_head):
        return FileNotFoundError(errno.ENOENT, "No such object", f"s3://{bucket}/{key}")
    if code == "NoSuchBucket":
        return OSError(f"the bucket {bucket} does not exist")
    message = f"the server answered {code}: {details.get('Message', '')}".rstrip(". ")
    if code in _PATH_STYLE_CODES:
        advice = f"set FSSPEC_S3_CONFIG_KWARGS or s3fs's config_kwargs to {_VIRTUAL_HOST_SETTING}"
        return RefusedError(f"{message} ({advice})", status, code)
    if status in _TRANSIENT_STATUSES or code in _TRANSIENT_CODES:
        return TransientError(message)
    if status in (401, 403):
        message += " (check the credentials and the bucket's policy)"
    return (DeniedError if code == "AccessDenied" else RefusedError)(message, status, code)
