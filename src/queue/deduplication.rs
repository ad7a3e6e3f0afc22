//! The ids of the messages that a queue would drop if they were published again.

use std::collections::BTreeMap;
use std::ops::Range;

use foldhash::HashMap;
use xxhash_rust::xxh3::xxh3_128_with_seed;

use super::side_lane::{Place, Receipt, SideLane};
use super::{ChannelId, Context, Queue};
use crate::amqp::{Properties, Value};
use crate::message::{ConnectionId, Message, QueueId, Span};
use crate::routing::with_comparable;
use crate::store::{Lane, Store};
use crate::topology::Deduplication;

pub const LANE: u32 = 1001;

/// The expiry of an id that is remembered while its message is in the queue.
const WHILE_QUEUED: u64 = u64::MAX;
/// How many expired ids one call forgets, so that a turn stays short.
const EXPIRIES_PER_CALL: usize = 256;

/// A 128-bit hash, so that a long id costs no more than a short one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Id([u8; 16]);

#[derive(Clone, Copy, Debug)]
struct Memory {
    receipt: Receipt,
    place: Place,
    /// When it came. That is not stored, so after a restart it may be too late.
    since_ms: u64,
    expires_ms: u64,
}

impl Memory {
    /// The TTL may have been lowered since it came.
    fn end_ms(&self, settings: &Deduplication) -> u64 {
        settings.ttl_ms.map_or(self.expires_ms, |ttl| self.expires_ms.min(self.since_ms.saturating_add(ttl)))
    }
}

#[derive(Debug, Default)]
struct Memories {
    by_id: HashMap<Id, Memory>,
    /// By the position of the record.
    by_age: BTreeMap<u64, Id>,
    /// Only those that end with their message, each with the connection to which that is delivered.
    by_message: BTreeMap<Place, (Id, Option<ConnectionId>)>,
}

impl Memories {
    fn insert(&mut self, id: Id, memory: Memory) {
        self.by_id.insert(id, memory);
        self.by_age.insert(memory.receipt.position, id);
        if memory.expires_ms == WHILE_QUEUED {
            self.by_message.insert(memory.place, (id, None));
        }
    }

    fn remove(&mut self, id: Id) -> Option<Receipt> {
        let memory = self.by_id.remove(&id)?;
        self.by_age.remove(&memory.receipt.position);
        if memory.expires_ms == WHILE_QUEUED {
            self.by_message.remove(&memory.place);
        }
        Some(memory.receipt)
    }

    fn oldest(&self) -> Option<(Id, &Memory)> {
        let id = self.by_age.values().next()?;
        Some((*id, self.by_id.get(id)?))
    }
}

#[derive(Debug)]
pub struct Deduplicator {
    /// A record holds the id, and its stamp is the expiry.
    records: SideLane<16>,
    memories: Memories,
}

impl Deduplicator {
    /// `x-deduplication-header`, or else the message id. An empty one is none.
    pub fn id_of(message: &Message) -> Option<Id> {
        let properties = Properties::decode_trusted(message.view().properties);
        let candidates =
            [properties.header("x-deduplication-header"), properties.message_id.map(Value::String)];
        candidates.into_iter().flatten().find_map(|value| {
            with_comparable(value, |class, bytes| {
                (!bytes.is_empty()).then(|| Id(xxh3_128_with_seed(bytes, class.into()).to_le_bytes()))
            })
        })
    }

    pub fn new(queue: QueueId, stored: bool) -> Self {
        Self { records: SideLane::new(queue, LANE, stored), memories: Memories::default() }
    }

    /// Use it only once [`Self::load`] is true.
    pub fn recover(queue: QueueId, lane: Lane) -> Self {
        Self { records: SideLane::recover(queue, LANE, lane), memories: Memories::default() }
    }

    /// While this is false, the store will wake the lane.
    pub fn load(&mut self, now_ms: u64, store: &mut Store) -> bool {
        let mut replaced = Vec::new();
        let is_loaded = self.records.load(store, |receipt, place, id, expires_ms| {
            // Damage to a journal can bring back an earlier record of the same id.
            replaced.extend(self.memories.remove(Id(id)));
            self.memories.insert(Id(id), Memory { receipt, place, since_ms: now_ms, expires_ms });
        });
        replaced.into_iter().for_each(|receipt| self.records.settle(receipt, store));
        is_loaded
    }

