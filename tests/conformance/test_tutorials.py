"""What popular RabbitMQ tutorials have a newcomer try, run through a stock client (pika).

Arguments and values are the tutorials' own; only the names get a unique suffix.
"""

import json
import time

import pika
import pytest
from pika import BasicProperties
from pika.exceptions import ChannelClosedByBroker, UnroutableError
from wire import PATIENCE, Stopwatch, eventually

pytestmark = pytest.mark.filterwarnings("ignore:BlockingConnection is deprecated")

GREETING = "Hello, delayed queue!"
PRIORITIES = [1, 5, 1, 2, 3, 4, 5, 5, 0, 3, 6, 10, 4, 100, 99, 98]


@pytest.fixture
def client(broker):
    """A pika channel with publisher confirms."""
    connection = pika.BlockingConnection(pika.URLParameters(broker.url))
    channel = connection.channel()
    channel.confirm_delivery()
    yield channel
    if connection.is_open:
        connection.close()


@pytest.fixture
def queue(broker, client):
    def declare(label, arguments=None, exchange=None, keys=("",)):
        name = broker.queue_name(label)
        client.queue_declare(name, durable=True, arguments=arguments)
        for key in keys if exchange else ():
            client.queue_bind(name, exchange, key)
        return name

    return declare


@pytest.fixture
def exchange(broker, client):
    def declare(label, kind, arguments=None):
        name = broker.exchange_name(label)
        client.exchange_declare(name, kind, durable=True, arguments=arguments)
        return name

    return declare


class Listener:
    """A consumer that notes what it is given and, unless told otherwise, acknowledges it."""

    def __init__(self, channel, queue, ack=True):
        self.channel, self.ack, self.bodies = channel, ack, []
        channel.basic_consume(queue, self._on_message)

    def _on_message(self, channel, method, properties, body):
        self.bodies.append(body.decode())
        self.method, self.properties = method, properties
        if self.ack:
            channel.basic_ack(method.delivery_tag)

    def wait(self, count=1, patience=PATIENCE):
        deadline = time.monotonic() + patience
        while len(self.bodies) < count and time.monotonic() < deadline:
            self.channel.connection.process_data_events(0.01)
        return self.bodies


def drain(client, queue):
    return [body.decode() for body in iter(lambda: client.basic_get(queue, auto_ack=True)[2], None)]


def depth(client, queue):
    return client.queue_declare(queue, passive=True).method.message_count


# Temporary and lazy queues


def test_a_temporary_queue_is_named_by_the_broker_private_and_gone_with_its_connection(client, ch):
    name = client.queue_declare("", exclusive=True, auto_delete=True).method.queue
    assert name.startswith("amq.gen-")
    with ch.refuses(405, "basic.consume"):
        ch.consume(name)
    client.connection.close()
    eventually(lambda: ch.has_queue(name), False)


def test_a_lazy_queue_holds_a_backlog_and_gives_it_back_in_order(client, queue):
    name, backlog = queue("myqueue", {"x-queue-mode": "lazy"}), [str(n) for n in range(50)]
    for body in backlog:
        client.basic_publish("", name, body, BasicProperties(delivery_mode=2))
    assert Listener(client, name).wait(50) == backlog


def test_a_queue_becomes_lazy_only_by_being_deleted_and_declared_again(client, queue):
    for original in (None, {"x-queue-mode": "default"}):
        name = queue("myqueue", original)
        with pytest.raises(ChannelClosedByBroker) as refusal:
            client.connection.channel().queue_declare(name, durable=True, arguments={"x-queue-mode": "lazy"})
        assert refusal.value.reply_code == 406
        assert refusal.value.reply_text.startswith("PRECONDITION_FAILED - inequivalent arg 'x-queue-mode'")
        client.queue_delete(name)
        client.queue_declare(name, durable=True, arguments={"x-queue-mode": "lazy"})


# Priorities


def send_ranked(client, queue, priorities):
    for priority in priorities:
        # The property is one octet, and the Java client sends the low eight bits.
        client.basic_publish("", queue, f"queue{priority}", BasicProperties(priority=priority & 0xFF))


def named(priorities):
    return [f"queue{priority}" for priority in priorities]


def test_the_one_urgent_message_of_ten_is_consumed_first(client, queue, exchange):
    fanout = exchange("priority.exchange", "fanout")
    name = queue("priority.queue", {"x-max-priority": 10}, fanout)
    for n in range(10):
        client.basic_publish(
            fanout, "", f"info{n}", BasicProperties(delivery_mode=2, priority=8 if n == 5 else 0)
        )
    assert Listener(client, name).wait(10) == [f"info{n}" for n in (5, 0, 1, 2, 3, 4, 6, 7, 8, 9)]


