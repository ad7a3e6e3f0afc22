//! The HTTP API, called as the tools of RabbitMQ's users call it.

use leveret::amqp::{Method, Publish, write_content};
use serde_json::{Value, json};

use crate::SHARD_COUNTS;
use crate::support::http::Api;
use crate::support::wire::declaration;
use crate::support::{Broker, Launch, eventually};

fn publish(api: &Api, key: &str, payload: &str, properties: Value) -> Value {
    let message = json!({ "routing_key": key, "payload": payload, "payload_encoding": "string", "properties": properties });
    api.expect(200, "POST /api/exchanges/%2F/amq.default/publish", message).json()
}

fn get(api: &Api, queue: &str, count: u32, ackmode: &str) -> Vec<Value> {
    let body =
        json!({ "count": count, "ackmode": ackmode, "encoding": "auto", "vhost": "/", "requeue": true });
    api.expect(200, &format!("POST /api/queues/%2F/{queue}/get"), body).json().as_array().unwrap().clone()
}

fn column<'a>(rows: &'a Value, field: &str) -> Vec<&'a str> {
    rows.as_array().unwrap().iter().map(|row| row[field].as_str().unwrap()).collect()
}

#[test]
fn messages_are_published_got_and_purged() {
    for shards in SHARD_COUNTS {
        let broker = Broker::start(shards);
        let api = broker.api();
        api.put("queues/%2F/first", json!({}));
        api.put(
            "queues/%2F/q",
            json!({ "durable": "true", "arguments": { "x-max-length": 3, "x-overflow": "reject-publish" } }),
        );
        let properties = json!({ "delivery_mode": 2, "type": "t", "headers": { "list": [1, "é"] } });
        let long = "x".repeat(3_000_000);
        for payload in ["one", long.as_str(), ""] {
            assert_eq!(publish(&api, "q", payload, properties.clone()), json!({ "routed": true }));
        }
        assert_eq!(publish(&api, "nowhere", "lost", json!({})), json!({ "routed": false }));
        let refused =
            json!({ "routing_key": "q", "payload": "", "payload_encoding": "base64", "properties": {} });
        api.expect(400, "POST /api/exchanges/%2F/amq.default/publish", refused);

        let seen = get(&api, "q", 9, "ack_requeue_true");
        assert!(column(&seen.clone().into(), "payload") == ["one", &long, ""]);
        assert_eq!((&seen[0]["properties"], &seen[0]["message_count"]), (&properties, &json!(2)));
        assert_eq!(get(&api, "q", 1, "ack_requeue_false")[0]["redelivered"], true);
        assert_eq!(api.get("queues/%2F/q")["messages"], 2);
        assert!(api.expect(400, "DELETE /api/queues/%2F/q?if-empty=true", "").text.contains("not empty"));
        api.expect(204, "DELETE /api/queues/%2F/q/contents", "");
        api.expect(204, "DELETE /api/queues/%2F/q?if-empty=true", "");
        api.expect(404, "DELETE /api/queues/%2F/q", "");
        let overview = api.get("overview");
        assert_eq!(
            (&overview["message_stats"]["publish"], &overview["message_stats"]["ack"]),
            (&json!(5), &json!(1))
        );
        assert_eq!(overview["object_totals"]["connections"], 0);
    }
}

/// KEDA asks for one queue or for a page of those that match, and Flower for all of a vhost.
#[test]
fn autoscalers_get_current_counts_and_rates() {
    let broker = Broker::start(3);
    let (api, mut wire) = (broker.api(), broker.wire());
    for (queue, count) in [("jobs.a", 3), ("jobs.b", 1), ("Jobs.c", 2), ("mail", 0)] {
        wire.declare(queue);
        (0..count).for_each(|_| _ = wire.publish("", queue, b"m"));
        assert_eq!(wire.count(queue), count);
    }
    let page = api.get("queues/%2F?page=1&use_regex=true&pagination=false&name=%5Ejobs%5C.&page_size=2");
    assert_eq!([&page["page_count"], &page["filtered_count"], &page["total_count"]], [2, 3, 4]);
    assert_eq!(column(&page["items"], "name"), ["Jobs.c", "jobs.a"]);
    assert_eq!([&page["items"][1]["messages"], &page["items"][1]["messages_unacknowledged"]], [3, 0]);
    assert_eq!(
        column(&api.get("queues?page=2&page_size=2&sort=messages&sort_reverse=true")["items"], "name"),
        ["jobs.b", "mail"]
    );
    let slim = api.get("queues/%2F/?name=S.A&columns=name,message_stats.publish");
    assert_eq!(slim, json!([{ "name": "jobs.a", "message_stats": { "publish": 3 } }]));
    assert_eq!(api.expect(400, "GET /api/queues?page=9", "").json()["error"], "page_out_of_range");
    eventually("a publish rate", || {
        wire.publish("", "mail", b"m").count("mail");
        (api.get("queues/%2F/mail")["message_stats"]["publish_details"]["rate"].as_f64()? > 0.0).then_some(())
    });
}

