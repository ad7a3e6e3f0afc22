//! The operations on a lane.

use std::ops::{Index, IndexMut, Range};

use slab::Slab;

use super::journal::fact::{Fact, Summary};
use super::reading::Page;
use super::segment::{Pass, record_bytes};
use super::shelf::Shelf;
use super::window::{Slot, Window};
use super::{Entry, Lane, LaneKey, Lent, Read, Store, Tally};
use crate::message::{Message, Span};

pub(super) const DURABLE: usize = 1;

#[derive(Default)]
pub(super) struct Log {
    pub key: LaneKey,
    serial: u32,
    is_stored: bool,
    /// It is in the list of large windows.
    pub is_large: bool,
    /// The oldest journal file that may state its end; 0 if the journal never heard of it.
    pub end_in: u32,
    pub end: u64,
    pub cursor: u64,
    /// Nothing is live from the cursor up to here.
    next: u64,
    /// The positions below this are on the shelf, and the others in the window.
    pub shelf_end: u64,
    pub delivered_before: u64,
    /// The transient and the durable.
    pub ahead: [Tally; 2],
    pub window: Window,
    pub shelf: Option<Box<Shelf>>,
}

impl Log {
    pub fn shelf(&mut self) -> &mut Shelf {
        self.shelf.get_or_insert_default()
    }

    /// Those ahead of the cursor and of a stream's foremost reader.
    pub fn unread_segments(&self) -> usize {
        let Some(shelf) = &self.shelf else { return 0 };
        let foremost = shelf.pages.iter().map(Page::end).fold(self.cursor, u64::max);
        shelf.segments.len() - shelf.index_from(foremost)
    }

    pub fn shelved_bytes(&self) -> u64 {
        self.shelf.as_ref().map_or(0, |shelf| shelf.durable.body_bytes)
    }

    #[inline]
    fn pass(&mut self, position: u64, durable: bool, body_bytes: u32) {
        (self.cursor, self.next) = (position + 1, position + 1);
        self.ahead[usize::from(durable)] -= Tally::one(body_bytes);
    }
}

#[derive(Default)]
pub(super) struct Lanes {
    logs: Slab<Log>,
    last_serial: u32,
}

impl Lanes {
    pub fn count(&self) -> usize {
        self.logs.len()
    }

    /// Every lane's index is below this.
    pub fn index_limit(&self) -> usize {
        self.logs.capacity()
    }

    pub fn at(&self, index: usize) -> Option<Lane> {
        Some(Lane { index: index as u32, serial: self.logs.get(index)?.serial })
    }

    /// `None` if the lane was removed.
    pub fn get(&mut self, lane: Lane) -> Option<&mut Log> {
        self.logs.get_mut(lane.index as usize).filter(|log| log.serial == lane.serial)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Log> {
        self.logs.iter().map(|(_, log)| log)
    }
}

impl Index<Lane> for Lanes {
    type Output = Log;

    #[inline]
    fn index(&self, lane: Lane) -> &Log {
        let log = &self.logs[lane.index as usize];
        debug_assert_eq!(log.serial, lane.serial, "the lane was removed");
        log
    }
}

impl IndexMut<Lane> for Lanes {
    #[inline]
    fn index_mut(&mut self, lane: Lane) -> &mut Log {
        let log = &mut self.logs[lane.index as usize];
        debug_assert_eq!(log.serial, lane.serial, "the lane was removed");
        log
    }
}

impl Store {
    /// An empty lane, whose key no open lane has. Unless it is `stored`, all its messages are transient.
    pub fn open_lane(&mut self, key: LaneKey, stored: bool) -> Lane {
        let serial = self.lanes.last_serial.wrapping_add(1);
        self.lanes.last_serial = serial;
        let index = self.lanes.logs.insert(Log { key, serial, is_stored: stored, ..Log::default() });
        Lane { index: index as u32, serial }
    }

    pub fn remove_lane(&mut self, lane: Lane) {
        let mut log = self.lanes.logs.remove(lane.index as usize);
        log.window.clear(&mut self.memory.usage);
        let mut sequence = 0;
        if log.end_in != 0 {
            sequence = self.journal.state(log.key, Fact::Removed, &[]);
            self.ticket = sequence;
            self.journal.hurry();
        }
        if let Some(mut shelf) = log.shelf {
            self.reading.drop_pages(&mut shelf, &(0..u64::MAX));
            self.garbage.add_segments(log.key, shelf.segments, sequence);
        }
    }

    /// The lanes that survived the last stop, in the order of their keys.
    pub fn take_recovered(&mut self) -> Vec<(LaneKey, Lane)> {
        std::mem::take(&mut self.recovered)
    }

    /// Gives the message's position.
    #[inline(always)]
    pub fn append(&mut self, lane: Lane, message: &Message, stamp_ms: u64, durable: bool) -> u64 {
        let log = &self.lanes[lane];
        let position = log.end;
        let stated_in =
            if durable && log.is_stored { self.journal_message(lane, message, stamp_ms) } else { 0 };
        // A message from a segment would keep a mapping, and with it a removed file's room.
        let kept = if message.block().heap_bytes() == 0 { copy_of(message) } else { message.clone() };
        let body_bytes = message.body_len() as u32;
        self.keep(lane, Slot { position, stamp_ms, message: Some(kept), body_bytes, stated_in });
        position
    }

