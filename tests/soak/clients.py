"""The applications. Each is a function that works through one connection's life, and is then called again."""

import http.client
import itertools
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from random import Random
from typing import Any

from flows import MIB, Flow, Sink
from ledger import Ledger
from rig import Rig, Unavailable
from wire import Broker, Channel, Closed, Connection, Method, SocketClosed

PAUSE = 0.25
REPLY_TO = "amq.rabbitmq.reply-to"
#: A stopping broker, and a change that a full disk cannot store.
EXPECTED_CODES = (320, 506)
SESSIONS = itertools.count()


class Crowd:
    """The threads of one round."""

    def __init__(self, rig: Rig, ledger: Ledger, random: Random, batch: int) -> None:
        self.rig, self.ledger, self.random, self.batch = rig, ledger, random, batch
        #: First nothing new is published, and then everybody leaves.
        self.draining, self.ending = threading.Event(), threading.Event()
        self.threads: list[threading.Thread] = []

    def employ(self, until: threading.Event, work: Callable[..., None], *arguments: object) -> None:
        random = Random(self.random.random())

        def repeat() -> None:
            while not until.is_set():
                try:
                    work(self, random, *arguments)
                except Exception as error:  # noqa: BLE001
                    self.judge(error)
                until.wait(PAUSE)

        self.threads.append(threading.Thread(target=repeat, daemon=True))
        self.threads[-1].start()

    def judge(self, error: Exception) -> None:
        if isinstance(error, AssertionError) and " arrived; unread" in str(error):
            self.ledger.count("clients that gave up waiting")
        elif (
            isinstance(error, (OSError, SocketClosed, Unavailable, http.client.HTTPException))
            or isinstance(error, LookupError)
            and "the broker is stopping" in str(error)
        ):
            self.ledger.count("failed connections")
        elif not (isinstance(error, Closed) and error.method.reply_code in EXPECTED_CODES):
            self.ledger.fault("".join(traceback.format_exception(error)))

    @contextmanager
    def channel(self, confirm: bool = False) -> Iterator[Channel]:
        """The connection ends without a goodbye, unless the caller says one."""
        connection = Connection(Broker(self.rig.url))
        try:
            channel = connection.handshake().channel(confirm=confirm)
            self.ledger.count("connections")
            yield channel
        finally:
            connection.drop()


def life(random: Random, until: threading.Event, longest: float = 20) -> Iterator[None]:
    deadline = time.monotonic() + random.uniform(0, longest)
    while time.monotonic() < deadline and not until.is_set():
        yield


def compose(crowd: Crowd, random: Random, flow: Flow, channel: Channel, session: int) -> tuple[int, bytes]:
    """A new message's number and frames."""
    size = flow.size or random.randrange(
        random.choices((200, 4096, 200_000, 3 * MIB), (3000, 1000, 20, 1))[0]
    )
    wait_ms = random.randrange(random.choice((100, 3000, 15_000))) if flow.wait else 0
    persistent = random.random() < flow.persistent_share
    destinations = flow.destinations or (flow.name,)
    number, body = crowd.ledger.issue(flow.name, destinations, size, persistent, wait_ms, session)
    frames = channel.content_frames(
        flow.exchange,
        flow.name,
        body,
        delivery_mode=2 if persistent else 1,
        priority=random.randrange(10),
        message_id=str(number),
        headers={"flow": flow.name} | ({"x-delay": wait_ms} if flow.wait == "x-delay" else {}),
        expiration=str(wait_ms) if flow.wait == "expiration" else None,
    )
    return number, b"".join(frames)


