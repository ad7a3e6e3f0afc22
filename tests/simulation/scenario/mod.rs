//! One seeded life of a data folder: clients at random work, faults, and many restarts.

mod consuming;
mod faults;
mod operating;
mod publishing;

use std::collections::BTreeMap;

use fastrand::Rng;
use leveret::amqp::{Method, Value};
use leveret::queue::deduplication;
use leveret::store::{Disk, Faults, Options};

use crate::client::Client;
use crate::model::{DELIVERY_LIMIT, Key, MAX_PRIORITY, Message, Model, QUEUE_TTL_MS, Queue, RETRY_PAUSE_MS};
use crate::world::World;

const ACTIONS: usize = 300;
/// How long a crash may forget settlements.
const SETTLEMENT_MS: u64 = 100;
const FULL_DISK_PAUSE_MS: u64 = 100;
const DELAY_MAX_MS: u64 = 3000;
const FANNED_OUT: [Queue; 3] = [Queue::Plain, Queue::Priority, Queue::Quorum];

/// Deliberate faults, which the model must notice.
#[derive(Clone, Copy, Debug, Default)]
pub struct Sabotage {
    pub ignore_syncs_of: Option<&'static str>,
    pub reuse_journal_early: bool,
}

struct Consumer {
    client: Client,
    no_ack: bool,
    held: Vec<(u64, Key)>,
}

/// All that ends with the broker's process.
struct Session {
    publisher: Client,
    unconfirmed: BTreeMap<u64, Vec<Key>>,
    transactor: Client,
    /// What each commit that has no answer yet has published.
    commits: Vec<Vec<Key>>,
    consumers: BTreeMap<Queue, Consumer>,
}

impl Session {
    fn open(world: &mut World) -> Self {
        let (publisher, mut transactor) = (Client::confirming(world), Client::connect(world));
        transactor.call(world, Method::TxSelect);
        let (unconfirmed, commits, consumers) = Default::default();
        Self { publisher, unconfirmed, transactor, commits, consumers }
    }
}

pub struct Scenario {
    random: Rng,
    world: World,
    model: Model,
    session: Session,
    sound: Faults,
    next_number: u64,
    /// The queues that this seed keeps busy, so that backlogs of each kind get deep.
    busy: Vec<Queue>,
    unique: Vec<Message>,
    /// Not every seed does, for the model knows less about a message that was moved.
    moves_dead_letters: bool,
    pub trace: Vec<String>,
}

fn declare(client: &mut Client, world: &mut World, queue: Queue) {
    let number = |value: u64| Value::I64(value as i64);
    let mut arguments = match queue {
        Queue::Plain | Queue::Dead | Queue::Parked => vec![],
        Queue::Priority => vec![("x-max-priority", Value::U8(MAX_PRIORITY))],
        Queue::Quorum => vec![("x-queue-type", "quorum".into()), ("x-delivery-limit", Value::I64(-1))],
        Queue::Ttl => vec![("x-message-ttl", number(QUEUE_TTL_MS))],
        Queue::Retry => {
            vec![("x-delivery-limit", DELIVERY_LIMIT.into()), ("x-delayed-retry-min", number(RETRY_PAUSE_MS))]
        }
        Queue::Unique => vec![("x-message-deduplication", true.into()), ("x-cache-ttl", number(1 << 30))],
        Queue::Short => vec![("x-max-length", number(5))],
        Queue::Later => vec![("x-max-length", number(40)), ("x-overflow", "reject-publish".into())],
    };
    if !matches!(queue, Queue::Dead | Queue::Parked | Queue::Later) {
        arguments
            .extend([("x-dead-letter-exchange", "".into()), ("x-dead-letter-routing-key", "Dead".into())]);
    }
    client.declare(world, &queue.name(), &arguments);
    if FANNED_OUT.contains(&queue) {
        client.bind(world, &queue.name(), "amq.fanout", "");
    }
}

impl Scenario {
    pub fn new(seed: u64, sabotage: Sabotage) -> Self {
        let mut random = Rng::with_seed(seed);
        let options = Options { reuse_journal_early: sabotage.reuse_journal_early, ..Options::small() };
        let mut world = World::new(random.u64(..), random.u16(1..=3), options);
        let sound = Faults { ignore_syncs_of: sabotage.ignore_syncs_of, ..Faults::default() };
        world.disk.set_faults(sound);
        let session = Session::open(&mut world);
        let busy = (0..random.u8(1..8)).map(|_| Queue::ALL[random.usize(..Queue::ALL.len() - 2)]).collect();
        let (model, next_number, unique, trace) = Default::default();
        let moves_dead_letters = random.u8(..3) == 0;
        Self { random, world, model, session, sound, next_number, busy, unique, moves_dead_letters, trace }
    }

    /// Gives the number of deliveries.
    pub fn run(&mut self) -> u64 {
        self.declare_all();
        for _ in 0..ACTIONS {
            self.act();
            self.observe();
            while self.world.is_down() {
                self.crash();
            }
        }
        self.drain();
        self.model.delivered
    }

