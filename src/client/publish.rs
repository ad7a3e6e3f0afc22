//! A whole published message: its checks, its route, and its way to the queues' shards.

use foldhash::HashSet;

use super::Context;
use super::channel::Channel;
use super::confirms::Confirms;
use super::reply_to::{self, ReplyAddress};
use super::session::Session;
use crate::amqp::{self, Method, Properties, Refusal, ReplyCode, Table, Value};
use crate::message::{Flags, Message, QueueId, View};
use crate::queue::{Command, MESSAGE_CHARGE, Origin, parse_expiration};
use crate::topology::{Access, ExchangeId, Resource, limits};

/// How many routing keys a channel remembers as allowed by a topic permission.
const PERMITTED_KEYS: usize = 16 * 1024;
/// How many checked exchanges a channel remembers.
const EXCHANGES: usize = 16;
/// How many keys the `CC` and `BCC` headers may add.
const MAX_COPIES: usize = 1024;

/// An exchange that this channel may publish to.
struct Checked {
    name: Box<[u8]>,
    id: ExchangeId,
    /// Where a topic permission applies.
    permitted_keys: Option<HashSet<Box<[u8]>>>,
}

/// Spares a run of publishes the look-ups and permission checks. Any change of topology ends it.
#[derive(Default)]
pub(super) struct RouteCache {
    version: u64,
    /// The last one used is first.
    exchanges: Vec<Checked>,
    /// `targets` hold for any message with this key, and no copies, to the first exchange.
    key: Vec<u8>,
    is_valid: bool,
    targets: Targets,
}

#[derive(Clone, Copy)]
enum Target {
    Queue(QueueId),
    Reply(ReplyAddress),
}

/// Grouped by shard.
#[derive(Clone, Default)]
pub(super) struct Targets(Vec<(u16, Target)>);

impl Targets {
    pub fn len(&self) -> usize {
        self.0.len()
    }
}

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

/// Whether `CC` or `BCC` add routing keys.
fn has_copies(headers: Table) -> Result<bool, Refusal> {
    let mut count = 0;
    for (name, value) in headers.iter() {
        match (name, value) {
            (b"CC" | b"BCC", Value::Array(keys)) => count += keys.iter().count(),
            (b"CC" | b"BCC", _) => {
                let text = format!("invalid message: header '{}' must be an array", name.escape_ascii());
                return Err(Refusal::precondition(text));
            }
            _ => {}
        }
    }
    if count > MAX_COPIES {
        return Err(Refusal::precondition(format!(
            "invalid message: CC and BCC name over {MAX_COPIES} keys"
        )));
    }
    Ok(count > 0)
}

impl RouteCache {
    #[inline]
    fn select_exchange(&mut self, name: &[u8], session: &Session, context: &Context) -> Result<(), Refusal> {
        if self.version != context.topology.version() {
            self.version = context.topology.version();
            self.exchanges.clear();
        } else if self.exchanges.first().is_some_and(|last| same(&last.name, name)) {
            return Ok(());
        }
        self.is_valid = false;
        let index = match self.exchanges.iter().position(|checked| *checked.name == *name) {
            Some(index) => index,
            None => self.check_exchange(name, session, context)?,
        };
        self.exchanges.swap(0, index);
        Ok(())
    }

    #[cold]
    fn check_exchange(
        &mut self,
        name: &[u8],
        session: &Session,
        context: &Context,
    ) -> Result<usize, Refusal> {
        let (topology, user, vhost) = (context.topology, &session.identity.user, session.identity.vhost);
        let text = str::from_utf8(name).map_err(|_| amqp::Malformed::Utf8)?;
        session.check(Access::Write, Resource::Exchange(text), context)?;
        let exchange = topology.find_exchange(vhost, text)?;
        if exchange.internal {
            let exchange = topology.describe("exchange", vhost, text);
            return Err(Refusal::access(format!("cannot publish to internal {exchange}")));
        }
        let guarded = exchange.is_topic() && topology.has_topic_permission(user, vhost, text);
        self.exchanges.truncate(EXCHANGES - 1);
        self.exchanges.push(Checked {
            name: name.into(),
            id: exchange.id,
            permitted_keys: guarded.then(HashSet::default),
        });
        Ok(self.exchanges.len() - 1)
    }

    /// Leaves the message's route in `targets`.
    #[inline(always)]
    fn find(
        &mut self,
        view: &View,
        properties: &Properties,
        session: &Session,
        context: &mut Context,
    ) -> Result<(), Refusal> {
        let copies = properties.headers.map_or(Ok(false), has_copies)?;
        if self.is_valid && !copies && same(&self.key, view.key) {
            return Ok(());
        }
        self.is_valid = false;
        if copies {
            self.route(&view.routing_keys(properties), properties, session, context)
        } else {
            self.route(&[view.key], properties, session, context)?;
            self.is_valid = !context.routes.read_properties;
            self.key.clear();
            self.key.extend_from_slice(view.key);
            Ok(())
        }
    }

    fn route(
        &mut self,
        keys: &[&[u8]],
        properties: &Properties,
        session: &Session,
        context: &mut Context,
    ) -> Result<(), Refusal> {
        let (exchange, identity) = (&mut self.exchanges[0], &session.identity);
        if let Some(permitted) = &mut exchange.permitted_keys {
            for &key in keys.iter().filter(|&&key| !permitted.contains(key)).collect::<Vec<_>>() {
                let (name, text) = (String::from_utf8_lossy(&exchange.name), String::from_utf8_lossy(key));
                context.topology.check_topic(&identity.user, identity.vhost, Access::Write, &name, &text)?;
                if permitted.len() == PERMITTED_KEYS {
                    permitted.clear();
                }
                // A key from `CC` may be as long as a frame.
                permitted.extend((key.len() <= amqp::SHORT_STRING_MAX).then(|| key.into()));
            }
        }
        context.topology.route(exchange.id, keys, properties, context.routes);
        let targets = &mut self.targets.0;
        targets.clear();
        for &queue in &context.routes.queues {
            targets.push((context.post.shard_of(queue), Target::Queue(queue)));
        }
        if exchange.name.is_empty()
            && let Some(address) = ReplyAddress::parse(keys[0], session, context)
        {
            targets.push((address.channel.connection.shard, Target::Reply(address)));
        }
        if targets.len() > 1 && context.post.shard_count() > 1 {
            targets.sort_by_key(|&(shard, _)| shard);
        }
        Ok(())
    }
}

/// Comparing with an empty slice through `memcmp` is slow, and the default exchange's name is one.
#[inline]
fn same(one: &[u8], other: &[u8]) -> bool {
    one.len() == other.len() && (one.is_empty() || one == other)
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
        self.write_content(view, None, session);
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
