"""Kinds of mistake in routing and dead-lettering that other brokers once shipped."""

import pytest
from wire import Field, Stopwatch, eventually, texts


def feeding(target, **arguments):
    """The arguments of a queue whose dead letters go to `target`."""
    arguments |= {"dead_letter_exchange": "", "dead_letter_routing_key": target}
    return {"x-" + name.replace("_", "-"): value for name, value in arguments.items()}


def deaths(message):
    return [(death["queue"], death["reason"], death["count"]) for death in message.headers["x-death"]]


@pytest.mark.parametrize(
    "pattern, matching, others",
    [
        ("a.*.c.#", ["a.b.c", "a.b.c.d.e", "a..c"], ["a.c", "a.b.d"]),
        ("#.a.#.a.#", ["a.a", "b.a.b.a.b", "a.a.a"], ["a", "b.a.b"]),
        ("*.#.*", ["a.b", "a.b.c", "."], ["a", ""]),
        ("#.#.#.#.#.#.z", ["z", "a." * 12 + "z"], ["a." * 12 + "y"]),
    ],
)
def test_several_wildcards_in_one_pattern(ch, pattern, matching, others):
    exchange = ch.exchange("topic")
    queue = ch.bound_queue(exchange, pattern)
    for key in matching + others:
        ch.publish(exchange, key, key)
    assert ch.drain(queue) == matching


def test_names_and_keys_of_255_bytes_route_and_dead_letter(broker, ch):
    name, key = broker.exchange_name("e" * 242), "k" * 255
    dead = ch.bound_queue(ch.exchange("topic", name=name), key)
    queue = ch.queue(
        {"x-dead-letter-exchange": name, "x-dead-letter-routing-key": key}, broker.queue_name("q" * 242)
    )
    ch.put(queue, "m")
    ch.reject(ch.get(queue), requeue=False)
    message = ch.wait_get(dead)
    assert (message.exchange, message.routing_key, deaths(message)) == (name, key, [(queue, "rejected", 1)])


def test_a_headers_binding_matches_a_table_and_is_unbound_with_its_entries_in_any_order(ch):
    exchange = ch.exchange("headers")
    queue = ch.bound_queue(exchange, arguments={"who": {"id": 1}, "what": "order"})
    for body, who in ("same", 1), ("other", 2):
        ch.publish(exchange, "", body, headers={"what": "order", "who": {"id": who}})
    ch.unbind(queue, exchange, arguments={"what": "order", "who": {"id": 1}})
    ch.publish(exchange, "", "late", headers={"what": "order", "who": {"id": 1}})
    assert ch.drain(queue) == ["same"]


def test_every_exchange_bound_to_another_is_followed_and_each_copy_of_a_large_body_is_whole(ch):
    source, body = ch.exchange("fanout"), bytes(range(256)) * 1500
    inner = [ch.exchange("fanout", internal=True) for _ in range(3)]
    for exchange in inner:
        ch.call("exchange.bind", source=source, destination=exchange)
    queues = [ch.bound_queue(exchange) for exchange in inner]
    ch.publish(source, "", body)
    assert [ch.get(queue).body for queue in queues] == [body] * 3


def test_unbinding_one_queue_of_a_hash_exchange_leaves_another_of_the_same_weight(ch):
    exchange = ch.exchange("x-consistent-hash")
    leaving, staying = ch.bound_queue(exchange, "2"), ch.bound_queue(exchange, "2")
    ch.unbind(leaving, exchange, "2")
    for key in "abcdefgh":
        ch.publish(exchange, key, key)
    assert ch.drain(staying) == list("abcdefgh")


def test_a_publisher_follows_a_queue_that_is_deleted_and_declared_again(ch, other, q):
    ch.put(q, "old")
    other.call("queue.delete", queue=q)
    other.queue(name=q)
    ch.put(q, "new")
    assert other.drain(q) == ["new"]


def test_a_dead_letter_starts_a_fresh_lifetime_in_its_next_queue(ch, q):
    second = ch.queue(feeding(q, message_ttl=150))
    first = ch.queue(feeding(second, message_ttl=150))
    watch = Stopwatch()
    ch.put(first, "m")
    assert deaths(ch.wait_get(q)) == [(second, "expired", 1), (first, "expired", 1)]
    assert watch.ms >= 299


