//! A client that is gone leaves nothing behind.

use leveret::amqp::{Method, Properties};
use leveret::store::Options;

use crate::client::Client;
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
        let (passive, exclusive, auto_delete, no_wait, arguments) = Default::default();
        let (queue, durable) = ("other", true);
        client.send(Method::QueueDeclare {
            queue,
            passive,
            durable,
            exclusive,
            auto_delete,
            no_wait,
            arguments,
        });
        (0..10).for_each(|_| client.send(Method::ChannelOpen));
        drop(client);
        world.settle();
        assert_eq!(world.engines().flat_map(|engine| engine.connections()).count(), 0, "seed {seed}");
        assert_eq!(Client::connect(world).declare(world, "work", &[]), Some(1));
    }
}
