"""Which queues a message reaches."""

import pytest
from wire import Field, eventually

TOPIC_KEYS = ["", "a", "b", "A", "a.b", "a.c", "b.a", "a.b.c", "a.b.b.c", "a.", ".a", "a..c", ".", "ab", "a*"]


def test_the_default_exchange_routes_to_the_queue_named_by_the_key(ch, q):
    bystander = ch.queue()
    ch.publish("", q, "m")
    message = ch.get(q)
    assert (message.exchange, message.routing_key, message.text) == ("", q, "m")
    assert ch.drain(bystander) == []


def test_direct_routes_to_every_queue_bound_with_exactly_the_key(ch):
    exchange = ch.exchange("direct")
    queues = [ch.bound_queue(exchange, key) for key in ("red", "red", "", "#")]
    for key in ("red", "Red", "red.x", "", "#"):
        ch.publish(exchange, key, key)
    assert [ch.drain(queue) for queue in queues] == [["red"], ["red"], [""], ["#"]]


def test_fanout_ignores_keys_but_passes_them_on(ch):
    exchange = ch.exchange("fanout")
    queues = [ch.bound_queue(exchange, key) for key in ("", "one")]
    ch.publish(exchange, "another")
    assert [ch.get(queue).routing_key for queue in queues] == ["another", "another"]


@pytest.mark.parametrize(
    "expected",
    [
        pytest.param(
            {"a.b": ["a.b"], "a": ["a"], "": [""], "a..c": ["a..c"], "a*": ["a*"], "a#": []}, id="literal"
        ),
        pytest.param(
            {
                "*": ["a", "b", "A", "ab", "a*"],
                "a.*": ["a.b", "a.c", "a."],
                "*.*": ["a.b", "a.c", "b.a", "a.", ".a", "."],
                "a.*.c": ["a.b.c", "a..c"],
            },
            id="star is one word, even an empty one",
        ),
        pytest.param(
            {
                "#": TOPIC_KEYS,
                "#.#": TOPIC_KEYS,
                "a.#": ["a", "a.b", "a.c", "a.b.c", "a.b.b.c", "a.", "a..c"],
                "#.a": ["a", "b.a", ".a"],
                "a.#.c": ["a.c", "a.b.c", "a.b.b.c", "a..c"],
                "#.b.#": ["b", "a.b", "b.a", "a.b.c", "a.b.b.c"],
            },
            id="hash is any number of words",
        ),
        pytest.param({"#.*": TOPIC_KEYS[1:], "*.#.*.c": ["a.b.c", "a.b.b.c", "a..c"]}, id="mixed"),
    ],
)
def test_topic_patterns_match_word_by_word(ch, expected):
    exchange = ch.exchange("topic")
    queues = {pattern: ch.bound_queue(exchange, pattern) for pattern in expected}
    for key in TOPIC_KEYS:
        ch.publish(exchange, key, key)
    assert {pattern: ch.drain(queue) for pattern, queue in queues.items()} == expected


def test_a_queue_matched_by_several_bindings_gets_one_copy(ch, q):
    exchange = ch.exchange("topic")
    for pattern in ("a.b", "a.*", "#"):
        ch.bind(q, exchange, pattern)
    ch.publish(exchange, "a.b", "m")
    assert ch.drain(q) == ["m"]


def test_unbinding_a_topic_pattern_leaves_those_that_share_its_prefix(ch, q):
    exchange = ch.exchange("topic")
    for pattern in ("a", "a.*", "a.*.c"):
        ch.bind(q, exchange, pattern)
    ch.unbind(q, exchange, "a.*")
    for key in ("a", "a.b", "a.b.c"):
        ch.publish(exchange, key, key)
    assert ch.drain(q) == ["a", "a.b.c"]


def matched(ch, binding, **messages):
    """The names of the header sets in `messages` that a headers binding lets through."""
    exchange = ch.exchange("headers")
    queue = ch.bound_queue(exchange, "ignored", binding)
    for name, headers in messages.items():
        ch.publish(exchange, "", name, headers=headers)
    return ch.drain(queue)


@pytest.mark.parametrize(
    "mode, expected",
    [
        (None, ["both", "everything"]),
        ("all", ["both", "everything"]),
        ("any", ["one", "both", "everything"]),
        ("all-with-x", ["everything"]),
        ("any-with-x", ["one", "both", "only_x", "everything"]),
    ],
)
def test_x_match_decides_how_many_headers_must_match_and_whether_x_ones_count(ch, mode, expected):
    wanted = {"a": 1, "b": "two", "x-c": 3}
    binding = {**wanted, "x-match": mode} if mode else wanted
    assert expected == matched(
        ch,
        binding,
        none=None,
        wrong={"a": 2, "b": "Two"},
        one={"a": 1},
        both={"a": 1, "b": "two"},
        only_x={"x-c": 3},
        everything={**wanted, "extra": True},
    )


