//! Requests that come close to what a check allows, and must not get past it.

use leveret::amqp::{Method, Properties, TableWriter};
use serde_json::json;

use crate::support::Broker;
use crate::support::wire::Wire;

/// Publishes with one more key, in `CC` or `BCC`.
fn publish_copy(wire: &mut Wire, exchange: &str, key: &str, header: &str, copy: &str) {
    let mut entries = Vec::new();
    let mut headers = TableWriter::new(&mut entries);
    headers.array(header, |keys| _ = keys.push(copy.into()));
    let properties = Properties { headers: Some(headers.finish()), ..Properties::default() };
    wire.publish_with(exchange, key, &properties, b"");
}

#[test]
fn a_permitted_key_permits_no_key_that_it_starts_with() {
    let broker = Broker::start(1);
    let grant = json!({ "exchange": "amq.topic", "write": "ok$", "read": "" });
    broker.api().put("topic-permissions/%2F/guest", grant);
    let (mut wire, longest) = (broker.wire(), "k".repeat(255));
    wire.send(Method::ConfirmSelect { no_wait: true });
    publish_copy(&mut wire, "amq.topic", "ok", "CC", &format!("{longest}.ok"));
    wire.expect("basic.ack");
    let answer = wire.publish("amq.topic", &longest, b"").next();
    assert!(matches!(answer, Method::ChannelClose { reply_code: 403, .. }), "{answer:?}");
}

#[test]
fn a_peek_neither_shows_nor_finds_blind_copies() {
    let broker = Broker::start(1);
    let mut wire = broker.wire();
    wire.declare("q");
    publish_copy(&mut wire, "", "q", "BCC", "hidden");
    assert_eq!(wire.count("q"), 1);
    assert_eq!(broker.cli_json(&["queue", "peek", "q"])[0]["properties"]["headers"], json!({}));
    assert_eq!(broker.cli_json(&["queue", "peek", "q", "--header", "BCC=hidden"]), json!([]));
}

#[test]
fn a_misspelt_limit_of_a_user_is_refused() {
    let broker = Broker::start(1);
    let user = json!({ "password": "p", "tags": "", "limits": { "max_connections": 1 } });
    assert!(broker.api().expect(400, "PUT /api/users/app", user).text.contains("max_connections"));
}

#[test]
fn a_condition_that_is_neither_true_nor_false_changes_nothing() {
    let broker = Broker::start(1);
    let (api, mut wire) = (broker.api(), broker.wire());
    wire.declare("q");
    api.put("exchanges/%2F/x", json!({}));
    let file = json!({ "queues": [{ "name": "imported", "durable": true }] });
    for ending in ["", "=1", "=yes"] {
        api.expect(400, &format!("POST /api/definitions/%2F?dry_run{ending}"), &file);
        api.expect(400, &format!("DELETE /api/queues/%2F/q?if-empty{ending}"), "");
        api.expect(400, &format!("DELETE /api/queues/%2F/q?if-unused{ending}"), "");
        api.expect(400, &format!("DELETE /api/exchanges/%2F/x?if-unused{ending}"), "");
    }
    api.expect(404, "GET /api/queues/%2F/imported", "");
    api.expect(204, "DELETE /api/queues/%2F/q?if-empty=True&if-unused=false", "");
}
