"""A minimal Cloud Storage server for timing clients: 30 ms per request, 20 MB/s per connection.

    python -m benchmarks.bucket PORT CERTIFICATE KEY [unshaped]

The emulator in the tests parses every byte, and would be the bottleneck. This server stores request
bodies unparsed. It also acts as an HTTPS proxy, because TensorFlow hard-codes Google's host names.
"""

import base64
import contextlib
import functools
import gzip
import json
import os
import re
import socket
import socketserver
import ssl
import subprocess
import sys
import tempfile
import time
import uuid
from urllib.parse import parse_qsl, unquote, urlsplit

import google_crc32c
import numpy as np

from benchmarks.common import ROOT, build_command

LATENCY_SECONDS, BYTES_PER_SECOND = 0.03, 20e6
XML_NAMESPACE = "http://s3.amazonaws.com/doc/2006-03-01/"  # An identifier, which is never fetched.
NOT_FOUND = 404, {"error": {"code": 404, "message": "Not Found"}}, {}
PRECONDITION_FAILED = 412, {"error": {"code": 412, "message": "Precondition Failed"}}, {}


def compute_crc32c(chunks):
    return base64.b64encode(functools.reduce(google_crc32c.extend, chunks, 0).to_bytes(4)).decode()


def parse_multipart(headers, body):
    """Returns the JSON metadata of the multipart `body`, and a view of its data part."""
    boundary = re.search(r"boundary=[\"']?([^\"';]+)", headers["content-type"])[1].encode()
    head_match = re.match(
        rb"(?s).*?(\r?\n)\1(.*?)--" + re.escape(boundary) + rb".*?\1\1", bytes(body[:8192])
    )
    tail = bytes(body[-256:])
    data_end = len(body) - len(tail) + tail.rindex(head_match[1] + b"--" + boundary)
    return json.loads(head_match[2]), body[head_match.end() : data_end]


def read_body(stream, headers):
    if headers.get("transfer-encoding") == "chunked":
        chunks = []
        while not chunks or chunks[-1]:
            chunks.append(stream.read(int(stream.readline(), 16) + 2)[:-2])
        return b"".join(chunks)
    body = np.empty(int(headers.get("content-length", 0)), np.uint8)  # NumPy uses huge pages.
    stream.readinto(body)
    return gzip.decompress(body) if headers.get("content-encoding") == "gzip" else body


