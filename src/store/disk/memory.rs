//! The disk's seeded twin, which does the worst that a real one may.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::path::Path;
use std::sync::{Mutex, MutexGuard};

use bytes::Bytes;

use super::Disk;

/// A power cut keeps or loses each unsynced piece of this size by itself.
const SECTOR_BYTES: usize = 512;

#[derive(Clone, Copy, Debug, Default)]
pub struct Faults {
    /// The files together cannot grow beyond this.
    pub capacity_bytes: Option<u64>,
    /// The chance that a write or a sync fails with an I/O error.
    pub failure_chance: f64,
    /// This many more reads fail with `EIO`.
    pub failing_reads: u32,
    /// After this many more changes the power is off: every call fails until [`MemoryDisk::crash`].
    pub changes_until_power_cut: Option<u64>,
    /// Syncs of files whose names end so do nothing, to show that a test notices a missing sync.
    pub ignore_syncs_of: Option<&'static str>,
}

pub struct MemoryDisk(Mutex<State>);

struct State {
    random: fastrand::Rng,
    faults: Faults,
    changes: u64,
    contents: BTreeMap<u64, Content>,
    next_content: u64,
    names: BTreeMap<String, u64>,
    synced_names: BTreeMap<String, u64>,
    /// Each step is atomic: a rename is one step of two names.
    unsynced_steps: Vec<Vec<(String, Option<u64>)>>,
}

#[derive(Default)]
struct Content {
    current: Vec<u8>,
    synced: Vec<u8>,
    unsynced: Vec<Change>,
}

enum Change {
    Write(usize, Vec<u8>),
    Truncate(usize),
}

fn write_into(file: &mut Vec<u8>, offset: usize, bytes: &[u8]) {
    file.resize(file.len().max(offset + bytes.len()), 0);
    file[offset..][..bytes.len()].copy_from_slice(bytes);
}

impl Content {
    /// Puts on the platter those unsynced sectors and truncations that `keeps` picks.
    fn persist(&mut self, mut keeps: impl FnMut() -> bool) {
        for change in self.unsynced.drain(..) {
            match change {
                Change::Truncate(length) if keeps() => self.synced.resize(length, 0),
                Change::Truncate(_) => {}
                Change::Write(mut offset, bytes) => {
                    let mut rest = &bytes[..];
                    while !rest.is_empty() {
                        let piece;
                        (piece, rest) = rest.split_at(rest.len().min(SECTOR_BYTES - offset % SECTOR_BYTES));
                        if keeps() {
                            write_into(&mut self.synced, offset, piece);
                        }
                        offset += piece.len();
                    }
                }
            }
        }
    }
}

impl State {
    fn check_power(&self) -> io::Result<()> {
        match self.faults.changes_until_power_cut {
            Some(0) => Err(io::Error::other("the power is off")),
            _ => Ok(()),
        }
    }

    fn begin_change(&mut self) -> io::Result<()> {
        self.check_power()?;
        self.changes += 1;
        self.faults.changes_until_power_cut = self.faults.changes_until_power_cut.map(|left| left - 1);
        Ok(())
    }

    fn fails(&mut self) -> bool {
        self.faults.failure_chance > 0.0 && self.random.f64() < self.faults.failure_chance
    }

    fn content(&mut self, name: &str) -> io::Result<&mut Content> {
        self.check_power()?;
        let number = self.names.get(name).ok_or(ErrorKind::NotFound)?;
        Ok(self.contents.get_mut(number).expect("a name has a content"))
    }

    fn used_bytes(&self) -> u64 {
        self.names.values().map(|number| self.contents[number].current.len() as u64).sum()
    }

    fn change_names(&mut self, step: Vec<(String, Option<u64>)>) {
        apply_step(&mut self.names, &step);
        self.unsynced_steps.push(step);
    }

    fn forget_unnamed(&mut self) {
        let named: std::collections::BTreeSet<_> = self.names.values().copied().collect();
        self.contents.retain(|number, _| named.contains(number));
    }
}

fn apply_step(names: &mut BTreeMap<String, u64>, step: &[(String, Option<u64>)]) {
    for (name, content) in step {
        match content {
            Some(content) => names.insert(name.clone(), *content),
            None => names.remove(name),
        };
    }
}

impl MemoryDisk {
    pub fn new(seed: u64) -> Self {
        Self(Mutex::new(State {
            random: fastrand::Rng::with_seed(seed),
            faults: Faults::default(),
            changes: 0,
            contents: BTreeMap::new(),
            next_content: 0,
            names: BTreeMap::new(),
            synced_names: BTreeMap::new(),
            unsynced_steps: Vec::new(),
        }))
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().expect("no call panics")
    }

    pub fn faults(&self) -> Faults {
        self.state().faults
    }

    pub fn set_faults(&self, faults: Faults) {
        self.state().faults = faults;
    }

    /// Cuts the power and brings it back. Any subset of the unsynced sectors and names survives.
    pub fn crash(&self) {
        let state = &mut *self.state();
        let random = &mut state.random;
        let chance = |random: &mut fastrand::Rng| [0.0, 0.5, 0.9, 1.0][random.usize(..4)];
        let kept = chance(random);
        for step in state.unsynced_steps.drain(..).filter(|_| random.f64() < kept) {
            apply_step(&mut state.synced_names, &step);
        }
        for content in state.contents.values_mut() {
            let kept = chance(random);
            content.persist(|| random.f64() < kept);
            content.current.clone_from(&content.synced);
        }
        state.names = state.synced_names.clone();
        state.faults.changes_until_power_cut = None;
        state.forget_unnamed();
    }

