//! The operator's errands: what they show, and what they promise across crashes.

use std::cell::OnceCell;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use fastrand::Rng;
use leveret::amqp::{Method, Properties, Value};
use leveret::message::View;
use leveret::queue::errand::{Action, Filter, Report, Shown, Task};
use leveret::store::{Faults, Options};

use crate::client::{Arguments, Client, Delivery, table};
use crate::world::World;

const TO_DEAD: [(&str, Value); 2] =
    [("x-dead-letter-exchange", Value::String(b"")), ("x-dead-letter-routing-key", Value::String(b"dead"))];
const SEEDS: Range<u64> = 0..6;
const HOUR_MS: u64 = 3_600_000;

struct Operator {
    world: World,
    client: Client,
    random: Rng,
}

fn persistent<'a>() -> Properties<'a> {
    Properties { delivery_mode: Some(2), ..Properties::default() }
}

fn number_in(body: &[u8]) -> u32 {
    str::from_utf8(body).unwrap().trim_end().parse().unwrap()
}

fn shown_number(shown: &Shown) -> u32 {
    number_in(View::of(&shown.flat).body)
}

fn numbers(deliveries: &[Delivery]) -> Vec<u32> {
    deliveries.iter().map(|delivery| number_in(&delivery.body)).collect()
}

fn show() -> Task {
    Task::new(Action::Show { truncate: 16 })
}

fn replay() -> Task {
    Task::new(Action::Replay { user: "guest".into() })
}

fn with_id(id: u32, task: Task) -> Task {
    Task { filter: Filter { message_id: Some(id.to_string()), ..Filter::default() }, ..task }
}

impl Operator {
    fn new(seed: u64, queues: &[(&str, Arguments)]) -> Self {
        let mut world = World::new(seed, 1 + (seed % 3) as u16, Options::small());
        let mut client = Client::confirming(&mut world);
        for (name, arguments) in queues {
            client.declare(&mut world, name, arguments);
        }
        Self { world, client, random: Rng::with_seed(seed) }
    }

    /// The exchange "later" delays messages for the queue "due".
    fn delaying(seed: u64, arguments: Arguments) -> Self {
        let mut operator = Self::new(seed, &[("due", arguments)]);
        let Self { world, client, .. } = &mut operator;
        client.declare_exchange(world, "later", "x-delayed-message", &[("x-delayed-type", "direct".into())]);
        client.bind(world, "due", "later", "due");
        operator
    }

    fn publish(&mut self, exchange: &str, key: &str, properties: Properties, number: u32) {
        let width = self.random.usize(..300);
        self.client.publish(exchange, key, properties, format!("{number:<width$}").as_bytes());
    }

    fn fill(&mut self, queue: &str, numbers: impl IntoIterator<Item = u32>) {
        numbers.into_iter().for_each(|number| self.publish("", queue, persistent(), number));
        self.world.settle();
    }

    fn delay(&mut self, number: u32, id: u32, delay_ms: u64) {
        let (headers, id) = (table(&[("x-delay", Value::I64(delay_ms as i64))]), id.to_string());
        let properties =
            Properties { headers: Some(headers.as_table()), message_id: Some(id.as_bytes()), ..persistent() };
        self.publish("later", "due", properties, number);
    }

    /// Runs the broker just until the report is out. `None` if it went down first.
    fn wait(&mut self, report: &OnceCell<Report>) -> Option<Report> {
        self.world.wait_until(|_| report.get().is_some());
        report.get().cloned()
    }

    fn step(&mut self, queue: &str, task: Task) -> Report {
        let answer = self.world.start_errand(queue, task);
        self.wait(&answer).unwrap()
    }

    /// All that the task shows, a page at a time.
    fn pages(&mut self, queue: &str, mut task: Task) -> Vec<Shown> {
        let mut shown = Vec::new();
        loop {
            let limit = self.random.u64(1..100);
            let report = self.step(queue, Task { limit, ..task.clone() });
            shown.extend(report.shown);
            (task.cursor, task.offset) = (report.cursor, 0);
            if task.cursor.is_none() {
                return shown;
            }
        }
    }

