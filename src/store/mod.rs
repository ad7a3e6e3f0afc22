//! Lanes of messages, in memory and on disk.

mod disk;
mod error;
mod folder;
mod types;

use std::collections::VecDeque;
use std::sync::Arc;

pub use disk::{Disk, Faults, FileDisk, MemoryDisk, SharedDisk};
pub use error::StoreError;
pub use folder::DataFolder;
pub use types::{Entry, Lane, LaneKey, Options, Read, Tally};

use crate::message::{Block, Message, QueueId, Span};

pub struct Recovered(Options);
pub struct Job(u64);
pub struct Completion(u64);

impl Job {
    pub fn run(self, _disk: &dyn Disk) -> Completion {
        Completion(self.0)
    }
}

pub fn open(
    _disk: Arc<dyn Disk>,
    shard_count: u16,
    _is_live: &dyn Fn(QueueId) -> bool,
    options: Options,
) -> Result<Vec<Recovered>, StoreError> {
    Ok((0..shard_count).map(|_| Recovered(options)).collect())
}

#[derive(Default)]
struct Log {
    base: u64,
    slots: VecDeque<Option<Entry>>,
    cursor: u64,
    ahead: Tally,
}

/// For now it keeps everything in memory.
pub struct Store {
    options: Options,
    lanes: slab::Slab<Log>,
    ticket: u64,
    sent: u64,
    synced: u64,
    job: Option<Job>,
    closing: bool,
}

impl Store {
    pub fn new(recovered: Recovered) -> Self {
        let lanes = slab::Slab::new();
        Self { options: recovered.0, lanes, ticket: 0, sent: 0, synced: 0, job: None, closing: false }
    }
    pub fn open_lane(&mut self, _key: LaneKey, _stored: bool) -> Lane {
        Lane(self.lanes.insert(Log::default()) as u32)
    }
    pub fn remove_lane(&mut self, lane: Lane) {
        self.lanes.remove(lane.0 as usize);
    }
    pub fn take_recovered(&mut self) -> Vec<(LaneKey, Lane)> {
        Vec::new()
    }
    pub fn append(&mut self, lane: Lane, message: &Message, stamp_ms: u64, durable: bool) -> u64 {
        let position = self.end(lane);
        let log = &mut self.lanes[lane.0 as usize];
        log.ahead += Tally { count: 1, body_bytes: message.body_len() as u64 };
        log.slots.push_back(Some(Entry { position, stamp_ms, durable, message: message.clone() }));
        if durable {
            self.ticket = self.sent + 1;
        }
        position
    }
    pub fn front(&mut self, lane: Lane) -> Read {
        self.scan(lane, self.cursor(lane))
    }
    pub fn take(&mut self, lane: Lane) -> Read {
        let read = self.front(lane);
        if let Read::Ready(entry) = &read {
            let log = &mut self.lanes[lane.0 as usize];
            log.cursor = entry.position + 1;
            log.ahead -= Tally { count: 1, body_bytes: entry.message.body_len() as u64 };
        }
        read
    }
    pub fn read(&mut self, lane: Lane, position: u64) -> Read {
        let log = &self.lanes[lane.0 as usize];
        let slot = position.checked_sub(log.base).and_then(|index| log.slots.get(index as usize));
        slot.cloned().flatten().map_or(Read::End, Read::Ready)
    }
    pub fn scan(&mut self, lane: Lane, from: u64) -> Read {
        let log = &self.lanes[lane.0 as usize];
        let skipped = (from.saturating_sub(log.base) as usize).min(log.slots.len());
        log.slots.range(skipped..).flatten().next().cloned().map_or(Read::End, Read::Ready)
    }
    pub fn next_woken(&mut self) -> Option<LaneKey> {
        None
    }
    pub fn cursor(&self, lane: Lane) -> u64 {
        self.lanes[lane.0 as usize].cursor
    }
    pub fn end(&self, lane: Lane) -> u64 {
        let log = &self.lanes[lane.0 as usize];
        log.base + log.slots.len() as u64
    }
    pub fn ahead(&self, lane: Lane) -> Tally {
        self.lanes[lane.0 as usize].ahead
    }
    pub fn delivered_before(&self, _lane: Lane) -> u64 {
        0
    }
    pub fn settle(&mut self, lane: Lane, span: Span) {
        let log = &mut self.lanes[lane.0 as usize];
        if span.first >= log.cursor {
            log.ahead -= Tally { count: span.count.into(), body_bytes: span.body_bytes };
        }
        span.positions().for_each(|position| log.slots[(position - log.base) as usize] = None);
        while let Some(None) = log.slots.front() {
            log.slots.pop_front();
            log.base += 1;
        }
    }
    pub fn purge(&mut self, lane: Lane) {
        let log = &mut self.lanes[lane.0 as usize];
        log.slots.range_mut(log.cursor.saturating_sub(log.base) as usize..).for_each(|slot| *slot = None);
        log.ahead = Tally::default();
    }
    pub fn ticket(&self) -> u64 {
        self.ticket
    }
    pub fn synced(&self) -> u64 {
        self.synced
    }
    pub fn request_sync(&mut self) {}
    pub fn options(&self) -> &Options {
        &self.options
    }
    pub fn end_turn(&mut self, _now_ms: u64) {
        if self.ticket > self.sent {
            self.sent = self.ticket;
            self.job = Some(Job(self.sent));
        }
    }
    pub fn next_deadline(&self) -> Option<u64> {
        None
    }
    pub fn is_congested(&self) -> bool {
        Block::held_bytes() > self.options.memory_bytes * 16
    }
    pub fn failure(&self) -> Option<&str> {
        None
    }
    pub fn next_job(&mut self) -> Option<Job> {
        self.job.take()
    }
    pub fn complete(&mut self, completion: Completion) {
        self.synced = self.synced.max(completion.0);
    }
    pub fn begin_close(&mut self) {
        self.closing = true;
    }
    pub fn is_closed(&self) -> bool {
        self.closing
    }
}
