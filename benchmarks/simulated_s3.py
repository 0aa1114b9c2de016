"""An S3 server in memory, for what a real store on loopback cannot show.

It has Amazon's limits on parts and copies, can slow each connection down, and lets a test watch,
delay or refuse each request. It does not check signatures.
"""

import bisect
import itertools
import mmap
import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, quote, unquote, urlsplit
from xml.etree import ElementTree
from xml.sax.saxutils import escape

MIN_PART_BYTES = 5 << 20
MAX_COPY_BYTES = 5 << 30
PACED_BYTES = 512 << 10


class Refusal(Exception):
    """An HTTP status and one of S3's error codes."""

    def __init__(self, status: int, code: str) -> None:
        self.status, self.code = status, code


class Object:
    """Bytes in pieces, which copies share."""

    _versions = itertools.count()

    def __init__(self, pieces: list[memoryview]) -> None:
        self.pieces = pieces
        self._starts = [0, *itertools.accumulate(map(len, pieces))]
        self.size = self._starts[-1]
        self.etag = f'"{next(self._versions):032x}"'

    def cut(self, start: int, stop: int) -> "Object":
        first, last = bisect.bisect(self._starts, start) - 1, bisect.bisect_left(self._starts, stop)
        placed = zip(self.pieces[first:last], self._starts[first:last], strict=False)
        return Object([piece[max(start - at, 0) : stop - at] for piece, at in placed])


class Server(ThreadingHTTPServer):
    """Serves one bucket. `observe` sees each request whose body has arrived, and may refuse it."""

    request_queue_size = 1024

    def __init__(self, bucket: str, bytes_per_second: float | None) -> None:
        super().__init__(("127.0.0.1", 0), Request)
        self.bucket, self.bytes_per_second = bucket, bytes_per_second
        self.endpoint, self.region = f"http://127.0.0.1:{self.server_port}", "us-east-1"
        self.objects: dict[str, Object] = {}
        self.uploads: dict[str, dict[int, Object]] = {}
        self.upload_ids = itertools.count()
        self.observe: Callable[[Request], object] = lambda _: None


@contextmanager
def serve(bucket: str, bytes_per_second: float | None = None) -> Iterator[Server]:
    """Runs a server in this process. The rate is that of each connection."""
    with Server(bucket, bytes_per_second) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


