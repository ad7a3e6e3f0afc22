//! Opens a copy, and finds all that was put in.

use std::collections::BTreeSet;
use std::iter;

use leveret::amqp::{FieldTable, Method, Properties};
use redb::{ReadableTable, TableDefinition};
use serde_json::{Value, json};

use super::{
    ACKNOWLEDGED, BACKLOG, DEFINITIONS, Publisher, RING_KEYS, inventory, large_body, persistent, unpacked,
};
use crate::SHARD_COUNTS;
use crate::support::wire::Wire;
use crate::support::{Broker, Launch, eventually, run, succeeded};

#[test]
fn everything_is_found_with_any_number_of_shards() {
    SHARD_COUNTS.into_iter().for_each(|shards| find_everything(unpacked(shards), 60_000));
}

/// With the two shards that made it, so that its journals are also used as they are.
#[test]
fn everything_is_found_in_twenty_years() {
    find_everything(unpacked(2), 20 * 366 * 24 * 3_600_000);
}

/// Moves the stored clock on, which holds whatever this machine's clock says.
fn pass_time(launch: &Launch, passed_ms: u64) {
    let database = redb::Database::open(launch.path("data/topology.redb")).unwrap();
    let transaction = database.begin_write().unwrap();
    let mut header =
        transaction.open_table(TableDefinition::<(), (u32, u64, u64, u64, i64)>::new("header")).unwrap();
    let (format, commits, id_limit, clock_ms, offset_ms) = header.get(()).unwrap().unwrap().value();
    header.insert((), (format, commits, id_limit, clock_ms + passed_ms, offset_ms)).unwrap();
    drop(header);
    transaction.commit().unwrap();
}

fn find_everything(launch: Launch, passed_ms: u64) {
    pass_time(&launch, passed_ms);
    succeeded(run(launch.leveret().arg("check"), ""));
    let broker = launch.start();
    find_topology(&broker);
    find_messages(&broker);
    find_counts_and_hashes(&broker);
    find_deadlines(&broker);
    find_dead_letters(&broker);
    let launch = broker.stop();
    succeeded(run(launch.leveret().arg("check"), ""));
    assert!(!inventory::records(&launch).is_empty(), "what it writes is no longer format 1");
}

/// An export may say more than what was imported.
fn is_within(part: &Value, whole: &Value) -> bool {
    match (part, whole) {
        (Value::Object(fields), _) => {
            fields.iter().all(|(name, value)| name == "password" || is_within(value, &whole[name]))
        }
        _ => part == whole,
    }
}

fn find_topology(broker: &Broker) {
    let (api, imported) = (broker.api(), serde_json::from_str::<Value>(DEFINITIONS).unwrap());
    let exported = api.get("definitions");
    for (section, items) in imported.as_object().unwrap().iter().filter(|entry| entry.0 != "product_name") {
        let (items, found) = (items.as_array().unwrap(), exported[section].as_array().unwrap());
        for item in items {
            assert!(found.iter().any(|other| is_within(item, other)), "{item} is not in {found:?}");
        }
        // The first start added `guest` with its vhost, and an import gives the importer each new vhost.
        let added = match section.as_str() {
            "users" | "vhosts" => 1,
            "permissions" => 2,
            _ => 0,
        };
        assert_eq!(found.len(), items.len() + added, "{found:?}");
    }
    for user in ["sha256", "sha512"] {
        Wire::dial(broker.amqp()).log_in(user, "kept", "other").unwrap();
    }
    let governed = &api.get("queues/other/governed")["effective_policy_definition"];
    assert_eq!(governed, &json!({ "delivery-limit": 8, "max-length": 70 }));
    assert_eq!(api.get("queues/%2F/holed")["arguments"]["x-max-length"], 99);
    // With the arguments that it had before.
    assert_eq!(broker.wire().declare("holed"), u32::from(BACKLOG) - 3);
}

fn drain(broker: &Broker, queue: &str) -> Vec<Vec<u8>> {
    let mut wire = broker.wire();
    iter::from_fn(|| wire.get(queue)).collect()
}

fn await_count(broker: &Broker, queue: &str, count: u32) {
    let mut wire = broker.wire();
    eventually(&format!("{queue} has {count}"), || (wire.count(queue) == count).then_some(()));
}

/// Takes the first message over HTTP.
fn take(broker: &Broker, queue: &str) -> Value {
    let request = json!({ "count": 1, "ackmode": "ack_requeue_false", "encoding": "auto" });
    broker.api().expect(200, &format!("POST /api/queues/%2F/{queue}/get"), request).json()[0].clone()
}

