//! What the connections of one shard share.

use std::sync::Arc;

use super::{Departed, Settings};
use crate::message::{ConnectionId, Now};
use crate::queue::Post;
use crate::topology::{Routes, Topology};

const FINISHER_SILENCE_MS: u64 = 1000;

pub struct Context<'a> {
    pub topology: &'a Topology,
    pub settings: &'a Settings,
    pub post: &'a mut Post,
    pub routes: &'a mut Routes,
    pub alarm: &'a mut Alarm,
    pub departed: &'a mut Departed,
    /// Signs direct reply addresses. It is the same on all shards.
    pub secret: &'a [u8; 32],
    pub now: Now,
}

/// Low disk or memory, which blocks publishers.
#[derive(Default)]
pub struct Alarm {
    pub cause: Option<Arc<str>>,
    /// The one connection that may go on with a half-received message. If none could, the memory that such
    /// messages hold would never come back; if all could, it would have no bound.
    pub(super) finisher: Option<(ConnectionId, u64)>,
}

impl Alarm {
    /// A finisher that falls silent loses its turn.
    pub(super) fn lets_finish(&mut self, connection: ConnectionId, now_ms: u64) -> bool {
        let is_free = self.finisher.is_none_or(|(other, until_ms)| other == connection || until_ms <= now_ms);
        if is_free {
            self.finisher = Some((connection, now_ms + FINISHER_SILENCE_MS));
        }
        is_free
    }
}
