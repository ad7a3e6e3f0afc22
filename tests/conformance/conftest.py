"""Fixtures: the broker named by AMQP_URL, fresh names for each test, and clean-up."""

import os

import pytest

pytest.register_assert_rewrite("wire")

from wire import Broker

DEFAULT_URL = "amqp://guest:guest@127.0.0.1:5672/%2f"


def pytest_configure(config):
    config.addinivalue_line("markers", "delayed: needs the x-delayed-message exchange type")
    config.addinivalue_line("markers", "quorum: needs quorum queues")
    config.addinivalue_line("markers", "stream: needs stream queues")


def pytest_collection_modifyitems(items):
    for item in items:
        if not item.get_closest_marker("timeout"):
            item.add_marker(pytest.mark.timeout(30))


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