def test_priorities_change_nothing_for_a_consumer_that_keeps_up(client, queue):
    name = queue("queue", {"x-max-priority": 255, "x-max-length": 9999})
    listener = Listener(client, name)
    send_ranked(client, name, PRIORITIES)
    assert listener.wait(16) == named(PRIORITIES)


def test_a_consumer_started_after_the_producer_sees_descending_priorities(client, queue):
    name = queue("queue", {"x-max-priority": 255, "x-max-length": 9999})
    send_ranked(client, name, PRIORITIES)
    assert Listener(client, name).wait(16) == named([100, 99, 98, 10, 6, 5, 5, 5, 4, 4, 3, 3, 2, 1, 1, 0])


def test_priorities_above_255_rank_by_the_octet_the_client_cut_them_to(client, queue):
    name = queue("queue", {"x-max-priority": 255, "x-max-length": 9999})
    send_ranked(
        client, name, [1, 5, 1, 2, 9998, 3, 4, 5, 999, 5, 0, 3, 6, 10, 4, 1000, 9999, 100, 99, 98, 899]
    )
    assert Listener(client, name).wait(21) == named(
        [1000, 999, 899, 100, 99, 98, 9999, 9998, 10, 6, 5, 5, 5, 4, 4, 3, 3, 2, 1, 1, 0]
    )


def test_a_maximum_priority_of_9999_is_refused(queue):
    with pytest.raises(ChannelClosedByBroker) as refusal:
        queue("queue", {"x-max-priority": 9999})
    assert refusal.value.reply_code == 406


# An order service


def test_a_fanout_exchange_tells_every_subscriber(client, queue, exchange):
    fanout = exchange("order.fanout", "fanout")
    subscribers = [queue(label, exchange=fanout) for label in ("mail", "audit")]
    client.basic_publish(fanout, "", "ordered")
    assert [drain(client, name) for name in subscribers] == [["ordered"], ["ordered"]]


def test_a_direct_exchange_passes_the_two_payment_keys_a_queue_asked_for(client, queue, exchange):
    direct = exchange("order.direct", "direct")
    name = queue("order.queue", exchange=direct, keys=["pay.success", "pay.refund"])
    for key in ("pay.success", "pay.failed", "pay.refund"):
        client.basic_publish(direct, key, key)
    assert drain(client, name) == ["pay.success", "pay.refund"]


def test_a_topic_exchange_sorts_order_events_by_pattern(client, queue, exchange):
    topic = exchange("order.exchange", "topic")
    expected = {
        "order.#": ["order.create", "order.pay.success", "order.pay.error"],
        "order.*": ["order.create"],
        "#.error": ["order.pay.error", "stock.error"],
    }
    queues = {pattern: queue("events", exchange=topic, keys=[pattern]) for pattern in expected}
    for key in ("order.create", "order.pay.success", "order.pay.error", "stock.error"):
        client.basic_publish(topic, key, key)
    assert {pattern: drain(client, name) for pattern, name in queues.items()} == expected


def test_a_persistent_order_reaches_its_listener_with_its_message_id(client, queue, exchange):
    topic = exchange("order.exchange", "topic")
    listener = Listener(client, queue("order.queue", exchange=topic, keys=["order.created"]))
    sent = BasicProperties(
        "application/json", delivery_mode=2, message_id="m-1", headers={"__TypeId__": "Order"}
    )
    client.basic_publish(topic, "order.created", json.dumps({"id": 1}), sent)
    assert listener.wait() == ['{"id": 1}']
    assert vars(listener.properties) == vars(sent)


def test_with_prefetch_1_the_fast_worker_takes_all_that_the_slow_one_has_no_time_for(client, queue):
    name, workers = queue("work.queue"), [client.connection.channel() for _ in range(2)]
    for channel in workers:
        channel.basic_qos(prefetch_count=1)
    slow, fast = Listener(workers[0], name, ack=False), Listener(workers[1], name)
    jobs = [str(n) for n in range(10)]
    for job in jobs:
        client.basic_publish("", name, job)
    assert (len(fast.wait(9)), len(slow.wait(1))) == (9, 1)
    assert sorted(fast.bodies + slow.bodies) == jobs


def test_a_publisher_hears_a_confirm_for_a_routed_order_and_a_return_for_a_stray(client, queue, exchange):
    topic = exchange("order.exchange", "topic")
    name = queue("order.queue", exchange=topic, keys=["order.created"])
    client.basic_publish(topic, "order.created", "routed", mandatory=True)
    with pytest.raises(UnroutableError) as failure:
        client.basic_publish(topic, "order.mistyped", "stray", mandatory=True)
    (back,) = failure.value.messages
    assert (back.method.reply_code, back.method.reply_text, back.body) == (312, "NO_ROUTE", b"stray")
    assert drain(client, name) == ["routed"]


