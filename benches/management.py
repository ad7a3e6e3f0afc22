"""Times the HTTP API, the CLI and the console with two numbers of queues, each queue with a binding.

    python3 benches/management.py            beside RabbitMQ, with 500 and 5,000
    python3 benches/management.py --alone    with 10,000 and 100,000, and what TLS and scraping cost the traffic

A time is the median of up to seven requests. Growth is the time at the larger size over that at the smaller:
flat is 1 for a case that touches one object or one page, and 10 for one marked "all".
RabbitMQ's console is a script that calls its API, so the console's pages are timed on Leveret only.
benches/with-brokers tells how to choose the cores, ports and binaries.
"""

import argparse
import http.client
import itertools
import json
import os
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from urllib.parse import quote

from beside import BENCHES, Broker, Table, brokers, folder

REPEATS = 7
# A case is not repeated once it has taken this long.
CASE_SECONDS = 1.5
LOGIN = {"Authorization": "Basic Z3Vlc3Q6Z3Vlc3Q=", "Content-Type": "application/json"}
PAGES = [
    "",
    "queues",
    "queues?page={last}",
    "queues?search=99",
    "queues?sort=messages_ready&sort_reverse=true",
    "queues?sort=type",
    "queue?vhost=/&queue=orders.7",
    "queue?vhost=/&queue=orders.7&tab=messages",
    "queue?vhost=/&queue=orders.7&tab=routes",
    "exchanges",
    "exchange?vhost=/&exchange=amq.default",
    "exchange?vhost=/&exchange=amq.topic",
    "exchange?vhost=/&exchange=amq.topic&explain=true&.routing_key=orders.7",
    "bindings",
    "bindings?search=99&sort=destination",
    "connections",
    "consumers",
    "policies",
    "vhosts",
    "vhost?vhost=/",
    "users",
    "definitions",
]
# Each case's arguments for rabbitmqctl and for leveret.
COMMANDS = {
    "status": ("status", "status"),
    "list queues (all)": ("list_queues name messages", "queue list"),
    "list bindings (all)": ("list_bindings", "binding list"),
    "list connections": ("list_connections", "connection list"),
    "purge an empty queue": ("purge_queue orders.7", "queue purge orders.7 --yes"),
    "set the same policy again": (
        'set_policy one ^orders.7$ {"max-length":9}',
        "policy set one ^orders.7$ max-length=9",
    ),
    "export definitions (all)": ("export_definitions -", "definitions export"),
}

Check = Callable[[Any], bool]
Case = tuple[str, Callable[[], float]]


def exchange(port: int, line: str, body: str | None, headers: dict[str, str]) -> tuple[float, bytes, str]:
    """The seconds that one request took on a new connection, its answer, and the cookie that it set."""
    method, path = line.split(" ")
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=600)
    began = time.perf_counter()
    connection.request(method, path, body, headers)
    reply = connection.getresponse()
    answer = reply.read()
    seconds = time.perf_counter() - began
    connection.close()
    if reply.status >= 300 and path != "/login":
        raise SystemExit(f"{line} on port {port}: {reply.status} {answer[:300]!r}")
    return seconds, answer, reply.getheader("Set-Cookie", "").split(";")[0]


def api(broker: Broker, line: str, body: Any = None, check: Check | None = None) -> float:
    text = None if body is None else json.dumps(body)
    seconds, answer, _ = exchange(broker.port + 10000, line.replace(" ", " /api/"), text, LOGIN)
    if check and not check(json.loads(answer)):
        raise SystemExit(f"{line} on {broker.name} gave a wrong answer: {answer[:300]!r}")
    return seconds


def scrape(broker: Broker) -> float:
    return exchange(
        broker.port + (10000 if broker.name == "Leveret" else 10002), "GET /metrics", None, LOGIN
    )[0]


def import_queues(broker: Broker, numbers: range) -> float:
    names = [f"orders.{number}" for number in numbers]
    queue = {"vhost": "/", "durable": True, "auto_delete": False, "arguments": {}}
    binding = {"vhost": "/", "source": "amq.topic", "destination_type": "queue", "arguments": {}}
    definitions = {
        "queues": [queue | {"name": name} for name in names],
        "bindings": [binding | {"destination": name, "routing_key": name} for name in names],
    }
    return api(broker, "POST definitions", definitions)


