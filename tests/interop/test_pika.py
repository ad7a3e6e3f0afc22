"""pika's blocking connection, which has no recovery of its own: the application connects again."""

from itertools import islice

import pika
import pytest
from pika.exceptions import AMQPConnectionError, NackError, UnroutableError

PERSISTENT = pika.BasicProperties(delivery_mode=pika.DeliveryMode.Persistent)


def test_workers_share_a_queue_and_one_takes_over_from_another(connect):
    producer, steady, failing = connect(), connect(), connect()
    producer.queue_declare("work", durable=True)
    for number in range(100):
        producer.basic_publish("", "work", str(number), PERSISTENT)
    failing.basic_qos(prefetch_count=5)
    assert [int(body) for _, _, body in islice(failing.consume("work"), 5)] == list(range(5))

    steady.basic_qos(prefetch_count=5)
    done = []
    for method, _, body in islice(steady.consume("work"), 100):
        done.append((int(body), method.redelivered))
        steady.basic_ack(method.delivery_tag)
        if len(done) == 50:
            failing.connection.close()
    assert sorted(done) == [(number, number < 5) for number in range(100)]


@pytest.mark.parametrize("replies", ["amq.rabbitmq.reply-to", ""], ids=["direct", "server-named"])
def test_calls_are_answered(connect, replies):
    client, server, answers = connect(), connect(), {}
    server.queue_declare("square")
    replies = replies or client.queue_declare("", exclusive=True).method.queue
    client.basic_consume(
        replies, lambda _, __, reply, body: answers.update({reply.correlation_id: int(body)}), auto_ack=True
    )
    for number in range(20):
        client.basic_publish(
            "", "square", str(number), pika.BasicProperties(reply_to=replies, correlation_id=f"call {number}")
        )
    for _, call, body in islice(server.consume("square", auto_ack=True), 20):
        server.basic_publish(
            "", call.reply_to, str(int(body) ** 2), pika.BasicProperties(correlation_id=call.correlation_id)
        )
    while len(answers) < 20:
        client.connection.process_data_events(time_limit=None)
    assert answers == {f"call {number}": number**2 for number in range(20)}


def test_confirms_tell_of_a_full_queue_and_a_missing_route(connect):
    channel = connect()
    channel.confirm_delivery()
    channel.queue_declare("small", arguments={"x-max-length": 1, "x-overflow": "reject-publish"})
    channel.basic_publish("", "small", "fits", mandatory=True)
    with pytest.raises(NackError):
        channel.basic_publish("", "small", "does not fit")
    with pytest.raises(UnroutableError):
        channel.basic_publish("", "nowhere", "lost", mandatory=True)


def test_confirmed_and_committed_messages_outlive_a_kill(connect, leveret):
    channel = connect()
    channel.exchange_declare("orders", "topic", durable=True)
    channel.queue_declare("new", durable=True)
    channel.queue_bind("new", "orders", "*.new")
    channel.confirm_delivery()
    channel.basic_publish("orders", "eu.new", "confirmed", PERSISTENT)
    transaction = channel.connection.channel()
    transaction.tx_select()
    transaction.basic_publish("orders", "eu.new", "committed", PERSISTENT)
    transaction.tx_commit()
    transaction.basic_publish("orders", "eu.new", "never committed", PERSISTENT)

    leveret.crash_and_restart()
    with pytest.raises(AMQPConnectionError):
        channel.basic_get("new")
    channel = connect()
    channel.basic_publish("orders", "us.new", "later")
    assert [channel.basic_get("new")[2] for _ in range(4)] == [b"confirmed", b"committed", b"later", None]
