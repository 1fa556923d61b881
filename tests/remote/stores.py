"""The quirks of real stores, for the proxy to play. Each answers a request, or gives None."""

import re
from urllib.parse import parse_qsl, unquote, urlsplit

from remote.flaky_proxy import refusal


def _is_conditional(request):
    return request.is_change and {"If-Match", "If-None-Match"} & request.headers.keys()


def plain(proxy, request):
    return None


def bare_etags(proxy, request):
    """DigitalOcean (slatedb/slatedb#1818) and Ceph (block/buzz#3002)."""
    if '"' in request.headers.get("If-Match", ""):
        return refusal(412, "PreconditionFailed")


def no_etag_matches(proxy, request):
    if "If-Match" in request.headers:
        return refusal(412, "PreconditionFailed")


def ignores_delete_conditions(proxy, request):
    """MinIO (minio/minio#21677)."""
    if request.method == "DELETE" and _is_conditional(request):
        return proxy.forward(request.altered(If_Match=None))


def ignores_conditions(proxy, request):
    """A gateway that drops the headers (developmentseed/multistore#120)."""
    if _is_conditional(request):
        return proxy.forward(request.altered(If_Match=None, If_None_Match=None))


def refuses_conditions(proxy, request):
    if _is_conditional(request):
        return refusal(501, "NotImplemented")


def no_chunked_uploads(proxy, request):
    """Alibaba, Tencent, Huawei and Google (milvus-io/milvus#49979), and Backblaze, which refuses
    the checksum headers (boto/s3transfer#327)."""
    headers = str(request.headers).lower()
    if "aws-chunked" in headers or ("x-amz-" in headers and "checksum" in headers):
        return refusal(400, "InvalidArgument")


def needs_a_checksum(proxy, request):
    """A bucket with Object Lock."""
    if request.method == "PUT" and request.body and "Content-MD5" not in request.headers:
        return refusal(400, "InvalidRequest")


def no_part_copies(proxy, request):
    """Storj (storj/roadmap#40), and by report Google."""
    if "x-amz-copy-source-range" in request.headers:
        return refusal(400, "NotImplemented")


def no_large_copies(proxy, request):
    """No UploadPartCopy, and a limit on CopyObject as Amazon has."""
    source = request.headers.get("x-amz-copy-source", "")
    if source.endswith((".pdparams", ".pdopt")):
        return refusal(501, "NotImplemented")


def short_pages(proxy, request):
    if "list-type" in request.path and "max-keys" not in request.path:
        return proxy.forward(request.altered(request.path + "&max-keys=3"))


def first_listing_version(proxy, request):
    """Baidu, which cuts a listing short and gives no continuation token."""
    if request.method == "GET" and "delimiter=" in request.path:
        path = re.sub(r"(list-type|continuation-token|start-after)=[^&]*&?", "", request.path)
        path += "" if "max-keys" in path else "&max-keys=5"
        return proxy.forward(request.altered(path))


def only_inside(folder):
    """Credentials that may read, write and list `runs/FOLDER/*`, and nothing else."""

    def store(proxy, request):
        url = urlsplit(request.path)
        key = unquote(url.path).removeprefix("/runs").removeprefix("/")
        if not (key or dict(parse_qsl(url.query)).get("prefix", "")).startswith(f"{folder}/"):
            return refusal(403, "AccessDenied")

    return store


def needs_the_sources_key(proxy, request):
    """An object that is encrypted with its owner's key (SSE-C) is copied only with that key."""
    headers = {name.lower(): name for name in request.headers if "encryption-cust" in name.lower()}
    has_key = "x-amz-copy-source-server-side-encryption-customer-key" in headers
    if "x-amz-copy-source" in request.headers and not has_key:
        return refusal(400, "InvalidRequest")
    return proxy.forward(request.altered(**dict.fromkeys(headers.values())))


def needs_each_parts_checksum(proxy, request):
    """An upload that names a checksum algorithm, as in MinIO and at Amazon."""
    if request.method == "POST" and "uploadId" in request.path:
        if request.body.count(b"<ChecksumSHA256>") != request.body.count(b"<Part>"):
            return refusal(400, "InvalidPart")
    elif checksum := request.headers.get("x-amz-checksum-sha256"):
        answer = proxy.forward(request)
        headers = {k: v for k, v in answer.headers.items() if "checksum" not in k.lower()}
        return answer._replace(headers=headers | {"x-amz-checksum-sha256": checksum})
