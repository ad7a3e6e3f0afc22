//! A queue against a plain list, under seeded commands.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::test_store::{QUEUE, TestStore};
use super::*;
use crate::message::{ConnectionId, Flags, Message, Now, Span, View};
use crate::store::{self, LaneKey, MemoryDisk, Options, Store};
use crate::topology::{
    DeadLetter, QueueDefinition, QueueKind, QueueSettings, Retry, RetryOn, Returned, Topology,
};

const CHANNEL: ChannelId =
    ChannelId { connection: ConnectionId { shard: 0, slot: 0, serial: 0 }, number: 1, epoch: 0 };

/// A delivery as the channel holds it.
#[derive(Debug)]
struct Got {
    source: SourceSlot,
    number: u32,
    delivery: Delivery,
    body_bytes: usize,
}

struct Bench {
    queue: Queue,
    context: Context,
    disk: Arc<MemoryDisk>,
    answers: Vec<Answer>,
}

impl Bench {
    fn new(seed: u64, settings: QueueSettings) -> Self {
        let TestStore { store, disk, .. } = TestStore::new(seed, Options::small());
        let mut context = Context::new(store, Topology::default(), 0, 1, Now::default());
        let definition =
            QueueDefinition { id: QUEUE, durable: true, settings: settings.into(), ..Default::default() };
        Self {
            queue: Queue::new(definition.into(), Vec::new(), &mut context),
            context,
            disk,
            answers: Vec::new(),
        }
    }

    fn publish(&mut self, number: u32, priority: u8, persistent: bool) {
        let body = number.to_be_bytes().repeat(1 + number as usize % 200);
        let flags = Flags::NONE.with(Flags::PERSISTENT, persistent);
        let message = Message::new(&View { body: &body, priority, flags, ..View::default() });
        self.queue.publish(Origin::Channel(CHANNEL), &message, false, &mut self.context);
    }

    fn operate(&mut self, operation: Operation) {
        self.queue.operate(CHANNEL, &operation, &mut self.context);
    }

    fn consume(&mut self, source: SourceSlot, prefetch: u16, priority: i64) {
        let pace = Pace { prefetch, channel_wide: 0 };
        self.operate(Operation::Consume(Box::new(Subscription {
            source,
            pace,
            priority,
            ..Default::default()
        })));
    }

    fn settle(&mut self, consumer: Option<ConsumerSlot>, got: &Got, verdict: Verdict) {
        let span = Span::one(got.delivery.position, got.body_bytes, got.delivery.durable);
        self.operate(Operation::Settle { consumer, lane: got.delivery.lane, verdict, span });
    }

    /// True if it has woken a lane.
    fn turn_store(&mut self) -> bool {
        let store = &mut self.context.store;
        store.end_turn(self.context.now.clock_ms);
        while let Some(job) = store.next_job() {
            store.complete(job.run(&*self.disk));
        }
        std::iter::from_fn(|| store.next_woken()).count() > 0
    }

    /// Lets the queue and the disk work until both rest, and gives what was delivered.
    fn run(&mut self) -> Vec<Got> {
        loop {
            let busy = self.queue.work(&mut self.context);
            if !self.turn_store() && !busy {
                break;
            }
        }
        let Some(Batch { events, parcel, .. }) = self.context.post.take_local() else { return Vec::new() };
        let mut delivered = Vec::new();
        for event in events {
            let (source, delivery) = match event {
                Event::Deliver { source, delivery } => (source, delivery),
                Event::Answer(Answer::Got { delivery, .. }) => (SourceSlot::MAX, delivery),
                Event::Answer(answer) => {
                    self.answers.push(answer);
                    continue;
                }
                _ => continue,
            };
            let body = parcel.view(delivery.message).body;
            let number = u32::from_be_bytes(*body.first_chunk().unwrap());
            delivered.push(Got { source, number, delivery, body_bytes: body.len() });
        }
        delivered
    }
}

/// Ready messages by rank and number, each with its redelivered flag and when it was published.
type Model = BTreeMap<(u8, u32), (bool, u64)>;

