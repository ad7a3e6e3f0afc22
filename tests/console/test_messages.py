"""Declaring, routing and the tools for messages, in the browser."""

from console import AWKWARD
from playwright.sync_api import expect

QUEUE, EXCHANGE, KEY, BODY = (f"{what} {AWKWARD}" for what in ("queue", "exchange", "key", "body"))


def test_declare_bind_publish_peek_and_explain(console, broker, vhost):
    console.open("exchanges", vhost=vhost)
    console.submit("New exchange", {"Name": EXCHANGE}, "Create")
    console.sees(EXCHANGE, "h1")
    console.open("queues", vhost=vhost)
    console.sees("No queues yet")
    console.submit("New queue", {"Name": QUEUE}, "Create")
    console.sees(QUEUE, "h1")
    console.open("exchange", vhost=vhost, exchange=EXCHANGE)
    console.submit("New binding", {"To": QUEUE, "Routing key": KEY}, "Bind")

    console.press("Publish")
    console.fill({"Body": BODY})
    console.press("Publish")
    console.sees("No queue took this message", "dialog[open]")
    console.fill({"Routing key": KEY})
    console.page.get_by_text("Headers and properties").click()
    console.fill({"Headers": f"<b>={AWKWARD}\ntries=3"})
    console.finish("Publish")

    console.finish("Explain")
    console.sees("It goes nowhere", "#explanation")
    console.fill({"Routing key": KEY})
    console.finish("Explain")
    console.sees(f"It reaches {QUEUE}", "#explanation")
    expect(console.page.locator(".node.lit title")).to_have_text([EXCHANGE, QUEUE])

    console.page.locator(".node.queue").click()
    console.page.get_by_role("link", name="Messages", exact=True).click()
    expect(console.page.locator(".message pre")).to_have_text(BODY)
    console.sees(AWKWARD, ".message dl")
    (message,) = broker.api("POST", "queues", vhost, QUEUE, "peek")["messages"]
    assert message["properties"] == {"delivery_mode": 2, "headers": {"<b>": AWKWARD, "tries": 3}}
    assert not message["redelivered"]

    console.open("bindings", vhost=vhost)
    console.destroy("Unbind", KEY)
    console.sees("No bindings yet")


def test_change_a_limit_and_replay_its_dead_letters(console, broker, vhost):
    broker.api("PUT", "queues", vhost, QUEUE, durable=True)
    broker.api("PUT", "queues", vhost, "dead", durable=True)
    for number in range(3):
        broker.publish(vhost, "amq.default", QUEUE, f"{number} {BODY}")
    console.open("queue", vhost=vhost, queue=QUEUE)
    limits = {"Most messages": "1", "Dead-letter exchange": '""', "Dead-letter routing key": "dead"}
    console.submit("Change settings", limits, "Apply")
    expect(console.page.locator("#settings tr", has_text="x-max-length")).to_contain_text(
        "1 its own arguments"
    )
    assert broker.bodies(vhost, "dead") == [f"0 {BODY}", f"1 {BODY}"]
    console.submit("Change settings", {"Most messages": ""}, "Apply")

    console.open("queue", vhost=vhost, queue="dead", tab="messages")
    console.fill({"Body contains": "1 body"})
    console.finish("Find")
    console.press("Replay")
    console.press("Count them first")
    console.sees(f"1 message would be replayed. 1 to “{QUEUE}”", "dialog[open]")
    console.finish("Replay 1 message")
    console.sees("1 message replayed", "#toast")
    assert broker.bodies(vhost, QUEUE) == [f"2 {BODY}", f"1 {BODY}"]
    assert broker.bodies(vhost, "dead") == [f"0 {BODY}"]


def test_page_through_move_in_steps_and_purge(console, broker, vhost):
    broker.api("PUT", "queues", vhost, "from", durable=True)
    broker.api("PUT", "queues", vhost, QUEUE, durable=True)
    for number in range(22):
        broker.publish(vhost, "amq.default", "from", str(number))
    console.open("queue", vhost=vhost, queue="from", tab="messages")
    console.page.get_by_role("link", name="Next").click()
    expect(console.page.locator(".message pre")).to_have_text(["20", "21"])

    console.press("Move")
    console.page.locator("#move summary").click()
    console.fill({"To queue": "misspelt", "At most": "12", "Per second": "50"})
    console.press("Count them first")
    console.sees("no queue 'misspelt'", "dialog[open]")
    console.fill({"To queue": QUEUE})
    console.press("Count them first")
    console.finish("Move 12 messages")
    assert broker.bodies(vhost, QUEUE) == [str(number) for number in range(12)]

    console.destroy("Purge", "10 messages")
    assert broker.bodies(vhost, "from") == []


def test_cancel_and_release_delays(console, broker, vhost):
    console.open("exchanges", vhost=vhost)
    exchange = {"Name": EXCHANGE, "Type": "x-delayed-message", "routes as": "fanout"}
    console.submit("New exchange", exchange, "Create")
    broker.api("PUT", "queues", vhost, QUEUE, durable=True)
    broker.api("POST", "bindings", vhost, "e", EXCHANGE, "q", QUEUE)
    console.submit("Publish", {"Body": "paid", "Message id": AWKWARD, "Delay": "3600000"}, "Publish")
    broker.publish(vhost, EXCHANGE, "", "unpaid", headers={"x-delay": 7_200_000})

    console.page.reload()
    console.page.get_by_role("link", name="Delayed · 2").click()
    console.press("Cancel")
    console.press("Count them first")
    console.finish("Cancel 1 message")
    console.press("Release messages")
    console.press("Count them first")
    console.finish("Release 1 message")
    console.sees("Nothing is delayed")
    assert broker.bodies(vhost, QUEUE) == ["unpaid"]


def test_a_name_that_a_path_would_lose_is_the_one_deleted(console, broker, vhost):
    broker.api("PUT", "queues", vhost, "contents", durable=True)
    console.open("queues", vhost=vhost)
    console.submit("New queue", {"Name": "."}, "Create")
    console.destroy("Purge", "“.”")
    console.press("Delete")
    console.press("Go back")
    assert len(broker.api("GET", "queues", vhost)) == 2
    console.destroy("Delete", "“.” will be lost")
    assert [queue["name"] for queue in broker.api("GET", "queues", vhost)] == ["contents"]


def test_the_picture_takes_cycles_and_crowds(console, broker, vhost):
    ends = [("a", "b"), ("b", "a"), ("a", "a"), *(("b", f"q{number}") for number in range(15))]
    bindings = [
        {"source": source, "destination": to, "destination_type": "queue" if to[0] == "q" else "exchange"}
        for source, to in ends
    ]
    exchanges = [{"name": name, "type": "fanout", "durable": True} for name in "ab"]
    queues = [{"name": f"q{number}", "durable": True} for number in range(15)]
    broker.api("POST", "definitions", vhost, exchanges=exchanges, queues=queues, bindings=bindings)
    console.open("exchange", vhost=vhost, exchange="a")
    expect(console.page.locator(".node.more title")).to_have_text("6 more")
    console.finish("Explain")
    expect(console.page.locator(".node.lit")).to_have_count(17)
