//! The journal's files: in use, spare, or on their way from the one to the other.
//!
//! A spare file already has its blocks, which makes syncs fast and leaves room on a full disk. Its name
//! has a new salt, which voids whatever it held before.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::ops::RangeInclusive;
use std::sync::{Arc, Once};

use super::Tail;
use crate::store::Options;
use crate::store::disk::{Disk, allow};
use crate::store::job::{Backoff, Job, JobKind, Outcome, with_reserve};
use crate::store::names::{JournalId, Name, RESERVE};

/// One to carry the oldest file's facts forward into, and one for settlements meanwhile.
const LEAST_SPARES: usize = 2;
const MOST_SPARES: usize = 3;

#[derive(Clone)]
pub struct JournalFile {
    pub name: Arc<str>,
    pub number: u32,
    pub salt: u64,
    pub length: u64,
    /// How much of it groups have taken.
    pub filled: u64,
}

impl JournalFile {
    pub fn new(journal: JournalId, number: u32, salt: u64, length: u64) -> Self {
        Self {
            name: Name::Journal { journal, number, salt }.to_string().into(),
            number,
            salt,
            length,
            filled: 0,
        }
    }
}

/// One at a time, so that files vanish oldest first and no number is left out: a gap is damage.
#[derive(Clone)]
enum Step {
    Make(JournalFile),
    Reuse(Arc<str>, JournalFile),
    Remove(Arc<str>),
}

pub struct Files {
    id: JournalId,
    options: Options,
    random: fastrand::Rng,
    used: VecDeque<JournalFile>,
    spare: VecDeque<JournalFile>,
    /// The newest file, if it was never filled to its length. The next spare takes its name.
    unfinished: Option<JournalFile>,
    last_number: u32,
    /// The files below this number are not needed once the group with that sequence number is synced.
    retired: (u32, u64),
    step: Option<Step>,
    is_stepping: bool,
    /// A group is waiting for a file.
    is_awaited: bool,
    backoff: Backoff,
}

impl Files {
    pub fn new(id: JournalId, mut tail: Tail, options: &Options, random: fastrand::Rng) -> Self {
        let last_number = tail.spare.back().or(tail.used.back()).map_or(0, |file| file.number);
        let unfinished = tail.spare.pop_back_if(|file| file.length < options.journal_file_bytes);
        Self {
            id,
            options: *options,
            random,
            last_number,
            used: tail.used,
            spare: tail.spare,
            unfinished,
            retired: (0, 0),
            step: None,
            is_stepping: false,
            is_awaited: false,
            backoff: Backoff::default(),
        }
    }

    pub fn id(&self) -> JournalId {
        self.id
    }

    /// What is stated now goes to the file of this number, or to a later one. Never 0.
    #[inline]
    pub fn current(&self) -> u32 {
        self.used.back().map_or(1, |file| file.number)
    }

    pub fn oldest_needed(&self) -> u32 {
        self.used.front().map_or(0, |file| file.number).max(self.retired.0)
    }

    /// Finds a group its place. One that is larger than a file makes the file longer.
    pub fn place(&mut self, bytes: u64) -> Option<(JournalFile, u64)> {
        let fits =
            self.used.back().is_some_and(|file| file.filled == 0 || file.filled + bytes <= file.length);
        self.is_awaited = !fits && self.spare.is_empty();
        if !fits {
            self.used.push_back(self.spare.pop_front()?);
        }
        let file = self.used.back_mut()?;
        file.filled += bytes;
        file.length = file.length.max(file.filled);
        Some((file.clone(), file.filled - bytes))
    }

    /// The numbers of the old files that it is time to free. `live_bytes` is what it would take to state
    /// everything again.
    pub fn worth_freeing(&self, live_bytes: u64) -> Option<RangeInclusive<u32>> {
        let (oldest, closed_count) = (self.used.front()?.number, self.used.len() - 1);
        if oldest < self.retired.0 {
            return None;
        }
        // With room to spare the last full file stays: with consumers that keep up, it holds all that is live.
        let (kept_count, kept_bytes) =
            if self.is_starved() { (0, live_bytes + live_bytes / 8) } else { (1, 2 * live_bytes) };
        let mut bytes = 0;
        let newest = self.used.range(..closed_count).rev().enumerate().find(|(newer_count, file)| {
            bytes += file.filled;
            *newer_count >= kept_count && bytes > kept_bytes
        })?;
        Some(oldest..=newest.1.number)
    }

    /// What can be written without asking the disk for more.
    pub fn room_bytes(&self) -> u64 {
        self.used
            .back()
            .into_iter()
            .chain(&self.spare)
            .map(|file| file.length.saturating_sub(file.filled))
            .sum()
    }

    pub fn retire(&mut self, below: u32, once_synced: u64) {
        self.retired = (below, once_synced);
    }

