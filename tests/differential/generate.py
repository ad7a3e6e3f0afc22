"""A seed gives a sequence of steps. Any part of a sequence is a sequence too, so that it can be shrunk."""

import random
from typing import NamedTuple

from wire import Field

#: The letter is the connection.
CHANNELS = ["a1", "a2", "b1"]
#: Each run puts a prefix of its own in the place of `$`. `$named` stands for the last server-named queue.
QUEUES = ["$q0", "$q1", "$q2"]
EXCHANGES = ["$x0", "$x1"]
REPLY_TO = "amq.rabbitmq.reply-to"
#: No lifetime ends while a sequence runs, except for one of zero.
HOUR = 3_600_000

KEYS = ["", "a", "a", "b", "a.b", "a.b.c", "a..c", ".", "*", "#", "é"]
PATTERNS = [*KEYS, "#", "a.*", "*.b", "a.#", "#.c", "*.*", "#.#", "a.*.c", "#.b.#", "*.#"]
VALUES = [1, 1, Field("l", 1), Field("B", 1), 1.0, "1", b"1", "v", True, None, [1], {"k": 1}]
ODD_VALUES: list = [
    -1,
    0,
    1,
    2,
    256,
    2**40,
    Field("b", 3),
    Field("u", 3),
    1.5,
    "1",
    "",
    "lazy",
    True,
    None,
    [],
    {},
]
CHECKED_ARGUMENTS = [
    "x-message-ttl",
    "x-expires",
    "x-max-length",
    "x-max-length-bytes",
    "x-overflow",
    "x-max-priority",
    "x-dead-letter-exchange",
    "x-dead-letter-routing-key",
    "x-single-active-consumer",
    "x-queue-mode",
    "x-queue-version",
    "x-queue-type",
    "x-queue-leader-locator",
    "x-ha-policy",
    "x-max-age",
    "x-max-in-memory-length",
    "x-quorum-initial-group-size",
    "x-stream-max-segment-size-bytes",
    "x-initial-cluster-size",
    "x-unknown",
]


class Step(NamedTuple):
    """An AMQP method and its arguments, and besides:

    - `times` repeats a publish or a get in one write, and `size` pads a body;
    - `pick` chooses among the deliveries that the channel holds, in the place of `delivery_tag`;
    - `connection.drop` closes the socket.
    """

    channel: str
    method: str
    arguments: dict

    def __str__(self):
        return f"{self.channel} {self.method} " + " ".join(f"{k}={v!r}" for k, v in self.arguments.items())