#[test]
fn gets_follow_priority_and_age_through_requeues_limits_expiry_and_purges() {
    for seed in 0..24 {
        let mut random = fastrand::Rng::with_seed(seed);
        let max_priority = [0, 3, 255][random.usize(..3)];
        let (max_length, message_ttl_ms) = (random.bool().then_some(150), random.bool().then_some(300));
        let mut bench = Bench::new(
            seed,
            QueueSettings { max_priority, max_length, message_ttl_ms, ..Default::default() },
        );
        let (mut model, mut held) = (Model::new(), Vec::new());
        for number in 0..1500 {
            bench.context.now.clock_ms += random.u64(..3);
            let now_ms = bench.context.now.clock_ms;
            model.retain(|_, &mut (_, stamp_ms)| message_ttl_ms.is_none_or(|ttl| now_ms <= stamp_ms + ttl));
            assert!(bench.run().is_empty());
            match random.u16(..1000) {
                0..550 => {
                    let priority = random.u8(..6);
                    bench.publish(number, priority, random.bool());
                    model.insert((!priority.min(max_priority), number), (false, now_ms));
                }
                550..800 => {
                    bench.operate(Operation::Get);
                    let (got, expected) = (bench.run().pop(), model.pop_first());
                    let seen = got.as_ref().map(|got| (got.number, got.delivery.redelivered));
                    assert_eq!(
                        seen,
                        expected.map(|((_, number), (again, _))| (number, again)),
                        "seed {seed}"
                    );
                    held.extend(got.zip(expected));
                }
                800..998 if !held.is_empty() => {
                    let (got, (key, (_, stamp_ms))) = held.swap_remove(random.usize(..held.len()));
                    let verdict = [Verdict::Ack, Verdict::Discard, Verdict::Requeue(Returned::Nacked)]
                        [random.usize(..3)];
                    bench.settle(None, &got, verdict);
                    if !verdict.is_final() && message_ttl_ms.is_none_or(|ttl| now_ms <= stamp_ms + ttl) {
                        model.insert(key, (true, stamp_ms));
                    }
                }
                998.. => {
                    bench.operate(Operation::Purge);
                    model.clear();
                }
                _ => {}
            }
            while max_length.is_some_and(|limit| model.len() as u64 > limit) {
                model.pop_first();
            }
            assert!(bench.run().is_empty());
            let depth = bench.queue.depth();
            let counts = (depth.ready.count as usize, depth.unacknowledged.count as usize);
            assert_eq!(counts, (model.len(), held.len()), "seed {seed}, step {number}");
        }
    }
}

fn sources(delivered: &[Got]) -> Vec<SourceSlot> {
    delivered.iter().map(|got| got.source).collect()
}

#[test]
fn consumers_are_served_by_priority_then_in_turns_up_to_their_prefetch() {
    let mut bench = Bench::new(0, QueueSettings::default());
    for (source, prefetch, priority) in [(0, 2, 0), (1, 2, 0), (2, 1, 5), (3, 0, -1)] {
        bench.consume(source, prefetch, priority);
    }
    (0..7).for_each(|number| bench.publish(number, 0, false));
    let delivered = bench.run();
    assert_eq!(sources(&delivered), [2, 0, 1, 0, 1, 3, 3]);

    bench.settle(Some(1), &delivered[2], Verdict::Ack);
    (7..9).for_each(|number| bench.publish(number, 0, false));
    assert_eq!(sources(&bench.run()), [1, 3]);
}

#[test]
fn a_single_active_consumers_successor_starts_with_what_it_handed_back() {
    let mut bench = Bench::new(0, QueueSettings { single_active_consumer: true, ..Default::default() });
    bench.consume(0, 1, 0);
    bench.consume(1, 0, 0);
    (0..3).for_each(|number| bench.publish(number, 0, false));
    let first = bench.run();
    bench.operate(Operation::Halt { consumer: 0, source: 0 });
    assert!(bench.run().is_empty());
    bench.settle(Some(0), &first[0], Verdict::Requeue(Returned::ChannelLost));
    bench.operate(Operation::Cancel { consumer: 0 });
    let seen: Vec<_> = bench.run().iter().map(|got| (got.source, got.number)).collect();
    assert_eq!(seen, [(1, 0), (1, 1), (1, 2)]);
}

#[test]
fn a_connection_that_returns_no_credit_is_sent_one_window_and_no_more() {
    let mut bench = Bench::new(0, QueueSettings::default());
    bench.consume(0, 0, 0);
    (0..3000).for_each(|number| bench.publish(number, 0, false));
    let delivered = bench.run();
    let charges: Vec<_> =
        delivered.iter().map(|got| got.delivery.message.flat_len() + MESSAGE_CHARGE).collect();
    let before_last: usize = charges[..charges.len() - 1].iter().sum();
    assert!(before_last < delivery_window(1) && charges.iter().sum::<usize>() >= delivery_window(1));

    let link = bench.context.links.refill(CHANNEL.connection, 100_000).unwrap();
    assert_eq!(bench.context.links.next_waiting(link), Some(QUEUE));
    bench.queue.link_refilled(link);
    assert_eq!(bench.run()[0].number as usize, delivered.len());
}

#[test]
fn a_condemned_queue_is_gone_to_everyone_else() {
    let mut bench = Bench::new(0, QueueSettings::default());
    bench.publish(0, 0, false);
    bench.operate(Operation::Condemn { if_unused: false, if_empty: true });
    bench.operate(Operation::Condemn { if_unused: true, if_empty: false });
    bench.consume(0, 0, 0);
    assert!(bench.run().is_empty());
    assert!(matches!(
        bench.answers[..],
        [Answer::Refused(_), Answer::Counts { messages: 1, .. }, Answer::Gone]
    ));
}

