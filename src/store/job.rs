//! Work for the disk, and its results.

use std::io;
use std::sync::Arc;
use std::time::Instant;

use super::disk::{Disk, allow, is_shortage};
use super::names::RESERVE;
use super::record::Buffer;
use super::{compaction, reading, spill};

/// Jobs may run at the same time and complete in any order.
pub struct Job(Work);

type Task = Box<dyn FnOnce(&dyn Disk) -> Outcome + Send>;

enum Work {
    Group(GroupWrite),
    Other(JobKind, Task),
}

/// Jobs of one kind should not wait for those of another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum JobKind {
    Journal,
    Read,
    Write,
}

pub struct Completion(pub(super) Outcome);

pub(super) enum Outcome {
    Group(GroupWrite, io::Result<()>),
    JournalFile(io::Result<()>),
    Loaded(reading::Loaded),
    Spilled(spill::Spill, io::Result<()>),
    Compacted(compaction::Compaction, io::Result<()>),
    Removed(io::Result<()>),
    Stopped(io::Result<()>),
}

impl Job {
    pub(super) fn new(kind: JobKind, work: impl FnOnce(&dyn Disk) -> Outcome + Send + 'static) -> Self {
        Self(Work::Other(kind, Box::new(work)))
    }

    pub fn kind(&self) -> JobKind {
        match self.0 {
            Work::Group(_) => JobKind::Journal,
            Work::Other(kind, _) => kind,
        }
    }

    /// For a driver that has a faster way to write the journal.
    pub fn into_group(self) -> Result<GroupWrite, Self> {
        match self.0 {
            Work::Group(group) => Ok(group),
            other => Err(Self(other)),
        }
    }

    /// Blocks until it is done.
    pub fn run(self, disk: &dyn Disk) -> Completion {
        match self.0 {
            Work::Group(group) => {
                let write = || disk.write(&group.file, group.offset, &group.bytes);
                let result = with_reserve(disk, write).and_then(|()| disk.sync(&group.file));
                group.complete(result)
            }
            Work::Other(_, work) => Completion(work(disk)),
        }
    }
}

/// Bytes to be written and synced. Their address, offset and length are multiples of 4 KiB.
pub struct GroupWrite {
    pub file: Arc<str>,
    pub offset: u64,
    pub bytes: Buffer,
    /// Only for statistics.
    pub(super) sealed_at: Instant,
}

impl GroupWrite {
    pub fn complete(self, result: io::Result<()>) -> Completion {
        Completion(Outcome::Group(self, result))
    }
}

impl From<GroupWrite> for Job {
    fn from(group: GroupWrite) -> Self {
        Self(Work::Group(group))
    }
}

/// For writes without which no room can be made: of settlements, and of compactions.
pub(super) fn with_reserve(disk: &dyn Disk, mut write: impl FnMut() -> io::Result<()>) -> io::Result<()> {
    match write() {
        Err(error) if is_shortage(&error) => {
            allow(io::ErrorKind::NotFound, disk.remove(RESERVE))?;
            write()
        }
        result => result,
    }
}

/// Holds work back for a while after the disk was short of something.
#[derive(Default)]
pub(super) struct Backoff {
    until_ms: Option<u64>,
    is_short: bool,
}

impl Backoff {
    const PAUSE_MS: u64 = 100;

    /// `Ok(false)` after a shortage. Any other error is final.
    pub fn judge(&mut self, work: &str, result: io::Result<()>, now_ms: u64) -> Result<bool, String> {
        match result {
            Ok(()) => self.is_short = false,
            Err(error) if is_shortage(&error) => {
                if !self.is_short {
                    tracing::warn!(%error, "cannot {work} for now; will keep trying");
                }
                *self = Self { until_ms: Some(now_ms + Self::PAUSE_MS), is_short: true };
            }
            Err(error) => return Err(format!("cannot {work}: {error}")),
        }
        Ok(!self.is_short)
    }

    /// Whether the last try met a shortage.
    #[inline]
    pub fn is_short(&self) -> bool {
        self.is_short
    }

    pub fn is_pausing(&mut self, now_ms: u64) -> bool {
        self.until_ms = self.until_ms.filter(|&until| now_ms < until);
        self.until_ms.is_some()
    }

    pub fn deadline(&self) -> Option<u64> {
        self.until_ms
    }
}