fn find_messages(broker: &Broker) {
    assert!(drain(broker, "whole").into_iter().eq((0..BACKLOG).map(large_body)));
    let kept = (0..BACKLOG).filter(|number| !ACKNOWLEDGED.contains(number));
    assert!(drain(broker, "holed").into_iter().eq(kept.map(large_body)));
    assert_eq!(drain(broker, "ranked"), [[255], [7], [0]]);
    let seen = [(); 3].map(|()| take(broker, "seen")).map(|it| json!([it["payload"], it["redelivered"]]));
    assert_eq!(seen, [json!(["\u{1}", true]), json!(["\u{2}", false]), json!([null, null])]);

    let properties = json!({
        "content_type": "text/plain", "content_encoding": "utf-8", "headers": { "number": 7 }, "delivery_mode": 2,
        "priority": 3, "correlation_id": "correlation", "reply_to": "replies", "message_id": "id",
        "timestamp": 1_800_000_000, "type": "kind", "user_id": "guest", "app_id": "app", "cluster_id": "cluster",
    });
    let rest = json!({ "exchange": "events", "routing_key": "paid.eu", "payload": "to all" });
    for message in ["left", "middle", "right"].map(|queue| take(broker, queue)) {
        assert_eq!(message["properties"], properties);
        assert!(is_within(&rest, &message), "{message}");
    }

    let (mut wire, offset) = (broker.wire(), FieldTable::from_iter([("x-stream-offset", 1.into())]));
    wire.send(Method::BasicQos { prefetch_size: 0, prefetch_count: 9, global: false }).expect("basic.qos-ok");
    let (consumer_tag, no_local, no_ack, exclusive, no_wait) = Default::default();
    let (queue, arguments) = ("stream", offset.as_table());
    wire.send(Method::BasicConsume { queue, consumer_tag, no_local, no_ack, exclusive, no_wait, arguments });
    wire.expect("basic.consume-ok");
    assert_eq!([wire.delivery(), wire.delivery()], [[1], [2]]);
}

fn find_counts_and_hashes(broker: &Broker) {
    assert_eq!(take(broker, "returned")["properties"]["headers"]["x-delivery-count"], 2);

    let mut publisher = Publisher::new(broker);
    let count = publisher.send_ids("duplicate");
    publisher.send("", "unique", Properties { message_id: Some(b"new"), ..persistent() }, "new");
    assert_eq!(drain(broker, "unique"), [vec![&b"first"[..]; count], vec![b"new"]].concat());

    // Each key goes where it went before, or an upgrade would break the order of its messages.
    let before = ["ring-1", "ring-2"].map(|queue| drain(broker, queue));
    assert!(!before[0].is_empty() && before.concat().len() == usize::from(RING_KEYS));
    publisher.send_to_ring();
    assert_eq!(["ring-1", "ring-2"].map(|queue| drain(broker, queue)), before);
}

fn find_deadlines(broker: &Broker) {
    await_count(broker, "due", 2);
    assert_eq!(BTreeSet::from_iter(drain(broker, "due")), ["delayed", "expired"].map(Vec::from).into());
    assert_eq!(drain(broker, "expiring"), [b"lasting"]);

    let tool = |name: &str, request: Value| {
        broker.api().expect(200, &format!("POST /api/exchanges/%2F/later/delayed/{name}"), request).json()
    };
    let (listed, ids) = (tool("list", json!({})), ["in the run", "in the log", "in the run, later"]);
    assert_eq!(Vec::from_iter(listed["messages"].as_array().unwrap().iter().map(|it| &it["payload"])), ids);
    for id in ids {
        assert_eq!(tool("release", json!({ "message_id": id }))["count"], 1, "{id}");
    }
    await_count(broker, "due", 3);
    assert_eq!(drain(broker, "due"), ids.map(Vec::from));
}

fn find_dead_letters(broker: &Broker) {
    let (routing_key, no_wait, arguments) = ("stranded", false, Default::default());
    let bind = Method::QueueBind { queue: "due", exchange: "amq.direct", routing_key, no_wait, arguments };
    broker.wire().send(bind).expect("queue.bind-ok");
    for (source, target) in [("spilling", "full"), ("stranded", "due")] {
        for number in 0..3 {
            let message = eventually("it has moved", || Some(take(broker, target)).filter(Value::is_object));
            let death = json!({ "queue": source, "reason": "maxlen", "count": 1 });
            assert_eq!(message["payload"], char::from(number).to_string());
            assert!(is_within(&death, &message["properties"]["headers"]["x-death"][0]), "{message}");
        }
    }
}