    /// Runs a step that a crash may cut short or follow at once. Gives its report, and whether it crashed.
    fn risk(&mut self, queue: &str, task: Task) -> (Option<Report>, bool) {
        let answer = self.world.start_errand(queue, task);
        let fate = self.random.u8(..8);
        let changes_until_power_cut = (fate == 0).then(|| self.random.u64(1..6));
        self.world.disk.set_faults(Faults { changes_until_power_cut, ..Faults::default() });
        let report = if fate == 1 {
            (0..self.random.u32(..12)).for_each(|_| _ = self.world.step());
            answer.get().cloned()
        } else {
            self.wait(&answer)
        };
        if fate <= 2 {
            self.world.kill(true);
            self.restart();
        }
        (report, fate <= 2)
    }

    fn restart(&mut self) {
        self.world.disk.set_faults(Faults::default());
        self.world.start(self.random.u16(1..=3)).unwrap();
        self.client = Client::confirming(&mut self.world);
    }

    fn drain(&mut self, queue: &str) -> Vec<Delivery> {
        let mut consumer = Client::connect(&mut self.world);
        consumer.consume(&mut self.world, queue, 0, true);
        self.world.settle();
        let deliveries = consumer.take_deliveries();
        drop(consumer);
        self.world.pass(100);
        deliveries
    }
}

#[test]
fn a_peek_at_any_depth_shows_what_consumers_then_get() {
    for seed in SEEDS {
        let mut operator = Operator::new(seed, &[("work", &[("x-max-priority", Value::I64(2))])]);
        for number in 0..1500 {
            // Those that expire leave holes.
            let expiration = (operator.random.u8(..5) == 0).then_some(&b"5"[..]);
            let (delivery_mode, priority) = (Some(operator.random.u8(1..=2)), Some(operator.random.u8(..3)));
            operator.publish(
                "",
                "work",
                Properties { delivery_mode, priority, expiration, ..persistent() },
                number,
            );
        }
        operator.world.pass(20);
        let Operator { world, client, .. } = &mut operator;
        let got: Vec<_> = (0..30).map(|_| client.get(world, "work").unwrap()).collect();
        got.iter().step_by(3).for_each(|delivery| client.reject(delivery.tag, true));
        world.settle();

        let all = operator.pages("work", show());
        for offset in (0..20).map(|step| step * step * 4).chain([all.len() - 1, all.len()]) {
            let report = operator.step("work", Task { offset: offset as u64, limit: 3, ..show() });
            let expected = all.iter().skip(offset).take(3).map(|shown| (shown.index, shown_number(shown)));
            assert!(
                report.shown.iter().map(|shown| (shown.index, shown_number(shown))).eq(expected),
                "{offset}"
            );
            assert_eq!(report.total, all.len() as u64);
        }
        let oldest = operator.step("work", Task::new(Action::FindOldest)).oldest_age_ms;
        assert_eq!(oldest, all.iter().map(|shown| shown.age_ms).max());
        let delivered = operator.drain("work");
        let delivered = delivered.iter().map(|delivery| (number_in(&delivery.body), delivery.redelivered));
        assert!(
            delivered.eq(all.iter().map(|shown| (shown_number(shown), shown.redelivered))),
            "seed {seed}"
        );
    }
}

#[test]
fn traffic_goes_on_during_a_long_scan() {
    let mut operator = Operator::new(0, &[("long", &[]), ("other", &[])]);
    operator.fill("long", 0..10_000);
    operator.client.take_confirms();
    let scan = operator.world.start_errand("long", with_id(7, show()));
    operator.publish("", "other", persistent(), 0);
    operator.world.wait_until(|_| !operator.client.take_confirms().is_empty());
    assert!(scan.get().is_none());
    assert_eq!(operator.wait(&scan).unwrap().examined, 10_000);
}

