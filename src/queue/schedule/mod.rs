//! A queue's durable index of deadlines, whose memory hardly grows with their number.
//!
//! New entries go to a table in memory and to its log. A full table becomes a sorted run on disk, and
//! a run that is nearly used up dissolves into the table again, so a few distant deadlines keep no run alive.
//!
//! Generation `g` has lane `FIRST_LANE + 2g` as its log and the next as its run. A run's last record is
//! written in the turn that removes its logs, so after a crash a run is whole if no log is as old as it.

mod builder;
mod entry;
mod query;
mod run;
mod table;

use std::cmp::Reverse;
use std::collections::binary_heap::PeekMut;
use std::collections::{BTreeMap, BTreeSet, BinaryHeap};

pub use entry::{Due, hash_id};
pub use query::{Listing, Search};

use self::builder::Builder;
use self::entry::{ENTRY_BYTES, Entry, Marks};
use self::run::Run;
use self::table::Table;
use crate::message::QueueId;
use crate::store::{Lane, LaneKey, Store};

pub const FIRST_LANE: u32 = 1 << 30;

/// How many entries a turn writes, loads or dissolves, unless more than that were inserted in it.
const STEP_ENTRIES: usize = 2048;
/// A table holds this part of all entries, and a run dissolves when it has this part of a table left.
const SHARE: usize = 8;

#[derive(Clone, Copy, Debug)]
struct Sizes {
    table_min: usize,
    table_max: usize,
    block: usize,
}

impl Sizes {
    /// They shrink with a store that has very little memory, as it has in simulations.
    fn of(store: &Store) -> Self {
        let table_min = (store.options().memory_bytes / 4096).clamp(8, 4096);
        Self { table_min, table_max: 16 * table_min, block: (table_min / 2).min(4096 / ENTRY_BYTES) }
    }
}

#[derive(Debug)]
pub struct Schedule {
    queue: QueueId,
    stored: bool,
    /// The table's.
    generation: u32,
    table: Table,
    builder: Option<Box<Builder>>,
    runs: BTreeMap<u32, Run>,
    /// For each run, by generation, an entry that is not after its first.
    heads: BinaryHeap<Reverse<(Entry, u32)>>,
    /// The run that gave the last entries, and how many. The longer it goes on, the further it is read ahead.
    streak: (u32, usize),
    /// Popped and not yet done.
    held: BTreeSet<Entry>,
    forgotten: Marks,
    inserted_in_turn: usize,
    /// A pop came back empty only because something was loading.
    is_awaited: bool,
    /// Runs that a crash left half written.
    abandoned: Vec<Lane>,
}

impl Schedule {
    /// `stored` is as for the queue's other lanes.
    pub fn new(queue: QueueId, stored: bool) -> Self {
        Self {
            queue,
            stored,
            generation: 0,
            table: Table::default(),
            builder: None,
            runs: BTreeMap::new(),
            heads: BinaryHeap::new(),
            streak: (0, 0),
            held: BTreeSet::new(),
            forgotten: Marks::default(),
            inserted_in_turn: 0,
            is_awaited: false,
            abandoned: Vec::new(),
        }
    }

    /// Takes the queue's lanes from [`FIRST_LANE`] up. It can be used at once, and [`Self::work`] loads it.
    pub fn recover(queue: QueueId, stored: bool, mut lanes: Vec<(LaneKey, Lane)>) -> Self {
        let mut schedule = Self::new(queue, stored);
        let mut logs = Vec::new();
        lanes.sort_unstable_by_key(|&(key, _)| key);
        for (key, lane) in lanes {
            let offset = key.number - FIRST_LANE;
            schedule.generation = offset.div_ceil(2);
            if offset.is_multiple_of(2) {
                logs.push(lane);
            } else if logs.is_empty() {
                schedule.add_run(offset / 2, Run::recover(lane));
            } else {
                schedule.abandoned.push(lane);
            }
        }
        schedule.table = Table::recover(logs);
        schedule
    }

    /// Counts stale entries too, but neither those that are popped nor those that a restart has yet to load.
    pub fn len(&self) -> u64 {
        self.table.entries.len() as u64 + self.runs.values().map(Run::len).sum::<u64>()
    }

    /// Whether [`Self::len`] counts all that a restart has found.
    pub fn is_loaded(&self) -> bool {
        self.parts_loading() == 0
    }

