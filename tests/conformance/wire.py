"""A small AMQP 0-9-1 client that hides nothing.

Ordinary clients drop the field types of tables, the class and method ids of
errors and the order of frames. This one keeps them, and can write bad frames.
"""

import socket
import struct
import time
import uuid
from collections import namedtuple
from contextlib import closing, contextmanager, suppress
from urllib.parse import unquote, urlsplit

PATIENCE = 5.0  # longest wait, in seconds, for something that must happen
QUIET = 0.1  # how long something that must not happen is watched for

PROTOCOL_HEADER = b"AMQP\x00\x00\x09\x01"
METHOD, HEADER, BODY, HEARTBEAT = 1, 2, 3, 8

REPLY_NAMES = {
    403: "ACCESS_REFUSED",
    404: "NOT_FOUND",
    405: "RESOURCE_LOCKED",
    406: "PRECONDITION_FAILED",
    501: "FRAME_ERROR",
    504: "CHANNEL_ERROR",
    505: "UNEXPECTED_FRAME",
    506: "RESOURCE_ERROR",
    530: "NOT_ALLOWED",
    540: "NOT_IMPLEMENTED",
}

CAPABILITIES = {"authentication_failure_close": True, "consumer_cancel_notify": True}

# ---------------------------------------------------------------- field tables

#: A table value with its type tag: Field("l", 1) is a signed 64-bit one.
Field = namedtuple("Field", "type value")

_NUMBERS = {
    "t": "?",
    "b": "b",
    "B": "B",
    "s": "h",
    "u": "H",
    "I": "i",
    "i": "I",
    "l": "q",
    "f": "f",
    "d": "d",
    "T": "Q",
}
_DEFAULT_TAGS = {bool: "t", float: "d", str: "S", bytes: "x", list: "A", dict: "F", type(None): "V"}


def typed(value):
    """Tags a Python value, and everything inside it, the way the Java client would."""
    if isinstance(value, Field):
        return value
    if type(value) is int:
        return Field("I" if -(2**31) <= value < 2**31 else "l", value)
    if isinstance(value, dict):
        return Field("F", {key: typed(item) for key, item in value.items()})
    if isinstance(value, list):
        return Field("A", [typed(item) for item in value])
    return Field(_DEFAULT_TAGS[type(value)], value)


def plain(value):
    """Strips the type tags."""
    if isinstance(value, Field):
        return plain(value.value)
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [plain(item) for item in value]
    return value


def _bytes(data):
    return data.encode() if isinstance(data, str) else data


def _sized(prefix, data):
    return struct.pack(prefix, len(_bytes(data))) + _bytes(data)


def encode_field(value):
    tag, value = typed(value)
    if tag in _NUMBERS:
        data = struct.pack(">" + _NUMBERS[tag], value)
    elif tag == "D":
        data = struct.pack(">BI", *value)
    elif tag == "A":
        data = _sized(">I", b"".join(map(encode_field, value)))
    elif tag == "F":
        data = _sized(">I", encode_entries(value))
    elif tag == "V":
        data = b""
    else:
        data = _sized(">I", value)
    return tag.encode() + data


def encode_entries(table):
    return b"".join(_sized(">B", key) + encode_field(value) for key, value in table.items())


_WIDTHS = {"octet": ">B", "short": ">H", "long": ">I", "longlong": ">Q"}


def _encode(kind, value):
    if kind == "str":
        return _sized(">B", value or "")
    if kind == "blob":
        return _sized(">I", value or "")
    if kind == "table":
        return _sized(">I", encode_entries(value or {}))
    return struct.pack(_WIDTHS[kind], value or 0)


class _Reader:
    def __init__(self, data):
        self.data, self.at = data, 0

    def more(self):
        return self.at < len(self.data)

    def unpack(self, layout):
        values = struct.unpack_from(layout, self.data, self.at)
        self.at += struct.calcsize(layout)
        return values if len(values) > 1 else values[0]

    def sized(self, prefix):
        return self.unpack(f"{self.unpack(prefix)}s")

    def field(self):
        tag = self.unpack("c").decode()
        if tag in _NUMBERS:
            return Field(tag, self.unpack(">" + _NUMBERS[tag]))
        if tag == "A":
            inner, items = _Reader(self.sized(">I")), []
            while inner.more():
                items.append(inner.field())
            return Field(tag, items)
        readers = {
            "D": lambda: self.unpack(">BI"),
            "F": lambda: self.read("table"),
            "S": lambda: self.sized(">I").decode(),
            "x": lambda: self.sized(">I"),
            "V": lambda: None,
        }
        return Field(tag, readers[tag]())

    def read(self, kind):
        if kind in ("str", "blob"):
            return self.sized(">B" if kind == "str" else ">I").decode()
        if kind == "table":
            inner, table = _Reader(self.sized(">I")), {}
            while inner.more():
                key = inner.read("str")
                assert key not in table, f"a table holds {key!r} twice"
                table[key] = inner.field()
            return table
        return self.unpack(_WIDTHS[kind])


