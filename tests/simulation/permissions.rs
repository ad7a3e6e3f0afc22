//! Permissions hold for requests that are under way when something changes.

use leveret::amqp::{Method, Properties};
use leveret::store::Options;

use crate::client::{Client, declaration, subscription, table};
use crate::timeouts::heard;
use crate::world::World;

#[test]
fn a_consumer_or_get_that_is_starting_ends_with_its_permission() {
    for request in [subscription("work", "t", false), Method::BasicGet { queue: "work", no_ack: false }] {
        let world = &mut World::new(0, 2, Options::small());
        let mut publisher = Client::connect(world);
        publisher.declare(world, "work", &[]);
        publisher.publish("", "work", Properties::default(), b"secret");
        world.settle();
        world.paused_shard = Some(world.queue_id("work").shard(2).into());
        let mut reader = Client::connect(world);
        reader.send(request);
        world.settle();

        world.permit([".*", ".*", ""]);
        world.settle();
        world.paused_shard = None;
        world.settle();
        assert_eq!(heard(&reader.pipe), ["channel.close 403"]);
        assert_eq!(publisher.declare(world, "work", &[]), Some(1));
    }
}

#[test]
fn the_successor_of_a_deleted_queue_needs_the_permission_to_dead_letter() {
    let arguments = [("x-dead-letter-exchange", "amq.fanout".into())];
    for seed in 0..40 {
        let world = &mut World::new(seed, 2, Options::small());
        let (mut owner, mut other) = (Client::connect(world), Client::connect(world));
        owner.declare(world, "work", &arguments);
        world.permit([".*", "", ".*"]);
        assert_eq!(other.declare(world, "work", &arguments), Some(0));

        let (if_unused, if_empty, no_wait) = Default::default();
        owner.send(Method::QueueDelete { queue: "work", if_unused, if_empty, no_wait });
        other.send(declaration("work", false, table(&arguments).as_table()));
        world.settle();
        assert_eq!(world.engines().flat_map(|engine| engine.queues()).count(), 0, "seed {seed}");
    }
}