    pub fn is_empty(&self) -> bool {
        self.table.entries.is_empty() && !self.table.is_loading() && self.runs.is_empty()
    }

    /// `durable` is the message's: a transient one's entry never comes back after a restart.
    pub fn insert(&mut self, due: Due, id_hash: Option<u64>, durable: bool) {
        self.table.insert(Entry::new(due, id_hash, durable && self.stored));
        self.inserted_in_turn += 1;
    }

    /// Ask after [`Self::work`]. It is `None` also while what may be earliest is loading.
    pub fn next_due(&self) -> Option<u64> {
        if self.table.is_loading() {
            return None;
        }
        let in_runs = match self.heads.peek() {
            Some(Reverse((_, generation))) => Some(self.runs.get(generation)?.head.entries.front()?),
            None => None,
        };
        in_runs.into_iter().chain(self.table.entries.first()).map(|entry| entry.due_ms).min()
    }

    /// The earliest entry, if it is due and nothing that may be earlier is still loading.
    /// It may be stale or a repeat. Until [`Self::done`], a crash brings it back.
    pub fn pop(&mut self, now_ms: u64, store: &mut Store) -> Option<Due> {
        self.is_awaited = !self.knows_earliest(store);
        if self.is_awaited {
            return None;
        }
        let in_table = self.table.entries.first().copied();
        let entry = match self.heads.peek() {
            Some(&Reverse((head, generation))) if in_table.is_none_or(|first| head < first) => {
                (head.due_ms <= now_ms).then_some(())?;
                self.streak = (generation, if self.streak.0 == generation { self.streak.1 + 1 } else { 1 });
                self.runs.get_mut(&generation)?.head.entries.pop_front()?
            }
            _ => {
                in_table.filter(|first| first.due_ms <= now_ms)?;
                self.table.entries.pop_first()?
            }
        };
        self.held.insert(entry);
        Some(entry.due())
    }

    /// The message of a popped entry is settled by the end of this turn, or needs the entry no more.
    pub fn done(&mut self, due: Due) {
        let same = Entry::new(due, None, false)..=Entry::new(due, Some(u64::MAX), true);
        self.held.extract_if(same, |_| true).for_each(drop);
    }

    /// No message before this position needs its entry. They are dropped when that is cheap.
    pub fn forget_before(&mut self, lane: u8, position: u64) {
        self.forgotten.raise(lane, position);
    }

    /// Call it at the end of each turn that touched the schedule or woke one of its lanes.
    /// True asks for another turn.
    pub fn work(&mut self, store: &mut Store) -> bool {
        let sizes = Sizes::of(store);
        let table_capacity = (self.len() as usize / SHARE).clamp(sizes.table_min, sizes.table_max);
        let step = STEP_ENTRIES.min(sizes.table_min);
        self.abandoned.drain(..).for_each(|lane| store.remove_lane(lane));
        let was_loading = self.parts_loading();
        let mut more = self.table.load(step, store);
        if !self.table.is_loading() {
            more |= self.dissolve_runs(table_capacity / SHARE, step);
            self.renew_table(table_capacity, sizes, store);
        }
        self.table.write_log(self.log_key(), store);
        // Each entry is written twice, and the run must be whole before the next table is full.
        let budget = step.max(3 * std::mem::take(&mut self.inserted_in_turn));
        more |= self.builder.is_some();
        if let Some(builder) = self.builder.as_mut()
            && builder.step(budget, store)
        {
            self.finish_builder(store);
        }
        self.tend_runs(sizes, store);
        let has_arrived = self.knows_earliest(store) && std::mem::take(&mut self.is_awaited);
        // A query may be waiting for a part that loaded without the disk, and so without a wake-up.
        more || has_arrived || was_loading > 0 && self.parts_loading() < was_loading
    }

    /// Drops every entry, the popped ones too.
    pub fn clear(&mut self, store: &mut Store) {
        self.finish_builder(store);
        let runs = std::mem::take(&mut self.runs).into_values().map(|run| run.layout.lane);
        runs.chain(self.abandoned.drain(..)).for_each(|lane| store.remove_lane(lane));
        self.table.reset(store);
        self.heads.clear();
        self.held.clear();
    }

