//! One store whose jobs are done at once.

use std::ops::Range;
use std::sync::Arc;

use super::model::Item;
use super::{key, message};
use crate::message::Span;
use crate::store::{self, Disk, Entry, Lane, MemoryDisk, Options, Read, Store};

pub struct Rig {
    pub disk: Arc<MemoryDisk>,
    pub store: Store,
    pub now_ms: u64,
}

impl Rig {
    pub fn new(options: Options) -> Self {
        Self::open(Arc::new(MemoryDisk::new(1)), options)
    }

    pub fn open(disk: Arc<MemoryDisk>, options: Options) -> Self {
        let recovered = store::open(disk.clone(), 1, &|_| true, options).unwrap().remove(0);
        Self { disk, store: Store::new(recovered), now_ms: 0 }
    }

    /// After a power cut. Gives the lanes in the order of their queues.
    pub fn restart(&mut self) -> Vec<Lane> {
        self.disk.crash();
        *self = Self::open(self.disk.clone(), *self.store.options());
        self.store.take_recovered().into_iter().map(|(_, lane)| lane).collect()
    }

    pub fn lane(&mut self, queue: u64) -> Lane {
        self.store.open_lane(key(queue), true)
    }

    pub fn run_jobs(&mut self) {
        while let Some(job) = self.store.next_job() {
            self.store.complete(job.run(&*self.disk));
        }
        assert_eq!(self.store.failure(), None);
    }

    /// Ends the turn, and makes those that the store asks for within the time.
    pub fn pass(&mut self, duration_ms: u64) {
        let (end_ms, mut next) = (self.now_ms + duration_ms, Some(self.now_ms));
        while let Some(due_ms) = next.filter(|&due_ms| due_ms <= end_ms) {
            self.now_ms = self.now_ms.max(due_ms);
            self.store.end_turn(self.now_ms);
            self.run_jobs();
            next = self.store.next_deadline();
        }
        self.now_ms = end_ms;
    }

    pub fn close(&mut self) {
        self.store.begin_close();
        self.run_jobs();
        assert!(self.store.is_closed());
    }

    /// Each message's number is its position.
    pub fn append(&mut self, lane: Lane, count: u64, length: usize, durable: bool) {
        for _ in 0..count {
            let number = self.store.end(lane);
            self.store.append(lane, &message(number, length), number, durable);
            if number % 4 == 3 {
                self.pass(0);
            }
        }
        self.pass(0);
    }

    pub fn wait_for(&mut self, read: impl Fn(&mut Store) -> Read) -> Option<Entry> {
        loop {
            match read(&mut self.store) {
                Read::Ready(entry) => {
                    assert_eq!(Item::of(&entry).number, entry.position);
                    return Some(entry);
                }
                Read::Pending => self.pass(0),
                Read::End => return None,
            }
        }
    }

    pub fn take_all(&mut self, lane: Lane) -> Vec<u64> {
        std::iter::from_fn(|| self.wait_for(|store| store.take(lane))).map(|entry| entry.position).collect()
    }

    pub fn settle(&mut self, lane: Lane, positions: Range<u64>, length: u64, durable: bool) {
        let count = positions.end - positions.start;
        self.store.settle(
            lane,
            Span { first: positions.start, count: count as u32, body_bytes: count * length, durable },
        );
    }

    pub fn files(&self, ending: &str) -> Vec<String> {
        self.disk.list().unwrap().into_iter().filter(|name| name.ends_with(ending)).collect()
    }

    pub fn bytes_in(&self, ending: &str) -> u64 {
        self.files(ending).iter().map(|name| self.disk.length(name).unwrap()).sum()
    }
}