# ---------------------------------------------------------- methods and frames

# Class id, method id, name, arguments. An argument with no kind is a bit.
_METHODS = """
10 10 connection.start major:octet minor:octet server_properties:table mechanisms:blob locales:blob
10 11 connection.start-ok client_properties:table mechanism:str response:blob locale:str
10 30 connection.tune channel_max:short frame_max:long heartbeat:short
10 31 connection.tune-ok channel_max:short frame_max:long heartbeat:short
10 40 connection.open vhost:str _:str insist
10 41 connection.open-ok _:str
10 50 connection.close reply_code:short reply_text:str class_id:short method_id:short
10 51 connection.close-ok
10 70 connection.update-secret new_secret:blob reason:str
10 71 connection.update-secret-ok
20 10 channel.open _:str
20 11 channel.open-ok _:blob
20 20 channel.flow active
20 21 channel.flow-ok active
20 40 channel.close reply_code:short reply_text:str class_id:short method_id:short
20 41 channel.close-ok
40 10 exchange.declare _:short exchange:str type:str passive durable auto_delete internal nowait arguments:table
40 11 exchange.declare-ok
40 20 exchange.delete _:short exchange:str if_unused nowait
40 21 exchange.delete-ok
40 30 exchange.bind _:short destination:str source:str routing_key:str nowait arguments:table
40 31 exchange.bind-ok
40 40 exchange.unbind _:short destination:str source:str routing_key:str nowait arguments:table
40 51 exchange.unbind-ok
50 10 queue.declare _:short queue:str passive durable exclusive auto_delete nowait arguments:table
50 11 queue.declare-ok queue:str message_count:long consumer_count:long
50 20 queue.bind _:short queue:str exchange:str routing_key:str nowait arguments:table
50 21 queue.bind-ok
50 30 queue.purge _:short queue:str nowait
50 31 queue.purge-ok message_count:long
50 40 queue.delete _:short queue:str if_unused if_empty nowait
50 41 queue.delete-ok message_count:long
50 50 queue.unbind _:short queue:str exchange:str routing_key:str arguments:table
50 51 queue.unbind-ok
60 10 basic.qos prefetch_size:long prefetch_count:short is_global
60 11 basic.qos-ok
60 20 basic.consume _:short queue:str consumer_tag:str no_local no_ack exclusive nowait arguments:table
60 21 basic.consume-ok consumer_tag:str
60 30 basic.cancel consumer_tag:str nowait
60 31 basic.cancel-ok consumer_tag:str
60 40 basic.publish _:short exchange:str routing_key:str mandatory immediate
60 50 basic.return reply_code:short reply_text:str exchange:str routing_key:str
60 60 basic.deliver consumer_tag:str delivery_tag:longlong redelivered exchange:str routing_key:str
60 70 basic.get _:short queue:str no_ack
60 71 basic.get-ok delivery_tag:longlong redelivered exchange:str routing_key:str message_count:long
60 72 basic.get-empty _:str
60 80 basic.ack delivery_tag:longlong multiple
60 90 basic.reject delivery_tag:longlong requeue
60 110 basic.recover requeue
60 111 basic.recover-ok
60 120 basic.nack delivery_tag:longlong multiple requeue
85 10 confirm.select nowait
85 11 confirm.select-ok
90 10 tx.select
90 11 tx.select-ok
90 20 tx.commit
90 21 tx.commit-ok
90 30 tx.rollback
90 31 tx.rollback-ok
"""

_PROPERTIES = """content_type:str content_encoding:str headers:table delivery_mode:octet
priority:octet correlation_id:str reply_to:str expiration:str message_id:str
timestamp:longlong type:str user_id:str app_id:str cluster_id:str"""


def _layout(words):
    return {name: kind or "bit" for name, _, kind in (word.partition(":") for word in words)}


