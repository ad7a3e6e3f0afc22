//! A whole published message: its checks, its way to the queues' shards, and its confirm.

use super::Context;
use super::channel::Channel;
use super::confirms::Confirms;
use super::reply_to::{self, ReplyAddress};
use super::route::{Target, Targets};
use super::session::Session;
use crate::amqp::{self, Method, Properties, Refusal, ReplyCode};
use crate::message::{Flags, Message, View};
use crate::queue::{Command, MESSAGE_CHARGE, Origin, parse_expiration};
use crate::topology::limits;

/// The view with what the queues need to know of its properties.
#[inline(always)]
pub(super) fn marked<'a>(view: View<'a>, properties: &Properties) -> View<'a> {
    let flags = Flags::NONE
        .with(Flags::PERSISTENT, properties.is_persistent())
        .with(Flags::EXPIRES, properties.expiration.is_some())
        .with(Flags::BLIND_COPIES, properties.header("BCC").is_some());
    View { flags, priority: properties.priority.unwrap_or(0), ..view }
}

#[inline]
fn check_properties(properties: &Properties, session: &Session, context: &Context) -> Result<(), Refusal> {
    let user = &session.identity.user;
    if let Some(claimed) = properties.user_id.filter(|&claimed| claimed != user.as_bytes())
        && !context.topology.may_impersonate(user)
    {
        let claimed = String::from_utf8_lossy(claimed);
        let text = format!("user_id property set to '{claimed}' but authenticated user was '{user}'");
        return Err(Refusal::precondition(text));
    }
    if let Some(text) = properties.expiration
        && parse_expiration(text).is_none_or(|lifetime_ms| lifetime_ms > limits::DURATION_MS)
    {
        let text =
            format!("invalid expiration '{}': no number of milliseconds in ten years", text.escape_ascii());
        return Err(Refusal::precondition(text));
    }
    Ok(())
}

impl Channel {
    pub fn select_confirms(
        &mut self,
        no_wait: bool,
        session: &mut Session,
        context: &mut Context,
    ) -> Result<(), Refusal> {
        if self.transaction.is_some() {
            return Err(Refusal::precondition("cannot switch from tx to confirm mode"));
        }
        self.start_confirms(context);
        self.reply(no_wait, Method::ConfirmSelectOk, session);
        Ok(())
    }

    pub fn start_confirms(&mut self, context: &mut Context) {
        self.confirms.get_or_insert_with(Confirms::default);
        context.post.start_afresh(Origin::Channel(self.id));
    }

    /// `whole` is the same message in a block of its own, if it has one.
    #[inline(always)]
    pub fn publish(
        &mut self,
        view: View,
        whole: Option<&Message>,
        mandatory: bool,
        session: &mut Session,
        context: &mut Context,
    ) -> Result<(), Refusal> {
        let properties = Properties::decode(view.properties)?;
        self.route.select_exchange(view.exchange, session, context)?;
        check_properties(&properties, session, context)?;
        let view = marked(view, &properties);
        self.route.find(&view, &properties, session, context)?;
        self.counters.published += 1;
        session.counters.published += 1;
        if properties.reply_to == Some(reply_to::PSEUDO_QUEUE.as_bytes()) {
            let addressed = self.with_reply_address(&properties)?;
            return self.submit(&View { properties: &addressed, ..view }, None, mandatory, session, context);
        }
        self.submit(&view, whole, mandatory, session, context)
    }

    #[inline(always)]
    fn submit(
        &mut self,
        view: &View,
        whole: Option<&Message>,
        mandatory: bool,
        session: &mut Session,
        context: &mut Context,
    ) -> Result<(), Refusal> {
        if let Some(transaction) = &mut self.transaction {
            return transaction.publish(view, whole, mandatory, &self.route.targets, session, context);
        }
        self.forward(view, whole, mandatory, None, session, context);
        Ok(())
    }

    /// Sends a message to `targets`, or else to those just found: one copy of its bytes for each shard.
    #[inline(always)]
    pub fn forward(
        &mut self,
        view: &View,
        whole: Option<&Message>,
        mandatory: bool,
        targets: Option<&Targets>,
        session: &mut Session,
        context: &mut Context,
    ) {
        self.settlements.flush(self.id, context);
        let targets = targets.unwrap_or(&self.route.targets);
        let sequence = self.confirms.as_ref().map(Confirms::next_sequence);
        let mut shards = 0;
        for group in targets.0.chunk_by(|one, next| one.0 == next.0) {
            let shard = group[0].0;
            let outbox = context.post.from(Origin::Channel(self.id), shard);
            let message = match whole {
                Some(whole) => outbox.packer.share(whole),
                None => outbox.packer.write(view),
            };
            for (_, target) in group {
                match *target {
                    Target::Queue(queue) => outbox.commands.push(Command::Publish {
                        queue,
                        message,
                        durable: false,
                        needs_room: false,
                    }),
                    Target::Reply(ReplyAddress { channel: to, serial }) => {
                        outbox.commands.push(Command::Reply { to, serial, message });
                    }
                }
            }
            if let Some(sequence) = sequence {
                outbox.commands.push(Command::Confirm { sequence });
            }
            session.flow.published(
                self.id,
                shard,
                view.flat_len() + MESSAGE_CHARGE * group.len(),
                context.post,
            );
            shards += 1;
        }
        if let Some(confirms) = &mut self.confirms {
            confirms.push(shards);
        }
        if shards == 0 {
            self.unroutable(view, mandatory, session);
        }
    }

    fn unroutable(&mut self, view: &View, mandatory: bool, session: &mut Session) {
        if !mandatory || session.muted {
            self.counters.dropped_unroutable += 1;
            session.counters.dropped_unroutable += 1;
            return;
        }
        self.counters.returned += 1;
        session.counters.returned += 1;
        amqp::write_return(
            session.output.buffer(),
            self.id.number,
            ReplyCode::NoRoute,
            view.exchange,
            view.key,
        );
        self.write_content(view, None, None, session);
    }

    /// Tells the client of the publishes whose outcome is known.
    pub fn answer_confirms(&mut self, session: &mut Session) {
        while self.transaction.is_none()
            && let Some(run) = self.confirms.as_mut().and_then(Confirms::next_run)
        {
            let (delivery_tag, multiple) = (run.last, run.count > 1);
            self.counters.confirmed += run.count;
            session.counters.confirmed += run.count;
            if !run.accepted {
                self.send(Method::BasicNack { delivery_tag, multiple, requeue: false }, session);
            } else if !session.muted {
                amqp::write_ack(session.output.buffer(), self.id.number, delivery_tag, multiple);
            }
        }
    }
}
