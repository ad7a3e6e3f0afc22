//! Limits that only a stalled disk or shard lets a client reach.

use leveret::amqp::{Method, Properties};
use leveret::store::Options;

use crate::client::Client;
use crate::world::World;

fn persistent<'a>() -> Properties<'a> {
    Properties { delivery_mode: Some(2), ..Properties::default() }
}

#[test]
#[ignore = "it takes several seconds"]
fn a_channel_waits_once_a_million_publishes_are_unconfirmed() {
    let mut world = World::new(0, 1, Options::small());
    let mut client = Client::confirming(&mut world);
    let mut witness = Client::connect(&mut world);
    client.declare(&mut world, "orders", &[]);
    world.settle();
    world.disk_stalled = true;
    client.publish("", "orders", persistent(), b"");
    // These take no credit, since they go nowhere.
    (2..1 << 20).for_each(|_| _ = client.publish("", "nowhere", persistent(), b""));
    (0..2).for_each(|_| _ = client.publish("", "orders", persistent(), b""));
    world.pass(10);
    assert_eq!(witness.declare(&mut world, "orders", &[]), Some(2));
    world.disk_stalled = false;
    world.pass(10);
    assert_eq!(witness.declare(&mut world, "orders", &[]), Some(3));
    assert_eq!(client.take_confirms().len(), (1 << 20) + 1);
}

#[test]
fn sixteen_mebibytes_wait_for_a_full_queues_consumer_and_past_that_the_oldest_is_refused() {
    let world = &mut World::new(0, 2, Options::default());
    let arguments = [("x-max-length", 1.into()), ("x-overflow", "reject-publish".into())];
    Client::connect(world).declare(world, "work", &arguments);
    let home = usize::from(world.queue_id("work").shard(2));
    world.paused_shard = Some(home);
    let mut consumer = Client::connect(world);
    world.paused_shard = None;
    consumer.consume(world, "work", 0, false);
    consumer.call(world, Method::BasicQos { prefetch_size: 0, prefetch_count: 100, global: true });
    world.settle();

    // The consumer's channel cannot say whether it takes the first message.
    world.paused_shard = Some(1 - home);
    let mut publisher = Client::confirming(world);
    let mut publish = |bytes| {
        publisher.publish("", "work", Properties::default(), &vec![0; bytes]);
        world.settle();
        publisher.take_confirms()
    };
    assert_eq!(publish(1), [(1, true)]);
    assert_eq!(publish(32 << 10), []);
    assert_eq!(publish(1), []);
    // The rest of the 16 MiB, less a kibibyte for what the messages take beside their bodies.
    assert_eq!(publish((16 << 20) - (33 << 10)), []);
    assert_eq!(publish(1 << 10), [(2, false)]);

    world.paused_shard = None;
    world.settle();
    assert_eq!(publisher.take_confirms(), [3, 4, 5].map(|number| (number, true)));
    assert_eq!(consumer.take_deliveries().len(), 4);
}
