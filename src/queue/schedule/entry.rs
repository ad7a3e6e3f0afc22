//! One deadline, as it is sorted and stored.

use xxhash_rust::xxh3::xxh3_64;

/// When a message is due, and where it is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Due {
    pub due_ms: u64,
    pub lane: u8,
    pub position: u64,
}

/// The hash by which a message id is found. It is stored, so it must never change.
pub fn hash_id(message_id: &[u8]) -> u64 {
    xxh3_64(message_id)
}

pub(super) const ENTRY_BYTES: usize = 24;
const NO_ID: u64 = 0;

/// Three little-endian words on disk. The order is by deadline, then position, then lane.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Entry {
    pub due_ms: u64,
    /// 55 bits of position, 8 of lane, and whether the message is durable.
    place: u64,
    id_hash: u64,
}

impl Entry {
    pub fn new(due: Due, id_hash: Option<u64>, durable: bool) -> Self {
        let place = due.position << 9 | u64::from(due.lane) << 1 | u64::from(durable);
        Self { due_ms: due.due_ms, place, id_hash: id_hash.map_or(NO_ID, Self::stored_hash) }
    }

    pub fn stored_hash(id_hash: u64) -> u64 {
        id_hash.max(NO_ID + 1)
    }

    pub fn due(self) -> Due {
        Due { due_ms: self.due_ms, lane: (self.place >> 1) as u8, position: self.place >> 9 }
    }

    pub fn is_durable(self) -> bool {
        self.place & 1 == 1
    }

    pub fn id_hash(self) -> Option<u64> {
        (self.id_hash != NO_ID).then_some(self.id_hash)
    }

    pub fn encode(self, out: &mut Vec<u8>) {
        out.extend_from_slice([self.due_ms, self.place, self.id_hash].map(u64::to_le_bytes).as_flattened());
    }

    pub fn decode_all(record: &[u8]) -> impl Iterator<Item = Self> {
        let (entries, _) = record.as_chunks::<8>().0.as_chunks::<3>();
        entries.iter().map(|words| {
            let [due_ms, place, id_hash] = words.map(u64::from_le_bytes);
            Self { due_ms, place, id_hash }
        })
    }
}

/// A position for each of the queue's lanes, which only rises.
#[derive(Clone, Debug, Default)]
pub(super) struct Marks(pub Vec<u64>);

impl Marks {
    pub fn raise(&mut self, lane: u8, position: u64) {
        let lane = usize::from(lane);
        if self.0.len() <= lane {
            self.0.resize(lane + 1, 0);
        }
        self.0[lane] = self.0[lane].max(position);
    }

    fn get(&self, lane: usize) -> u64 {
        self.0.get(lane).copied().unwrap_or(0)
    }

    pub fn is_past(&self, due: Due) -> bool {
        due.position < self.get(due.lane.into())
    }

    pub fn has_reached(&self, other: &Self) -> bool {
        other.0.iter().enumerate().all(|(lane, &position)| position <= self.get(lane))
    }
}
