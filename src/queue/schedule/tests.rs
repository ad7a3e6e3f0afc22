use std::task::Poll;

use fastrand::Rng;

use super::*;
use crate::queue::test_store::{QUEUE, TestStore};
use crate::store::Options;

/// Sorts as the schedule does.
type Key = (u64, u64, u8);

fn key(due: Due) -> Key {
    (due.due_ms, due.position, due.lane)
}

fn id_hash(position: u64) -> u64 {
    hash_id(&(position % 50).to_le_bytes())
}

struct Rig {
    bench: TestStore,
    schedule: Schedule,
}

impl Rig {
    fn new(seed: u64) -> Self {
        Self { bench: TestStore::new(seed, Options::small()), schedule: Schedule::new(QUEUE, true) }
    }

    /// True if the schedule is owed another turn.
    fn turn(&mut self) -> bool {
        self.schedule.work(&mut self.bench.store) | self.bench.turn()
    }

    fn rest(&mut self) {
        while self.turn() {}
    }

    fn restart(&mut self) {
        self.schedule.work(&mut self.bench.store);
        self.bench.flush();
        self.schedule = Schedule::recover(QUEUE, true, self.bench.crash());
    }

    fn insert(&mut self, due_ms: u64, position: u64) {
        self.schedule.insert(Due { due_ms, lane: 0, position }, Some(id_hash(position)), true);
    }

    fn pop(&mut self, now_ms: u64) -> Option<Due> {
        self.schedule.pop(now_ms, &mut self.bench.store).or_else(|| {
            self.rest();
            let next_due = self.schedule.next_due();
            let due = self.schedule.pop(now_ms, &mut self.bench.store);
            assert_eq!(due.map(|due| due.due_ms), next_due.filter(|&due_ms| due_ms <= now_ms));
            due
        })
    }

    fn drain(&mut self, now_ms: u64) -> Vec<u64> {
        let positions = std::iter::from_fn(|| self.pop(now_ms).inspect(|&due| self.schedule.done(due)));
        positions.map(|due| due.position).collect()
    }

    fn collect(&mut self, mut next: impl FnMut(&Schedule, &mut Store) -> Poll<Option<Due>>) -> Vec<Key> {
        let mut found = Vec::new();
        loop {
            match next(&self.schedule, &mut self.bench.store) {
                Poll::Ready(Some(due)) => found.push(key(due)),
                Poll::Ready(None) => return found,
                Poll::Pending => assert!(self.turn(), "nothing will wake the query"),
            }
        }
    }

    /// The records that a restart finds.
    fn stored_records(&mut self) -> u64 {
        self.rest();
        self.bench.flush();
        self.bench.crash().into_iter().map(|(_, lane)| self.bench.store.ahead(lane).count).sum()
    }
}

