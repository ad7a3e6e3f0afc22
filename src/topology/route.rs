//! From an exchange to queues, through bound and alternate exchanges.

use std::collections::BTreeSet;

use foldhash::HashSet;

use super::{Destination, Exchange, ExchangeId, Topology, limits};
use crate::amqp::{Properties, Refusal};
use crate::message::QueueId;

/// What looking up a key costs beyond its bytes.
const KEY_BYTES: usize = 8;

/// The result of routing, and its scratch space. Keep one and reuse it.
#[derive(Debug, Default)]
pub struct Routes {
    /// Each at most once.
    pub queues: Vec<QueueId>,
    /// Whether the result depended on more than the keys.
    pub read_properties: bool,
    /// The work past the first exchange: one for each binding followed, and for every 16 bytes read again.
    pub effort: usize,
    found: Vec<Destination>,
    waiting: Vec<ExchangeId>,
    visited: HashSet<ExchangeId>,
}

/// The milliseconds that a message's `x-delay` header asks for, if they are positive. At most a century.
pub fn delay_of(properties: &Properties) -> Option<u64> {
    let value = properties.headers?.get("x-delay")?;
    let delay = value.as_float().or_else(|| value.as_str()?.parse().ok())? as u64;
    (delay > 0).then_some(delay.min(10 * limits::DURATION_MS))
}

impl Topology {
    /// `keys` are the routing key, then those of the CC and BCC headers.
    #[inline]
    pub fn route(&self, exchange: ExchangeId, keys: &[&[u8]], properties: &Properties, routes: &mut Routes) {
        self.route_from(self.exchange_by_id(exchange), true, usize::MAX, keys, properties, routes);
    }

    /// As [`Topology::route`], for a message that can still be refused.
    #[inline]
    pub fn route_publish(
        &self,
        exchange: ExchangeId,
        keys: &[&[u8]],
        properties: &Properties,
        routes: &mut Routes,
    ) -> Result<(), Refusal> {
        self.route_from(
            self.exchange_by_id(exchange),
            true,
            limits::ROUTING_EFFORT,
            keys,
            properties,
            routes,
        );
        if routes.effort > limits::ROUTING_EFFORT {
            return Err(Refusal::precondition(
                "too many exchanges would read this message's headers and keys",
            ));
        }
        Ok(())
    }

    /// As [`Topology::route`], but no exchange delays the message.
    pub fn route_at_once(
        &self,
        exchange: ExchangeId,
        keys: &[&[u8]],
        properties: &Properties,
        routes: &mut Routes,
    ) {
        self.route_from(self.exchange_by_id(exchange), false, usize::MAX, keys, properties, routes);
    }

    /// Routes a message whose delay is over from the exchange that held it. No exchange delays it again.
    pub fn route_due(
        &self,
        delay_queue: QueueId,
        keys: &[&[u8]],
        properties: &Properties,
        routes: &mut Routes,
    ) {
        let exchange =
            self.queue_by_id(delay_queue).and_then(|queue| self.exchange(queue.vhost, &queue.name));
        self.route_from(exchange, false, usize::MAX, keys, properties, routes);
    }

    /// What one exchange passes a message on to, once any delay is over.
    pub(super) fn next_from(
        &self,
        exchange: &Exchange,
        keys: &[&[u8]],
        properties: &Properties,
    ) -> BTreeSet<Destination> {
        let mut routes = Routes::default();
        self.visit(exchange, false, keys, properties, &mut routes);
        let queues = routes.queues.into_iter().map(Destination::Queue);
        queues.chain(routes.waiting.into_iter().map(Destination::Exchange)).collect()
    }

    fn route_from(
        &self,
        first: Option<&Exchange>,
        may_delay: bool,
        most_effort: usize,
        keys: &[&[u8]],
        properties: &Properties,
        routes: &mut Routes,
    ) {
        routes.queues.clear();
        (routes.read_properties, routes.effort) = (false, 0);
        let Some(first) = first else { return };
        self.visit(first, may_delay, keys, properties, routes);
        if !routes.waiting.is_empty() {
            routes.visited.clear();
            routes.visited.insert(first.id);
            let key_bytes: usize = keys.iter().map(|key| key.len() + KEY_BYTES).sum();
            let header_bytes = properties.headers.map_or(0, |headers| headers.as_bytes().len());
            while let Some(id) = routes.waiting.pop() {
                routes.effort += 1;
                if routes.effort > most_effort {
                    return routes.waiting.clear();
                }
                if routes.visited.insert(id)
                    && let Some(exchange) = self.exchange_by_id(id)
                {
                    let reads_headers = exchange.router.reads_properties() || exchange.delay_queue.is_some();
                    routes.effort += (key_bytes + if reads_headers { header_bytes } else { 0 }) / 16;
                    self.visit(exchange, may_delay, keys, properties, routes);
                }
            }
        }
        if routes.queues.len() > 1 {
            routes.queues.sort_unstable();
            routes.queues.dedup();
        }
    }

    #[inline]
    fn visit(
        &self,
        exchange: &Exchange,
        may_delay: bool,
        keys: &[&[u8]],
        properties: &Properties,
        routes: &mut Routes,
    ) {
        if exchange.name.is_empty() {
            let Some(vhost) = self.vhost_by_id(exchange.vhost) else { return };
            routes.queues.extend(keys.iter().filter_map(|key| vhost.queues.get(str::from_utf8(key).ok()?)));
            return;
        }
        if may_delay && let Some(delay_queue) = exchange.delay_queue {
            routes.read_properties = true;
            if delay_of(properties).is_some() {
                return routes.queues.push(delay_queue);
            }
        }
        routes.read_properties |= exchange.router.reads_properties();
        exchange.router.route_all(keys, properties, &mut routes.found);
        if routes.found.is_empty()
            && let Some(name) = &exchange.alternate
        {
            routes.waiting.extend(self.exchange(exchange.vhost, name).map(|alternate| alternate.id));
        }
        for destination in routes.found.drain(..) {
            match destination {
                Destination::Queue(id) => routes.queues.push(id),
                Destination::Exchange(id) => routes.waiting.push(id),
            }
        }
    }
}
