//! What the channels of one connection share.

use std::cell::Cell;
use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::Arc;

use super::flow::Flow;
use super::output::Output;
use super::{ClientCounters, Context};
use crate::amqp::{Refusal, ReplyCode};
use crate::message::{ConnectionId, QueueId};
use crate::queue::{ChannelId, Operation};
use crate::topology::{Access, Resource, VhostId};

/// What a connection may hold in unfinished messages and open transactions, unless one message may be larger.
const BUFFERED_BYTES: usize = 256 << 20;
/// What a connection's consumers may take, at this much each and their arguments.
const CONSUMERS_BYTES: usize = 64 << 20;
const CONSUMER_BYTES: usize = 512;
/// Past this, one channel's wait for an answer holds up the others of its connection.
const DEFERRED_BYTES: usize = 256 * 1024;
const GETS_UNDER_WAY: usize = 8;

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
    pub counters: ClientCounters,
}

impl Session {
    /// The address of the connection itself.
    pub fn address(&self) -> ChannelId {
        ChannelId { connection: self.id, number: 0, epoch: 0 }
    }

    pub fn check(&self, access: Access, resource: Resource, context: &Context) -> Result<(), Refusal> {
        context.topology.check(&self.identity.user, self.identity.vhost, access, resource)
    }

    /// Whether the client leaves so many replies unread that it may cause no more.
    #[inline]
    pub fn is_overrun(&self) -> bool {
        self.flow.is_overrun(self.output.pending_bytes())
    }

    /// Whether another frame may be taken from the client.
    #[inline]
    pub fn has_room(&self) -> bool {
        self.flow.has_publish_credit() && self.deferred_bytes < DEFERRED_BYTES && !self.is_overrun()
    }

    pub fn send_gets(&mut self, context: &mut Context) {
        while self.gets.under_way < GETS_UNDER_WAY
            && (self.muted || !self.is_overrun())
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
