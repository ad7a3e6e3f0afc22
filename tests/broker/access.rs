//! Who may do what: every route with every tag, and every AMQP operation with every permission.

use std::collections::BTreeSet;

use leveret::amqp::{FieldTable, Method, Table};
use serde_json::json;

use crate::support::http::Api;
use crate::support::wire::{Wire, declaration};
use crate::support::{Broker, eventually};

/// Each has permissions in the vhost `v`, except those whose name ends in `-outside`.
const USERS: [&str; 10] = [
    "untagged",
    "impersonator",
    "management",
    "policymaker",
    "monitoring",
    "administrator",
    "management-outside",
    "policymaker-outside",
    "monitoring-outside",
    "administrator-outside",
];

/// One letter for no login and then for each of `USERS`: `y` if the route lets them in.
const RULES: &[(&str, &str)] = &[
    ("y yy yyyy yyyy", "GET /healthz /readyz"),
    (
        ". .. yyyy yyyy",
        "GET overview version whoami cluster-name extensions feature-flags deprecated-features
         deprecated-features/used healthchecks/node healthchecks/node/{node} health/checks/alarms
         health/checks/local-alarms health/checks/virtual-hosts health/checks/is-in-service
         health/checks/ready-to-serve-clients health/checks/metadata-store/initialized
         health/checks/metadata-store/initialized/with-data health/checks/node-is-quorum-critical
         health/checks/node-is-mirror-sync-critical health/checks/port-listener/{port}
         health/checks/protocol-listener/{protocols} health/checks/certificate-expiration/{within}/{unit}
         connections connections/{connection} connections/{connection}/channels channels channels/{channel}
         consumers exchanges queues queues/detailed bindings vhosts vhost-limits user-limits user-limits/{user}
         policies operator-policies
         DELETE connections/{connection}",
    ),
    (". .. yyyy ....", "GET aliveness-test/{vhost}"),
    (
        ". .. yyyy ...y",
        "GET vhosts/{vhost}/connections vhosts/{vhost}/channels exchanges/{vhost} exchanges/{vhost}/{exchange}
         exchanges/{vhost}/{exchange}/bindings/source exchanges/{vhost}/{exchange}/bindings/destination
         queues/{vhost} queues/{vhost}/{queue} queues/{vhost}/{queue}/bindings bindings/{vhost}
         bindings/{vhost}/e/{source}/{kind}/{destination}
         bindings/{vhost}/e/{source}/{kind}/{destination}/{properties} policies/{vhost} operator-policies/{vhost}
         queues/{vhost}/{queue}/settings PATCH queues/{vhost}/{queue}/settings
         PUT exchanges/{vhost}/{exchange} queues/{vhost}/{queue}
         POST exchanges/{vhost}/{exchange}/publish queues/{vhost}/{queue}/get
         queues/{vhost}/{queue}/peek queues/{vhost}/{queue}/replay queues/{vhost}/{queue}/move
         exchanges/{vhost}/{exchange}/delayed/list exchanges/{vhost}/{exchange}/delayed/cancel
         exchanges/{vhost}/{exchange}/delayed/release exchanges/{vhost}/{exchange}/explain
         bindings/{vhost}/e/{source}/{kind}/{destination}
         DELETE exchanges/{vhost}/{exchange} queues/{vhost}/{queue} queues/{vhost}/{queue}/contents
         bindings/{vhost}/e/{source}/{kind}/{destination}/{properties}",
    ),
    (". .. yyyy ..yy", "GET consumers/{vhost} vhost-limits/{vhost}"),
    (
        ". .. ..yy ..yy",
        "GET /metrics /metrics/per-object /metrics/detailed nodes nodes/{node} connections/username/{user}",
    ),
    (
        ". .. .y.y .y.y",
        "GET parameters parameters/{component} global-parameters global-parameters/{name}
         PUT global-parameters/{name} DELETE global-parameters/{name}",
    ),
    (
        ". .. .y.y ...y",
        "GET policies/{vhost}/{name} parameters/{component}/{vhost} parameters/{component}/{vhost}/{name}
         PUT policies/{vhost}/{name} DELETE policies/{vhost}/{name}",
    ),
    (
        ". .. ...y ...y",
        "GET definitions definitions/{vhost} vhosts/{vhost} users users/without-permissions users/{user}
         permissions vhosts/{vhost}/permissions users/{user}/permissions permissions/{vhost}/{user}
         topic-permissions vhosts/{vhost}/topic-permissions users/{user}/topic-permissions
         topic-permissions/{vhost}/{user} topic-permissions/{vhost}/{user}/{exchange}
         operator-policies/{vhost}/{name}
         PUT feature-flags/{name}/enable POST rebalance/queues
         PUT cluster-name vhosts/{vhost} vhost-limits/{vhost}/{limit} users/{user} user-limits/{user}/{limit}
         permissions/{vhost}/{user} topic-permissions/{vhost}/{user} operator-policies/{vhost}/{name}
         parameters/{component}/{vhost}/{name}
         POST definitions definitions/{vhost} users/bulk-delete vhosts/{vhost}/deletion/protection
         DELETE vhosts/{vhost}/deletion/protection
         connections/username/{user} vhost-limits/{vhost}/{limit} users/{user} user-limits/{user}/{limit}
         permissions/{vhost}/{user} topic-permissions/{vhost}/{user} topic-permissions/{vhost}/{user}/{exchange}
         operator-policies/{vhost}/{name} parameters/{component}/{vhost}/{name} vhosts/{vhost}",
    ),
];