def publish(crowd: Crowd, random: Random, flow: Flow) -> None:
    session, answered, copies = next(SESSIONS), 0, 1 + flow.sends_twice
    with crowd.channel(confirm=not flow.transactional) as channel:
        if flow.transactional:
            channel.call("tx.select")
        for _ in life(random, crowd.draining):
            batch = [compose(crowd, random, flow, channel, session) for _ in range(crowd.batch)]
            channel.connection.write(b"".join(frames for _, frames in batch) * copies)
            if random.random() < 0.005:
                return
            unanswered = [number for number, _ in batch] * copies
            if flow.transactional:
                commits = random.random() < 0.8
                channel.call("tx.commit" if commits else "tx.rollback")
                while unanswered:
                    crowd.ledger.answer(unanswered.pop(), commits)
            while unanswered:
                answer = channel.expect("basic.ack", "basic.nack")
                assert answer.delivery_tag == answered + 1 or answer.multiple, answer
                while answered < answer.delivery_tag:
                    crowd.ledger.answer(unanswered.pop(0), answer.name == "basic.ack")
                    answered += 1
            time.sleep(random.uniform(0, 2 * PAUSE))
        channel.connection.close()


def consume(crowd: Crowd, random: Random, sink: Sink) -> None:
    ledger, destination = crowd.ledger, sink.destination or sink.queue
    crowd.draining.wait(random.uniform(0, sink.absence))
    acknowledged: list[int] = []
    # One that stays unacknowledged among settled neighbours makes the store rewrite its file.
    held: list[Method] = []
    with crowd.channel() as channel:
        channel.qos(random.choice((20, 200, 2000)))
        if sink.transactional:
            channel.call("tx.select")
        channel.consume(sink.queue, sink.arguments)
        for _ in life(random, crowd.ending):
            if not (message := channel.poll(["basic.deliver"], PAUSE)):
                continue
            number, chance = ledger.identify(message.body), random.random()
            if "x-stream-offset" in sink.arguments:
                sink.arguments["x-stream-offset"] = message.headers["x-stream-offset"] + 1
            if chance < sink.requeue_share + sink.reject_share:
                channel.reject(message, requeue=chance < sink.requeue_share)
                continue
            # What we did not get to acknowledge may come back unmarked, as a dead letter or a replay.
            returns_unmarked = bool(sink.destination or sink.reject_share)
            ledger.arrive(number, destination, message.redelivered or returns_unmarked, sink.ordered)
            if chance > 0.998 and len(held) < 10 and not sink.arguments and not crowd.draining.is_set():
                held.append(message)
                continue
            channel.ack(message)
            if sink.transactional:
                channel.call("tx.commit")
            acknowledged.append(number)
            if chance > 0.9995:
                crowd.draining.wait(random.uniform(0, 10))
        if random.random() < 0.5:
            channel.connection.close()
            ledger.settle(acknowledged, destination)


def answer_calls(crowd: Crowd, random: Random) -> None:
    with crowd.channel() as channel:
        channel.consume("calls", no_ack=True)
        for _ in life(random, crowd.ending):
            if request := channel.poll(["basic.deliver"], PAUSE):
                channel.publish("", request.properties["reply_to"], request.body)


def make_calls(crowd: Crowd, random: Random) -> None:
    """A reply may be lost with its server, but it never goes to another caller or comes twice."""
    asked: set[bytes] = set()
    with crowd.channel() as channel:
        channel.consume(REPLY_TO, no_ack=True)
        for _ in life(random, crowd.draining, longest=5):
            asked.add(question := random.randbytes(16))
            channel.publish("", "calls", question, reply_to=REPLY_TO)
            while reply := channel.poll(["basic.deliver"], PAUSE / 4):
                asked.remove(bytes(reply.body))
                with crowd.ledger.lock:
                    crowd.ledger.arrivals["replies"] += 1


def stall(crowd: Crowd, random: Random) -> None:
    """Takes what the socket holds of a queue or the stream, and never reads it."""
    queue = random.choice(("backlog", "quorum", "priority", "stream", "moved"))
    arguments = {"x-stream-offset": "first"} if queue == "stream" else {}
    with crowd.channel() as channel:
        channel.qos(5000)
        channel.send("basic.consume", queue=queue, arguments=arguments)
        # It also stops in the middle of a message.
        channel.connection.write(b"".join(channel.content_frames("", "nowhere", bytes(300_000))[:-1]))
        crowd.draining.wait(random.uniform(0, 15))


