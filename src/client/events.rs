//! What a channel does with the events that queues send it.

use super::Context;
use super::channel::{Channel, Waiting};
use super::consume::Phase;
use super::declare::no_queue;
use super::fault::Handled;
use super::session::Session;
use crate::amqp::{Method, Refusal, ReplyCode};
use crate::message::Parcel;
use crate::queue::{Answer, Event};
use crate::topology::Request;

/// How long a declare waits for a deleted queue of its name to go. Only a full disk makes that slow.
const DELETION_WAIT_MS: u64 = 5000;

impl Channel {
    #[inline(always)]
    pub fn handle_event(
        &mut self,
        event: &Event,
        parcel: &Parcel,
        session: &mut Session,
        context: &mut Context,
    ) -> Handled {
        let mut handled = Ok(());
        match *event {
            Event::Deliver { source, ref delivery } => {
                self.deliver(source, delivery, parcel, None, session, context);
            }
            Event::Reply { serial, message } => self.deliver_reply(serial, &parcel.view(message), session),
            Event::Confirmed { first, count, accepted } => {
                if let Some(confirms) = &mut self.confirms {
                    confirms.record(first, count, accepted);
                }
                handled = self.finish_commit(session);
            }
            Event::Wants { source, count } => {
                if self.sources[source as usize].phase == Phase::Running {
                    self.prefetch.wanting.push_back((source, count));
                    self.prefetch.unanswered += 1;
                }
            }
            Event::GrantEnded { source } => self.grant_ended(source),
            Event::Halted { source } => self.halted(source, session, context),
            Event::QueueDeleted { source, queue } => self.queue_deleted(source, queue, session, context),
            Event::Answer(ref answer) => handled = self.answered(answer, parcel, session, context),
            Event::To(_) | Event::Wake | Event::PublishCredit { .. } => {}
        }
        handled.or_else(|refusal| self.refuse(refusal, session, context))
    }

    fn answered(
        &mut self,
        answer: &Answer,
        parcel: &Parcel,
        session: &mut Session,
        context: &mut Context,
    ) -> Result<(), Refusal> {
        let Some(waiting) = self.waiting.take() else { return Ok(()) };
        session.gets.under_way -= usize::from(matches!(waiting, Waiting::Get { .. }));
        let (message_count, consumer_count) = match *answer {
            Answer::Counts { messages, consumers } => (messages.try_into().unwrap_or(u32::MAX), consumers),
            _ => (0, 0),
        };
        match (waiting, answer) {
            (_, Answer::Refused(refusal)) => return Err((**refusal).clone()),
            // Deleting is idempotent, and whoever else condemned it may not have had it stored yet.
            (Waiting::Condemn { queue, no_wait }, _) => {
                context.post.request(Request::DeleteQueue { id: queue }, Some(self.id));
                self.waiting = Some(Waiting::Change {
                    reply: (!no_wait).then_some(Method::QueueDeleteOk { message_count }),
                });
            }
            // It was on its way out, so this declare makes its successor.
            (Waiting::Declare { name, request: Some(request), no_wait }, Answer::Gone) => {
                if context.now.clock_ms > self.declared_at_ms + DELETION_WAIT_MS {
                    let text = format!("queue '{name}' is being deleted, and that cannot be stored yet");
                    return Err(Refusal::new(ReplyCode::ResourceError, text));
                }
                context.topology.authorize_successor(&session.identity.user, &request)?;
                context.post.request((*request).clone(), Some(self.id));
                self.waiting = Some(Waiting::Declare { name, request: Some(request), no_wait });
            }
            (
                Waiting::Declare { name, .. }
                | Waiting::Purge { name, .. }
                | Waiting::Get { name, .. }
                | Waiting::Consume { name, .. },
                Answer::Gone,
            ) => return Err(no_queue(&name, session, context)),
            (Waiting::Declare { name, no_wait, .. }, _) => {
                self.declared(name, (message_count, consumer_count), no_wait, session);
            }
            (Waiting::Purge { no_wait, .. }, _) => {
                self.reply(no_wait, Method::QueuePurgeOk { message_count }, session)
            }
            (Waiting::Consume { source, no_wait, .. }, &Answer::Consuming(consumer)) => {
                self.consuming(source, consumer, no_wait, session, context);
            }
            (Waiting::Get { source, .. }, answer) => {
                match *answer {
                    Answer::Got { ref delivery, remaining } => {
                        self.deliver(source, delivery, parcel, Some(remaining), session, context);
                    }
                    _ => self.send(Method::BasicGetEmpty, session),
                }
                self.retire(source, context);
            }
            _ => debug_assert!(false, "{answer:?} answers nothing that was asked"),
        }
        Ok(())
    }

    /// Sends what was held back to be merged, at the end of a run of frames or events.
    #[inline]
    pub fn flush(&mut self, session: &mut Session, context: &mut Context) {
        self.settlements.flush(self.id, context);
        self.lend_prefetch(context);
        self.answer_confirms(session);
    }
}
