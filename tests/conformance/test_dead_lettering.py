"""Where dead letters go, and the history they carry."""

import time

from wire import Field, texts, typed


def history(message):
    return [(death["queue"], death["reason"], death["count"]) for death in message.headers["x-death"]]


def kill(ch, queue):
    ch.reject(ch.wait_get(queue), requeue=False)


def forwarding_to(queue):
    return {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": queue}


def test_a_rejected_message_carries_exactly_these_headers_and_field_types(ch):
    entry = ch.exchange()
    queue, dead = ch.queue_with_dead_letters()
    ch.bind(queue, entry, "key")
    ch.publish(entry, "key", "m")
    kill(ch, queue)
    fields = ch.wait_get(dead).fields
    died_at = fields["x-death"].value[0].value["time"].value
    assert abs(died_at - time.time()) < 60
    death = {
        "count": Field("l", 1),
        "reason": "rejected",
        "queue": queue,
        "time": Field("T", died_at),
        "exchange": entry,
        "routing-keys": ["key"],
    }
    expected = {"x-death": [death]}
    for which in ("first", "last"):
        expected[f"x-{which}-death-reason"] = "rejected"
        expected[f"x-{which}-death-queue"] = queue
        expected[f"x-{which}-death-exchange"] = entry
    assert fields == typed(expected).value


def test_a_dead_letter_is_a_fresh_delivery_with_its_old_key_body_and_properties(ch):
    exchange = ch.exchange("direct")
    queue = ch.queue({"x-dead-letter-exchange": exchange})
    dead = ch.bound_queue(exchange, queue)
    properties = {"delivery_mode": 2, "priority": 3, "message_id": "id", "reply_to": "me"}
    ch.put(queue, "body", headers={"n": Field("s", 7)}, **properties)
    ch.reject(ch.get(queue), requeue=True)
    kill(ch, queue)
    message = ch.wait_get(dead)
    assert (message.exchange, message.routing_key, message.redelivered) == (exchange, queue, False)
    assert (message.text, message.properties, message.fields["n"]) == ("body", properties, Field("s", 7))


def test_a_dead_letter_routing_key_replaces_the_key_which_x_death_remembers(ch):
    dead = ch.queue()
    queue = ch.queue(forwarding_to(dead))
    ch.put(queue, "m")
    kill(ch, queue)
    message = ch.wait_get(dead)
    assert (message.exchange, message.routing_key) == ("", dead)
    assert message.headers["x-death"][0]["routing-keys"] == [queue]


def test_a_multiple_nack_dead_letters_in_order(ch):
    queue, dead = ch.queue_with_dead_letters()
    ch.put(queue, *"abc")
    ch.consume(queue)
    ch.nack(ch.deliveries(3)[-1], requeue=False, multiple=True)
    ch.consume(dead)
    assert texts(ch.deliveries(3)) == ["a", "b", "c"]


def test_the_expiration_property_moves_into_x_death(ch):
    queue, dead = ch.queue_with_dead_letters()
    ch.put(queue, "m", expiration="20")
    message = ch.wait_get(dead)
    assert "expiration" not in message.properties
    assert message.fields["x-death"].value[0].value["original-expiration"] == Field("S", "20")


def test_expiry_by_queue_ttl_records_no_original_expiration(ch):
    queue, dead = ch.queue_with_dead_letters({"x-message-ttl": 10})
    ch.put(queue, "m")
    (death,) = ch.wait_get(dead).headers["x-death"]
    assert sorted(death) == ["count", "exchange", "queue", "reason", "routing-keys", "time"]


def test_x_death_lists_the_latest_death_first_and_the_first_death_headers_stay(ch):
    second, dead = ch.queue_with_dead_letters({"x-message-ttl": 10})
    entry, first = ch.exchange("fanout"), ch.queue(forwarding_to(second))
    ch.bind(first, entry)
    ch.publish(entry, "key")
    kill(ch, first)
    message = ch.wait_get(dead)
    assert history(message) == [(second, "expired", 1), (first, "rejected", 1)]
    for which, expected in {"first": [first, "rejected", entry], "last": [second, "expired", ""]}.items():
        assert [
            message.headers[f"x-{which}-death-{part}"] for part in ("queue", "reason", "exchange")
        ] == expected


def test_a_retry_loop_through_a_reject_counts_its_rounds(broker, ch):
    work = broker.queue_name()
    wait = ch.queue({"x-message-ttl": 10, **forwarding_to(work)})
    ch.queue(forwarding_to(wait), name=work)
    ch.put(work, "m")
    for _ in range(3):
        kill(ch, work)
    assert history(ch.wait_get(work)) == [(wait, "expired", 3), (work, "rejected", 3)]


def test_one_queue_has_a_separate_entry_for_each_reason(broker, ch):
    queue, parked = broker.queue_name(), broker.queue_name()
    ch.queue({"x-max-length": 1, **forwarding_to(parked)}, name=queue)
    ch.queue(forwarding_to(queue), name=parked)
    ch.put(queue, "m")
    kill(ch, queue)
    kill(ch, parked)
    ch.wait_for_depth(queue, 1)
    ch.put(queue, "pushes it out")
    assert history(ch.wait_get(parked)) == [
        (queue, "maxlen", 1),
        (parked, "rejected", 1),
        (queue, "rejected", 1),
    ]


def test_a_queue_may_dead_letter_rejected_messages_to_itself(broker, ch):
    queue = broker.queue_name()
    ch.queue(forwarding_to(queue), name=queue)
    ch.put(queue, "m")
    kill(ch, queue)
    kill(ch, queue)
    assert history(ch.wait_get(queue)) == [(queue, "rejected", 2)]


def test_a_cycle_with_no_reject_in_it_is_cut_but_other_queues_get_their_copy(ch):
    to_a, to_b = ch.exchange("fanout"), ch.exchange("fanout")
    a = ch.queue({"x-message-ttl": 10, "x-dead-letter-exchange": to_b})
    b = ch.queue({"x-message-ttl": 10, "x-dead-letter-exchange": to_a})
    ch.bind(a, to_a)
    ch.bind(b, to_b)
    ch.consume(ch.bound_queue(to_a))
    ch.put(a, "m")
    assert history(ch.delivery()) == [(b, "expired", 1), (a, "expired", 1)]
    ch.assert_quiet()
    assert (ch.drain(a), ch.drain(b)) == ([], [])


def test_the_count_starts_again_when_a_client_republishes_with_x_death(ch):
    queue, dead = ch.queue_with_dead_letters()
    ch.put(queue, "m")
    kill(ch, queue)
    ch.put(queue, "m", headers=ch.wait_get(dead).fields)
    kill(ch, queue)
    assert history(ch.wait_get(dead)) == [(queue, "rejected", 1)]


def test_cc_keys_route_a_dead_letter_unless_its_key_is_replaced(ch):
    exchange = ch.exchange("direct")
    copy, replaced = ch.bound_queue(exchange, "cc"), ch.bound_queue(exchange, "new")
    keeping = ch.queue({"x-dead-letter-exchange": exchange})
    replacing = ch.queue({"x-dead-letter-exchange": exchange, "x-dead-letter-routing-key": "new"})
    for queue in (replacing, keeping):
        ch.put(queue, queue, headers={"CC": ["cc"]})
        kill(ch, queue)
    assert ch.wait_get(replaced).text == replacing
    message = ch.wait_get(copy)
    assert (message.text, message.headers["x-death"][0]["routing-keys"]) == (keeping, [keeping, "cc"])
    assert ch.drain(copy) == []


def test_the_dead_letter_exchange_is_looked_up_at_each_death(broker, ch):
    exchange = broker.exchange_name()
    queue = ch.queue({"x-dead-letter-exchange": exchange, "x-max-length": 1})
    ch.put(queue, "lost", "saved")
    ch.wait_for_depth(queue, 1)
    dead = ch.bound_queue(ch.exchange("fanout", name=exchange))
    kill(ch, queue)
    assert ch.wait_get(dead).text == "saved"


def test_an_unroutable_dead_letter_follows_the_alternate_exchange(ch):
    alternate = ch.exchange("fanout")
    rest = ch.bound_queue(alternate)
    queue = ch.queue({"x-dead-letter-exchange": ch.exchange("direct", {"alternate-exchange": alternate})})
    ch.put(queue, "m")
    kill(ch, queue)
    assert ch.wait_get(rest).text == "m"


def test_ack_purge_and_delete_dead_letter_nothing(ch):
    queue, dead = ch.queue_with_dead_letters()
    ch.consume(dead)
    ch.put(queue, "acked", "purged")
    ch.ack(ch.get(queue))
    ch.call("queue.purge", queue=queue)
    ch.put(queue, "deleted")
    ch.call("queue.delete", queue=queue)
    ch.assert_quiet()
