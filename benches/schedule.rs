//! The deadline index at full size, on a real disk. Jobs run in line, so times include the disk's.

use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};

use leveret::message::QueueId;
use leveret::queue::schedule::{Due, Schedule, Search, hash_id};
use leveret::store::{self, DataFolder, Disk, Options, Store};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const QUEUE: QueueId = QueueId(1);
const PENDING: u64 = 10_000_000;
const BURST: u64 = 1_000_000;
const DAY_MS: u64 = 86_400_000;
const PER_TURN: u64 = 1000;

struct Rig {
    disk: Arc<dyn Disk>,
    store: Store,
    schedule: Schedule,
    started: Instant,
    work_times: Vec<Duration>,
}

impl Rig {
    fn open(disk: Arc<dyn Disk>) -> Self {
        let mut stores = store::open(disk.clone(), 1, &|_| true, Options::default()).expect("a sound folder");
        let mut store = Store::new(stores.remove(0));
        let schedule = Schedule::recover(QUEUE, true, store.take_recovered());
        let mut rig = Self { disk, store, schedule, started: Instant::now(), work_times: Vec::new() };
        while rig.turn() {}
        rig
    }

    /// True if there is more to do.
    fn turn(&mut self) -> bool {
        let began = Instant::now();
        let mut more = self.schedule.work(&mut self.store);
        self.work_times.push(began.elapsed());
        self.store.end_turn(self.started.elapsed().as_millis() as u64);
        while let Some(job) = self.store.next_job() {
            self.store.complete(job.run(&*self.disk));
            more = true;
        }
        while self.store.next_woken().is_some() {}
        more
    }

    fn fill(&mut self, positions: std::ops::Range<u64>, mut due_ms: impl FnMut() -> u64) {
        for position in positions {
            let due = Due { due_ms: due_ms(), lane: 0, position };
            self.schedule.insert(due, Some(hash_id(&position.to_le_bytes())), true);
            if position % PER_TURN == 0 {
                self.turn();
            }
        }
        while self.turn() {}
    }

    fn pop(&mut self, count: u64, now_ms: u64) {
        for popped in 1..=count {
            let due = loop {
                match self.schedule.pop(now_ms, &mut self.store) {
                    Some(due) => break due,
                    None => self.turn(),
                };
            };
            self.schedule.done(due);
            if popped % PER_TURN == 0 {
                self.turn();
            }
        }
    }

    fn find(&mut self, position: u64) {
        let (mut search, mut found) = (Search::new(hash_id(&position.to_le_bytes())), false);
        loop {
            match self.schedule.find(&mut search, &mut self.store) {
                Poll::Ready(Some(due)) => found |= due.position == position,
                Poll::Ready(None) => return assert!(found),
                Poll::Pending => _ = self.turn(),
            }
        }
    }

    fn report(&mut self, what: &str, began: &mut Instant) {
        let elapsed = began.elapsed();
        let mut times = std::mem::take(&mut self.work_times);
        times.sort_unstable();
        let status = std::fs::read_to_string("/proc/self/status").expect("Linux has it");
        let resident = status.lines().find_map(|line| line.strip_prefix("VmRSS:")).unwrap_or_default().trim();
        let slow_turn = times.get(times.len() * 99 / 100).copied().unwrap_or_default();
        println!(
            "{what:<42} {elapsed:>10.1?}   resident {resident:>9}   p99 of a turn's upkeep {slow_turn:.0?}"
        );
        *began = Instant::now();
    }
}

fn main() {
    let path = tempfile::tempdir().expect("a temporary folder");
    let folder = DataFolder::open(path.path()).expect("a new data folder");
    let (mut rig, mut random, mut began) =
        (Rig::open(folder.disk()), fastrand::Rng::with_seed(1), Instant::now());
    rig.fill(0..PENDING, || random.u64(1..DAY_MS));
    rig.report("insert 10M over a day", &mut began);
    drop(rig);
    let mut rig = Rig::open(folder.disk());
    rig.report("restart without a clean stop", &mut began);
    rig.find(PENDING / 2);
    rig.report("find one by its id", &mut began);
    rig.fill(PENDING..PENDING + BURST, || 0);
    rig.report("insert 1M for one millisecond", &mut began);
    rig.pop(BURST, 0);
    rig.report("pop them", &mut began);
    rig.pop(PENDING, DAY_MS);
    while rig.turn() {}
    rig.report("pop the 10M", &mut began);
}
