//! Dead letters for a target that is full, and refuses them.

use leveret::amqp::{Properties, Value};
use leveret::store::Options;

use crate::client::{Arguments, Client, table};
use crate::world::World;

const REFUSES: (&str, Value) = ("x-overflow", Value::String(b"reject-publish"));

/// What is published to "source" dies at once, and goes to "target" on the other shard.
fn start(seed: u64, limit: Arguments) -> (World, Client) {
    let mut world = World::new(seed, 2, Options::small());
    let mut client = Client::confirming(&mut world);
    let dies = [
        ("x-message-ttl", Value::I32(0)),
        ("x-dead-letter-exchange", "".into()),
        ("x-dead-letter-routing-key", "target".into()),
    ];
    client.declare(&mut world, "source", &dies);
    client.declare(&mut world, "target", &[limit, &[REFUSES]].concat());
    (world, client)
}

fn send(client: &mut Client, queue: &str, number: u16, length: usize) {
    let mut body = number.to_le_bytes().to_vec();
    body.resize(length, 0);
    client.publish("", queue, Properties { delivery_mode: Some(2), ..Properties::default() }, &body);
}

fn consume(world: &mut World, prefetch: u16) -> Client {
    let mut consumer = Client::connect(world);
    consumer.consume(world, "target", prefetch, false);
    consumer
}

fn acknowledge(consumer: &mut Client) -> Vec<u16> {
    let deliveries = consumer.take_deliveries().into_iter().inspect(|delivery| consumer.ack(delivery.tag));
    deliveries.map(|delivery| u16::from_le_bytes([delivery.body[0], delivery.body[1]])).collect()
}

/// The consumer takes no time.
fn receive_for(world: &mut World, consumer: &mut Client, duration_ms: u64) -> Vec<u16> {
    let mut seen = Vec::new();
    for _ in 0..duration_ms {
        world.pass(1);
        while let numbers @ [_, ..] = &acknowledge(consumer)[..] {
            seen.extend(numbers);
            world.settle();
        }
    }
    seen
}

#[test]
fn they_arrive_in_order_however_refusals_and_acknowledgements_mingle() {
    for seed in 0..30 {
        let limit = [("x-max-length", Value::I32(5)), ("x-max-length-bytes", Value::I32(2000))];
        let (mut world, mut client) = start(seed, &limit[seed as usize % 2..][..1]);
        let (mut consumer, mut random) = (consume(&mut world, 3), fastrand::Rng::with_seed(seed));
        let mut seen = Vec::new();
        for number in 0..200 {
            send(&mut client, "source", number, random.usize(2..900));
            (0..random.usize(..6)).for_each(|_| _ = world.step());
            world.jump(random.u64(..2));
            if random.u8(..8) == 0 {
                seen.extend(acknowledge(&mut consumer));
            }
        }
        seen.extend(receive_for(&mut world, &mut consumer, 1000));
        assert_eq!(seen, Vec::from_iter(0..200), "seed {seed}");
    }
}

#[test]
fn they_leave_as_fast_as_the_target_is_emptied() {
    let (mut world, mut client) = start(0, &[("x-max-length", Value::I32(10))]);
    (0..1000).for_each(|number| send(&mut client, "source", number, 2));
    world.pass(1000);
    let mut consumer = consume(&mut world, 1);
    assert_eq!(receive_for(&mut world, &mut consumer, 300), Vec::from_iter(0..1000));
}

#[test]
fn one_that_is_over_the_limit_by_itself_enters_once_the_target_is_empty() {
    let (mut world, mut client) = start(0, &[("x-max-length-bytes", Value::I32(100))]);
    (0..).zip([10, 500, 10]).for_each(|(number, length)| send(&mut client, "source", number, length));
    world.pass(1000);
    let mut consumer = consume(&mut world, 1);
    assert_eq!(receive_for(&mut world, &mut consumer, 300), [0, 1, 2]);
    client.take_confirms();
    send(&mut client, "target", 3, 500);
    world.settle();
    assert_eq!(client.take_confirms(), [(4, false)]);
}

#[test]
fn they_leave_while_publishers_to_another_queue_keep_the_store_congested() {
    let (mut world, mut client) = start(0, &[("x-max-length", Value::I32(1))]);
    client.declare(&mut world, "flooded", &[("x-max-length", Value::I32(1))]);
    assert_eq!(world.queue_id("flooded").shard(2), world.queue_id("source").shard(2));
    (0..4).for_each(|number| send(&mut client, "source", number, 2));
    world.pass(1000);
    let (mut consumer, mut seen) = (consume(&mut world, 0), Vec::new());
    for _ in 0..300 {
        // Each sync finds the next group full already.
        world.disk_stalled = true;
        send(&mut client, "flooded", 0, 9000);
        world.pass(5);
        world.finish_jobs();
        world.settle();
        seen.extend(acknowledge(&mut consumer));
    }
    assert_eq!(seen, [0, 1, 2, 3]);
}

#[test]
fn a_full_target_holds_up_none_of_a_thousand_others() {
    let (mut world, mut client) = start(0, &[("x-max-length", Value::I32(0))]);
    client.declare_exchange(&mut world, "later", "x-delayed-message", &[("x-delayed-type", "fanout".into())]);
    let others: Vec<_> = (0..1000).map(|number| number.to_string()).collect();
    others.iter().for_each(|name| _ = client.declare(&mut world, name, &[]));
    others.iter().for_each(|name| client.bind(&mut world, name, "later", ""));
    client.bind(&mut world, "target", "later", "");
    let headers = table(&[("x-delay", Value::I32(10))]);
    for _ in 0..2 {
        client.publish(
            "later",
            "",
            Properties { headers: Some(headers.as_table()), ..Default::default() },
            b"",
        );
        world.pass(500);
    }
    assert!(others.iter().all(|name| client.declare(&mut world, name, &[]) == Some(2)));
}
