//! Each limit of `docs/limits.md` lets the last one in and refuses the next. `tests/limits` has the large ones.

use leveret::amqp::{Array, FieldTable, Method, Properties, Value, write_content};
use serde_json::json;

use crate::support::wire::{Wire, declaration};
use crate::support::{Broker, Launch};

const TEN_YEARS_MS: usize = 315_360_000_000;

/// The code with which the broker refuses what was sent, if it does.
fn refusal(wire: &mut Wire) -> Option<u16> {
    match wire.send(declaration("witness", false, false)).next() {
        Method::QueueDeclareOk { .. } => None,
        Method::ChannelClose { reply_code, .. } | Method::ConnectionClose { reply_code, .. } => {
            Some(reply_code)
        }
        other => panic!("unexpected {other:?}"),
    }
}

/// `send` asks for so many, in a way that has no answer.
#[track_caller]
fn assert_limit(broker: &Broker, limit: usize, code: u16, send: impl Fn(&mut Wire, usize)) {
    for (size, expected) in [(limit, None), (limit + 1, Some(code))] {
        let mut wire = broker.wire();
        send(&mut wire, size);
        assert_eq!(refusal(&mut wire), expected, "with {size}");
    }
}

/// `request` gives a request's line and body.
#[track_caller]
fn assert_http_limit(broker: &Broker, limit: usize, request: impl Fn(usize) -> (String, String)) {
    for (size, statuses) in [(limit, 200..205), (limit + 1, 400..401)] {
        let (line, body) = request(size);
        let answer = broker.api().send(&line, body);
        assert!(statuses.contains(&answer.status), "{} with {size}: {:.200}", answer.status, answer.text);
    }
}

fn declare(wire: &mut Wire, queue: &str, arguments: &FieldTable) {
    let ((passive, exclusive, auto_delete), arguments) = (Default::default(), arguments.as_table());
    let (durable, no_wait) = (true, true);
    wire.send(Method::QueueDeclare { queue, passive, durable, exclusive, auto_delete, no_wait, arguments });
}

/// A table that takes exactly so many bytes.
fn padding(bytes: usize) -> FieldTable {
    let table = FieldTable::from_iter([("x", Value::String(&vec![b'x'; bytes - 7]))]);
    assert_eq!(table.as_table().as_bytes().len(), bytes);
    table
}

#[test]
fn frames_and_messages() {
    let broker = Broker::start(1);
    assert_limit(&broker, 128 << 10, 501, |wire, size| {
        wire.send(Method::BasicPublish { exchange: "", routing_key: "", mandatory: false, immediate: false });
        write_content(&mut wire.unsent, 1, &[0, 0], &vec![0; size], size as u32 + 8);
    });
    assert_limit(&broker, 1024, 406, |wire, count| {
        let (one, others) = (b"S\0\0\0\x01k", b"S\0\0\0\x01k".repeat(count - 1));
        let keys = |encoded| Value::Array(Array::parse(encoded).unwrap());
        let headers = FieldTable::from_iter([("CC", keys(one)), ("BCC", keys(&others))]);
        wire.publish_with(
            "",
            "",
            &Properties { headers: Some(headers.as_table()), ..Default::default() },
            b"",
        );
    });
    assert_limit(&broker, TEN_YEARS_MS, 406, |wire, lifetime| {
        let text = lifetime.to_string();
        wire.publish_with(
            "",
            "",
            &Properties { expiration: Some(text.as_bytes()), ..Default::default() },
            b"",
        );
    });
}

#[test]
fn a_frame_before_the_login() {
    let broker = Broker::start(1);
    let log_in = |size: usize| {
        // The frame's payload has 73 bytes beside the response, which ends in the password.
        let password = "p".repeat(size - 73 - "\0long\0".len());
        broker.api().put("users/long", json!({ "password": password, "tags": "" }));
        broker.api().put("permissions/%2F/long", json!({ "configure": "", "write": "", "read": "" }));
        Wire::dial(broker.amqp()).log_in("long", &password, "/").map(drop).map_err(|error| error.to_string())
    };
    assert_eq!(log_in(16 << 10), Ok(()));
    assert!(log_in((16 << 10) + 1).unwrap_err().starts_with("FRAME_ERROR"));
}

#[test]
fn arguments() {
    let broker = Broker::start(1);
    assert_limit(&broker, 64 << 10, 406, |wire, size| declare(wire, &size.to_string(), &padding(size)));
    for (name, limit) in [
        ("x-message-ttl", TEN_YEARS_MS),
        ("x-expires", TEN_YEARS_MS),
        ("x-cache-ttl", TEN_YEARS_MS),
        ("x-delayed-retry-min", TEN_YEARS_MS),
        ("x-delayed-retry-max", TEN_YEARS_MS),
        ("x-delayed-retry-multiplier", 1000),
        ("x-cache-size", u32::MAX as usize),
        ("x-max-priority", 255),
    ] {
        assert_limit(&broker, limit, 406, |wire, value| {
            // The first of a name counts.
            let arguments = [(name, Value::I64(value as i64)), ("x-delayed-retry-min", Value::I64(1))];
            declare(wire, &format!("{name} {value}"), &FieldTable::from_iter(arguments));
        });
    }
    assert_limit(&broker, 256, 406, |wire, count| {
        let conditions =
            FieldTable::from_iter((0..count).map(|number| (number.to_string(), Value::Bool(true))));
        let (queue, exchange, arguments) = ("witness", "amq.headers", conditions.as_table());
        wire.send(Method::QueueBind { queue, exchange, routing_key: "", no_wait: true, arguments });
    });
}

