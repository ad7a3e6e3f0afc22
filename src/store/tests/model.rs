//! What a store should hold, and what a crash may leave of it.

use std::collections::{BTreeMap, VecDeque};

use super::body;
use crate::store::{Entry, Lane, LaneKey, Tally};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Item {
    /// Also its stamp.
    pub number: u64,
    pub length: usize,
    pub durable: bool,
}

impl Item {
    pub fn of(entry: &Entry) -> Self {
        let item = Self { number: entry.stamp_ms, length: entry.message.body_len(), durable: entry.durable };
        assert!(entry.message.view().body == body(item.number, item.length), "a wrong body for {item:?}");
        item
    }
}

pub type Items = BTreeMap<u64, Item>;

pub struct ModelLane {
    pub lane: Lane,
    pub is_stored: bool,
    pub items: Items,
    pub cursor: u64,
    pub end: u64,
    pub delivered_before: u64,
}

impl ModelLane {
    pub fn first_from(&self, position: u64) -> Option<(u64, Item)> {
        self.items.range(position..).next().map(|(position, item)| (*position, *item))
    }

    pub fn ahead(&self) -> Tally {
        let ahead = self.items.range(self.cursor..);
        Tally {
            count: ahead.clone().count() as u64,
            body_bytes: ahead.map(|(_, item)| item.length as u64).sum(),
        }
    }
}

pub enum Operation {
    Append(u64, Item),
    Settle(u64),
    Remove,
}

/// Each lane's durable messages, and the end of the positions that they have used.
pub type Durable = BTreeMap<LaneKey, (Items, u64)>;

/// One shard's durable operations.
#[derive(Default)]
pub struct History {
    pub synced: Durable,
    unsynced: VecDeque<(u64, Vec<(LaneKey, Operation)>)>,
    pub turn: Vec<(LaneKey, Operation)>,
}

impl History {
    pub fn end_turn(&mut self, ticket: u64) {
        if !self.turn.is_empty() {
            self.unsynced.push_back((ticket, std::mem::take(&mut self.turn)));
        }
    }

    pub fn sync(&mut self, synced: u64) {
        while self.unsynced.front().is_some_and(|turn| turn.0 <= synced) {
            self.apply_next_turn();
        }
    }

    pub fn is_all_synced(&self) -> bool {
        self.unsynced.is_empty()
    }

    fn apply_next_turn(&mut self) -> bool {
        let Some((_, turn)) = self.unsynced.pop_front() else { return false };
        for (key, operation) in turn {
            let (items, end) = self.synced.entry(key).or_default();
            match operation {
                Operation::Append(position, item) => {
                    items.insert(position, item);
                    *end = position + 1;
                }
                Operation::Settle(position) => drop(items.remove(&position)),
                Operation::Remove => drop(self.synced.remove(&key)),
            }
        }
        true
    }

    /// Whether `found` is all that was synced, and some number of whole turns more.
    pub fn allows(mut self, found: &Durable, is_live: impl Fn(&LaneKey) -> bool) -> bool {
        loop {
            let expected = || self.synced.iter().filter(|(key, _)| is_live(key));
            let is_found = |(key, (items, end)): (&LaneKey, &(Items, u64))| {
                found
                    .get(key)
                    .is_some_and(|(found_items, found_end)| items == found_items && end <= found_end)
            };
            if expected().count() == found.len() && expected().all(is_found) {
                return true;
            }
            if !self.apply_next_turn() {
                return false;
            }
        }
    }
}
