"""What other brokers once got wrong after a restart."""

import pytest
from wire import Broker, texts


@pytest.fixture
def channel(leveret):
    return lambda: Broker(leveret.url).connect().channel(confirm=True)


def test_priorities_hold_between_recovered_messages_and_new_ones(leveret, channel):
    before = channel()
    queue = before.queue({"x-max-priority": 9})
    for body in "0a", "5a":
        before.put(queue, body, priority=int(body[0]), delivery_mode=2)
    leveret.crash_and_restart()
    after = channel()
    for body in "0b", "9a", "5b":
        after.put(queue, body, priority=int(body[0]))
    assert after.drain(queue) == ["9a", "5a", "5b", "0a", "0b"]


def test_what_falls_due_around_a_restart_finds_its_bindings_between_exchanges(leveret, channel):
    before = channel()
    delayed = before.exchange("x-delayed-message", {"x-delayed-type": "fanout"}, durable=True)
    inner = before.exchange("headers", durable=True)
    before.call("exchange.bind", source=delayed, destination=inner)
    target = before.bound_queue(inner, arguments={"kind": "due"})
    expiring = before.queue({"x-dead-letter-exchange": delayed})
    before.put(expiring, "lasting", delivery_mode=2)
    before.put(expiring, "expired", delivery_mode=2, expiration="30", headers={"kind": "due"})
    before.publish(delayed, "", "delayed", headers={"kind": "due", "x-delay": 30})
    leveret.crash_and_restart()
    after, arrived = channel(), set()
    after.exchange("x-delayed-message", {"x-delayed-type": "fanout"}, delayed, durable=True)
    after.consume(target)
    # A move that the kill cut short is made again, so either may come twice.
    while len(arrived) < 2:
        arrived.update(texts([after.delivery()]))
    assert (arrived, after.drain(expiring)) == ({"expired", "delayed"}, ["lasting"])
