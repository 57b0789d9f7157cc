"""Runs SeaweedFS, a real S3 server, on loopback, and a proxy with Hugging Face's restrictions.

    python -m tests.support.s3 COMMAND ...

That runs a command whose tests share one server. Otherwise each pytest process starts its own, and
waits 20 s for it to warm up.
"""

import contextlib
import http.client
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

import botocore.config
import botocore.session
import pytest
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from botocore.exceptions import BotoCoreError, ClientError

from tests.support.process import ROOT

KEYS = {"AWS_ACCESS_KEY_ID": "TESTACCESSKEYID", "AWS_SECRET_ACCESS_KEY": "test-secret-access-key"}
WEED_PATH = shutil.which("weed") or shutil.which("weed", path=ROOT / ".seaweedfs/bin")
SHARED_SERVER_VARIABLE = "TEST_S3_ENDPOINT_URL"
NAMESPACE = "student"


def create_client(endpoint_url):
    return botocore.session.Session().create_client(
        "s3",
        "us-east-1",
        endpoint_url=endpoint_url,
        config=botocore.config.Config(retries={"total_max_attempts": 1}, proxies={}),
        **{name.lower(): value for name, value in KEYS.items()},
    )


def find_free_ports(count):
    with contextlib.ExitStack() as stack:
        sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
        return [stack.enter_context(sock).getsockname()[1] for sock in sockets]


@contextlib.contextmanager
def run_seaweedfs():
    """Starts SeaweedFS with the bucket "tests", and yields a boto3 client for it."""
    port_flags = [
        f"{service}.{flag}"
        for service in ("s3", "master", "volume", "filer")
        for flag in ("port", "port.grpc")
    ]
    ports = dict(zip(port_flags, find_free_ports(len(port_flags)), strict=True))
    client = create_client(f"http://127.0.0.1:{ports['s3.port']}")
    with tempfile.TemporaryDirectory() as directory, open(f"{directory}/log", "w+") as log:
        command = [
            *(WEED_PATH, "server", "-s3", f"-dir={directory}", "-ip=127.0.0.1"),
            *("-ip.bind=127.0.0.1", "-master.telemetry=false", "-s3.port.iceberg=0"),
            *("-master.volumeSizeLimitMB=20000", "-volume.max=100", "-volume.minFreeSpace=0"),
            *(f"-{service}.localSocket={directory}/{service}.sock" for service in ("s3", "filer")),
            *(f"-{flag}={port}" for flag, port in ports.items()),
        ]
        server = subprocess.Popen(
            command, env=os.environ | KEYS, cwd=directory, stdout=log, stderr=log
        )
        try:
            deadline = time.monotonic() + 120
            while True:
                with contextlib.suppress(BotoCoreError, ClientError):
                    with contextlib.suppress(client.exceptions.BucketAlreadyOwnedByYou):
                        client.create_bucket(Bucket="tests")
                    client.put_object(Bucket="tests", Key="ready", Body=b"x" * 4096)
                    break
                if server.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise RuntimeError(f"SeaweedFS did not start:\n{log.read()[-3000:]}")
                time.sleep(0.1)
            yield client
        finally:
            server.kill()
            server.wait()


@pytest.fixture(scope="session")
def s3_server():
    if endpoint_url := os.environ.get(SHARED_SERVER_VARIABLE):
        yield create_client(endpoint_url)
    elif WEED_PATH:
        with run_seaweedfs() as client:
            yield client
    else:
        pytest.skip("the S3 tests need SeaweedFS: make seaweedfs")


@pytest.fixture
def s3_url(working_directory, s3_server, monkeypatch):
    """Points the AWS variables at SeaweedFS, and returns the URL of an unused prefix."""
    for name, value in (KEYS | {"AWS_ENDPOINT_URL": s3_server.meta.endpoint_url}).items():
        monkeypatch.setenv(name, value)
    return f"s3://tests/{uuid.uuid4().hex[:8]}"


@pytest.fixture
def gateway(s3_url, s3_server, monkeypatch):
    """Points the AWS variables at a `StrictGateway`, and fails the test if it breaks a rule."""
    with StrictGateway(urlsplit(s3_server.meta.endpoint_url).netloc) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.endpoint_url)
        yield server
        server.shutdown()
    assert server.violations == []


