"""Each scenario has a broker of its own, which it may kill."""

import pika
import pytest
from leveret import Leveret


@pytest.fixture
def leveret():
    with Leveret(shards=3) as broker:
        yield broker


@pytest.fixture
def connect(leveret):
    """Opens a pika channel on a new connection."""
    return lambda: pika.BlockingConnection(pika.URLParameters(leveret.url)).channel()
