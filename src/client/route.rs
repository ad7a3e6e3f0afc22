//! Where a channel's publishes go, and whether they may. A run of like publishes is looked up once.

use super::Context;
use super::permitted::PermittedKeys;
use super::reply_to::ReplyAddress;
use super::session::Session;
use crate::amqp::{self, Properties, Refusal, Table, Value};
use crate::message::{QueueId, View};
use crate::topology::{Access, ExchangeId, Resource};

/// How many checked exchanges a channel remembers.
const EXCHANGES: usize = 16;
/// How many keys the `CC` and `BCC` headers may add.
const MAX_COPIES: usize = 1024;

/// An exchange that this channel may publish to.
struct Checked {
    name: Box<[u8]>,
    id: ExchangeId,
    /// Where a topic permission applies.
    permitted_keys: Option<PermittedKeys>,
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
    pub targets: Targets,
}

#[derive(Clone, Copy)]
pub(super) enum Target {
    Queue(QueueId),
    Reply(ReplyAddress),
}

/// Grouped by shard.
#[derive(Clone, Default)]
pub(super) struct Targets(pub Vec<(u16, Target)>);

impl Targets {
    pub fn len(&self) -> usize {
        self.0.len()
    }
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
    pub fn select_exchange(
        &mut self,
        name: &[u8],
        session: &Session,
        context: &Context,
    ) -> Result<(), Refusal> {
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
            permitted_keys: guarded.then(PermittedKeys::default),
        });
        Ok(self.exchanges.len() - 1)
    }

    /// Leaves the message's route in `targets`.
    #[inline(always)]
    pub fn find(
        &mut self,
        view: &View,
        properties: &Properties,
        session: &mut Session,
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
        session: &mut Session,
        context: &mut Context,
    ) -> Result<(), Refusal> {
        let (exchange, identity) = (&mut self.exchanges[0], &session.identity);
        if let Some(permitted) = &mut exchange.permitted_keys {
            for &key in keys.iter().filter(|&&key| !permitted.contains(key)).collect::<Vec<_>>() {
                let (name, text) = (String::from_utf8_lossy(&exchange.name), String::from_utf8_lossy(key));
                context.topology.check_topic(&identity.user, identity.vhost, Access::Write, &name, &text)?;
                permitted.remember(key);
            }
        }
        let routed = context.topology.route_publish(exchange.id, keys, properties, context.routes);
        if context.routes.effort > 0 {
            session.flow.exerted(session.address(), session.id.shard, context.routes.effort, context.post);
        }
        routed?;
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