class StrictGateway(ThreadingHTTPServer):
    """Forwards to `upstream_address` only the requests that Hugging Face's gateway supports.

    Attributes:
        requests: The `(method, path, headers)` of each request.
        violations: The rule that each rejected request broke.
        read_delay_seconds: How long the server waits before it reads a request's body.
        fault_hook: Called with `(method, path)`. Returns `(status, body)` to answer the request.
        should_drop_response: Called with `(method, path)`. Returns `True` to forward the request
            and close the connection without responding.
    """

    request_queue_size = 128

    def __init__(self, upstream_address):
        super().__init__(("127.0.0.1", 0), GatewayHandler)
        self.upstream_address = upstream_address
        # With an IP address, boto3 would use path addressing whatever its settings.
        self.endpoint_url = f"http://localhost:{self.server_port}/{NAMESPACE}"
        self.requests, self.violations = [], []
        self.read_delay_seconds = 0
        self.fault_hook = lambda method, path: None
        self.should_drop_response = lambda method, path: False

    def handle_error(self, request, client_address):
        """Ignores a connection that the client closed."""


class GatewayHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def find_violations(self):
        url = urlsplit(self.path)
        query = parse_qs(url.query, keep_blank_values=True)
        key = unquote("".join(url.path.split("/", 3)[3:]))
        header_names = " ".join(self.headers).lower()
        is_put_object = self.command == "PUT" and "uploadId" not in query
        is_broken_by_rule = {
            "path addressing": not url.path.startswith(f"/{NAMESPACE}/"),
            "region": "/us-east-1/" not in self.headers.get("Authorization", "/us-east-1/"),
            "checksum": re.search("checksum|trailer|decoded-content-length", header_names),
            "condition": "if-none-match" in header_names and not is_put_object,
            "user metadata": "x-amz-meta-" in header_names,
            "UploadPartCopy": "x-amz-copy-source" in header_names and not is_put_object,
            "ListObjectsV1": self.command == "GET" and not key and query.get("list-type") != ["2"],
            "delimiter": query.get("delimiter", ["/"]) != ["/"],
            "key": re.search(r"^\.?/|/$|//|\.\./|\.\.$|\\", key),
            "redirected client": "botocore" not in self.headers.get("User-Agent", "").lower(),
        }
        return [rule for rule, is_broken in is_broken_by_rule.items() if is_broken]

    def handle_request(self):
        time.sleep(self.server.read_delay_seconds)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append((self.command, unquote(self.path), self.headers))
        if violations := self.find_violations():
            self.server.violations += violations
            return self.send_body(501, b"")
        if fault := self.server.fault_hook(self.command, unquote(self.path)):
            return self.send_body(*fault)
        path = self.path.removeprefix(f"/{NAMESPACE}")
        request = AWSRequest(
            self.command, f"http://{self.server.upstream_address}{path}", data=body
        )
        for name in ("Range", "If-None-Match"):
            if name in self.headers:
                request.headers[name] = self.headers[name]
        if "Authorization" in self.headers:  # The client's signature covers the namespace.
            S3SigV4Auth(Credentials(*KEYS.values()), "s3", "us-east-1").add_auth(request)
        with contextlib.closing(http.client.HTTPConnection(self.server.upstream_address)) as server:
            with contextlib.suppress(ConnectionError):  # A refusal may precede the end of the body.
                server.request(self.command, path, body, dict(request.headers))
            response = server.getresponse()
            content = response.read()
        if self.server.should_drop_response(self.command, unquote(self.path)):
            self.close_connection = True
        else:
            self.send_body(response.status, content, response.getheaders())

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = handle_request

    def send_body(self, status, body, headers=()):
        self.send_response_only(status)
        for name, value in ({"Content-Length": len(body)} | dict(headers)).items():
            if name != "Transfer-Encoding":
                self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)


if __name__ == "__main__":
    with run_seaweedfs() as shared_client:
        os.environ[SHARED_SERVER_VARIABLE] = shared_client.meta.endpoint_url
        sys.exit(subprocess.call(sys.argv[1:]))
