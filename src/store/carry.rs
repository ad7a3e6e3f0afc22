//! Frees old journal files, by stating again whatever in them is still true.

use std::collections::BTreeMap;

use super::journal::fact::Fact;
use super::lanes::DURABLE;
use super::segment::Chunk;
use super::shelf::Segment;
use super::{Lane, Store};

/// About what a fact takes beyond its message, chunks or bitmap; and the cost of a look at one.
const FACT_BYTES: usize = 64;
/// Between two looks at all the windows, while the disk is too full for a sweep.
const LOOK_PAUSE_MS: u64 = 500;

#[derive(Default)]
pub(super) struct Carry {
    sweep: Option<Sweep>,
    /// What the lanes' ends and the segments' summaries took in the last sweep.
    summary_bytes: usize,
    /// The latest ticket, and the file that was current when it was given.
    activity: (u64, u32),
    next_look_ms: u64,
}

struct Sweep {
    /// The files below this number are to be freed.
    below: u32,
    lane_index: usize,
    /// Where to go on in that lane.
    position: u64,
    summary_bytes: usize,
    budget: usize,
}

impl Sweep {
    /// Whether something that was stated in this file has to be stated again.
    fn is_stale(&self, stated_in: u32) -> bool {
        (1..self.below).contains(&stated_in)
    }

    fn spend(&mut self, bytes: usize) {
        self.budget = self.budget.saturating_sub(bytes);
    }
}

impl Store {
    /// Does a turn's share.
    pub(super) fn carry_forward(&mut self) {
        // The write that is in flight will bring another turn.
        if self.journal.unwritten_bytes() > self.options.unwritten_bytes {
            return;
        }
        let Some(mut sweep) = self.carry.sweep.take().or_else(|| self.begin_sweep()) else { return };
        sweep.budget = self.options.step_bytes();
        while sweep.lane_index < self.lanes.index_limit() && !self.options.reuse_journal_early {
            let is_done =
                self.lanes.at(sweep.lane_index).is_none_or(|lane| self.carry_lane(lane, &mut sweep));
            if is_done {
                (sweep.lane_index, sweep.position) = (sweep.lane_index + 1, 0);
                sweep.spend(FACT_BYTES);
            }
            if sweep.budget == 0 {
                (self.carry.sweep, self.wants_turn) = (Some(sweep), true);
                return;
            }
        }
        self.carry.summary_bytes = sweep.summary_bytes;
        let sequence = self.journal.open_sequence();
        self.journal.files.retire(sweep.below, sequence);
        self.journal.hurry();
    }

    fn begin_sweep(&mut self) -> Option<Sweep> {
        if self.carry.activity.0 != self.ticket {
            self.carry.activity = (self.ticket, self.journal.files.current());
        }
        let live_bytes = self.memory.usage.bytes[DURABLE] + self.carry.summary_bytes;
        let (oldest, newest) = self.journal.files.worth_freeing(live_bytes as u64)?.into_inner();
        let below = if self.carry.activity.1 <= oldest {
            // An idle store does not carry forward what it has just carried forward.
            return None;
        } else if self.journal.is_starved() || self.write_backoff.is_short() {
            self.has_room_to_free(oldest).then_some(oldest + 1)?
        } else if self.is_memory_full() {
            // The windows are about to be spilled, which is cheaper than to carry them.
            return None;
        } else {
            self.reach_of_sweep(oldest + 1, self.carry.activity.1.min(newest + 1))
        };
        Some(Sweep { below, lane_index: 0, position: 0, summary_bytes: 0, budget: 0 })
    }

    /// The file and the size of each fact that is still true, in the files below this number.
    fn facts_below(&self, below: u32) -> impl Iterator<Item = (u32, usize)> {
        let facts = self.lanes.iter().flat_map(|log| {
            let segments = log.shelf.iter().flat_map(|shelf| &shelf.segments);
            let summaries = segments.map(|segment| (segment.stated_in, summary_bytes(segment)));
            let messages = log.window.live().map(|slot| (slot.stated_in, slot.cost()));
            summaries.chain(messages).chain([(log.end_in, FACT_BYTES)])
        });
        facts.filter(move |(file, _)| (1..below).contains(file))
    }

    /// Large groups fill files faster than sweeps could free them singly. So one takes as many as leave it a
    /// file's worth to carry, which fits into the spares.
    fn reach_of_sweep(&self, least: u32, most: u32) -> u32 {
        if least == most {
            return least;
        }
        let (mut bytes_by_file, mut total) = (BTreeMap::<u32, usize>::new(), 0);
        self.facts_below(most).for_each(|(file, bytes)| *bytes_by_file.entry(file).or_default() += bytes);
        let too_much = bytes_by_file.into_iter().find(|(_, bytes)| {
            total += *bytes as u64;
            total > self.options.journal_file_bytes
        });
        too_much.map_or(most, |(file, _)| file.max(least))
    }

    /// A sweep that ran out of room would hold up the settlements behind it.
    fn has_room_to_free(&mut self, oldest: u32) -> bool {
        if self.now_ms < self.carry.next_look_ms {
            return false;
        }
        let sizes = self.facts_below(oldest + 1).map(|(_, bytes)| bytes);
        let (bytes, largest) = sizes.fold((0, 0), |(sum, largest), bytes| (sum + bytes, bytes.max(largest)));
        let fits = (bytes + bytes / 4 + 2 * largest) as u64 <= self.journal.files.room_bytes()
            && (largest as u64) < self.options.journal_file_bytes / 2;
        if !fits {
            self.carry.next_look_ms = self.now_ms + LOOK_PAUSE_MS;
        }
        fits
    }

    /// False if the budget ran out first.
    fn carry_lane(&mut self, lane: Lane, sweep: &mut Sweep) -> bool {
        if self.lanes[lane].end_in == 0 {
            return true;
        }
        if !self.carry_segments(lane, sweep) {
            return false;
        }
        let (log, file) = (&mut self.lanes[lane], self.journal.files.current());
        for slot in log.window.live_from(sweep.position) {
            if sweep.budget == 0 {
                sweep.position = slot.position;
                return false;
            }
            sweep.spend(FACT_BYTES / 4);
            if sweep.is_stale(slot.stated_in) {
                let fact = Fact::Message { position: slot.position, stamp_ms: slot.stamp_ms };
                self.journal.state(log.key, fact, slot.message().as_bytes());
                slot.stated_in = file;
                sweep.spend(slot.cost());
            }
        }
        sweep.summary_bytes += FACT_BYTES;
        if sweep.is_stale(log.end_in) {
            self.journal.state(log.key, Fact::End(log.end), &[]);
            log.end_in = file;
        }
        true
    }

    fn carry_segments(&mut self, lane: Lane, sweep: &mut Sweep) -> bool {
        let Some(shelf) = &self.lanes[lane].shelf else { return true };
        for index in shelf.index_from(sweep.position)..shelf.segments.len() {
            if sweep.budget == 0 {
                return false;
            }
            let segment = &self.lanes[lane].shelf().segments[index];
            let bytes = summary_bytes(segment);
            sweep.position = segment.layout.end;
            sweep.summary_bytes += bytes;
            sweep.spend(bytes);
            if sweep.is_stale(segment.stated_in) {
                self.journal_segment(lane, index);
            }
        }
        true
    }
}

fn summary_bytes(segment: &Segment) -> usize {
    2 * FACT_BYTES + segment.layout.chunks.len() * size_of::<Chunk>() + segment.live[DURABLE].bitmap_bytes()
}
