"""Getting, consuming, acknowledging and requeueing."""

import pytest
from wire import eventually, texts


def flags(messages):
    return [(message.text, message.redelivered) for message in messages]


def test_get_returns_the_oldest_message_and_counts_the_rest(ch, q):
    ch.put(q, "a", "b")
    seen = [(m.text, m.delivery_tag, m.redelivered, m.message_count) for m in (ch.get(q), ch.get(q))]
    assert seen == [("a", 1, False, 1), ("b", 2, False, 0)]
    assert ch.call("basic.get", queue=q).name == "basic.get-empty"


def test_consume_ok_comes_before_the_backlog_which_arrives_in_order(ch, q):
    ch.put(q, "a", "b")
    ch.send("basic.consume", queue=q, consumer_tag="mine")
    reply, *messages = (ch.expect() for _ in range(3))
    assert (reply.name, reply.consumer_tag) == ("basic.consume-ok", "mine")
    assert [(m.consumer_tag, m.delivery_tag, m.redelivered, m.text) for m in messages] == [
        ("mine", 1, False, "a"),
        ("mine", 2, False, "b"),
    ]


def test_an_empty_consumer_tag_makes_the_broker_choose_one(ch, q):
    first, second = ch.consume(q), ch.consume(q)
    assert first.startswith("amq.ctag-") and second.startswith("amq.ctag-") and first != second


def test_a_consumer_tag_must_be_unique_within_its_channel_only(conn, ch, q):
    ch.consume(q, consumer_tag="twice")
    conn.channel().consume(q, consumer_tag="twice")
    with conn.refuses(530, "basic.consume"):
        ch.consume(q, consumer_tag="twice")


def test_each_channel_numbers_its_gets_and_deliveries_in_one_sequence(conn, ch, q):
    second, sibling = ch.queue(), conn.channel()
    ch.put(q, "a", "b")
    ch.put(second, "c")
    assert ch.get(q, no_ack=True).delivery_tag == 1
    ch.consume(second)
    assert ch.delivery().delivery_tag == 2
    assert sibling.get(q).delivery_tag == 1


def test_no_ack_deliveries_are_not_requeued_when_the_channel_closes(ch, q, other):
    ch.put(q, "got", "consumed")
    other.get(q, no_ack=True)
    other.consume(q, no_ack=True)
    other.delivery()
    other.close()
    ch.consume(q)
    ch.assert_quiet()


@pytest.mark.parametrize(
    "tag, multiple, left",
    [(2, False, ["a", "c"]), (2, True, ["c"]), (0, True, [])],
    ids=["one", "up to a tag", "zero means all"],
)
def test_an_ack_settles_the_messages_it_covers(ch, q, tag, multiple, left):
    ch.put(q, "a", "b", "c")
    ch.consume(q)
    ch.deliveries(3)
    ch.send("basic.ack", delivery_tag=tag, multiple=multiple)
    ch.close()
    ch.open()
    ch.wait_for_depth(q, len(left))
    assert ch.drain(q) == left


def test_settling_an_unknown_delivery_tag_closes_the_channel(ch):
    for method, extra in [
        ("basic.ack", {}),
        ("basic.ack", {"multiple": True}),
        ("basic.nack", {}),
        ("basic.reject", {}),
    ]:
        with ch.refuses(406, method, "unknown delivery tag 42"):
            ch.send(method, delivery_tag=42, **extra)


def test_a_tag_that_is_already_settled_is_unknown(ch, q):
    ch.put(q, "acked", "no-ack")
    message = ch.get(q)
    ch.ack(message)
    with ch.refuses(406, "basic.ack", "unknown delivery tag 1"):
        ch.ack(message)
    with ch.refuses(406, "basic.ack", "unknown delivery tag 1"):
        ch.ack(ch.get(q, no_ack=True))


def test_reject_and_nack_without_requeue_discard(ch, q):
    ch.put(q, "a", "b", "c", "d")
    a, _, c, _ = (ch.get(q) for _ in range(4))
    ch.reject(a, requeue=False)
    ch.nack(c, requeue=False, multiple=True)
    ch.close()
    ch.open()
    ch.wait_for_depth(q, 1)
    assert ch.drain(q) == ["d"]


def test_requeued_messages_return_to_their_old_places_marked_redelivered(ch, q):
    ch.put(q, "a", "b", "c", "d")
    a, b, c = (ch.get(q) for _ in range(3))
    ch.reject(b, requeue=True)
    ch.nack(c, requeue=True)
    ch.reject(a, requeue=True)
    ch.wait_for_depth(q, 4)
    assert flags(ch.get(q) for _ in range(4)) == [("a", True), ("b", True), ("c", True), ("d", False)]


def test_nack_multiple_redelivers_in_order_under_new_tags(ch, q):
    ch.put(q, "a", "b", "c")
    ch.consume(q)
    ch.nack(ch.deliveries(3)[1], requeue=True, multiple=True)
    assert [(m.text, m.delivery_tag, m.redelivered) for m in ch.deliveries(2)] == [
        ("a", 4, True),
        ("b", 5, True),
    ]
    ch.assert_quiet()


def test_recover_requeues_everything_unacknowledged_on_the_channel(ch, q):
    ch.put(q, "a", "b", "c")
    ch.consume(q)
    ch.ack(ch.deliveries(3)[1])
    ch.call("basic.recover", requeue=True)
    assert flags(ch.deliveries(2)) == [("a", True), ("c", True)]