    /// After damage to a journal, a new message may get the position of one that was lost.
    pub fn forget_lost(&mut self, is_live: impl Fn(Place, &Store) -> bool, store: &mut Store) {
        let lost = self.memories.by_message.iter().filter(|&(&place, _)| !is_live(place, store));
        for id in Vec::from_iter(lost.map(|(_, &(id, _))| id)) {
            self.forget(id, store);
        }
    }

    fn recall(&self, id: Id, now_ms: u64, settings: &Deduplication) -> Option<&Memory> {
        self.memories.by_id.get(&id).filter(|memory| now_ms < memory.end_ms(settings))
    }

    /// These messages are delivered to a connection, or no longer.
    pub fn set_holder(&mut self, lane: u8, positions: Range<u64>, holder: Option<ConnectionId>) {
        let held = self.memories.by_message.range_mut((lane, positions.start)..(lane, positions.end));
        held.for_each(|(_, entry)| entry.1 = holder);
    }

    /// Call it in the turn that appends the message, so that both survive a crash or neither does.
    #[expect(clippy::too_many_arguments, reason = "they are the message's, the time and the store")]
    pub fn remember(
        &mut self,
        id: Id,
        lane: u8,
        position: u64,
        durable: bool,
        now_ms: u64,
        settings: &Deduplication,
        store: &mut Store,
    ) {
        self.forget(id, store);
        let place = (lane, position);
        let expires_ms =
            settings.ttl_ms.map_or(WHILE_QUEUED, |ttl| now_ms.saturating_add(ttl).min(u64::MAX - 1));
        let receipt = self.records.append(place, id.0, expires_ms, durable, store);
        self.memories.insert(id, Memory { receipt, place, since_ms: now_ms, expires_ms });
        self.expire(now_ms, settings, store);
    }

    /// Frees ids whose time is over or that are too many, and tells when to call again.
    pub fn expire(&mut self, now_ms: u64, settings: &Deduplication, store: &mut Store) -> Option<u64> {
        for _ in 0..EXPIRIES_PER_CALL {
            let (oldest, memory) = self.memories.oldest()?;
            let end_ms = memory.end_ms(settings);
            if now_ms < end_ms && self.memories.by_id.len() <= settings.size as usize {
                return (end_ms != WHILE_QUEUED).then_some(end_ms);
            }
            self.forget(oldest, store);
        }
        Some(now_ms)
    }

    pub fn message_left(&mut self, lane: u8, span: Span, store: &mut Store) {
        self.forget_messages(lane, span.first, span.end(), store);
    }

    pub fn purged(&mut self, lane: u8, from_position: u64, store: &mut Store) {
        self.forget_messages(lane, from_position, u64::MAX, store);
    }

    pub fn remove(self, store: &mut Store) {
        self.records.remove(store);
    }

    fn forget_messages(&mut self, lane: u8, first: u64, end: u64, store: &mut Store) {
        while let Some((_, &(id, _))) = self.memories.by_message.range((lane, first)..(lane, end)).next() {
            self.forget(id, store);
        }
    }

    fn forget(&mut self, id: Id, store: &mut Store) {
        if let Some(receipt) = self.memories.remove(id) {
            self.records.settle(receipt, store);
        }
    }
}

