//! The older part of a lane: its segments, and which of their messages are still live.

use std::collections::VecDeque;
use std::ops::Range;

use super::Tally;
use super::positions::Positions;
use super::reading::Page;
use super::segment::Layout;

#[derive(Default)]
pub struct Segment {
    pub layout: Layout,
    /// The transient and the durable.
    pub live: [Positions; 2],
    /// An estimate of what compaction would free.
    pub dead_bytes: u64,
    /// The oldest journal file that its summary may be in; 0 if the journal never heard of its file.
    pub stated_in: u32,
    /// False for a file that may have anything after its known length.
    pub can_grow: bool,
    /// A job is writing or copying it.
    pub is_busy: bool,
    pub awaits_compaction: bool,
}

impl Segment {
    pub fn live_count(&self) -> u64 {
        self.live[0].count() + self.live[1].count()
    }

    #[inline]
    pub fn first_from(&self, position: u64) -> Option<u64> {
        match (self.live[0].first_from(position), self.live[1].first_from(position)) {
            (Some(transient), Some(durable)) => Some(transient.min(durable)),
            (transient, durable) => transient.or(durable),
        }
    }

    pub fn is_mostly_dead(&self) -> bool {
        2 * self.dead_bytes > self.layout.length.into() || 4 * self.live_count() < self.layout.records.into()
    }
}

#[derive(Default)]
pub struct Shelf {
    /// In rising order, without overlap.
    pub segments: VecDeque<Segment>,
    /// The live durable messages in them.
    pub durable: Tally,
    pub pages: Vec<Page>,
    /// The positions that pages on their way may cover.
    pub loading: Vec<Range<u64>>,
    /// The position after the last one that was asked for by itself and had to be loaded.
    pub after_miss: Option<u64>,
}

impl Shelf {
    /// The index of the first segment that ends after a position.
    #[inline]
    pub fn index_from(&self, position: u64) -> usize {
        if self.segments.front().is_none_or(|first| position < first.layout.end) {
            return 0;
        }
        self.segments.partition_point(|segment| segment.layout.end <= position)
    }

    pub fn overlapping(&self, range: &Range<u64>) -> Range<usize> {
        let start = self.index_from(range.start);
        start
            ..start
                + self.segments.range(start..).take_while(|segment| segment.layout.first < range.end).count()
    }

    /// The index of the segment that has this position, unless another file has replaced that one.
    pub fn index_of(&self, position: u64, salt: u64) -> Option<usize> {
        let index = self.index_from(position);
        (self.segments.get(index)?.layout.salt == salt).then_some(index)
    }

    #[inline]
    pub fn first_from(&self, position: u64) -> Option<u64> {
        self.segments.range(self.index_from(position)..).find_map(|segment| segment.first_from(position))
    }

    pub fn contains(&self, position: u64) -> bool {
        let segment = self.segments.get(self.index_from(position));
        segment.is_some_and(|segment| segment.live.iter().any(|live| live.contains(position)))
    }
}
