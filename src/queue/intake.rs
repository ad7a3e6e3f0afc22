//! How a message enters a queue, and the limits on how many may be there.

use std::ops::BitOrAssign;

use super::backlog::{Next, span_of};
use super::death::Reason;
use super::deduplication::Deduplicator;
use super::expiry::own_deadline;
use super::schedule::{self, Due};
use super::{Context, Loss, Origin, Queue};
use crate::amqp::Properties;
use crate::message::{Flags, Message};
use crate::store::Tally;
use crate::topology::{Overflow, QueueKind};

/// The lowest priority that a quorum queue counts as high.
const QUORUM_HIGH_PRIORITY: u8 = 5;

/// What became of a publish.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Intake {
    pub refused: bool,
    /// Its confirm must wait for the disk.
    pub durable: bool,
}

impl BitOrAssign for Intake {
    #[inline]
    fn bitor_assign(&mut self, other: Self) {
        self.refused |= other.refused;
        self.durable |= other.durable;
    }
}

impl Queue {
    #[inline(always)]
    pub fn publish(
        &mut self,
        origin: Origin,
        message: &Message,
        durable: bool,
        context: &mut Context,
    ) -> Intake {
        let (view, definition) = (message.view(), &*self.definition);
        let (id, stored, settings) = (definition.id, definition.is_stored(), &*definition.settings);
        let persistent =
            durable || view.flags.contains(Flags::PERSISTENT) || definition.kind != QueueKind::Classic;
        let durable = stored && persistent;
        let lane = match definition.kind {
            QueueKind::Quorum => u8::from(view.priority >= QUORUM_HIGH_PRIORITY),
            _ => view.priority.min(settings.max_priority),
        };
        let from_client = matches!(origin, Origin::Channel(_));
        if self.condemned && !from_client {
            return Intake { refused: true, durable: false };
        }
        let twin_id =
            if settings.deduplication.is_some() && from_client { Deduplicator::id_of(message) } else { None };
        let may_refuse = settings.overflow != Overflow::DropHead;

        if let (Some(twin_id), Origin::Channel(publisher)) = (twin_id, origin)
            && let Some(is_twin_durable) = self.find_twin(twin_id, publisher, context)
            // A twin that a crash would lose cannot stand in for a persistent message.
            && (is_twin_durable || !durable)
        {
            self.count_drop(Loss::Duplicate, 1, context);
            return Intake { refused: false, durable: is_twin_durable };
        }
        if may_refuse
            && self.is_full_for(view.body.len(), context)
            && (from_client || !self.admits_oversized())
        {
            return self.overflow(message, from_client, durable, context);
        }

        if lane > 0 && self.definition.kind == QueueKind::Classic && !self.consumers.is_empty() {
            // It overtakes only what waits, and earlier messages of this batch need not wait.
            self.dispatch(context);
        }

        let now_ms = context.now.clock_ms;
        self.backlog.open(id, stored, lane, &mut context.store);
        let deadline = own_deadline(self.definition.kind, &view, now_ms);
        let in_order = self.backlog.keeps_order(lane, deadline.unwrap_or(u64::MAX), &context.store);
        let position = self.backlog.append(lane, message, now_ms, durable, &mut context.store);
        self.counters.published += 1;
        self.steps += 1;

        if let Some(due_ms) = deadline {
            self.has_expirations = true;
            let due = Due { due_ms, lane, position };
            if self.definition.kind == QueueKind::Delay {
                let message_id = Properties::decode_trusted(view.properties).message_id;
                self.deadlines().schedule.insert(due, message_id.map(schedule::hash_id), durable);
            } else if !in_order {
                self.deadlines().unindexed.push((due, durable));
            }
        }
        if let (Some(twin_id), Some(settings)) = (twin_id, &self.definition.settings.deduplication) {
            let deduplicator =
                self.deduplicator.get_or_insert_with(|| Box::new(Deduplicator::new(id, stored)));
            deduplicator.remember(twin_id, lane, position, durable, now_ms, settings, &mut context.store);
        }
        Intake { refused: false, durable }
    }

