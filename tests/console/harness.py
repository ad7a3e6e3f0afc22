"""A broker of our own, its API, and a browser."""

import base64
import json
import os
import re
import shutil
import subprocess
import tempfile
import urllib.error
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from email.message import Message
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

from playwright.sync_api import Browser, sync_playwright


class Reply(NamedTuple):
    status: int
    headers: Message
    text: str


class Broker(NamedTuple):
    url: str
    amqp_port: int

    def request(self, method: str, path: str, body: str | None = None, **headers: str) -> Reply:
        named = {name.replace("_", "-"): value for name, value in headers.items()}
        request = urllib.request.Request(
            self.url + path, body.encode() if body else None, named, method=method
        )
        try:
            response = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            return Reply(response.status, response.headers, response.read().decode())

    def api(self, method: str, *segments: str, **fields: Any) -> Any:
        """Calls the API as guest, and fails unless it succeeds."""
        path = "/api/" + "/".join(quote(segment, safe="") for segment in segments)
        login = "Basic " + base64.b64encode(b"guest:guest").decode()
        reply = self.request(method, path, json.dumps(fields) if fields else None, Authorization=login)
        assert reply.status < 300, reply
        return json.loads(reply.text or "null")

    def publish(self, vhost: str, exchange: str, key: str, body: str, **properties: Any) -> None:
        message = {
            "routing_key": key,
            "payload": body,
            "payload_encoding": "string",
            "properties": properties,
        }
        self.api("POST", "exchanges", vhost, exchange, "publish", **message)

    def bodies(self, vhost: str, queue: str) -> list[str]:
        found = self.api("POST", "queues", vhost, queue, "peek", count=100)
        return [message["payload"] for message in found["messages"]]

    def sign_in(self, user: str, password: str) -> dict[str, str]:
        """The headers that a page of that user would send."""
        reply = self.request("POST", "/login", f"user={user}&password={password}")
        cookie = reply.headers["Set-Cookie"].split(";")[0]
        token = re.findall('name="token" content="(.+)"', self.request("GET", "/", Cookie=cookie).text)[0]
        return {"Cookie": cookie, "X_CSRF_Token": token, "Origin": self.url}


@contextmanager
def running_broker(configuration: str = "") -> Iterator[Broker]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "conf").write_text(configuration)
        command = [os.environ["LEVERET"], "serve", "--shards", "2", "--config", f"{folder}/conf"]
        command += [
            "--data-dir",
            f"{folder}/data",
            "--amqp-listen",
            "127.0.0.1:0",
            "--http-listen",
            "127.0.0.1:0",
        ]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            try:
                ports: dict[str, str] = {}
                for line in process.stdout or []:
                    ports.update(re.findall(r"(amqp|http)://127\.0\.0\.1:(\d+)", line))
                    if len(ports) == 2:
                        break
                yield Broker(f"http://127.0.0.1:{ports['http']}", int(ports["amqp"]))
            finally:
                process.kill()


@contextmanager
def running_browser() -> Iterator[Browser]:
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=shutil.which(os.environ.get("CHROMIUM", "chromium")),
            chromium_sandbox=os.geteuid() != 0,
            args=["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-sync"],
        )
