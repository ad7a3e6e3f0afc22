"""Sessions, cross-site requests, tags and permissions, without a browser."""

from urllib.parse import urlencode

import pytest

ADMINISTRATORS_PAGES = ["users", "user?user=guest", "vhost?vhost=/", "definitions", "export"]
LISTS = ["", "queues", "exchanges", "bindings", "connections", "consumers", "policies", "vhosts"]


def call(broker, headers, route, **fields):
    return broker.request("POST", "/call?" + urlencode({"route": route}), urlencode(fields), **headers)


def is_signed_in(broker, headers):
    return "Sign out" in broker.request("GET", "/", **headers).text


@pytest.fixture
def bob(broker, vhost):
    """May use the console, and read and make only `own` in his vhost."""
    broker.api("PUT", "users", "bob", password="b", tags="management")
    broker.api("PUT", "permissions", vhost, "bob", configure="^own$", write="", read="^own$")
    yield broker.sign_in("bob", "b")
    broker.api("POST", "users", "bulk-delete", users=["bob"])


def test_the_cookie_and_the_policy_are_strict(broker):
    cookie = broker.request("POST", "/login", "user=guest&password=guest").headers["Set-Cookie"]
    assert "HttpOnly" in cookie and "SameSite=Lax" in cookie
    for headers in ({}, {"Cookie": cookie.split(";")[0]}):
        policy = broker.request("GET", "/", **headers).headers["Content-Security-Policy"]
        assert (
            "default-src 'none'" in policy and "frame-ancestors 'none'" in policy and "unsafe" not in policy
        )


def test_without_a_session_every_page_is_the_login_form(broker):
    for path in LISTS + ADMINISTRATORS_PAGES:
        assert "<title>Sign in" in broker.request("GET", f"/{path}").text
    refusal = call(broker, {}, "GET /api/overview", any="field")
    assert refusal.status == 401 and "WWW-Authenticate" not in refusal.headers


def test_a_change_needs_the_token_and_our_own_origin(broker, vhost, bob):
    def declare(**changed):
        return call(broker, bob | changed, "PUT /api/queues/{vhost}/{queue}", vhost=vhost, queue="own").status

    others_token = broker.sign_in("guest", "guest")["X_CSRF_Token"]
    assert declare(X_CSRF_Token="") == declare(X_CSRF_Token=others_token) == 403
    assert declare(Origin="http://127.0.0.1:1") == declare(Origin="null") == 403
    assert broker.request("POST", "/login", "user=bob&password=b", Origin="null").status == 403
    assert broker.request("GET", "/api/overview", **bob).status == 401
    assert broker.api("GET", "queues", vhost) == []
    assert declare() == 201


def test_tags_and_permissions_are_those_of_the_api(broker, vhost, bob):
    broker.api("PUT", "queues", vhost, "theirs", durable=True)
    broker.publish(vhost, "amq.default", "theirs", "confidential")
    broker.api("PUT", "queues", "/", "elsewhere", durable=True)
    for path in LISTS:
        page = broker.request("GET", f"/{path}", **bob)
        assert page.status == 200 and "elsewhere" not in page.text and "Shard load" not in page.text
    for path in [*ADMINISTRATORS_PAGES, "queues?vhost=/", "queue?vhost=/&queue=elsewhere&tab=routes"]:
        assert broker.request("GET", f"/{path}", **bob).status == 403
    broker.api("DELETE", "queues", "/", "elsewhere")

    peek = broker.request(
        "GET", "/queue?" + urlencode({"vhost": vhost, "queue": "theirs", "tab": "messages"}), **bob
    )
    assert "cannot be shown" in peek.text and "confidential" not in peek.text
    assert call(broker, bob, "DELETE /api/queues/{vhost}/{queue}", vhost=vhost, queue="theirs").status == 401
    assert call(broker, bob, "PUT /api/users/{user}", user="bob", **{".tags": "administrator"}).status == 401
    assert broker.bodies(vhost, "theirs") == ["confidential"]


@pytest.mark.parametrize("cause", ["signing out", "a new password", "a lost tag", "deletion"])
def test_a_session_ends(broker, bob, cause):
    assert is_signed_in(broker, bob)
    if cause == "signing out":
        broker.request("POST", "/logout", **bob)
    elif cause == "a new password":
        broker.api("PUT", "users", "bob", password="c", tags="management")
    elif cause == "a lost tag":
        broker.api("PUT", "users", "bob", **broker.api("GET", "users", "bob") | {"tags": []})
        assert "management tag" in broker.request("POST", "/login", "user=bob&password=b").text
    else:
        broker.api("DELETE", "users", "bob")
    assert not is_signed_in(broker, bob)
