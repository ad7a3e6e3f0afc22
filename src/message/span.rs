//! Runs of stored messages, so that settling a thousand costs as much as settling one.

use std::ops::Range;

/// Consecutive positions of one lane, all durable or all transient.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Span {
    pub first: u64,
    pub count: u32,
    pub body_bytes: u64,
    pub durable: bool,
}

impl Span {
    #[inline]
    pub fn one(position: u64, body_bytes: usize, durable: bool) -> Self {
        Self { first: position, count: 1, body_bytes: body_bytes as u64, durable }
    }

    #[inline]
    pub fn end(&self) -> u64 {
        self.first + u64::from(self.count)
    }

    pub fn positions(&self) -> Range<u64> {
        self.first..self.end()
    }

    /// Takes `next` in, if it follows on directly and is of the same kind.
    #[inline]
    pub fn absorb(&mut self, next: &Self) -> bool {
        let follows = self.end() == next.first && self.durable == next.durable && self.count < u32::MAX / 2;
        if follows {
            self.count += next.count;
            self.body_bytes += next.body_bytes;
        }
        follows
    }
}