    #[inline]
    fn exceeds_limits(&self, tally: Tally) -> bool {
        let settings = &self.definition.settings;
        settings.max_length.is_some_and(|limit| tally.count > limit)
            || settings.max_length_bytes.is_some_and(|limit| tally.body_bytes > limit)
    }

    /// A stream always has: its limits are its retention.
    pub fn has_room_for(&mut self, message: &Message, context: &mut Context) -> bool {
        self.stream.is_some() || !self.is_full_for(message.view().body.len(), context)
    }

    /// Whether it is full for this message unless a channel grants what one of its consumers has asked for,
    /// or unless messages turn out to be in a pause.
    #[inline]
    pub fn is_undecided_on(&mut self, message: &Message, context: &mut Context) -> bool {
        self.definition.settings.overflow != Overflow::DropHead
            && !self.has_room_for(message, context)
            && (self.consumers.reserved() > 0 || self.is_resuming())
    }

    fn is_full_for(&mut self, body_bytes: usize, context: &mut Context) -> bool {
        let overflows = |queue: &Self| {
            let mut tally = queue.backlog.ready();
            tally += Tally { count: 1, body_bytes: body_bytes as u64 };
            queue.exceeds_limits(tally)
        };
        overflows(self) && {
            // Earlier messages of this batch count only if no consumer is waiting for them.
            self.steps += 1;
            self.dispatch(context);
            overflows(self)
        }
    }

    /// A move that is over the limit of bytes by itself would hold up all behind it for ever, so it enters alone.
    #[cold]
    fn admits_oversized(&self) -> bool {
        self.backlog.ready().count == 0
            && !self.exceeds_limits(Tally { count: 1, body_bytes: 1 })
            && !self.dead_letters_overflow()
    }

    fn dead_letters_overflow(&self) -> bool {
        let settings = &self.definition.settings;
        settings.overflow == Overflow::RejectPublishDlx && settings.dead_letter.is_some()
    }

    #[cold]
    fn overflow(
        &mut self,
        message: &Message,
        from_client: bool,
        durable: bool,
        context: &mut Context,
    ) -> Intake {
        self.counters.refused += 1;
        if !self.dead_letters_overflow() {
            return Intake { refused: true, durable: false };
        }
        self.turn_away(message, durable, context);
        // Another queue would try a refused message again, and so dead-letter it again.
        Intake { refused: from_client, durable: durable && !from_client }
    }

    /// While messages are over the length limit or on their way out: how many are ready or leaving.
    pub fn unshed(&self) -> Option<u64> {
        let depth = self.depth();
        let is_over =
            self.definition.settings.overflow == Overflow::DropHead && self.exceeds_limits(self.unreserved());
        (is_over || depth.departing > 0).then_some(depth.ready.count + depth.departing)
    }

    /// The ready messages that no consumer is about to take, taking all to be of one size.
    #[inline]
    fn unreserved(&self) -> Tally {
        let (ready, reserved) = (self.backlog.ready(), self.consumers.reserved());
        if reserved == 0 {
            return ready;
        }
        let count = ready.count.saturating_sub(reserved);
        Tally { count, body_bytes: ready.body_bytes / ready.count.max(1) * count }
    }

    pub(super) fn enforce_length(&mut self, context: &mut Context) {
        while self.definition.settings.overflow == Overflow::DropHead
            && self.exceeds_limits(self.surely_unpaused(self.unreserved()))
        {
            if self.consumers.may_claim_head() || !self.has_room_to_die() || !self.step() {
                return;
            }
            let Next::Ready(taken) = self.backlog.take(false, &mut context.store) else { return };
            let expired = self.has_expired(&taken.entry, context.now.clock_ms);
            if !expired && self.is_resuming() && self.resume_retry(&taken, context) {
                continue;
            }
            let reason = if expired { Reason::Expired } else { Reason::Maxlen };
            self.die(taken.lane, span_of(&taken.entry), reason, context);
        }
        self.consumers.note_within_limit();
    }
}