def churn(crowd: Crowd, random: Random) -> None:
    """Makes queues and exchanges, which copy live traffic, and leaves them to end in each way that there is."""
    kinds: list[tuple[dict[str, Any], dict[str, bool]]] = [
        ({}, {"exclusive": True, "durable": False}),
        ({}, {"auto_delete": True}),
        ({"x-queue-type": "quorum"}, {}),
        ({"x-max-priority": 5, "x-message-ttl": 200, "x-dead-letter-exchange": "amq.fanout"}, {}),
        ({"x-max-length": 3, "x-message-deduplication": True}, {}),
    ]
    with crowd.channel() as channel:
        for _ in life(random, crowd.draining, longest=3):
            arguments, flags = random.choice(kinds)
            queue = channel.queue({"x-expires": 20_000, **arguments}, **flags)
            channel.bind(queue, "events", random.choice(("#", "copy.*", f"{queue}.#")))
            exchange = channel.exchange(random.choice(("topic", "fanout", "headers")), auto_delete=True)
            channel.bind(queue, exchange, queue)
            other = channel.connection.channel()
            other.consume(queue, no_ack=random.random() < 0.5)
            time.sleep(PAUSE)
            crowd.ledger.count("temporary queues")
            if not flags and random.random() < 0.7:
                channel.call(random.choice(("queue.purge", "queue.delete")), queue=queue)
            if random.random() < 0.5:
                other.close()


def operate(crowd: Crowd, random: Random) -> None:
    """Moves, replays and looks around."""
    api, limit = crowd.rig.api, random.choice((50, 50_000))
    moved = api("POST", "queues/%2F/unmoved/move", {"to": "moved", "limit": limit})
    crowd.ledger.count("moved", moved["count"])
    crowd.ledger.count("replayed", api("POST", "queues/%2F/errors/replay", {"limit": limit})["count"])
    api("POST", "queues/%2F/backlog/peek", {"offset": random.randrange(2000), "truncate": 16})
    api("POST", "exchanges/%2F/later/delayed/list", {"truncate": 16})
    api("GET", random.choice(("overview", "queues", "connections", "channels", "definitions")))
    crowd.rig.request("GET", "/metrics/per-object")
    crowd.draining.wait(random.uniform(0, 8))


def watch(crowd: Crowd, _: Random) -> None:
    """Every shard must answer within the API's 30 s, whatever else is going on."""
    status, text = crowd.rig.request("GET", "/readyz")
    if status != 200 and "does not answer" in text:
        crowd.ledger.fault(f"process {crowd.rig.process.pid} hangs: {text}")
    crowd.ending.wait(1)


def shed(queue: str, **limits: object) -> dict[str, object]:
    """A policy under which a queue passes messages on to its twin, and so loses none."""
    definition: dict[str, object] = {"dead-letter-exchange": "", "dead-letter-routing-key": f"{queue}.dead"}
    definition |= {name.replace("_", "-"): value for name, value in limits.items()}
    return {"pattern": f"^{queue}$", "definition": definition}


def change_policies(crowd: Crowd, random: Random) -> None:
    policy = random.choice(
        (
            shed("limited"),
            shed("limited", max_length=random.randrange(100)),
            shed("limited", max_length=random.randrange(100), overflow="reject-publish"),
            shed("limited", message_ttl=random.randrange(2000)),
        )
    )
    crowd.rig.api("PUT", "policies/%2F/limited", policy)
    crowd.rig.api(
        "PUT", "policies/%2F/backlog", shed("backlog", message_ttl=random.randrange(10_000, 300_000))
    )
    crowd.ledger.count("policy changes", 2)
    crowd.draining.wait(random.uniform(0, 6))
