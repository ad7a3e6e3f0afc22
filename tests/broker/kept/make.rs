//! How the folder was made.

use std::fs;
use std::process::Command;

use leveret::amqp::{Array, FieldTable, Method, Properties, Value};
use serde_json::json;

use super::{ACKNOWLEDGED, ARCHIVE, BACKLOG, DEFINITIONS, Publisher, large_body, persistent};
use crate::support::wire::Wire;
use crate::support::{Broker, Launch, eventually, run, succeeded};

const YEAR_MS: i64 = 365 * 24 * 3_600_000;
/// Pending when the broker stops, and over by the time of any test.
const SOON_MS: i64 = 10_000;

#[test]
#[ignore = "it overwrites the archive"]
fn make_the_archive() {
    let broker = Broker::start(1);
    broker.api().expect(204, "POST /api/definitions", DEFINITIONS);
    broker.api().expect(
        200,
        "PATCH /api/queues/%2F/holed/settings",
        json!({ "arguments": { "x-max-length": 99 } }),
    );
    add_backlogs(&broker);
    add_distant_delays(&broker);

    // For another number of shards the journals are written anew, with bitmaps and the lanes' ends.
    let mut launch = broker.stop();
    launch.shards = 2;
    let broker = launch.start();
    eventually("the old journals are gone", || {
        let names = file_names(broker.launch());
        names.iter().all(|name| name.starts_with("2-") || !name.ends_with(".journal")).then_some(())
    });
    add_the_rest(&broker);
    let launch = broker.stop();

    let mut tar = Command::new("tar");
    tar.args(["--use-compress-program=gzip -9n", "--sort=name", "--mtime=@0", "--owner=0", "--group=0"]);
    tar.args(["--numeric-owner", "--exclude=reserve", "-cf", ARCHIVE, "format", "topology.redb", "messages"]);
    succeeded(run(tar.current_dir(launch.path("data")), ""));
}

fn file_names(launch: &Launch) -> Vec<String> {
    let entries = fs::read_dir(launch.path("data/messages")).unwrap();
    entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect()
}

/// Gives the delivery tag.
fn hold(wire: &mut Wire, queue: &str) -> u64 {
    let Method::BasicGetOk { delivery_tag, .. } = wire.send(Method::BasicGet { queue, no_ack: false }).next()
    else {
        panic!("{queue} is empty")
    };
    wire.body();
    delivery_tag
}

fn add_backlogs(broker: &Broker) {
    let mut publisher = Publisher::new(broker);
    for (segments, queue) in [(1, "whole"), (2, "holed")] {
        (0..BACKLOG).for_each(|number| publisher.send("", queue, persistent(), large_body(number)));
        eventually("they are in a segment", || {
            let count = file_names(broker.launch()).iter().filter(|name| name.ends_with(".segment")).count();
            (count >= segments).then_some(())
        });
    }
    let mut wire = broker.wire();
    for number in 0..8 {
        let delivery_tag = hold(&mut wire, "holed");
        if ACKNOWLEDGED.contains(&number) {
            wire.send(Method::BasicAck { delivery_tag, multiple: false });
        }
    }
    wire.count("holed");
}

fn delay(publisher: &mut Publisher, message_id: &str, delay_ms: i64) {
    let headers = FieldTable::from_iter([("x-delay", Value::I64(delay_ms))]);
    let properties = Properties {
        headers: Some(headers.as_table()),
        message_id: Some(message_id.as_bytes()),
        ..persistent()
    };
    publisher.send("later", "due", properties, message_id);
}

/// It takes 4,096 deadlines to make a sorted run. Most are then cancelled, which leaves it in place.
fn add_distant_delays(broker: &Broker) {
    let mut publisher = Publisher::new(broker);
    delay(&mut publisher, "in the run, later", 99 * YEAR_MS);
    delay(&mut publisher, "in the run", 97 * YEAR_MS);
    let headers = FieldTable::from_iter([("x-delay", Value::I64(100 * YEAR_MS))]);
    let (mut wire, properties) =
        (broker.wire(), Properties { headers: Some(headers.as_table()), ..persistent() });
    (0..4200).for_each(|_| _ = wire.publish_with("later", "filler", &properties, b""));
    wire.count("due");
    let filler = json!({ "all": true, "filter": { "routing_key": "filler" } });
    let cancelled = broker.api().expect(200, "POST /api/exchanges/%2F/later/delayed/cancel", filler);
    assert_eq!(cancelled.json()["count"], 4200);
}

fn add_the_rest(broker: &Broker) {
    let (mut publisher, mut wire) = (Publisher::new(broker), broker.wire());
    let headers: FieldTable =
        [("number", Value::U16(7)), ("BCC", Value::Array(Array::parse(b"S\0\0\0\x01k").unwrap()))]
            .into_iter()
            .collect();
    let every_property = Properties {
        content_type: Some(b"text/plain"),
        content_encoding: Some(b"utf-8"),
        headers: Some(headers.as_table()),
        delivery_mode: Some(2),
        priority: Some(3),
        correlation_id: Some(b"correlation"),
        reply_to: Some(b"replies"),
        expiration: None,
        message_id: Some(b"id"),
        timestamp: Some(1_800_000_000),
        kind: Some(b"kind"),
        user_id: Some(b"guest"),
        app_id: Some(b"app"),
        cluster_id: Some(b"cluster"),
    };
    // Two of its three queues share a shard, whose journal then has it once.
    publisher.send("events", "paid.eu", every_property, "to all");
    for priority in [0, 255, 7] {
        publisher.send("", "ranked", Properties { priority: Some(priority), ..persistent() }, [priority]);
    }
    for queue in ["seen", "stream", "spilling", "stranded"] {
        (0..3).for_each(|number| publisher.send("", queue, persistent(), [number]));
    }
    wire.get("seen");
    hold(&mut wire, "seen");
    publisher.send("", "returned", persistent(), "twice");
    for _ in 0..2 {
        let delivery_tag = hold(&mut wire, "returned");
        wire.send(Method::BasicReject { delivery_tag, requeue: true });
    }
    publisher.send_ids("first");
    publisher.send_to_ring();

    wire.declare("deleted");
    publisher.send("", "deleted", persistent(), "gone");
    wire.send(Method::QueueDelete { queue: "deleted", if_unused: false, if_empty: false, no_wait: false });
    wire.expect("queue.delete-ok");

    delay(&mut publisher, "in the log", 98 * YEAR_MS);
    delay(&mut publisher, "delayed", SOON_MS);
    let expiration = SOON_MS.to_string();
    publisher.send("", "expiring", persistent(), "lasting");
    publisher.send(
        "",
        "expiring",
        Properties { expiration: Some(expiration.as_bytes()), ..persistent() },
        "expired",
    );
    assert_eq!(wire.count("due"), 0);
}
