//! What the channels of one connection share, and what the connections of one shard share.

use std::sync::Arc;

use super::Settings;
use super::flow::Flow;
use super::output::Output;
use crate::amqp::{MethodId, Refusal, ReplyCode};
use crate::message::{ConnectionId, Now};
use crate::queue::{ChannelId, Post};
use crate::topology::{Access, Resource, Routes, Topology, VhostId};

/// What a connection may hold in unfinished messages and open transactions, unless one message may be larger.
const BUFFERED_BYTES: usize = 256 << 20;

pub struct Context<'a> {
    pub topology: &'a Topology,
    pub settings: &'a Settings,
    pub post: &'a mut Post,
    pub routes: &'a mut Routes,
    pub alarm: &'a mut Alarm,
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
    pub finisher: Option<ConnectionId>,
}

/// Who a connection is, once it is open.
#[derive(Clone, Debug, Default)]
pub struct Identity {
    pub user: Arc<str>,
    pub vhost: VhostId,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Capabilities {
    pub authentication_failure_close: bool,
    pub blocked: bool,
    pub consumer_cancel: bool,
    /// Celery raises its prefetch while it consumes, and stalls unless running consumers follow.
    pub qos_updates_consumers: bool,
}

pub(super) struct Session {
    pub id: ConnectionId,
    pub identity: Identity,
    pub capabilities: Capabilities,
    pub frame_max: u32,
    pub output: Output,
    pub flow: Flow,
    /// The client hears nothing more from its channels: it is gone, or the connection is being closed.
    pub muted: bool,
    /// Frames of channels that wait for an answer.
    pub deferred_bytes: usize,
    pub buffered_bytes: usize,
    /// When the oldest unacknowledged delivery may have timed out.
    pub consumer_deadline_ms: u64,
    pub has_exclusive_queues: bool,
    pub counters: super::ClientCounters,
}

impl Session {
    /// The address of the connection itself.
    pub fn address(&self) -> ChannelId {
        ChannelId { connection: self.id, number: 0, epoch: 0 }
    }

    pub fn check(&self, access: Access, resource: Resource, context: &Context) -> Result<(), Refusal> {
        context.topology.check(&self.identity.user, self.identity.vhost, access, resource)
    }

    pub fn buffer(&mut self, bytes: usize, context: &Context) -> Result<(), Refusal> {
        let limit = BUFFERED_BYTES.max(2 * context.settings.max_message_size as usize);
        if self.buffered_bytes + bytes > limit {
            let text =
                format!("unfinished messages and open transactions exceed {limit} bytes on this connection");
            return Err(Refusal::new(ReplyCode::ResourceError, text));
        }
        self.buffered_bytes += bytes;
        Ok(())
    }
}

/// A refusal, and the method that it blames. Boxed, so that results on the message path stay small.
#[derive(Debug)]
pub(super) struct Fault(pub Box<(Refusal, MethodId)>);

impl Fault {
    #[cold]
    pub fn new(refusal: impl Into<Refusal>, method: MethodId) -> Self {
        Self(Box::new((refusal.into(), method)))
    }

    #[cold]
    pub fn with(code: ReplyCode, text: impl Into<String>, method: MethodId) -> Self {
        Self::new(Refusal::new(code, text), method)
    }

    pub fn refusal(&self) -> &Refusal {
        &self.0.0
    }

    /// Calls `write` with the arguments of `connection.close` and `channel.close`.
    pub fn report(&self, write: impl FnOnce(u16, &str, u16, u16)) {
        let (refusal, method) = &*self.0;
        write(refusal.code as u16, &refusal.reply_text(), method.class, method.method);
    }
}

/// `Err` is a fault of the whole connection.
pub(super) type Handled = Result<(), Fault>;
