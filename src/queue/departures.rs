//! Moves to other queues: dead letters, due delays, and what an operator moves.
//!
//! A move is a confirmed publish. Its message stays here, unsettled, until every target has it on disk.

use std::collections::VecDeque;
use std::mem;

use foldhash::HashSet;
use slab::Slab;

use super::backlog::span_of;
use super::death::{self, Reason};
use super::errand::{self, Arrival};
use super::schedule::Due;
use super::{Command, Context, Loss, Origin, Queue};
use crate::amqp::Properties;
use crate::message::{Message, QueueId, Span, View};
use crate::store::{Entry, Lane, LaneKey, Read};

/// Holds what `reject-publish-dlx` turned away, until it has been dead-lettered.
pub(super) const OVERFLOW_LANE: u32 = 999;
const MAX_MOVES: usize = 4096;
const MAX_MOVE_BYTES: usize = 4 << 20;
/// The pause before a full target, or a missing route, is tried again.
const RETRY_MS: u64 = 100;
/// The same for delays, once so many are refused that they would hold up those for other targets.
const POSTPONE_MS: u64 = 1000;
/// How many scattered dead letters are read from disk at once.
const READ_AHEAD: usize = 64;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Cause {
    Died(Reason),
    Due,
    /// With the key of the errand, while that waits for it.
    Errand(Option<usize>),
}

struct Move {
    /// `None` for the overflow lane.
    lane: Option<u8>,
    span: Span,
    cause: Cause,
    due: Option<Due>,
    /// As the targets get it, if it may have to be sent again.
    message: Message,
    targets: u32,
    unconfirmed: u32,
    lost_targets: u32,
    /// A purge has settled it here already.
    purged: bool,
}

impl Move {
    /// To the queues in `context.routes`.
    fn new(
        lane: Option<u8>,
        entry: &Entry,
        cause: Cause,
        due: Option<Due>,
        message: Message,
        context: &Context,
    ) -> Self {
        let (span, targets) = (span_of(entry), context.routes.queues.len() as u32);
        Self {
            lane,
            span,
            cause,
            due,
            message,
            targets,
            unconfirmed: targets,
            lost_targets: 0,
            purged: false,
        }
    }

    fn weight(&self) -> usize {
        errand::units(self.message.flat_len()) * self.targets as usize
    }
}

#[derive(Default)]
pub(super) struct Departures {
    /// Dead, and waiting for room to move.
    pub dying: VecDeque<(u8, Span, Reason)>,
    dying_count: u64,
    pub overflow: Option<Lane>,
    moves: Slab<Move>,
    move_bytes: usize,
    /// One for each publish to a target, by the sequence number that its confirm names.
    attempts: Slab<(usize, QueueId)>,
    refused: Vec<usize>,
    /// Those that refused. Later dead letters for them wait in line too, or they would overtake.
    full_targets: HashSet<QueueId>,
    /// At-least-once dead letters that have no route yet.
    unrouted: Vec<(Option<u8>, Entry, Reason)>,
    retry_at_ms: u64,
}

impl Departures {
    pub fn count(&self) -> u64 {
        self.dying_count + (self.moves.len() + self.unrouted.len()) as u64
    }

    fn has_room(&self) -> bool {
        self.attempts.len() < MAX_MOVES && self.move_bytes < MAX_MOVE_BYTES && self.unrouted.is_empty()
    }

    pub fn retry_at(&self) -> Option<u64> {
        (!self.refused.is_empty() || !self.unrouted.is_empty()).then_some(self.retry_at_ms)
    }

    fn retry_soon(&mut self, now_ms: u64) {
        if self.retry_at().is_none() {
            self.retry_at_ms = now_ms + RETRY_MS;
        }
    }

    /// Messages that left from ahead of the cursor go with a purge. Their moves are under way, and finish.
    pub fn purged(&mut self, lane: u8, from: u64) {
        for (_, leaving) in &mut self.moves {
            leaving.purged |= leaving.lane == Some(lane) && leaving.span.first >= from;
        }
        self.unrouted.retain(|(other, entry, _)| *other != Some(lane) || entry.position < from);
    }

    fn attempt(&self, source: QueueId, attempt: usize, copy: Option<&View>, context: &mut Context) {
        let (slot, queue) = self.attempts[attempt];
        let leaving = &self.moves[slot];
        context.unconfirmed += 1;
        let outbox = context.post.from(Origin::Queue(source), context.post.shard_of(queue));
        let message = match copy {
            Some(view) => outbox.packer.write(view),
            None => outbox.packer.share(&leaving.message),
        };
        outbox.commands.push(Command::Publish { queue, message, durable: leaving.span.durable });
        outbox.commands.push(Command::Confirm { sequence: attempt as u64 });
    }
}