#[test]
fn the_consumers_of_a_connection() {
    let (broker, arguments) = (Broker::start(1), padding((64 << 10) - 512));
    broker.wire().declare("orders");
    assert_limit(&broker, 1024, 530, |wire, count| {
        let (consumer_tag, no_local, no_ack, exclusive) = Default::default();
        let (queue, no_wait, arguments) = ("orders", true, arguments.as_table());
        for _ in 0..count {
            wire.send(Method::BasicConsume {
                queue,
                consumer_tag,
                no_local,
                no_ack,
                exclusive,
                no_wait,
                arguments,
            });
        }
    });
}

#[test]
fn the_http_api() {
    let broker = Broker::start(1);
    broker.wire().declare("orders");
    let limit = |limit, line: &str, body: fn(usize) -> serde_json::Value| {
        assert_http_limit(&broker, limit, |size| (line.into(), body(size).to_string()));
    };
    let (peek, policy) = ("POST /api/queues/%2F/orders/peek", "PUT /api/policies/%2F/policy");
    limit(1000, peek, |count| json!({ "count": count }));
    limit(32, peek, |count| {
        let headers = serde_json::Map::from_iter((0..count).map(|number| (number.to_string(), json!(1))));
        json!({ "filter": { "headers": headers } })
    });
    limit(
        64,
        "POST /api/exchanges/%2F/amq.direct/explain",
        |count| json!({ "headers": { "CC": Vec::from_iter((1..count).map(|number| number.to_string())) } }),
    );
    limit(
        128 << 10,
        "POST /api/exchanges/%2F/amq.match/explain",
        |size| json!({ "headers": { "h": "v".repeat(size - 13) } }),
    );
    limit(255, "PUT /api/cluster-name", |size| json!({ "name": "n".repeat(size) }));
    limit(255, "PUT /api/global-parameters/cluster_name", |size| json!({ "value": "n".repeat(size) }));
    limit(512, policy, |count| json!({ "pattern": "[ab]".repeat(count), "definition": { "max-length": 1 } }));
    limit(
        64 << 10,
        policy,
        |size| json!({ "pattern": format!("(?#{})", "a".repeat(size - 4)), "definition": { "max-length": 1 } }),
    );
    limit(
        255,
        "POST /api/bindings/%2F/e/amq.direct/q/orders",
        |size| json!({ "routing_key": "k".repeat(size) }),
    );
    limit(
        127,
        "PUT /api/global-parameters/deep",
        |depth| json!({ "value": (1..depth).fold(json!(1), |inner, _| json!([inner])) }),
    );
    assert_http_limit(&broker, 1 << 20, |size| (peek.into(), format!("{{{}}}", " ".repeat(size - 2))));
    for path in ["queues/%2F", "exchanges/%2F", "vhosts", "users", "policies/%2F", "global-parameters"] {
        let body = json!({
            "type": if path.starts_with("queues") { "classic" } else { "direct" }, "password": "p", "tags": "", "pattern": "^$", "definition": { "expires": 1 }, "value": 1,
        });
        assert_http_limit(&broker, 255, |size| {
            (format!("PUT /api/{path}/{}", "n".repeat(size)), body.to_string())
        });
    }
    assert_http_limit(&broker, 500, |size| {
        (format!("GET /api/queues?page=1&page_size={size}"), String::new())
    });
    assert_http_limit(&broker, 1024, |size| {
        (format!("GET /api/queues?name={}", "n".repeat(size)), String::new())
    });
}

#[test]
fn a_memory_alarm_refuses_only_what_adds_to_the_topology() {
    let broker = Launch::new(1).config("disk_free_limit.absolute = 1000000GB").start();
    broker.await_log("low on disk");
    broker.wire().declare("old");
    let broker = broker.stop().file("rabbitmq.conf", "vm_memory_high_watermark.absolute = 1MB").start();
    broker.await_log("low on memory");

    let api = broker.api();
    assert_eq!(refusal(broker.wire().send(declaration("new", false, false))), Some(506));
    for line in
        ["PUT /api/queues/%2F/new", "PUT /api/exchanges/%2F/new", "POST /api/bindings/%2F/e/amq.topic/q/old"]
    {
        assert!(api.expect(503, line, json!({})).text.contains("low on memory"));
    }
    api.expect(503, "POST /api/definitions", json!({ "queues": [{ "vhost": "/", "name": "new" }] }));
    let mut wire = broker.wire();
    wire.declare("old");
    wire.consume("old", false);
    api.expect(200, "GET /api/aliveness-test/%2F", "");
    api.expect(204, "DELETE /api/queues/%2F/old", "");
}
