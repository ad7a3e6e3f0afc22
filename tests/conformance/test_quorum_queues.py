"""What a client of a single node can see of x-queue-type quorum."""

import time

import pytest
from wire import Field, texts

pytestmark = pytest.mark.quorum

QUORUM = {"x-queue-type": "quorum"}


def test_a_quorum_queue_confirms_counts_delivers_in_order_purges_and_deletes(ch):
    queue = ch.queue(QUORUM)
    ch.put(queue, *"abcde")
    ch.wait_for_depth(queue, 5)
    ch.qos(2)
    tag = ch.consume(queue)
    assert texts(ch.deliveries(2)) == ["a", "b"]
    assert ch.call("queue.purge", queue=queue).message_count == 3
    ch.call("queue.delete", queue=queue)
    assert ch.expect("basic.cancel").consumer_tag == tag


def test_a_quorum_queue_must_be_named_durable_shared_and_not_auto_delete(ch):
    for flags in ({"name": ""}, {"durable": False}, {"exclusive": True}, {"auto_delete": True}):
        with ch.refuses(406, "queue.declare"):
            ch.queue(QUORUM, **flags)


def test_classic_only_and_invalid_arguments_are_refused(ch):
    for key, value in {
        "x-max-priority": 5,
        "x-queue-mode": "lazy",
        "x-dead-letter-strategy": "hopeful",
    }.items():
        with ch.refuses(406, "queue.declare", f"invalid arg '{key}'"):
            ch.queue({**QUORUM, key: value})


def test_the_type_and_the_delivery_limit_cannot_be_changed_by_redeclaring(ch, q):
    queue = ch.queue({**QUORUM, "x-delivery-limit": 3})
    ch.queue({**QUORUM, "x-delivery-limit": 3}, name=queue)
    with ch.refuses(406, "queue.declare", "inequivalent arg 'x-delivery-limit'"):
        ch.queue({**QUORUM, "x-delivery-limit": 4}, name=queue)
    with ch.refuses(406, "queue.declare", "inequivalent arg 'x-queue-type'"):
        ch.queue(QUORUM, name=q)


def test_x_delivery_count_appears_on_redelivery_and_counts_earlier_attempts(ch):
    queue = ch.queue(QUORUM)
    ch.put(queue, "m")
    ch.consume(queue)
    seen = []
    for _ in range(3):
        message = ch.delivery()
        seen.append((message.redelivered, message.fields.get("x-delivery-count")))
        ch.reject(message, requeue=True)
    assert seen == [(False, None), (True, Field("l", 1)), (True, Field("l", 2))]


def test_a_dropped_connection_counts_as_a_delivery_attempt(ch, other):
    queue = ch.queue(QUORUM)
    ch.put(queue, "m")
    other.consume(queue)
    other.delivery()
    other.connection.drop()
    message = ch.wait_get(queue)
    assert (message.redelivered, message.headers["x-delivery-count"]) == (True, 1)


@pytest.mark.parametrize(
    "arguments, attempts", [({"x-delivery-limit": 2}, 3), ({}, 21)], ids=["two", "default"]
)
def test_a_message_returned_more_often_than_the_limit_is_dead_lettered(ch, arguments, attempts):
    queue, dead = ch.queue_with_dead_letters({**QUORUM, **arguments})
    ch.put(queue, "poison")
    ch.consume(queue)
    for _ in range(attempts):
        ch.reject(ch.delivery(), requeue=True)
    (death,) = ch.wait_get(dead).headers["x-death"]
    assert (death["queue"], death["reason"], death["count"]) == (queue, "delivery_limit", 1)
    assert ch.inbox == []


def test_a_delivery_limit_of_minus_one_means_no_limit(ch):
    queue = ch.queue({**QUORUM, "x-delivery-limit": -1})
    ch.put(queue, "m")
    ch.consume(queue)
    for _ in range(22):
        ch.reject(ch.delivery(), requeue=True)
    assert ch.delivery().headers["x-delivery-count"] == 22


