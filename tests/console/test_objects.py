"""Lists, users, vhosts, policies, connections and definitions, in the browser."""

import json

import pika
import pytest
from console import AWKWARD, Console
from harness import running_broker
from playwright.sync_api import expect


def test_search_sort_and_page_by_keyboard_with_live_figures(console, broker, vhost):
    queues = [{"name": f"q{number:02}", "durable": True} for number in range(52)]
    broker.api("POST", "definitions", vhost, queues=queues)
    page, names = console.page, console.page.locator("#list td:first-child a")
    console.open("")
    expect(page.locator(".chart h2")).to_have_count(4)
    broker.publish(vhost, "amq.default", "q07", "one")
    expect(page.locator("#rest tbody tr").first).to_have_text("q0701")

    with page.expect_event("load"):
        page.keyboard.type("gq")
    page.get_by_role("link", name="Next").click()
    expect(names).to_have_text(["q50", "q51"])
    with page.expect_event("load"):
        page.get_by_role("link", name="Ready").press("Enter")
    expect(names.first).to_have_text("q07")
    page.keyboard.type("/Q5")
    expect(names).to_have_text(["q51", "q50"])
    page.keyboard.type("<b>")
    console.sees("Nothing matches “Q5<b>”")


def test_users_and_their_permissions(console, broker, vhost):
    console.open("users")
    console.press("New user")
    console.fill({"Name": "guest", "Password": "secret"})
    console.press("Create")
    console.sees("That name is taken", "dialog[open]")
    console.fill({"Name": "ann"})
    console.finish("Create")
    console.submit("Set permissions", {"Vhost": vhost, "Configure": "", "Read": "^<a>"}, "Save")
    console.page.locator("#list").get_by_role("button", name="Change").click()
    console.fill({"Write": "^w"})
    console.finish("Save")
    grant = broker.api("GET", "permissions", vhost, "ann")
    assert [grant["configure"], grant["write"], grant["read"]] == ["", "^w", "^<a>"]

    console.press("Change tags")
    console.page.get_by_label("monitoring").check()
    console.finish("Save")
    broker.sign_in("ann", "secret")
    console.submit("Change password", {"New password": "newer"}, "Save")
    broker.sign_in("ann", "newer")
    console.submit("Change", {"Value": "7"}, "Save")
    user = broker.api("GET", "users", "ann")
    assert (user["tags"], user["limits"]) == (["monitoring"], {"max-connections": 7})
    console.destroy("Delete", "their connections will be closed")
    assert "ann" not in [user["name"] for user in broker.api("GET", "users")]


def test_vhosts_policies_and_definitions(console, broker, tmp_path):
    console.open("vhosts")
    console.submit("New vhost", {"Name": AWKWARD, "Description": AWKWARD}, "Create")
    broker.api("PUT", "queues", AWKWARD, "orders", durable=True)
    console.open("policies", vhost=AWKWARD)
    settings = 'max-length=5\ndead-letter-exchange="7"'
    console.submit(
        "New policy", {"Name": AWKWARD, "Names that match": "^ord", "Settings": settings}, "Create"
    )
    console.submit("Change", {"Priority": "3"}, "Save")
    (policy,) = broker.api("GET", "policies", AWKWARD)
    assert (policy["priority"], policy["definition"]) == (3, {"max-length": 5, "dead-letter-exchange": "7"})
    console.open("queue", vhost=AWKWARD, queue="orders")
    console.sees(f"5 policy {AWKWARD}", "#settings")

    console.open("definitions", vhost=AWKWARD)
    with console.page.expect_download() as download:
        console.press("Download")
    file = tmp_path / "definitions.json"
    download.value.save_as(file)
    assert [queue["name"] for queue in json.loads(file.read_text())["queues"]] == ["orders"]
    broker.api("DELETE", "queues", AWKWARD, "orders")
    console.page.get_by_label("File").set_input_files(file)
    console.press("Check")
    console.sees("The file can be imported")
    assert broker.api("GET", "queues", AWKWARD) == []
    console.destroy("Import", "will be replaced")
    assert len(broker.api("GET", "queues", AWKWARD)) == 1

    console.open("vhost", vhost=AWKWARD)
    console.destroy("Delete", "all its queues")
    console.open("vhost", vhost=AWKWARD)
    console.sees("This is not here")


def test_find_a_consumer_and_disconnect_it(console, broker, vhost):
    properties = {"connection_name": AWKWARD}
    client = pika.BlockingConnection(
        pika.ConnectionParameters("127.0.0.1", broker.amqp_port, vhost, client_properties=properties)
    )
    channel = client.channel()
    channel.queue_declare("work", durable=True)
    channel.basic_consume("work", print, consumer_tag=AWKWARD)
    console.open("consumers", search="work")
    console.sees(AWKWARD, "#list")
    console.open("connections", search="注文")
    console.page.locator("#list td a").click()
    console.sees(AWKWARD, "h1")
    console.submit("Disconnect", {"Reason": "メンテナンス"}, "Disconnect")
    with pytest.raises(pika.exceptions.ConnectionClosedByBroker, match="メンテナンス"):
        channel.start_consuming()


def test_on_a_phone_an_alarm_shows_its_cause_and_signing_in_keeps_the_address(browser, tmp_path):
    # The alarm would refuse a declare. Naming a password keeps guest beside the definitions.
    definitions = tmp_path / "definitions.json"
    definitions.write_text(json.dumps({"queues": [{"vhost": "/", "name": "q" * 255, "durable": True}]}))
    configuration = f"load_definitions = {definitions}\ndefault_pass = guest\n"
    with running_broker(configuration + "vm_memory_high_watermark.absolute = 1MB") as broker:
        console = Console(browser.new_page(viewport={"width": 360, "height": 700}), broker)
        console.open("queue", vhost="/", queue="q" * 255)
        console.fill({"User name": "guest", "Password": "wrong"})
        console.press("Sign in")
        console.sees("do not match")
        console.sign_in("guest", "guest")
        console.sees("q" * 255, "h1")
        console.sees("Publishers are blocked: memory is low")
        assert console.page.evaluate("document.documentElement.scrollWidth") == 360
        console.finish("Sign out")
        console.sees("Sign in")
        assert console.faults == []
        console.page.close()
