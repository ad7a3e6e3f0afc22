//! Random work on several stores, with crashes and a faulty disk, compared with a model.
//!
//! `LEVERET_SEEDS=500..100000 cargo test --lib store::tests::simulation` runs other seeds.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use fastrand::Rng;

use super::model::{Durable, History, Item, Items, ModelLane, Operation};
use super::{key, message};
use crate::message::{QueueId, Span};
use crate::store::{self, Completion, Disk, Faults, Job, LaneKey, MemoryDisk, Options, Read, Store};

struct Shard {
    store: Store,
    lanes: BTreeMap<LaneKey, ModelLane>,
    history: History,
    jobs: Vec<Job>,
    completions: Vec<Completion>,
    /// The lanes that the store has promised to wake.
    waiting: BTreeSet<LaneKey>,
}

impl Shard {
    fn end_turn(&mut self, now_ms: u64) {
        self.store.end_turn(now_ms);
        self.history.end_turn(self.store.ticket());
        self.jobs.extend(std::iter::from_fn(|| self.store.next_job()));
    }

    /// Runs some jobs, and reports some results, in any order.
    fn use_disk(&mut self, disk: &dyn Disk, random: &mut Rng, chance: f64) {
        self.jobs.extend(std::iter::from_fn(|| self.store.next_job()));
        random.shuffle(&mut self.jobs);
        self.completions.extend(self.jobs.extract_if(.., |_| random.f64() < chance).map(|job| job.run(disk)));
        random.shuffle(&mut self.completions);
        self.completions.extract_if(.., |_| random.f64() < chance).for_each(|done| self.store.complete(done));
        self.history.sync(self.store.synced());
        while let Some(key) = self.store.next_woken() {
            self.waiting.remove(&key);
        }
    }

    /// Works, only when the store asks for it, until it has nothing left to do.
    fn rest(&mut self, disk: &dyn Disk, random: &mut Rng, now_ms: &mut u64) {
        self.end_turn(*now_ms);
        for _ in 0..10_000 {
            self.use_disk(disk, random, 1.0);
            let Some(deadline) = self.store.next_deadline() else { return };
            *now_ms = deadline.max(*now_ms);
            self.end_turn(*now_ms);
        }
        panic!("the store does not come to rest");
    }

    fn append(&mut self, keys: &[LaneKey], item: Item) {
        let message = message(item.number, item.length);
        for key in keys {
            let model = self.lanes.get_mut(key).unwrap();
            assert_eq!(self.store.append(model.lane, &message, item.number, item.durable), model.end);
            let item = Item { durable: item.durable && model.is_stored, ..item };
            model.items.insert(model.end, item);
            if item.durable {
                self.history.turn.push((*key, Operation::Append(model.end, item)));
            }
            model.end += 1;
        }
    }

    /// False while it is pending.
    fn compare(&mut self, key: LaneKey, read: Read, expected: Option<(u64, Item)>) -> bool {
        match read {
            Read::Ready(entry) => assert_eq!(Some((entry.position, Item::of(&entry))), expected),
            Read::End => assert_eq!(None, expected),
            Read::Pending => {
                self.waiting.insert(key);
                return false;
            }
        }
        true
    }

    fn take(&mut self, key: LaneKey) {
        let model = &self.lanes[&key];
        let (read, expected) = (self.store.take(model.lane), model.first_from(model.cursor));
        if let (true, Some((position, _))) = (self.compare(key, read, expected), expected) {
            self.lanes.get_mut(&key).unwrap().cursor = position + 1;
        }
    }

    fn settle(&mut self, key: LaneKey, range: Range<u64>) {
        let model = &self.lanes[&key];
        let mut spans: Vec<Span> = Vec::new();
        for (&position, item) in model.items.range(range.clone()) {
            let one = Span::one(position, item.length, item.durable);
            if position == model.cursor || !spans.last_mut().is_some_and(|last| last.absorb(&one)) {
                spans.push(one);
            }
        }
        spans.into_iter().for_each(|span| self.store.settle(model.lane, span));
        self.forget(key, range);
    }

