//! Keeps the windows within their budget: says which to spill, and frees the blocks that few messages pin.

use std::cmp::Reverse;

use super::window::{SLOT_BYTES, Usage};
use super::{Lane, Store};
use crate::message::Block;

/// For so long after a message was taken, consumers count as draining the windows.
const DRAINING_MS: u64 = 1000;
/// Each costs a sync.
const MOST_LANES_PER_SPILL: usize = 128;

#[derive(Default)]
pub(super) struct Memory {
    pub usage: Usage,
    /// The lanes whose windows are, or lately were, large.
    pub large: Vec<Lane>,
    pub was_taken_from: bool,
    draining_until_ms: u64,
    /// What the large windows held at the end of the last turn, unless consumers are draining.
    unread_bytes: usize,
    /// Where the search for small windows to spill goes on.
    next_index: usize,
    /// The lane index and position at which tidying goes on.
    tidying: Option<(usize, u64)>,
    /// Waste that tidying did not remove: others than the windows hold it.
    tolerated_waste: usize,
}

impl Store {
    #[inline]
    fn window_bytes_over_allowance(&self) -> usize {
        self.memory
            .usage
            .total_bytes()
            .saturating_sub(self.lanes.count() * self.options.lane_allowance_bytes())
    }

    #[inline]
    pub(super) fn is_memory_full(&self) -> bool {
        self.window_bytes_over_allowance() > self.options.memory_bytes
            || self.memory.unread_bytes > 2 * self.options.unread_bytes()
    }

    /// Whether messages that nobody takes are on their way to segments.
    pub fn is_building_backlog(&self) -> bool {
        self.memory.unread_bytes > self.options.unread_bytes()
    }

    pub(super) fn watch_memory(&mut self) {
        if std::mem::take(&mut self.memory.was_taken_from) {
            self.memory.draining_until_ms = self.now_ms + DRAINING_MS;
        }
        let (lanes, mut large_bytes) = (&mut self.lanes, 0);
        self.memory.large.retain(|&lane| {
            let Some(log) = lanes.get(lane) else { return false };
            log.is_large = log.window.bytes() >= self.options.large_window_bytes();
            large_bytes += if log.is_large { log.window.bytes() } else { 0 };
            log.is_large
        });
        self.memory.unread_bytes = if self.now_ms < self.memory.draining_until_ms { 0 } else { large_bytes };
        self.tidy();
    }

    /// The lanes to spill now, the fullest first.
    pub(super) fn lanes_to_spill(&mut self) -> Vec<Lane> {
        let is_over_budget = self.window_bytes_over_allowance() > self.options.memory_bytes / 10 * 7;
        if !is_over_budget && self.memory.unread_bytes <= self.options.unread_bytes() {
            return Vec::new();
        }
        let mut chosen = self.memory.large.clone();
        chosen.sort_by_key(|&lane| Reverse(self.lanes[lane].window.bytes()));
        let mut bytes: usize = chosen.iter().map(|&lane| self.lanes[lane].window.bytes()).sum();
        let average_bytes = self.memory.usage.total_bytes() / self.lanes.count();
        for _ in 0..self.lanes.index_limit() {
            if !is_over_budget || bytes >= self.options.job_bytes() || chosen.len() >= MOST_LANES_PER_SPILL {
                break;
            }
            self.memory.next_index = (self.memory.next_index + 1) % self.lanes.index_limit();
            let Some(lane) = self.lanes.at(self.memory.next_index) else { continue };
            let log = &self.lanes[lane];
            if !log.is_large && log.window.bytes() >= average_bytes.max(1) {
                bytes += log.window.bytes();
                chosen.push(lane);
            }
        }
        chosen
    }

    /// Memory that is held beyond twice what the windows' messages need.
    fn waste_bytes(&self) -> usize {
        let usage = &self.memory.usage;
        (Block::held_bytes() + usage.slot_capacity * SLOT_BYTES).saturating_sub(2 * usage.total_bytes())
    }

    fn tidy(&mut self) {
        let waste = self.waste_bytes();
        self.memory.tolerated_waste = self.memory.tolerated_waste.min(waste);
        let is_due = waste > self.memory.tolerated_waste + self.options.memory_bytes / 10;
        let Some((mut index, mut position)) = self.memory.tidying.take().or(is_due.then_some((0, 0))) else {
            return;
        };
        let mut budget = self.options.step_bytes();
        while index < self.lanes.index_limit() {
            if budget == 0 {
                (self.memory.tidying, self.wants_turn) = (Some((index, position)), true);
                return;
            }
            let window = self.lanes.at(index).map(|lane| &mut self.lanes[lane].window);
            match window.and_then(|window| window.tidy(position, &mut budget, &mut self.memory.usage)) {
                Some(next) => position = next,
                None => (index, position, budget) = (index + 1, 0, budget.saturating_sub(SLOT_BYTES)),
            }
        }
        self.memory.tolerated_waste = self.waste_bytes();
    }
}