    fn note(&mut self, text: String) {
        self.trace.push(format!("{} {text}", self.world.now.clock_ms % 1_000_000));
    }

    fn declare_all(&mut self) {
        let (client, world) = (&mut self.session.publisher, &mut self.world);
        Queue::ALL.into_iter().for_each(|queue| declare(client, world, queue));
        client.declare_exchange(
            world,
            "delayed",
            "x-delayed-message",
            &[("x-delayed-type", "direct".into())],
        );
        client.bind(world, "Later", "delayed", "Later");
    }

    fn act(&mut self) {
        let queue = if self.random.u8(..5) == 0 {
            Queue::Dead
        } else {
            self.busy[self.random.usize(..self.busy.len())]
        };
        // A full disk holds up whatever waits for a write or for the publishes before it.
        let has_room = self.world.disk.faults().capacity_bytes.is_none();
        match self.random.u8(..103) {
            0..22 => (0..self.random.u8(1..25)).for_each(|_| self.publish()),
            22..25 => self.transact(),
            25..45 => (0..self.random.u8(1..40)).for_each(|_| _ = self.world.step()),
            45..62 => self.settle_deliveries(),
            62..70 => self.toggle_consumer(queue),
            70..75 => self.world.jump(self.random.u64(1..30)),
            75..80 => {
                let duration_ms = self.random.u64(..300);
                self.pass(duration_ms);
            }
            80..87 if has_room => self.inspect(queue),
            87..89 if has_room => self.empty(queue),
            89..91 => self.crash(),
            91 if has_room => self.stop(),
            92..95 if has_room => self.arm_fault(),
            95..97 => self.world.disk.set_faults(self.sound),
            97 => self.world.now.wall_ms ^= 1 << 30,
            98..100 if has_room => self.cancel_or_release(),
            100..102 if self.moves_dead_letters => self.move_dead_letters(),
            _ => self.rest(),
        }
    }

    /// Reads all that the broker has sent.
    fn observe(&mut self) {
        let (session, now_ms) = (&mut self.session, self.world.now.clock_ms);
        let mut confirmed = Vec::new();
        for (number, accepted) in session.publisher.take_confirms() {
            assert!(accepted, "no queue here refuses a client");
            confirmed.extend(session.unconfirmed.remove(&number).expect("it was published"));
        }
        while session.transactor.take_reply().is_some() {
            confirmed.extend(session.commits.remove(0));
        }
        if !confirmed.is_empty() {
            self.note(format!("confirmed {confirmed:?}"));
        }
        confirmed.into_iter().for_each(|key| self.model.confirmed(key, now_ms));
        for (queue, mut consumer) in std::mem::take(&mut self.session.consumers) {
            for delivery in consumer.client.take_deliveries() {
                let key = self.delivered(queue, &delivery);
                if consumer.no_ack {
                    self.model.acknowledged(key)
                } else {
                    consumer.held.push((delivery.tag, key))
                }
            }
            self.session.consumers.insert(queue, consumer);
        }
    }

    fn rest(&mut self) {
        self.world.settle();
        self.observe();
    }

    fn pass(&mut self, duration_ms: u64) {
        self.note(format!("{duration_ms} ms pass"));
        self.rest();
        // At rest, only a store that found the disk full is congested. Its moves go on when it next tries.
        let pause_ms = if self.world.is_congested() { FULL_DISK_PAUSE_MS } else { 0 };
        self.world.pass(duration_ms);
        if duration_ms >= pause_ms + SETTLEMENT_MS
            && !self.world.is_down()
            && self.world.disk.faults().capacity_bytes.is_none()
        {
            self.model.checkpoint();
        }
    }

    /// Waits for every confirm, and then until the broker is at rest.
    fn catch_up(&mut self) {
        for _ in 0..1000 {
            self.rest();
            if self.world.is_down() || self.session.unconfirmed.is_empty() && self.session.commits.is_empty()
            {
                return;
            }
            self.world.pass(10);
        }
        panic!("publishes stay unconfirmed");
    }

    fn drain(&mut self) {
        loop {
            self.world.disk.set_faults(self.sound);
            self.catch_up();
            if !self.world.is_down() {
                break;
            }
            self.crash();
        }
        self.note("drain".into());
        for queue in Queue::ALL {
            self.disconnect(queue);
            let mut client = Client::connect(&mut self.world);
            client.consume(&mut self.world, &queue.name(), 0, true);
            self.session.consumers.insert(queue, Consumer { client, no_ack: true, held: Vec::new() });
        }
        self.pass(2 * DELAY_MAX_MS);
        self.observe();
        self.model.finish();

        assert!(self.world.stop());
        // Only the deduplication ids are still live.
        let is_left_over = |name: &String| {
            name.ends_with(".segment") && !name.contains(&format!("-{}-", deduplication::LANE))
        };
        assert_eq!(
            self.world.disk.list().unwrap().into_iter().find(is_left_over),
            None,
            "space does not come back"
        );
    }
}
