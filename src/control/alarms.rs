//! Blocks publishers while memory or disk is low, and declares while memory is. Only traffic, an operator's
//! change or a raised alarm makes it look.

use std::fs::{self, File, OpenOptions};
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender};
use std::time::Duration;

use bytesize::ByteSize;
use rustix::fs::{FallocateFlags, fallocate, fstatvfs};

use super::clock_watch::ClockWatch;
use super::resources::{own_memory, usable_memory};
use super::writer::Command;
use crate::engine::Envelope;
use crate::shard::{Mailboxes, receive_or_trim};

const MIB: u64 = 1024 * 1024;
/// Kept in a file and given up when something else fills the disk, so that acks can still be recorded.
const RESERVE_BYTES: u64 = 8 * MIB;
const RECHECK_PAUSE: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum MemoryLimit {
    /// A share of [`usable_memory`].
    Relative(f64),
    Bytes(u64),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Limits {
    pub memory: MemoryLimit,
    /// The free space below which publishers are blocked. By default it follows the number of shards.
    pub disk_free: Option<MemoryLimit>,
}

impl Default for Limits {
    fn default() -> Self {
        Self { memory: MemoryLimit::Relative(0.6), disk_free: None }
    }
}

/// All in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Readings {
    pub memory_used: u64,
    pub memory_limit: u64,
    pub disk_free: u64,
    pub disk_free_limit: u64,
}

impl Readings {
    pub fn memory_alarm(&self) -> bool {
        self.memory_used > self.memory_limit
    }

    pub fn disk_alarm(&self) -> bool {
        self.disk_free < self.disk_free_limit
    }

    /// In the words of RabbitMQ's `connection.blocked`.
    pub fn alarm(&self) -> Option<&'static str> {
        match (self.memory_alarm(), self.disk_alarm()) {
            (true, true) => Some("low on memory & disk"),
            (true, false) => Some("low on memory"),
            (false, true) => Some("low on disk"),
            (false, false) => None,
        }
    }
}

pub struct Gauges {
    folder: File,
    reserve_path: PathBuf,
    memory_limit: u64,
    disk_free_limit: u64,
}

impl Gauges {
    /// `file` is any file in the data folder.
    pub fn new(file: &Path, limits: Limits, shard_count: u16) -> io::Result<Self> {
        let folder = File::open(file.with_file_name("."))?;
        let volume = fstatvfs(&folder)?;
        let bytes = |limit| match limit {
            MemoryLimit::Relative(share) => (share * usable_memory() as f64) as u64,
            MemoryLimit::Bytes(bytes) => bytes,
        };
        // Room for what each shard has accepted and not yet written when the alarm reaches it.
        let in_flight = (64 + 32 * u64::from(shard_count)) * MIB;
        let disk_free_limit =
            limits.disk_free.map_or(in_flight.min(volume.f_blocks * volume.f_frsize / 4), bytes);
        let reserve_path = file.with_file_name("reserve");
        Ok(Self { folder, reserve_path, memory_limit: bytes(limits.memory), disk_free_limit })
    }

    /// What cannot be measured raises no alarm.
    pub fn read(&self) -> Readings {
        Readings {
            memory_used: own_memory().unwrap_or(0),
            memory_limit: self.memory_limit,
            disk_free: fstatvfs(&self.folder).map_or(u64::MAX, |volume| volume.f_bavail * volume.f_frsize),
            disk_free_limit: self.disk_free_limit,
        }
    }

    fn hold_reserve(&self) -> io::Result<()> {
        let file = OpenOptions::new()
            .write(true)
            .create(true)
            .truncate(false)
            .mode(0o600)
            .open(&self.reserve_path)?;
        Ok(fallocate(file, FallocateFlags::empty(), 0, RESERVE_BYTES)?)
    }
}

pub enum Signal {
    Check,
    Stop,
}

pub struct Monitor {
    pub gauges: Arc<Gauges>,
    pub mailboxes: Mailboxes<Envelope>,
    pub commands: Sender<Command>,
    pub clock: ClockWatch,
}

impl Monitor {
    pub fn run(mut self, signals: &Receiver<Signal>) {
        let mut alarm = None;
        let mut reserve_held = None;
        loop {
            let readings = self.gauges.read();
            if readings.alarm() != alarm {
                alarm = readings.alarm();
                let _ = self.commands.send(Command::SetMemoryLow(readings.memory_alarm()));
                self.mailboxes.broadcast(|_| Envelope::Alarm(alarm.map(Arc::from)));
                log(&readings);
            }
            reserve_held = self.tend_reserve(&readings, reserve_held);
            let signal = match alarm {
                Some(_) => signals.recv_timeout(RECHECK_PAUSE),
                None => receive_or_trim(signals),
            };
            if self.clock.is_save_due() {
                let _ = self.commands.send(Command::SaveClock);
            }
            if matches!(signal, Ok(Signal::Stop) | Err(RecvTimeoutError::Disconnected)) {
                return;
            }
        }
    }

    /// `held` is `None` until the first decision.
    fn tend_reserve(&self, readings: &Readings, held: Option<bool>) -> Option<bool> {
        if readings.disk_free < RESERVE_BYTES && held != Some(false) {
            let _ = fs::remove_file(&self.gauges.reserve_path);
            Some(false)
        } else if readings.disk_free > readings.disk_free_limit.saturating_add(2 * RESERVE_BYTES)
            && held != Some(true)
        {
            if let Err(error) = self.gauges.hold_reserve() {
                tracing::warn!(%error, "cannot set space aside for a full disk");
            }
            Some(true)
        } else {
            held
        }
    }
}

fn log(readings: &Readings) {
    let Some(cause) = readings.alarm() else { return tracing::info!("publishers are no longer blocked") };
    tracing::warn!(
        memory_used = %ByteSize(readings.memory_used),
        memory_limit = %ByteSize(readings.memory_limit),
        disk_free = %ByteSize(readings.disk_free),
        disk_free_limit = %ByteSize(readings.disk_free_limit),
        "publishers are blocked: {cause}"
    );
}
