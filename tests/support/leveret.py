"""Runs the real binary on a free loopback port, for the tests that are written in Python."""

import os
import re
import subprocess
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


class Leveret:
    """The binary is $LEVERET, or else the debug build. A restart keeps the port and the data."""

    def __init__(self, shards):
        self.shards, self.port = shards, 0
        self.folder = tempfile.TemporaryDirectory(prefix="leveret-")
        self.log = Path(self.folder.name, "log")

    @property
    def url(self):
        return f"amqp://guest:guest@127.0.0.1:{self.port}/%2f"

    def start(self):
        command = [os.environ.get("LEVERET", ROOT / "target/debug/leveret"), "serve"]
        command += ["--shards", str(self.shards), "--data-dir", Path(self.folder.name, "data")]
        command += ["--amqp-listen", f"127.0.0.1:{self.port}", "--http-listen", "none"]
        with self.log.open("a") as log:
            self.process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True)
        for line in self.process.stdout:
            if address := re.search(r"amqp://.*:(\d+)", line):
                self.port = int(address[1])
            if " is ready" in line:
                return
        raise RuntimeError(f"the broker did not start:\n{self.log.read_text()}")

    def kill(self):
        self.process.kill()
        self.process.communicate()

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