def test_a_listener_that_gives_up_republishes_to_an_error_exchange_and_acks(client, queue, exchange):
    errors = exchange("error.exchange", "direct")
    parked, work = queue("error.queue", exchange=errors, keys=["error.routingKey"]), queue("order.queue")
    client.basic_publish("", work, "bad order")
    worker = client.connection.channel()
    method, _, body = worker.basic_get(work)
    notes = {
        "x-exception-message": "no such order",
        "x-exception-stacktrace": "\tat OrderConsumer.handleOrder\n" * 500,
        "x-original-exchange": method.exchange,
        "x-original-routingKey": method.routing_key,
    }
    worker.basic_publish(errors, "error.routingKey", body, BasicProperties(delivery_mode=2, headers=notes))
    worker.basic_ack(method.delivery_tag)
    worker.close()
    listener = Listener(client, parked)
    assert (listener.wait(), listener.properties.headers) == (["bad order"], notes)
    assert drain(client, work) == []


# Delays


def test_a_5_second_ttl_and_a_dead_letter_exchange_make_a_5_second_delay(client, queue, exchange):
    dead = exchange("dead.exchange", "direct")
    listener = Listener(client, queue("delay.queue", exchange=dead, keys=["delay.key"]))
    arguments = {
        "x-dead-letter-exchange": dead,
        "x-dead-letter-routing-key": "delay.key",
        "x-message-ttl": 5000,
    }
    waiting, clock = queue("ttl.queue", arguments), Stopwatch()
    client.basic_publish("", waiting, "cancel the order")
    assert listener.wait(patience=7) == ["cancel the order"]
    assert clock.ms >= 4990
    assert (listener.method.exchange, listener.method.routing_key) == (dead, "delay.key")
    assert listener.properties.headers["x-first-death-reason"] == "expired"


@pytest.mark.parametrize(
    "kind, arguments",
    [
        pytest.param("direct", None, id="direct"),
        pytest.param(
            "x-delayed-message", {"x-delayed-type": "direct"}, id="plugin", marks=pytest.mark.delayed
        ),
    ],
)
def test_a_queue_that_dead_letters_to_itself_loses_the_message_instead_of_delaying_it(
    broker, client, exchange, kind, arguments
):
    """The tutorial promises delivery after 10 s. With no x-delay header the message is ready at
    once; the queue's shorter TTL expires it after 5 s, and the cycle rule then drops it."""
    entry, name = exchange("delayed_exchange", kind, arguments), broker.queue_name("delayed_queue")
    loop = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": name, "x-message-ttl": 5000}
    client.queue_declare(name, durable=True, arguments=loop)
    client.queue_bind(name, entry, "delayed_routing_key")
    clock = Stopwatch()
    client.basic_publish(entry, "delayed_routing_key", GREETING, BasicProperties(expiration="10000"))
    assert depth(client, name) == 1
    eventually(lambda: depth(client, name), 0, patience=7)
    assert clock.ms >= 4990
    assert Listener(client, name).wait(patience=0.2) == []


@pytest.mark.delayed
def test_an_x_delay_of_5_seconds_holds_the_message_and_its_5_second_expiration_starts_afterwards(
    broker, client, exchange
):
    entry = exchange("delayed-exchange", "x-delayed-message", {"x-delayed-type": "direct"})
    name = broker.queue_name("delayed-queue")
    loop = {"x-dead-letter-exchange": entry, "x-dead-letter-routing-key": name, "x-message-ttl": 5000}
    client.queue_declare(name, durable=True, arguments=loop)
    client.queue_bind(name, entry, name)
    clock = Stopwatch()
    client.basic_publish(entry, name, GREETING, BasicProperties(headers={"x-delay": 5000}, expiration="5000"))
    eventually(lambda: depth(client, name), 1, patience=7)
    assert clock.ms >= 4990
    clock.sleep_until(5300)
    client.basic_qos(prefetch_count=1)
    listener = Listener(client, name)
    assert listener.wait() == [GREETING]
    assert "x-death" not in listener.properties.headers


@pytest.mark.delayed
def test_a_30_second_delay_is_confirmed_at_once_and_holds_back_no_shorter_one(client, queue, exchange):
    entry = exchange("delay.exchange", "x-delayed-message", {"x-delayed-type": "direct"})
    listener = Listener(client, queue("delay.queue", exchange=entry, keys=["delay.key"]))
    for delay in (30000, 300):
        client.basic_publish(entry, "delay.key", str(delay), BasicProperties(headers={"x-delay": delay}))
    assert listener.wait() == ["300"]
    assert listener.wait(2, patience=0.3) == ["300"]