def test_with_nothing_to_match_all_takes_every_message_and_any_takes_none(ch):
    assert matched(ch, {"x-match": "all"}, bare=None, some={"a": 1}) == ["bare", "some"]
    assert matched(ch, {"x-match": "any"}, bare=None, some={"a": 1}) == []


def test_header_integers_match_across_widths_but_not_their_spelling(ch):
    candidates = {"int8": {"n": Field("b", 7)}, "int64": {"n": Field("l", 7)}, "text": {"n": "7"}}
    assert matched(ch, {"n": Field("I", 7)}, **candidates) == ["int8", "int64"]


def test_a_void_binding_value_asks_only_that_the_header_be_present(ch):
    assert matched(ch, {"a": None}, present={"a": "any"}, absent={"b": 1}) == ["present"]


def test_an_invalid_x_match_is_refused_when_binding(ch, q):
    exchange = ch.exchange("headers")
    for mode in ("most", 1):
        with ch.refuses(406, "queue.bind"):
            ch.bind(q, exchange, "", {"x-match": mode})


def test_an_unroutable_message_goes_to_the_alternate_exchange_and_is_not_returned(ch):
    alternate = ch.exchange("fanout")
    exchange = ch.exchange("direct", {"alternate-exchange": alternate})
    routed, rest = ch.bound_queue(exchange, "known"), ch.bound_queue(alternate)
    ch.publish(exchange, "known", "routed", mandatory=True)
    ch.publish(exchange, "unknown", "stray", mandatory=True)
    assert ch.inbox == []
    stray = ch.get(rest)
    assert (stray.text, stray.exchange, stray.routing_key) == ("stray", exchange, "unknown")
    assert (ch.drain(routed), ch.drain(rest)) == (["routed"], [])


def test_alternate_exchanges_form_chains_and_a_loop_ends_in_a_return(broker, ch):
    first, second = broker.exchange_name(), broker.exchange_name()
    ch.exchange("direct", {"alternate-exchange": second}, name=first)
    ch.exchange("direct", {"alternate-exchange": first}, name=second)
    entry = ch.exchange("direct", {"alternate-exchange": first})
    queue = ch.bound_queue(second, "known")
    ch.publish(entry, "known", "found", mandatory=True)
    ch.publish(entry, "unknown", "lost", mandatory=True)
    assert ch.expect("basic.return").text == "lost"
    assert ch.drain(queue) == ["found"]


def test_a_missing_alternate_exchange_leaves_the_message_unroutable(broker, ch):
    exchange = ch.exchange("direct", {"alternate-exchange": broker.exchange_name()})
    assert ch.publish(exchange, "key", mandatory=True)
    assert ch.expect("basic.return").reply_code == 312


def test_bound_exchanges_each_apply_their_own_rule_until_unbound(ch):
    source, destination = ch.exchange("topic"), ch.exchange("direct")
    queue = ch.bound_queue(destination, "a.b")
    ch.bind(queue, destination, "z.b")
    link = {"source": source, "destination": destination, "routing_key": "a.*"}
    ch.call("exchange.bind", **link)
    for key in ("a.c", "z.b", "a.b"):
        ch.publish(source, key, key)
    ch.call("exchange.unbind", **link)
    ch.publish(source, "a.b", "too late")
    message = ch.get(queue)
    assert (message.text, message.exchange, message.message_count) == ("a.b", source, 0)


def test_a_cycle_of_exchanges_delivers_one_copy(ch, q):
    a, b = ch.exchange("fanout"), ch.exchange("fanout")
    for source, destination in [(a, b), (b, a), (a, a)]:
        ch.call("exchange.bind", source=source, destination=destination)
    ch.bind(q, a)
    ch.bind(q, b)
    ch.publish(a, "", "m")
    assert ch.drain(q) == ["m"]


def test_deleting_a_destination_exchange_removes_the_bindings_into_it(ch):
    source, destination = ch.exchange("fanout", auto_delete=True), ch.exchange("fanout")
    ch.call("exchange.bind", source=source, destination=destination)
    ch.call("exchange.delete", exchange=destination)
    eventually(lambda: ch.has_exchange(source), False)


@pytest.mark.parametrize("kind", ["direct", "topic"])
def test_cc_and_bcc_add_routing_keys_and_bcc_is_hidden(ch, kind):
    exchange = ch.exchange(kind)
    queues = [ch.bound_queue(exchange, key) for key in ("to", "cc", "bcc")]
    ch.publish(exchange, "to", headers={"CC": ["cc", "to"], "BCC": ["bcc"]})
    for message in map(ch.get, queues):
        assert (message.routing_key, message.headers, message.message_count) == (
            "to",
            {"CC": ["cc", "to"]},
            0,
        )


def test_cc_on_the_default_exchange_names_more_queues(ch, q):
    copy = ch.queue()
    ch.put(q, "m", headers={"CC": [copy]})
    assert (ch.drain(q), ch.drain(copy)) == (["m"], ["m"])


def test_cc_and_bcc_must_be_arrays(ch, q):
    for header in ("CC", "BCC"):
        with ch.refuses(406, "basic.publish"):
            ch.put(q, "m", headers={header: "not an array"})
