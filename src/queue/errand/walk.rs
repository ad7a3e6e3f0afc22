//! Goes through a queue's waiting messages without taking them: as they stand, or as they fall due.

use std::collections::{BTreeSet, VecDeque};
use std::task::{Poll, ready};

use super::Cursor;
use crate::queue::Queue;
use crate::queue::schedule::{Due, Listing, Search, hash_id};
use crate::store::{Entry, Read, Store};

/// How many scattered delays are read from disk at once, if they fit the store's cache.
const READ_AHEAD: usize = 64;
/// The next deadline is the least of every run's, so it costs as much as several messages.
const LISTING_UNITS: usize = 8;
/// How many of the delays with one id are held at a time. Any more take another search.
const FOUND_MAX: usize = 1 << 16;

/// A delay's deadline and position, which is the order of the schedule. A delayed exchange has one lane.
type Place = (u64, u64);

pub(super) struct Walk {
    cursor: Cursor,
    by_due: Option<ByDue>,
}

struct ByDue {
    source: Source,
    /// From the source, and yet to be read.
    next: VecDeque<Place>,
}

enum Source {
    Listing(Listing),
    Search { id_hash: u64, search: Search, found: BTreeSet<Place> },
    Spent,
}

impl Queue {
    pub(super) fn first_cursor(&self, store: &Store) -> Cursor {
        let mut lanes: Vec<_> =
            self.backlog.lanes().map(|(number, lane)| (number, 0..store.end(lane))).collect();
        lanes.reverse();
        Cursor { queue: self.id().0, total: self.backlog.ready().count, index: 0, lanes, last_due: None }
    }

    /// Passes over messages without reading them.
    pub(super) fn skip(&self, cursor: &mut Cursor, mut count: u64, store: &Store) {
        while count > 0
            && let Some((number, positions)) = cursor.lanes.last_mut()
        {
            let (next, skipped) = self.backlog.skip(*number, positions.start, count, store);
            (positions.start, cursor.index) = (next, cursor.index.saturating_add(skipped));
            count -= skipped;
            if count > 0 {
                cursor.lanes.pop();
            }
        }
    }
}

impl Walk {
    pub fn new(cursor: Cursor, by_due: bool, message_id: Option<&str>) -> Self {
        let source = || match message_id {
            Some(id) => Source::search(hash_id(id.as_bytes())),
            None => Source::Listing(cursor.last_due.map_or_else(Listing::default, |(due_ms, position)| {
                Listing::after(Due { due_ms, lane: 0, position })
            })),
        };
        Self { by_due: by_due.then(|| ByDue { source: source(), next: VecDeque::new() }), cursor }
    }

    pub fn cursor(&self) -> &Cursor {
        &self.cursor
    }

    /// How many messages came before the front one.
    pub fn index(&self) -> u64 {
        self.cursor.index
    }

    /// The next message and its lane. `Pending` is for the disk, unless the budget is used up.
    pub fn front(
        &mut self,
        queue: &Queue,
        budget: &mut usize,
        store: &mut Store,
    ) -> Poll<Option<(u8, Entry)>> {
        if let Some(by_due) = &mut self.by_due {
            return by_due.front(&mut self.cursor, queue, budget, store).map(|entry| Some((0, entry?)));
        }
        while let Some((number, positions)) = self.cursor.lanes.last() {
            match queue.backlog.scan(*number, positions.start, store) {
                Read::Ready(entry) if entry.position < positions.end => {
                    return Poll::Ready(Some((*number, entry)));
                }
                Read::Pending => return Poll::Pending,
                _ => self.cursor.lanes.pop(),
            };
        }
        Poll::Ready(None)
    }

    /// Moves past the front message, or past all of its lane.
    pub fn pass(&mut self, position: u64, whole_lane: bool) {
        self.cursor.index = self.cursor.index.saturating_add(1);
        if let Some(by_due) = &mut self.by_due {
            self.cursor.last_due = by_due.next.pop_front();
        } else if let Some((_, positions)) = self.cursor.lanes.last_mut() {
            positions.start = if whole_lane { positions.end } else { position + 1 };
        }
    }
}

impl Source {
    fn search(id_hash: u64) -> Self {
        Self::Search { id_hash, search: Search::new(id_hash), found: BTreeSet::new() }
    }
}

impl ByDue {
    fn front(
        &mut self,
        cursor: &mut Cursor,
        queue: &Queue,
        budget: &mut usize,
        store: &mut Store,
    ) -> Poll<Option<Entry>> {
        let end = cursor.lanes.first().map_or(0, |(_, positions)| positions.end);
        let read = |position, store: &mut Store| match queue.backlog.lane(0) {
            Some(lane) if position < end && queue.backlog.is_ready(0, position, store) => {
                store.read(lane, position)
            }
            _ => Read::End,
        };
        while *budget > 0 {
            let Some(&(_, position)) = self.next.front() else {
                if matches!(self.source, Source::Spent) {
                    return Poll::Ready(None);
                }
                if self.refill(cursor.last_due, queue, budget, store).is_pending() && self.next.is_empty() {
                    break;
                }
                continue;
            };
            match read(position, store) {
                Read::Ready(entry) => return Poll::Ready(Some(entry)),
                Read::Pending => {
                    let room = store.room_for_reads(queue.backlog.ready()).min(READ_AHEAD);
                    self.next.iter().take(room).for_each(|&(_, later)| drop(read(later, store)));
                    break;
                }
                // It was cancelled or released, or came later.
                Read::End => cursor.last_due = self.next.pop_front(),
            }
            *budget -= 1;
        }
        Poll::Pending
    }

    fn refill(
        &mut self,
        last: Option<Place>,
        queue: &Queue,
        budget: &mut usize,
        store: &mut Store,
    ) -> Poll<()> {
        let Some(deadlines) = &queue.deadlines else {
            self.source = Source::Spent;
            return Poll::Ready(());
        };
        let place = |due: &Due| (due.due_ms, due.position);
        // These have left the schedule, and wait for room to depart.
        let overdue = deadlines.due.iter().map(place).filter(|&place| Some(place) > last);
        match &mut self.source {
            Source::Listing(listing) => {
                self.next.extend(overdue);
                while self.next.len() < READ_AHEAD && *budget > 0 {
                    *budget = budget.saturating_sub(LISTING_UNITS);
                    let Some(due) = ready!(deadlines.schedule.list(listing, store)) else {
                        self.source = Source::Spent;
                        break;
                    };
                    if Some(place(&due)) > self.next.back().copied().or(last) {
                        self.next.push_back(place(&due));
                    }
                }
            }
            Source::Search { id_hash, search, found } => {
                while let Some(due) = ready!(deadlines.schedule.find(search, store)) {
                    if Some(place(&due)) > last && found.insert(place(&due)) && found.len() > FOUND_MAX {
                        found.pop_last();
                    }
                    *budget = budget.saturating_sub(1);
                    if *budget == 0 {
                        return Poll::Pending;
                    }
                }
                let is_all = found.len() < FOUND_MAX;
                found.extend(overdue);
                self.next.extend(found.iter());
                self.source = if is_all { Source::Spent } else { Source::search(*id_hash) };
            }
            Source::Spent => {}
        }
        Poll::Ready(())
    }
}
