"""What is known of a run from the steps on which all sides agreed."""

from collections import defaultdict
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

from wire import plain

SETTLEMENTS = ("basic.ack", "basic.nack", "basic.reject")
LIMITS = ("max-length", "max-length-bytes")


@dataclass
class Queue:
    arguments: dict
    #: The channel that asks for its counts.
    probe: str | None
    ready: int = 0
    #: Some of the ready messages may have been delivered before.
    has_returned: bool = False
    #: Its consumers that have had a rival of higher priority for the place of the single active one.
    outranked: set = field(default_factory=set)

    @property
    def kind(self):
        return self.arguments.get("x-queue-type", "classic")

    def has(self, *names):
        return any("x-" + name in self.arguments for name in names)


class Consumer(NamedTuple):
    queue: str
    priority: object
    no_ack: bool
    #: The number of the step that started it.
    since: int


class Held(NamedTuple):
    queue: str
    #: Its consumer, or something unique for a get.
    source: object
    redelivered: bool


@dataclass
class Channel:
    consumers: dict = field(default_factory=dict)
    held: dict = field(default_factory=dict)
    prefetch: int = 0
    shared_prefetch: int = 0
    last_queue: str = ""
    #: The steps of its transaction, and the deliveries that they settle.
    uncommitted: list | None = None
    settled: dict = field(default_factory=dict)
    #: The queues that those steps may have reached, each by its probe.
    reached: set = field(default_factory=set)

    def named(self, queue):
        return without_line_breaks(queue) or self.last_queue


def without_line_breaks(name):
    return name.replace("\r", "").replace("\n", "")


def priority_of(consume):
    priority = plain(consume.get("arguments", {})).get("x-priority", 0)
    return priority if type(priority) is int else repr(priority)


class State:
    def __init__(self, sides, steps):
        self.sides, self.queues, self.channels = sides, {}, defaultdict(Channel)
        self.probe_numbers = count(10)
        self.expects_quorum = "'quorum'" in str([step.arguments for step in steps])

    def consumers_of(self, queue):
        everyone = [each for channel in self.channels.values() for each in channel.consumers.values()]
        return [each for each in everyone if each.queue == queue]

    def unseen_hops(self):
        """How many queues a dead letter may pass while no count changes, since they shed what they take."""
        queues = self.queues.values()
        if not any(each.has(*LIMITS) or each.arguments.get("x-message-ttl") == 0 for each in queues):
            return 0
        sources = sum(each.has("dead-letter-exchange") for each in queues)
        return sources and sources + any(each.kind == "quorum" for each in queues)

    def pick(self, step):
        """The delivery that a settlement names."""
        held = sorted(self.channels[step.channel].held)
        return held[step.arguments["pick"] % len(held)] if held and "pick" in step.arguments else None

    def covered(self, step, side):
        """The deliveries that a step settles."""
        held, tags, pick = self.channels[step.channel].held, side.tags[step.channel], self.pick(step)
        multiple = step.arguments.get("multiple")
        if step.method == "basic.recover" or (multiple and step.arguments.get("delivery_tag") == 0):
            return list(held)
        return [name for name in held if pick and (name == pick or (multiple and tags[name] < tags[pick]))]

    def foresee(self, step):
        """A queue is watched from the step that may make it."""
        name = without_line_breaks(step.arguments.get("queue") or "$named")
        if step.method == "queue.declare" and not step.arguments.get("passive") and name not in self.queues:
            probe = f"{step.channel[0]}{next(self.probe_numbers)}"
            self.queues[name] = Queue(plain(step.arguments.get("arguments", {})), probe)

    def follow(self, number, step, covered):
        """Takes in the outcome of a step."""
        channel, reference = self.channels[step.channel], self.sides[0]
        queue = channel.named(step.arguments.get("queue", ""))
        before = {each.queue for other in self.channels.values() for each in other.held.values()}
        before |= {each.queue for each in channel.settled.values()}
        if step.channel in reference.channels:
            self.follow_request(number, step, channel, queue)
            self.follow_transaction(step, channel, {name: channel.held.pop(name) for name in covered})
        for (name, strand), events in reference.seen.items():
            self.follow_deliveries(number, step, self.channels[name], strand, events, queue)
        for name, strand in reference.seen:
            if strand.startswith("cancel "):
                self.channels[name].consumers.pop(strand.removeprefix("cancel "), None)

        for name in self.channels.keys() - reference.channels.keys():
            del self.channels[name]
        self.queues = {name: queue for name, queue in self.queues.items() if name in reference.counts}
        may_return = (
            step.arguments.get("requeue") or step.method == "tx.commit" or step.channel not in self.channels
        )
        for name, each in self.queues.items():
            each.ready = reference.counts[name]["message_count"]
            each.has_returned = each.ready and (each.has_returned or (may_return and name in before))

    def follow_request(self, number, step, channel, queue):
        arguments = step.arguments
        if step.method == "queue.declare":
            channel.last_queue = queue if arguments["queue"] else "$named"
        if step.method == "basic.consume":
            consumer = Consumer(queue, priority_of(arguments), bool(arguments.get("no_ack")), number)
            channel.consumers[arguments["consumer_tag"]] = consumer
            if queue in self.queues and self.queues[queue].arguments.get("x-single-active-consumer"):
                rivals = [each for each in self.consumers_of(queue) if type(each.priority) is int]
                best = max((each.priority for each in rivals), default=0)
                self.queues[queue].outranked |= {each for each in rivals if each.priority < best}
        if step.method == "basic.cancel":
            channel.consumers.pop(arguments["consumer_tag"], None)
        if step.method == "basic.qos":
            channel.shared_prefetch = arguments["prefetch_count"] * arguments.get("is_global", False)
            channel.prefetch = channel.prefetch if arguments.get("is_global") else arguments["prefetch_count"]

    def follow_deliveries(self, number, step, channel, strand, events, queue):
        consumer = channel.consumers.get(strand.removeprefix("consumer "))
        for index, event in enumerate(events):
            if consumer and not consumer.no_ack:
                channel.held[number, strand, index] = Held(consumer.queue, consumer, event["redelivered"])
            elif strand == "replies" and event["name"] == "basic.get-ok" and not step.arguments.get("no_ack"):
                channel.held[number, strand, index] = Held(queue, (number, index), event["redelivered"])

    def follow_transaction(self, step, channel, settled):
        if channel.uncommitted is None:
            channel.uncommitted = [] if step.method == "tx.select" else None
        elif step.method in ("tx.commit", "tx.rollback"):
            channel.held |= channel.settled if step.method == "tx.rollback" else {}
            channel.uncommitted, channel.settled, channel.reached = [], {}, set()
        elif step.method in (*SETTLEMENTS, "basic.publish"):
            channel.uncommitted.append(step)
            channel.settled |= settled
            channel.reached |= {queue.probe for queue in self.queues.values()}
