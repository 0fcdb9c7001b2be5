"""A real S3 server on loopback, and a proxy before it that counts requests and plants faults."""

import http.client
import json
import shutil
import socket
import subprocess
import threading
import time
from collections import Counter
from contextlib import ExitStack, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import quote_plus

from support.processes import wait_until

BUCKET = "lake"
REFUSALS = {
    "throttle": (503, "SlowDown"),
    "forbid": (403, "AccessDenied"),
    "conflict": (409, "ConditionalRequestConflict"),
    "deny that it exists": (404, "NoSuchKey"),
}
HAS_SERVER = shutil.which("weed") is not None
_PORTS = [
    f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")
]


def status_of(address, method, path, body=None):
    with suppress(OSError, http.client.HTTPException):
        connection = http.client.HTTPConnection(*address, timeout=30)
        connection.request(method, path, body)
        return connection.getresponse().status


def credentials(host, port):
    return {
        "AWS_ENDPOINT_URL": f"http://{host}:{port}",
        "AWS_ALLOW_HTTP": "true",
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy-secret",
        "AWS_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }


def server_command(folder, host, ports):
    """Return the command to run in the folder. The first of the eight ports is the gateway's."""
    settings = dict(zip(_PORTS, ports, strict=True)) | {
        "ip": host,
        "dir": ".",
        "s3.port.iceberg": 0,
        "s3.config": "accounts.json",
        "master.telemetry": "false",
        "master.electionTimeout": "1s",
        "master.volumeSizeLimitMB": 2000,
        "volume.max": 100,
    }
    rights = {"actions": ["Admin", "Read", "Write", "List"]}
    dummy = {"name": "dummy", "credentials": [{"accessKey": "dummy", "secretKey": "dummy-secret"}]}
    accounts = {"identities": [dummy | rights, {"name": "anonymous"} | rights]}
    (folder / "accounts.json").write_text(json.dumps(accounts))
    return ["weed", "server", "-s3", *(f"-{name}={value}" for name, value in settings.items())]


def remove_sockets(ports):
    for name, port in zip(_PORTS, ports, strict=True):
        part = name.replace(".port", "").replace(".", "-")
        Path(f"/tmp/seaweedfs-{part}-{port}.sock").unlink(missing_ok=True)


@contextmanager
def seaweedfs(folder):
    """Yield the port of its S3 gateway, which has an empty bucket."""
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in _PORTS]
        ports = [each.getsockname()[1] for each in sockets]
    command, gateway = server_command(folder, "127.0.0.1", ports), ("127.0.0.1", ports[0])
    with (folder / "log").open("w") as log:
        server = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
    try:
        wait_until(lambda: status_of(gateway, "PUT", f"/{BUCKET}") in (200, 409), seconds=60)
        wait_until(lambda: status_of(gateway, "PUT", f"/{BUCKET}/ready", b"x" * 5000) == 200)
        yield ports[0]
    finally:
        server.kill()
        server.wait()
        remove_sockets(ports)


class Proxy(ThreadingHTTPServer):
    """`fault(method, path)` may name a refusal, or say: hang, lose the reply, ignore the condition.

    SeaweedFS tidies odd keys, so `aliases` holds the names by which to list some of its objects.
    """

    daemon_threads = True
    request_queue_size = 128

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), _Forwarder)
        self.upstream, self.fault = upstream, lambda method, path: None
        self.requests, self.bytes = [], Counter()
        self.aliases, self.bytes_a_second = {}, None
        self.has_ended = threading.Event()
        self.environment = credentials("127.0.0.1", self.server_port)
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def __exit__(self, *exception):
        self.has_ended.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """A client that is killed leaves in the middle."""


class _Forwarder(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def setup(self):
        super().setup()
        self._upstream = http.client.HTTPConnection("127.0.0.1", self.server.upstream)

    def _forward(self):
        length = int(self.headers.get("content-length", 0))
        body = b"".join(self.rfile.read(size) for _, size in self._paced(length))
        self.server.requests.append((self.command, self.path))
        fault = self.server.fault(self.command, self.path)
        # The signature covers the condition, so both go.
        dropped = {"authorization", "if-none-match"} if fault == "ignore the condition" else set()
        headers = {
            name: value for name, value in self.headers.items() if name.lower() not in dropped
        }
        if fault in REFUSALS:
            status, code = REFUSALS[fault]
            return self._reply(status, [], f"<Error><Code>{code}</Code></Error>".encode())
        self._upstream.request(self.command, self.path, body, headers)
        reply = self._upstream.getresponse()
        content = reply.read()
        for name, alias in self.server.aliases.items() if "list-type" in self.path else ():
            spelt = quote_plus(alias, "/") if "encoding-type=url" in self.path else alias
            content = content.replace(f"/{name}</Key>".encode(), f"/{spelt}</Key>".encode())
        self.server.bytes.update(sent=len(body), received=len(content))
        if fault in ("hang", "lose the reply"):
            self.close_connection = True
            return fault == "hang" and self.server.has_ended.wait(30)
        return self._reply(reply.status, reply.getheaders(), content)

    def _reply(self, status, headers, content):
        self.send_response_only(status)
        for name, value in headers:
            is_framing = name.lower() in ("content-length", "transfer-encoding")
            if not is_framing or self.command == "HEAD":
                self.send_header(name, value)
        if self.command != "HEAD":
            self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        for start, size in self._paced(0 if self.command == "HEAD" else len(content)):
            self.wfile.write(content[start : start + size])

    def _paced(self, length):
        """Yield the starts and sizes of a body's pieces, as quickly as the link carries them."""
        rate = self.server.bytes_a_second
        step = rate // 20 if rate else length or 1
        for start in range(0, length, step):
            yield start, (size := min(step, length - start))
            time.sleep(size / rate if rate else 0)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = _forward
