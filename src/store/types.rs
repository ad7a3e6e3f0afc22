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
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Lane {
    pub(super) index: u32,
    /// Tells the users of one index apart, for jobs that outlive their lane.
    pub(super) serial: u32,
}

#[derive(Clone, Debug)]
pub struct Entry {
    pub position: u64,
    pub stamp_ms: u64,
    pub durable: bool,
    pub message: Message,
}

impl Entry {
    pub fn lend(&self) -> Lent<'_> {
        let Self { position, stamp_ms, durable, ref message } = *self;
        Lent { position, stamp_ms, durable, body_bytes: message.body_len() as u32, message }
    }
}

/// An entry that stays where it is.
#[derive(Clone, Copy, Debug)]
pub struct Lent<'a> {
    pub position: u64,
    pub stamp_ms: u64,
    pub durable: bool,
    pub body_bytes: u32,
    pub message: &'a Message,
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

impl Tally {
    #[inline]
    pub(super) fn one(body_bytes: u32) -> Self {
        Self { count: 1, body_bytes: body_bytes.into() }
    }

    /// So many messages of the average size.
    pub(super) fn share(self, count: u64) -> Self {
        let body_bytes = u128::from(self.body_bytes) * u128::from(count) / u128::from(self.count.max(1));
        Self { count, body_bytes: body_bytes as u64 }
    }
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
        self.body_bytes = if self.count == 0 { 0 } else { self.body_bytes.saturating_sub(other.body_bytes) };
    }
}