_ROWS = [line.split() for line in _METHODS.strip().splitlines()]
IDS = {row[2]: (int(row[0]), int(row[1])) for row in _ROWS}
_NAMES = {ids: name for name, ids in IDS.items()}
_ARGUMENTS = {row[2]: _layout(row[3:]) for row in _ROWS}
_PROPERTY_KINDS = _layout(_PROPERTIES.split())


def frame(kind, channel, payload, end=b"\xce"):
    return struct.pack(">BHI", kind, channel, len(payload)) + payload + end


def method_frame(channel, name, **arguments):
    """Arguments left out are zero, false or empty."""
    assert set(arguments) <= set(_ARGUMENTS[name]), f"unknown argument for {name}"
    payload, bit = bytearray(struct.pack(">HH", *IDS[name])), 0
    for key, kind in _ARGUMENTS[name].items():
        if kind == "bit":
            if bit == 0:
                payload.append(0)
            payload[-1] |= bool(arguments.get(key)) << bit
            bit += 1
        else:
            payload += _encode(kind, arguments.get(key))
            bit = 0
    return frame(METHOD, channel, bytes(payload))


def header_frame(channel, body_size, **properties):
    assert set(properties) <= set(_PROPERTY_KINDS), "unknown property"
    flags, data = 0, b""
    for index, (key, kind) in enumerate(_PROPERTY_KINDS.items()):
        if properties.get(key) is not None:
            flags |= 0x8000 >> index
            data += _encode(kind, properties[key])
    return frame(HEADER, channel, struct.pack(">HHQH", 60, 0, body_size, flags) + data)


class Method:
    """A method from the broker; its arguments are attributes.

    One with content also has `body`, `text`, `properties` (those present, bar the
    headers), `fields` (the headers with their types) and `headers` (without).
    """

    def __init__(self, payload):
        reader, bit = _Reader(payload), 0
        self.name = _NAMES[reader.unpack(">HH")]
        for key, kind in _ARGUMENTS[self.name].items():
            if kind == "bit":
                if bit == 0:
                    bits = reader.read("octet")
                setattr(self, key, bool(bits >> bit & 1))
                bit += 1
            else:
                setattr(self, key, reader.read(kind))
                bit = 0
        assert not reader.more(), f"{self.name} has trailing bytes"

    def read_header(self, payload):
        reader = _Reader(payload)
        class_id, weight, self.body_size, flags = reader.unpack(">HHQH")
        assert (class_id, weight) == (60, 0)
        self.properties = {
            key: reader.read(kind)
            for index, (key, kind) in enumerate(_PROPERTY_KINDS.items())
            if flags & 0x8000 >> index
        }
        assert not reader.more(), "a content header has trailing bytes"
        self.fields = self.properties.pop("headers", {})
        self.headers = plain(self.fields)
        self.body = bytearray()

    @property
    def text(self):
        return self.body.decode()

    def __repr__(self):
        return repr(vars(self))[:600]


def texts(messages):
    return [message.text for message in messages]


# -------------------------------------------------------------------- failures


class Closed(Exception):
    """The broker sent a close method."""

    def __init__(self, method):
        super().__init__(f"{method.reply_code} {method.reply_text}")
        self.method = method


class ChannelClosed(Closed):
    pass


class ConnectionClosed(Closed):
    pass


class SocketClosed(Exception):
    """The broker hung up."""


@contextmanager
def _closed_with(kind, code, culprit, phrase):
    __tracebackhide__ = True
    try:
        yield
    except kind as error:
        close = error.method
    else:
        raise AssertionError(f"expected {kind.__name__} with code {code}, but nothing failed")
    assert close.reply_code == code, close
    assert close.reply_text.startswith(REPLY_NAMES[code]), close
    assert phrase in close.reply_text, close
    if culprit is not ...:
        assert (close.class_id, close.method_id) == (IDS[culprit] if culprit else (0, 0)), close


def eventually(probe, expected=True, patience=PATIENCE):
    """Polls until `probe()` equals `expected`."""
    __tracebackhide__ = True
    deadline = time.monotonic() + patience
    while (seen := probe()) != expected:
        assert time.monotonic() < deadline, f"still {seen!r}, expected {expected!r}"
        time.sleep(0.01)


class Stopwatch:
    def __init__(self):
        self.started = time.monotonic()

    @property
    def ms(self):
        return (time.monotonic() - self.started) * 1000

    def sleep_until(self, ms):
        time.sleep(max(0, ms - self.ms) / 1000)


