//! The names of the store's files. They are made of numbers only, never of a client's text.

use std::fmt;

use super::LaneKey;
use crate::message::QueueId;

pub const RESERVE: &str = "reserve";
pub const SET_ASIDE_ENDING: &str = ".damaged";

/// One shard's journal. A new generation begins when the journals are rewritten.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct JournalId {
    pub generation: u32,
    pub shard: u16,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Name {
    /// An empty file that says which journals count.
    Generation {
        generation: u32,
        shard_count: u16,
    },
    Journal {
        journal: JournalId,
        number: u32,
        salt: u64,
    },
    /// Left by a clean stop.
    Stop {
        journal: JournalId,
    },
    Segment {
        lane: LaneKey,
        salt: u64,
    },
}

impl fmt::Display for Name {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match *self {
            Self::Generation { generation, shard_count } => {
                write!(out, "{generation}-{shard_count}.generation")
            }
            Self::Journal { journal: JournalId { generation, shard }, number, salt } => {
                write!(out, "{generation}-{shard}-{number}-{salt}.journal")
            }
            Self::Stop { journal: JournalId { generation, shard } } => {
                write!(out, "{generation}-{shard}.stop")
            }
            Self::Segment { lane, salt } => write!(out, "{}-{}-{salt}.segment", lane.queue.0, lane.number),
        }
    }
}

impl Name {
    pub fn parse(text: &str) -> Option<Self> {
        let (stem, ending) = text.split_once('.')?;
        let numbers: Vec<u64> = stem.split('-').map(|part| part.parse().ok()).collect::<Option<_>>()?;
        let journal = |generation, shard| JournalId { generation: generation as u32, shard: shard as u16 };
        let name = match (ending, &numbers[..]) {
            ("generation", &[generation @ 1..=u64::MAX, shards @ 1..=u64::MAX]) => {
                Self::Generation { generation: generation as u32, shard_count: shards as u16 }
            }
            ("journal", &[generation, shard, number @ 1..=u64::MAX, salt]) => {
                Self::Journal { journal: journal(generation, shard), number: number as u32, salt }
            }
            ("stop", &[generation, shard]) => Self::Stop { journal: journal(generation, shard) },
            ("segment", &[queue, number, salt]) => {
                Self::Segment { lane: LaneKey { queue: QueueId(queue), number: number as u32 }, salt }
            }
            _ => return None,
        };
        // Also refuses numbers that the casts cut short.
        (name.to_string() == text).then_some(name)
    }
}