@pytest.mark.parametrize("ending", ["channel close", "channel error", "connection close", "connection drop"])
def test_unacknowledged_messages_are_requeued_when_their_holder_goes(ch, q, other, ending):
    ch.put(q, "a", "b", "c")
    other.qos(2)
    other.consume(q)
    other.deliveries(2)
    if ending == "channel error":
        with other.refuses(406, "basic.ack"):
            other.send("basic.ack", delivery_tag=99)
    else:
        endings = {
            "channel close": other.close,
            "connection close": other.connection.close,
            "connection drop": other.connection.drop,
        }
        endings[ending]()
    ch.wait_for_depth(q, 3)
    assert ch.inspect(q).consumer_count == 0
    assert flags(ch.get(q) for _ in range(3)) == [("a", True), ("b", True), ("c", False)]


def test_cancel_stops_deliveries_but_leaves_held_messages_with_the_channel(ch, q):
    tag = ch.consume(q)
    ch.put(q, "held")
    held = ch.delivery()
    assert ch.cancel(tag).consumer_tag == tag
    ch.put(q, "later")
    assert ch.drain(q) == ["later"]
    ch.reject(held, requeue=True)
    assert ch.wait_get(q).text == "held"


def test_cancelling_an_unknown_consumer_succeeds(ch):
    assert ch.cancel("nobody").consumer_tag == "nobody"


def test_deleting_a_queue_cancels_its_consumers_and_frees_their_tags(ch, q, other):
    ch.put(q, "held")
    other.consume(q, consumer_tag="c")
    held = other.delivery()
    ch.call("queue.delete", queue=q)
    notice = other.expect("basic.cancel")
    assert (notice.consumer_tag, notice.nowait) == ("c", True)
    other.ack(held)
    other.consume(ch.queue(), consumer_tag="c")


def test_a_client_without_consumer_cancel_notify_is_not_told(broker, ch, q):
    unaware = broker.connect(capabilities={}).channel()
    unaware.consume(q)
    ch.call("queue.delete", queue=q)
    unaware.assert_quiet()


def test_consumers_take_turns(ch, q):
    tags = [ch.consume(q) for _ in range(3)]
    ch.put(q, *"abcdef")
    messages = ch.deliveries(6)
    shares = [texts(m for m in messages if m.consumer_tag == tag) for tag in tags]
    assert sorted(shares) == [["a", "d"], ["b", "e"], ["c", "f"]]


def test_an_exclusive_consumer_keeps_others_out_until_it_cancels(ch, q, other):
    tag = ch.consume(q, exclusive=True)
    with other.refuses(403, "basic.consume", "in exclusive use"):
        other.consume(q)
    ch.cancel(tag)
    other.consume(q)


def test_exclusive_consumption_is_refused_while_there_are_other_consumers(ch, q, other):
    ch.consume(q)
    with other.refuses(403, "basic.consume", "in exclusive use"):
        other.consume(q, exclusive=True)


def test_a_lower_priority_consumer_gets_only_what_the_higher_ones_cannot_take(ch, q):
    ch.qos(2)
    ch.consume(q, {"x-priority": -1}, consumer_tag="low")
    ch.consume(q, consumer_tag="default")
    ch.consume(q, {"x-priority": 5}, consumer_tag="high")
    ch.put(q, *"abcde")
    owners = {m.text: m.consumer_tag for m in ch.deliveries(5)}
    assert owners == {"a": "high", "b": "high", "c": "default", "d": "default", "e": "low"}


def test_consumer_priority_must_be_an_integer(ch, q):
    with ch.refuses(406, "basic.consume", "invalid arg 'x-priority'"):
        ch.consume(q, {"x-priority": "high"})


def test_a_single_active_consumer_gets_everything_even_when_it_is_busy(ch, other):
    queue = ch.queue({"x-single-active-consumer": True})
    ch.qos(2)
    ch.consume(queue)
    other.consume(queue)
    ch.put(queue, "a", "b", "c")
    assert texts(ch.deliveries(2)) == ["a", "b"]
    other.assert_quiet()
    reply = ch.inspect(queue)
    assert (reply.message_count, reply.consumer_count) == (1, 2)


def test_a_waiting_consumer_takes_over_when_the_active_one_cancels_or_drops(conn, ch, other):
    queue, first = ch.queue({"x-single-active-consumer": True}), conn.channel()
    tag = first.consume(queue)
    other.consume(queue)
    first.cancel(tag)
    ch.put(queue, "m")
    assert flags([other.delivery()]) == [("m", False)]
    ch.consume(queue)
    other.connection.drop()
    assert flags([ch.delivery()]) == [("m", True)]
    eventually(lambda: ch.inspect(queue).consumer_count, 1)


def test_a_queue_name_that_stands_for_nothing_is_refused_before_a_reused_tag(conn, q):
    channel = conn.channel()
    channel.consume(q, consumer_tag="c")
    with channel.refuses(404, "basic.consume", "no previously declared queue"):
        channel.consume("", consumer_tag="c")


def test_stopping_the_flow_and_recovering_without_requeue_are_not_implemented(broker):
    for method in "channel.flow", "basic.recover":
        conn = broker.connect()
        with conn.refuses(540, method):
            conn.channel().call(method)