    /// Flips a byte on the platter.
    pub fn damage(&self, name: &str, offset: usize) {
        let mut state = self.state();
        let content = state.content(name).expect("a file to damage");
        for bytes in [&mut content.current, &mut content.synced] {
            bytes.get_mut(offset).into_iter().for_each(|byte| *byte ^= 0x55);
        }
    }

    pub fn used_bytes(&self) -> u64 {
        self.state().used_bytes()
    }

    /// How many calls have changed or synced something.
    pub fn changes(&self) -> u64 {
        self.state().changes
    }
}

impl Disk for MemoryDisk {
    fn list(&self) -> io::Result<Vec<String>> {
        let state = self.state();
        state.check_power()?;
        Ok(state.names.keys().cloned().collect())
    }

    fn length(&self, name: &str) -> io::Result<u64> {
        Ok(self.state().content(name)?.current.len() as u64)
    }

    fn create(&self, name: &str) -> io::Result<()> {
        if self.length(name).is_ok() {
            return self.truncate(name, 0);
        }
        let mut state = self.state();
        state.begin_change()?;
        let number = state.next_content;
        state.next_content += 1;
        state.contents.insert(number, Content::default());
        state.change_names(vec![(name.into(), Some(number))]);
        Ok(())
    }

    fn read(&self, name: &str, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        let mut state = self.state();
        if let Some(left) = state.faults.failing_reads.checked_sub(1) {
            state.faults.failing_reads = left;
            return Err(io::Error::from_raw_os_error(libc::EIO));
        }
        let range = offset as usize..offset as usize + buffer.len();
        buffer.copy_from_slice(state.content(name)?.current.get(range).ok_or(ErrorKind::UnexpectedEof)?);
        Ok(())
    }

    fn map(&self, name: &str, range: Range<u64>) -> io::Result<Bytes> {
        let (mut state, range) = (self.state(), range.start as usize..range.end as usize);
        Ok(Bytes::copy_from_slice(state.content(name)?.current.get(range).ok_or(ErrorKind::UnexpectedEof)?))
    }

    fn write(&self, name: &str, offset: u64, bytes: &[u8]) -> io::Result<()> {
        let mut state = self.state();
        state.begin_change()?;
        let room = state.faults.capacity_bytes.map_or(u64::MAX, |all| all.saturating_sub(state.used_bytes()));
        let limit = (state.content(name)?.current.len() as u64).saturating_add(room);
        let fitting = limit.saturating_sub(offset).min(bytes.len() as u64) as usize;
        let (written, result) = if state.fails() {
            (state.random.usize(..=fitting), Err(io::Error::other("the write failed")))
        } else if fitting < bytes.len() {
            (fitting, Err(ErrorKind::StorageFull.into()))
        } else {
            (fitting, Ok(()))
        };
        if written > 0 {
            let content = state.content(name)?;
            write_into(&mut content.current, offset as usize, &bytes[..written]);
            content.unsynced.push(Change::Write(offset as usize, bytes[..written].to_vec()));
        }
        result
    }

    fn allocate(&self, name: &str, length: u64) -> io::Result<()> {
        let present = self.length(name)?;
        self.write(name, present, &vec![0; length.saturating_sub(present) as usize])
    }

    fn truncate(&self, name: &str, length: u64) -> io::Result<()> {
        let mut state = self.state();
        state.begin_change()?;
        let content = state.content(name)?;
        content.current.resize(length as usize, 0);
        content.unsynced.push(Change::Truncate(length as usize));
        Ok(())
    }

    fn sync(&self, name: &str) -> io::Result<()> {
        let mut state = self.state();
        state.begin_change()?;
        if state.faults.ignore_syncs_of.is_some_and(|ending| name.ends_with(ending)) {
            return Ok(());
        }
        let fails = state.fails();
        let mut random = state.random.fork();
        // As on Linux, what a failed sync did not write is not tried again by the next.
        state.content(name)?.persist(|| !fails || random.bool());
        if fails { Err(io::Error::other("the sync failed")) } else { Ok(()) }
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        let mut state = self.state();
        state.begin_change()?;
        let number = *state.names.get(from).ok_or(ErrorKind::NotFound)?;
        state.change_names(vec![(from.into(), None), (to.into(), Some(number))]);
        Ok(())
    }

    fn link(&self, from: &str, to: &str) -> io::Result<()> {
        let mut state = self.state();
        state.begin_change()?;
        let number = *state.names.get(from).ok_or(ErrorKind::NotFound)?;
        if state.names.contains_key(to) {
            return Err(ErrorKind::AlreadyExists.into());
        }
        state.change_names(vec![(to.into(), Some(number))]);
        Ok(())
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        let mut state = self.state();
        state.begin_change()?;
        state.names.get(name).ok_or(ErrorKind::NotFound)?;
        state.change_names(vec![(name.into(), None)]);
        Ok(())
    }

    fn sync_folder(&self) -> io::Result<()> {
        let mut state = self.state();
        state.begin_change()?;
        if state.fails() {
            return Err(io::Error::other("the sync failed"));
        }
        state.unsynced_steps.clear();
        state.synced_names = state.names.clone();
        state.forget_unnamed();
        Ok(())
    }

    fn random(&self) -> u64 {
        self.state().random.u64(..)
    }

    fn folder(&self) -> Option<&Path> {
        None
    }
}