#[test]
fn the_schedule_agrees_with_a_sorted_map_across_crashes() {
    for seed in 0..40 {
        let (mut random, mut rig) = (Rng::with_seed(seed), Rig::new(seed));
        // The values tell whether a message is durable.
        let (mut pending, mut held) = (BTreeMap::<Key, bool>::new(), BTreeMap::<Key, bool>::new());
        let mut stale = BTreeSet::<Key>::new();
        let (mut now_ms, mut position) = (0, 0);
        for _ in 0..250 {
            match random.u8(..100) {
                0..40 => {
                    for _ in 0..random.u8(..20) {
                        let spread = [1, 50, 5000][random.usize(..3)];
                        let due =
                            Due { due_ms: now_ms + random.u64(..spread), lane: random.u8(..2), position };
                        let durable = random.u8(..8) > 0;
                        rig.schedule.insert(due, Some(id_hash(position)), durable);
                        pending.insert(key(due), durable);
                        position += 1;
                    }
                }
                40..60 => {
                    now_ms += random.u64(..60);
                    for _ in 0..random.u8(..40) {
                        let Some(due) = rig.pop(now_ms) else {
                            assert!(pending.keys().all(|key| key.0 > now_ms), "seed {seed}");
                            break;
                        };
                        if stale.contains(&key(due)) {
                            rig.schedule.done(due);
                            continue;
                        }
                        // One that was held in a crash can come back from both its run and the log.
                        if held.contains_key(&key(due)) {
                            continue;
                        }
                        let (first, durable) = pending.pop_first().expect("an entry that was inserted");
                        assert!(key(due) == first && due.due_ms <= now_ms, "seed {seed}");
                        held.insert(first, durable);
                    }
                }
                60..80 => {
                    for ((due_ms, position, lane), _) in held.extract_if(.., |_, _| random.u8(..10) > 0) {
                        rig.schedule.done(Due { due_ms, lane, position });
                        stale.insert((due_ms, position, lane));
                    }
                }
                80..85 => {
                    rig.restart();
                    pending.append(&mut held);
                    pending.retain(|_, durable| *durable);
                }
                85..88 => {
                    let (lane, floor) = (random.u8(..2), random.u64(..=position / 2));
                    rig.schedule.forget_before(lane, floor);
                    for entries in [&mut pending, &mut held] {
                        let forgotten = entries.extract_if(.., |key, _| key.2 == lane && key.1 < floor);
                        stale.extend(forgotten.map(|(key, _)| key));
                    }
                }
                88..94 => {
                    let mut listing = Listing::default();
                    let mut listed = rig.collect(|schedule, store| schedule.list(&mut listing, store));
                    listed.retain(|key| !stale.contains(key) && !held.contains_key(key));
                    assert!(listed.iter().eq(pending.keys()), "seed {seed}");
                }
                94..99 => {
                    let wanted = id_hash(random.u64(..));
                    let mut search = Search::new(wanted);
                    let mut found =
                        BTreeSet::from_iter(rig.collect(|schedule, store| schedule.find(&mut search, store)));
                    found.retain(|key| !stale.contains(key) && !held.contains_key(key));
                    assert!(
                        found.iter().eq(pending.keys().filter(|key| id_hash(key.1) == wanted)),
                        "seed {seed}"
                    );
                }
                _ => {
                    rig.schedule.clear(&mut rig.bench.store);
                    (pending, held, stale) = Default::default();
                }
            }
            if random.bool() {
                rig.turn();
            }
        }
    }
}

#[test]
fn memory_holds_few_of_many_entries_and_the_disk_none_once_they_are_done() {
    let mut rig = Rig::new(0);
    for position in 0..3000 {
        rig.insert(3000 - position, position);
        rig.turn();
    }
    rig.rest();
    let in_runs: usize = rig.schedule.runs.values().map(|run| run.head.entries.len()).sum();
    assert_eq!(rig.schedule.len(), 3000);
    assert!(rig.schedule.table.entries.len() + in_runs < 600);
    assert!(rig.drain(3000).into_iter().eq((0..3000).rev()));
    assert_eq!(rig.stored_records(), 0);
}

#[test]
fn a_few_distant_deadlines_keep_no_runs() {
    let mut rig = Rig::new(0);
    for position in 0..3000 {
        rig.insert(if position % 100 == 0 { u64::MAX } else { position + 300 }, position);
        rig.drain(position);
    }
    rig.drain(10_000);
    assert_eq!(rig.schedule.len(), 30);
    assert!(rig.schedule.runs.len() < 8, "{} runs", rig.schedule.runs.len());
}

#[test]
fn forgotten_entries_do_not_pile_up() {
    for backlog in [2, 200] {
        let mut rig = Rig::new(0);
        for position in 0..3000 {
            rig.insert(u64::MAX - position, position);
            rig.schedule.forget_before(0, position.saturating_sub(backlog));
            rig.turn();
            assert!(rig.schedule.len() < backlog + 100);
        }
        rig.schedule.forget_before(0, 3000);
        assert_eq!(rig.stored_records(), 0);
    }
}