def api_cases(broker: Broker, size: int) -> Iterator[Case]:
    call = partial(api, broker)
    yield "overview", lambda: call("GET overview")
    yield "list queues (all)", lambda: call("GET queues", None, lambda queues: len(queues) == size)
    yield (
        "list bindings (all)",
        lambda: call("GET bindings", None, lambda bindings: len(bindings) == 2 * size),
    )
    for case, query in [
        ("first page of queues", "page=1"),
        ("last page", f"page={size // 100}"),
        ("page sorted by count", "page=1&sort=messages&sort_reverse=true"),
        ("page filtered by a pattern", "page=1&name=99&use_regex=true"),
    ]:
        line = f"GET queues?page_size=100&{query}"
        yield (
            case,
            partial(call, line, None, lambda page: page["total_count"] == size and bool(page["items"])),
        )
    yield (
        "get a queue",
        lambda: call("GET queues/%2F/orders.7", None, lambda queue: queue["name"] == "orders.7"),
    )
    yield (
        "export definitions (all)",
        lambda: call("GET definitions", None, lambda file: len(file["queues"]) == size),
    )
    yield "metrics", lambda: scrape(broker)

    def declare_and_delete() -> float:
        return call("PUT queues/%2F/extra", {"durable": True}) + call("DELETE queues/%2F/extra")

    def publish() -> float:
        message = {"routing_key": "orders.7", "payload": "x" * 256, "payload_encoding": "string"}
        message_with_mode = {**message, "properties": {"delivery_mode": 2}}
        return call(
            "POST exchanges/%2F/amq.topic/publish", message_with_mode, lambda answer: answer["routed"]
        )

    def get() -> float:
        publish()
        request = {"count": 1, "ackmode": "ack_requeue_false", "encoding": "auto"}
        return call("POST queues/%2F/orders.7/get", request, lambda got: got[0]["payload"] == "x" * 256)

    yield "declare and delete a queue", declare_and_delete
    yield "publish", publish
    yield "get a message", get


def cli_cases(broker: Broker, _size: int) -> Iterator[Case]:
    variables = {"RABBITMQ_DIR": f"{folder()}/rabbitmq", "LEVERET_DATA_DIR": f"{folder()}/leveret"}
    # Without LEVERET_URL, which may name another broker.
    variables |= {
        name: value for name, value in os.environ.items() if name in ("PATH", "HOME", "XDG_CACHE_HOME")
    }

    def run(command: list[str]) -> float:
        began = time.perf_counter()
        subprocess.run(command, env=variables | {"LANG": "C.UTF-8"}, check=True, stdout=subprocess.DEVNULL)
        return time.perf_counter() - began

    for case, (theirs, ours) in COMMANDS.items():
        rabbitmqctl = [f"{BENCHES}/rabbitmq", str(broker.port), *theirs.split()]
        yield case, partial(run, ["leveret", *ours.split()] if broker.name == "Leveret" else rabbitmqctl)


def console_cases(broker: Broker, size: int) -> Iterator[Case]:
    if broker.name != "Leveret":
        return
    port, form = broker.port + 10000, {"Content-Type": "application/x-www-form-urlencoded"}
    cookie = exchange(port, "POST /login", "user=guest&password=guest", form)[2]

    def load(page: str) -> float:
        return exchange(port, "GET /" + page.format(last=size // 100), None, {"Cookie": cookie})[0]

    for page in PAGES:
        yield f"/{page}", partial(load, page)


def median_seconds(case: Callable[[], float]) -> float:
    times: list[float] = []
    while len(times) < REPEATS and sum(times) < CASE_SECONDS:
        times.append(case())
    return statistics.median(times)


def rate(url: str, meanwhile: Callable[[], float] | None = None) -> float:
    command = ["leveret-loadgen", "run", "--url", url, "--workload", "acked", "--duration", "2s", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as load:
        while meanwhile and load.poll() is None:
            meanwhile()
            time.sleep(1)
        output = load.communicate()[0]
    if load.returncode:
        raise SystemExit(f"the acked workload failed: {output!r}")
    return float(json.loads(output)["received_per_second"])


def show_shares(what: str, pairs: list[tuple[float, float]]) -> None:
    shares = [second / first for first, second in pairs]
    print(f"{what}: median {statistics.median(shares):.0%}, from {min(shares):.0%} to {max(shares):.0%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--alone", action="store_true", help="leave RabbitMQ out")
    parser.add_argument("--queues", type=int, help="the larger number, at least 1000")
    options = parser.parse_args()
    large = options.queues or (100_000 if options.alone else 5_000)
    if large < 1000:
        parser.error("--queues must be at least 1000")
    rabbitmq, leveret = brokers()
    entrants = [leveret] if options.alone else [rabbitmq, leveret]

    sizes = (large // 10, large)
    parts = [
        (Table("The HTTP API", sizes), api_cases),
        (Table("The CLI, beside rabbitmqctl", sizes), cli_cases),
        (Table("The console", sizes), console_cases),
    ]
    for (present, size), broker in itertools.product(itertools.pairwise((0, *sizes)), entrants):
        # The second import brings only the queues that are missing, so its time is scaled up to all of them.
        seconds = import_queues(broker, range(present, size)) * size / (size - present)
        parts[0][0].add("import definitions (all)", broker, size, seconds)
        for table, cases in parts:
            for case, measure in cases(broker, size):
                table.add(case, broker, size, median_seconds(measure))
    for table, _ in parts:
        table.show()

    if options.alone:
        plain, secure = (
            leveret.url,
            f"amqps://127.0.0.1:{leveret.port + 2}?cacertfile={quote(str(folder()))}/server.pem",
        )
        show_shares("TLS against plain", [(rate(plain), rate(secure)) for _ in range(3)])
        show_shares(
            "scraped against not", [(rate(plain), rate(plain, partial(scrape, leveret))) for _ in range(5)]
        )


if __name__ == "__main__":
    main()