impl Queue {
    /// If an earlier message stands in for this publish: whether that one is durable.
    pub(super) fn find_twin(&self, id: Id, publisher: ChannelId, context: &Context) -> Option<bool> {
        let (ids, settings) = (self.deduplicator.as_ref()?, self.definition.settings.deduplication.as_ref()?);
        let memory = ids.recall(id, context.now.clock_ms, settings)?;
        let (lane, position) = memory.place;
        // One that is lost or leaving cannot, and one that the publisher holds is about to be settled.
        let is_staying = || {
            let holder = ids.memories.by_message.get(&memory.place).and_then(|&(_, holder)| holder);
            self.backlog.is_live(lane, position, &context.store)
                && holder.map_or_else(
                    || self.is_waiting(lane, position, context),
                    |holder| holder != publisher.connection,
                )
        };
        let is_timed = memory.expires_ms != WHILE_QUEUED && settings.ttl_ms.is_some();
        (is_timed || is_staying()).then_some(memory.receipt.durable)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::amqp::FieldTable;
    use crate::message::View;
    use crate::queue::test_store::{QUEUE, TestStore};
    use crate::store::Options;

    fn id_of(header: Option<Value>, message_id: Option<&[u8]>) -> Option<Id> {
        let headers = FieldTable::from_iter(header.map(|value| ("x-deduplication-header", value)));
        let mut properties = Vec::new();
        Properties { headers: Some(headers.as_table()), message_id, ..Properties::default() }
            .encode(&mut properties);
        Deduplicator::id_of(&Message::new(&View { properties: &properties, ..View::default() }))
    }

    fn remembered(ids: &Deduplicator, now_ms: u64, settings: &Deduplication) -> Vec<u8> {
        (0..10).filter(|&number| ids.recall(Id([number; 16]), now_ms, settings).is_some()).collect()
    }

    #[test]
    fn the_header_comes_before_the_message_id() {
        assert_eq!(id_of(Some("a".into()), Some(b"b")), id_of(None, Some(b"a")));
        assert_eq!(id_of(Some(Value::Void), Some(b"b")), id_of(None, Some(b"b")));
        assert_eq!(id_of(Some(Value::I8(7)), None), id_of(Some(Value::I64(7)), None));
        assert_ne!(id_of(None, Some(b"a")), id_of(None, Some(b"b")));
        assert_eq!((id_of(None, None), id_of(None, Some(b""))), (None, None));
    }

    #[test]
    fn without_a_ttl_an_id_ends_with_its_message_or_as_the_oldest_of_too_many() {
        let store = &mut TestStore::new(0, Options::small()).store;
        let (mut ids, settings) = (Deduplicator::new(QUEUE, true), Deduplication { ttl_ms: None, size: 6 });
        (0..8).for_each(|number| ids.remember(Id([number; 16]), 0, number.into(), true, 0, &settings, store));
        ids.message_left(0, Span::one(3, 0, true), store);
        ids.message_left(1, Span::one(4, 0, true), store);
        ids.purged(0, 6, store);
        assert_eq!(remembered(&ids, 1 << 50, &settings), [2, 4, 5]);
    }

    #[test]
    fn with_a_ttl_an_id_outlives_its_message_and_a_crash() {
        let mut bench = TestStore::new(0, Options::small());
        let (mut ids, settings) =
            (Deduplicator::new(QUEUE, true), Deduplication { ttl_ms: Some(100), size: 9 });
        for number in 0..4 {
            let at = number.into();
            ids.remember(Id([number; 16]), 0, at, number != 2, at, &settings, &mut bench.store);
        }
        ids.purged(0, 0, &mut bench.store);
        assert!(!ids.recall(Id([2; 16]), 50, &settings).unwrap().receipt.durable);

        bench.flush();
        let [(_, lane)] = bench.crash()[..] else { panic!("one lane") };
        let mut ids = Deduplicator::recover(QUEUE, lane);
        while !ids.load(50, &mut bench.store) {
            bench.turn();
        }
        assert_eq!([99, 101].map(|now_ms| remembered(&ids, now_ms, &settings)), [vec![0, 1, 3], vec![3]]);
        assert_eq!(ids.expire(101, &settings, &mut bench.store), Some(103));
        assert_eq!(bench.store.ahead(lane).count, 1);
    }

    #[test]
    fn an_id_is_stored_as_in_format_1() {
        for (ttl_ms, stamp_ms) in [(Some(100), 5100), (None, u64::MAX)] {
            let mut bench = TestStore::new(0, Options::small());
            let (mut ids, settings) = (Deduplicator::new(QUEUE, true), Deduplication { ttl_ms, size: 1 });
            ids.remember(Id([9; 16]), 7, 0x0201, true, 5000, &settings, &mut bench.store);
            let body = [&[7, 1, 2, 0, 0, 0, 0, 0, 0][..], &[9; 16]].concat();
            assert_eq!(bench.only_record(), (1001, stamp_ms, body));
        }
    }
}
