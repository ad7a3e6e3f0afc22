//! How often each unsettled message has come back, and until when it rests.

use std::collections::BTreeMap;

use super::side_lane::{Place, Receipt, SideLane};
use crate::message::{QueueId, Span};
use crate::store::{Lane, Store};

pub const LANE: u32 = 1000;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Return {
    pub count: u32,
    pub not_before_ms: u64,
}

#[derive(Debug)]
pub struct ReturnCounts {
    /// A record holds the count, and its stamp is the end of the pause.
    records: SideLane<4>,
    by_message: BTreeMap<Place, (Return, Receipt)>,
}

impl ReturnCounts {
    pub fn new(queue: QueueId, stored: bool) -> Self {
        Self { records: SideLane::new(queue, LANE, stored), by_message: BTreeMap::new() }
    }

    /// Use it only once [`Self::load`] is true.
    pub fn recover(queue: QueueId, lane: Lane) -> Self {
        Self { records: SideLane::recover(queue, LANE, lane), by_message: BTreeMap::new() }
    }

    /// While this is false, the store will wake the lane.
    pub fn load(&mut self, store: &mut Store) -> bool {
        self.records.load(store, |receipt, place, count, not_before_ms| {
            self.by_message
                .insert(place, (Return { count: u32::from_le_bytes(count), not_before_ms }, receipt));
        })
    }

    #[inline]
    pub fn get(&self, lane: u8, position: u64) -> Option<Return> {
        self.by_message.get(&(lane, position)).map(|&(value, _)| value)
    }

    /// Lane, position and value, in that order.
    pub fn iter(&self) -> impl Iterator<Item = (u8, u64, Return)> {
        self.by_message.iter().map(|(&(lane, position), &(value, _))| (lane, position, value))
    }

    /// `durable` is the message's.
    pub fn set(&mut self, lane: u8, position: u64, value: Return, durable: bool, store: &mut Store) {
        let place = (lane, position);
        let receipt =
            self.records.append(place, value.count.to_le_bytes(), value.not_before_ms, durable, store);
        if let Some((_, replaced)) = self.by_message.insert(place, (value, receipt)) {
            self.records.settle(replaced, store);
        }
    }

    #[inline]
    pub fn message_left(&mut self, lane: u8, span: Span, store: &mut Store) {
        if self.by_message.is_empty() {
            return;
        }
        for (_, (_, receipt)) in
            self.by_message.extract_if((lane, span.first)..(lane, span.end()), |_, _| true)
        {
            self.records.settle(receipt, store);
        }
    }

    pub fn remove(self, store: &mut Store) {
        self.records.remove(store);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::queue::test_store::{QUEUE, TestStore};

    #[test]
    fn the_latest_counts_of_unsettled_durable_messages_survive_a_crash() {
        let mut bench = TestStore::new(0, crate::store::Options::small());
        let mut counts = ReturnCounts::new(QUEUE, true);
        let value = |count| Return { count, not_before_ms: u64::from(count) * 100 };
        for (lane, position, count) in [(0, 5, 1), (0, 5, 2), (0, 6, 1), (1, 6, 3), (0, 8, 4), (0, 9, 1)] {
            counts.set(lane, position, value(count), position != 9, &mut bench.store);
        }
        counts.message_left(0, Span { first: 6, count: 2, ..Span::default() }, &mut bench.store);
        assert_eq!((counts.get(0, 9), counts.get(0, 6), counts.iter().count()), (Some(value(1)), None, 4));

        bench.flush();
        let [(_, lane)] = bench.crash()[..] else { panic!("one lane") };
        let mut counts = ReturnCounts::recover(QUEUE, lane);
        while !counts.load(&mut bench.store) {
            bench.turn();
        }
        assert_eq!(Vec::from_iter(counts.iter()), [(0, 5, value(2)), (0, 8, value(4)), (1, 6, value(3))]);
        assert_eq!(bench.store.ahead(lane).count, 3);
    }

    #[test]
    fn a_pause_is_stored_as_in_format_1() {
        let mut bench = TestStore::new(0, crate::store::Options::small());
        let value = Return { count: 3, not_before_ms: 5000 };
        ReturnCounts::new(QUEUE, true).set(7, 0x0201, value, true, &mut bench.store);
        assert_eq!(bench.only_record(), (1000, 5000, vec![7, 1, 2, 0, 0, 0, 0, 0, 0, 3, 0, 0, 0]));
    }
}