def test_rejection_overflow_and_expiry_dead_letter_as_in_a_classic_queue(ch):
    queue, dead = ch.queue_with_dead_letters({**QUORUM, "x-max-length": 1})
    ch.put(queue, "maxlen", "rejected")
    ch.reject(ch.get(queue), requeue=False)
    ch.put(queue, "expired", expiration="20")
    ch.consume(dead)
    reasons = {m.text: m.headers["x-first-death-reason"] for m in ch.deliveries(3)}
    assert reasons == {reason: reason for reason in ("maxlen", "rejected", "expired")}


def test_reject_publish_nacks_once_the_queue_is_full_give_or_take_one(ch):
    queue = ch.queue({**QUORUM, "x-max-length": 2, "x-overflow": "reject-publish"})
    accepted = [body for body in "abcdef" if ch.publish("", queue, body)]
    assert accepted in (["a", "b"], ["a", "b", "c"])
    assert ch.drain(queue) == accepted


def test_a_high_priority_message_overtakes_without_any_queue_argument(ch):
    queue = ch.queue(QUORUM)
    ch.put(queue, "n1", "n2", "n3", "n4")
    ch.put(queue, "high", priority=5)
    order = ch.drain(queue)
    assert order.index("high") < 2
    assert [body for body in order if body != "high"] == ["n1", "n2", "n3", "n4"]


def test_a_single_active_consumer_hands_over_on_cancel(ch, other):
    queue = ch.queue({**QUORUM, "x-single-active-consumer": True})
    tag = ch.consume(queue)
    other.consume(queue)
    ch.put(queue, "a", "b")
    ch.ack(ch.deliveries(2)[-1], multiple=True)
    ch.cancel(tag)
    ch.put(queue, "c")
    assert other.delivery().text == "c"


def test_a_single_active_consumer_gives_way_to_a_higher_priority_once_it_holds_nothing(ch, other):
    queue = ch.queue({**QUORUM, "x-single-active-consumer": True})
    ch.consume(queue)
    ch.put(queue, "a", "b")
    a, b = ch.deliveries(2)
    tag = other.consume(queue, {"x-priority": 1}, no_ack=True)
    ch.put(queue, "c")
    ch.ack(a)
    ch.assert_quiet()
    other.assert_quiet()
    ch.reject(b, requeue=True)
    assert texts(other.deliveries(2)) == ["b", "c"]
    other.cancel(tag)
    ch.put(queue, "d")
    assert ch.delivery().text == "d"


def test_a_normal_message_never_overtakes_an_earlier_urgent_one(ch):
    queue = ch.queue(QUORUM)
    ch.put(queue, *"abcde", priority=9)
    time.sleep(0.01)
    ch.put(queue, "f")
    assert ch.drain(queue) == list("abcdef")


def test_the_exclusive_flag_of_a_consumer_is_ignored(ch, other):
    queue = ch.queue(QUORUM)
    ch.consume(queue, exclusive=True)
    other.consume(queue, {"x-priority": 1}, exclusive=True)
    ch.put(queue, "m")
    assert other.delivery().text == "m"


def test_a_consumer_that_comes_back_under_its_tag_counts_what_it_still_holds(ch):
    queue = ch.queue(QUORUM)
    ch.put(queue, *"abcde")
    ch.qos(1)
    ch.consume(queue, consumer_tag="worker")
    held = ch.delivery()
    ch.cancel("worker")
    ch.qos(2)
    ch.consume(queue, consumer_tag="worker")
    assert ch.delivery().text == "b"
    ch.assert_quiet()
    ch.ack(held)
    assert ch.delivery().text == "c"
    ch.assert_quiet()
    ch.close()
    ch.open()
    ch.wait_for_depth(queue, 4)


def test_an_outranked_consumer_must_settle_even_if_its_rival_has_left_and_keeps_its_seniority(ch, other):
    queue = ch.queue({**QUORUM, "x-single-active-consumer": True})
    ch.consume(queue)
    other.consume(queue)
    ch.put(queue, "a")
    held = ch.delivery()
    other.cancel(other.consume(queue, {"x-priority": 1}))
    ch.put(queue, "b")
    ch.assert_quiet()
    ch.ack(held)
    assert ch.delivery().text == "b"