# ---------------------------------------------------- connections and channels


class _Endpoint:
    """What a channel shares with channel 0. `inbox` holds unread methods in wire order."""

    def send(self, name, **arguments):
        self.connection.write(method_frame(self.number, name, **arguments))

    def call(self, name, **arguments):
        """Sends a method and returns its reply."""
        self.send(name, **arguments)
        return self.expect(name + "-ok", name + "-empty")

    def poll(self, names, patience):
        deadline = time.monotonic() + patience
        while True:
            for method in self.inbox:
                if not names or method.name in names:
                    self.inbox.remove(method)
                    return method
            if self.error:
                raise self.error
            if not self.connection.pump(deadline):
                return None

    def expect(self, *names, patience=PATIENCE):
        """Returns the oldest unread method with one of these names (any, if none is given)."""
        method = self.poll(names, patience)
        assert method, f"no {' or '.join(names) or 'method'} arrived; unread: {self.inbox}"
        return method


class Connection(_Endpoint):
    number = 0

    def __init__(self, broker):
        self.broker, self.connection = broker, self
        self.socket = socket.create_connection((broker.host, broker.port), PATIENCE)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.buffer, self.inbox, self.channels = bytearray(), [], {}
        self.error, self.is_open, self.heartbeats, self.frame_max = None, False, 0, 131072

    def greet(self):
        self.write(PROTOCOL_HEADER)
        return self.expect("connection.start")

    def log_in(self, mechanism="PLAIN", response=None, capabilities=CAPABILITIES):
        self.send(
            "connection.start-ok",
            client_properties={"capabilities": capabilities},
            mechanism=mechanism,
            response=response or f"\0{self.broker.user}\0{self.broker.password}",
            locale="en_US",
        )
        return self.expect("connection.tune")

    def handshake(self, vhost=None, channel_max=None, frame_max=None, heartbeat=0, **login):
        self.start = self.greet()
        self.tune = self.log_in(**login)
        self.frame_max = frame_max or self.tune.frame_max
        self.send(
            "connection.tune-ok",
            channel_max=channel_max or self.tune.channel_max,
            frame_max=self.frame_max,
            heartbeat=heartbeat,
        )
        self.call("connection.open", vhost=vhost or self.broker.vhost)
        self.is_open = True
        return self

    def channel(self, number=None, confirm=False):
        channel = Channel(self, number or max(self.channels, default=0) + 1)
        channel.open(confirm)
        return channel

    def write(self, data):
        self.socket.settimeout(PATIENCE)
        try:
            self.socket.sendall(data)
        except (BrokenPipeError, ConnectionResetError):
            pass  # the next read reports why

    def _fill(self, size, deadline):
        while len(self.buffer) < size:
            self.socket.settimeout(max(deadline - time.monotonic(), 0.001))
            try:
                data = self.socket.recv(1 << 16)
            except TimeoutError:
                return False
            except ConnectionResetError:
                data = b""
            if not data:
                self.is_open = False
                raise SocketClosed()
            self.buffer += data
        return True

    def pump(self, deadline):
        """Reads one frame and files it; false if none came in time."""
        if not self._fill(7, deadline):
            return False
        kind, number, size = struct.unpack_from(">BHI", self.buffer)
        assert size + 8 <= self.frame_max, f"a frame of {size + 8} bytes exceeds frame_max"
        if not self._fill(size + 8, deadline):
            return False
        assert self.buffer[size + 7] == 0xCE, "bad frame end"
        payload = bytes(self.buffer[7 : size + 7])
        del self.buffer[: size + 8]
        if kind == HEARTBEAT:
            assert (number, payload) == (0, b"")
            self.heartbeats += 1
        elif number:
            self.channels[number].receive(kind, payload)
        elif (method := Method(payload)).name == "connection.close":
            self.is_open, self.error = False, ConnectionClosed(method)
            self.send("connection.close-ok")
            raise self.error
        else:
            self.inbox.append(method)
        return True

    def rest(self):
        """Waits for the broker to hang up, and returns the bytes that came before."""
        try:
            self._fill(float("inf"), time.monotonic() + PATIENCE)
        except SocketClosed:
            return bytes(self.buffer)
        raise AssertionError("the broker kept the socket open")

    @contextmanager
    def refuses(self, code, culprit, phrase=""):
        """The block must end the connection with this code, blaming the method `culprit`.

        None stands for class 0, method 0; `...` leaves the ids unchecked.
        """
        __tracebackhide__ = True
        with _closed_with(ConnectionClosed, code, culprit, phrase):
            yield
            self.poll(["connection.close"], PATIENCE)

    def close(self):
        try:
            if self.is_open:
                self.call("connection.close", reply_code=200)
        finally:
            self.drop()

    def drop(self):
        """Closes the socket without a goodbye."""
        self.is_open = False
        self.socket.close()


