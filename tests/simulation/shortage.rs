//! A broker that is short of memory or disk.

use leveret::amqp::{Properties, Value};
use leveret::store::{Faults, Options};

use crate::client::Client;
use crate::world::World;

#[test]
fn during_an_alarm_one_half_received_message_at_a_time_may_finish() {
    let mut world = World::new(0, 1, Options::small());
    let mut clients: Vec<_> = (0..3).map(|_| Client::confirming(&mut world)).collect();
    clients[0].declare(&mut world, "work", &[]);
    let begin = |client: &mut Client| {
        client.publish("", "work", Properties::default(), &[0; 40_000]);
        client.pipe.borrow_mut().to_broker.split_off(10_000)
    };
    let mut rests: Vec<_> = clients.iter_mut().map(begin).collect();
    world.settle();
    world.raise_alarm(Some("low on memory"));
    for (client, length) in [(0, 10_000), (1, rests[1].len()), (2, rests[2].len())] {
        clients[client].pipe.borrow_mut().to_broker.extend(rests[client].drain(..length));
        world.settle();
    }
    let confirms =
        |clients: &mut [Client]| Vec::from_iter(clients.iter_mut().map(|it| it.take_confirms().len()));
    world.pass(900);
    assert_eq!(confirms(&mut clients), [0, 0, 0]);
    // The first has fallen silent, and loses its turn.
    world.pass(400);
    assert_eq!(confirms(&mut clients), [0, 1, 1]);
    clients[0].pipe.borrow_mut().to_broker.append(&mut rests[0]);
    clients[0].publish("", "work", Properties::default(), b"new");
    world.pass(2000);
    assert_eq!(confirms(&mut clients), [1, 0, 0]);
    world.raise_alarm(None);
    world.settle();
    assert_eq!(confirms(&mut clients), [1, 0, 0]);
}

#[test]
fn a_stop_on_a_full_disk_waits_for_no_room_to_end_its_moves() {
    const COUNT: u32 = 10;
    let mut world = World::new(0, 1, Options::small());
    let mut client = Client::confirming(&mut world);
    let to_dead = [
        ("x-message-ttl", Value::I64(10_000)),
        ("x-dead-letter-exchange", "".into()),
        ("x-dead-letter-routing-key", "dead".into()),
    ];
    client.declare(&mut world, "work", &to_dead);
    client.declare(&mut world, "dead", &[]);
    client.declare(&mut world, "other", &[]);
    for _ in 0..COUNT {
        client.publish("", "work", Properties { delivery_mode: Some(2), ..Properties::default() }, &[0; 500]);
        world.pass(10);
    }
    // Something else takes whatever room the store gives up.
    world.disk.set_faults(Faults { capacity_bytes: Some(0), ..Faults::default() });
    for _ in 0..100 {
        client.publish("", "other", Properties::default(), &[0; 1000]);
    }
    world.pass(20_000);
    assert!(world.stop());

    world.disk.set_faults(Faults::default());
    world.start(1).unwrap();
    world.pass(1000);
    assert_eq!(Client::connect(&mut world).declare(&mut world, "dead", &[]), Some(COUNT));
}
