"""Kinds of mistake in priorities, prefetch, settlement and timers that other brokers once shipped."""

import time

import pytest
from wire import Stopwatch, eventually, texts

QUORUM = {"x-queue-type": "quorum"}


def test_a_priority_queue_that_was_drained_or_purged_counts_right_and_wakes_its_consumer(ch):
    queue = ch.queue({"x-max-priority": 255, "x-max-length-bytes": 3, "x-overflow": "reject-publish"})
    for empty in ch.drain, lambda queue: ch.call("queue.purge", queue=queue):
        for priority in 0, 255, 7:
            ch.put(queue, "m", priority=priority)
        ch.reject(ch.get(queue), requeue=True)
        empty(queue)
        assert ch.inspect(queue).message_count == 0
    ch.consume(queue)
    ch.put(queue, "low", priority=1)
    assert ch.delivery().text == "low"


def test_a_maximum_priority_of_zero_counts_as_one(ch):
    queue = ch.queue({"x-max-priority": 0})
    for priority in 0, 255, 1:
        ch.put(queue, str(priority), priority=priority)
    assert ch.drain(queue) == ["255", "1", "0"]


def test_one_nack_puts_messages_of_several_priorities_back_in_their_places(ch):
    queue = ch.queue({"x-max-priority": 3})
    for body in "1a", "3a", "2a", "1b", "3b":
        ch.put(queue, body, priority=int(body[0]))
    held = [ch.get(queue) for _ in range(4)]
    ch.put(queue, "3c", priority=3)
    ch.nack(held[-1], requeue=True, multiple=True)
    assert ch.drain(queue) == ["3a", "3b", "3c", "2a", "1a", "1b"]


def test_gets_take_no_place_in_a_global_prefetch(ch, q):
    ch.put(q, *"abcd")
    ch.qos(1, is_global=True)
    got = ch.get(q)
    ch.consume(q)
    assert ch.delivery().text == "b"
    ch.ack(got)
    ch.assert_quiet()


def test_a_global_prefetch_lowered_below_what_is_held_waits_until_enough_is_acknowledged(ch, q):
    ch.put(q, *"abcde")
    ch.qos(3, is_global=True)
    ch.consume(q)
    _, b, c = ch.deliveries(3)
    ch.qos(1, is_global=True)
    ch.ack(b, multiple=True)
    ch.assert_quiet()
    ch.ack(c)
    assert ch.delivery().text == "d"
    ch.assert_quiet()


@pytest.mark.parametrize("ending", ["cancel", "delete"])
def test_a_global_prefetch_gets_back_the_places_of_a_consumer_that_is_gone(ch, q, ending):
    first = ch.queue()
    ch.put(first, "a", "b")
    ch.put(q, "c")
    ch.qos(1, is_global=True)
    tag = ch.consume(first)
    held = ch.delivery()
    ch.consume(q)
    ch.cancel(tag) if ending == "cancel" else ch.call("queue.delete", queue=first)
    ch.ack(held)
    assert ch.delivery().text == "c"


@pytest.mark.quorum
def test_a_message_that_passes_its_delivery_limit_frees_one_place_and_not_two(ch):
    queue = ch.queue({**QUORUM, "x-delivery-limit": 0})
    ch.put(queue, *"abc")
    ch.qos(1)
    ch.consume(queue)
    ch.reject(ch.delivery(), requeue=True)
    assert ch.delivery().text == "b"
    ch.assert_quiet()


def test_acks_for_a_cancelled_consumer_settle_but_give_its_successor_nothing_extra(ch, q):
    ch.put(q, *"abcde")
    ch.qos(2)
    ch.cancel(ch.consume(q, consumer_tag="first"))
    _, b = ch.deliveries(2)
    ch.qos(1)
    ch.consume(q, consumer_tag="second")
    assert ch.delivery().text == "c"
    ch.ack(b, multiple=True)
    ch.assert_quiet()
    ch.close()
    ch.open()
    assert ch.drain(q) == ["c", "d", "e"]


def test_a_tag_cannot_be_acknowledged_twice_in_one_transaction(conn, ch, q):
    ch.put(q, "m")
    channel = conn.channel()
    channel.call("tx.select")
    message = channel.get(q)
    with channel.refuses(406, "basic.ack", "unknown delivery tag"):
        channel.ack(message)
        channel.ack(message)
    ch.wait_for_depth(q, 1)


def test_recover_leaves_alone_what_an_open_transaction_has_acknowledged(conn, ch, q):
    ch.put(q, "a", "b")
    channel = conn.channel()
    channel.call("tx.select")
    channel.ack(channel.get(q))
    channel.get(q)
    channel.call("basic.recover", requeue=True)
    channel.call("tx.commit")
    assert channel.drain(q) == ["b"]


def test_a_lifetime_starts_at_the_commit(conn, ch):
    queue, dead = ch.queue_with_dead_letters({"x-message-ttl": 150})
    channel = conn.channel()
    channel.call("tx.select")
    channel.put(queue, "m")
    time.sleep(0.15)
    watch = Stopwatch()
    channel.call("tx.commit")
    ch.wait_get(dead)
    assert watch.ms >= 149


def test_expiry_goes_on_after_a_message_with_no_lifetime_has_left_the_head(ch):
    queue, dead = ch.queue_with_dead_letters()
    ch.put(queue, "lasting")
    ch.put(queue, "brief", expiration="100")
    assert ch.get(queue, no_ack=True).text == "lasting"
    assert ch.wait_get(dead).text == "brief"


def test_expiry_goes_on_while_the_only_consumer_is_full_and_after_a_purge(ch):
    queue, dead = ch.queue_with_dead_letters()
    ch.qos(1)
    ch.consume(queue)
    ch.put(queue, "held")
    ch.put(queue, "purged", expiration="3600000")
    ch.call("queue.purge", queue=queue)
    ch.put(queue, "brief", expiration="20")
    assert ch.wait_get(dead).text == "brief"


def test_a_message_with_a_lifetime_of_zero_dies_when_it_is_requeued(ch):
    queue, dead = ch.queue_with_dead_letters({"x-message-ttl": 0})
    tag = ch.consume(queue)
    ch.put(queue, "m")
    ch.cancel(tag)
    ch.reject(ch.delivery(), requeue=True)
    assert ch.wait_get(dead).headers["x-first-death-reason"] == "expired"


def test_x_expires_counts_from_the_last_consumers_leaving(broker, ch):
    consumer = broker.connect().channel()
    queue = consumer.queue({"x-expires": 1000})
    consumer.consume(queue)
    time.sleep(1.1)
    watch = Stopwatch()
    consumer.close()
    # A passive declare would renew the lease, and a publish does not.
    eventually(lambda: ch.publish("", queue, mandatory=True) and bool(ch.inbox))
    assert watch.ms >= 999


@pytest.mark.stream
def test_news_in_a_stream_wakes_every_reader(broker, ch):
    stream = ch.queue({"x-queue-type": "stream"})
    readers = [broker.connect().channel() for _ in range(3)]
    for reader in readers:
        reader.qos(10)
        reader.consume(stream, {"x-stream-offset": "first"})
    for body in "ab":
        ch.put(stream, body)
        assert texts(reader.delivery() for reader in readers) == [body] * 3
