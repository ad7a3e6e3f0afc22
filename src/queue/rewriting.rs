//! Gives a message that moves the form in which its targets get it, and finds those targets.

use std::mem;

use bytes::{Bytes, BytesMut};

use super::departures::Cause;
use super::{Context, Loss, Queue, death};
use crate::amqp::Properties;
use crate::message::{Message, View};
use crate::topology::QueueKind;

/// Up to this size, two more copies of a message cost less than a block of its own.
const SMALL_BYTES: usize = 2048;
const ARENA_BYTES: usize = 16 * 1024;
/// A long way through exchanges uses up the turn, as so many messages would.
const EFFORT_PER_STEP: usize = 8;
/// About what the headers of a first death take.
const DEATH_BYTES: usize = 512;

/// A message as its targets get it.
pub(super) enum Rewritten {
    /// To be copied into the batch for its one target, beside its neighbours.
    Small(Bytes),
    Shared(Message),
}

impl Rewritten {
    pub fn flat_len(&self) -> usize {
        match self {
            Self::Small(flat) => flat.len(),
            Self::Shared(message) => message.flat_len(),
        }
    }

    pub fn to_message(&self) -> Message {
        match self {
            Self::Small(flat) => Message::from_flat(flat.to_vec()),
            Self::Shared(message) => message.clone(),
        }
    }
}

/// Why a message has nowhere to go.
pub(super) enum Stranded {
    /// As a target would get it.
    Unrouted(Message),
    Lost(Loss),
}

/// A shard's room for small rewritten messages, which thus cost no allocation each.
#[derive(Default)]
pub(super) struct Drafts {
    latest: Vec<u8>,
    arena: BytesMut,
}

impl Drafts {
    fn keep(&mut self, flat: Vec<u8>, target_count: usize) -> Rewritten {
        if flat.len() > SMALL_BYTES || target_count > 1 || flat.capacity() > 2 * SMALL_BYTES {
            return Rewritten::Shared(Message::from_flat(flat));
        }
        if self.arena.capacity() < flat.len() {
            self.arena.reserve(ARENA_BYTES);
        }
        self.arena.extend_from_slice(&flat);
        self.latest = flat;
        Rewritten::Small(self.arena.split().freeze())
    }
}

impl Queue {
    /// Rewrites the message for its targets, and leaves those in `context.routes`.
    pub(super) fn route(
        &mut self,
        message: &Message,
        cause: Cause,
        context: &mut Context,
    ) -> Result<Rewritten, Stranded> {
        let mut flat = mem::take(&mut context.drafts.latest);
        flat.clear();
        flat.reserve_exact(message.flat_len() + if cause == Cause::Due { 8 } else { DEATH_BYTES });
        let cycle = match cause {
            Cause::Due => {
                death::release_delayed(message, &mut flat);
                None
            }
            Cause::Errand(_) => unreachable!("an errand finds its own targets"),
            Cause::Died(reason) => {
                let target =
                    self.definition.settings.dead_letter.as_ref().ok_or(Stranded::Lost(reason.into()))?;
                let (name, wall_ms) = (&self.definition.name, context.now.wall_ms);
                Some(death::dead_letter(message, name, reason, target, wall_ms, &mut flat))
            }
        };
        self.find_targets(&View::of(&flat), context);
        let Context { topology, routes, drafts, .. } = context;
        if routes.queues.is_empty() {
            return Err(Stranded::Unrouted(Message::from_flat(flat)));
        }
        if let Some(cycle) = cycle {
            routes
                .queues
                .retain(|&id| topology.queue_by_id(id).is_some_and(|queue| !cycle.includes(&queue.name)));
        }
        match routes.queues.len() {
            0 => Err(Stranded::Lost(Loss::Cycle)),
            target_count => Ok(drafts.keep(flat, target_count)),
        }
    }

    /// Leaves the targets of a rewritten message in `context.routes`.
    pub(super) fn find_targets(&mut self, view: &View, context: &mut Context) {
        let Context { topology, routes, .. } = context;
        let properties = Properties::decode_trusted(view.properties);
        let keys = view.routing_keys(&properties);
        if self.definition.kind == QueueKind::Delay {
            topology.route_due(self.id(), &keys, &properties, routes);
        } else if let Ok(name) = str::from_utf8(view.exchange)
            && let Some(exchange) = topology.exchange(self.definition.vhost, name)
        {
            topology.route(exchange.id, &keys, &properties, routes);
        } else {
            return routes.queues.clear();
        }
        let steps = routes.effort / EFFORT_PER_STEP;
        self.steps = (self.steps as usize).saturating_sub(steps) as u32;
        context.routing_steps += steps;
    }
}
