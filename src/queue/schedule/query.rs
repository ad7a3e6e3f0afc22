//! Looking into a schedule without changing it.
//!
//! Both kinds of query may span turns, during which entries move from the table to a run and back.
//! One that is there throughout is found; it may be stale, and a search may find it twice.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;
use std::task::Poll;

use super::entry::Entry;
use super::run::Reader;
use super::{Due, Schedule};
use crate::store::{Read, Store};

/// The state of one [`Schedule::find`].
#[derive(Debug)]
pub struct Search {
    id_hash: u64,
    searched_runs: BTreeSet<u32>,
    found: Vec<Entry>,
    finished: bool,
}

impl Search {
    pub fn new(id_hash: u64) -> Self {
        let id_hash = Entry::stored_hash(id_hash);
        Self { id_hash, searched_runs: BTreeSet::new(), found: Vec::new(), finished: false }
    }
}

/// The state of one [`Schedule::list`].
#[derive(Debug, Default)]
pub struct Listing {
    last: Option<Entry>,
    /// Each with the block at or before which it is still seeking `last`.
    readers: BTreeMap<u32, (Reader, u64)>,
}

impl Listing {
    pub fn after(due: Due) -> Self {
        Self { last: Some(Entry::new(due, Some(u64::MAX), true)), readers: BTreeMap::new() }
    }
}

impl Schedule {
    /// The next entry with the search's id, in no order. After `Pending`, call [`Schedule::work`]:
    /// either it asks for another turn, or the store will wake a lane.
    pub fn find(&self, search: &mut Search, store: &mut Store) -> Poll<Option<Due>> {
        let id_hash = search.id_hash;
        let matches = |entry: &Entry| entry.id_hash() == Some(id_hash);
        if search.found.is_empty() && !search.finished {
            let mut waiting = self.table.is_loading();
            for (&generation, run) in &self.runs {
                let (lane, header) = (run.layout.lane, &run.layout.header);
                if !run.layout.is_open() || self.is_building(generation) {
                    waiting = true;
                    continue;
                }
                if header.buckets == 0 || search.searched_runs.contains(&generation) {
                    continue;
                }
                match store.read(lane, header.first_bucket() + header.bucket_of(id_hash)) {
                    Read::Pending => {
                        waiting = true;
                        continue;
                    }
                    Read::Ready(bucket) => {
                        search.found.extend(run.layout.entries_of(&bucket).filter(matches))
                    }
                    Read::End => {}
                }
                search.searched_runs.insert(generation);
                // Every message might have this id, so hold one run's share at a time.
                if let Some(entry) = search.found.pop() {
                    return Poll::Ready(Some(entry.due()));
                }
            }
            if waiting {
                return Poll::Pending;
            }
            search.found.extend(self.table.entries.iter().copied().filter(matches));
            search.finished = true;
        }
        Poll::Ready(search.found.pop().map(Entry::due))
    }

    /// The next entry in due order. `Pending` is as for [`Schedule::find`].
    pub fn list(&self, listing: &mut Listing, store: &mut Store) -> Poll<Option<Due>> {
        let after = listing.last.map_or(Bound::Unbounded, Bound::Excluded);
        let mut next = self.table.entries.range((after, Bound::Unbounded)).next().copied();
        let mut waiting = self.table.is_loading();
        for (&generation, run) in &self.runs {
            if !run.layout.is_open() {
                waiting = true;
                continue;
            }
            let (reader, high) =
                listing.readers.entry(generation).or_insert_with(|| (run.head.clone(), u64::MAX));
            if run.layout.seek(reader, high, listing.last, store).is_pending() {
                waiting = true;
                continue;
            }
            let first = loop {
                run.layout.fill(reader, 1, store);
                match reader.entries.front().copied() {
                    Some(entry) if Some(entry) <= listing.last => _ = reader.entries.pop_front(),
                    first => break first,
                }
            };
            waiting |= first.is_none() && !run.layout.is_read_through(reader);
            next = next.into_iter().chain(first).min();
        }
        if waiting {
            return Poll::Pending;
        }
        listing.last = next.or(listing.last);
        Poll::Ready(next.map(Entry::due))
    }
}
