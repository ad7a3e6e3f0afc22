//! Moves to other queues: dead letters, due delays, and what an operator moves.
//!
//! A move is a confirmed publish. Its message stays here, unsettled, until every target has it on disk
//! or it is parked for one that is full.

use std::collections::VecDeque;

use slab::Slab;

use super::backlog::span_of;
use super::death::Reason;
use super::errand::{self, Arrival};
use super::parking::{Parking, Target};
use super::rewriting::{Rewritten, Stranded};
use super::schedule::Due;
use super::{Command, Context, Loss, Origin, Queue};
use crate::message::{Message, QueueId, Span, View};
use crate::store::{Entry, Read, Store, Tally};

const MAX_MOVES: usize = 4096;
const MAX_MOVE_BYTES: usize = 4 << 20;
/// With this many runs of dead letters waiting, those over a limit or TTL stay in the backlog, which costs no memory.
const MAX_DYING: usize = 8192;
/// How many scattered dead letters are read from disk at once, if they fit the store's cache.
const READ_AHEAD: usize = 64;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Cause {
    Died(Reason),
    Due,
    /// With the key of the errand, while that waits for it.
    Errand(Option<usize>),
}

struct Move {
    lane: u8,
    span: Span,
    cause: Cause,
    due: Option<Due>,
    /// As the targets get it, if it may have to be parked.
    message: Rewritten,
    targets: u32,
    unconfirmed: u32,
    /// A purge has settled it here already.
    purged: bool,
}

