//! The ways in which a connection ends. All lead through the same steps, so nothing that it held is left behind.

use super::channel::{Channel, Ending, State};
use super::connection::{Connection, Phase};
use super::fault::Fault;
use super::session::Session;
use super::{Context, Identity};
use crate::amqp::{Frame, FrameKind, Method, MethodId, ReplyCode};
use crate::queue::Verdict;
use crate::topology::{Access, Request, Resource};

/// How long a client has to answer `connection.close`, and to read its last bytes.
const CLOSE_TIMEOUT_MS: u64 = 2000;
/// How long a closing client's last requests may wait for it to read their answers.
const DRAIN_TIMEOUT_MS: u64 = 30_000;

impl Connection {
    /// Closes it with 320. What it holds goes back without counting as a failed delivery.
    pub fn close(&mut self, reason: &str, context: &mut Context) {
        self.counts_returns = false;
        match self.phase {
            Phase::ProtocolHeader => self.hang_up(context),
            _ => self.fail(Fault::with(ReplyCode::ConnectionForced, reason, MethodId::default()), context),
        }
        self.resume(context);
    }

    /// Ends what it may no longer do, after a change of users, vhosts or permissions.
    pub fn review_access(&mut self, context: &mut Context) {
        let Some(Identity { user, vhost }) = self.identity() else { return };
        if context.topology.user(user).is_none() {
            return self.close(&format!("user '{user}' is deleted"), context);
        }
        if self.is_admitted && context.topology.vhost_by_id(*vhost).is_none() {
            return self.close("its vhost is deleted", context);
        }
        for channel in self.channels.values_mut() {
            let checked = (channel.queues_being_read().filter_map(|id| context.topology.queue_by_id(id)))
                .try_for_each(|queue| {
                    self.session.check(Access::Read, Resource::Queue(&queue.name), context)
                });
            if let Err(refusal) = checked {
                channel.end(
                    Ending::Failed(Fault::new(refusal, MethodId::default())),
                    &mut self.session,
                    context,
                );
            }
        }
        self.flush_all(context);
    }

    pub(super) fn fail(&mut self, fault: Fault, context: &mut Context) {
        if self.is_disconnected {
            return self.drain(false, context);
        }
        if self.session.muted || matches!(self.phase, Phase::Leaving { .. } | Phase::Done) {
            return;
        }
        if matches!(self.phase, Phase::Running) && fault.refusal().code != ReplyCode::ConnectionForced {
            tracing::warn!(peer = %self.peer.remote, error = ?fault.refusal().reply_text(), "closing a connection");
        }
        fault.report(|reply_code, reply_text, class_id, method_id| {
            self.session
                .output
                .send(0, Method::ConnectionClose { reply_code, reply_text, class_id, method_id });
        });
        self.session.muted = true;
        let mut honours_acks = !self.counts_returns;
        for channel in self.channels.values_mut() {
            honours_acks &= channel.deferred.is_empty() && channel.assembly.is_none();
            channel.drop_deferred(&mut self.session);
            channel.halt_consumers(context);
        }
        self.deadline_ms = context.now.clock_ms + CLOSE_TIMEOUT_MS;
        match self.phase {
            Phase::Draining { .. } => self.flush_all(context),
            _ => self.phase = Phase::AwaitingCloseOk { honours_acks },
        }
    }

    /// An ack that crossed our `connection.close` is honoured, or a clean stop would redeliver its message.
    /// That ends with the first frame that is discarded: a later ack may cover a nacked tag, or rely on a publish.
    pub(super) fn handle_while_closing(&mut self, frame: Frame, honours_acks: bool, context: &mut Context) {
        let method = (frame.kind == FrameKind::Method).then(|| Method::decode(frame.payload).ok()).flatten();
        match (method, self.channels.get_mut(&frame.channel)) {
            (Some(Method::ConnectionCloseOk), _) => self.drain(false, context),
            (Some(Method::ConnectionClose { .. }), _) => self.drain(true, context),
            (Some(Method::BasicAck { delivery_tag, multiple }), Some(channel)) if honours_acks => {
                // An unknown tag can no longer be reported.
                let _ = channel.settle(delivery_tag, multiple, Verdict::Ack, context);
                channel.settlements.flush(channel.id, context);
            }
            _ if frame.kind == FrameKind::Heartbeat => {}
            _ => self.phase = Phase::AwaitingCloseOk { honours_acks: false },
        }
    }

    /// Ends it without another word.
    pub(super) fn hang_up(&mut self, context: &mut Context) {
        self.session.muted = true;
        if let Phase::Draining { answer } | Phase::Leaving { answer } = &mut self.phase {
            *answer = false;
        }
        self.drain(false, context);
    }

    /// The socket is gone. Frames that only wait for credit are still handled.
    pub fn disconnect(&mut self, context: &mut Context) {
        (self.is_disconnected, self.session.muted) = (true, true);
        self.session.output.clear();
        self.resume(context);
    }

    pub(super) fn drain(&mut self, answer: bool, context: &mut Context) {
        if !self.is_ending() {
            self.phase = Phase::Draining { answer };
            self.deadline_ms = context.now.clock_ms + DRAIN_TIMEOUT_MS;
        }
        self.flush_all(context);
    }

    /// Its channels are gone.
    pub(super) fn leave(&mut self, answer: bool, context: &mut Context) {
        let address = self.session.address();
        self.session.flow.disconnect(address, context.post);
        // A client that has its close-ok may count on its exclusive queues being gone.
        let waits = answer && self.session.has_exclusive_queues;
        if self.is_admitted || self.session.has_exclusive_queues {
            context.post.request(Request::ConnectionGone(self.session.id), waits.then_some(address));
        }
        if waits { self.phase = Phase::Leaving { answer } } else { self.finish(answer, context) }
    }

    pub(super) fn finish(&mut self, answer: bool, context: &mut Context) {
        if answer && !self.is_disconnected {
            self.session.output.send(0, Method::ConnectionCloseOk);
        }
        self.session.muted = true;
        self.phase = Phase::Done;
        self.deadline_ms = context.now.clock_ms + CLOSE_TIMEOUT_MS;
    }

    /// Whether to close the socket.
    pub fn is_finished(&self) -> bool {
        matches!(self.phase, Phase::Done) && self.output().pending_bytes() == 0
    }
}

impl Channel {
    /// Ends it once it has handled all that the client sent before the connection's end.
    pub(super) fn end_with_connection(&mut self, counts: bool, session: &mut Session, context: &mut Context) {
        if self.deferred.is_empty() && (self.waiting.is_none() || session.muted) {
            self.end(Ending::Silent { counts }, session, context);
            self.try_to_end(session, context);
            if let State::AwaitingCloseOk = self.state {
                self.state = State::Closed;
            }
        }
    }
}
