"""Real servers on loopback for the tests and benchmarks: S3, HTTP and a Dask cluster."""

import http.server
import json
import os
import random
import re
import shutil
import socket
import subprocess
import threading
import time
from contextlib import contextmanager

KEY, SECRET = "dummy-key", "dummy-secret"


def find_seaweed():
    return os.environ.get("LODTOOL_TEST_WEED") or shutil.which("weed")


def free_ports(count):
    """SeaweedFS also listens 10,000 above each port that it is given."""
    ports = []
    for port in random.sample(range(12000, 20000), 200):
        with socket.socket() as low, socket.socket() as high:
            if low.connect_ex(("127.0.0.1", port)) and high.connect_ex(("127.0.0.1", port + 10000)):
                ports.append(port)
        if len(ports) == count:
            return ports
    raise RuntimeError("no free ports")


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.01)
    return result


class S3:
    """SeaweedFS, with the bucket `data`."""

    def __init__(self, folder):
        self.folder = folder
        self.ports = free_ports(4)
        self.environment = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.ports[3]}",
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        credentials = [{"accessKey": KEY, "secretKey": SECRET}]
        identity = {
            "name": "test",
            "credentials": credentials,
            "actions": ["Admin", "Read", "Write", "List"],
        }
        (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))

    def start(self):
        import s3fs

        options = ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", f"-dir={self.folder}", "-filer", "-s3"]
        options += [f"-s3.config={self.folder / 's3.json'}", "-volume.max=0", "-s3.port.iceberg=0"]
        options += ["-master.volumeSizeLimitMB=1024", "-master.telemetry=false"]
        names = ("master", "volume", "filer", "s3")
        options += [f"-{name}.port={port}" for name, port in zip(names, self.ports, strict=True)]
        with open(self.folder / "log", "ab") as log:
            command = [find_seaweed(), "server", *options]
            self.process = subprocess.Popen(command, stdout=log, stderr=log, cwd=self.folder)
        endpoint = self.environment["AWS_ENDPOINT_URL"]
        self.fs = s3fs.S3FileSystem(
            key=KEY, secret=SECRET, endpoint_url=endpoint, use_listings_cache=False
        )
        wait_until(self._is_ready, 120)

    def _is_ready(self):
        assert self.process.poll() is None, (self.folder / "log").read_text()[-2000:]
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", self.ports[3])):
                return False
        try:
            self.fs.makedirs("data", exist_ok=True)
            self.fs.pipe("data/.ready", bytes(1 << 20))
        except OSError:
            return False
        return True

    def stop(self):
        self.process.kill()
        self.process.wait()


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *arguments):
        pass

    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        server = self.server
        data = server.files.get(self.path.partition("?")[0])
        if data is None:
            return self.send_error(404)
        asked = server.ranges and re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        body = data[int(asked[1]) : int(asked[2]) + 1] if asked else data
        self.send_response(206 if asked else 200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            server.served.append(len(body))
            if len(body) > 1 and server.drops:
                server.drops -= 1
                body, self.close_connection = body[: len(body) // 2], True
            self.wfile.write(body)


@contextmanager
def web_server():
    """Serves `files`, notes the sizes `served`, and `drops` that many connections halfway."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.files, server.served, server.drops, server.ranges = {}, [], 0, True
        server.handle_error = lambda *arguments: None
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()


@contextmanager
def dask_cluster():
    """A scheduler with two worker processes. Yields a client."""
    from distributed import Client, LocalCluster

    options = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": None}
    with LocalCluster(host="127.0.0.1", **options) as cluster, Client(cluster) as client:
        yield client