/// Terraform's provider takes a new binding's key from `Location`, and escapes it again to read and delete.
#[test]
fn bindings_are_found_again_by_their_location() {
    let broker = Broker::start(1);
    let api = broker.api();
    api.put("exchanges/%2F/a%2Fb", json!({ "type": "topic", "durable": true, "unknown": 1 }));
    api.put("queues/%2F/q", json!({ "type": "quorum", "durable": true }));
    let between = "/api/bindings/%2F/e/a%2Fb/q";
    for (key, arguments, start) in [
        ("", json!({}), "q/~"),
        ("a.# b~/", json!({}), "q/a.%2523%2Bb%257E%252F"),
        ("k", json!({ "n": 1 }), "q/k~"),
    ] {
        let created = api.expect(
            201,
            &format!("POST {between}/q"),
            json!({ "routing_key": key, "arguments": arguments }),
        );
        let location = created.head.lines().find_map(|line| line.strip_prefix("location: ")).unwrap();
        assert!(location.starts_with(start), "{location}");
        let found = api.expect(200, &format!("GET {between}/{location}"), "").json();
        assert_eq!((&found["routing_key"], &found["arguments"]), (&json!(key), &arguments));
        assert_eq!(column(&api.get("queues/%2F/q/bindings"), "source"), ["", "a/b"]);
        api.expect(204, &format!("DELETE {between}/{location}"), "");
        api.expect(404, &format!("GET {between}/{location}"), "");
    }
}

#[test]
fn policies_reach_live_queues_and_survive_a_kill() {
    let broker = Broker::start(3);
    let (api, mut wire) = (broker.api(), broker.wire());
    wire.declare("q");
    (0..5).for_each(|_| _ = wire.publish("", "q", b"m"));
    assert_eq!(wire.count("q"), 5);
    api.put(
        "policies/%2F/short",
        json!({ "pattern": "^q", "definition": { "max-length": 3, "delivery-limit": 7 } }),
    );
    api.put(
        "operator-policies/%2F/cap",
        json!({ "pattern": "", "apply-to": "queues", "definition": { "max-length": 2 } }),
    );
    assert_eq!(wire.count("q"), 2);
    api.expect(
        400,
        "PUT /api/policies/%2F/bad",
        json!({ "pattern": "", "definition": { "max-length": -1 } }),
    );
    let broker = broker.kill().start();
    let queue = broker
        .api()
        .get("queues/%2F/q?columns=policy,operator_policy,effective_policy_definition,delivery_limit");
    let effective = json!({ "max-length": 2, "delivery-limit": 7 });
    assert_eq!(
        queue,
        json!({ "policy": "short", "operator_policy": "cap", "effective_policy_definition": effective, "delivery_limit": 7 })
    );
}

#[test]
fn a_protected_vhost_cannot_be_deleted() {
    let broker = Broker::start(1);
    let file = json!({ "vhosts": [{ "name": "v", "metadata": { "protected_from_deletion": true } }] });
    broker.api().expect(204, "POST /api/definitions", file);
    let broker = broker.kill().start();
    broker.api().expect(412, "DELETE /api/vhosts/v", "");
    broker.api().expect(204, "DELETE /api/vhosts/v/deletion/protection", "");
    broker.api().expect(204, "DELETE /api/vhosts/v", "");
}

#[test]
fn consumers_are_shown_and_a_connection_is_closed_with_its_reason() {
    let broker = Broker::start(3);
    let api = broker.api();
    api.put("queues/%2F/q", json!({ "durable": true, "arguments": { "x-single-active-consumer": true } }));
    let mut wires = [broker.wire(), broker.wire()];
    wires.iter_mut().for_each(|wire| wire.consume("q", false));
    let consumers = api.get("consumers?sort=activity_status");
    assert_eq!(column(&consumers, "activity_status"), ["single_active", "waiting"]);
    assert_eq!(api.get("queues/%2F/q")["consumer_details"].as_array().unwrap().len(), 2);
    let escaped = |field: &str| {
        consumers[0]["channel_details"][field].as_str().unwrap().replace(' ', "%20").replace('>', "%3E")
    };
    assert_eq!(api.get(&format!("channels/{}", escaped("name")))["consumer_details"], json!([consumers[0]]));
    api.with("X-Reason", "for a test").expect(
        204,
        &format!("DELETE /api/connections/{}", escaped("connection_name")),
        "",
    );
    assert!(matches!(
        wires[0].next(),
        Method::ConnectionClose { reply_text: "CONNECTION_FORCED - for a test", .. }
    ));
}