#[test]
fn replays_and_moves_lose_nothing_and_keep_the_order_through_crashes() {
    const COUNT: u32 = 600;
    for seed in SEEDS {
        let mut operator =
            Operator::new(seed, &[("even", &TO_DEAD), ("odd", &TO_DEAD), ("dead", &[]), ("parked", &[])]);
        for number in 0..COUNT {
            let properties = Properties { expiration: Some(b"1"), ..persistent() };
            operator.publish("", ["even", "odd"][number as usize % 2], properties, number);
        }
        operator.world.pass(200);
        let mut is_exact = true;
        for (from, mut task) in
            [("dead", Task::new(Action::Move(operator.world.queue_id("parked")))), ("parked", replay())]
        {
            let (mut reported, mut waiting) = (0, None);
            loop {
                task.limit = operator.random.u64(1..200);
                let (report, crashed) = operator.risk(from, task.clone());
                let Some(report) = report else {
                    // It starts again, as an operator would.
                    (is_exact, task.cursor) = (false, None);
                    continue;
                };
                reported += report.count;
                let waiting = *waiting.get_or_insert(report.total);
                let left = operator.step(from, Task { limit: 0, ..show() }).total;
                assert!(
                    left + reported <= waiting,
                    "seed {seed}: a reported step was undone, crash: {crashed}"
                );
                task.cursor = report.cursor;
                if task.cursor.is_none() {
                    assert_eq!(left, 0, "seed {seed}");
                    break;
                }
            }
        }
        for (first, queue) in [(0, "even"), (1, "odd")] {
            let (deliveries, mut seen) = (operator.drain(queue), BTreeSet::new());
            assert!(deliveries.iter().all(|delivery| delivery.properties() == persistent()));
            let arrived = numbers(&deliveries).into_iter().filter(|&number| seen.insert(number) || is_exact);
            assert!(arrived.eq((first..COUNT).step_by(2)), "seed {seed}: {:?}", numbers(&deliveries));
        }
    }
}

#[test]
fn a_move_leaves_what_came_later_and_stops_at_a_full_or_deleted_target() {
    let full = [("x-max-length", Value::I64(5)), ("x-overflow", "reject-publish".into())];
    for seed in 0..3 {
        let mut operator =
            Operator::new(seed, &[("from", &[]), ("small", &full), ("gone", &[]), ("to", &[])]);
        let [small, gone, to] =
            ["small", "gone", "to"].map(|name| Task::new(Action::Move(operator.world.queue_id(name))));
        operator.fill("from", 0..20);
        let report = operator.step("from", small);
        assert_eq!(
            (report.count, report.stopped.unwrap().text),
            (5, "queue 'small' in vhost '/' is full".into())
        );
        assert!(report.cursor.is_none());

        let delete = Method::QueueDelete { queue: "gone", if_unused: false, if_empty: false, no_wait: false };
        operator.client.call(&mut operator.world, delete);
        let report = operator.step("from", gone);
        assert!(report.count == 0 && report.stopped.is_some());

        let cursor = operator.step("from", Task { limit: 5, ..to.clone() }).cursor;
        operator.fill("from", 20..25);
        assert_eq!(operator.step("from", Task { cursor, ..to }).count, 10);
        for (queue, expected) in [("small", 0..5), ("to", 5..20), ("from", 20..25)] {
            assert_eq!(numbers(&operator.drain(queue)), Vec::from_iter(expected));
        }
    }
}

