//! What the channels of one connection share, and what the connections of one shard share.

use std::cell::Cell;
use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::Arc;

use super::Settings;
use super::flow::Flow;
use super::output::Output;
use crate::amqp::{MethodId, Refusal, ReplyCode};
use crate::message::{ConnectionId, Now, QueueId};
use crate::queue::{ChannelId, Operation, Post};
use crate::topology::{Access, Resource, Routes, Topology, VhostId};

/// What a connection may hold in unfinished messages and open transactions, unless one message may be larger.
const BUFFERED_BYTES: usize = 256 << 20;
/// What a connection's consumers may take, at this much each and their arguments.
const CONSUMERS_BYTES: usize = 64 << 20;
const CONSUMER_BYTES: usize = 512;
const GETS_UNDER_WAY: usize = 8;
const FINISHER_SILENCE_MS: u64 = 1000;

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

/// The answer to a get takes no credit, so only a few may be on their way to one connection.
#[derive(Default)]
pub(super) struct Gets {
    pub line: VecDeque<(ChannelId, QueueId)>,
    pub under_way: usize,
}

/// A consumer's part of what its connection may hold, which comes back when it is dropped.
pub(super) struct Share(Rc<Cell<usize>>, usize);

impl Drop for Share {
    fn drop(&mut self) {
        self.0.set(self.0.get() - self.1);
    }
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
    pub gets: Gets,
    pub consumer_bytes: Rc<Cell<usize>>,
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

    pub fn send_gets(&mut self, context: &mut Context) {
        while self.gets.under_way < GETS_UNDER_WAY
            && (self.muted || !self.flow.is_overrun(self.output.pending().len()))
            && let Some((channel, queue)) = self.gets.line.pop_front()
        {
            self.gets.under_way += 1;
            context.post.operate(channel, queue, Operation::Get);
        }
    }

    pub fn admit_consumer(&self, argument_bytes: usize) -> Result<Share, Refusal> {
        let bytes = CONSUMER_BYTES + argument_bytes;
        if self.consumer_bytes.get() + bytes > CONSUMERS_BYTES {
            let text =
                format!("this connection's consumers and their arguments exceed {CONSUMERS_BYTES} bytes");
            return Err(Refusal::new(ReplyCode::NotAllowed, text));
        }
        self.consumer_bytes.update(|total| total + bytes);
        Ok(Share(self.consumer_bytes.clone(), bytes))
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
