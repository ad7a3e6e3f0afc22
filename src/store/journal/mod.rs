//! A shard's journal: facts, gathered into groups of whole turns, with one group in flight at a time.

pub mod fact;
mod files;
pub mod replay;

use std::collections::VecDeque;
use std::time::{Duration, Instant};
use std::{io, mem};

use fact::{Fact, GROUP_HEADER_BYTES, GroupHeader, GroupPlace, LaneFact};
pub use files::{Files, JournalFile};

use super::disk::BLOCK_BYTES;
use super::job::{Backoff, GroupWrite, Job};
use super::names::JournalId;
use super::record::Buffer;
use super::{LaneKey, Options, record};

/// How long facts that nobody waits for may wait for others to share their write.
const LAZY_MS: u64 = 40;

/// Where a journal goes on.
#[derive(Default)]
pub struct Tail {
    /// The files that have groups, oldest first.
    pub used: VecDeque<JournalFile>,
    pub spare: VecDeque<JournalFile>,

    pub last_sequence: u64,
    pub last_place: GroupPlace,
}

pub struct Journal {
    pub files: Files,
    random: fastrand::Rng,
    /// The group being gathered, with room for its header, and the salt of its facts.
    open: Buffer,
    salt: u64,
    /// When the open group is to be written; `None` while there is no need to.
    due_ms: Option<u64>,
    /// The last group's buffer, for the next but one.
    idle_buffer: Buffer,
    /// A group of this size does not wait for more.
    full_bytes: usize,
    sealed: u64,
    synced: u64,
    pub sync_count: u64,
    pub sync_time: Duration,
    last_place: GroupPlace,
    /// A group that found no room, and is to be written again.
    refused: Option<GroupWrite>,
    backoff: Backoff,
    now_ms: u64,
}

impl Journal {
    pub fn new(id: JournalId, tail: Tail, options: &Options, seed: u64) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut open = Buffer::new();
        open.resize(GROUP_HEADER_BYTES, 0);
        Self {
            open,
            salt: random.u64(..),
            due_ms: None,
            idle_buffer: Buffer::new(),
            full_bytes: options.unwritten_bytes / 2,
            sealed: tail.last_sequence,
            synced: tail.last_sequence,
            sync_count: 0,
            sync_time: Duration::ZERO,
            last_place: tail.last_place,
            refused: None,
            backoff: Backoff::default(),
            now_ms: 0,
            files: Files::new(id, tail, options, random.fork()),
            random,
        }
    }

    /// Gives the sequence number of the group that the fact is in.
    #[inline]
    pub fn state(&mut self, lane: LaneKey, fact: Fact, bytes: &[u8]) -> u64 {
        let fact = LaneFact { lane: lane.into(), fact };
        record::write(&mut self.open, self.salt, 0, &fact, bytes);
        self.open_sequence()
    }

    /// The number of the open group, which will now be written even if it stays empty.
    #[inline]
    pub fn open_sequence(&mut self) -> u64 {
        // The clock is set at the end of the turn.
        self.due_ms.get_or_insert(u64::MAX);
        self.sealed + 1
    }

    #[inline]
    pub fn hurry(&mut self) {
        self.due_ms = self.due_ms.map(|_| 0);
    }

    #[inline]
    pub fn synced(&self) -> u64 {
        self.synced
    }

    #[inline]
    pub fn unwritten_bytes(&self) -> usize {
        self.open.len()
    }

    pub fn last_place(&self) -> GroupPlace {
        self.last_place
    }

    pub fn is_flushed(&self) -> bool {
        self.due_ms.is_none() && self.synced == self.sealed
    }

    /// Whether the disk is so full that what room the journal has must be left to settlements.
    #[inline]
    pub fn is_starved(&self) -> bool {
        self.backoff.is_short() || self.files.is_starved()
    }

    /// Whether a group is waiting for room that the disk did not have.
    pub fn is_stuck(&self) -> bool {
        self.refused.is_some() || self.files.is_stuck()
    }

    /// To be called between turns only.
    pub fn advance(&mut self, now_ms: u64, jobs: &mut VecDeque<Job>) {
        self.now_ms = now_ms;
        self.due_ms = self.due_ms.map(|due| due.min(now_ms + LAZY_MS));
        if !self.backoff.is_pausing(now_ms) {
            jobs.extend(self.refused.take().map(Job::from));
        }
        let is_full = self.open.len() >= self.full_bytes;
        if self.synced == self.sealed && self.due_ms.is_some_and(|due| due <= now_ms || is_full) {
            jobs.extend(self.seal().map(Job::from));
        }
        jobs.extend(self.files.next_job(self.synced, now_ms));
    }

    fn seal(&mut self) -> Option<GroupWrite> {
        let length = self.open.len();
        let padded = length.next_multiple_of(BLOCK_BYTES);
        let (file, offset) = self.files.place(padded as u64)?;
        let place = GroupPlace { file: file.number, offset, length: length as u64, salt: self.salt };
        self.sealed += 1;
        let previous = mem::replace(&mut self.last_place, place);
        let header =
            GroupHeader { sequence: self.sealed, oldest_file: self.files.oldest_needed(), place, previous };

        let mut next = mem::take(&mut self.idle_buffer);
        next.clear();
        record::write(&mut next, file.salt, offset, &header, &[]);
        self.open[..GROUP_HEADER_BYTES].copy_from_slice(&next);
        self.open.resize(padded, 0);
        (self.salt, self.due_ms) = (self.random.u64(..), None);
        Some(GroupWrite {
            file: file.name,
            offset,
            bytes: mem::replace(&mut self.open, next),
            sealed_at: Instant::now(),
        })
    }

    pub fn complete_group(&mut self, group: GroupWrite, result: io::Result<()>) -> Result<(), String> {
        if !self.backoff.judge("write the journal", result, self.now_ms)? {
            self.refused = Some(group);
            return Ok(());
        }
        self.synced = self.sealed;
        self.sync_count += 1;
        self.sync_time += group.sealed_at.elapsed();
        // Only one that a huge message has stretched is given back.
        if group.bytes.capacity() <= 8 * self.full_bytes {
            self.idle_buffer = group.bytes;
        }
        Ok(())
    }

    pub fn shrink_buffers(&mut self) {
        self.open.shrink_to_fit();
        self.idle_buffer = Buffer::new();
    }

    pub fn complete_file(&mut self, result: io::Result<()>) -> Result<(), String> {
        self.files.complete(result, self.now_ms)
    }

    pub fn next_deadline(&self) -> Option<u64> {
        let can_write = self.synced == self.sealed && !self.files.is_awaited();
        let due = self.due_ms.filter(|_| can_write).map(|due| due.min(self.now_ms + LAZY_MS));
        [due, self.backoff.deadline(), self.files.deadline()].into_iter().flatten().min()
    }
}
