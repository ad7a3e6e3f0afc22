//! One seeded life of a data folder: clients at random work, faults, and many restarts.

use std::collections::BTreeMap;

use fastrand::Rng;
use leveret::amqp::{Method, Properties, Value};
use leveret::store::{Faults, Options};

use crate::client::{Client, Delivery, table};
use crate::model::{DELIVERY_LIMIT, Key, MAX_PRIORITY, Message, Model, QUEUE_TTL_MS, Queue, RETRY_PAUSE_MS};
use crate::world::World;

const ACTIONS: usize = 300;
/// How long a crash may forget settlements.
const SETTLEMENT_MS: u64 = 100;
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
    pub trace: Vec<String>,
}

fn declare(client: &mut Client, world: &mut World, queue: Queue) {
    let number = |value: u64| Value::I64(value as i64);
    let mut arguments = match queue {
        Queue::Plain | Queue::Dead => vec![],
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
    if !matches!(queue, Queue::Dead | Queue::Later) {
        arguments
            .extend([("x-dead-letter-exchange", "".into()), ("x-dead-letter-routing-key", "Dead".into())]);
    }
    client.declare(world, &queue.name(), &arguments);
    if FANNED_OUT.contains(&queue) {
        client.bind(world, &queue.name(), "amq.fanout", "");
    }
}

fn publish(client: &mut Client, message: &Message, homes: &[Queue]) -> u64 {
    let (id, expiration) = (message.number.to_string(), message.expiration_ms.map(|ms| ms.to_string()));
    let headers = table(&[("x-delay", Value::I64(message.delay_ms as i64))]);
    let properties = Properties {
        headers: Some(headers.as_table()),
        delivery_mode: Some(1 + u8::from(message.persistent)),
        priority: Some(message.priority),
        expiration: expiration.as_deref().map(str::as_bytes),
        message_id: Some(id.as_bytes()),
        ..Properties::default()
    };
    let exchange = match homes {
        [Queue::Later] => "delayed",
        [_] => "",
        _ => "amq.fanout",
    };
    client.publish(exchange, &homes[0].name(), properties, &message.body())
}

impl Scenario {
    pub fn new(seed: u64, sabotage: Sabotage) -> Self {
        let mut random = Rng::with_seed(seed);
        let options = Options { reuse_journal_early: sabotage.reuse_journal_early, ..Options::small() };
        let mut world = World::new(random.u64(..), random.u16(1..=3), options);
        let sound = Faults { ignore_syncs_of: sabotage.ignore_syncs_of, ..Faults::default() };
        world.disk.set_faults(sound);
        let session = Session::open(&mut world);
        let busy = (0..random.u8(1..8)).map(|_| Queue::ALL[random.usize(..Queue::ALL.len() - 1)]).collect();
        let (model, next_number, unique, trace) = Default::default();
        Self { random, world, model, session, sound, next_number, busy, unique, trace }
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
        match self.random.u8(..100) {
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
            _ => self.rest(),
        }
    }

    fn any_message(&mut self, in_transaction: bool) -> (Message, Vec<Queue>) {
        let random = &mut self.random;
        let home = self.busy[random.usize(..self.busy.len())];
        if home == Queue::Unique && !in_transaction && random.u8(..3) == 0 && !self.unique.is_empty() {
            return (self.unique[random.usize(..self.unique.len())], vec![home]);
        }
        self.next_number += 1;
        let may_expire = matches!(home, Queue::Plain | Queue::Priority | Queue::Ttl | Queue::Retry);
        let size_max = if random.u8(..30) == 0 { 30_000 } else { 400 };
        let lifetime_max = [30, 400, DELAY_MAX_MS][random.usize(..3)];
        let message = Message {
            number: self.next_number,
            size: random.usize(..size_max),
            persistent: home == Queue::Unique || random.u8(..5) > 0,
            priority: random.u8(..=MAX_PRIORITY + 1),
            expiration_ms: (may_expire && random.u8(..3) == 0).then(|| random.u64(1..lifetime_max)),
            delay_ms: if home == Queue::Later { random.u64(1..lifetime_max) } else { 0 },
            in_transaction,
        };
        if home == Queue::Unique && !in_transaction {
            self.unique.push(message);
        }
        (
            message,
            if FANNED_OUT.contains(&home) && random.u8(..4) == 0 { FANNED_OUT.to_vec() } else { vec![home] },
        )
    }

    fn record(&mut self, message: Message, homes: &[Queue]) -> Vec<Key> {
        self.note(format!("publish to {homes:?}: {message:?}"));
        homes.iter().for_each(|&home| self.model.sent(message, home, self.world.now.clock_ms));
        homes.iter().map(|&home| (message.number, home)).collect()
    }

    fn publish(&mut self) {
        let (message, homes) = self.any_message(false);
        let keys = self.record(message, &homes);
        self.session.unconfirmed.insert(publish(&mut self.session.publisher, &message, &homes), keys);
    }

    /// What is rolled back stays unknown to the model, which objects if it is delivered.
    fn transact(&mut self) {
        let (commits, mut keys) = (self.random.u8(..4) > 0, Vec::new());
        for _ in 0..self.random.u8(1..8) {
            let (message, homes) = self.any_message(true);
            publish(&mut self.session.transactor, &message, &homes);
            if commits {
                keys.extend(self.record(message, &homes));
            }
        }
        self.session.transactor.send(if commits { Method::TxCommit } else { Method::TxRollback });
        self.session.commits.push(keys);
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

    fn delivered(&mut self, queue: Queue, delivery: &Delivery) -> Key {
        let number = delivery.body.first_chunk().copied().map(u64::from_le_bytes);
        self.note(format!("{queue:?} delivers {number:?}, redelivered: {}", delivery.redelivered));
        self.model.delivered(queue, delivery, self.world.now.clock_ms)
    }

    fn settle_deliveries(&mut self) {
        let share = self.random.u8(1..=10);
        for (queue, mut consumer) in std::mem::take(&mut self.session.consumers) {
            if self.random.u8(..4) == 0
                && let Some(&(delivery_tag, _)) = self.random.choice(&consumer.held)
            {
                consumer.client.send(Method::BasicAck { delivery_tag, multiple: true });
                let covered = Vec::from_iter(consumer.held.extract_if(.., |(tag, _)| *tag <= delivery_tag));
                self.note(format!("{queue:?} gets an ack of {covered:?}"));
                covered.into_iter().for_each(|(_, key)| self.model.acknowledged(key));
            }
            for (tag, key) in Vec::from_iter(consumer.held.extract_if(.., |_| self.random.u8(..10) < share)) {
                self.settle_one(&mut consumer.client, queue, tag, key);
            }
            self.session.consumers.insert(queue, consumer);
        }
    }

    fn settle_one(&mut self, client: &mut Client, queue: Queue, tag: u64, key: Key) {
        let verdict = match self.random.u8(..if queue == Queue::Retry { 5 } else { 10 }) {
            0 if !matches!(queue, Queue::Dead | Queue::Later) => {
                client.reject(tag, false);
                self.model.discarded(key);
                "discard"
            }
            1..4 => {
                client.reject(tag, true);
                self.model.requeued(key, queue, self.world.now.clock_ms);
                "requeue"
            }
            _ => {
                client.ack(tag);
                self.model.acknowledged(key);
                "ack"
            }
        };
        self.note(format!("{queue:?} is told to {verdict} {key:?}"));
    }

    fn toggle_consumer(&mut self, queue: Queue) {
        if self.session.consumers.contains_key(&queue) {
            return self.disconnect(queue);
        }
        let (mut client, no_ack) = (Client::connect(&mut self.world), self.random.u8(..5) == 0);
        self.note(format!("consume {queue:?}, no_ack: {no_ack}"));
        client.consume(&mut self.world, &queue.name(), [1, 5, 50, 0][self.random.usize(..4)], no_ack);
        self.session.consumers.insert(queue, Consumer { client, no_ack, held: Vec::new() });
    }

    /// Hangs up with nothing on its way, so that the model knows what goes back.
    fn disconnect(&mut self, queue: Queue) {
        self.rest();
        if let Some(consumer) = self.session.consumers.remove(&queue) {
            self.note(format!("the consumer of {queue:?} hangs up"));
            consumer
                .held
                .iter()
                .for_each(|&(_, key)| self.model.requeued(key, queue, self.world.now.clock_ms));
        }
        self.rest();
    }

    fn rest(&mut self) {
        self.world.settle();
        self.observe();
    }

    fn pass(&mut self, duration_ms: u64) {
        self.note(format!("{duration_ms} ms pass"));
        self.rest();
        self.world.pass(duration_ms);
        if duration_ms >= SETTLEMENT_MS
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

    /// Fetches a few messages from a broker at rest, where the model knows which are next.
    fn inspect(&mut self, queue: Queue) {
        self.disconnect(queue);
        let mut client = Client::connect(&mut self.world);
        for _ in 0..self.random.u8(1..20) {
            self.catch_up();
            let asked_ms = self.world.now.clock_ms;
            let got = client.get(&mut self.world, &queue.name());
            let got = got.map(|delivery| (delivery.tag, self.delivered(queue, &delivery)));
            if self.world.is_down() {
                return;
            }
            self.note(format!("got {got:?} from {queue:?}"));
            if self.world.now.clock_ms == asked_ms {
                self.model.got(queue, got.map(|(_, key)| key), asked_ms);
            }
            let Some((tag, key)) = got else { return };
            self.settle_one(&mut client, queue, tag, key);
        }
    }

    /// Purges the queue, or deletes it and declares it again, and may crash right after the answer.
    fn empty(&mut self, queue: Queue) {
        if !FANNED_OUT.contains(&queue) {
            return;
        }
        let deletes = self.random.u8(..3) == 0;
        if deletes {
            self.disconnect(queue);
        }
        self.catch_up();
        self.note(format!("empty {queue:?}, by deleting it: {deletes}"));
        let (name, no_wait) = (&queue.name(), false);
        let request = match deletes {
            true => Method::QueueDelete { queue: name, if_unused: false, if_empty: false, no_wait },
            false => Method::QueuePurge { queue: name, no_wait },
        };
        let done = self.session.publisher.call(&mut self.world, request).is_some();
        self.model.emptied(queue, done, self.world.now.clock_ms);
        match self.random.u8(..3) {
            0 => self.crash(),
            _ => declare(&mut self.session.publisher, &mut self.world, queue),
        }
    }

    fn arm_fault(&mut self) {
        let faults = match self.random.u8(..4) {
            0 => Faults { failure_chance: 0.02, ..self.sound },
            1 => Faults {
                capacity_bytes: Some(self.world.disk.used_bytes() + self.random.u64(..20_000)),
                ..self.sound
            },
            _ => Faults { changes_until_power_cut: Some(self.random.u64(1..60)), ..self.sound },
        };
        self.note(format!("{faults:?}"));
        self.world.disk.set_faults(faults);
    }

    fn crash(&mut self) {
        self.observe();
        let power_cut =
            self.world.disk.faults().changes_until_power_cut == Some(0) || self.random.u8(..4) > 0;
        self.note(format!("CRASH, power cut: {power_cut}"));
        self.world.kill(power_cut);
        self.restart(true);
    }

    fn stop(&mut self) {
        self.catch_up();
        self.note("STOP".into());
        let clean = self.world.stop();
        self.observe();
        self.restart(!clean);
    }

    fn restart(&mut self, crashed: bool) {
        self.model.restarted(crashed, self.world.now.clock_ms);
        self.world.jump([0, 10, 500][self.random.usize(..3)]);
        loop {
            let changes_until_power_cut = (self.random.u8(..3) == 0).then(|| self.random.u64(1..30));
            self.world.disk.set_faults(Faults { changes_until_power_cut, ..self.sound });
            let shard_count = self.random.u16(1..=3);
            self.note(format!("start {shard_count} shards, power for {changes_until_power_cut:?} changes"));
            let started = self.world.start(shard_count);
            if self.world.disk.faults().changes_until_power_cut != Some(0) {
                started.unwrap_or_else(|error| {
                    panic!("{}: the folder does not open: {error}", crate::model::BROKEN)
                });
                break;
            }
            self.world.kill(true);
        }
        self.session = Session::open(&mut self.world);
        self.declare_all();
    }

    fn drain(&mut self) {
        self.world.disk.set_faults(self.sound);
        self.catch_up();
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
    }
}