fn add_user(admin: &Api, name: &str, tags: &str, vhost: &str, [configure, write, read]: [&str; 3]) {
    admin.put(&format!("users/{name}"), json!({ "password": "secret", "tags": tags }));
    admin.put(
        &format!("permissions/{vhost}/{name}"),
        json!({ "configure": configure, "write": write, "read": read }),
    );
}

#[test]
fn every_route_admits_only_those_that_the_table_names() {
    let broker = Broker::start(1);
    broker.api().put("vhosts/v", json!({}));
    let mut callers = vec![Api::anonymous(broker.http())];
    for name in USERS {
        let vhost = if name.ends_with("-outside") { "%2F" } else { "v" };
        add_user(&broker.api(), name, name.trim_end_matches("-outside"), vhost, [".*"; 3]);
        callers.push(Api::new(broker.http(), name, "secret"));
    }
    let (mut method, mut walked) = ("", BTreeSet::new());
    for (allowed, word) in
        RULES.iter().flat_map(|(allowed, routes)| routes.split_whitespace().map(move |word| (allowed, word)))
    {
        if word.starts_with(char::is_uppercase) {
            method = word;
            continue;
        }
        let route = if word.starts_with('/') { word.into() } else { format!("/api/{word}") };
        // Only the vhost exists and the body is not JSON, so nothing changes until the vhost goes, last of all.
        let line = format!("{method} {}", route.replace("{vhost}", "v").replace(['{', '}'], ""));
        let admitted: String = callers
            .iter()
            .map(|caller| if caller.send(&line, "?").status == 401 { '.' } else { 'y' })
            .collect();
        assert_eq!(admitted, allowed.replace(' ', ""), "{line}");
        walked.insert((method, route));
    }
    assert_eq!(walked, leveret::admin::paths().map(|(method, path)| (method, path.to_owned())).collect());
}

#[test]
fn lists_hide_other_vhosts_and_other_users_connections() {
    let broker = Broker::start(1);
    let admin = broker.api();
    admin.put("vhosts/v", json!({}));
    add_user(&admin, "tenant", "management", "v", ["^own"; 3]);
    add_user(&admin, "watcher", "monitoring", "v", [""; 3]);
    let mut wire = broker.wire();
    wire.declare("secret");
    wire.consume("secret", true);
    let [tenant, watcher] = ["tenant", "watcher"].map(|name| Api::new(broker.http(), name, "secret"));
    for list in ["queues", "bindings", "connections", "channels", "consumers"] {
        assert_eq!((tenant.get(list), admin.get(list).as_array().unwrap().len()), (json!([]), 1), "{list}");
    }
    assert_eq!(tenant.get("vhosts?columns=name"), json!([{ "name": "v" }]));
    let totals = json!({ "channels": 0, "connections": 0, "consumers": 0, "exchanges": 7, "queues": 0 });
    assert_eq!(tenant.get("overview")["object_totals"], totals);
    let name =
        watcher.get("connections")[0]["name"].as_str().unwrap().replace(' ', "%20").replace('>', "%3E");
    tenant.expect(401, &format!("GET /api/connections/{name}"), "");
    watcher.expect(401, &format!("DELETE /api/connections/{name}"), "");

    admin.put("queues/v/other", json!({}));
    tenant.expect(201, "PUT /api/queues/v/own", "");
    for line in
        ["PUT /api/queues/v/more", "DELETE /api/queues/v/other", "DELETE /api/queues/v/other/contents"]
    {
        tenant.expect(401, line, "");
    }
    let get = json!({ "count": 1, "ackmode": "ack_requeue_false", "encoding": "auto" });
    assert!(tenant.expect(400, "POST /api/queues/v/other/get", get).text.contains("403 ACCESS_REFUSED"));
    admin.with("Origin", "http://elsewhere.test").expect(403, "DELETE /api/queues/v/other", "");
    admin.with("Origin", &format!("http://{}", broker.http())).expect(204, "DELETE /api/queues/v/other", "");
}

