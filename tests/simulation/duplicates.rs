//! Deduplication: what it drops, and what it must not.

use leveret::amqp::{Method, Properties, Value};
use leveret::queue::errand::{Action, Task};

use crate::broker::{Broker, NOTHING, persistent};
use crate::client::Client;

const UNIQUE: (&str, Value) = ("x-message-deduplication", Value::Bool(true));

#[test]
fn an_id_is_remembered_through_a_crash_while_its_message_is_queued() {
    let mut broker = Broker::new(&[UNIQUE]);
    broker.put_with_id("first", "a");
    broker.crash(0);
    broker.put_with_id("duplicate", "a");
    broker.put_with_id("other", "b");
    assert_eq!(broker.drain("work"), ["first", "other"]);
    broker.put_with_id("again", "a");
    assert_eq!(broker.drain("work"), ["again"]);
}

#[test]
fn with_a_cache_ttl_an_id_is_remembered_for_that_long_and_only_so_many() {
    let mut broker =
        Broker::new(&[UNIQUE, ("x-cache-ttl", Value::I32(1000)), ("x-cache-size", Value::I32(2))]);
    ["a", "b", "c"].into_iter().for_each(|id| broker.put_with_id(id, id));
    assert_eq!(broker.drain("work").len(), 3);
    broker.world.pass(500);
    broker.crash(499);
    ["c", "b", "a"].into_iter().for_each(|id| broker.put_with_id(id, id));
    broker.world.pass(2);
    broker.put_with_id("c again", "c");
    assert_eq!(broker.drain("work"), ["a", "c again"]);
}

#[test]
fn a_duplicate_is_confirmed_only_once_its_twin_is_durable() {
    let mut broker = Broker::new(&[UNIQUE]);
    let mut other = Client::confirming(&mut broker.world);
    broker.world.disk_stalled = true;
    for client in [&mut broker.client, &mut other] {
        client.publish("", "work", Properties { message_id: Some(b"a"), ..persistent() }, b"m");
        broker.world.pass(500);
        assert_eq!(client.take_confirms(), []);
    }
    broker.world.disk_stalled = false;
    broker.world.settle();
    assert_eq!(other.take_confirms(), [(1, true)]);
    assert_eq!(broker.drain("work"), ["m"]);
}

#[test]
fn dead_letters_are_not_checked_for_duplicates() {
    let mut broker = Broker::with_dead(&[], &[UNIQUE]);
    for body in ["one", "two"] {
        broker.put_with_id(body, "a");
        broker.reject_next(false);
    }
    assert_eq!(broker.drain("dead"), ["one", "two"]);
}

fn publish_a(client: &mut Client, body: &str) {
    client.publish("", "work", Properties { message_id: Some(b"a"), ..persistent() }, body.as_bytes());
}

#[test]
fn a_message_that_is_on_its_way_out_can_be_published_back() {
    for way in ["rejected", "expired", "expired in a pause", "moved"] {
        let mut broker = Broker::new(&[
            UNIQUE,
            ("x-message-ttl", Value::I32(100)),
            ("x-delayed-retry-min", Value::I32(500)),
        ]);
        let mut handler = Client::connect(&mut broker.world);
        handler.consume(&mut broker.world, "dead", 0, true);
        broker.put_with_id("first", "a");
        if way == "expired in a pause" {
            broker.reject_next(true);
        }
        broker.world.pass(100);
        broker.world.disk_stalled = true;
        match way {
            "rejected" => _ = broker.reject_next(false),
            "moved" => {
                let task = Task::new(Action::Move(broker.world.queue_id("dead")));
                broker.world.start_errand("work", task);
            }
            _ => broker.world.jump(1),
        }
        broker.world.settle();
        assert_eq!(handler.take_deliveries().len(), 1, "{way}");
        publish_a(&mut handler, "again");
        broker.world.settle();
        broker.world.disk_stalled = false;
        assert_eq!(broker.drain("work"), ["again"], "{way}");
    }
}