class BucketServer(socketserver.ThreadingTCPServer):
    """Serves the in-memory bucket "bench". Each handler returns `(status, content, headers)`."""

    request_queue_size = 999

    def __init__(self, port, tls_context, shaped):
        super().__init__(("127.0.0.1", port), None)
        self.url, self.tls_context, self.shaped = f"http://127.0.0.1:{port}", tls_context, shaped
        self.objects, self.uploads, self.listings = {}, {}, {}

    def store_object(self, name, chunks, metadata):
        resource = {key: metadata[key] for key in ("metadata", "customTime") if key in metadata} | {
            "kind": "storage#object",
            "bucket": "bench",
            "name": name,
            "size": str(sum(map(len, chunks))),
            "crc32c": compute_crc32c(chunks),
            "generation": str(time.time_ns()),
            "updated": "2026-01-01T00:00:00.000Z",
            "timeCreated": "2026-01-01T00:00:00.000Z",
        }
        self.objects[name] = resource, chunks
        return 200, resource, {}

    def handle_json_upload(self, query, headers, body):
        """Handles a request of a multipart or resumable upload in the JSON API."""
        if "upload_id" in query:
            name, metadata, chunks = self.uploads[query["upload_id"]]
            chunks.append(body)
            received_bytes, total_bytes = (
                sum(map(len, chunks)),
                headers.get("content-range", "").rpartition("/")[2],
            )
            if total_bytes == "*" or received_bytes < int(total_bytes or 0):
                if "x-guploader-no-308" in headers:  # Sent by the Go client.
                    return 200, b"", {"X-Http-Status-Code-Override": 308}
                return 308, b"", {"Range": f"bytes=0-{received_bytes - 1}"}
            del self.uploads[query["upload_id"]]
            return self.store_object(name, chunks, metadata)
        is_resumable = query["uploadType"] == "resumable"
        metadata, data = (
            (json.loads(bytes(body) or "{}"), None)
            if is_resumable
            else parse_multipart(headers, body)
        )
        name, upload_id = query.get("name") or metadata["name"], uuid.uuid4().hex
        if query.get("ifGenerationMatch") == "0" and name in self.objects:
            return PRECONDITION_FAILED
        if not is_resumable:
            return self.store_object(name, [data], metadata)
        self.uploads[upload_id] = name, metadata, []
        session_url = f"{self.url}/upload/storage/v1/b/bench/o?upload_id={upload_id}"
        return 200, b"", {"Location": session_url}

    def handle_xml_upload(self, method, name, query, body):
        """Handles a request of a multipart upload in the XML API."""
        if "uploads" in query:
            self.uploads[upload_id := uuid.uuid4().hex] = {}
            content = f'<R xmlns="{XML_NAMESPACE}"><UploadId>{upload_id}</UploadId></R>'
            return 200, content.encode(), {}
        if method == "PUT":
            self.uploads[query["uploadId"]][int(query["partNumber"])] = body
            return 200, b"", {"ETag": "0", "X-Goog-Hash": f"crc32c={compute_crc32c([body])}"}
        parts = self.uploads.pop(query["uploadId"])
        return self.store_object(name, [parts[number] for number in sorted(parts)], {})

    def list_objects(self, query):
        """Returns one page of the listing for `query`. Later pages reuse the cached listing."""
        prefix, delimiter = query.get("prefix", ""), query.get("delimiter")
        if not (start := int(query.get("pageToken") or 0)) or prefix not in self.listings:
            names = sorted(name for name in list(self.objects) if name.startswith(prefix))
            nested_names = {
                name for name in names if delimiter and delimiter in name[len(prefix) :]
            }
            self.listings[prefix] = (
                [name for name in names if name not in nested_names],
                nested_names,
            )
        names, nested_names = self.listings[prefix]
        end = start + min(1000, int(query.get("maxResults", 1000)))
        page = {
            "items": [self.objects[name][0] for name in names[start:end]],
            "prefixes": sorted({name[: name.index("/", len(prefix)) + 1] for name in nested_names}),
            "nextPageToken": str(end) if end < len(names) else None,
        }
        nonempty_fields = {key: value for key, value in page.items() if value}
        return 200, {"kind": "storage#objects"} | nonempty_fields, {}

    def route_request(self, method, target, headers, body):
        url = urlsplit(target)
        query = dict(parse_qsl(url.query, keep_blank_values=True))
        _, objects_path, name = url.path.partition("/bench/o")
        if url.path == "/reset":
            self.objects.clear()
            return 200, {}, {}
        if "uploadType" in query or "upload_id" in query:
            return self.handle_json_upload(query, headers, body)
        if "uploads" in query or "uploadId" in query:
            return self.handle_xml_upload(method, url.path.removeprefix("/bench/"), query, body)
        if not objects_path:
            return 200, {"kind": "storage#bucket", "name": "bench", "id": "bench"}, {}
        if not name.strip("/"):
            return self.list_objects(query)
        if method == "POST" and name.endswith("/compose"):
            request = json.loads(bytes(body))
            chunks = [
                chunk
                for source in request["sourceObjects"]
                for chunk in self.objects[source["name"]][1]
            ]
            return self.store_object(unquote(name[1:-8]), chunks, request.get("destination", {}))
        if (name := unquote(name[1:])) not in self.objects:
            return NOT_FOUND
        resource, chunks = self.objects[name]
        if method == "DELETE":
            del self.objects[name]
            return 204, b"", {}
        if query.get("alt") == "media":
            return 200, chunks, {"X-Goog-Hash": f"crc32c={resource['crc32c']}"}
        return 200, resource, {}

    def finish_request(self, request, client_address):
        request.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with contextlib.suppress(OSError):
            self.serve_connection(request)

    def serve_connection(self, connection):
        """Serves HTTP requests until `connection` closes. CONNECT switches it to TLS."""
        stream = connection.makefile("rb")
        while request_line := stream.readline():
            (method, target, _), start_time = request_line.decode().split(), time.monotonic()
            header_lines = iter(lambda: stream.readline().decode().strip(), "")
            headers = {
                name.lower(): value.strip()
                for name, _, value in (line.partition(":") for line in header_lines)
            }
            if method == "CONNECT":
                connection.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
                return self.serve_connection(
                    self.tls_context.wrap_socket(connection, server_side=True)
                )
            if "expect" in headers:
                connection.sendall(b"HTTP/1.1 100 Continue\r\n\r\n")
            body = read_body(stream, headers)
            status, content, response_headers = self.route_request(method, target, headers, body)
            content = json.dumps(content).encode() if isinstance(content, dict) else content
            chunks = content if isinstance(content, list) else [content]
            content_length = sum(map(len, chunks))
            if self.shaped:
                send_time = (
                    start_time + LATENCY_SECONDS + (len(body) + content_length) / BYTES_PER_SECOND
                )
                time.sleep(max(0, send_time - time.monotonic()))
            response_headers = response_headers | {
                "Content-Length": content_length,
                "Content-Type": "application/json",
            }
            header_block = "".join(
                f"{name}: {value}\r\n" for name, value in response_headers.items()
            )
            connection.sendall(
                f"HTTP/1.1 {status} -\r\n{header_block}\r\n".encode() + bytes(chunks[0])
            )
            for chunk in chunks[1:]:
                connection.sendall(chunk)


@contextlib.contextmanager
def run_server(shaped=True):
    """Starts a server, and yields the environment variables that direct clients to that server.

    With `shaped=False`, the server adds no latency and does not limit bandwidth.
    """
    with socket.create_server(("127.0.0.1", 0)) as probe_socket:
        port = probe_socket.getsockname()[1]
    with tempfile.TemporaryDirectory() as directory:
        pem_paths = f"{directory}/certificate", f"{directory}/key"
        openssl_args = "openssl req -x509 -newkey rsa:2048 -nodes -days 1 -subj /CN=local -addext"
        extension = "subjectAltName=DNS:www.googleapis.com,DNS:storage.googleapis.com"
        command = [*openssl_args.split(), extension, "-out", pem_paths[0], "-keyout", pem_paths[1]]
        subprocess.run(command, check=True, capture_output=True)
        command = build_command("bucket", port, *pem_paths, *([] if shaped else ["unshaped"]))
        with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE) as server:
            server.stdout.readline()
            try:
                yield {
                    "STORAGE_EMULATOR_HOST": f"http://127.0.0.1:{port}",
                    "https_proxy": f"http://127.0.0.1:{port}",
                    "no_proxy": "127.0.0.1",
                    "CURL_CA_BUNDLE": pem_paths[0],
                    "GOOGLE_AUTH_TOKEN_FOR_TESTING": "test",
                }
            finally:
                server.kill()


def main(port, certificate_path, key_path, unshaped=None):
    tls_context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls_context.load_cert_chain(certificate_path, key_path)
    with BucketServer(int(port), tls_context, not unshaped) as server:
        os.write(1, b"ready\n")
        server.serve_forever()


if __name__ == "__main__":
    main(*sys.argv[1:])
