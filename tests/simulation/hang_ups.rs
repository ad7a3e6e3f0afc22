//! A client that is gone leaves nothing behind.

use leveret::amqp::{Method, Properties, Table};
use leveret::store::Options;

use crate::client::{Client, declaration, subscription};
use crate::world::World;

#[test]
fn faults_among_the_last_frames_of_a_lost_socket_do_not_keep_its_messages() {
    for seed in 0..20 {
        let world = &mut World::new(seed, 2, Options::small());
        let mut client = Client::connect(world);
        client.declare(world, "work", &[]);
        client.publish("", "work", Properties::default(), b"held");
        client.get(world, "work").unwrap();

        // The faults wait behind the request, perhaps until the socket has ended.
        client.send(declaration("other", false, Table::default()));
        (0..10).for_each(|_| client.send(Method::ChannelOpen));
        drop(client);
        world.settle();
        assert_eq!(world.engines().flat_map(|engine| engine.connections()).count(), 0, "seed {seed}");
        assert_eq!(Client::connect(world).declare(world, "work", &[]), Some(1));
    }
}

#[test]
fn a_cancel_among_the_last_frames_of_a_lost_socket_does_not_keep_its_messages() {
    for seed in 0..40 {
        let world = &mut World::new(seed, 2, Options::small());
        let mut client = Client::connect(world);
        client.declare(world, "work", &[]);
        client.publish("", "work", Properties::default(), b"held");
        client.get(world, "work").unwrap();

        // If the socket has ended by the time it starts, the consumer has halted before its cancel is read.
        client.send(declaration("other", false, Table::default()));
        client.send(subscription("work", "t", false));
        client.send(declaration("work", true, Table::default()));
        client.send(Method::BasicCancel { consumer_tag: "t", no_wait: false });
        drop(client);
        world.settle();
        assert_eq!(world.engines().flat_map(|engine| engine.connections()).count(), 0, "seed {seed}");
        assert_eq!(Client::connect(world).declare(world, "work", &[]), Some(1));
        assert!(world.stop());
    }
}