#[test]
fn a_consumer_can_publish_a_message_again_and_then_acknowledge_it() {
    let mut broker = Broker::new(&[UNIQUE]);
    broker.put_with_id("first", "a");
    let held = broker.get("work").unwrap();
    broker.put_with_id("again", "a");
    broker.put_with_id("duplicate", "a");
    broker.client.ack(held.tag);
    broker.put_with_id("duplicate", "a");
    assert_eq!(broker.drain("work"), ["again"]);
}

#[test]
fn a_transaction_can_acknowledge_a_message_and_publish_it_again() {
    let mut broker = Broker::new(&[UNIQUE]);
    broker.put_with_id("first", "a");
    let mut consumer = Client::connect(&mut broker.world);
    consumer.call(&mut broker.world, Method::TxSelect);
    let held = consumer.get(&mut broker.world, "work").unwrap();
    consumer.ack(held.tag);
    publish_a(&mut consumer, "again");
    consumer.call(&mut broker.world, Method::TxCommit);
    assert_eq!(broker.drain("work"), ["again"]);
}

#[test]
fn an_id_is_remembered_while_another_connection_holds_its_message_and_after_a_return() {
    let mut broker = Broker::new(&[UNIQUE, ("x-delayed-retry-min", Value::I32(100))]);
    broker.put_with_id("first", "a");
    let mut consumer = Client::connect(&mut broker.world);
    let held = consumer.get(&mut broker.world, "work").unwrap();
    broker.put_with_id("while it is held", "a");
    consumer.reject(held.tag, true);
    publish_a(&mut consumer, "in its pause");
    broker.assert_arrives("work", 100, &["first"]);
}

#[test]
fn a_message_that_was_lost_to_damage_can_be_sent_again() {
    let mut broker = Broker::new(&[UNIQUE]);
    broker.put_with_id("the damaged one", "a");
    broker.put_with_id("intact", "b");
    broker.world.kill(true);
    broker.damage_journals(b"the damaged one");
    broker.crash(0);
    broker.put_with_id("again", "a");
    assert_eq!(broker.drain("work"), ["intact", "again"]);
}

#[test]
fn messages_that_were_lost_from_a_segment_can_be_sent_again() {
    let mut broker = Broker::new(&[UNIQUE]);
    let ids = Vec::from_iter((0..100).map(|number| number.to_string()));
    ids.iter().for_each(|id| broker.put_with_id(&format!("{id:<1000}"), id));
    broker.world.kill(true);
    broker.damage_segments(0..1);
    broker.crash(0);
    assert!(broker.drain("work").len() < ids.len());
    ids.iter().for_each(|id| broker.put_with_id(id, id));
    assert_eq!(broker.drain("work"), ids);
}

#[test]
fn a_lower_cache_ttl_applies_to_the_ids_that_are_remembered() {
    for crashes in [false, true] {
        let mut broker = Broker::new(&[UNIQUE, ("x-cache-ttl", Value::I32(60_000))]);
        broker.put_with_id("first", "a");
        assert_eq!(broker.drain("work"), ["first"]);
        broker.world.pass(400);
        broker.set(&[("x-cache-ttl", Value::I32(1000))]);
        if crashes {
            broker.crash(0);
        }
        // When an id came is not stored, so a start counts from itself.
        broker.world.pass(if crashes { 999 } else { 599 });
        broker.put_with_id("duplicate", "a");
        broker.world.pass(1);
        broker.put_with_id("again", "a");
        assert_eq!(broker.drain("work"), ["again"]);
    }
}

#[test]
fn a_removed_cache_ttl_and_a_lower_cache_size_apply_at_once() {
    for change in [("x-cache-ttl", Value::Void), ("x-cache-size", Value::I32(1))] {
        let mut broker = Broker::new(&[UNIQUE, ("x-cache-ttl", Value::I32(60_000))]);
        broker.put_with_id("first", "a");
        assert_eq!(broker.drain("work"), ["first"]);
        broker.put_with_id("waiting", "b");
        broker.set(&[change]);
        broker.put_with_id("duplicate", "b");
        broker.put_with_id("again", "a");
        assert_eq!(broker.drain("work"), ["waiting", "again"]);
        assert_eq!(broker.drain("dead"), NOTHING);
    }
}
