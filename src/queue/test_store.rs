//! A store on a disk in memory, for the tests of a queue's parts.

use std::sync::Arc;

use crate::message::QueueId;
use crate::store::{self, Lane, LaneKey, MemoryDisk, Options, Read, Store};

pub const QUEUE: QueueId = QueueId(1);

pub struct TestStore {
    pub store: Store,
    pub disk: Arc<MemoryDisk>,
    options: Options,
    now_ms: u64,
}

fn open(disk: &Arc<MemoryDisk>, options: Options) -> Store {
    Store::new(store::open(disk.clone(), 1, &|_| true, options).unwrap().remove(0))
}

impl TestStore {
    pub fn new(seed: u64, options: Options) -> Self {
        let disk = Arc::new(MemoryDisk::new(seed));
        Self { store: open(&disk, options), disk, options, now_ms: 0 }
    }

    /// Ends the turn and runs the jobs that it gives. True if there were any.
    pub fn turn(&mut self) -> bool {
        self.now_ms += 1;
        self.store.end_turn(self.now_ms);
        let mut had_jobs = false;
        while let Some(job) = self.store.next_job() {
            had_jobs = true;
            self.store.complete(job.run(&*self.disk));
        }
        while self.store.next_woken().is_some() {}
        had_jobs
    }

    pub fn flush(&mut self) {
        self.store.request_sync();
        self.turn();
        while self.store.synced() < self.store.ticket() {
            self.turn();
        }
    }

    /// Cuts the power and starts again.
    pub fn crash(&mut self) -> Vec<(LaneKey, Lane)> {
        self.disk.crash();
        self.store = open(&self.disk, self.options);
        self.store.take_recovered()
    }

    /// The lane's number, the stamp and the body of the one record that a restart finds.
    pub fn only_record(&mut self) -> (u32, u64, Vec<u8>) {
        self.flush();
        let [(key, lane)] = self.crash()[..] else { panic!("one lane") };
        let Read::Ready(entry) = self.store.take(lane) else { panic!("a record in memory") };
        assert_eq!(self.store.ahead(lane).count, 0);
        (key.number, entry.stamp_ms, entry.message.view().body.to_vec())
    }
}
