//! No way of using the broker gets a client more than its share of memory or of a shard's time.

use leveret::amqp::{Method, Properties, Value};
use leveret::store::{Faults, Options};

use crate::client::{Client, subscription, table};
use crate::timeouts::heard;
use crate::world::World;

const ACK_ALL: Method = Method::BasicAck { delivery_tag: 0, multiple: true };
const GOODBYE: Method =
    Method::ConnectionClose { reply_code: 200, reply_text: "", class_id: 0, method_id: 0 };

fn publish(client: &mut Client, queue: &str, bytes: usize) {
    let persistent = Properties { delivery_mode: Some(2), ..Properties::default() };
    client.publish("", queue, persistent, &vec![0; bytes]);
}

/// Runs the broker until it rests, and gives the most replies that one turn brought, and their sum.
fn replies_by_turn(client: &mut Client, world: &mut World) -> (usize, usize) {
    let turns = std::iter::from_fn(|| world.step().then(|| client.count_replies()));
    turns.fold((0, 0), |(most, sum), count| (most.max(count), sum + count))
}

fn with_consumers(world: &mut World, count: usize) -> Client {
    let mut client = Client::connect(world);
    world.paused_shard = None;
    for tag in 0..count {
        client.call(world, subscription("work", &tag.to_string(), false));
    }
    client
}

fn global_qos(prefetch_count: u16) -> Method<'static> {
    Method::BasicQos { prefetch_size: 0, prefetch_count, global: true }
}

#[test]
fn changes_of_prefetch_wait_for_the_consumers_shard() {
    let world = &mut World::new(0, 2, Options::default());
    Client::connect(world).declare(world, "work", &[]);
    let home = Some(world.queue_id("work").shard(2).into());
    world.paused_shard = home;
    let mut client = with_consumers(world, 1000);
    world.paused_shard = home;
    (0..100).for_each(|round| client.send(global_qos(1 + round % 2)));
    world.settle();
    assert_eq!(client.count_replies(), 9);
    world.paused_shard = None;
    world.settle();
    assert_eq!(client.count_replies(), 91);
}

#[test]
fn a_prefetch_that_changes_nothing_takes_turns_and_waits_for_no_disk() {
    let world = &mut World::new(0, 1, Options::default());
    let mut publisher = Client::connect(world);
    publisher.declare(world, "work", &[]);
    publisher.declare(world, "backlog", &[]);
    let mut client = with_consumers(world, 1000);
    world.disk_stalled = true;
    publish(&mut publisher, "backlog", 2 << 20);
    world.settle();
    (0..100).for_each(|_| client.send(global_qos(1)));
    let (most, sum) = replies_by_turn(&mut client, world);
    assert!(most <= 10, "{most} in one turn");
    assert_eq!(sum, 100);
}

/// A channel in a transaction, which holds ten times `count` messages.
fn holding(world: &mut World, count: usize) -> Client {
    let mut client = Client::connect(world);
    for queue in (0..10).map(|number| number.to_string()) {
        client.declare(world, &queue, &[]);
        client.bind(world, &queue, "amq.fanout", "");
        client.call(world, subscription(&queue, &queue, false));
    }
    (0..count).for_each(|_| _ = client.publish("amq.fanout", "", Properties::default(), b""));
    world.settle();
    assert_eq!(client.take_deliveries().len(), 10 * count);
    client.call(world, Method::TxSelect);
    client
}

#[test]
fn large_rollbacks_take_a_turn_each() {
    let ack = |delivery_tag, multiple| Method::BasicAck { delivery_tag, multiple };
    // The second takes back only three, but out of order.
    for acks in [&[ACK_ALL][..], &[ack(2, false), ack(3, true)]] {
        let world = &mut World::new(0, 1, Options::default());
        let mut client = holding(world, 1000);
        for _ in 0..50 {
            acks.iter().for_each(|&ack| client.send(ack));
            client.send(Method::TxRollback);
        }
        assert_eq!(replies_by_turn(&mut client, world), (1, 50));
    }
}

#[test]
fn uncommitted_acks_count_against_the_limit_on_gets() {
    let world = &mut World::new(0, 1, Options::default());
    let mut client = holding(world, 50_000);
    client.send(ACK_ALL);
    client.send(Method::BasicGet { queue: "0", no_ack: false });
    world.settle();
    assert_eq!(heard(&client.pipe), ["channel.close 406"]);
}

