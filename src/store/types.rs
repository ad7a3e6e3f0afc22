//! What the store and its user say to each other.

use std::ops::{AddAssign, SubAssign};

use crate::message::{Message, QueueId};

/// A lane's lasting name.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct LaneKey {
    pub queue: QueueId,
    pub number: u32,
}

/// An open lane. The handle is dead once the lane is removed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Lane(pub(super) u32);

#[derive(Clone, Debug)]
pub struct Entry {
    pub position: u64,
    pub stamp_ms: u64,
    pub durable: bool,
    pub message: Message,
}

#[derive(Clone, Debug)]
pub enum Read {
    Ready(Entry),
    /// It is being loaded, and [`Store::next_woken`](super::Store::next_woken) will name the lane.
    Pending,
    End,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    pub count: u64,
    pub body_bytes: u64,
}

impl AddAssign for Tally {
    #[inline]
    fn add_assign(&mut self, other: Self) {
        self.count += other.count;
        self.body_bytes += other.body_bytes;
    }
}

/// Stops at zero: after damage the sizes of the lost messages are not known exactly.
impl SubAssign for Tally {
    #[inline]
    fn sub_assign(&mut self, other: Self) {
        self.count = self.count.saturating_sub(other.count);
        self.body_bytes = self.body_bytes.saturating_sub(other.body_bytes);
    }
}

/// Sizes for one shard.
#[derive(Clone, Copy, Debug)]
pub struct Options {
    /// The most that messages in memory may take while consumers are draining them.
    pub memory_bytes: usize,
    /// A deliberate fault, to show that a test notices it: reuse journal files that are still needed.
    pub reuse_journal_early: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self { memory_bytes: 48 << 20, reuse_journal_early: false }
    }
}

impl Options {
    /// Sizes so small that a few messages reach every part of the store.
    pub fn small() -> Self {
        Self { memory_bytes: 64 << 10, reuse_journal_early: false }
    }
}