impl Queue {
    pub(super) fn departures(&mut self) -> &mut Departures {
        self.departures.get_or_insert_default()
    }

    pub(super) fn has_room_to_depart(&self, context: &Context) -> bool {
        !context.is_stopping && self.departures.as_ref().is_none_or(|departures| departures.has_room())
    }

    /// Dead-letters messages that have left the backlog, or drops them if there is nowhere to send them.
    pub(super) fn die(&mut self, lane: u8, span: Span, reason: Reason, context: &mut Context) {
        if self.definition.settings.dead_letter.is_none() {
            self.count_drop(reason.into(), span.count.into(), context);
            return self.forget(lane, span, context);
        }
        let departures = self.departures();
        departures.dying_count += u64::from(span.count);
        let last = departures.dying.back_mut().filter(|last| (last.0, last.2) == (lane, reason));
        if !last.is_some_and(|last| last.1.absorb(&span)) {
            departures.dying.push_back((lane, span, reason));
        }
    }

    /// Dead-letters a message that never entered the backlog.
    pub(super) fn turn_away(&mut self, message: &Message, durable: bool, context: &mut Context) {
        let (key, stored) =
            (LaneKey { queue: self.id(), number: OVERFLOW_LANE }, self.definition.is_stored());
        let lane = *self.departures().overflow.get_or_insert_with(|| context.store.open_lane(key, stored));
        context.store.append(lane, message, context.now.clock_ms, durable);
        self.steps += 1;
    }

    pub(super) fn depart(&mut self, context: &mut Context) {
        let (id, Some(departures)) = (self.id(), &mut self.departures) else { return };
        if !context.is_stopping && departures.retry_at().is_some_and(|at| at <= context.now.clock_ms) {
            departures.full_targets.clear();
            for attempt in mem::take(&mut departures.refused) {
                departures.attempt(id, attempt, None, context);
            }
            for (lane, entry, reason) in mem::take(&mut departures.unrouted) {
                self.send_on(lane, &entry, Cause::Died(reason), None, context);
            }
        }
        while self.has_room_to_depart(context)
            && let Some(lane) = self.departures().overflow
            && self.step()
            && let Read::Ready(entry) = context.store.take(lane)
        {
            self.send_on(None, &entry, Cause::Died(Reason::Maxlen), None, context);
        }
        while self.has_room_to_depart(context) && self.depart_dying(context) {}
    }

    /// False if the oldest dead letter cannot be had just now.
    fn depart_dying(&mut self, context: &mut Context) -> bool {
        let Some(&(lane, span, reason)) = self.departures().dying.front() else { return false };
        if !self.step() {
            return false;
        }
        let (departures, backlog) = (self.departures.get_or_insert_default(), &self.backlog);
        let mut read = |lane: u8, span: &Span| match (backlog.lane(lane), span.count) {
            (Some(handle), 1) => context.store.read(handle, span.first),
            (Some(handle), _) => context.store.scan(handle, span.first),
            (None, _) => Read::End,
        };
        let entry = match read(lane, &span) {
            Read::Pending => {
                departures.dying.iter().take(READ_AHEAD).for_each(|(lane, span, _)| drop(read(*lane, span)));
                return false;
            }
            Read::Ready(entry) if entry.position < span.end() => Some(entry),
            // Lost to damage, which the store has reported.
            _ => None,
        };
        let next = entry.as_ref().map_or(span.end(), |entry| entry.position + 1);
        departures.dying_count -= next - span.first;
        departures.dying[0].1 = Span { first: next, count: (span.end() - next) as u32, ..span };
        if next == span.end() {
            departures.dying.pop_front();
        }
        if let Some(entry) = entry {
            self.send_on(Some(lane), &entry, Cause::Died(reason), None, context);
        }
        true
    }

    /// Starts the move of a message that has left the backlog. False if it ended at once, for want of a target.
    pub(super) fn send_on(
        &mut self,
        lane: Option<u8>,
        entry: &Entry,
        cause: Cause,
        due: Option<Due>,
        context: &mut Context,
    ) -> bool {
        let message = match self.route(&entry.message, cause, context) {
            Ok(message) => message,
            Err(loss) => {
                self.stay_or_drop(lane, entry, cause, loss, context);
                return false;
            }
        };
        self.start_move(Move::new(lane, entry, cause, due, message, context), None, context);
        true
    }