#[test]
fn definitions_are_uploaded_as_a_form_and_a_dry_run_changes_nothing() {
    let broker = Broker::start(1);
    let api = broker.api();
    let file = json!({ "queues": [{ "name": "q", "durable": true }] });
    api.expect(200, "POST /api/definitions/%2F?dry_run=true", &file);
    assert_eq!(api.get("queues"), json!([]));
    let form = format!(
        "--b\r\nContent-Disposition: form-data; name=\"file\"; filename=\"f\"\r\n\r\n{file}\r\n--b--\r\n"
    );
    api.with("Content-Type", "multipart/form-data; boundary=b").expect(
        204,
        "POST /api/definitions/%2F",
        form,
    );
    assert_eq!(column(&api.get("definitions/%2F")["queues"], "name"), ["q"]);
}

#[test]
fn metrics_need_no_login_on_their_own_port_and_totals_never_fall() {
    let broker = Launch::new(3).config("prometheus.tcp.ip = 127.0.0.1\nprometheus.tcp.port = 0").start();
    let (scraper, mut wire) = (Api::anonymous(broker.address("Prometheus")), broker.wire());
    let assert_has = |path: &str, lines: &[&str]| {
        let text = scraper.expect(200, &format!("GET /metrics{path}"), "").text;
        lines.iter().for_each(|line| assert!(text.lines().any(|own| own == *line), "no {line} in {text}"));
    };
    wire.declare("a\"b");
    wire.publish("", "a\"b", b"one").publish("", "a\"b", b"two").publish("", "nowhere", b"");
    wire.get("a\"b").unwrap();
    assert_eq!(wire.count("a\"b"), 1);
    let totals = [
        "rabbitmq_global_messages_received_total{protocol=\"amqp091\"} 3",
        "rabbitmq_global_messages_unroutable_dropped_total{protocol=\"amqp091\"} 1",
        "rabbitmq_global_messages_delivered_total{protocol=\"amqp091\"} 1",
        "rabbitmq_queue_messages_published_total 2",
        "rabbitmq_channels_opened_total 1",
    ];
    assert_has("", &[&totals[..], &["rabbitmq_queue_messages_ready 1", "rabbitmq_connections 1"]].concat());
    assert_has("/per-object", &[r#"rabbitmq_queue_messages_ready{vhost="/",queue="a\"b"} 1"#]);
    assert_has(
        "/detailed?family=queue_coarse_metrics&vhost=%2F",
        &[r#"rabbitmq_detailed_queue_messages_ready{vhost="/",queue="a\"b"} 1"#],
    );
    broker.api().expect(204, "DELETE /api/queues/%2F/a%22b", "");
    drop(wire);
    eventually("the connection's end", || (broker.api().get("connections") == json!([])).then_some(()));
    assert_has(
        "",
        &[&totals[..], &["rabbitmq_queue_messages_ready 0", "rabbitmq_connections_closed_total 1"]].concat(),
    );
    scraper.expect(404, "GET /api/overview", "");
}

#[test]
fn an_alarm_fails_its_check_and_refuses_publishes_but_the_broker_stays_ready() {
    let broker = Launch::new(1).config("disk_free_limit.absolute = 1000000GB").start();
    let api = broker.api();
    assert_eq!(api.expect(503, "GET /api/health/checks/alarms", "").json()["alarms"][0]["resource"], "disk");
    let message = json!({ "routing_key": "", "payload": "", "payload_encoding": "string", "properties": {} });
    api.expect(503, "POST /api/exchanges/%2F/amq.default/publish", message);
    for path in [
        "/readyz",
        "/api/healthchecks/node/",
        "/api/aliveness-test/%2F",
        "/api/health/checks/protocol-listener/amqp091",
    ] {
        assert_eq!(api.expect(200, &format!("GET {path}"), "").json()["status"], "ok");
    }
}

#[test]
fn a_look_at_a_message_is_no_failed_delivery() {
    for shards in SHARD_COUNTS {
        let broker = Broker::start(shards);
        let (api, arguments) =
            (broker.api(), json!({ "x-delivery-limit": 1, "x-delayed-retry-min": 3_600_000 }));
        api.put("queues/%2F/q", json!({ "durable": true, "arguments": arguments }));
        for payload in ["one", "two"] {
            publish(&api, "q", payload, json!({}));
        }
        for _ in 0..4 {
            assert_eq!(column(&get(&api, "q", 9, "ack_requeue_true").into(), "payload"), ["one", "two"]);
        }
    }
}

#[test]
fn only_the_payload_of_a_publish_may_be_large_and_permission_comes_first() {
    let (broker, line) = (Broker::start(1), "POST /api/exchanges/%2F/amq.direct/publish");
    let (api, many) = (broker.api(), vec![0; 600_000]);
    for body in
        [json!({ "payload": "", "properties": { "headers": { "list": many } } }), json!({ "payload": many })]
    {
        assert!(api.expect(400, line, body).text.contains("besides its 'payload'"));
    }
    api.put("permissions/%2F/guest", json!({ "configure": "", "write": "", "read": "" }));
    assert!(api.expect(400, line, "not JSON").text.contains("403 ACCESS_REFUSED"));
}

#[test]
fn a_costly_name_filter_is_refused() {
    let broker = Broker::start(1);
    for (name, cause) in [("(a%5Cg%3C1%3E)", "subroutine"), (&"a".repeat(2000), "at most")] {
        let line = format!("GET /api/queues?use_regex=true&name={name}");
        assert!(broker.api().expect(400, &line, "").text.contains(cause));
    }
}

#[test]
fn what_a_single_node_has_no_need_of_succeeds() {
    let broker = Broker::start(1);
    broker.api().expect(204, "PUT /api/feature-flags/quorum_queue/enable", "");
    broker.api().expect(400, "PUT /api/feature-flags/khepri_db/enable", "");
    broker.api().expect(204, "POST /api/rebalance/queues", "");
}

#[test]
fn the_path_and_detail_of_metrics_follow_the_file_and_a_path_prefix_is_refused() {
    let file = "prometheus.tcp.ip = 127.0.0.1\nprometheus.tcp.port = 0\nprometheus.path = /figures\n\
                prometheus.return_per_object_metrics = true";
    let broker = Launch::new(1).config(file).start();
    broker.wire().declare("jobs");
    assert!(broker.start_lines.contains("/figures (needs no login)"), "{}", broker.start_lines);
    let scraper = Api::anonymous(broker.address("Prometheus"));
    assert!(scraper.expect(200, "GET /figures", "").text.contains("queue=\"jobs\""));
    scraper.expect(200, "GET /figures/detailed", "");
    for (key, value) in [("management.path_prefix", "/mq"), ("prometheus.path", "/{name}")] {
        assert!(Launch::new(1).config(&format!("{key} = {value}")).refusal().contains(key));
    }
}

#[test]
fn a_routing_key_that_is_not_text_keeps_no_message_from_being_got() {
    let broker = Broker::start(1);
    let (api, mut wire) = (broker.api(), broker.wire());
    wire.declare("q");
    api.expect(201, "POST /api/bindings/%2F/e/amq.fanout/q/q", "{}");
    Publish { exchange: b"amq.fanout", routing_key: b"a\xff", ..Publish::default() }
        .encode(1, &mut wire.unsent);
    write_content(&mut wire.unsent, 1, &[0, 0], b"first", 4096);
    assert_eq!(wire.publish("", "q", b"second").count("q"), 2);
    let got = get(&api, "q", 2, "ack_requeue_false").into();
    assert_eq!(
        [column(&got, "routing_key"), column(&got, "payload")],
        [["a\u{fffd}", "q"], ["first", "second"]]
    );
}

#[test]
fn a_refused_get_quotes_the_code_that_a_client_would_see() {
    let broker = Broker::start(1);
    let (mut wire, mut own) = (broker.wire(), declaration("own", false, false));
    if let Method::QueueDeclare { exclusive, .. } = &mut own {
        *exclusive = true;
    }
    wire.send(own).expect("queue.declare-ok");
    let body = json!({ "count": 1, "ackmode": "ack_requeue_true", "encoding": "auto" });
    let refused = broker.api().expect(400, "POST /api/queues/%2F/own/get", body).text;
    assert!(refused.contains("405 RESOURCE_LOCKED"), "{refused}");
}