def test_a_message_sent_again_with_its_history_is_delayed_again_and_not_taken_for_a_cycle(ch, q):
    delay, headers = ch.queue(feeding(q, message_ttl=5)), {"own": Field("s", 7)}
    for _ in range(3):
        ch.put(delay, "m", headers=headers)
        headers = ch.wait_get(q, no_ack=True).fields
        assert headers["own"] == Field("s", 7)


def test_a_loop_through_two_waiting_queues_goes_on_as_long_as_each_round_has_a_reject(broker, ch):
    work = broker.queue_name()
    second = ch.queue(feeding(work, message_ttl=1))
    first = ch.queue(feeding(second, message_ttl=1))
    ch.consume(ch.queue(feeding(first), name=work))
    ch.put(work, "m")
    for _ in range(4):
        ch.reject(ch.delivery(), requeue=False)
    assert deaths(ch.delivery()) == [(second, "expired", 4), (first, "expired", 4), (work, "rejected", 4)]


def test_two_full_queues_that_overflow_into_each_other_come_to_rest(broker, ch):
    one, two = broker.queue_name(), broker.queue_name()
    ch.queue(feeding(two, max_length=200), name=one)
    ch.queue(feeding(one, max_length=200), name=two)
    ch.put(one, *["m"] * 401)
    eventually(lambda: [ch.inspect(queue).message_count for queue in (one, two)], [200, 200])


def test_a_cycle_is_cut_for_each_target_on_its_own(ch):
    exchange = ch.exchange("fanout")
    witness = ch.bound_queue(exchange)
    looping = [ch.queue({"x-dead-letter-exchange": exchange, "x-message-ttl": 1}) for _ in range(2)]
    for queue in looping:
        ch.bind(queue, exchange)
    ch.consume(witness, no_ack=True)
    ch.put(looping[0], "m")
    assert sorted(len(deaths(message)) for message in ch.deliveries(2)) == [1, 2]
    ch.assert_quiet()


@pytest.mark.parametrize("kind", ["classic", pytest.param("quorum", marks=pytest.mark.quorum)])
def test_what_overflows_at_once_is_dead_lettered_oldest_first(ch, kind):
    queue, dead = ch.queue_with_dead_letters({"x-queue-type": kind, "x-max-length-bytes": 5})
    ch.put(queue, *"abcde", "large")
    ch.consume(dead)
    assert texts(ch.deliveries(5)) == list("abcde")


@pytest.mark.quorum
def test_a_ladder_of_quorum_queues_passes_a_message_down_step_by_step(ch, q):
    """NServiceBus and Celery build their delays like this, with steps of up to 2^27 seconds."""
    below = ch.exchange("topic")
    ch.bind(q, below, "#")
    for level, lifetime in enumerate([20, 40, 2**27 * 1000]):
        exchange, skipped = ch.exchange("topic"), "*." * (2 - level)
        arguments = {"x-queue-type": "quorum", "x-message-ttl": lifetime, "x-dead-letter-exchange": below}
        queue = ch.queue(
            arguments | {"x-dead-letter-strategy": "at-least-once", "x-overflow": "reject-publish"}
        )
        ch.bind(queue, exchange, skipped + "1.#")
        ch.call("exchange.bind", source=exchange, destination=below, routing_key=skipped + "0.#")
        below = exchange
    ch.publish(below, "1.0.0.service", "in four years")
    ch.publish(below, "0.1.1.service", "soon")
    message = ch.wait_get(q)
    assert (message.text, len(deaths(message))) == ("soon", 2)


@pytest.mark.delayed
def test_a_delay_leaves_no_trace_of_death_and_is_not_repeated_when_the_message_dies(ch):
    exchange = ch.exchange("x-delayed-message", {"x-delayed-type": "direct"})
    queue = ch.queue({"x-dead-letter-exchange": exchange, "x-dead-letter-routing-key": "dead"})
    ch.bind(queue, exchange, "work")
    dead = ch.bound_queue(exchange, "dead")
    ch.publish(exchange, "work", "in 49 days", headers={"x-delay": 2**32 - 1})
    ch.publish(exchange, "work", "m", headers={"x-delay": 20})
    message = ch.wait_get(queue)
    assert (message.text, message.headers) == ("m", {"x-delay": -20})
    ch.reject(message, requeue=False)
    message = ch.wait_get(dead)
    assert (message.headers["x-delay"], deaths(message)) == (-20, [(queue, "rejected", 1)])
