//! A limit that only a stalled disk lets a client reach.

use leveret::amqp::Properties;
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
