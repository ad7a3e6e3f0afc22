//! What a record must satisfy beyond its checksum, so that no later arithmetic or indexing can go wrong.
//!
//! A record that fails was not written by a healthy broker of this format. It counts as damage.

use super::LaneKey;
use super::journal::fact::{Fact, GroupHeader, GroupPlace, LaneFact, Stop, Summary};
use super::segment::Layout;
use crate::message::View;

/// Positions, sequence numbers and sizes are below this. The index of deadlines has no more bits for a position.
pub const NUMBER_LIMIT: u64 = 1 << 55;
/// The most positions that a segment of this format spans, whatever today's options say.
pub const SEGMENT_POSITIONS_MAX: u64 = 1 << 16;
/// The index of deadlines counts on from its lanes' numbers.
const LANE_LIMIT: u32 = 1 << 31;

impl LaneFact {
    /// `bytes` are its record's.
    pub fn is_sound(&self, bytes: &[u8]) -> bool {
        LaneKey::from(self.lane).number < LANE_LIMIT && self.fact.is_sound(bytes)
    }
}

impl Fact {
    fn is_sound(&self, bytes: &[u8]) -> bool {
        match *self {
            Self::Message { position, .. } => position < NUMBER_LIMIT && View::parse(bytes).is_some(),
            Self::SameMessage { position, .. } | Self::End(position) => position < NUMBER_LIMIT,
            Self::Settled { first, end, shelved_bytes } => first <= end && shelved_bytes < NUMBER_LIMIT,
            Self::Segment { ref summary, shelved_bytes } => {
                summary.is_sound() && shelved_bytes < NUMBER_LIMIT
            }
            Self::Removed => true,
        }
    }
}

impl Summary {
    fn is_sound(&self) -> bool {
        let Self { layout, live, dead_bytes } = self;
        layout.is_sound() && live.is_sound(layout.first..layout.end) && *dead_bytes < NUMBER_LIMIT
    }
}

impl Layout {
    fn is_sound(&self) -> bool {
        let span = self.end.saturating_sub(self.first);
        let offsets = self.chunks.iter().flat_map(|chunk| [chunk.offset, chunk.index_offset]);
        let firsts = self.chunks.iter().map(|chunk| u64::from(chunk.first));
        self.end < NUMBER_LIMIT
            && span <= SEGMENT_POSITIONS_MAX
            && offsets.chain([self.length]).is_sorted()
            && firsts.chain([span]).is_sorted_by(|one, next| one < next)
    }
}

impl GroupPlace {
    fn is_sound(&self) -> bool {
        self.offset.max(self.length) < NUMBER_LIMIT
    }
}

impl GroupHeader {
    pub fn is_sound_at(&self, file: u32, offset: u64) -> bool {
        (self.place.file, self.place.offset) == (file, offset)
            && self.sequence < NUMBER_LIMIT
            && self.place.is_sound()
            && self.previous.is_sound()
    }
}

impl Stop {
    pub fn is_sound(&self) -> bool {
        self.last_place.is_sound()
    }
}