    fn forget(&mut self, key: LaneKey, range: Range<u64>) {
        let gone = self.lanes.get_mut(&key).unwrap().items.extract_if(range, |_, _| true);
        let durable = gone.filter(|(_, item)| item.durable);
        self.history.turn.extend(durable.map(|(position, _)| (key, Operation::Settle(position))));
    }

    fn remove(&mut self, key: LaneKey) {
        self.store.remove_lane(self.lanes.remove(&key).unwrap().lane);
        self.history.turn.push((key, Operation::Remove));
        self.waiting.remove(&key);
    }
}

struct Simulation {
    random: Rng,
    disk: Arc<MemoryDisk>,
    options: Options,
    lasting_faults: Faults,
    shards: Vec<Shard>,
    queues: Range<u64>,
    last_number: u64,
    now_ms: u64,
}

impl Simulation {
    fn run(seed: u64, options: Options, lasting_faults: Faults) {
        let mut random = Rng::with_seed(seed);
        let (disk, queues) = (Arc::new(MemoryDisk::new(seed)), 0..[1, 3, 6, 30][random.usize(..4)]);
        let shards = Vec::new();
        let mut simulation =
            Self { random, disk, options, lasting_faults, shards, queues, last_number: 0, now_ms: 0 };
        simulation.restart(false);
        for _ in 0..6 {
            simulation.work();
            let is_clean = simulation.stop();
            simulation.restart(is_clean);
        }
        simulation.empty();
    }

    fn random_faults(&mut self, most_changes: u64) -> Faults {
        let (random, faults) = (&mut self.random, self.lasting_faults);
        match random.u8(..6) {
            0 => Faults { failure_chance: 3.0 / most_changes as f64, ..faults },
            1 => Faults { capacity_bytes: Some(self.disk.used_bytes() + random.u64(..150_000)), ..faults },
            2 => Faults { changes_until_power_cut: Some(random.u64(..most_changes)), ..faults },
            _ => faults,
        }
    }

    fn work(&mut self) {
        let faults = self.random_faults(400);
        self.disk.set_faults(faults);
        let (appetite, durability, disk_speed) =
            (self.random.f64(), self.random.f64() * 2.0, 0.2 + self.random.f64());
        for _ in 0..self.random.usize(..300) {
            let index = self.random.usize(..self.shards.len());
            for _ in 0..self.random.usize(..6) {
                self.operate(index, appetite, durability);
            }
            self.now_ms += self.random.u64(..60);
            let shard = &mut self.shards[index];
            // A result may arrive in the middle of a turn.
            shard.use_disk(&*self.disk, &mut self.random, 0.1);
            shard.end_turn(self.now_ms);
            shard.use_disk(&*self.disk, &mut self.random, disk_speed);
            if shard.store.failure().is_some() {
                assert!(faults.failure_chance > 0.0 || faults.changes_until_power_cut.is_some());
                return;
            }
        }
    }

