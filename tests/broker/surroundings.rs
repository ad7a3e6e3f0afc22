//! What the broker cannot count on: a log that is read, and a browser or proxy that speaks for this machine.

use serde_json::json;

use crate::support::http::Api;
use crate::support::wire::Wire;
use crate::support::{Broker, Launch};

#[test]
fn a_log_that_nobody_reads_holds_up_neither_clients_nor_the_stop() {
    let mut launch = Launch::new(1);
    launch.limits = "mkfifo pipe && exec 2<>pipe && printf %65536s '' >&2";
    let broker = launch.start();
    assert!(Wire::dial(broker.amqp()).log_in("guest", "wrong", "/").is_err());
    broker.api().put("queues/%2F/orders", json!({ "durable": true }));
    assert_eq!(broker.wire().publish("", "orders", b"x").get("orders").unwrap(), b"x");
    broker.stop();
}

#[test]
fn a_stranger_cannot_make_a_line_of_the_log_long() {
    let broker = Broker::start(1);
    assert!(Wire::dial(broker.amqp()).log_in(&"x".repeat(4000), "wrong", "/").is_err());
    assert!(broker.await_log("refused a login").len() < 500);
}

#[test]
fn other_sites_and_visitors_behind_a_proxy_get_nothing_from_guest() {
    let broker = Broker::start(1);
    let api = broker.api();
    for (site, status) in [("cross-site", 403), ("same-site", 403), ("same-origin", 200), ("none", 200)] {
        api.with("Sec-Fetch-Site", site).expect(status, "GET /api/definitions", "");
        api.with("Sec-Fetch-Site", site).expect(200, "GET /healthz", "");
    }
    api.with("Origin", "http://elsewhere.test").expect(403, "GET /api/definitions", "");

    api.put("users/ada", json!({ "password": "secret", "tags": "management" }));
    for (user, password, [status, form_status]) in
        [("guest", "guest", [401, 401]), ("ada", "secret", [200, 204])]
    {
        let proxy = Api::new(broker.http(), user, password).with("X-Forwarded-For", "192.0.2.1");
        proxy.expect(status, "GET /api/whoami", "");
        proxy.expect(form_status, "POST /login", format!("user={user}&password={password}"));
    }
}