class Generator(random.Random):
    """Each sequence dwells on a few features, since faults hide where two or three of them meet."""

    def sequence(self, length):
        self.kinds = self.choice(
            [["classic"]] * 6 + [["classic", "quorum", "quorum"]] * 2 + [["classic", "stream"]]
        )
        self.mistakes = self.choice([0, 0.02, 0.02, 0.15])
        self.queues = QUEUES[: self.randint(1, 3)]
        self.exchanges = EXCHANGES[: self.randint(0, 2)]
        self.channels = self.sample(CHANNELS, self.randint(1, 3))
        self.richness = self.choice([0.1, 0.3, 0.5])
        self.declarations = {name: self.new_queue(name) for name in self.queues}
        self.declarations |= {name: self.new_exchange(name) for name in self.exchanges}

        start = [("queue.declare", self.declarations[name]) for name in self.queues]
        start += [("exchange.declare", self.declarations[name]) for name in self.exchanges]
        start += [self.bind() for _ in range(2 * len(self.exchanges))]
        steps = [Step(self.channels[0], *step) for step in start]
        for channel in self.channels:
            if mode := self.choice([None, None, "confirm.select", "confirm.select", "tx.select"]):
                steps.append(Step(channel, mode, {}))
            if self.chance(0.6):
                steps.append(Step(channel, *self.qos()))

        weights = {self.publish: 10, self.settle: 8, self.get: 3, self.consume: 3, self.transact: 2}
        extras = [self.qos, self.cancel, self.close, self.declare, self.remove, self.recover, self.call]
        weights |= {make: self.choice([0, 0.5, 2]) for make in extras}
        weights[self.bind] = self.choice([0, 1, 3]) * len(self.exchanges)
        weights[self.blunder] = 20 * self.mistakes
        for make in self.choices(list(weights), list(weights.values()), k=length):
            steps.append(Step(self.choice(self.channels), *make()))
        return steps

    def chance(self, probability):
        return self.random() < probability

    def some(self, probability, **choices):
        """Each name with that probability, and one of its values."""
        return {name: self.choice(values) for name, values in choices.items() if self.chance(probability)}

    def flags(self, probability, *names):
        return {name: True for name in names if self.chance(probability)}

    def queue(self):
        return self.choice(["", "$missing", "$named"] if self.chance(self.mistakes) else self.queues)

    def exchange(self):
        return self.choice(
            ["", "$missing"] if self.chance(self.mistakes) or not self.exchanges else self.exchanges
        )

    def headers(self):
        return {name: self.choice(VALUES) for name in ("h", "k", "x-h") if self.chance(0.4)}

    def new_queue(self, name):
        kind = self.choice(self.kinds)
        if kind == "stream":
            arguments = self.some(0.3, max_age=["7D"], max_length_bytes=[10**9])
        else:
            arguments = self.some(
                self.richness, max_length=[0, 1, 2, 3], single_active_consumer=[True, True, False]
            )
            arguments |= self.some(
                self.richness / 2, max_length_bytes=[4, 10, 50], message_ttl=[0, HOUR], expires=[HOUR]
            )
            if self.chance(self.richness + 0.2):
                arguments |= self.dead_lettering(name)
            # A message that passes both at once may die for either reason.
            if arguments.get("message_ttl") == 0:
                arguments = {name: value for name, value in arguments.items() if "length" not in name}
        if kind == "classic":
            overflows = ["drop-head", "reject-publish", "reject-publish-dlx"]
            arguments |= self.some(self.richness, max_priority=[0, 1, 3, 9], overflow=overflows)
        if kind == "quorum":
            arguments |= self.some(0.5, delivery_limit=[0, 1, 2])
        if kind != "classic" or self.chance(0.1):
            arguments["queue_type"] = kind
        flags = self.flags(0.12 if kind == "classic" else self.mistakes, "exclusive", "auto_delete")
        flags["durable"] = kind != "classic" or self.chance(0.5)
        return {
            "queue": name,
            **flags,
            "arguments": {f"x-{k}".replace("_", "-"): v for k, v in arguments.items()},
        }

    def dead_lettering(self, name):
        """One queue at most feeds another, because dead letters from two arrive in either order."""
        if name == QUEUES[0] and self.exchanges and self.chance(0.5):
            return {"dead_letter_exchange": self.exchange(), **self.some(0.5, dead_letter_routing_key=KEYS)}
        following = self.queues[(self.queues.index(name) + 1) % len(self.queues)]
        return {"dead_letter_exchange": "", "dead_letter_routing_key": following}

    def new_exchange(self, name):
        arguments = {"alternate-exchange": self.exchange()} if self.chance(0.25) else {}
        kind = self.choice(["direct", "fanout", "topic", "topic", "headers"])
        flags = self.flags(0.1, "durable", "auto_delete") | self.flags(0.05, "internal")
        return {"exchange": name, "type": kind, **flags, "arguments": arguments}

    def declare(self):
        name = self.choice(self.queues + self.exchanges)
        method = "queue.declare" if name in self.queues else "exchange.declare"
        return method, self.declarations[name] | self.flags(0.15, "passive", "nowait")

    def bind(self):
        source = self.exchange()
        binding = {"routing_key": self.choice(PATTERNS)}
        if self.declarations.get(source, {}).get("type") == "headers":
            modes = ["all", "any", "all-with-x", "any-with-x"] + ["some", 1] * self.chance(self.mistakes)
            binding = {"arguments": self.headers() | self.some(0.7, **{"x-match": modes})}
        if self.chance(0.2):
            step = "exchange.bind", {"source": source, "destination": self.exchange(), **binding}
        else:
            step = "queue.bind", {"exchange": source, "queue": self.queue(), **binding}
        self.bound = [*getattr(self, "bound", []), step]
        method, arguments = self.choice(self.bound)
        return (method.replace("bind", "unbind"), arguments) if self.chance(0.25) else step

    def remove(self):
        return self.choice(
            [
                ("queue.purge", {"queue": self.queue(), **self.flags(0.1, "nowait")}),
                (
                    "queue.delete",
                    {"queue": self.queue(), **self.flags(0.25, "if_unused", "if_empty", "nowait")},
                ),
                ("exchange.delete", {"exchange": self.exchange(), **self.flags(0.3, "if_unused", "nowait")}),
            ]
        )

    def publish(self):
        direct = not self.exchanges or self.chance(0.4)
        keys = self.queues if direct else KEYS
        message = {"exchange": "" if direct else self.exchange(), "key": self.choice(keys)}
        message |= self.some(
            0.4, times=[2, 3, 5], mandatory=[True], delivery_mode=[1, 2], priority=[0, 1, 2, 5, 200]
        )
        message |= self.some(
            0.06,
            size=[10, 30, 9000],
            expiration=["0", str(HOUR)],
            message_id=["m"],
            correlation_id=["", "c"],
            content_type=["text/plain"],
            content_encoding=["gzip"],
            timestamp=[0, 1_700_000_000],
            type=["t"],
            app_id=["app"],
            reply_to=["r"],
        )
        if self.chance(0.5):
            message["headers"] = self.headers() | self.some(
                0.15, CC=[[self.choice(keys)], []], BCC=[[self.choice(keys), 1]]
            )
        return "basic.publish", message

    def call(self):
        """The parts of a call by direct reply-to. `$reply` is the last address that a request brought."""
        return self.choice(
            [
                ("basic.consume", {"queue": REPLY_TO, "consumer_tag": "replies", "no_ack": True}),
                ("basic.publish", {"exchange": "", "key": self.queue(), "reply_to": REPLY_TO}),
                ("basic.publish", {"exchange": "", "key": "$reply"}),
                ("queue.declare", {"queue": self.choice(["$reply", REPLY_TO]), "passive": True}),
            ]
        )

    def get(self):
        return "basic.get", {"queue": self.queue(), **self.some(0.3, no_ack=[True], times=[2, 3])}

    def consume(self):
        queue, arguments = self.queue(), {"x-priority": self.randint(-2, 3)} if self.chance(0.7) else {}
        if self.declarations.get(queue, {}).get("arguments", {}).get("x-queue-type") == "stream":
            arguments = self.some(0.8, **{"x-stream-offset": ["first", "next", 0, 1, 3, Field("T", 1), "1D"]})
        flags = self.flags(0.15, "no_ack") | self.flags(0.06, "exclusive", "nowait", "no_local")
        return "basic.consume", {
            "queue": queue,
            "consumer_tag": self.choice("cdef"),
            **flags,
            "arguments": arguments,
        }

    def cancel(self):
        return "basic.cancel", {
            "consumer_tag": self.choice([*"cdef", "replies"]),
            **self.flags(0.1, "nowait"),
        }

    def settle(self):
        method = self.choice(["basic.ack", "basic.nack", "basic.reject"])
        flags = self.flags(0.3, "multiple") if method != "basic.reject" else {}
        flags |= self.flags(0.5, "requeue") if method != "basic.ack" else {}
        return method, {"delivery_tag": 0, **flags} if flags.get("multiple") and self.chance(0.2) else {
            "pick": self.randrange(12),
            **flags,
        }

    def qos(self):
        return "basic.qos", {"prefetch_count": self.choice([0, 1, 1, 2, 3]), **self.flags(0.25, "is_global")}

    def recover(self):
        return "basic.recover", {"requeue": True}

    def transact(self):
        return self.choice(["tx.commit", "tx.commit", "tx.rollback"]), {"if_selected": True}

    def close(self):
        return self.choice(["channel.close", "channel.close", "connection.close", "connection.drop"]), {}

    def blunder(self):
        """What a broker may well refuse."""
        queue, odd = self.choice(self.queues), self.choice(ODD_VALUES)
        declared = self.declarations[queue]
        changed = declared["arguments"] | {self.choice(CHECKED_ARGUMENTS): odd}
        name = self.choice(["", "amq.direct", "amq.new", "$x0", "$x\n1"])
        properties = self.choice(
            [{"expiration": text} for text in ("", "-1", "soon", "1.5", " 1", str(2**40))]
            + [{"user_id": "somebody"}, {"headers": {"CC": "a"}}, {"immediate": True}, {"delivery_mode": 3}]
        )
        consumer = {
            self.choice(["x-priority", "x-stream-offset", "x-cancel-on-ha-failover", "x-unknown"]): odd
        }
        return self.choice(
            [
                *[("queue.declare", declared | {"queue": self.choice([queue, "$odd"]), "arguments": changed})]
                * 6,
                (
                    "queue.declare",
                    declared
                    | {
                        flag: not declared.get(flag)
                        for flag in self.flags(0.4, "durable", "exclusive", "auto_delete")
                    },
                ),
                (
                    "queue.declare",
                    declared
                    | {"queue": self.choice(["", "amq.new", "$q\r\n0"]), **self.flags(0.3, "passive")},
                ),
                ("queue.delete", {"queue": "$odd"}),
                ("exchange.declare", self.new_exchange(name) | self.flags(0.3, "passive")),
                (
                    "exchange.declare",
                    {
                        "exchange": "$x1",
                        "type": self.choice(["", "Topic", "direct"]),
                        "arguments": {"alternate-exchange": odd},
                    },
                ),
                ("exchange.delete", {"exchange": name}),
                *[("basic.publish", {"exchange": "", "key": queue, **properties})] * 2,
                (
                    "basic.consume",
                    {
                        "queue": self.choice([queue, queue, REPLY_TO]),
                        "consumer_tag": "c",
                        "arguments": consumer,
                    },
                ),
                (
                    self.choice(["basic.ack", "basic.nack"]),
                    {"delivery_tag": self.choice([0, 999]), **self.flags(0.5, "multiple")},
                ),
                (
                    self.choice(["tx.select", "tx.commit", "tx.rollback", "confirm.select", "basic.recover"]),
                    {},
                ),
                ("channel.flow", self.flags(0.5, "active")),
            ]
        )
