//! The store's sizes, and the limits that follow from them.

use super::disk::BLOCK_BYTES;

/// A larger window would be no faster, and all of it has to be replayed after a crash.
const MOST_MEMORY_BYTES: usize = 40 << 20;

/// Sizes for one shard.
#[derive(Clone, Copy, Debug)]
pub struct Options {
    /// Publishers wait while the windows hold more than this. At most 40 MiB of it is used.
    pub memory_bytes: usize,
    /// Publishers wait while more than this is waiting for the journal.
    pub unwritten_bytes: usize,
    /// With more than four shards, the files are smaller.
    pub journal_file_bytes: u64,
    /// Room that is kept for a full disk: enough to journal a message of 16 MiB, and then to spill it.
    pub reserve_bytes: u64,
    pub segment_bytes: u32,
    /// Bounds a segment's bitmap.
    pub segment_positions: u32,
    pub chunk_bytes: usize,
    /// Bounds a chunk's index.
    pub chunk_records: usize,
    /// A deliberate fault, to show that a test notices it: reuse journal files that are still needed.
    pub reuse_journal_early: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            memory_bytes: MOST_MEMORY_BYTES,
            unwritten_bytes: 1 << 20,
            journal_file_bytes: 8 << 20,
            reserve_bytes: 40 << 20,
            segment_bytes: 16 << 20,
            segment_positions: 1 << 16,
            chunk_bytes: 1 << 20,
            chunk_records: 1024,
            reuse_journal_early: false,
        }
    }
}

impl Options {
    /// Sizes so small that a few messages reach every part of the store.
    pub fn small() -> Self {
        Self {
            memory_bytes: 32 << 10,
            unwritten_bytes: 8 << 10,
            journal_file_bytes: 32 << 10,
            reserve_bytes: 160 << 10,
            segment_bytes: 24 << 10,
            segment_positions: 150,
            chunk_bytes: 2 << 10,
            chunk_records: 12,
            reuse_journal_early: false,
        }
    }

    /// Keeps the journals of many shards small enough for a small volume.
    pub(super) fn for_shards(self, shard_count: u16) -> Self {
        let eighths = (32 / u64::from(shard_count)).clamp(1, 8);
        Self {
            memory_bytes: self.memory_bytes.min(MOST_MEMORY_BYTES),
            journal_file_bytes: self.journal_file_bytes / 8 * eighths,
            ..self
        }
    }

    /// What large windows may hold together while nobody takes messages.
    pub(super) fn unread_bytes(&self) -> usize {
        self.memory_bytes / 32
    }

    /// A window of this size is worth a write of its own.
    #[inline]
    pub(super) fn large_window_bytes(&self) -> usize {
        self.memory_bytes / 160
    }

    /// Each lane adds this to the budget, so that many nearly empty queues need no files.
    pub(super) fn lane_allowance_bytes(&self) -> usize {
        self.memory_bytes / (20 << 10)
    }

    /// The most that one job moves, apart from a single larger message.
    pub(super) fn job_bytes(&self) -> usize {
        self.memory_bytes / 10
    }

    /// A segment is written in parts of this size, which stay in the processor's cache.
    pub(super) fn write_bytes(&self) -> usize {
        (self.chunk_bytes / 2).max(BLOCK_BYTES)
    }

    pub(super) fn cache_bytes(&self) -> usize {
        self.memory_bytes / 5
    }

    /// The most that one turn copies for upkeep.
    pub(super) fn step_bytes(&self) -> usize {
        self.unwritten_bytes / 2
    }
}
