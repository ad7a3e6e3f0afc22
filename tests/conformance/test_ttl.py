"""x-message-ttl and the expiration property."""

import pytest
from wire import Stopwatch


@pytest.mark.parametrize(
    "queue_ttl, expiration",
    [(150, None), (None, "150"), (150, "60000"), (60000, "150")],
    ids=["queue", "message", "queue is shorter", "message is shorter"],
)
def test_a_message_expires_after_the_shorter_of_its_two_lifetimes(ch, queue_ttl, expiration):
    queue, dead = ch.queue_with_dead_letters({"x-message-ttl": queue_ttl} if queue_ttl else {})
    ch.consume(dead)
    clock = Stopwatch()
    ch.put(queue, "m", expiration=expiration)
    assert ch.delivery().headers["x-death"][0]["reason"] == "expired"
    assert 145 <= clock.ms < 1500
    assert ch.drain(queue) == []


def test_without_a_dead_letter_exchange_an_expired_message_just_leaves_the_count(ch):
    queue = ch.queue({"x-message-ttl": 50})
    ch.put(queue, "a", "b")
    ch.wait_for_depth(queue, 0)


def test_an_expired_message_behind_a_live_one_is_never_delivered(ch, q):
    ch.put(q, "first")
    ch.put(q, "stale", expiration="20")
    ch.put(q, "last")
    Stopwatch().sleep_until(80)
    assert ch.drain(q) == ["first", "last"]


@pytest.mark.parametrize(
    "arguments, expiration", [({"x-message-ttl": 0}, None), ({}, "0")], ids=["queue", "message"]
)
def test_a_ttl_of_zero_delivers_to_a_waiting_consumer_or_expires_at_once(ch, arguments, expiration):
    queue, dead = ch.queue_with_dead_letters(arguments)
    ch.put(queue, "nobody waiting", expiration=expiration)
    assert ch.wait_get(dead).text == "nobody waiting"
    ch.consume(queue)
    ch.put(queue, "handed over", expiration=expiration)
    assert ch.delivery().text == "handed over"


def test_a_held_message_does_not_expire_but_requeueing_keeps_its_deadline(ch):
    queue, dead = ch.queue_with_dead_letters({"x-message-ttl": 200})
    ch.consume(queue)
    ch.put(queue, "m")
    held = ch.delivery()
    Stopwatch().sleep_until(300)
    assert ch.drain(dead) == []
    ch.reject(held, requeue=True)
    assert ch.wait_get(dead).headers["x-death"][0]["reason"] == "expired"
    assert ch.inbox == []


def test_each_queues_copy_of_a_message_expires_on_its_own(ch):
    exchange = ch.exchange("fanout")
    brief, lasting = ch.queue({"x-message-ttl": 50}), ch.bound_queue(exchange)
    ch.bind(brief, exchange)
    ch.publish(exchange, "", "m")
    ch.wait_for_depth(brief, 0)
    assert ch.drain(lasting) == ["m"]


def test_a_lifetime_may_exceed_32_bits_of_milliseconds(ch):
    queue = ch.queue({"x-message-ttl": 2**32 + 1})
    ch.put(queue, "m", expiration=str(2**32 + 1))
    Stopwatch().sleep_until(30)
    assert ch.drain(queue) == ["m"]
