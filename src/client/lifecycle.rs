//! Opening a channel, and closing it so that all that it held is back in the queues first.

use std::mem;

use super::Context;
use super::channel::{Channel, Ending, State, decode};
use super::fault::{Fault, Handled};
use super::session::Session;
use crate::amqp::{Frame, FrameKind, Method, MethodId, ReplyCode};
use crate::queue::{ChannelId, Verdict};
use crate::topology::Returned;

impl Channel {
    #[cold]
    pub fn handle_while_shut(&mut self, frame: Frame, session: &mut Session) -> Handled {
        let closed = matches!(self.state, State::Closed);
        if frame.kind != FrameKind::Method {
            let text = "expected method frame, got non method frame instead";
            return if closed {
                Err(Fault::with(ReplyCode::UnexpectedFrame, text, MethodId::default()))
            } else {
                Ok(())
            };
        }
        // A publish may carry a key that is not UTF-8.
        if !closed && MethodId::of(frame.payload) == Some(MethodId::BASIC_PUBLISH) {
            return Ok(());
        }
        match decode(frame.payload)? {
            Method::ChannelOpen if closed => {
                self.state = State::Open;
                session.counters.channels_opened += 1;
                self.send(Method::ChannelOpenOk, session);
            }
            method if closed => {
                return Err(Fault::with(ReplyCode::ChannelError, "expected 'channel.open'", method.id()));
            }
            Method::ChannelClose { .. } => self.send(Method::ChannelCloseOk, session),
            Method::ChannelCloseOk => self.state = State::Closed,
            _ => {}
        }
        Ok(())
    }

    pub fn end(&mut self, ending: Ending, session: &mut Session, context: &mut Context) {
        if self.is_open() {
            self.state = State::Ending(ending);
            self.halt_consumers(context);
            self.try_to_end(session, context);
        }
    }

    pub fn halt_consumers(&mut self, context: &mut Context) {
        self.prefetch.wanting.clear();
        for source in self.consumer_tags.values().copied().collect::<Vec<_>>() {
            self.halt(source, context);
        }
    }

    /// Finishes closing, once nothing more can arrive from a queue.
    pub fn try_to_end(&mut self, session: &mut Session, context: &mut Context) {
        if !matches!(self.state, State::Ending(_)) || self.halting > 0 || self.waiting.is_some() {
            return;
        }
        let State::Ending(ending) = mem::replace(&mut self.state, State::Closed) else { return };
        self.abandon_assembly(session);
        self.abandon_transaction(session);
        let verdict = match ending {
            Ending::Silent { counts: false } => Verdict::Unsent { redelivered: true },
            _ => Verdict::Requeue(Returned::ChannelLost),
        };
        self.return_held(verdict, context);
        for source in self.consumer_tags.values().copied().collect::<Vec<_>>() {
            self.retire(source, context);
        }

        let next = Self::new(ChannelId { epoch: self.id.epoch.wrapping_add(1), ..self.id });
        *self = Self { deferred: mem::take(&mut self.deferred), replayed: self.replayed, ..next };
        match ending {
            Ending::Requested => self.send(Method::ChannelCloseOk, session),
            Ending::Failed(fault) => {
                self.state = State::AwaitingCloseOk;
                fault.report(|reply_code, reply_text, class_id, method_id| {
                    self.send(Method::ChannelClose { reply_code, reply_text, class_id, method_id }, session);
                });
            }
            Ending::Silent { .. } => {}
        }
    }
}