/// The reply code with which the broker refuses, if it does.
fn refusal(wire: &mut Wire, method: Method) -> Option<u16> {
    match method {
        Method::BasicPublish { exchange, routing_key, .. } => wire
            .publish(exchange, routing_key, b"")
            .send(Method::BasicQos { prefetch_size: 0, prefetch_count: 1, global: false }),
        _ => wire.send(method),
    };
    match wire.next() {
        Method::ChannelClose { reply_code, .. } | Method::ConnectionClose { reply_code, .. } => {
            Some(reply_code)
        }
        _ => None,
    }
}

fn publish<'a>(exchange: &'a str, routing_key: &'a str) -> Method<'a> {
    Method::BasicPublish { exchange, routing_key, mandatory: false, immediate: false }
}

fn bind<'a>(exchange: &'a str, routing_key: &'a str) -> Method<'a> {
    Method::QueueBind { queue: "q", exchange, routing_key, no_wait: false, arguments: Table::default() }
}

#[test]
fn each_amqp_operation_needs_exactly_what_rabbitmq_asks_for() {
    let passes_on: FieldTable =
        [("x-dead-letter-exchange", "x".into()), ("alternate-exchange", "x".into())].into_iter().collect();
    let (arguments, no_wait, routing_key) = (Table::default(), false, "");
    let queue = |queue, arguments| Method::QueueDeclare {
        queue,
        passive: false,
        durable: true,
        exclusive: false,
        auto_delete: false,
        no_wait,
        arguments,
    };
    let exchange = |exchange, passive, arguments| Method::ExchangeDeclare {
        exchange,
        kind: "direct",
        passive,
        durable: true,
        auto_delete: false,
        internal: false,
        no_wait,
        arguments,
    };
    let consume = Method::BasicConsume {
        queue: "q",
        consumer_tag: "",
        no_local: false,
        no_ack: true,
        exclusive: false,
        no_wait,
        arguments,
    };
    // The names on which configure, write and read are needed.
    let table = [
        (exchange("new-x", false, arguments), ["new-x", "", ""]),
        (exchange("with-ae", false, passes_on.as_table()), ["with-ae", "x", "with-ae"]),
        (exchange("x", true, arguments), ["", "", ""]),
        (queue("new-q", arguments), ["new-q", "", ""]),
        (queue("", arguments), ["amq.gen-.*", "", ""]),
        (queue("with-dlx", passes_on.as_table()), ["with-dlx", "x", "with-dlx"]),
        (declaration("q", true, false), ["", "", ""]),
        (bind("x", ""), ["", "q", "x"]),
        (Method::QueueUnbind { queue: "q", exchange: "x", routing_key, arguments }, ["", "q", "x"]),
        (
            Method::ExchangeBind { destination: "new-x", source: "x", routing_key, no_wait, arguments },
            ["", "new-x", "x"],
        ),
        (
            Method::ExchangeUnbind { destination: "new-x", source: "x", routing_key, no_wait, arguments },
            ["", "new-x", "x"],
        ),
        (publish("x", ""), ["", "x", ""]),
        (publish("", "nowhere"), ["", "amq.default", ""]),
        (Method::BasicGet { queue: "q", no_ack: true }, ["", "", "q"]),
        (consume, ["", "", "q"]),
        (Method::QueuePurge { queue: "q", no_wait }, ["", "", "q"]),
        (Method::QueueDelete { queue: "q", if_unused: false, if_empty: false, no_wait }, ["q", "", ""]),
        (Method::ExchangeDelete { exchange: "x", if_unused: false, no_wait }, ["x", "", ""]),
    ];
    let broker = Broker::start(1);
    broker.api().put("exchanges/%2F/x", json!({ "durable": true }));
    broker.wire().declare("q");
    for (method, needs) in table {
        let attempt = |patterns: [String; 3]| {
            add_user(&broker.api(), "app", "", "%2F", patterns.each_ref().map(String::as_str));
            refusal(&mut Wire::dial(broker.amqp()).log_in("app", "secret", "/").unwrap(), method)
        };
        for lacking in (0..3).filter(|index| !needs[*index].is_empty()) {
            let all_else = [0, 1, 2]
                .map(|index| if index == lacking { format!("^(?!{}$)", needs[index]) } else { ".*".into() });
            assert_eq!(attempt(all_else), Some(403), "{method:?} without {}", needs[lacking]);
        }
        assert_eq!(attempt(needs.map(|name| format!("^{name}$"))), None, "{method:?}");
    }
}

