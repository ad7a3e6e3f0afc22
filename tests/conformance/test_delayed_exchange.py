"""The x-delayed-message exchange type.

These expectations follow the README and source of the rabbitmq-delayed-message-exchange
plugin. Left open: `mandatory` on a delayed message, which the plugin does not support.
"""

import pytest
from wire import Field, Stopwatch, texts

pytestmark = pytest.mark.delayed


def delayed(ch, routes_like="direct"):
    return ch.exchange("x-delayed-message", {"x-delayed-type": routes_like}, durable=True)


@pytest.fixture
def exchange(ch):
    """A delayed exchange whose empty key leads to a queue that `ch` consumes."""
    name = delayed(ch)
    ch.consume(ch.bound_queue(name))
    return name


def test_x_delayed_type_must_name_another_exchange_type(ch, exchange):
    for arguments in ({}, *({"x-delayed-type": kind} for kind in (1, "x-no-such-type", "x-delayed-message"))):
        with ch.refuses(406, "exchange.declare"):
            ch.exchange("x-delayed-message", arguments)


def test_a_delayed_exchange_cannot_be_redeclared_as_the_type_it_routes_like(ch, exchange):
    ch.exchange("x-delayed-message", {"x-delayed-type": "direct"}, name=exchange, durable=True)
    with ch.refuses(406, "exchange.declare", "inequivalent arg 'type'"):
        ch.exchange("direct", name=exchange, durable=True)


def test_a_message_is_confirmed_at_once_and_arrives_after_x_delay_with_the_header_negated(ch, exchange):
    clock = Stopwatch()
    assert ch.publish(exchange, "", "m", headers={"x-delay": 500, "k": "v"}, message_id="id")
    assert clock.ms < 450
    message = ch.delivery()
    assert 495 <= clock.ms < 2000
    assert (message.exchange, message.text, message.properties) == (exchange, "m", {"message_id": "id"})
    assert message.headers == {"x-delay": -500, "k": "v"}


def test_messages_arrive_in_the_order_they_fall_due(ch, exchange):
    for delay in (500, 100, 300):
        ch.publish(exchange, "", str(delay), headers={"x-delay": delay})
    assert texts(ch.deliveries(3)) == ["100", "300", "500"]


def test_without_a_positive_numeric_x_delay_a_message_is_routed_at_once_and_unchanged(ch):
    exchange = delayed(ch)
    queue = ch.bound_queue(exchange)
    for headers in ({}, {"x-delay": 0}, {"x-delay": -5000}, {"x-delay": [5000]}):
        ch.publish(exchange, "", headers=headers)
        assert ch.get(queue).headers == headers


def test_x_delay_may_be_an_integer_of_any_width_a_float_or_a_string_of_digits(ch, exchange):
    for delay in (*(Field(tag, 100) for tag in "suIil"), 100.9, "100"):
        clock = Stopwatch()
        ch.publish(exchange, "", headers={"x-delay": delay})
        assert ch.delivery().headers == {"x-delay": -100}
        assert clock.ms >= 95


@pytest.mark.parametrize(
    "kind, binding, expected",
    [
        ("direct", ("a.b",), ["a.b"]),
        ("fanout", ("",), ["a.c", "a.b"]),
        ("headers", ("", {"k": "a.b"}), ["a.b"]),
        # Promised by the plugin's README, though on RabbitMQ 4.2.5 it routes nothing by topic.
        ("topic", ("*.b",), ["a.b"]),
    ],
    ids=["direct", "fanout", "headers", "topic"],
)
def test_routing_follows_x_delayed_type(ch, kind, binding, expected):
    exchange = delayed(ch, kind)
    ch.consume(ch.bound_queue(exchange, *binding))
    for key, delay in [("a.c", 20), ("a.b", 60)]:
        ch.publish(exchange, key, key, headers={"x-delay": delay, "k": key})
    assert texts(ch.deliveries(len(expected))) == expected


def test_bindings_are_consulted_when_the_delay_ends(ch):
    exchange = delayed(ch)
    early, late = ch.bound_queue(exchange), ch.queue()
    ch.publish(exchange, "", "m", headers={"x-delay": 500})
    ch.unbind(early, exchange)
    ch.bind(late, exchange)
    assert (ch.wait_get(late).text, ch.drain(early)) == ("m", [])


def test_a_delayed_message_outlives_its_publishers_connection(ch, exchange, other):
    other.publish(exchange, "", "m", headers={"x-delay": 200})
    other.connection.drop()
    assert ch.delivery().text == "m"


def test_a_delayed_exchange_also_delays_what_another_exchange_forwards(ch, exchange):
    front = ch.exchange("fanout")
    ch.call("exchange.bind", source=front, destination=exchange)
    clock = Stopwatch()
    ch.publish(front, "", "m", headers={"x-delay": 200})
    assert ch.delivery().text == "m"
    assert clock.ms >= 195


def test_an_undelayed_unroutable_mandatory_message_is_returned(ch, exchange):
    ch.publish(exchange, "nowhere", mandatory=True)
    assert ch.expect("basic.return").reply_code == 312
