//! Lanes of messages, in memory and on disk. `docs/storage.md` describes the format.
//!
//! A lane's newest messages are in its `window`, in memory, and the older ones on its `shelf` of segment
//! files. The `journal` says what is durable: it holds the window's durable messages, and a summary of
//! each segment. A running [`Store`] does no I/O: it emits [`Job`]s and is told their results.

mod carry;
mod check;
mod compaction;
mod disk;
mod error;
mod folder;
mod garbage;
mod job;
mod journal;
mod lanes;
mod memory;
mod names;
mod options;
mod positions;
mod reading;
mod record;
mod recovery;
mod salvage;
mod segment;
mod shelf;
mod soundness;
mod spill;
#[cfg(test)]
mod tests;
mod turn;
mod types;
mod window;

use std::collections::{BTreeSet, VecDeque};

pub use check::{Damage, Report, check};
pub use disk::{Disk, Faults, FileDisk, MemoryDisk, drop_spare_buffers, is_direct_refused, is_shortage};
pub use error::StoreError;
pub use folder::DataFolder;
pub use job::{Completion, GroupWrite, Job, JobKind};
pub use options::Options;
pub use reading::MOST_LOADS;
pub use recovery::{Recovered, open};
pub use types::{Entry, Lane, LaneKey, Lent, Read, Tally};

use crate::message::{Message, QueueId};

/// One shard's lanes.
///
/// A turn is any number of calls followed by [`Store::end_turn`]. A crash keeps a prefix of whole turns.
/// After each turn, run what [`Store::next_job`] gives, and hand the results to [`Store::complete`].
pub struct Store {
    options: Options,
    random: fastrand::Rng,
    lanes: lanes::Lanes,
    recovered: Vec<(LaneKey, Lane)>,
    /// Queues that may have lost records, and have not asked since.
    damaged: BTreeSet<QueueId>,
    journal: journal::Journal,
    /// The message of this turn's latest `Fact::Message`.
    last_journaled: Option<Message>,
    ticket: u64,
    memory: memory::Memory,
    reading: reading::Reading,
    carry: carry::Carry,
    garbage: garbage::Garbage,
    /// Mostly dead segments, by lane and first position, each with the time to compact it.
    compactions: VecDeque<(u64, Lane, u64)>,
    /// Since the last compaction.
    spilled_bytes: usize,
    /// One job at a time writes, copies or removes segments, so none of them races another.
    is_writing: bool,
    was_removing: bool,
    write_backoff: job::Backoff,
    jobs: VecDeque<Job>,
    phase: turn::Phase,
    now_ms: u64,
    wants_turn: bool,
}