    #[inline(always)]
    pub(super) fn keep(&mut self, lane: Lane, slot: Slot) {
        let log = &mut self.lanes[lane];
        log.end = slot.position + 1;
        log.ahead[usize::from(slot.is_durable())] += Tally::one(slot.body_bytes);
        log.window.push(slot, &mut self.memory.usage);
        if !log.is_large && log.window.bytes() >= self.options.large_window_bytes() {
            log.is_large = true;
            self.memory.large.push(lane);
        }
    }

    fn journal_message(&mut self, lane: Lane, message: &Message, stamp_ms: u64) -> u32 {
        let log = &mut self.lanes[lane];
        let position = log.end;
        self.ticket = if self.last_journaled.as_ref().is_some_and(|last| last.is_same(message)) {
            self.journal.state(log.key, Fact::SameMessage { position, stamp_ms }, &[])
        } else {
            self.last_journaled = Some(message.clone());
            self.journal.state(log.key, Fact::Message { position, stamp_ms }, message.as_bytes())
        };
        self.journal.hurry();
        log.end_in = self.journal.files.current();
        log.end_in
    }

    /// The first live message at or after the cursor.
    #[inline]
    pub fn front(&mut self, lane: Lane) -> Read {
        let log = &mut self.lanes[lane];
        if log.next < log.shelf_end {
            match log.shelf.as_ref().and_then(|shelf| shelf.first_from(log.next)) {
                Some(position) => {
                    log.next = position;
                    return self.read_in_order(lane, position, Pass::Last);
                }
                None => log.next = log.shelf_end,
            }
        }
        let slot = log.window.first_from(log.next);
        log.next = slot.map_or(log.end, |slot| slot.position);
        slot.map_or(Read::End, |slot| Read::Ready(slot.entry()))
    }

    /// As [`Store::front`], and moves the cursor past it.
    pub fn take(&mut self, lane: Lane) -> Read {
        if self.lanes[lane].next < self.lanes[lane].shelf_end {
            return self.take_shelved(lane);
        }
        if let Some(Lent { position, stamp_ms, durable, message, .. }) = self.lend(lane, |_| true) {
            return Read::Ready(Entry { position, stamp_ms, durable, message: message.clone() });
        }
        let log = &mut self.lanes[lane];
        log.next = log.end;
        Read::End
    }

    /// As [`Store::take`], but only if the message is in the window and `is_wanted`.
    #[inline(always)]
    pub fn lend(&mut self, lane: Lane, is_wanted: impl FnOnce(&Lent) -> bool) -> Option<Lent<'_>> {
        let log = &mut self.lanes[lane];
        let slot = log.window.first_from(log.next).filter(|_| log.next >= log.shelf_end)?;
        let (position, stamp_ms, body_bytes) = (slot.position, slot.stamp_ms, slot.body_bytes);
        let lent =
            Lent { position, stamp_ms, durable: slot.is_durable(), body_bytes, message: slot.message() };
        if !is_wanted(&lent) {
            return None;
        }
        (log.cursor, log.next) = (position + 1, position + 1);
        log.ahead[usize::from(lent.durable)] -= Tally::one(body_bytes);
        self.memory.was_taken_from = true;
        Some(lent)
    }

    fn take_shelved(&mut self, lane: Lane) -> Read {
        let read = self.front(lane);
        if let Read::Ready(entry) = &read {
            let log = &mut self.lanes[lane];
            log.pass(entry.position, entry.durable, entry.message.body_len() as u32);
            self.reading.drop_page_ending(log.shelf(), entry.position + 1);
            self.memory.was_taken_from = true;
        }
        read
    }

    /// Exactly that message; `End` if it is settled. Any number of these may be pending.
    #[inline]
    pub fn read(&mut self, lane: Lane, position: u64) -> Read {
        let log = &self.lanes[lane];
        if position < log.shelf_end {
            return self.read_alone(lane, position);
        }
        log.window.get(position).map_or(Read::End, |slot| Read::Ready(slot.entry()))
    }

    /// The first live message at or after `from`, for a reader that goes on from there.
    #[inline]
    pub fn scan(&mut self, lane: Lane, from: u64) -> Read {
        let log = &mut self.lanes[lane];
        if from < log.shelf_end
            && let Some(position) = log.shelf().first_from(from)
        {
            return self.read_in_order(lane, position, Pass::Other);
        }
        log.window.first_from(from).map_or(Read::End, |slot| Read::Ready(slot.entry()))
    }