    fn operate(&mut self, index: usize, appetite: f64, durability: f64) {
        let (shard_count, random) = (self.shards.len() as u16, &mut self.random);
        let shard = &mut self.shards[index];
        let own =
            self.queues.clone().filter(|&queue| usize::from(QueueId(queue).shard(shard_count)) == index);
        let Some(key) = random.choice(own.collect::<Vec<_>>()).map(key) else { return };
        let model = shard.lanes.entry(key).or_insert_with(|| {
            let is_stored = key.queue.0 % 5 != 4;
            let lane = shard.store.open_lane(key, is_stored);
            ModelLane { lane, is_stored, items: Items::new(), cursor: 0, end: 0, delivered_before: 0 }
        });
        assert_eq!(shard.store.ahead(model.lane), model.ahead());
        assert_eq!((shard.store.cursor(model.lane), shard.store.end(model.lane)), (model.cursor, model.end));
        let (lane, cursor, oldest) =
            (model.lane, model.cursor, model.first_from(0).map_or(0, |first| first.0));
        let somewhere = random.u64(oldest..=model.end);
        match random.u16(..400) {
            0 => shard.remove(key),
            1 => {
                shard.store.purge(lane);
                shard.forget(key, cursor..u64::MAX);
            }
            2 => shard.store.drop_caches(),
            3..10 => shard.store.request_sync(),
            10..40 => {
                let expected = model.items.get(&somewhere).map(|item| (somewhere, *item));
                let read = shard.store.read(lane, somewhere);
                shard.compare(key, read, expected);
            }
            40..60 => {
                let (expected, read) = (model.first_from(somewhere), shard.store.scan(lane, somewhere));
                shard.compare(key, read, expected);
            }
            60..70 => {
                let (expected, read) = (model.first_from(cursor), shard.store.front(lane));
                shard.compare(key, read, expected);
            }
            _ if random.f64() < appetite => match random.u8(..4) {
                0 => shard.settle(key, somewhere..somewhere + random.u64(..20)),
                1 => shard.settle(key, (oldest + random.u64(..2)).min(cursor)..cursor),
                _ => (0..random.usize(..12)).for_each(|_| shard.take(key)),
            },
            _ if shard.store.is_congested() => {}
            _ => {
                let others = shard.lanes.keys().filter(|&&other| other != key && random.u8(..12) == 0);
                let keys: Vec<_> = others.copied().chain([key]).collect();
                for _ in 0..random.usize(..8) {
                    self.last_number += 1;
                    let limit = if random.u16(..400) == 0 { 40_000 } else { 1 << random.usize(..11) };
                    let (length, durable) = (random.usize(..limit), random.f64() < durability);
                    shard.append(&keys, Item { number: self.last_number, length, durable });
                }
            }
        }
    }

    /// Says whether it was a clean stop.
    fn stop(&mut self) -> bool {
        let has_failed = self.shards.iter().any(|shard| shard.store.failure().is_some());
        if has_failed || self.random.u8(..3) > 0 {
            return false;
        }
        if self.random.bool() {
            self.disk.set_faults(self.lasting_faults);
            self.rest();
        }
        for shard in &mut self.shards {
            shard.store.begin_close();
            (0..100).for_each(|_| shard.use_disk(&*self.disk, &mut self.random, 1.0));
            assert!(shard.store.is_closed());
            assert!(shard.store.failure().is_some() || shard.history.is_all_synced());
        }
        self.shards.iter().all(|shard| shard.store.failure().is_none())
            && self.disk.faults().capacity_bytes.is_none()
    }

    fn rest(&mut self) {
        for shard in &mut self.shards {
            shard.rest(&*self.disk, &mut self.random, &mut self.now_ms);
            let is_well =
                shard.waiting.is_empty() && shard.history.is_all_synced() && !shard.store.is_congested();
            assert!(is_well || shard.store.failure().is_some());
        }
    }

