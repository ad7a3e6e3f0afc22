"""The broker under test, on a small volume and a loopback interface that only this process can see."""

import errno
import fcntl
import json
import os
import socket
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from flows import MIB
from leveret import Leveret

VOLUME_MIB = 1024
#: In seconds.
PATIENCE = 120
SIOCSIFFLAGS, IFF_UP = 0x8914, 1


class Unavailable(Exception):
    """The API answered 503."""


class Footprint(NamedTuple):
    memory_kib: int
    open_files: int
    maps: int
    mapped_segments: int
    segments: int
    disk_kib: int


def isolate() -> None:
    """Starts this program again in namespaces of its own, unless it is in them."""
    if "LEVERET_SOAK_ISOLATED" not in os.environ:
        os.environ["LEVERET_SOAK_ISOLATED"] = "1"
        os.execvp("unshare", ["unshare", "-Urmn", sys.executable, *sys.argv])
    with socket.socket() as handle:
        fcntl.ioctl(handle, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))


def wait_until(probe: Callable[[], object], seconds: float = PATIENCE) -> bool:
    """It counts its pauses instead of reading the clock, so a machine that stands still fails nothing."""
    for _ in range(int(seconds * 4)):
        if probe():
            return True
        time.sleep(0.25)
    return False


class Rig(Leveret):
    def __init__(self, shards: int) -> None:
        super().__init__(shards, http=True)
        self.port, self.http_port = 5672, 15672
        self.data = Path(self.folder.name, "data")
        self.data.mkdir()
        subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={VOLUME_MIB}m", "tmpfs", self.data], check=True)
        self.ballast = tempfile.TemporaryFile(dir=self.data)  # noqa: SIM115
        self.config = Path(self.folder.name, "rabbitmq.conf")
        self.config.touch()
        os.environ["LEVERET_CONFIG"] = str(self.config)

    def close(self, log_copy: Path) -> None:
        self.kill()
        log_copy.write_bytes(self.log.read_bytes())
        self.ballast.close()
        subprocess.run(["umount", self.data], check=True)
        self.folder.cleanup()

    def api(self, method: str, path: str, body: object = None) -> Any:
        status, text = self.request(method, f"/api/{path}", body)
        if status >= 300:
            raise (Unavailable if status == 503 else LookupError)(f"{method} {path}: {status} {text}")
        return json.loads(text or "null")

    def fill_disk(self) -> None:
        """Takes every free byte."""
        volume = os.statvfs(self.data)
        size, free = os.fstat(self.ballast.fileno()).st_size, volume.f_bavail * volume.f_frsize
        try:
            if free:
                os.posix_fallocate(self.ballast.fileno(), size, min(free, 64 * MIB))
                self.fill_disk()
        except OSError as error:
            if error.errno != errno.ENOSPC:
                raise

    def empty_disk(self) -> None:
        self.ballast.truncate(0)

    def footprint(self) -> Footprint:
        process, volume = Path(f"/proc/{self.process.pid}"), os.statvfs(self.data)
        maps = (process / "maps").read_text().splitlines()
        return Footprint(
            memory_kib=self.memory("RssAnon") // 1024,
            open_files=len(os.listdir(process / "fd")),
            maps=len(maps),
            mapped_segments=sum(".segment" in line for line in maps),
            segments=len(list(self.data.glob("messages/*.segment"))),
            disk_kib=(volume.f_blocks - volume.f_bfree) * volume.f_frsize // 1024,
        )