/// A message's bytes on their way into a batch.
#[derive(Clone, Copy)]
pub(super) enum Contents<'a> {
    Shared(&'a Message),
    Copied(View<'a>),
}

/// One publish to one target.
#[derive(Clone, Copy)]
pub(super) enum Attempt {
    Move { slot: usize, target: QueueId },
    Parked { number: u32, span: Span },
}

impl Move {
    /// To the queues in `context.routes`.
    fn new(
        lane: u8,
        span: Span,
        cause: Cause,
        due: Option<Due>,
        message: Rewritten,
        context: &Context,
    ) -> Self {
        let targets = context.routes.queues.len() as u32;
        Self { lane, span, cause, due, message, targets, unconfirmed: 0, purged: false }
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
    pub parking: Parking,
    moves: Slab<Move>,
    move_bytes: usize,
    /// By the sequence number that the confirm names.
    attempts: Slab<Attempt>,
}

impl Departures {
    pub fn count(&self) -> u64 {
        self.dying_count + self.moves.len() as u64 + self.parking.count()
    }

    /// Confirms pace moves, but nothing else paces those that go straight to a line.
    fn has_room(&self, store: &Store) -> bool {
        self.attempts.len() < MAX_MOVES
            && self.move_bytes < MAX_MOVE_BYTES
            && !self.parking.is_regrouping
            && (self.parking.count() == 0 || !store.is_congested())
    }

    pub fn has_moves(&self) -> bool {
        !self.moves.is_empty()
    }

    /// Messages that left from ahead of the cursor go with a purge. Their moves are under way, and finish.
    pub fn purged(&mut self, lane: u8, from: u64) {
        for (_, leaving) in &mut self.moves {
            leaving.purged |= leaving.lane == lane && leaving.span.first >= from;
        }
    }
}

impl Queue {
    pub(super) fn departures(&mut self) -> &mut Departures {
        self.departures.get_or_insert_default()
    }

    pub(super) fn has_room_to_depart(&self, context: &Context) -> bool {
        !context.is_stopping
            && self.departures.as_ref().is_none_or(|departures| departures.has_room(&context.store))
    }

    #[inline]
    pub(super) fn has_room_to_die(&self) -> bool {
        self.departures.as_ref().is_none_or(|departures| departures.dying.len() < MAX_DYING)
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
        match self.route(message, Cause::Died(Reason::Maxlen), context) {
            Ok(rewritten) => {
                self.count_departure(Cause::Died(Reason::Maxlen));
                self.park_routed(&rewritten.to_message(), durable, context);
            }
            Err(stranded) => self.strand(stranded, durable, context),
        }
    }

    /// True if it has made room for more to die.
    pub(super) fn depart(&mut self, context: &mut Context) -> bool {
        if self.departures.is_none() {
            return false;
        }
        let had_room = self.has_room_to_die();
        self.tend_parked(context);
        while self.has_room_to_depart(context) && self.depart_dying(context) {}
        !had_room && self.has_room_to_die()
    }

    /// False if the oldest dead letter cannot be had just now.
    fn depart_dying(&mut self, context: &mut Context) -> bool {
        let Some(&(lane, span, reason)) = self.departures().dying.front() else { return false };
        if !self.step() {
            return false;
        }
        let (departures, backlog) = (self.departures.get_or_insert_default(), &self.backlog);
        let read = |lane: u8, span: &Span, store: &mut Store| match (backlog.lane(lane), span.count) {
            (Some(handle), 1) => store.read(handle, span.first),
            (Some(handle), _) => store.scan(handle, span.first),
            (None, _) => Read::End,
        };
        let entry = match read(lane, &span, &mut context.store) {
            Read::Pending => {
                let mut asked = Tally::default();
                for (lane, span, _) in departures.dying.iter().take(READ_AHEAD) {
                    asked += Tally { count: 1, body_bytes: span.body_bytes / u64::from(span.count) };
                    if asked.count > context.store.room_for_reads(asked) as u64 {
                        break;
                    }
                    read(*lane, span, &mut context.store);
                }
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
            self.send_on(lane, &entry, Cause::Died(reason), None, context);
        }
        true
    }

    /// Starts the move of a message that has left the backlog. False if it ended at once.
    pub(super) fn send_on(
        &mut self,
        lane: u8,
        entry: &Entry,
        cause: Cause,
        due: Option<Due>,
        context: &mut Context,
    ) -> bool {
        let span = span_of(entry);
        match self.route(&entry.message, cause, context) {
            Ok(message) => {
                return self.start_move(Move::new(lane, span, cause, due, message, context), None, context);
            }
            Err(_) if cause == Cause::Died(Reason::DeliveryLimit) && self.has_default_limit() => {
                self.come_back(lane, span, context.now.clock_ms);
                // Asks for another turn, in which it is delivered.
                self.steps = 0;
            }
            Err(stranded) => {
                self.strand(stranded, span.durable, context);
                self.forget(lane, span, context);
            }
        }
        false
    }

    fn strand(&mut self, stranded: Stranded, durable: bool, context: &mut Context) {
        match stranded {
            Stranded::Unrouted(message) => self.lack_route(&message, durable, context),
            Stranded::Lost(loss) => self.count_drop(loss, 1, context),
        }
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
        // What a single target refuses is taken back, so its copy is written straight into the batch.
        let copy = (context.routes.queues.len() == 1).then_some(view);
        let message = if copy.is_some() { entry.message.clone() } else { Message::new(view) };
        let (message, cause) = (Rewritten::Shared(message), Cause::Errand(Some(key)));
        let leaving = Move::new(lane, span_of(entry), cause, None, message, context);
        let weight = leaving.weight();
        self.backlog.pull(lane, leaving.span);
        self.start_move(leaving, copy, context);
        weight
    }

    /// False if it ended at once, parked behind earlier messages for all of its targets.
    fn start_move(&mut self, mut leaving: Move, copy: Option<&View>, context: &mut Context) -> bool {
        let (slot, durable, is_sole) =
            (self.departures().moves.vacant_key(), leaving.span.durable, leaving.targets == 1);
        // An operator who moves messages is told at once what the target says.
        let lines_up = !matches!(leaving.cause, Cause::Errand(_));
        for index in 0..context.routes.queues.len() {
            let target = context.routes.queues[index];
            if lines_up && self.departures().parking.has_line_for(target, &context.store) {
                self.park(
                    Some(Target { queue: target, is_sole, needs_room: false }),
                    &leaving.message.to_message(),
                    durable,
                    context,
                );
            } else {
                let contents = match (copy, &leaving.message) {
                    (Some(view), _) => Contents::Copied(*view),
                    (None, Rewritten::Small(flat)) => Contents::Copied(View::of(flat)),
                    (None, Rewritten::Shared(message)) => Contents::Shared(message),
                };
                self.attempt(Attempt::Move { slot, target }, target, contents, durable, !lines_up, context);
                leaving.unconfirmed += 1;
            }
        }
        if leaving.unconfirmed == 0 {
            self.count_departure(leaving.cause);
            self.forget(leaving.lane, leaving.span, context);
            return false;
        }
        let departures = self.departures();
        departures.move_bytes += leaving.message.flat_len();
        departures.moves.insert(leaving);
        true
    }

    pub(super) fn attempt(
        &mut self,
        attempt: Attempt,
        queue: QueueId,
        contents: Contents,
        durable: bool,
        needs_room: bool,
        context: &mut Context,
    ) {
        let sequence = self.departures().attempts.insert(attempt) as u64;
        context.unconfirmed += 1;
        let outbox = context.post.from(Origin::Queue(self.id()), context.post.shard_of(queue));
        let message = match contents {
            Contents::Shared(message) => outbox.packer.share(message),
            Contents::Copied(view) => outbox.packer.write(&view),
        };
        outbox.commands.push(Command::Publish { queue, message, durable, needs_room });
        outbox.commands.push(Command::Confirm { sequence });
    }

    fn count_departure(&mut self, cause: Cause) {
        match cause {
            Cause::Died(reason) => self.counters.dead_lettered[Loss::from(reason) as usize] += 1,
            Cause::Due => self.counters.released += 1,
            Cause::Errand(_) => {}
        }
    }

    /// A shard's answer to this queue's own publishes.
    pub fn confirmed(&mut self, first: u64, count: u32, accepted: bool, context: &mut Context) {
        if let Some(stream) = &mut self.stream {
            return stream.synced(first, count);
        }
        let mut arrived: Option<(u8, Span)> = None;
        for sequence in (0..count as usize).map(|offset| first as usize + offset) {
            let departures = self.departures();
            match departures.attempts.remove(sequence) {
                Attempt::Move { slot, target } => {
                    let Some((lane, span)) = self.end_attempt(slot, target, accepted, context) else {
                        continue;
                    };
                    // Neighbours are settled as one, unless the cursor stands between them.
                    let is_apart = self.backlog.is_at_cursor(lane, span.first, &context.store);
                    if !is_apart && arrived.as_mut().is_some_and(|run| run.0 == lane && run.1.absorb(&span)) {
                        continue;
                    }
                    arrived.replace((lane, span)).inspect(|&(lane, span)| self.forget(lane, span, context));
                }
                Attempt::Parked { number, span } => {
                    departures.parking.confirmed(number, span, accepted, context)
                }
            }
        }
        arrived.inspect(|&(lane, span)| self.forget(lane, span, context));
        let departures = self.departures();
        departures.parking.is_regrouping &= departures.has_moves();
        if departures.attempts.is_empty() {
            // Fresh numbers run in order, so that their confirms merge.
            (departures.attempts, departures.moves) = Default::default();
        }
    }

    /// The move ends with its last attempt. Gives its message, if that is now to be settled here.
    fn end_attempt(
        &mut self,
        slot: usize,
        target: QueueId,
        accepted: bool,
        context: &mut Context,
    ) -> Option<(u8, Span)> {
        let leaving = &mut self.departures().moves[slot];
        leaving.unconfirmed -= 1;
        let (is_last, is_sole) = (leaving.unconfirmed == 0, leaving.targets == 1);
        let is_taken_back = !accepted && is_sole && matches!(leaving.cause, Cause::Errand(Some(_)));
        if !accepted && !is_taken_back {
            let (message, durable, cause, weight) =
                (leaving.message.to_message(), leaving.span.durable, leaving.cause, leaving.weight());
            if let Cause::Errand(Some(key)) = cause {
                leaving.cause = Cause::Errand(None);
                self.errand_arrived(key, weight, Arrival::Delayed(target), context);
            }
            let needs_room = matches!(cause, Cause::Errand(_));
            self.park(Some(Target { queue: target, is_sole, needs_room }), &message, durable, context);
        }
        if !is_last {
            return None;
        }
        let departures = self.departures();
        let leaving = departures.moves.remove(slot);
        departures.move_bytes -= leaving.message.flat_len();
        if let Some(due) = leaving.due {
            self.deadlines().schedule.done(due);
        }
        self.count_departure(leaving.cause);
        if is_taken_back && !leaving.purged {
            self.backlog.restore(leaving.lane, leaving.span);
            self.recheck(leaving.lane, leaving.span.first);
        }
        if let Cause::Errand(Some(key)) = leaving.cause {
            let arrival = if is_taken_back { Arrival::Returned(target) } else { Arrival::Accepted };
            self.errand_arrived(key, leaving.weight(), arrival, context);
        }
        (!is_taken_back && !leaving.purged).then_some((leaving.lane, leaving.span))
    }
}
