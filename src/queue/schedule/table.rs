//! The newest deadlines: sorted in memory, and on disk in the order of their coming.

use std::collections::BTreeSet;

use super::entry::{Entry, Marks};
use crate::message::Message;
use crate::store::{Lane, LaneKey, Read, Store};

#[derive(Debug, Default)]
pub(super) struct Table {
    pub entries: BTreeSet<Entry>,
    /// Just past the highest position that it has held.
    pub ends: Marks,
    pub has_ids: bool,
    /// How many entries have come, including those that have left.
    pub added: usize,
    /// Together they hold the durable entries; the last one is written. A crash can leave several.
    pub logs: Vec<Lane>,
    unlogged: Vec<u8>,
    /// After a restart: the log and the position to read next.
    loading: Option<(usize, u64)>,
}

impl Table {
    pub fn recover(logs: Vec<Lane>) -> Self {
        Self { loading: (!logs.is_empty()).then_some((0, 0)), logs, ..Self::default() }
    }

    pub fn is_loading(&self) -> bool {
        self.loading.is_some()
    }

    /// Reads about `budget` entries. True if it could go on at once.
    pub fn load(&mut self, budget: usize, store: &mut Store) -> bool {
        let limit = self.added + budget;
        while let Some((log, from)) = self.loading {
            if self.added >= limit {
                return true;
            }
            match store.scan(self.logs[log], from) {
                Read::Pending => break,
                Read::End => self.loading = (log + 1 < self.logs.len()).then_some((log + 1, 0)),
                Read::Ready(record) => {
                    self.loading = Some((log, record.position + 1));
                    Entry::decode_all(record.message.view().body).for_each(|entry| self.add(entry));
                }
            }
        }
        false
    }

    pub fn insert(&mut self, entry: Entry) {
        self.add(entry);
        self.log(entry);
    }

    fn add(&mut self, entry: Entry) {
        let due = entry.due();
        self.entries.insert(entry);
        self.ends.raise(due.lane, due.position + 1);
        self.has_ids |= entry.id_hash().is_some();
        self.added += 1;
    }

    pub fn log(&mut self, entry: Entry) {
        if entry.is_durable() {
            entry.encode(&mut self.unlogged);
        }
    }

    /// `key` names the log, should there be none yet.
    pub fn write_log(&mut self, key: LaneKey, store: &mut Store) {
        if self.unlogged.is_empty() {
            return;
        }
        if self.logs.is_empty() {
            self.logs.push(store.open_lane(key, true));
        }
        store.append(self.logs[self.logs.len() - 1], &Message::opaque(&self.unlogged), 0, true);
        self.unlogged.clear();
    }

    /// Empties it and gives the entries back. One log stays open, so a queue that often runs empty
    /// does not use up lane numbers.
    pub fn reset(&mut self, store: &mut Store) -> BTreeSet<Entry> {
        let Self { entries, mut logs, .. } = std::mem::take(self);
        logs.drain(..logs.len().saturating_sub(1)).for_each(|log| store.remove_lane(log));
        if let [log] = logs[..]
            && store.ahead(log).count > 0
        {
            store.purge(log);
        }
        self.logs = logs;
        entries
    }
}