    /// The position after `count` live messages from `from` on, and `count`, which is not zero.
    /// If there are fewer, the lane's end and their number. It reads nothing from disk.
    pub fn skip(&self, lane: Lane, from: u64, count: u64) -> (u64, u64) {
        let (log, mut left) = (&self.lanes[lane], count);
        for segment in log.shelf.iter().flat_map(|shelf| shelf.segments.range(shelf.index_from(from)..)) {
            let live_before = |end| segment.live.iter().map(|live| live.count_within(from..end)).sum::<u64>();
            let (mut low, mut high) = (from, segment.layout.end);
            if live_before(high) < left {
                left -= live_before(high);
                continue;
            }
            while low + 1 < high {
                let middle = low.midpoint(high);
                if live_before(middle) < left { low = middle } else { high = middle }
            }
            return (high, count);
        }
        match log.window.skip(from, left) {
            Ok(position) => (position, count),
            Err(found) => (log.end, count - left + found),
        }
    }

    /// The position of the first live message at or after `from`. It reads nothing.
    #[inline]
    pub fn first_live(&self, lane: Lane, from: u64) -> Option<u64> {
        let log = &self.lanes[lane];
        let shelved =
            log.shelf.as_ref().filter(|_| from < log.shelf_end).and_then(|shelf| shelf.first_from(from));
        shelved.or_else(|| Some(log.window.first_from(from)?.position))
    }

    #[inline]
    pub fn cursor(&self, lane: Lane) -> u64 {
        self.lanes[lane].cursor
    }

    /// The next position.
    #[inline]
    pub fn end(&self, lane: Lane) -> u64 {
        self.lanes[lane].end
    }

    /// The live messages at or after the cursor.
    #[inline]
    pub fn ahead(&self, lane: Lane) -> Tally {
        let [mut all, durable] = self.lanes[lane].ahead;
        all += durable;
        all
    }

    /// The positions below this may have been delivered before the last stop.
    #[inline]
    pub fn delivered_before(&self, lane: Lane) -> u64 {
        self.lanes[lane].delivered_before
    }

    /// All of the span must be live and on one side of the cursor.
    #[inline]
    pub fn settle(&mut self, lane: Lane, span: Span) {
        let log = &mut self.lanes[lane];
        let kind = usize::from(span.durable && log.is_stored);
        let mut gone = log.window.remove(span.positions(), &mut self.memory.usage, |_| {})[kind];
        if span.first < log.shelf_end {
            let mut rest = Tally { count: span.count.into(), body_bytes: span.body_bytes };
            rest -= gone;
            gone += self.unshelve(lane, span.positions(), kind, rest);
        }
        let log = &mut self.lanes[lane];
        if span.first >= log.cursor {
            log.ahead[kind] -= gone;
        }
        if kind == DURABLE {
            self.ticket = self.journal_settled(lane, span.positions());
        }
    }

    /// Settles everything at or after the cursor.
    pub fn purge(&mut self, lane: Lane) {
        let log = &mut self.lanes[lane];
        let (range, ahead) = (log.cursor..log.end, std::mem::take(&mut log.ahead));
        let in_window = log.window.remove(range.clone(), &mut self.memory.usage, |_| {});
        if range.start < log.shelf_end {
            for (kind, mut rest) in ahead.into_iter().enumerate() {
                rest -= in_window[kind];
                self.unshelve(lane, range.clone(), kind, rest);
            }
        }
        if ahead[DURABLE].count > 0 {
            self.ticket = self.journal_settled(lane, range);
            self.journal.hurry();
        }
    }

    /// Takes one kind of message in a range off the shelf. `expected` gives their sizes.
    pub(super) fn unshelve(&mut self, lane: Lane, range: Range<u64>, kind: usize, expected: Tally) -> Tally {
        let mut count = 0;
        for index in self.lanes[lane].shelf().overlapping(&range).rev() {
            let segment = &mut self.lanes[lane].shelf().segments[index];
            let removed = expected.share(segment.live[kind].remove(range.clone()));
            segment.dead_bytes += record_bytes(removed);
            count += removed.count;
            self.review_segment(lane, index);
        }
        let gone = expected.share(count);
        if kind == DURABLE {
            self.lanes[lane].shelf().durable -= gone;
        }
        gone
    }

    pub(super) fn journal_settled(&mut self, lane: Lane, range: Range<u64>) -> u64 {
        let log = &self.lanes[lane];
        let fact = Fact::Settled { first: range.start, end: range.end, shelved_bytes: log.shelved_bytes() };
        self.journal.state(log.key, fact, &[])
    }

    /// The segment's file must be synced, if it has durable messages.
    pub(super) fn journal_segment(&mut self, lane: Lane, index: usize) {
        let log = &mut self.lanes[lane];
        let (key, shelved_bytes) = (log.key, log.shelved_bytes());
        let segment = &mut log.shelf().segments[index];
        if segment.live[DURABLE].count() > 0 {
            let (layout, [transient, live]) = (segment.layout.clone(), &segment.live);
            let live_bytes = u64::from(layout.length).saturating_sub(segment.dead_bytes);
            let dead_bytes = segment.dead_bytes + live_bytes * transient.count() / segment.live_count();
            let summary = Box::new(Summary { layout, live: live.clone(), dead_bytes });
            self.journal.state(key, Fact::Segment { summary, shelved_bytes }, &[]);
            segment.stated_in = self.journal.files.current();
        }
    }
}

#[cold]
fn copy_of(message: &Message) -> Message {
    Message::from_flat(message.as_bytes().to_vec())
}