#[test]
fn a_lane_of_no_known_purpose_is_neither_delivered_nor_changed() {
    for number in [deduplication::LANE + 1, schedule::FIRST_LANE - 1] {
        let mut bench = Bench::new(0, QueueSettings::default());
        let (key, store) = (LaneKey { queue: QUEUE, number }, &mut bench.context.store);
        let lane = store.open_lane(key, true);
        store.append(lane, &Message::opaque(b"no message"), 0, true);
        bench.queue = Queue::new(bench.queue.definition.clone(), vec![(key, lane)], &mut bench.context);
        bench.consume(0, 0, 0);
        bench.publish(7, 0, true);
        assert_eq!(Vec::from_iter(bench.run().iter().map(|got| got.number)), [7]);
        assert_eq!(bench.context.store.ahead(lane).count, 1);
    }
}

#[test]
fn dead_letters_that_cannot_leave_yet_stay_in_the_backlog() {
    const COUNT: u32 = 12_000;
    for (max_length, message_ttl_ms) in [(Some(0), None), (None, Some(1))] {
        let dead_letter = Some(DeadLetter::default());
        let mut bench =
            Bench::new(0, QueueSettings { max_length, message_ttl_ms, dead_letter, ..Default::default() });
        // Nothing departs, and neighbours differ in their delivery mode, so that no two merge.
        bench.context.is_stopping = true;
        for number in 0..COUNT {
            bench.publish(number * 200, 0, number % 2 == 0);
            if number % 100 == 99 {
                bench.context.now.clock_ms += 2;
                bench.run();
            }
        }
        let depth = bench.queue.depth();
        assert_eq!((depth.departing, depth.ready.count), (8192, u64::from(COUNT) - 8192));
        if message_ttl_ms.is_some() {
            bench.operate(Operation::Get);
            assert!(bench.run().is_empty());
        }
        bench.context.is_stopping = false;
        bench.run();
        assert_eq!(bench.queue.depth(), Depth::default());
    }
}

#[test]
fn a_streams_readers_and_its_retention_each_get_on_in_every_turn() {
    let mut bench = Bench::new(0, QueueSettings::default());
    bench.context.store = TestStore::new(0, Options::default()).store;
    let stream = |max_length_bytes| {
        let settings = QueueSettings { max_length_bytes, ..Default::default() }.into();
        Arc::new(QueueDefinition { id: QUEUE, kind: QueueKind::Stream, settings, ..Default::default() })
    };
    bench.queue = Queue::new(stream(None), Vec::new(), &mut bench.context);
    (0..5000).for_each(|number| bench.publish(number * 200, 0, true));
    bench.queue.work(&mut bench.context);
    bench.queue.confirmed(0, 5000, true, &mut bench.context);
    let reading = Some(Reading { start: Start::Offset(0), filter: Vec::new(), match_unfiltered: false });
    bench.operate(Operation::Consume(Box::new(Subscription { reading, ..Default::default() })));
    bench.queue.reconfigure(stream(Some(4)), &mut bench.context);
    for _ in 0..3 {
        let (delivered, kept) = (bench.queue.counters.delivered, bench.queue.depth().ready.count);
        assert!(bench.queue.work(&mut bench.context));
        assert!(bench.queue.counters.delivered > delivered && bench.queue.depth().ready.count < kept);
    }
}

#[test]
fn a_restart_sheds_and_expires_what_lies_before_a_pause_instead_of_keeping_it_in_memory() {
    const COUNT: u32 = 5000;
    let retry = Some(Retry { on: RetryOn::All, min_ms: 1 << 30, max_ms: 1 << 30, multiplier: None });
    let settings = QueueSettings { retry, ..Default::default() };
    for (max_length, message_ttl_ms, left) in [(Some(10), None, 11), (None, Some(500), 1)] {
        let mut bench = Bench::new(0, settings.clone());
        (0..COUNT).for_each(|number| bench.publish(number * 200, 0, true));
        bench.context.now.clock_ms = 1000;
        bench.publish(0, 0, true);
        let mut get = || {
            bench.operate(Operation::Get);
            bench.run().pop().expect("one is ready")
        };
        let last = (0..=COUNT).map(|_| get()).last().unwrap();
        bench.settle(None, &last, Verdict::Requeue(Returned::Nacked));
        for _ in 0..3 {
            bench.context.now.clock_ms += 100;
            bench.run();
        }
        bench.disk.crash();

        let recovered = store::open(bench.disk.clone(), 1, &|_| true, Options::small()).unwrap().remove(0);
        bench.context.store = Store::new(recovered);
        let settings = QueueSettings { max_length, message_ttl_ms, ..settings.clone() }.into();
        let definition = QueueDefinition { settings, ..(*bench.queue.definition).clone() };
        bench.queue = Queue::new(definition.into(), bench.context.store.take_recovered(), &mut bench.context);
        while !bench.queue.load(&mut bench.context) {
            bench.turn_store();
        }
        assert!(bench.queue.is_resuming());
        while bench.queue.is_resuming() {
            bench.queue.work(&mut bench.context);
            bench.turn_store();
        }
        let paused = bench.queue.retries.as_ref().unwrap().paused_count();
        assert_eq!((paused, bench.queue.backlog.ready().count + paused), (1, left));
    }
}
