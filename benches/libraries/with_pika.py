"""Takes a URL and sizes. For each size and case it prints both, and the seconds for one item."""

import sys
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager

import pika

PERSISTENT = pika.BasicProperties(delivery_mode=2)
REPLY_TO = "amq.rabbitmq.reply-to"


def body(number: int) -> bytes:
    return b"%256d" % number


def check(received: bytes | None, number: int) -> None:
    if received != body(number):
        raise SystemExit(f"expected message {number}, got {received!r}")


def measure(url: pika.URLParameters, size: int) -> None:
    @contextmanager
    def timed(case: str, count: int) -> Iterator[range]:
        began = time.perf_counter()
        yield range(count)
        print(case, size, (time.perf_counter() - began) / count, sep="\t")

    with pika.BlockingConnection(url) as connection:
        channel, confirming = connection.channel(), connection.channel()
        confirming.confirm_delivery()
        channel.basic_qos(prefetch_count=100)
        queue = f"clients-{uuid.uuid4()}"
        channel.queue_declare(queue, durable=True)

        with timed("publish", size) as numbers:
            for number in numbers:
                channel.basic_publish("", queue, body(number))
            while channel.queue_declare(queue, passive=True).method.message_count < size:
                time.sleep(0.001)
        with timed("consume and ack", size) as numbers:
            for number, (delivery, _, received) in zip(numbers, channel.consume(queue), strict=False):
                check(received, number)
                channel.basic_ack(delivery.delivery_tag)
            channel.cancel()
        with timed("publish persistent, awaiting each confirm", size // 10) as numbers:
            for number in numbers:
                confirming.basic_publish("", queue, body(number), PERSISTENT)
        with timed("get and ack", size // 10) as numbers:
            for number in numbers:
                delivery, _, received = channel.basic_get(queue)
                check(received, number)
                channel.basic_ack(delivery.delivery_tag)

        replies: list[bytes] = []
        channel.basic_consume(REPLY_TO, lambda *reply: replies.append(reply[3]), auto_ack=True)
        channel.basic_consume(
            queue,
            lambda server, _, asked, text: server.basic_publish("", asked.reply_to, text),
            auto_ack=True,
        )
        with timed("call through direct reply-to", size // 10) as numbers:
            for number in numbers:
                channel.basic_publish("", queue, body(number), pika.BasicProperties(reply_to=REPLY_TO))
                while not replies:
                    connection.process_data_events(time_limit=None)
                check(replies.pop(), number)
        channel.queue_delete(queue)

    with timed("connect, open a channel and close", size // 100) as numbers:
        for _ in numbers:
            with pika.BlockingConnection(url) as connection:
                connection.channel()


if __name__ == "__main__":
    for text in sys.argv[2:]:
        measure(pika.URLParameters(sys.argv[1]), int(text))
