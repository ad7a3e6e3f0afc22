"""Declaring and deleting exchanges, and the life of bindings."""

from wire import eventually


def test_the_standard_exchanges_exist_and_are_durable(ch):
    standard = {
        "direct": "direct",
        "fanout": "fanout",
        "topic": "topic",
        "headers": "headers",
        "match": "headers",
    }
    for suffix, kind in standard.items():
        assert ch.has_exchange("amq." + suffix)
        ch.exchange(kind, name="amq." + suffix, durable=True)


def test_a_new_exchange_may_not_take_the_amq_prefix(broker, ch):
    with ch.refuses(403, "exchange.declare"):
        ch.exchange(name=broker.exchange_name("amq.mine"))


def test_an_exchange_with_the_amq_prefix_cannot_be_deleted(broker, ch):
    with ch.refuses(403, "exchange.delete"):
        ch.call("exchange.delete", exchange=broker.exchange_name("amq.mine"))


def test_the_default_exchange_cannot_be_declared_deleted_or_bound(ch, q):
    attempts = {
        "exchange.declare": {"exchange": "", "type": "direct", "durable": True},
        "exchange.delete": {"exchange": ""},
        "exchange.bind": {"source": "", "destination": ch.exchange()},
        "queue.bind": {"queue": q, "exchange": "", "routing_key": "key"},
        "queue.unbind": {"queue": q, "exchange": "", "routing_key": q},
    }
    for method, arguments in attempts.items():
        with ch.refuses(403, method):
            ch.call(method, **arguments)


def test_an_unknown_exchange_type_is_refused(ch):
    with ch.refuses(406, "exchange.declare", "unknown exchange type"):
        ch.exchange("x-no-such-type")


def test_redeclaring_an_exchange_alike_keeps_its_bindings(ch):
    exchange = ch.exchange("fanout")
    queue = ch.bound_queue(exchange)
    ch.exchange("fanout", name=exchange)
    ch.publish(exchange, "", "m")
    assert ch.drain(queue) == ["m"]


def test_redeclaring_an_exchange_differently_names_the_difference(ch):
    exchange = ch.exchange("direct")
    changes = {
        "type": {"type": "fanout"},
        "durable": {"durable": True},
        "auto_delete": {"auto_delete": True},
        "internal": {"internal": True},
        "alternate-exchange": {"arguments": {"alternate-exchange": "elsewhere"}},
    }
    for what, change in changes.items():
        with ch.refuses(406, "exchange.declare", f"inequivalent arg '{what}' for exchange '{exchange}'"):
            ch.exchange(name=exchange, **change)


def test_unknown_exchange_arguments_play_no_part_in_equivalence(ch):
    exchange = ch.exchange(arguments={"colour": "red"})
    ch.exchange(name=exchange, arguments={"colour": "blue"})


def test_a_passive_declare_checks_only_that_the_exchange_exists(broker, ch):
    ch.exchange("topic", name=ch.exchange("direct"), passive=True, durable=True)
    missing = broker.exchange_name()
    with ch.refuses(404, "exchange.declare", f"no exchange '{missing}'"):
        ch.exchange(name=missing, passive=True)


def test_deleting_a_missing_exchange_succeeds(broker, ch):
    ch.call("exchange.delete", exchange=broker.exchange_name())


def test_deleting_an_exchange_removes_its_bindings(ch):
    exchange = ch.exchange("fanout")
    queue = ch.bound_queue(exchange)
    ch.call("exchange.delete", exchange=exchange)
    ch.exchange("fanout", name=exchange)
    ch.publish(exchange, "", "m")
    assert ch.drain(queue) == []


def test_if_unused_spares_an_exchange_that_has_bindings(ch):
    exchange = ch.exchange()
    queue = ch.bound_queue(exchange)
    with ch.refuses(406, "exchange.delete", "in use"):
        ch.call("exchange.delete", exchange=exchange, if_unused=True)
    ch.unbind(queue, exchange)
    ch.call("exchange.delete", exchange=exchange, if_unused=True)
    assert not ch.has_exchange(exchange)


def test_an_auto_delete_exchange_goes_with_its_last_binding(ch):
    exchange = ch.exchange(auto_delete=True)
    first, second = ch.bound_queue(exchange), ch.bound_queue(exchange)
    ch.unbind(first, exchange)
    assert ch.has_exchange(exchange)
    ch.call("queue.delete", queue=second)
    eventually(lambda: ch.has_exchange(exchange), False)


def test_an_internal_exchange_takes_messages_only_from_other_exchanges(ch):
    front, inner = ch.exchange("fanout"), ch.exchange("fanout", internal=True)
    queue = ch.bound_queue(inner)
    ch.call("exchange.bind", source=front, destination=inner)
    with ch.refuses(403, "basic.publish"):
        ch.publish(inner, "", "direct")
    ch.publish(front, "", "forwarded")
    assert ch.drain(queue) == ["forwarded"]


def test_binding_needs_both_ends_to_exist(broker, ch, q):
    exchange, missing = ch.exchange(), broker.queue_name()
    with ch.refuses(404, "queue.bind", f"no exchange '{missing}'"):
        ch.bind(q, missing)
    with ch.refuses(404, "queue.bind", f"no queue '{missing}'"):
        ch.bind(missing, exchange)
    with ch.refuses(404, "exchange.bind", f"no exchange '{missing}'"):
        ch.call("exchange.bind", source=exchange, destination=missing)


def test_binding_twice_makes_one_binding_and_unbinding_twice_succeeds(ch, q):
    exchange = ch.exchange()
    ch.bind(q, exchange, "key")
    ch.bind(q, exchange, "key")
    ch.publish(exchange, "key", "bound")
    ch.unbind(q, exchange, "key")
    ch.publish(exchange, "key", "unbound")
    ch.unbind(q, exchange, "key")
    assert ch.drain(q) == ["bound"]


def test_bindings_that_differ_only_in_arguments_are_distinct(ch, q):
    exchange = ch.exchange()
    ch.bind(q, exchange, "key", {"n": 1})
    ch.bind(q, exchange, "key", {"n": 2})
    ch.unbind(q, exchange, "key", {"n": 1})
    ch.publish(exchange, "key", "one left")
    ch.unbind(q, exchange, "key", {"n": 2})
    ch.publish(exchange, "key", "none left")
    assert ch.drain(q) == ["one left"]
