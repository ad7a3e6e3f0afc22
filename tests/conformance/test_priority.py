"""x-max-priority."""


def put_ranked(ch, queue, **priorities):
    for body, priority in priorities.items():
        ch.put(queue, body, priority=priority)


def test_higher_priorities_come_first_and_equals_keep_their_order(ch):
    queue = ch.queue({"x-max-priority": 5})
    put_ranked(ch, queue, a=1, b=5, c=3, d=5, e=1)
    assert ch.drain(queue) == ["b", "d", "c", "a", "e"]


def test_no_priority_ranks_as_zero(ch):
    queue = ch.queue({"x-max-priority": 5})
    put_ranked(ch, queue, a=0, b=None, c=0, d=1)
    assert ch.drain(queue) == ["d", "a", "b", "c"]


def test_a_priority_above_the_maximum_ranks_as_the_maximum_but_is_delivered_as_sent(ch):
    queue = ch.queue({"x-max-priority": 5})
    put_ranked(ch, queue, a=4, b=5, c=255, d=5)
    messages = [ch.get(queue) for _ in range(4)]
    assert [(m.text, m.properties["priority"]) for m in messages] == [
        ("b", 5),
        ("c", 255),
        ("d", 5),
        ("a", 4),
    ]


def test_a_queue_without_x_max_priority_ignores_priorities(ch, q):
    put_ranked(ch, q, a=1, b=9, c=5)
    assert ch.drain(q) == ["a", "b", "c"]


def test_an_urgent_message_overtakes_the_backlog_of_a_busy_consumer(ch):
    queue = ch.queue({"x-max-priority": 5})
    ch.qos(1)
    ch.consume(queue)
    put_ranked(ch, queue, held=0, waiting=0, urgent=5)
    ch.ack(ch.delivery())
    assert ch.delivery().text == "urgent"


def test_a_burst_reaches_a_waiting_consumer_in_the_order_of_arrival(conn, ch):
    queue, sender = ch.queue({"x-max-priority": 5}), conn.channel()
    ch.qos(2)
    ch.consume(queue)
    burst = [sender.content_frames("", queue, str(priority), priority=priority) for priority in (0, 2, 1, 5)]
    conn.write(b"".join(frame for frames in burst for frame in frames))
    held = ch.deliveries(2)
    ch.wait_for_depth(queue, 2)
    for message in held:
        ch.ack(message)
    assert [message.text for message in held + ch.deliveries(2)] == ["0", "2", "5", "1"]


def test_a_requeued_message_returns_to_the_front_of_its_own_priority(ch):
    queue = ch.queue({"x-max-priority": 5})
    put_ranked(ch, queue, a=2, b=2, c=1)
    held = ch.get(queue)
    put_ranked(ch, queue, d=3)
    ch.reject(held, requeue=True)
    ch.wait_for_depth(queue, 4)
    assert ch.drain(queue) == ["d", "a", "b", "c"]


def test_length_limit_and_purge_count_across_all_priorities(ch):
    queue = ch.queue({"x-max-priority": 5, "x-max-length": 2, "x-overflow": "reject-publish"})
    assert [ch.publish("", queue, priority=priority) for priority in (1, 3, 5)] == [True, True, False]
    assert ch.call("queue.purge", queue=queue).message_count == 2
