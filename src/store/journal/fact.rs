//! What the journal records.
//!
//! Each fact sets state outright, so replay may begin at any file, as long as all that is still true
//! of the files before it was stated again.

use rkyv::{Archive, Deserialize, Serialize};

use crate::message::QueueId;
use crate::store::LaneKey;
use crate::store::positions::Positions;
use crate::store::record;
use crate::store::segment::Layout;

pub const GROUP_HEADER_BYTES: usize = record::HEADER_BYTES + size_of::<ArchivedGroupHeader>();

#[derive(Archive, Serialize, Deserialize, Clone, Copy)]
pub struct StoredKey {
    queue: u64,
    number: u32,
}

impl From<LaneKey> for StoredKey {
    #[inline]
    fn from(key: LaneKey) -> Self {
        Self { queue: key.queue.0, number: key.number }
    }
}

impl From<StoredKey> for LaneKey {
    fn from(key: StoredKey) -> Self {
        Self { queue: QueueId(key.queue), number: key.number }
    }
}

#[derive(Archive, Serialize, Deserialize)]
pub struct LaneFact {
    pub lane: StoredKey,
    pub fact: Fact,
}

#[derive(Archive, Serialize, Deserialize)]
pub enum Fact {
    /// The record's bytes are the message.
    Message {
        position: u64,
        stamp_ms: u64,
    },
    /// The message of the group's latest `Message` is in this lane too.
    SameMessage {
        position: u64,
        stamp_ms: u64,
    },
    /// `shelved_bytes` is the size of the bodies of the durable messages left in the lane's segments.
    Settled {
        first: u64,
        end: u64,
        shelved_bytes: u64,
    },
    /// A synced segment. It replaces any other with the same first position, and its range's `Message`s.
    Segment {
        summary: Box<Summary>,
        shelved_bytes: u64,
    },
    /// The positions below this were used.
    End(u64),
    Removed,
}

#[derive(Archive, Serialize, Deserialize, Clone)]
pub struct Summary {
    pub layout: Layout,
    pub live: Positions,
    /// An estimate of what compaction would free after a restart.
    pub dead_bytes: u64,
}

/// The first record of a group, salted as its file is.
#[derive(Archive, Serialize, Deserialize, Clone, Copy)]
pub struct GroupHeader {
    pub sequence: u64,
    /// The oldest file that is still needed, once this group is synced.
    pub oldest_file: u32,
    pub place: GroupPlace,
    /// So that the facts of a group survive damage to its header.
    pub previous: GroupPlace,
}

#[derive(Archive, Serialize, Deserialize, Clone, Copy, Default)]
pub struct GroupPlace {
    pub file: u32,
    pub offset: u64,
    /// With the header, without the padding.
    pub length: u64,
    /// The salt of its facts, whose offsets count from the group's start.
    pub salt: u64,
}

/// The one record of the file that a clean stop leaves.
#[derive(Archive, Serialize, Deserialize)]
pub struct Stop {
    pub last_sequence: u64,
    pub last_place: GroupPlace,
    /// Below which position each lane's messages were delivered.
    pub delivered: Vec<(StoredKey, u64)>,
}
