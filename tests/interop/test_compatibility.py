"""The rows of docs/compatibility.md that a suite for any broker cannot hold: what differs, and what is absent."""

import pytest
from wire import PROTOCOL_HEADER, Broker, eventually, texts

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


def test_a_requester_finds_its_own_reply_address(ch):
    queue = ch.queue()
    ch.consume("amq.rabbitmq.reply-to", no_ack=True)
    ch.put(queue, "ping", reply_to="amq.rabbitmq.reply-to")
    assert ch.inspect(ch.get(queue).properties["reply_to"]).consumer_count == 1


@pytest.mark.parametrize("kind", ["classic", "quorum"])
@pytest.mark.parametrize("on_queue", [True, False])
def test_a_consumer_that_holds_a_message_too_long_loses_its_channel_and_the_message(ch, kind, on_queue):
    timeout = {"x-consumer-timeout": 50}
    queue = ch.queue({"x-queue-type": kind} | (timeout if on_queue else {}))
    ch.put(queue, "m")
    with ch.refuses(406, None, "timed out"):
        ch.consume(queue, None if on_queue else timeout)
    assert ch.get(queue).redelivered


def test_a_channel_wide_prefetch_is_shared_evenly_among_backlogs(ch):
    queues = [ch.queue() for _ in range(3)]
    ch.qos(1, is_global=True)
    for queue in queues:
        ch.put(queue, *[queue] * 20)
        ch.consume(queue)
        # Its request for a place is in before the answer to this.
        ch.inspect(queue)
    served = []
    for _ in range(30):
        message = ch.delivery()
        served.append(message.text)
        ch.inspect(message.text)
        ch.ack(message)
    assert [served.count(queue) for queue in queues] == pytest.approx([10] * 3, abs=1)


def test_a_full_channel_wide_prefetch_holds_a_no_ack_consumer_too(ch):
    acked, unacked = ch.queue(), ch.queue()
    ch.qos(1, is_global=True)
    ch.consume(acked)
    ch.consume(unacked, no_ack=True)
    ch.put(acked, "held")
    held = ch.delivery()
    ch.put(unacked, "waits")
    ch.assert_quiet()
    ch.ack(held)
    assert ch.delivery().text == "waits"


def test_a_transaction_that_outgrows_its_limit_ends_the_connection_and_leaves_nothing(ch):
    queue, hoarder = ch.queue(), ch.broker.connect().channel()
    hoarder.call("tx.select")
    with hoarder.connection.refuses(506, "basic.publish", "open transactions exceed"):
        hoarder.put(queue, *[bytes(16 << 20)] * 16)
    assert ch.drain(queue) == []


def test_a_stream_lets_go_of_its_oldest_by_size_and_by_age(ch):
    sized = ch.queue({"x-queue-type": "stream", "x-max-length-bytes": 2})
    aged = ch.queue({"x-queue-type": "stream", "x-max-age": "1s"})
    for stream in sized, aged:
        ch.put(stream, *"abcd")
    eventually(lambda: ch.inspect(aged).message_count, 0)
    ch.qos(10)
    ch.consume(sized, {"x-stream-offset": "first"})
    assert [(each.headers["x-stream-offset"], each.text) for each in ch.deliveries(2)] == [(2, "c"), (3, "d")]


def test_a_stream_filter_may_list_values_and_match_the_unfiltered(ch):
    stream = ch.queue({"x-queue-type": "stream"})
    for region in "eu", "us", "", "asia":
        ch.put(stream, region, headers={"x-stream-filter-value": region} if region else None)
    ch.qos(10)
    reading = {"x-stream-offset": 0, "x-stream-filter": ["eu", "asia"], "x-stream-match-unfiltered": True}
    ch.consume(stream, reading)
    assert texts(ch.deliveries(3)) == ["eu", "", "asia"]


def test_an_outranked_consumer_whose_last_message_dies_with_its_channel_is_gone(ch):
    queue = ch.queue({**QUORUM, "x-single-active-consumer": True, "x-delivery-limit": 0})
    leaving = ch.connection.channel()
    leaving.consume(queue)
    ch.put(queue, "dies")
    leaving.delivery()
    leaving.consume(queue, {"x-priority": 1})
    ch.put(queue, "lives")
    leaving.close()
    ch.consume(queue)
    assert ch.delivery().text == "lives"


def test_an_age_without_a_number_closes_only_the_channel(ch):
    for age in "", "D", "lazy":
        with ch.refuses(406, "queue.declare", "x-max-age"):
            ch.queue({"x-queue-type": "stream", "x-max-age": age})


def test_settling_for_an_earlier_consumer_of_the_same_tag_does_not_raise_the_prefetch(ch):
    queue = ch.queue()
    ch.put(queue, *"abc")
    ch.qos(1)
    ch.cancel(ch.consume(queue, consumer_tag="worker"))
    ch.consume(queue, consumer_tag="worker")
    earlier, _ = ch.deliveries(2)
    ch.ack(earlier)
    assert ch.inspect(queue).message_count == 1


def test_a_death_names_the_routing_key_first_although_the_bcc_repeats_it(ch):
    queue, dead = ch.queue_with_dead_letters({"x-message-ttl": 0})
    ch.put(queue, "m", headers={"CC": ["copy"], "BCC": [queue]})
    assert ch.wait_get(dead).headers["x-death"][0]["routing-keys"] == [queue, "copy"]