    /// Moves a ready message, in the form of `view`, to the queues in `context.routes`. Gives the move's weight.
    pub(super) fn move_for_errand(
        &mut self,
        key: usize,
        lane: u8,
        entry: &Entry,
        view: &View,
        context: &mut Context,
    ) -> usize {
        // A single target is never tried again, so its copy is written straight into the batch.
        let copy = (context.routes.queues.len() == 1).then_some(view);
        let message = if copy.is_some() { entry.message.clone() } else { Message::new(view) };
        let leaving = Move::new(Some(lane), entry, Cause::Errand(Some(key)), None, message, context);
        let weight = leaving.weight();
        self.backlog.pull(lane, leaving.span);
        self.start_move(leaving, copy, context);
        weight
    }

    fn start_move(&mut self, leaving: Move, copy: Option<&View>, context: &mut Context) {
        let (id, departures) = (self.id(), self.departures());
        departures.move_bytes += leaving.message.flat_len();
        let has_died = matches!(leaving.cause, Cause::Died(_));
        let slot = departures.moves.insert(leaving);
        for index in 0..context.routes.queues.len() {
            let target = context.routes.queues[index];
            let attempt = departures.attempts.insert((slot, target));
            if has_died && departures.full_targets.contains(&target) {
                departures.refused.push(attempt);
            } else {
                departures.attempt(id, attempt, copy, context);
            }
        }
    }

    /// Rewrites the message for its targets, and leaves those in `context.routes`.
    pub(super) fn route(
        &self,
        message: &Message,
        cause: Cause,
        context: &mut Context,
    ) -> Result<Message, Loss> {
        let Context { topology, routes, now, .. } = context;
        let mut flat = Vec::with_capacity(message.flat_len() + if cause == Cause::Due { 8 } else { 512 });
        let (exchange, cycle) = match cause {
            Cause::Due => {
                death::release_delayed(message, &mut flat);
                (None, None)
            }
            Cause::Errand(_) => unreachable!("an errand finds its own targets"),
            Cause::Died(reason) => {
                let target = self.definition.settings.dead_letter.as_ref().ok_or(Loss::from(reason))?;
                let exchange =
                    topology.exchange(self.definition.vhost, &target.exchange).ok_or(Loss::Unroutable)?;
                let cycle = death::dead_letter(
                    message,
                    &self.definition.name,
                    reason,
                    target,
                    now.wall_ms,
                    &mut flat,
                );
                (Some(exchange.id), Some(cycle))
            }
        };
        let rewritten = Message::from_flat(flat);
        let view = rewritten.view();
        let properties = Properties::decode_trusted(view.properties);
        let keys = view.routing_keys(&properties);
        match exchange {
            Some(exchange) => topology.route(exchange, &keys, &properties, routes),
            None => topology.route_due(self.id(), &keys, &properties, routes),
        }
        drop(keys);
        if routes.queues.is_empty() {
            return Err(Loss::Unroutable);
        }
        if let Some(cycle) = cycle {
            routes
                .queues
                .retain(|&id| topology.queue_by_id(id).is_some_and(|queue| !cycle.includes(&queue.name)));
        }
        if routes.queues.is_empty() { Err(Loss::Cycle) } else { Ok(rewritten) }
    }

    fn stay_or_drop(
        &mut self,
        lane: Option<u8>,
        entry: &Entry,
        cause: Cause,
        loss: Loss,
        context: &mut Context,
    ) {
        let at_least_once =
            self.definition.settings.dead_letter.as_ref().is_some_and(|target| target.at_least_once);
        match (cause, lane) {
            (Cause::Died(reason), _) if at_least_once && loss == Loss::Unroutable => {
                let departures = self.departures();
                departures.retry_soon(context.now.clock_ms);
                departures.unrouted.push((lane, entry.clone(), reason));
            }
            (Cause::Died(Reason::DeliveryLimit), Some(lane)) if self.has_default_limit() => {
                self.come_back(lane, span_of(entry), context.now.clock_ms);
                // Asks for another turn, in which it is delivered.
                self.steps = 0;
            }
            _ => {
                self.count_drop(loss, 1, context);
                self.settle_departed(lane, span_of(entry), context);
            }
        }
    }

    fn settle_departed(&mut self, lane: Option<u8>, span: Span, context: &mut Context) {
        match (lane, self.departures().overflow) {
            (Some(lane), _) => self.forget(lane, span, context),
            (None, overflow) => context.store.settle(overflow.expect("it came from there"), span),
        }
    }

