//! What passes between the shards, and between them and the control thread.

use std::sync::Arc;

use super::Engine;
use crate::queue::{Batch, ChannelId};
use crate::topology::{Change, Outcome, Request};

pub type ReplyTo = ChannelId;

/// Mail for a shard.
pub enum Envelope {
    Batch(Batch),
    Changes(Arc<[Change]>),
    Reply(ReplyTo, Outcome),
    /// Why publishers must be blocked, or that they may go on.
    Alarm(Option<Arc<str>>),
    Stop,
    /// An operator's question, answered between two batches.
    Inspect(Box<dyn FnOnce(&mut Engine) + Send>),
}

/// Mail for the control thread.
#[derive(Debug)]
pub enum Notice {
    Request(Request, Option<ReplyTo>),
    /// Clients are sending, so memory and disk are worth a look.
    Traffic,
}
