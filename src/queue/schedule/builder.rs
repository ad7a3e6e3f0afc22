//! Writes a full table out as a run, a little in each turn.

use std::collections::btree_set;

use super::entry::{ENTRY_BYTES, Entry};
use super::run::{Header, Run};
use super::table::Table;
use crate::message::Message;
use crate::store::{Lane, LaneKey, Store};

#[derive(Debug)]
pub(super) struct Builder {
    pub generation: u32,
    lane: Lane,
    header: Header,
    durable: bool,
    unwritten: btree_set::IntoIter<Entry>,
    /// The last one is written first.
    buckets: Vec<Vec<u8>>,
    /// They stand in for the run until it is whole.
    logs: Vec<Lane>,
}

impl Builder {
    pub fn start(
        table: Table,
        generation: u32,
        key: LaneKey,
        block_entries: usize,
        store: &mut Store,
    ) -> (Self, Run) {
        let (entries, block_entries) = (table.entries.len() as u64, block_entries as u64);
        let buckets = if table.has_ids { entries.div_ceil(block_entries) } else { 0 };
        let header = Header { entries, block_entries, buckets, ends: table.ends };
        let durable = !table.logs.is_empty();
        let lane = store.open_lane(key, durable);
        store.append(lane, &header.encode(), 0, durable);
        let run = Run::new(lane, header.clone());
        let (unwritten, buckets) = (table.entries.into_iter(), vec![Vec::new(); buckets as usize]);
        (Self { generation, lane, header, durable, unwritten, buckets, logs: table.logs }, run)
    }

    /// Writes about `budget` entries. True once the run is whole.
    pub fn step(&mut self, budget: usize, store: &mut Store) -> bool {
        let block_entries = self.header.block_entries as usize;
        for _ in 0..budget.div_ceil(block_entries) {
            let record = match self.unwritten.len() {
                0 => self.buckets.pop(),
                _ => Some(self.next_block(block_entries)),
            };
            let Some(record) = record else { return true };
            store.append(self.lane, &Message::opaque(&record), 0, self.durable);
        }
        false
    }

    fn next_block(&mut self, block_entries: usize) -> Vec<u8> {
        let mut block = Vec::with_capacity(block_entries * ENTRY_BYTES);
        for entry in self.unwritten.by_ref().take(block_entries) {
            entry.encode(&mut block);
            if let Some(id_hash) = entry.id_hash() {
                let from_last = self.header.buckets - 1 - self.header.bucket_of(id_hash);
                entry.encode(&mut self.buckets[from_last as usize]);
            }
        }
        block
    }

    /// Removing the logs is what marks the run as whole for a restart.
    pub fn finish(self, store: &mut Store) {
        self.logs.into_iter().for_each(|log| store.remove_lane(log));
    }
}
