"""Runs the real binary on a free loopback port, for the tests that are written in Python."""

import base64
import http.client
import json
import os
import re
import subprocess
import tempfile
from contextlib import closing
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


class Leveret:
    """The binary is $LEVERET, or else the debug build. A restart keeps the port and the data."""

    def __init__(self, shards, http=False):
        self.shards, self.port, self.http_port = shards, 0, 0 if http else None
        self.folder = tempfile.TemporaryDirectory(prefix="leveret-")
        self.log = Path(self.folder.name, "log")

    @property
    def url(self):
        return f"amqp://guest:guest@127.0.0.1:{self.port}/%2f"

    def start(self):
        command = [os.environ.get("LEVERET", ROOT / "target/debug/leveret"), "serve"]
        command += ["--shards", str(self.shards), "--data-dir", Path(self.folder.name, "data")]
        command += ["--amqp-listen", f"127.0.0.1:{self.port}"]
        command += ["--http-listen", "none" if self.http_port is None else f"127.0.0.1:{self.http_port}"]
        with self.log.open("a") as log:
            self.process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True)
        for line in self.process.stdout:
            if address := re.search(r"amqp://.*:(\d+)", line):
                self.port = int(address[1])
            if address := re.search(r"http://.*:(\d+)", line):
                self.http_port = int(address[1])
            if " is ready" in line:
                return
        raise RuntimeError(f"the broker did not start:\n{self.log.read_text()}")

    def request(self, method, path, body=None, patience=60):
        """Calls the HTTP API as guest, and gives the status and the text. A body is bytes, or else JSON."""
        if body is not None and not isinstance(body, bytes):
            body = json.dumps(body).encode()
        login = {"Authorization": "Basic " + base64.b64encode(b"guest:guest").decode()}
        with closing(http.client.HTTPConnection("127.0.0.1", self.http_port, timeout=patience)) as connection:
            connection.request(method, path, body, login)
            answer = connection.getresponse()
            return answer.status, answer.read().decode()

    def memory(self, label):
        """The bytes that a line of the process's status gives, such as `VmHWM`."""
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(re.search(rf"{label}:\s*(\d+)", status)[1]) * 1024

    def kill(self):
        self.process.kill()
        self.process.wait()
        self.process.stdout.close()

    def crash_and_restart(self):
        self.kill()
        self.start()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        status = self.process.poll()
        self.kill()
        with self.folder:
            assert status is None, f"the broker ended with {status}:\n{self.log.read_text()[-3000:]}"