class Channel(_Endpoint):
    def __init__(self, connection, number):
        self.connection, self.number, self.broker = connection, number, connection.broker
        connection.channels[number] = self

    def open(self, confirm=False):
        self.inbox, self.error, self.partial = [], None, None
        self.confirming, self.published, self.answers_close = confirm, 0, True
        self.call("channel.open")
        if confirm:
            self.call("confirm.select")

    def close(self):
        self.call("channel.close", reply_code=200)

    def receive(self, kind, payload):
        if kind == METHOD:
            assert not self.partial, "a method arrived in the middle of a message"
            method = Method(payload)
            if method.name == "channel.close" and self.answers_close and not self.error:
                self.error = ChannelClosed(method)
                self.send("channel.close-ok")
            elif method.name in ("basic.deliver", "basic.get-ok", "basic.return"):
                self.partial = method
            else:
                self.inbox.append(method)
            return
        assert self.partial, "content arrived without a method"
        if kind == HEADER:
            self.partial.read_header(payload)
        else:
            self.partial.body += payload
        if len(self.partial.body) == self.partial.body_size:
            self.inbox.append(self.partial)
            self.partial = None

    @contextmanager
    def refuses(self, code, culprit, phrase=""):
        """The block must close this channel, and only it; the channel is then opened afresh."""
        __tracebackhide__ = True
        with _closed_with(ChannelClosed, code, culprit, phrase):
            yield
            self.poll(["channel.close"], PATIENCE)
        self.open(self.confirming)

    def sync(self):
        """A round trip that changes nothing."""
        self.call("exchange.declare", exchange="amq.direct", passive=True)

    def assert_quiet(self, seconds=QUIET):
        __tracebackhide__ = True
        self.sync()
        method = self.poll([], seconds)
        assert method is None, f"unexpected {method}"

    # Topology

    def queue(self, arguments=None, name=None, durable=True, **flags):
        """Declares a queue, under a fresh name unless one is given, and returns the name."""
        name = self.broker.queue_name() if name is None else name
        reply = self.call("queue.declare", queue=name, durable=durable, arguments=arguments, **flags)
        if not name and not flags.get("exclusive"):
            self.broker.queues.append(reply.queue)
        return reply.queue

    def exchange(self, type="direct", arguments=None, name=None, **flags):
        name = self.broker.exchange_name() if name is None else name
        self.call("exchange.declare", exchange=name, type=type, arguments=arguments, **flags)
        return name

    def bind(self, queue, exchange, key="", arguments=None):
        self.call("queue.bind", queue=queue, exchange=exchange, routing_key=key, arguments=arguments)

    def unbind(self, queue, exchange, key="", arguments=None):
        self.call("queue.unbind", queue=queue, exchange=exchange, routing_key=key, arguments=arguments)

    def bound_queue(self, exchange, key="", arguments=None):
        """A fresh queue with one binding; `arguments` are the binding's."""
        queue = self.queue()
        self.bind(queue, exchange, key, arguments)
        return queue

    def queue_with_dead_letters(self, arguments=None):
        """A queue, and a second one that collects its dead letters through a fanout exchange."""
        exchange = self.exchange("fanout")
        dead = self.bound_queue(exchange)
        return self.queue({"x-dead-letter-exchange": exchange, **(arguments or {})}), dead

    def inspect(self, queue):
        return self.call("queue.declare", queue=queue, passive=True)

    def wait_for_depth(self, queue, ready):
        __tracebackhide__ = True
        eventually(lambda: self.inspect(queue).message_count, ready)

    def _exists(self, name, **arguments):
        probe = self.connection.channel()
        try:
            probe.call(name, passive=True, **arguments)
        except ChannelClosed as error:
            assert error.method.reply_code in (404, 405), error.method
            return error.method.reply_code == 405
        probe.close()
        return True

    def has_queue(self, queue):
        return self._exists("queue.declare", queue=queue)

    def has_exchange(self, exchange):
        return self._exists("exchange.declare", exchange=exchange)

    # Publishing

    def content_frames(self, exchange, key, body="", mandatory=False, immediate=False, **properties):
        body, room = _bytes(body), self.connection.frame_max - 8
        flags = {"mandatory": mandatory, "immediate": immediate}
        return [
            method_frame(self.number, "basic.publish", exchange=exchange, routing_key=key, **flags),
            header_frame(self.number, len(body), **properties),
            *(frame(BODY, self.number, body[at : at + room]) for at in range(0, len(body), room)),
        ]

    def publish_nowait(self, *message, **options):
        self.connection.write(b"".join(self.content_frames(*message, **options)))
        self.published += 1

    def publish(self, *message, **options):
        """Publishes. In confirm mode it waits, and tells whether the answer was an ack."""
        self.publish_nowait(*message, **options)
        if self.confirming:
            answer = self.expect("basic.ack", "basic.nack")
            assert answer.delivery_tag == self.published, answer
            return answer.name == "basic.ack"

    def put(self, queue, *bodies, **options):
        """Publishes each body straight to a queue; none may be refused."""
        for body in bodies:
            assert self.publish("", queue, body, **options) is not False, "publish was nacked"

    # Consuming

    def get(self, queue, no_ack=False):
        reply = self.call("basic.get", queue=queue, no_ack=no_ack)
        return reply if reply.name == "basic.get-ok" else None

    def wait_get(self, queue, no_ack=False, patience=PATIENCE):
        __tracebackhide__ = True
        deadline = time.monotonic() + patience
        while not (message := self.get(queue, no_ack)):
            assert time.monotonic() < deadline, "the queue stayed empty"
            time.sleep(0.01)
        return message

    def drain(self, queue):
        """Empties a queue and returns the bodies in order."""
        return texts(iter(lambda: self.get(queue, no_ack=True), None))

    def qos(self, count, is_global=False):
        self.call("basic.qos", prefetch_count=count, is_global=is_global)

    def consume(self, queue, arguments=None, **flags):
        return self.call("basic.consume", queue=queue, arguments=arguments, **flags).consumer_tag

    def cancel(self, tag):
        return self.call("basic.cancel", consumer_tag=tag)

    def delivery(self, patience=PATIENCE):
        return self.expect("basic.deliver", patience=patience)

    def deliveries(self, count):
        return [self.delivery() for _ in range(count)]

    def ack(self, message, multiple=False):
        self.send("basic.ack", delivery_tag=message.delivery_tag, multiple=multiple)

    def nack(self, message, requeue, multiple=False):
        self.send("basic.nack", delivery_tag=message.delivery_tag, requeue=requeue, multiple=multiple)

    def reject(self, message, requeue):
        self.send("basic.reject", delivery_tag=message.delivery_tag, requeue=requeue)


