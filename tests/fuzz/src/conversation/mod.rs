//! Clients that say anything to a whole broker: it answers in good form, comes to rest, and harms no bystander.

mod peer;
mod words;

use leveret::amqp::Properties;
use leveret::message::Block;
use leveret::store::{self, Options};

use self::peer::Peer;
use crate::Target;
use crate::choices::{Choices, random_seeds};
use crate::client::Client;
use crate::world::World;

pub const TARGET: Target =
    Target { name: "conversation", check, seeds: || random_seeds(60, 600), memory_bytes: 128 << 20 };

const BYSTANDER: &str = "a queue that no input names";

fn check(input: &[u8]) {
    let held_before = Block::held_bytes();
    converse(&mut Choices::new(input));
    assert_eq!(Block::held_bytes(), held_before, "a message outlives its broker");
}

fn converse(choices: &mut Choices) {
    let options = Options { reserve_bytes: 4096, ..Options::small() };
    let world = &mut World::new(choices.below(256) as u64, choices.pick(&[1, 2, 3]), options);
    let mut bystander = Client::connect(world);
    bystander.declare(world, BYSTANDER, &[]);
    bystander.publish("", BYSTANDER, Properties { delivery_mode: Some(2), ..Properties::default() }, b"kept");

    let (mut peers, mut is_spoiled): ([Option<Peer>; 2], _) = Default::default();
    while !choices.is_over() {
        let slot = &mut peers[usize::from(choices.one_in(4))];
        match choices.below(64) {
            ..52 => slot.get_or_insert_with(|| Peer::connect(world, choices)).speak(choices),
            52..56 => _ = (0..choices.below(8)).all(|_| world.step()),
            56..60 => world.jump(choices.pick(&[1, 5, 50, 1000, 11_000, 31 * 60_000])),
            60 => world.disk_stalled ^= true,
            61 => world.raise_alarm(choices.one_in(3).then_some("low on memory")),
            _ => *slot = None,
        }
        is_spoiled |= peers.iter().flatten().any(|peer| peer.has_sent_garbage);
        if !choices.one_in(2) {
            world.settle();
            peers.iter_mut().for_each(|slot| _ = slot.take_if(|peer| !peer.listen(is_spoiled)));
        }
    }
    world.disk_stalled = false;
    world.raise_alarm(None);
    world.settle();
    peers.into_iter().flatten().for_each(|mut peer| _ = peer.listen(is_spoiled));
    assert_eq!(bystander.declare(world, BYSTANDER, &[]), Some(1));
    drop(bystander);
    world.wait_until(|world| world.engines().all(|engine| engine.connections().next().is_none()));
    world.settle();
    for queue in world.engines().flat_map(|engine| engine.queues()) {
        let depth = queue.depth();
        assert_eq!((depth.consumers, depth.unacknowledged.count), (0, 0), "{:?}", queue.definition());
        assert_eq!(queue.definition().owner, None);
    }

    assert!(world.stop());
    let report = store::check(&*world.disk, |_, _| {}).unwrap();
    assert!(report.damage.is_empty(), "{report:?}");
    world.start(2).unwrap();
    assert_eq!(Client::connect(world).get(world, BYSTANDER).unwrap().body, b"kept");
}
