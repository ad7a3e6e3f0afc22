"""The rows of docs/compatibility.md that a suite for any broker cannot hold: what differs, and what is absent."""

import pytest
from wire import PROTOCOL_HEADER, Broker, texts

QUORUM = {"x-queue-type": "quorum"}


@pytest.fixture
def ch(leveret):
    return Broker(leveret.url).connect().channel(confirm=True)


def test_what_is_absent_is_refused(ch):
    for kind in "x-local-random", "x-modulus-hash", "x-message-deduplication":
        with ch.refuses(406, "exchange.declare", f"unknown exchange type '{kind}'"):
            ch.exchange(kind)
    for exchange in "amq.rabbitmq.log", "amq.rabbitmq.event":
        with ch.refuses(404, "queue.bind", exchange):
            ch.bound_queue(exchange, "#")
    amqp_1_0, mqtt, stomp = b"AMQP\3\1\0\0", b"\x10\x0c\0\4MQTT\4\2\0\x3c\0\0", b"CONNECT\n\n\0"
    for greeting in amqp_1_0, mqtt, stomp:
        stranger = ch.broker.dial()
        stranger.write(greeting)
        assert stranger.rest() == PROTOCOL_HEADER


def test_messages_requeued_into_a_full_queue_reach_a_waiting_consumer(ch):
    queue = ch.queue({"x-max-length": 1})
    ch.consume(queue)
    ch.put(queue, *"abc")
    ch.nack(ch.deliveries(3)[-1], requeue=True, multiple=True)
    assert texts(ch.deliveries(3)) == list("abc")


def test_a_commit_goes_on_without_a_queue_that_was_deleted(ch):
    gone, kept, transaction = ch.queue(), ch.queue(), ch.connection.channel()
    transaction.call("tx.select")
    transaction.publish("", gone, "m", headers={"CC": [kept]})
    transaction.call("queue.delete", queue=gone)
    transaction.call("tx.commit")
    assert ch.drain(kept) == ["m"]


def test_a_quorum_queue_keeps_its_order_its_exact_limit_and_its_delete_conditions(ch):
    queue = ch.queue({**QUORUM, "x-max-length": 2, "x-overflow": "reject-publish"})
    assert [ch.publish("", queue, body) for body in "abc"] == [True, True, False]
    for message in reversed([ch.get(queue), ch.get(queue)]):
        ch.reject(message, requeue=True)
    with ch.refuses(406, "queue.delete", "not empty"):
        ch.call("queue.delete", queue=queue, if_empty=True)
    assert ch.drain(queue) == ["a", "b"]


def test_the_default_delivery_limit_needs_a_taker_and_the_count_starts_again_there(ch):
    dead = ch.broker.queue_name()
    queue = ch.queue({**QUORUM, "x-dead-letter-exchange": "", "x-dead-letter-routing-key": dead})
    ch.put(queue, "m")
    ch.consume(queue)
    for _ in range(25):
        ch.reject(ch.delivery(), requeue=True)
    last = ch.delivery()
    ch.queue(QUORUM, dead)
    ch.reject(last, requeue=True)
    message = ch.wait_get(dead)
    assert (message.redelivered, message.headers.get("x-delivery-count")) == (False, None)


def test_a_stream_keeps_nested_headers_and_filters_exactly(ch):
    stream = ch.queue({"x-queue-type": "stream"})
    for region in "eu", "us", None, "eu":
        ch.put(stream, str(region), headers={"x-stream-filter-value": region, "nested": [{"k": 1}]})
    ch.qos(10)
    ch.consume(stream, {"x-stream-offset": "first", "x-stream-filter": "eu"})
    seen = [(each.headers["x-stream-offset"], each.headers["nested"]) for each in ch.deliveries(2)]
    assert seen == [(0, [{"k": 1}]), (3, [{"k": 1}])]