#[test]
fn publishers_that_come_and_go_wait_for_a_slow_disk() {
    const TOTAL_BYTES: usize = 12 << 20;
    // The smaller size is too little for one connection to be charged.
    for (bytes, says_goodbye) in [(24 << 10, true), (384 << 10, true), (24 << 10, false), (384 << 10, false)]
    {
        let world = &mut World::new(0, 2, Options::default());
        let mut regular = Client::connect(world);
        regular.declare(world, "work", &[]);
        regular.declare(world, "other", &[]);
        publish(&mut regular, "other", 1);
        world.settle();
        world.disk_stalled = true;
        let mut closing = Vec::new();
        for _ in 0..TOTAL_BYTES / bytes {
            let mut client = Client::connect(world);
            publish(&mut client, "work", bytes);
            if says_goodbye {
                client.send(GOODBYE);
                closing.push(client);
            } else {
                drop(client);
            }
            world.settle();
        }
        // What congests the store, and for each shard 2 MiB and one client's worth.
        let taken = regular.declare(world, "work", &[]).unwrap() as usize * bytes;
        assert!(taken < 6 << 20, "{taken} bytes were taken");

        // One that has published keeps its own credit, and a new one can do all but publish.
        publish(&mut regular, "other", 1);
        assert_eq!(regular.declare(world, "other", &[]), Some(2));
        let mut consumer = Client::connect(world);
        consumer.consume(world, "other", 1, false);
        world.settle();
        consumer.ack(1);
        world.settle();
        assert_eq!(consumer.take_deliveries().len(), 2);

        world.disk_stalled = false;
        world.pass(1000);
        assert_eq!(regular.declare(world, "work", &[]).unwrap() as usize * bytes, TOTAL_BYTES);
        assert!(closing.iter_mut().all(|client| client.count_replies() == 1));
        assert_eq!(world.engines().flat_map(|engine| engine.connections()).count(), 2);
    }
}

#[test]
fn publishers_that_come_and_go_do_not_starve_one_that_stays() {
    let world = &mut World::new(0, 1, Options::default());
    let mut regular = Client::connect(world);
    regular.declare(world, "work", &[]);
    (0..8).for_each(|_| publish(&mut regular, "work", 256 << 10));
    let mut visitors: Vec<Client> = Vec::new();
    for _ in 0..60 {
        world.disk_stalled = true;
        visitors.retain_mut(|visitor| visitor.count_replies() == 0);
        while visitors.len() < 8 {
            let mut visitor = Client::connect(world);
            publish(&mut visitor, "work", 384 << 10);
            visitor.send(GOODBYE);
            visitors.push(visitor);
        }
        world.settle();
        if regular.pipe.borrow().to_broker.is_empty() {
            return;
        }
        // The disk does one job.
        world.disk_stalled = false;
        world.step();
    }
    panic!("{} bytes are still unread", regular.pipe.borrow().to_broker.len());
}

#[test]
fn a_stop_on_a_full_disk_does_not_wait_for_first_publishes() {
    let world = &mut World::new(0, 1, Options::small());
    let mut witness = Client::connect(world);
    witness.declare(world, "work", &[]);
    world.disk.set_faults(Faults { capacity_bytes: Some(0), ..Faults::default() });
    for _ in 0..20 {
        Client::connect(world).publish("", "work", Properties::default(), &[0; 200_000]);
        world.settle();
    }
    assert!(witness.declare(world, "work", &[]).unwrap() < 20);
    assert!(world.stop());
}

/// Behind "amq.fanout" are so many headers exchanges, and the queue "work".
fn with_exchanges(world: &mut World, count: usize) -> Client {
    let mut client = Client::confirming(world);
    client.declare(world, "work", &[]);
    client.bind(world, "work", "amq.fanout", "");
    for destination in (0..count).map(|number| number.to_string()) {
        client.declare_exchange(world, &destination, "headers", &[]);
        let (destination, (routing_key, no_wait, arguments)) = (&destination, Default::default());
        client.call(
            world,
            Method::ExchangeBind { destination, source: "amq.fanout", routing_key, no_wait, arguments },
        );
    }
    client
}

fn publish_with_header(client: &mut Client, exchange: &str, key: &str, bytes: usize) {
    let headers = table(&[("h", Value::String(&vec![0; bytes]))]);
    client.publish(
        exchange,
        key,
        Properties { headers: Some(headers.as_table()), ..Properties::default() },
        b"",
    );
}

#[test]
fn long_ways_through_exchanges_take_turns_for_publishes_and_for_dead_letters() {
    let world = &mut World::new(0, 1, Options::default());
    let mut client = with_exchanges(world, 100);
    client.declare(
        world,
        "dies",
        &[("x-message-ttl", Value::I32(10)), ("x-dead-letter-exchange", "amq.fanout".into())],
    );
    let mut consumer = Client::connect(world);
    consumer.consume(world, "work", 0, true);
    for (exchange, key) in [("amq.fanout", ""), ("", "dies")] {
        (0..200).for_each(|_| publish_with_header(&mut client, exchange, key, 150));
        if exchange.is_empty() {
            world.settle();
            world.jump(20);
        }
        let turns =
            Vec::from_iter(std::iter::from_fn(|| world.step().then(|| consumer.take_deliveries().len())));
        assert!(turns.iter().sum::<usize>() == 200 && turns.iter().all(|&count| count <= 30), "{turns:?}");
    }
}

#[test]
fn a_publish_whose_headers_would_be_read_too_often_is_refused() {
    let world = &mut World::new(0, 1, Options::default());
    let mut client = with_exchanges(world, 2048);
    // With its binding, its key and the header's name, type and length, each exchange counts 4 KiB.
    publish_with_header(&mut client, "amq.fanout", "", 4096 - 16 - 8 - 7);
    world.settle();
    assert_eq!(client.take_confirms(), [(1, true)]);
    publish_with_header(&mut client, "amq.fanout", "", 4096 - 8 - 7);
    world.settle();
    assert_eq!(heard(&client.pipe), ["channel.close 406"]);
    assert_eq!(Client::connect(world).declare(world, "work", &[]), Some(1));
}
