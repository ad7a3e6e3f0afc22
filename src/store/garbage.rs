//! Files to be removed, each once the journal no longer refers to it, and files to be set aside.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};

use super::disk::{Disk, allow};
use super::job::{Backoff, JobKind, Outcome};
use super::names::{Name, SET_ASIDE_ENDING};
use super::shelf::Segment;
use super::{Job, LaneKey};

/// So that a spill need not wait long behind the removal of a huge queue.
const FILES_PER_JOB: usize = 4;

type Names = Box<dyn Iterator<Item = Name>>;

#[derive(Default)]
pub(super) struct Garbage {
    /// Each with the group that must be synced first, in rising order.
    waiting: VecDeque<(u64, Names)>,
    to_set_aside: Vec<Name>,
    /// What the job in flight sets aside and removes. It is tried again after a shortage.
    batch: (Vec<Name>, Vec<Name>),
    /// Files that spills made while others waited to go. The next job takes as many more, to keep up.
    arrears: usize,
    backoff: Backoff,
}

impl Garbage {
    /// `sequence` is the open group's, or 0 if the journal never referred to the files.
    pub fn add_all(&mut self, names: impl Iterator<Item = Name> + 'static, sequence: u64) {
        match sequence {
            0 => self.waiting.push_front((0, Box::new(names))),
            _ => self.waiting.push_back((sequence, Box::new(names))),
        }
    }

    pub fn add(&mut self, name: Name, sequence: u64) {
        self.add_all(std::iter::once(name), sequence);
    }

    pub fn add_segments(&mut self, lane: LaneKey, segments: VecDeque<Segment>, sequence: u64) {
        self.add_all(segments.into_iter().map(move |segment| segment.layout.name(lane)), sequence);
    }

    pub fn count_new_file(&mut self) {
        self.arrears += usize::from(!self.waiting.is_empty());
    }

    pub fn set_aside(&mut self, name: Name) {
        if self.to_set_aside.last() != Some(&name) {
            self.to_set_aside.push(name);
        }
    }

    pub fn next_job(&mut self, synced: u64, now_ms: u64) -> Option<Job> {
        let (kept, removed) = &mut self.batch;
        kept.append(&mut self.to_set_aside);
        while removed.len() < FILES_PER_JOB + self.arrears
            && let Some((_, names)) = self.waiting.front_mut().filter(|(sequence, _)| *sequence <= synced)
        {
            match names.next() {
                Some(name) => removed.push(name),
                None => drop(self.waiting.pop_front()),
            }
        }
        self.arrears = if self.waiting.is_empty() { 0 } else { self.arrears.saturating_sub(removed.len()) };
        if self.backoff.is_pausing(now_ms) || (kept.is_empty() && removed.is_empty()) {
            return None;
        }
        let (kept, removed) = self.batch.clone();
        Some(Job::new(JobKind::Write, move |disk| {
            let remove = |name: &Name| allow(ErrorKind::NotFound, disk.remove(&name.to_string()));
            let result = kept.iter().try_for_each(|name| set_aside(disk, &name.to_string()));
            Outcome::Removed(result.and_then(|()| removed.iter().try_for_each(remove)))
        }))
    }

    pub fn complete(&mut self, result: io::Result<()>, now_ms: u64) -> Result<(), String> {
        if self.backoff.judge("remove a segment", result, now_ms)? {
            self.batch = Default::default();
        }
        Ok(())
    }

    pub fn deadline(&self) -> Option<u64> {
        self.backoff.deadline()
    }
}

/// Gives a damaged file a second name, which the store never removes.
pub(super) fn set_aside(disk: &dyn Disk, name: &str) -> io::Result<()> {
    let linked = disk.link(name, &format!("{name}{SET_ASIDE_ENDING}"));
    allow(ErrorKind::NotFound, allow(ErrorKind::AlreadyExists, linked))?;
    disk.sync_folder()
}
