//! A message's way from an exchange, told one exchange at a time. Every decision is the router's own.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;

use foldhash::HashSet;

use super::{Binding, Destination, Exchange, Routes, Topology, delay_of};
use crate::amqp::{FieldTable, Properties, Refusal};
use crate::message::QueueId;
use crate::routing::{ExchangeKind, Router};

/// How many of an exchange's bindings are told.
const MATCHED_MAX: usize = 1000;
const OTHERS_MAX: usize = 20;
/// Each may read all the headers.
const EXCHANGES_MAX: usize = 1000;
/// The bindings told of all exchanges, each with its arguments. Past it, each has one of either sort told.
const TOLD_BYTES: usize = 4 << 20;
const BINDING_BYTES: usize = 128;

pub struct Explanation<'a> {
    /// Where it ends, after any delay.
    pub queues: BTreeSet<QueueId>,
    pub visits: Vec<Visit<'a>>,
}

pub struct Visit<'a> {
    pub exchange: &'a Exchange,
    /// The message is held here first.
    pub delay_ms: Option<u64>,
    /// The oldest first.
    pub matched: Vec<&'a Arc<Binding>>,
    pub others: Vec<&'a Arc<Binding>>,
    /// The queues that the default exchange finds by their names.
    pub named: Vec<QueueId>,
    /// Where it goes, for want of a matching binding.
    pub alternate: Option<&'a Exchange>,
}

impl Topology {
    /// `keys` are as for [`Topology::route`].
    pub fn explain<'a>(
        &'a self,
        first: &'a Exchange,
        keys: &[&[u8]],
        properties: &Properties,
    ) -> Result<Explanation<'a>, Refusal> {
        let (mut queues, mut visits, mut room) = (BTreeSet::new(), Vec::new(), TOLD_BYTES);
        let (mut waiting, mut seen) = (VecDeque::from([first]), BTreeSet::from([first.id]));
        while let Some(exchange) = waiting.pop_front() {
            let found = self.next_from(exchange, keys, properties);
            for &destination in &found {
                match destination {
                    Destination::Queue(id) => _ = queues.insert(id),
                    Destination::Exchange(id) if seen.insert(id) => waiting.extend(self.exchange_by_id(id)),
                    Destination::Exchange(_) => {}
                }
            }
            if seen.len() > EXCHANGES_MAX {
                let text = format!("a way through more than {EXCHANGES_MAX} exchanges cannot be explained");
                return Err(Refusal::precondition(text));
            }
            visits.push(self.account_for(exchange, &found, keys, properties, &mut room));
        }
        let mut routes = Routes::default();
        self.route(first.id, keys, properties, &mut routes);
        for visit in &mut visits {
            let held_in = visit.exchange.delay_queue.filter(|queue| routes.queues.contains(queue));
            visit.delay_ms = held_in.and_then(|_| delay_of(properties));
        }
        Ok(Explanation { queues, visits })
    }

    fn account_for<'a>(
        &'a self,
        exchange: &'a Exchange,
        found: &BTreeSet<Destination>,
        keys: &[&[u8]],
        properties: &Properties,
        room: &mut usize,
    ) -> Visit<'a> {
        let (mut matched, mut others) = (Vec::new(), Vec::new());
        let mut bindings: Vec<_> = exchange.bindings().collect();
        bindings.sort_unstable_by_key(|binding| binding.id);
        let reaching = bindings.iter().copied().filter(|binding| found.contains(&binding.destination));
        let taking = taking(exchange.kind, reaching, keys, properties);
        for binding in bindings {
            let (told, most) = if taking.contains(&binding.id) {
                (&mut matched, MATCHED_MAX)
            } else {
                (&mut others, OTHERS_MAX)
            };
            if told.is_empty() || told.len() < most && *room > 0 {
                *room = room.saturating_sub(BINDING_BYTES + binding.arguments.as_table().as_bytes().len());
                told.push(binding);
            }
        }
        let (mut named, mut alternate) = (Vec::new(), None);
        for &destination in found.iter().filter(|_| matched.is_empty()) {
            match destination {
                Destination::Queue(id) => named.push(id),
                Destination::Exchange(id) => alternate = self.exchange_by_id(id),
            }
        }
        Visit { exchange, delay_ms: None, matched, others, named, alternate }
    }
}

/// The ids of the bindings that take the message, among those to the destinations that it reaches.
fn taking<'a>(
    kind: ExchangeKind,
    bindings: impl Iterator<Item = &'a Arc<Binding>>,
    keys: &[&[u8]],
    properties: &Properties,
) -> HashSet<u64> {
    if matches!(kind, ExchangeKind::Fanout | ExchangeKind::ConsistentHash) {
        return bindings.map(|binding| binding.id).collect();
    }
    let (mut router, mut ids) = (Router::new(kind, &FieldTable::default()), Vec::new());
    bindings.for_each(|binding| router.bind(&binding.key, &binding.arguments, binding.id, ""));
    router.route_all(keys, properties, &mut ids);
    ids.into_iter().collect()
}
