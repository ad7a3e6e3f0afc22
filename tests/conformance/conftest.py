"""Fixtures: the broker named by AMQP_URL, fresh names for each test, and clean-up."""

import os
import uuid
from contextlib import closing, suppress
from urllib.parse import unquote, urlsplit

import pytest

pytest.register_assert_rewrite("wire")

from wire import ChannelClosed, Closed, Connection, SocketClosed

DEFAULT_URL = "amqp://guest:guest@127.0.0.1:5672/%2f"


def pytest_configure(config):
    config.addinivalue_line("markers", "delayed: needs the x-delayed-message exchange type")
    config.addinivalue_line("markers", "quorum: needs quorum queues")
    config.addinivalue_line("markers", "stream: needs stream queues")


def pytest_collection_modifyitems(items):
    for item in items:
        if not item.get_closest_marker("timeout"):
            item.add_marker(pytest.mark.timeout(30))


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


@pytest.fixture
def broker():
    broker = Broker(os.environ.get("AMQP_URL", DEFAULT_URL))
    yield broker
    broker.clean_up()


@pytest.fixture
def conn(broker):
    return broker.connect()


@pytest.fixture
def ch(conn):
    """A channel in confirm mode: when `publish` or `put` returns, routing is over."""
    return conn.channel(confirm=True)


@pytest.fixture
def other(broker):
    """Like `ch`, on a second connection."""
    return broker.connect().channel(confirm=True)


@pytest.fixture
def q(ch):
    """An empty durable queue with no arguments."""
    return ch.queue()