class Broker:
    """One test's view of the broker: what it opened and which names it used."""

    def __init__(self, url):
        parts = urlsplit(url)
        self.url = url
        self.host, self.port = parts.hostname, parts.port or 5672
        self.user = unquote(parts.username or "guest")
        self.password = unquote(parts.password or "guest")
        self.vhost = unquote(parts.path[1:]) or "/"
        self.connections, self.queues, self.exchanges = [], [], []

    def queue_name(self, label="queue"):
        self.queues.append(f"{label}.{uuid.uuid4().hex[:12]}")
        return self.queues[-1]

    def exchange_name(self, label="exchange"):
        self.exchanges.append(f"{label}.{uuid.uuid4().hex[:12]}")
        return self.exchanges[-1]

    def dial(self):
        """A socket on which nothing has been said yet."""
        self.connections.append(Connection(self))
        return self.connections[-1]

    def connect(self, **options):
        return self.dial().handshake(**options)

    def clean_up(self):
        for connection in self.connections:
            with suppress(Closed, SocketClosed):
                connection.close()
        doomed = [("queue.delete", {"queue": name}) for name in self.queues]
        doomed += [("exchange.delete", {"exchange": name}) for name in self.exchanges]
        if doomed:
            with closing(self.connect()) as connection:
                channel = connection.channel()
                for method, arguments in doomed:
                    try:
                        channel.call(method, **arguments)
                    except ChannelClosed:  # a reserved name, or an exclusive queue on its way out
                        channel.open()
