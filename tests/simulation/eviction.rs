//! Stored messages that are larger than the store's cache, which a busy shard evicts as soon as it may.

use leveret::amqp::{Method, Properties, Value};
use leveret::queue::errand::{Action, Task};
use leveret::store::Options;

use crate::client::{Arguments, Client, table};
use crate::world::World;

const LARGE_BYTES: usize = 20 << 10;
const HOUR_MS: i32 = 3_600_000;

fn persistent<'a>() -> Properties<'a> {
    Properties { delivery_mode: Some(2), ..Properties::default() }
}

fn start(seed: u64, queues: &[(&str, Arguments)]) -> (World, Client) {
    let mut world = World::new(seed, 2, Options::small());
    world.is_busy = true;
    let mut client = Client::confirming(&mut world);
    queues.iter().for_each(|(name, arguments)| _ = client.declare(&mut world, name, arguments));
    (world, client)
}

/// Each body is its number, repeated.
fn store_large(world: &mut World, client: &mut Client, to: (&str, &str), properties: Properties, count: u8) {
    for number in 0..count {
        client.publish(to.0, to.1, properties, &[number; LARGE_BYTES]);
        world.settle();
    }
    world.pass(2000);
}

fn consume_channel_wide(world: &mut World, queues: &[&str]) -> Client {
    let mut client = Client::connect(world);
    client.call(world, Method::BasicQos { prefetch_size: 0, prefetch_count: 1, global: true });
    for &queue in queues {
        let (consumer_tag, no_local, no_ack, exclusive, no_wait, arguments) = Default::default();
        let consume =
            Method::BasicConsume { queue, consumer_tag, no_local, no_ack, exclusive, no_wait, arguments };
        client.call(world, consume);
    }
    client
}

/// Acknowledges one delivery after the other, and gives the first byte of each.
fn work_through(world: &mut World, client: &mut Client) -> Vec<u8> {
    let next = || {
        world.settle();
        let deliveries = client.take_deliveries();
        assert!(deliveries.len() <= 1, "it is past its prefetch");
        deliveries.first().inspect(|delivery| client.ack(delivery.tag)).map(|delivery| delivery.body[0])
    };
    std::iter::from_fn(next).collect()
}

#[test]
fn a_channel_wide_prefetch_is_shared_evenly_with_a_queue_of_them() {
    for seed in 0..8 {
        let (mut world, mut client) = start(seed, &[("large", &[]), ("small", &[])]);
        store_large(&mut world, &mut client, ("", "large"), persistent(), 6);
        (0..30).for_each(|_| _ = client.publish("", "small", persistent(), &[u8::MAX]));
        world.settle();
        let mut consumer = consume_channel_wide(&mut world, &["large", "small"]);
        let seen = work_through(&mut world, &mut consumer);
        assert_eq!(seen.len(), 36);
        assert!(
            seen[..14].iter().copied().filter(|&first| first < u8::MAX).eq(0..6),
            "seed {seed}: {seen:?}"
        );
    }
}

#[test]
fn a_grant_that_waits_for_the_disk_comes_back_if_its_queue_is_deleted_or_purged() {
    let (queue, if_unused, if_empty, no_wait) = ("large", false, false, false);
    for ending in
        [Method::QueueDelete { queue, if_unused, if_empty, no_wait }, Method::QueuePurge { queue, no_wait }]
    {
        let (mut world, mut client) = start(0, &[("large", &[]), ("small", &[])]);
        store_large(&mut world, &mut client, ("", "large"), persistent(), 6);
        client.publish("", "small", persistent(), &[1]);
        world.settle();
        let mut consumer = consume_channel_wide(&mut world, &["small", "large"]);
        client.publish("", "small", persistent(), &[2]);
        world.settle();
        let [held] = &consumer.take_deliveries()[..] else { panic!("its prefetch is one") };
        world.disk_stalled = true;
        consumer.ack(held.tag);
        world.settle();
        client.send(ending);
        world.settle();
        world.disk_stalled = false;
        assert_eq!(work_through(&mut world, &mut consumer), [2]);
    }
}

#[test]
fn a_quorum_queue_gives_them_their_share_beside_high_priorities() {
    let (mut world, mut client) = start(0, &[("work", &[("x-queue-type", "quorum".into())])]);
    store_large(&mut world, &mut client, ("", "work"), persistent(), 6);
    let high = Properties { priority: Some(9), ..persistent() };
    (0..12).for_each(|_| _ = client.publish("", "work", high, &[u8::MAX]));
    world.settle();
    client.consume(&mut world, "work", 1, false);
    let expected = (0..6).flat_map(|number| [u8::MAX, u8::MAX, number]);
    assert_eq!(work_through(&mut world, &mut client), Vec::from_iter(expected));
}

#[test]
fn a_stream_reads_its_oldest_once_to_learn_its_age() {
    let arguments = [("x-queue-type", "stream".into()), ("x-max-age", "1h".into())];
    let (mut world, mut client) = start(0, &[("log", &arguments)]);
    store_large(&mut world, &mut client, ("", "log"), persistent(), 6);
    let before = world.reads;
    for _ in 0..20 {
        client.publish("", "log", persistent(), b"small");
        world.settle();
    }
    assert_eq!(world.reads - before, 0);
    world.pass(HOUR_MS as u64 - 1999);
    assert_eq!(client.declare(&mut world, "log", &arguments), Some(20));
}

#[test]
fn scattered_dead_letters_are_not_read_ahead_only_to_be_evicted() {
    let to_dead = [("x-dead-letter-exchange", "".into()), ("x-dead-letter-routing-key", "dead".into())];
    let (mut world, mut client) = start(0, &[("work", &to_dead), ("dead", &[])]);
    store_large(&mut world, &mut client, ("", "work"), persistent(), 80);
    let held = Vec::from_iter((0..80).map(|_| client.get(&mut world, "work").unwrap().tag));
    let before = world.reads;
    held.iter().rev().step_by(2).for_each(|&tag| client.reject(tag, false));
    world.pass(100);
    assert_eq!(client.declare(&mut world, "dead", &[]), Some(40));
    assert!(world.reads - before <= 2 * 40, "{} reads", world.reads - before);
}

#[test]
fn scattered_delays_are_not_read_ahead_only_to_be_evicted() {
    let (mut world, mut client) = start(0, &[]);
    client.declare_exchange(&mut world, "later", "x-delayed-message", &[("x-delayed-type", "direct".into())]);
    for earlier_ms in (0..40).map(|number| number * 10_000) {
        let headers = table(&[("x-delay", Value::I32(HOUR_MS - earlier_ms))]);
        let properties = Properties { headers: Some(headers.as_table()), ..persistent() };
        store_large(&mut world, &mut client, ("later", ""), properties, 1);
    }
    let before = world.reads;
    let report = world.start_errand("later", Task::new(Action::Show { truncate: 1 }));
    world.settle();
    assert_eq!(report.get().unwrap().shown.len(), 40);
    assert!(world.reads - before <= 2 * 40, "{} reads", world.reads - before);
}
