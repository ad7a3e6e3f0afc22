"""A real Celery worker, with its remote control, gossip and results over AMQP."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager

import tasks
from wire import eventually

PATIENCE = 60


@contextmanager
def worker(leveret, queue_type):
    environment = os.environ | {"AMQP_URL": leveret.url, "QUEUE_TYPE": queue_type, "C_FORCE_ROOT": "1"}
    with subprocess.Popen(
        [sys.executable, tasks.__file__], env=environment, start_new_session=True
    ) as process:
        try:
            yield
        finally:
            os.killpg(process.pid, signal.SIGKILL)


def square(app, number, **options):
    return app.send_task("square", [number], **options)


def test_a_worker_goes_on_behind_more_countdown_tasks_than_its_prefetch_and_after_a_kill(leveret):
    with tasks.create(leveret.url, "classic") as app, worker(leveret, "classic"):
        for number in range(10):
            square(app, number, countdown=3600)
        results = [square(app, number, countdown=number % 2) for number in range(20)]
        assert [result.get(PATIENCE) for result in results] == [number**2 for number in range(20)]
        leveret.crash_and_restart()

        with tasks.create(leveret.url, "classic") as app:
            assert square(app, 7).get(PATIENCE) == 49

            def scheduled():
                answers = app.control.inspect(limit=1).scheduled() or {}
                return {task["request"]["args"][0] for waiting in answers.values() for task in waiting}

            eventually(scheduled, set(range(10)), PATIENCE)


def test_countdowns_on_a_quorum_queue_come_through_the_native_delay_ladder(leveret):
    with tasks.create(leveret.url, "quorum") as app, worker(leveret, "quorum"):
        assert square(app, 2).get(PATIENCE) == 4
        for number in range(5):
            square(app, number, countdown=3600)
        assert square(app, 3, countdown=3).get(PATIENCE) == 9