class Request(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Server

    def handle(self) -> None:
        with suppress(ConnectionError):
            super().handle()

    def log_message(self, *_: object) -> None:
        pass

    def _serve(self) -> None:
        url = urlsplit(self.path)
        bucket, _, self.key = unquote(url.path)[1:].partition("/")
        self.query = dict(parse_qsl(url.query, keep_blank_values=True))
        # Google's XML API differs from S3 only in this name, as far as it is used.
        self.source = self.headers["x-amz-copy-source"] or self.headers["x-goog-copy-source"]
        self.body = _allocate(int(self.headers.get("Content-Length", 0)))
        for piece in self._paced([self.body]):
            if self.rfile.readinto(piece) != len(piece):
                raise ConnectionResetError
        try:
            self.server.observe(self)
            if bucket != self.server.bucket:
                raise Refusal(404, "NoSuchBucket")
            if not self.key:
                self._bucket()
            elif "uploads" in self.query or "uploadId" in self.query:
                self._multipart()
            else:
                self._object()
        except Refusal as refusal:
            self._xml("Error", _tags(Code=refusal.code, Message=refusal.code), refusal.status)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = _serve

    def _bucket(self) -> None:
        if "delete" in self.query:
            keys = [key.text or "" for key in self._elements("Key")]
            for key in keys:
                self.server.objects.pop(key, None)
            deleted = (f"<Deleted>{_tags(Key=key)}</Deleted>" for key in keys)
            return self._xml("DeleteResult", "".join(deleted))
        prefix, delimiter = self.query.get("prefix", ""), self.query.get("delimiter")
        spell = quote if "encoding-type" in self.query else str
        entries = {}
        for key, stored in sorted(self.server.objects.copy().items()):
            if not key.startswith(prefix):
                continue
            if delimiter and (end := key.find(delimiter, len(prefix))) >= 0:
                key = key[: end + 1]
                entries[key] = f"<CommonPrefixes>{_tags(Prefix=spell(key))}</CommonPrefixes>"
            else:
                facts = _tags(
                    Size=stored.size, ETag=stored.etag, LastModified="2020-01-01T00:00:00Z"
                )
                entries[key] = f"<Contents>{_tags(Key=spell(key))}{facts}</Contents>"
        head = _tags(KeyCount=len(entries), IsTruncated="false")
        head += _tags(EncodingType="url") if spell is quote else ""
        self._xml("ListBucketResult", head + "".join(entries.values()))

    def _object(self) -> None:
        objects = self.server.objects
        if self.command == "DELETE":
            objects.pop(self.key, None)
            return self._reply(204)
        found = objects.get(self.key)
        etag = found and found.etag
        if found and self.headers.get("If-Match", etag) != etag:
            raise Refusal(412, "PreconditionFailed")
        if found and self.headers.get("If-None-Match") in ("*", etag):
            if self.command == "PUT":
                raise Refusal(412, "PreconditionFailed")
            return self._reply(304)
        if self.command == "PUT":
            objects[self.key] = self._content()
            return self._stored("CopyObjectResult", objects[self.key])
        if found is None:
            raise Refusal(404, "NoSuchKey")
        headers = {"ETag": found.etag, "Last-Modified": "Wed, 01 Jan 2020 00:00:00 GMT"}
        if "Range" not in self.headers:
            return self._reply(200, headers, found)
        start, stop = _range(self.headers["Range"], found.size)
        headers["Content-Range"] = f"bytes {start}-{stop - 1}/{found.size}"
        self._reply(206, headers, found.cut(start, stop))

    def _multipart(self) -> None:
        uploads = self.server.uploads
        if "uploads" in self.query:
            uploads[name := str(next(self.server.upload_ids))] = {}
            return self._xml("InitiateMultipartUploadResult", _tags(UploadId=name))
        if (parts := uploads.get(name := self.query["uploadId"])) is None:
            raise Refusal(404, "NoSuchUpload")
        if self.command == "PUT":
            parts[int(self.query["partNumber"])] = part = self._content()
            return self._stored("CopyPartResult", part)
        if self.command == "DELETE":
            del uploads[name]
            return self._reply(204)
        chosen = [parts[int(number.text or "")] for number in self._elements("PartNumber")]
        if [part.etag for part in chosen] != [etag.text for etag in self._elements("ETag")]:
            raise Refusal(400, "InvalidPart")
        if any(part.size < MIN_PART_BYTES for part in chosen[:-1]):
            raise Refusal(400, "EntityTooSmall")
        whole = Object([piece for part in chosen for piece in part.pieces])
        self.server.objects[self.key] = whole
        del uploads[name]
        self._xml("CompleteMultipartUploadResult", _tags(ETag=whole.etag))

    def _content(self) -> Object:
        """The request's body, or what it asks to copy."""
        if self.source is None:
            return Object([self.body])
        found = self.server.objects.get(unquote(self.source).lstrip("/").partition("/")[2])
        if found is None:
            raise Refusal(404, "NoSuchKey")
        wanted = self.headers.get("x-amz-copy-source-range")
        found = found.cut(*_range(wanted, found.size) if wanted else (0, found.size))
        if found.size > MAX_COPY_BYTES:
            raise Refusal(400, "InvalidRequest")
        return found

    def _elements(self, name: str) -> list[ElementTree.Element]:
        return ElementTree.fromstring(self.body.tobytes()).findall(f".//{{*}}{name}")

    def _stored(self, copy_result: str, stored: Object) -> None:
        if self.source:
            self._xml(copy_result, _tags(ETag=stored.etag))
        else:
            self._reply(200, {"ETag": stored.etag})

    def _xml(self, root: str, content: str, status: int = 200) -> None:
        self._reply(status, body=Object([memoryview(f"<{root}>{content}</{root}>".encode())]))

    def _reply(
        self, status: int, headers: Mapping[str, str] | None = None, body: Object | None = None
    ) -> None:
        self.send_response(status)
        self.send_header("Content-Length", str(body.size if body else 0))
        self.send_header("x-amz-bucket-region", self.server.region)
        for name, value in (headers or {}).items():
            self.send_header(name, value)
        self.end_headers()
        if body and self.command != "HEAD":
            for piece in self._paced(body.pieces):
                self.wfile.write(piece)

    def _paced(self, pieces: list[memoryview]) -> Iterator[memoryview]:
        """Gives each slice no sooner than the connection's rate allows for its last byte."""
        due, rate = time.monotonic(), self.server.bytes_per_second
        for piece in pieces:
            for start in range(0, len(piece), PACED_BYTES):
                part = piece[start : start + PACED_BYTES]
                if rate:
                    due += len(part) / rate
                    time.sleep(max(due - time.monotonic(), 0))
                yield part


def _allocate(size: int) -> memoryview:
    """A large `bytearray` is filled page by page, with the GIL held."""
    if size < 1 << 20:
        return memoryview(bytearray(size))
    pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    with suppress(OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(pages)


def _tags(**values: object) -> str:
    return "".join(f"<{name}>{escape(str(value))}</{name}>" for name, value in values.items())


def _range(text: str, size: int) -> tuple[int, int]:
    first, last = re.findall(r"bytes=(\d*)-(\d*)", text)[0]
    if not first:
        return max(size - int(last), 0), size
    if int(first) >= size:
        raise Refusal(416, "InvalidRange")
    return int(first), min(int(last or size) + 1, size)
