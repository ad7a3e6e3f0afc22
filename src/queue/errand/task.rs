//! What an errand is asked, and what it answers.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::Filter;
use crate::amqp::Refusal;
use crate::message::QueueId;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Action {
    /// Copies messages, with at most so many bytes of each body.
    Show { truncate: usize },
    /// Looks at the first message of each priority, for [`Report::oldest_age_ms`].
    FindOldest,
    /// Not out of a stream.
    Move(QueueId),
    /// Sends each message to its [`Home`](super::Home), with this user's permissions. Not out of a stream.
    Replay { user: Arc<str> },
    /// Only for the queue of a delayed exchange.
    Cancel,
    /// Only for the queue of a delayed exchange.
    Release,
}

#[derive(Clone, Debug)]
pub struct Task {
    pub action: Action,
    pub filter: Filter,
    /// How many messages to act on at most.
    pub limit: u64,
    /// How many waiting messages to pass over first. Not for delays.
    pub offset: u64,
    pub dry_run: bool,
    /// From the report of the step before.
    pub cursor: Option<Cursor>,
}

impl Task {
    /// The action on every message, from the start.
    pub fn new(action: Action) -> Self {
        Self { action, filter: Filter::default(), limit: u64::MAX, offset: 0, dry_run: false, cursor: None }
    }

    pub fn changes_messages(&self) -> bool {
        !self.dry_run && !matches!(self.action, Action::Show { .. } | Action::FindOldest)
    }
}

/// How far the work has come. Callers hand it back, so any values must be harmless.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Cursor {
    pub(super) queue: u64,
    pub(super) total: u64,
    /// How many waiting messages are behind it.
    pub(super) index: u64,
    /// What is left of the positions that each priority had at the start. The last comes first.
    pub(super) lanes: Vec<(u8, Range<u64>)>,
    /// The deadline and position of the last delay that was passed.
    pub(super) last_due: Option<(u64, u64)>,
}

impl Cursor {
    pub fn is_of(&self, queue: QueueId) -> bool {
        self.queue == queue.0 && self.lanes.len() <= 256
    }
}

/// A copy of a waiting message.
#[derive(Clone, Debug)]
pub struct Shown {
    pub index: u64,
    /// The flat message, perhaps with only the start of its body.
    pub flat: Vec<u8>,
    pub body_bytes: usize,
    pub redelivered: bool,
    pub returns: u32,
    pub age_ms: u64,
    /// By the wall clock.
    pub enqueued_at_ms: u64,
    /// When it expires or its delay ends, by the wall clock.
    pub due_at_ms: Option<u64>,
}

/// Messages that matched, and had nowhere to go.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Stayed {
    pub no_origin: u64,
    pub no_queue: u64,
    pub no_route: u64,
}

#[derive(Clone, Debug, Default)]
pub struct Report {
    /// Acted on or, in a dry run, fit to be.
    pub count: u64,
    pub examined: u64,
    /// How many were waiting when the first step began.
    pub total: u64,
    pub shown: Vec<Shown>,
    pub oldest_age_ms: Option<u64>,
    /// How many were moved or replayed to each queue.
    pub targets: BTreeMap<QueueId, u64>,
    pub stayed: Stayed,
    /// Why the work cannot go on.
    pub stopped: Option<Refusal>,
    /// `None` when there is no more to do, or it has stopped.
    pub cursor: Option<Cursor>,
}
