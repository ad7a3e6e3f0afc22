"""x-queue-type stream, as seen over AMQP 0-9-1."""

import time

import pytest
from wire import Field, texts

pytestmark = pytest.mark.stream

STREAM = {"x-queue-type": "stream"}


@pytest.fixture
def stream(ch):
    """A stream holding a, b and c at offsets 0 to 2, each confirmed before the next was sent."""
    queue = ch.queue(STREAM)
    ch.put(queue, "a", "b", "c")
    ch.qos(100)
    return queue


def read_from(ch, stream, offset):
    """Everything that a new consumer receives before a message published after it started."""
    tag = ch.consume(stream, None if offset is None else {"x-stream-offset": offset})
    ch.put(stream, tag)
    seen = list(iter(lambda: ch.delivery().text, tag))
    ch.cancel(tag)
    return [body for body in seen if not body.startswith("amq.ctag-")]


def test_each_delivery_carries_its_offset_as_a_64_bit_header(ch, stream):
    ch.consume(stream, {"x-stream-offset": "first"})
    assert [(m.text, m.fields["x-stream-offset"], m.redelivered) for m in ch.deliveries(3)] == [
        ("a", Field("l", 0), False),
        ("b", Field("l", 1), False),
        ("c", Field("l", 2), False),
    ]


def test_acknowledging_removes_nothing_so_every_consumer_reads_everything(ch, stream, other):
    other.qos(100)
    for reader in (ch, other):
        reader.consume(stream, {"x-stream-offset": "first"})
        messages = reader.deliveries(3)
        reader.ack(messages[-1], multiple=True)
        assert texts(messages) == ["a", "b", "c"]
    ch.put(stream, "d")
    assert (ch.delivery().text, other.delivery().text) == ("d", "d")


def test_next_and_no_offset_at_all_start_after_the_last_message(ch, stream):
    assert (read_from(ch, stream, "next"), read_from(ch, stream, None)) == ([], [])


def test_last_starts_with_the_batch_written_last(ch, stream):
    assert read_from(ch, stream, "last") == ["c"]


def test_an_integer_of_any_width_starts_at_that_offset(ch, stream):
    assert [read_from(ch, stream, Field(tag, 1)) for tag in "bIl"] == [["b", "c"]] * 3


def test_a_timestamp_starts_with_what_was_written_from_that_second_on(ch, stream):
    boundary = int(time.time()) + 1
    time.sleep(boundary + 0.05 - time.time())
    ch.put(stream, "d")
    assert read_from(ch, stream, Field("T", boundary)) == ["d"]
    assert read_from(ch, stream, Field("T", boundary - 3600)) == ["a", "b", "c", "d"]


def test_an_interval_starts_that_long_ago(ch, stream):
    assert [read_from(ch, stream, interval) for interval in ("60s", "5m", "1h", "1D")] == [
        ["a", "b", "c"]
    ] * 4


def test_prefetch_paces_a_stream_consumer(ch, stream):
    ch.qos(1)
    ch.consume(stream, {"x-stream-offset": "first"})
    first = ch.delivery()
    ch.assert_quiet()
    ch.ack(first)
    assert ch.delivery().text == "b"


def test_a_stream_consumer_needs_a_prefetch_of_its_own_before_anything_else(conn, stream):
    unlimited = conn.channel()
    with unlimited.refuses(406, "basic.consume"):
        unlimited.consume(stream)
    unlimited.qos(1, is_global=True)
    with unlimited.refuses(406, "basic.consume"):
        unlimited.consume(stream, no_ack=True)


def test_get_purge_and_no_ack_consumers_are_not_implemented(broker, stream):
    for method, flags in {"basic.get": {}, "queue.purge": {}, "basic.consume": {"no_ack": True}}.items():
        conn = broker.connect()
        channel = conn.channel()
        channel.qos(1)
        with conn.refuses(540, method):
            channel.call(method, queue=stream, **flags)


def test_a_stream_keeps_the_route_properties_and_simple_headers(ch):
    exchange, queue = ch.exchange("fanout"), ch.queue(STREAM)
    ch.bind(queue, exchange)
    properties = {"content_type": "text/plain", "message_id": "id", "correlation_id": "c", "delivery_mode": 2}
    ch.publish(exchange, "key", "body", headers={"text": "v", "number": 7, "flag": True}, **properties)
    ch.qos(1)
    ch.consume(queue, {"x-stream-offset": "first"})
    message = ch.delivery()
    assert (message.exchange, message.routing_key, message.text) == (exchange, "key", "body")
    assert message.properties == properties
    assert message.headers == {"text": "v", "number": 7, "flag": True, "x-stream-offset": 0}


def test_a_stream_must_be_durable_shared_and_not_auto_delete(ch):
    for flags in ({"durable": False}, {"exclusive": True}, {"auto_delete": True}):
        with ch.refuses(406, "queue.declare"):
            ch.queue(STREAM, **flags)


def test_a_stream_takes_retention_arguments_and_refuses_queue_ones(ch):
    ch.queue(
        {**STREAM, "x-max-age": "7D", "x-max-length-bytes": 10**9, "x-stream-max-segment-size-bytes": 10**8}
    )
    refused = {"x-message-ttl": 1000, "x-dead-letter-exchange": "x", "x-max-priority": 5}
    for key, value in refused.items():
        with ch.refuses(406, "queue.declare", f"invalid arg '{key}'"):
            ch.queue({**STREAM, key: value})


def test_an_offset_past_the_end_waits_until_the_stream_has_reached_it(ch, stream):
    ch.consume(stream, {"x-stream-offset": 2**62})
    ch.consume(stream, {"x-stream-offset": 4})
    ch.put(stream, "d", "e")
    assert ch.delivery().text == "e"
    ch.assert_quiet()


def test_a_stream_consumer_has_no_priority(ch, stream):
    with ch.refuses(406, "basic.consume", "invalid arg 'x-priority'"):
        ch.consume(stream, {"x-priority": 3})


def test_a_streams_segment_size_may_be_three_billion_bytes_and_no_more(ch):
    ch.queue({**STREAM, "x-stream-max-segment-size-bytes": 3 * 10**9})
    with ch.refuses(406, "queue.declare", "x-stream-max-segment-size-bytes"):
        ch.queue({**STREAM, "x-stream-max-segment-size-bytes": 3 * 10**9 + 1})