#[test]
fn a_move_shares_its_source_with_consumers_and_purges() {
    for seed in SEEDS {
        let mut operator = Operator::new(seed, &[("from", &[]), ("to", &[])]);
        operator.fill("from", 0..2000);
        let moving =
            operator.world.start_errand("from", Task::new(Action::Move(operator.world.queue_id("to"))));
        (0..operator.random.u32(..20)).for_each(|_| _ = operator.world.step());
        let (mut seen, mut purged) = (Vec::new(), 0);
        if seed % 2 == 0 {
            seen = numbers(&operator.drain("from"));
        } else {
            let reply = operator
                .client
                .call(&mut operator.world, Method::QueuePurge { queue: "from", no_wait: false });
            let Ok(Method::QueuePurgeOk { message_count }) = Method::decode(reply.as_ref().unwrap()) else {
                panic!()
            };
            purged = message_count as usize;
        }
        let (report, moved) = (operator.wait(&moving).unwrap(), numbers(&operator.drain("to")));
        assert_eq!(report.count, moved.len() as u64);
        seen.extend(moved);
        assert_eq!(
            (seen.len() + purged, BTreeSet::from_iter(&seen).len() + purged),
            (2000, 2000),
            "seed {seed}"
        );
        assert!(operator.drain("from").is_empty());
    }
}

#[test]
fn cancels_and_releases_hold_through_crashes() {
    const COUNT: u32 = 500;
    for seed in SEEDS {
        let (mut operator, mut pending) = (Operator::delaying(seed, &[]), BTreeMap::new());
        // Some ids have two messages. The deadlines are far enough apart for their order to be known.
        let id_of = |number| number % 400;
        for number in 0..COUNT {
            let delay_ms = HOUR_MS + 1000 * u64::from(number * 7919 % COUNT);
            operator.delay(number, id_of(number), delay_ms);
            pending.insert(delay_ms, number);
        }
        operator.world.settle();
        let mut released = BTreeSet::new();
        for _ in 0..25 {
            let (id, action) =
                (operator.random.u32(..400), operator.random.choice([Action::Cancel, Action::Release]));
            let task = with_id(id, Task::new(action.unwrap()));
            let chosen: Vec<_> =
                pending.extract_if(.., |_, number| id_of(*number) == id).map(|(_, number)| number).collect();
            match operator.risk("later", task.clone()).0 {
                Some(report) => assert_eq!(report.count, chosen.len() as u64, "seed {seed}"),
                // The caller has no answer, and asks again.
                None => _ = operator.step("later", task.clone()),
            }
            released.extend(chosen.into_iter().filter(|_| task.action == Action::Release));
        }
        assert_eq!(BTreeSet::from_iter(numbers(&operator.drain("due"))), released, "seed {seed}");
        let listed = operator.pages("later", show());
        assert!(listed.iter().map(shown_number).eq(pending.values().copied()), "seed {seed}");

        if seed % 2 == 0 {
            operator.world.pass(2 * HOUR_MS);
        } else {
            let cursor = operator.step("later", Task { limit: 100, ..Task::new(Action::Release) }).cursor;
            operator.step("later", Task { cursor, ..Task::new(Action::Release) });
        }
        assert!(numbers(&operator.drain("due")).into_iter().eq(pending.into_values()), "seed {seed}");
        operator.world.pass(2 * HOUR_MS);
        assert!(operator.drain("due").is_empty(), "seed {seed}");
    }
}

#[test]
fn due_delays_behind_a_full_target_are_no_longer_pending_and_reach_its_successor_in_order() {
    let full = [("x-max-length", Value::I64(0)), ("x-overflow", "reject-publish".into())];
    let mut operator = Operator::delaying(1, &full);
    (0..6000).for_each(|number| operator.delay(number, number, 10));
    operator.world.pass(50);
    assert!(operator.pages("later", show()).is_empty());
    assert_eq!(operator.step("later", with_id(5000, Task::new(Action::Cancel))).count, 0);

    let Operator { world, client, .. } = &mut operator;
    client
        .call(world, Method::QueueDelete { queue: "due", if_unused: false, if_empty: false, no_wait: false });
    client.declare(world, "due", &[]);
    client.bind(world, "due", "later", "due");
    world.pass(1000);
    assert!(numbers(&operator.drain("due")).into_iter().eq(0..6000));
}