    #[inline]
    pub fn is_starved(&self) -> bool {
        self.backoff.is_short() && self.spare.len() < LEAST_SPARES
    }

    pub fn is_awaited(&self) -> bool {
        self.is_awaited && self.spare.is_empty()
    }

    pub fn is_stuck(&self) -> bool {
        self.is_awaited() && self.backoff.deadline().is_some()
    }

    pub fn is_stepping(&self) -> bool {
        self.is_stepping
    }

    pub fn deadline(&self) -> Option<u64> {
        self.backoff.deadline()
    }

    fn next_file(&mut self) -> JournalFile {
        if let Some(file) = self.unfinished.take() {
            return JournalFile { length: self.options.journal_file_bytes, ..file };
        }
        self.last_number += 1;
        JournalFile::new(self.id, self.last_number, self.random.u64(..), self.options.journal_file_bytes)
    }

    fn next_step(&mut self, synced: u64, is_pausing: bool) -> Option<Step> {
        let (below, once_synced) = self.retired;
        if let Some(old) = self.used.pop_front_if(|file| file.number < below && once_synced <= synced) {
            let is_wanted = self.spare.len() < MOST_SPARES && old.length >= self.options.journal_file_bytes;
            return Some(if is_wanted {
                Step::Reuse(old.name, self.next_file())
            } else {
                Step::Remove(old.name)
            });
        }
        let is_in_use = self.is_awaited || !self.used.is_empty();
        (is_in_use && self.spare.len() < LEAST_SPARES && !is_pausing).then(|| Step::Make(self.next_file()))
    }

    pub fn next_job(&mut self, synced: u64, now_ms: u64) -> Option<Job> {
        let is_pausing = self.backoff.is_pausing(now_ms);
        if self.is_stepping || (is_pausing && self.step.is_some()) {
            return None;
        }
        let step = self.step.take().or_else(|| self.next_step(synced, is_pausing))?;
        (self.step, self.is_stepping) = (Some(step.clone()), true);
        let is_urgent = self.is_awaited() && !self.used.is_empty();
        let reserve_bytes = (self.spare.len() + 1 >= LEAST_SPARES).then_some(self.options.reserve_bytes);
        Some(Job::new(JobKind::Journal, move |disk| {
            Outcome::JournalFile(step.run(disk, is_urgent, reserve_bytes))
        }))
    }

    pub fn complete(&mut self, result: io::Result<()>, now_ms: u64) -> Result<(), String> {
        self.is_stepping = false;
        let is_done = self.backoff.judge("prepare a journal file", result, now_ms)?;
        match self.step.take_if(|step| is_done || matches!(step, Step::Make(_))) {
            Some(Step::Make(file) | Step::Reuse(_, file)) if is_done => self.spare.push_back(file),
            Some(Step::Make(file)) => self.unfinished = Some(file),
            _ => {}
        }
        Ok(())
    }
}

impl Step {
    /// It may run again after a shortage.
    fn run(&self, disk: &dyn Disk, is_urgent: bool, reserve_bytes: Option<u64>) -> io::Result<()> {
        match self {
            Self::Make(file) if is_urgent => with_reserve(disk, || make(disk, file))?,
            Self::Make(file) => make(disk, file)?,
            Self::Remove(old) => allow(ErrorKind::NotFound, disk.remove(old))?,
            Self::Reuse(old, file) => allow(ErrorKind::NotFound, disk.rename(old, &file.name))?,
        }
        disk.sync_folder()?;
        if let Self::Reuse(_, file) = self
            && disk.length(&file.name)? > file.length
        {
            disk.truncate(&file.name, file.length)?;
        }
        reserve_bytes.inspect(|&bytes| make_reserve(disk, bytes));
        Ok(())
    }
}

fn make(disk: &dyn Disk, file: &JournalFile) -> io::Result<()> {
    let zeros = vec![0; file.length.min(256 << 10) as usize];
    let fill = |offset: u64| {
        disk.write(&file.name, offset, &zeros[..zeros.len().min((file.length - offset) as usize)])
    };
    disk.create(&file.name)?;
    let result =
        (0..file.length).step_by(zeros.len()).try_for_each(fill).and_then(|()| disk.sync(&file.name));
    if result.is_err() {
        disk.truncate(&file.name, 0)?;
    }
    result
}

/// Without room for it, the journal still has its spares; the next step tries again.
fn make_reserve(disk: &dyn Disk, bytes: u64) {
    static WARNING: Once = Once::new();
    if !disk.length(RESERVE).is_ok_and(|length| length >= bytes)
        && let Err(error) = disk.create(RESERVE).and_then(|()| disk.allocate(RESERVE, bytes))
    {
        WARNING.call_once(|| tracing::warn!(%error, "cannot keep room in reserve for a full disk"));
        disk.remove(RESERVE).ok();
    }
}
