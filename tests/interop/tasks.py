"""The Celery application that test_celery.py and its worker share."""

import os

from celery import Celery


def square(number):
    return number**2


def create(url, queue_type):
    app = Celery("tasks", broker=url, backend="rpc://")
    app.conf.update(
        broker_transport_options={"confirm_publish": True},
        task_acks_late=True,
        task_default_queue_type=queue_type,
        # On a quorum queue a countdown waits in Celery's ladder of TTL queues, which needs a topic exchange.
        task_default_exchange_type="topic" if queue_type == "quorum" else "direct",
        worker_prefetch_multiplier=2,
    )
    app.task(square, name="square")
    return app


if __name__ == "__main__":
    create(os.environ["AMQP_URL"], os.environ["QUEUE_TYPE"]).worker_main(
        ["worker", "--concurrency=1", "--loglevel=info"]
    )
