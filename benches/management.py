"""Times the HTTP API with 100,000 queues, what scraping costs the traffic, and TLS beside plain AMQP.

    cargo build --release --workspace && python3 benches/management.py

The broker runs on core 0 and its clients on core 1. BINARIES is a folder to use in place of target/release.
It needs openssl, and the ports 5721 to 5723.
"""

import json
import os
import statistics
import subprocess
import tempfile
import time
import urllib.request
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
BINARIES = Path(os.environ.get("BINARIES", ROOT / "target/release"))
QUEUES = 100_000
CONFIGURATION = """
listeners.tcp.1 = 127.0.0.1:5721
listeners.ssl.1 = 127.0.0.1:5722
management.tcp.ip = 127.0.0.1
management.tcp.port = 5723
ssl_options.certfile = server.pem
ssl_options.keyfile = server.key
"""
CERTIFICATE = (
    "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout server.key -out server.pem "
    "-subj /CN=localhost -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE"
)


def request_ms(path: str, body: bytes | None = None) -> float:
    headers = {"Authorization": "Basic Z3Vlc3Q6Z3Vlc3Q=", "Content-Type": "application/json"}
    request = urllib.request.Request(f"http://127.0.0.1:5723/{path}", body, headers)
    began = time.perf_counter()
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
        reply.read()
    return (time.perf_counter() - began) * 1000


def rate(url: str, scrape: bool = False) -> float:
    options = ["run", "--url", url, "--workload", "acked", "--duration", "2s", "--json"]
    with subprocess.Popen([BINARIES / "leveret-loadgen", *options], stdout=subprocess.PIPE) as load:
        while scrape and load.poll() is None:
            request_ms("metrics")
            time.sleep(1)
        return float(json.loads(load.communicate()[0])["received_per_second"])


def compare(what: str, pairs: list[tuple[float, float]]) -> None:
    shares = [second / first for first, second in pairs]
    print(f"{what}: median {statistics.median(shares):.3f}, from {min(shares):.3f} to {max(shares):.3f}")


def measure(folder: Path) -> None:
    plain, secure = "amqp://127.0.0.1:5721", f"amqps://127.0.0.1:5722?cacertfile={folder}/server.pem"
    compare("TLS against plain", [(rate(plain), rate(secure)) for _ in range(3)])

    names = [f"orders.{number}" for number in range(QUEUES)]
    binding = {"vhost": "/", "source": "amq.topic", "destination_type": "queue"}
    definitions = {
        "queues": [{"vhost": "/", "name": name, "durable": True} for name in names],
        "bindings": [{**binding, "destination": name, "routing_key": name} for name in names],
    }
    print(f"import: {request_ms('api/definitions', json.dumps(definitions).encode()):.0f} ms")
    pages = ["page=1", "page=500", "page=1&sort=messages&sort_reverse=true", "page=1&name=99&use_regex=true"]
    for path in [*(f"api/queues?{page}" for page in pages), "metrics"]:
        print(f"{path}: median {statistics.median(request_ms(path) for _ in range(7)):.1f} ms")
    compare("scraped against not", [(rate(plain), rate(plain, scrape=True)) for _ in range(5)])


def main() -> None:
    os.sched_setaffinity(0, {1})
    # Not /tmp, where a sync may be to memory.
    with tempfile.TemporaryDirectory(dir=ROOT / "target") as name:
        folder = Path(name)
        (folder / "rabbitmq.conf").write_text(CONFIGURATION)
        subprocess.run(CERTIFICATE.split(), cwd=folder, check=True, capture_output=True)
        serve = ["serve", "--config", "rabbitmq.conf", "--data-dir", "data", "--shards", "1"]
        command = ["taskset", "-c", "0", str(BINARIES / "leveret"), *serve]
        with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True) as broker:
            try:
                if not any(" is ready" in line for line in broker.stdout or []):
                    raise SystemExit("the broker did not start")
                measure(folder)
            finally:
                broker.terminate()


if __name__ == "__main__":
    main()
