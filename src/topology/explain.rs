//! A message's way from an exchange, told one exchange at a time. Every decision is the router's own.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;

use super::{Binding, Destination, Exchange, Routes, Topology, delay_of};
use crate::amqp::Properties;
use crate::message::QueueId;
use crate::routing::binding_matches;

/// How many of an exchange's bindings are told.
const MATCHED_MAX: usize = 1000;
const OTHERS_MAX: usize = 20;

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
    ) -> Explanation<'a> {
        let mut routes = Routes::default();
        self.route(first.id, keys, properties, &mut routes);
        let (mut queues, mut visits) = (BTreeSet::from_iter(routes.queues.iter().copied()), Vec::new());
        let (mut waiting, mut seen) = (VecDeque::from([first]), BTreeSet::from([first.id]));
        while let Some(exchange) = waiting.pop_front() {
            let held_in = exchange.delay_queue.filter(|queue| queues.remove(queue));
            if let Some(queue) = held_in {
                self.route_due(queue, keys, properties, &mut routes);
                queues.extend(&routes.queues);
            }
            let found = self.next_from(exchange, keys, properties);
            for &destination in &found {
                if let Destination::Exchange(id) = destination
                    && seen.insert(id)
                {
                    waiting.extend(self.exchange_by_id(id));
                }
            }
            let delay_ms = held_in.and(delay_of(properties));
            visits.push(Visit { delay_ms, ..self.account_for(exchange, &found, keys, properties) });
        }
        Explanation { queues, visits }
    }

    fn account_for<'a>(
        &'a self,
        exchange: &'a Exchange,
        found: &BTreeSet<Destination>,
        keys: &[&[u8]],
        properties: &Properties,
    ) -> Visit<'a> {
        let (mut matched, mut others) = (Vec::new(), Vec::new());
        let mut bindings: Vec<_> = exchange.bindings().collect();
        bindings.sort_unstable_by_key(|binding| binding.id);
        for binding in bindings {
            let takes = |key: &&[u8]| {
                binding_matches(exchange.kind, &binding.key, &binding.arguments, key, properties)
            };
            if matched.len() == MATCHED_MAX {
                break;
            } else if found.contains(&binding.destination) && keys.iter().any(takes) {
                matched.push(binding);
            } else if others.len() < OTHERS_MAX {
                others.push(binding);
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
