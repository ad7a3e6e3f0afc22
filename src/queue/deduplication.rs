//! The ids of the messages that a queue would drop if they were published again.

use std::collections::BTreeMap;

use foldhash::HashMap;
use xxhash_rust::xxh3::xxh3_128_with_seed;

use super::side_lane::{Place, Receipt, SideLane};
use crate::amqp::{Properties, Value};
use crate::message::{Message, QueueId, Span};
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

/// The earlier message with the same id.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Twin {
    pub durable: bool,
}

#[derive(Clone, Copy, Debug)]
struct Memory {
    receipt: Receipt,
    place: Place,
    expires_ms: u64,
}

#[derive(Debug, Default)]
struct Memories {
    by_id: HashMap<Id, Memory>,
    /// With their expiry, by the position of the record.
    by_age: BTreeMap<u64, (Id, u64)>,
    /// Only those that end with their message.
    by_message: BTreeMap<Place, Id>,
}

impl Memories {
    fn insert(&mut self, id: Id, memory: Memory) {
        self.by_id.insert(id, memory);
        self.by_age.insert(memory.receipt.position, (id, memory.expires_ms));
        if memory.expires_ms == WHILE_QUEUED {
            self.by_message.insert(memory.place, id);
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

    fn oldest(&self) -> Option<(Id, u64)> {
        self.by_age.values().next().copied()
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
    pub fn load(&mut self, store: &mut Store) -> bool {
        self.records.load(store, |receipt, place, id, expires_ms| {
            self.memories.insert(Id(id), Memory { receipt, place, expires_ms });
        })
    }

    pub fn contains(&self, id: Id, now_ms: u64) -> Option<Twin> {
        let memory = self.memories.by_id.get(&id)?;
        (now_ms < memory.expires_ms).then_some(Twin { durable: memory.receipt.durable })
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
        self.expire(now_ms, store);
        let place = (lane, position);
        let expires_ms =
            settings.ttl_ms.map_or(WHILE_QUEUED, |ttl| now_ms.saturating_add(ttl).min(u64::MAX - 1));
        let receipt = self.records.append(place, id.0, expires_ms, durable, store);
        self.memories.insert(id, Memory { receipt, place, expires_ms });
        while self.memories.by_id.len() > settings.size as usize
            && let Some((oldest, _)) = self.memories.oldest()
        {
            self.forget(oldest, store);
        }
    }

    /// Frees ids whose time is over, and tells when to call again. Only an idle queue needs to.
    pub fn expire(&mut self, now_ms: u64, store: &mut Store) -> Option<u64> {
        for _ in 0..EXPIRIES_PER_CALL {
            let (oldest, expires_ms) = self.memories.oldest()?;
            if now_ms < expires_ms {
                return (expires_ms != WHILE_QUEUED).then_some(expires_ms);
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
        while let Some((_, &id)) = self.memories.by_message.range((lane, first)..(lane, end)).next() {
            self.forget(id, store);
        }
    }

    fn forget(&mut self, id: Id, store: &mut Store) {
        if let Some(receipt) = self.memories.remove(id) {
            self.records.settle(receipt, store);
        }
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

    fn remembered(ids: &Deduplicator, now_ms: u64) -> Vec<u8> {
        (0..10).filter(|&number| ids.contains(Id([number; 16]), now_ms).is_some()).collect()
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
        assert_eq!(remembered(&ids, 1 << 50), [2, 4, 5]);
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
        assert_eq!(ids.contains(Id([2; 16]), 50), Some(Twin { durable: false }));

        bench.flush();
        let [(_, lane)] = bench.crash()[..] else { panic!("one lane") };
        let mut ids = Deduplicator::recover(QUEUE, lane);
        while !ids.load(&mut bench.store) {
            bench.turn();
        }
        assert_eq!((remembered(&ids, 99), remembered(&ids, 101)), (vec![0, 1, 3], vec![3]));
        assert_eq!(ids.expire(101, &mut bench.store), Some(103));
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
