"""Prints how long each page takes with 100,000 queues, each with a binding. Run it with LEVERET=PATH."""

import statistics
import time

from harness import running_broker

QUEUES = 100_000
PAGES = [
    "",
    "queues",
    "queues?page=1000",
    "queues?search=99",
    "queues?sort=messages_ready&sort_reverse=true",
    "queues?sort=type",
    "queue?vhost=/&queue=orders.7",
    "queue?vhost=/&queue=orders.7&tab=messages",
    "queue?vhost=/&queue=orders.7&tab=routes",
    "exchanges",
    "exchange?vhost=/&exchange=amq.default",
    "exchange?vhost=/&exchange=amq.direct",
    "exchange?vhost=/&exchange=amq.direct&explain=true&.routing_key=orders.7",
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


def main() -> None:
    names = [f"orders.{number}" for number in range(QUEUES)]
    binding = {"source": "amq.direct", "destination_type": "queue"}
    with running_broker() as broker:
        queues = [{"name": name, "durable": True} for name in names]
        bindings = [binding | {"destination": name, "routing_key": name} for name in names]
        broker.api("POST", "definitions", "/", queues=queues, bindings=bindings)
        headers = broker.sign_in("guest", "guest")
        print("median  worst of 7, in ms")
        for path in PAGES:
            times = []
            for _ in range(7):
                start = time.perf_counter()
                assert broker.request("GET", f"/{path}", None, **headers).status == 200
                times.append(1000 * (time.perf_counter() - start))
            print(f"{statistics.median(times):6.0f} {max(times):6.0f}  /{path}")


if __name__ == "__main__":
    main()