    fn restart(&mut self, mut is_clean: bool) {
        let old = std::mem::take(&mut self.shards);
        if self.random.u8(..8) == 0 {
            self.queues = self.queues.start + 1..self.queues.end + 1;
        }
        let (queues, mut shard_count) = (self.queues.clone(), old.len().max(1) as u16);
        let recovered = loop {
            // Otherwise only the process has died, and the page cache lives on.
            if self.random.u8(..3) > 0 {
                self.disk.crash();
            }
            if self.random.u8(..3) == 0 {
                shard_count = self.random.u16(1..4);
            }
            let faults = self.random_faults(30);
            self.disk.set_faults(faults);
            match store::open(
                self.disk.clone(),
                shard_count,
                &|queue| queues.contains(&queue.0),
                self.options,
            ) {
                Ok(recovered) => break recovered,
                Err(_) => is_clean = false,
            }
        };
        self.disk.set_faults(self.lasting_faults);
        let damage = store::check(&*self.disk, |_, _| {}).unwrap().damage;
        assert!(damage.is_empty(), "{damage:?}");
        self.shards = recovered.into_iter().map(|recovered| self.read_back(Store::new(recovered))).collect();
        let old_count = old.len() as u16;
        for (index, shard) in (0..).zip(old) {
            let mut found = Durable::new();
            let lanes = self.shards.iter().flat_map(|shard| &shard.lanes);
            for (key, model) in lanes.filter(|(key, _)| key.queue.shard(old_count) == index) {
                found.insert(*key, (model.items.clone(), model.end));
                let delivered =
                    shard.lanes.get(key).map(|old| old.cursor.max(old.delivered_before).min(model.end));
                let is_exact = Some(model.delivered_before) == delivered;
                assert!(is_exact || (!is_clean && model.delivered_before == model.end));
            }
            assert!(
                shard.history.allows(&found, |key| queues.contains(&key.queue.0)),
                "not a prefix of whole turns"
            );
        }
    }

    fn read_back(&mut self, mut store: Store) -> Shard {
        let (recovered, lanes, history) = (store.take_recovered(), BTreeMap::new(), History::default());
        let mut shard =
            Shard { store, lanes, history, jobs: vec![], completions: vec![], waiting: BTreeSet::new() };
        for (key, lane) in recovered {
            let (mut items, mut from) = (Items::new(), 0);
            loop {
                match shard.store.scan(lane, from) {
                    Read::Ready(entry) => {
                        items.insert(entry.position, Item::of(&entry));
                        from = entry.position + 1;
                    }
                    Read::Pending => {
                        shard.end_turn(self.now_ms);
                        shard.use_disk(&*self.disk, &mut self.random, 1.0);
                    }
                    Read::End => break,
                }
            }
            let (end, delivered_before) = (shard.store.end(lane), shard.store.delivered_before(lane));
            shard.history.synced.insert(key, (items.clone(), end));
            shard
                .lanes
                .insert(key, ModelLane { lane, is_stored: true, items, cursor: 0, end, delivered_before });
        }
        shard
    }

    /// Once all is settled, no segment may be left.
    fn empty(&mut self) {
        for shard in &mut self.shards {
            shard
                .lanes
                .keys()
                .copied()
                .collect::<Vec<_>>()
                .into_iter()
                .for_each(|key| shard.settle(key, 0..u64::MAX));
        }
        self.rest();
        let names = self.disk.list().unwrap();
        assert!(
            !names.iter().any(|name| name.contains(".segment") || name.ends_with(".damaged")),
            "{names:?}"
        );
    }
}

fn seeds() -> Range<u64> {
    let Ok(text) = std::env::var("LEVERET_SEEDS") else { return 0..60 };
    let (first, end) = text.split_once("..").expect("a range such as 0..100");
    first.parse().unwrap()..end.parse().unwrap()
}

fn fails(seed: u64, options: Options, faults: Faults) -> bool {
    std::panic::catch_unwind(|| Simulation::run(seed, options, faults)).is_err()
}

#[test]
fn a_crash_keeps_what_was_synced_and_whole_turns_only() {
    for seed in seeds() {
        assert!(!fails(seed, Options::small(), Faults::default()), "seed {seed}");
    }
}

#[test]
fn a_removed_sync_is_noticed() {
    for ending in [".journal", ".segment"] {
        let faults = Faults { ignore_syncs_of: Some(ending), ..Faults::default() };
        assert!((0..20).any(|seed| fails(seed, Options::small(), faults)), "{ending}");
    }
}

#[test]
fn early_reuse_of_a_journal_file_is_noticed() {
    let options = Options { reuse_journal_early: true, ..Options::small() };
    assert!((0..20).any(|seed| fails(seed, options, Faults::default())));
}
