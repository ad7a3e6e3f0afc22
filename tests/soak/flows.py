"""The ways that messages take through the broker, and the topology for them."""

from dataclasses import dataclass, field
from typing import Any

from wire import Channel

MIB = 1 << 20


@dataclass(frozen=True)
class Flow:
    """A publisher. Its name is its routing key."""

    name: str
    exchange: str = ""
    #: Where each message must be seen, if not under the flow's own name.
    destinations: tuple[str, ...] = ()
    persistent_share: float = 1.0
    #: Without it, most bodies are small and a few are large.
    size: int | None = None
    #: How a message is made to wait: `expiration` or `x-delay`.
    wait: str | None = None
    sends_twice: bool = False
    transactional: bool = False


@dataclass(frozen=True)
class Sink:
    """A consumer."""

    queue: str
    #: What the ledger calls it, if not by the queue's name.
    destination: str = ""
    ordered: bool = False
    requeue_share: float = 0.02
    reject_share: float = 0.0
    #: The longest absence in seconds, during which a backlog grows.
    absence: float = 0.5
    transactional: bool = False
    arguments: dict[str, Any] = field(default_factory=dict)


def dead_letters_to(queue: str) -> dict[str, Any]:
    return {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": queue}


QUEUES: dict[str, dict[str, Any]] = {
    "classic": {"x-single-active-consumer": True},
    "backlog": {},
    "backlog.dead": {},
    "priority": {"x-max-priority": 9},
    "quorum": {"x-queue-type": "quorum"},
    "stream": {"x-queue-type": "stream", "x-max-length-bytes": 12 * MIB},
    "expiring": dead_letters_to("expired"),
    # It is often full, so that dead letters are parked.
    "expired": {"x-max-length": 50, "x-overflow": "reject-publish"},
    "delayed": {},
    "retried": {
        "x-delayed-retry-min": 50,
        "x-delayed-retry-multiplier": 3,
        "x-delivery-limit": 2,
        **dead_letters_to("errors"),
    },
    "errors": {},
    "unique": {"x-message-deduplication": True, "x-cache-ttl": 3_600_000, "x-cache-size": 2000},
    "committed": {},
    "unmoved": {},
    "moved": {"x-queue-type": "quorum"},
    "limited": {},
    "limited.dead": {},
    "copy.topic": {},
    "copy.headers": {"x-queue-type": "quorum"},
    "calls": {"x-message-ttl": 5000},
}

FLOWS = [
    Flow("classic", persistent_share=0.7),
    Flow("backlog", size=24 << 10),
    Flow("priority"),
    Flow("quorum"),
    Flow("stream", size=300),
    Flow("expiring", destinations=("expired",), wait="expiration"),
    Flow("delayed", exchange="later", wait="x-delay"),
    Flow("retried"),
    Flow("unique", sends_twice=True),
    Flow("committed", transactional=True),
    Flow("unmoved", destinations=("moved",)),
    Flow("limited"),
    Flow("copy.all", exchange="events", destinations=("copy.topic", "copy.headers")),
]

SINKS = [
    Sink("classic", ordered=True, requeue_share=0, absence=5),
    Sink("backlog", absence=60),
    Sink("backlog.dead", destination="backlog"),
    Sink("priority", absence=15),
    Sink("quorum"),
    Sink("quorum", requeue_share=0.2),
    Sink("stream", ordered=True, requeue_share=0, absence=10, arguments={"x-stream-offset": "first"}),
    Sink("expired", absence=10),
    Sink("delayed"),
    Sink("retried", requeue_share=0.4, reject_share=0.1),
    Sink("unique"),
    Sink("committed", transactional=True, requeue_share=0),
    Sink("moved"),
    Sink("limited", absence=10),
    Sink("limited.dead", destination="limited"),
    Sink("copy.topic", absence=20),
    Sink("copy.headers"),
]


def declare(channel: Channel) -> None:
    for name, arguments in QUEUES.items():
        channel.queue(arguments, name)
    channel.exchange("x-delayed-message", {"x-delayed-type": "direct"}, "later", durable=True)
    channel.exchange("topic", name="events", durable=True)
    channel.exchange("headers", name="sorted", durable=True)
    channel.bind("delayed", "later", "delayed")
    channel.bind("copy.topic", "events", "copy.*")
    channel.call("exchange.bind", destination="sorted", source="events", routing_key="#")
    channel.bind("copy.headers", "sorted", arguments={"flow": "copy.all"})


def delete(channel: Channel) -> None:
    for name in QUEUES:
        channel.call("queue.delete", queue=name)
    for name in ("later", "events", "sorted"):
        channel.call("exchange.delete", exchange=name)