    pub fn remove(mut self, store: &mut Store) {
        self.clear(store);
        self.table.logs.into_iter().for_each(|log| store.remove_lane(log));
    }

    fn parts_loading(&self) -> usize {
        usize::from(self.table.is_loading()) + self.runs.values().filter(|run| !run.layout.is_open()).count()
    }

    fn log_key(&self) -> LaneKey {
        LaneKey { queue: self.queue, number: FIRST_LANE + 2 * self.generation }
    }

    fn is_building(&self, generation: u32) -> bool {
        self.builder.as_ref().is_some_and(|builder| builder.generation == generation)
    }

    fn finish_builder(&mut self, store: &mut Store) {
        if let Some(builder) = self.builder.take() {
            builder.finish(store);
        }
    }

    fn add_run(&mut self, generation: u32, run: Run) {
        self.runs.insert(generation, run);
        self.heads.push(Reverse((Entry::default(), generation)));
    }

    /// Makes the top of `heads` exact. False while a block or a log is loading.
    fn knows_earliest(&mut self, store: &mut Store) -> bool {
        while let Some(mut top) = self.heads.peek_mut() {
            let Reverse((bound, generation)) = *top;
            let Some(run) =
                self.runs.get_mut(&generation).filter(|run| !run.layout.is_read_through(&run.head))
            else {
                PeekMut::pop(top);
                continue;
            };
            run.fill(1, store);
            match run.head.entries.front() {
                Some(&first) if first == bound => break,
                Some(&first) => *top = Reverse((first, generation)),
                None if run.layout.is_read_through(&run.head) => {}
                None => return false,
            }
        }
        !self.table.is_loading()
    }

    /// Keeps the log from growing: drops it, writes it anew, or turns the table into a run.
    fn renew_table(&mut self, capacity: usize, sizes: Sizes, store: &mut Store) {
        let is_over = self.table.entries.is_empty() || self.forgotten.has_reached(&self.table.ends);
        let is_full = self.table.added >= capacity.max(self.held.len()) && self.builder.is_none();
        if is_over && self.held.is_empty() {
            self.table.reset(store);
            return;
        }
        if !is_full {
            return;
        }
        if self.table.entries.len() <= 2 * sizes.table_min {
            self.table.entries.retain(|entry| !self.forgotten.is_past(entry.due()));
        }
        if self.table.entries.len() <= sizes.table_min / 2 {
            self.table.reset(store).into_iter().for_each(|entry| self.table.insert(entry));
        } else {
            let log_key = self.log_key();
            self.table.write_log(log_key, store);
            let (table, key) =
                (std::mem::take(&mut self.table), LaneKey { number: log_key.number + 1, ..log_key });
            let (builder, run) = Builder::start(table, self.generation, key, sizes.block, store);
            self.builder = Some(Box::new(builder));
            self.add_run(self.generation, run);
            self.generation += 1;
        }
        self.held.iter().for_each(|&entry| self.table.log(entry));
    }

    /// Moves what is loaded of the shortest runs to the table. True if it moved any.
    fn dissolve_runs(&mut self, entries_max: usize, budget: usize) -> bool {
        let mut moved = 0;
        for run in self.runs.values_mut().filter(|run| run.len() <= entries_max as u64) {
            moved += run.head.entries.len();
            let wanted = run.head.entries.drain(..).filter(|entry| !self.forgotten.is_past(entry.due()));
            wanted.for_each(|entry| self.table.insert(entry));
            if moved >= budget {
                break;
            }
        }
        moved > 0
    }

    /// Reads ahead, and gives back the space of what is used up or forgotten.
    fn tend_runs(&mut self, sizes: Sizes, store: &mut Store) {
        let building = self.builder.as_ref().map(|builder| builder.generation);
        self.runs.retain(|&generation, run| {
            let streak = if self.streak.0 == generation { self.streak.1 } else { 0 };
            run.fill(streak.clamp(sizes.block / 2, sizes.table_min), store);
            let is_forgotten = run.layout.is_open() && self.forgotten.has_reached(&run.layout.header.ends);
            let is_over =
                building != Some(generation) && (is_forgotten || run.settle_blocks(&self.held, store));
            if is_over {
                store.remove_lane(run.layout.lane);
            }
            !is_over
        });
    }
}

#[cfg(test)]
mod tests;