    /// A shard's answer to this queue's own publishes.
    pub fn confirmed(&mut self, first: u64, count: u32, accepted: bool, context: &mut Context) {
        if let Some(stream) = &mut self.stream {
            return stream.synced(first, count);
        }
        for attempt in (first as usize..).take(count as usize) {
            if accepted { self.accept(attempt, context) } else { self.refuse(attempt, context) }
        }
    }

    /// Ends an attempt, and its move with the last one.
    fn end_attempt(&mut self, attempt: usize) -> Option<Move> {
        let departures = self.departures();
        let (slot, _) = departures.attempts.remove(attempt);
        departures.moves[slot].unconfirmed -= 1;
        let leaving = (departures.moves[slot].unconfirmed == 0).then(|| departures.moves.remove(slot))?;
        departures.move_bytes -= leaving.message.flat_len();
        if departures.attempts.is_empty() {
            // Fresh numbers run in order, so that their confirms merge.
            (departures.attempts, departures.moves) = Default::default();
        }
        if let Some(due) = leaving.due {
            self.deadlines().schedule.done(due);
        }
        Some(leaving)
    }

    fn accept(&mut self, attempt: usize, context: &mut Context) {
        let Some(leaving) = self.end_attempt(attempt) else { return };
        match leaving.cause {
            Cause::Errand(Some(key)) => {
                self.errand_arrived(key, leaving.weight(), Arrival::Accepted, context)
            }
            Cause::Errand(None) => {}
            Cause::Died(reason) => self.counters.dead_lettered[Loss::from(reason) as usize] += 1,
            Cause::Due => self.counters.released += 1,
        }
        if !leaving.purged {
            self.settle_departed(leaving.lane, leaving.span, context);
        }
    }

    fn take_back(&mut self, key: usize, leaving: &Move, target: QueueId, context: &Context) {
        if let Some(lane) = leaving.lane.filter(|_| !leaving.purged) {
            self.backlog.restore(lane, leaving.span);
            self.recheck(lane, leaving.span.first);
        }
        self.errand_arrived(key, leaving.weight(), Arrival::Returned(target), context);
    }

    fn refuse(&mut self, attempt: usize, context: &mut Context) {
        let departures = self.departures();
        let (slot, target) = departures.attempts[attempt];
        let leaving = &mut departures.moves[slot];
        if let Cause::Errand(Some(key)) = leaving.cause {
            if leaving.targets == 1 {
                let leaving = self.end_attempt(attempt).expect("it was the only attempt");
                return self.take_back(key, &leaving, target, context);
            }
            leaving.cause = Cause::Errand(None);
            let weight = leaving.weight();
            self.errand_arrived(key, weight, Arrival::Delayed(target), context);
        }
        if context.topology.queue_by_id(target).is_none() {
            return self.lose_target(attempt, context);
        }
        let departures = self.departures();
        let leaving = &departures.moves[slot];
        let crowded = departures.refused.len() >= MAX_MOVES / 2 || departures.move_bytes >= MAX_MOVE_BYTES;
        if crowded && leaving.cause == Cause::Due && leaving.targets == 1 {
            let leaving = self.end_attempt(attempt).expect("it was the only attempt");
            return self.postpone(&leaving, context.now.clock_ms + POSTPONE_MS);
        }
        departures.retry_soon(context.now.clock_ms);
        departures.refused.push(attempt);
        departures.full_targets.insert(target);
    }

    fn postpone(&mut self, leaving: &Move, due_ms: u64) {
        let due = leaving.due.expect("a delay comes from the schedule");
        self.backlog.restore(due.lane, leaving.span);
        self.schedule_again(Due { due_ms, ..due }, &leaving.message, leaving.span.durable);
    }

    /// The target was deleted. A message that reached no other target is routed again.
    fn lose_target(&mut self, attempt: usize, context: &mut Context) {
        let departures = self.departures();
        let leaving = &mut departures.moves[departures.attempts[attempt].0];
        leaving.lost_targets += 1;
        if leaving.lost_targets < leaving.targets || leaving.purged {
            return self.accept(attempt, context);
        }
        let leaving = self.end_attempt(attempt).expect("it was the last attempt");
        match (leaving.cause, leaving.lane) {
            (Cause::Due, _) => self.postpone(&leaving, context.now.clock_ms),
            (Cause::Died(reason), Some(lane)) => self.die(lane, leaving.span, reason, context),
            (Cause::Errand(_), Some(lane)) => self.backlog.restore(lane, leaving.span),
            (_, None) => {
                self.count_drop(Loss::Unroutable, 1, context);
                self.settle_departed(None, leaving.span, context);
            }
        }
    }
}
