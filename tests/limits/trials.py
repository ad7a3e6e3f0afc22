"""Each trial goes up to a limit, which must work, and then one further."""

import json
import socket
import time
from base64 import b64encode
from collections.abc import Callable, Iterable
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from leveret import Leveret
from wire import REPLY_NAMES, Broker, Channel, eventually, method_frame

REPLY_NAMES[506] = "RESOURCE_ERROR"
MIB = 1 << 20
PATIENCE = 600
UNACKNOWLEDGED = 500_000
Work = Callable[[Leveret], None]


class Trial(NamedTuple):
    work: Work
    mebibytes: int
    seconds: int


TRIALS: dict[str, Trial] = {}


def capped(mebibytes: int, seconds: int) -> Callable[[Work], Work]:
    def register(work: Work) -> Work:
        TRIALS[work.__name__] = Trial(work, mebibytes, seconds)
        return work

    return register


def connect(broker: Leveret) -> Channel:
    return Broker(broker.url).connect().channel()


def pour(channel: Channel, frames: bytes, count: int) -> None:
    """Sends them so many times, and waits until they have been handled without a refusal."""
    channel.connection.socket.settimeout(PATIENCE)
    step = max(1, MIB // len(frames))
    for sent in range(0, count, step):
        channel.connection.socket.sendall(frames * min(step, count - sent))
    channel.send("basic.qos")
    channel.expect("basic.qos-ok", patience=PATIENCE)


def fill(broker: Leveret, count: int, body: bytes = b"", arguments: dict[str, Any] | None = None) -> Channel:
    channel = connect(broker)
    channel.queue(arguments, "orders")
    pour(channel, b"".join(channel.content_frames("", "orders", body)), count)
    return channel


def discard(channel: Channel, size: int) -> None:
    """Reads so many bytes, which is quicker than parsing them."""
    channel.connection.socket.settimeout(PATIENCE)
    while size:
        received = channel.connection.socket.recv(min(size, MIB))
        assert received, "the broker hung up"
        size -= len(received)


def api(broker: Leveret, method: str, path: str, body: object = None) -> Any:
    status, text = broker.request(method, f"/api/{path}", body, PATIENCE)
    assert status < 300, (status, text[:300])
    return json.loads(text or "null")


def status_of_head(broker: Leveret, line: bytes, headers: bytes) -> int:
    with socket.create_connection(("127.0.0.1", broker.http_port), PATIENCE) as stream:
        stream.sendall(line + b" HTTP/1.1\r\n" + headers + b"\r\n")
        return int(stream.recv(12)[9:])


def rests_at(broker: Leveret, **expected: int) -> None:
    def counts() -> dict[str, int]:
        queue = api(broker, "GET", "queues/%2F/orders")
        return {name: queue[name] for name in expected}

    eventually(counts, expected, patience=60)
    time.sleep(0.5)
    assert counts() == expected


def define(broker: Leveret, kind: str, items: Iterable[dict[str, Any]], step: int = 100_000) -> None:
    rest = iter(items)
    while part := list(islice(rest, step)):
        api(broker, "POST", "definitions", {kind: part})


def count_up(
    broker: Leveret, kind: str, room: int, item: Callable[[str], dict[str, Any]], step: int = 100_000
) -> None:
    define(broker, kind, (item(str(number)) for number in range(room)), step)
    status, text = broker.request("POST", "/api/definitions", {kind: [item("one more")]}, PATIENCE)
    assert status == 400 and "limit" in text, (status, text)


def queue(name: str, **more: object) -> dict[str, Any]:
    return {"vhost": "/", "name": name, "durable": True, **more}


def exchange(name: str, **more: object) -> dict[str, Any]:
    return queue(name, type="fanout", **more)


def binding(source: str, kind: str, destination: str, key: str = "") -> dict[str, Any]:
    return {
        "vhost": "/",
        "source": source,
        "destination_type": kind,
        "destination": destination,
        "routing_key": key,
    }


@capped(64, 5)
def channels(broker: Leveret) -> None:
    connection = Broker(broker.url).connect()
    for number in range(1, 2048):
        connection.channel(number)
    with connection.refuses(530, "channel.open"):
        connection.channel(2048)


@capped(192, 20)
def consumers(broker: Leveret) -> None:
    channel = fill(broker, 0)
    consume = method_frame(1, "basic.consume", queue="orders", nowait=True)
    pour(channel, consume, 64 * MIB // 512)
    with channel.connection.refuses(530, "basic.consume"):
        pour(channel, consume, 1)
    rests_at(broker, consumers=0)


@capped(640, 20)
def transaction_of_small_messages(broker: Leveret) -> None:
    channel = fill(broker, 0)
    channel.call("tx.select")
    # A message takes its body, 8 bytes, its key and 2 bytes of properties, and then the charges.
    publish = b"".join(channel.content_frames("", "orders", bytes(512 - 16 - 192 - 64)))
    pour(channel, publish, 256 * MIB // 512)
    pour(channel, method_frame(1, "tx.commit"), 1)
    rests_at(broker, messages_ready=256 * MIB // 512)
    with channel.connection.refuses(506, "basic.publish"):
        pour(channel, publish, 256 * MIB // 512 + 1)


@capped(384, 10)
def half_received_messages(broker: Leveret) -> None:
    first = connect(broker)

    def begin(size: int) -> None:
        frames = first.connection.channel().content_frames("", "nowhere", bytes(size))
        pour(first, b"".join(frames[:-1]), 1)

    for _ in range(16):
        begin(16 * MIB)
    with first.connection.refuses(506, ...):
        begin(MIB)


@capped(256, 30)
def unacknowledged_gets(broker: Leveret) -> None:
    channel = fill(broker, UNACKNOWLEDGED + 1)
    get = method_frame(1, "basic.get", queue="orders")
    answer_bytes = len(method_frame(1, "basic.get-ok", routing_key="orders")) + 22
    for _ in range(UNACKNOWLEDGED // 5000):
        channel.connection.write(get * 5000)
        discard(channel, answer_bytes * 5000)
    with channel.refuses(406, "basic.get"):
        channel.get("orders")
    rests_at(broker, messages_ready=UNACKNOWLEDGED + 1)


def take_all_that_may_be_held(channel: Channel) -> None:
    channel.send("basic.consume", queue="orders", consumer_tag="c", nowait=True)
    delivery_bytes = len(method_frame(1, "basic.deliver", consumer_tag="c", routing_key="orders")) + 22
    discard(channel, delivery_bytes * UNACKNOWLEDGED)


@capped(128, 10)
def unacknowledged_deliveries(broker: Leveret) -> None:
    channel = fill(broker, UNACKNOWLEDGED + 1)
    take_all_that_may_be_held(channel)
    rests_at(broker, messages_ready=1, messages_unacknowledged=UNACKNOWLEDGED)
    channel.send("basic.ack", delivery_tag=1)
    channel.delivery()


@capped(256, 20)
def retry_pauses(broker: Leveret) -> None:
    channel = fill(broker, UNACKNOWLEDGED + 2, arguments={"x-delayed-retry-min": 3_600_000})
    take_all_that_may_be_held(channel)
    channel.cancel("c")
    channel.send("basic.nack", delivery_tag=UNACKNOWLEDGED - 1, multiple=True, requeue=True)
    rests_at(broker, messages_delayed=UNACKNOWLEDGED - 1)
    assert channel.get("orders", no_ack=True)
    channel.send("basic.reject", delivery_tag=UNACKNOWLEDGED, requeue=True)
    channel.consume("orders")
    rests_at(broker, messages_delayed=UNACKNOWLEDGED, messages_ready=1)


@capped(256, 10)
def unread_direct_replies(broker: Leveret) -> None:
    server, caller = fill(broker, 0), connect(broker)
    caller.consume("amq.rabbitmq.reply-to", no_ack=True)
    caller.put("orders", "", reply_to="amq.rabbitmq.reply-to")
    address = server.wait_get("orders", no_ack=True).properties["reply_to"]
    # The sockets hold a few MiB more.
    for sent, least, most in ((63, 63, 63), (1000, 64, 100)):
        pour(server, b"".join(server.content_frames("", address, bytes(MIB))), sent)
        pour(caller, method_frame(1, "basic.cancel", consumer_tag="none", nowait=True), 1)
        assert least <= len(caller.inbox) <= most, len(caller.inbox)
        caller.inbox.clear()


@capped(512, 20)
def http_gets(broker: Leveret) -> None:
    request = {"count": 60_000, "ackmode": "ack_requeue_false", "encoding": "auto"}
    for body, most in ((b"", 50_000), (b"x" * MIB, 64)):
        channel = fill(broker, most + 1, body)
        assert len(api(broker, "POST", "queues/%2F/orders/get", request)) == most
        assert channel.call("queue.purge", queue="orders").message_count == 1


@capped(512, 20)
def http_upload(broker: Leveret) -> None:
    api(broker, "POST", "definitions", b'{"queues": []}'.ljust(128 * MIB))
    # The refusal comes before the body, so none is sent.
    headers = b"Authorization: Basic %s\r\nContent-Length: %d\r\n" % (
        b64encode(b"guest:guest"),
        128 * MIB + 1,
    )
    assert status_of_head(broker, b"POST /api/definitions", headers) == 400


@capped(64, 5)
def http_heads(broker: Leveret) -> None:
    status = partial(status_of_head, broker, b"GET /healthz")
    assert [status(b"X: x\r\n" * count) for count in (100, 101)] == [200, 431]
    # Past the limit, a head that arrives in one read may still pass.
    assert [status(b"X: %s\r\n" % (b"x" * size)) for size in (407 << 10, 900 << 10)] == [200, 431]


@capped(2048, 60)
def vhosts(broker: Leveret) -> None:
    count_up(broker, "vhosts", 100_000 - 1, lambda name: {"name": name})


@capped(256, 20)
def users(broker: Leveret) -> None:
    count_up(broker, "users", 100_000 - 1, lambda name: {"name": name, "password_hash": "", "tags": ""})


@capped(3072, 90)
def queues(broker: Leveret) -> None:
    count_up(broker, "queues", 1_000_000, queue)


@capped(3072, 90)
def exchanges(broker: Leveret) -> None:
    count_up(broker, "exchanges", 1_000_000 - 7, exchange)


@capped(4096, 240)
def bindings(broker: Leveret) -> None:
    fill(broker, 0)
    count_up(broker, "bindings", 5_000_000, lambda key: binding("amq.direct", "queue", "orders", key))


@capped(512, 30)
def policies(broker: Leveret) -> None:
    definition = {"max-length": 1}
    count_up(broker, "policies", 10_000, lambda name: queue(name, pattern=f"^{name}$", definition=definition))


@capped(2048, 60)
def all_arguments(broker: Leveret) -> None:
    arguments = {"x": "x" * (64 * 1024 - 7)}
    count_up(broker, "queues", 512 * 16 - 1, lambda name: queue(name, arguments=arguments), step=500)


@capped(512, 30)
def chain_of_exchanges(broker: Leveret) -> None:
    """It may be very long, so neither routing along it nor its deletion may recurse."""
    channel, length = fill(broker, 0), 100_000
    define(broker, "exchanges", (exchange(str(link), auto_delete=True) for link in range(length + 1)))
    define(broker, "bindings", (binding(str(link), "exchange", str(link + 1)) for link in range(length)))
    channel.bind("orders", str(length))
    channel.publish("0", "")
    rests_at(broker, messages_ready=1)
    for count, status in ((1000, 200), (1001, 400), (length + 1, 400)):
        assert broker.request("POST", f"/api/exchanges/%2F/{length + 1 - count}/explain", {})[0] == status
    api(broker, "DELETE", "queues/%2F/orders")
    assert not channel.has_exchange("0")