#[test]
fn changes_of_access_reach_live_connections() {
    let broker = Broker::start(3);
    let admin = broker.api();
    admin.put("vhosts/v", json!({}));
    admin.put("queues/v/q", json!({}));
    add_user(&admin, "app", "", "v", [".*"; 3]);
    let connect = || Wire::dial(broker.amqp()).log_in("app", "secret", "v");

    let mut wire = connect().unwrap();
    assert_eq!(refusal(&mut wire, publish("amq.topic", "other.key")), None);
    admin.put(
        "topic-permissions/v/app",
        json!({ "exchange": "amq.topic", "write": "^{username}\\.", "read": "^news" }),
    );
    assert_eq!(
        [publish("amq.topic", "app.key"), bind("amq.topic", "news.#")]
            .map(|method| refusal(&mut wire, method)),
        [None; 2]
    );
    assert_eq!(refusal(&mut wire, publish("amq.topic", "other.key")), Some(403));
    assert_eq!(refusal(&mut connect().unwrap(), bind("amq.topic", "#")), Some(403));

    let mut wire = connect().unwrap();
    assert_eq!(refusal(&mut wire, publish("amq.direct", "")), None);
    admin.put("permissions/v/app", json!({ "configure": "", "write": "", "read": "" }));
    assert_eq!(refusal(&mut wire, publish("amq.direct", "")), Some(403));

    admin.put("vhost-limits/v/max-connections", json!({ "value": 1 }));
    assert!(connect().err().unwrap().to_string().contains("connection limit (1) is reached"));
    admin.expect(204, "DELETE /api/vhost-limits/v/max-connections", "");

    for (line, mut wire) in
        [("DELETE /api/users/app", connect().unwrap()), ("DELETE /api/vhosts/%2F", broker.wire())]
    {
        admin.expect(204, line, "");
        assert!(matches!(wire.next(), Method::ConnectionClose { reply_code: 320, .. }), "{line}");
    }
}

#[test]
fn a_users_channels_count_together_over_all_connections() {
    let broker = Broker::start(3);
    add_user(&broker.api(), "app", "", "%2F", [".*"; 3]);
    let connect = || Wire::dial(broker.amqp()).log_in("app", "secret", "/");
    let (mut first, second) = (connect().unwrap(), connect().unwrap());
    broker.api().put("user-limits/app/max-channels", json!({ "value": 2 }));
    assert!(connect().err().unwrap().to_string().contains("limit of this user (2)"));
    broker.wire();

    first.send(Method::ChannelClose { reply_code: 200, reply_text: "", class_id: 0, method_id: 0 });
    first.expect("channel.close-ok");
    let _third = connect().unwrap();
    assert!(matches!(
        first.send(Method::ChannelOpen).next(),
        Method::ConnectionClose { reply_code: 530, .. }
    ));
    drop(second);
    eventually("a lost connection's channel counts no more", || connect().ok());
}
