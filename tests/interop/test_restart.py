"""What must hold after a restart, and what other brokers once got wrong there."""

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


def test_quorum_queues_and_streams_keep_transient_messages(leveret, channel):
    before = channel()
    queues = [before.queue({"x-queue-type": kind}) for kind in ("classic", "quorum", "stream")]
    for queue in queues:
        before.put(queue, "m", delivery_mode=1)
    leveret.crash_and_restart()
    after = channel()
    assert [after.inspect(queue).message_count for queue in queues] == [0, 1, 1]


def test_a_hashed_key_keeps_its_queue_whatever_the_number_of_shards(leveret, channel):
    def spread(ch):
        for key in map(str, range(60)):
            ch.publish(exchange, key, key)
        return [ch.drain(queue) for queue in queues]

    before = channel()
    exchange = before.exchange("x-consistent-hash", durable=True)
    queues = [before.bound_queue(exchange, weight) for weight in "2132"]
    before.unbind(queues[0], exchange, "2")
    before.bind(queues[0], exchange, "2")
    expected = spread(before)
    leveret.shards = 2
    leveret.crash_and_restart()
    assert spread(channel()) == expected
