"""One broker and one browser for all tests, and a vhost with an awkward name for each."""

import itertools

import pytest
from console import AWKWARD, Console
from harness import running_broker, running_browser
from playwright.sync_api import expect

expect.set_options(timeout=30_000)
numbers = itertools.count()


@pytest.fixture(scope="session")
def broker():
    with running_broker() as broker:
        yield broker


@pytest.fixture(scope="session")
def browser():
    with running_browser() as browser:
        yield browser


@pytest.fixture(scope="session")
def signed_in(broker, browser):
    console = Console(browser.new_page(), broker)
    console.open("")
    console.sign_in("guest", "guest")
    return console


@pytest.fixture
def console(signed_in, vhost):
    """Fails the test if a script throws, the policy blocks something or a name becomes markup."""
    signed_in.faults.clear()
    yield signed_in
    # A page whose vhost is deleted reloads itself, which could interrupt the next test.
    signed_in.page.goto("about:blank")
    assert signed_in.faults == []


@pytest.fixture
def vhost(broker):
    name = f"v{next(numbers)} {AWKWARD}"
    broker.api("PUT", "vhosts", name)
    yield name
    broker.api("DELETE", "vhosts", name)
