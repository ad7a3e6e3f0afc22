//! What becomes of a delivered message: it is forgotten, dies, or comes back, perhaps after a pause.

use std::collections::BTreeMap;

use super::backlog::{Next, Taken, span_of};
use super::death::Reason;
use super::returns::{Return, ReturnCounts};
use super::{Context, Queue, Verdict};
use crate::message::Span;
use crate::store::{Store, Tally};
use crate::topology::{DeliveryLimit, QUORUM_DELIVERY_LIMIT, QueueKind, Returned};

pub(super) struct Retries {
    pub counts: ReturnCounts,
    /// By the end of the pause, then lane and position.
    paused: BTreeMap<(u64, u8, u64), Span>,
    /// After a restart, by lane: the last position whose pause has yet to be resumed.
    unresumed: BTreeMap<u8, u64>,
    /// How many pauses that restart found.
    recovered_pauses: u64,
}

impl Retries {
    pub fn new(counts: ReturnCounts) -> Box<Self> {
        Box::new(Self { counts, paused: BTreeMap::new(), unresumed: BTreeMap::new(), recovered_pauses: 0 })
    }

    /// While this is false, the store will wake the lane.
    pub fn load(&mut self, now_ms: u64, store: &mut Store) -> bool {
        let is_loaded = self.counts.load(store);
        if is_loaded && self.unresumed.is_empty() {
            for (lane, position, _) in
                self.counts.iter().filter(|(.., earlier)| earlier.not_before_ms > now_ms)
            {
                self.unresumed.insert(lane, position);
                self.recovered_pauses += 1;
            }
        }
        is_loaded
    }

    pub fn paused_count(&self) -> u64 {
        self.paused.len() as u64
    }

    pub fn next_due(&self) -> Option<u64> {
        self.paused.first_key_value().map(|(&(until, ..), _)| until)
    }

    pub fn pop_due(&mut self, now_ms: u64) -> Option<(u8, Span)> {
        let ((_, lane, _), span) =
            self.paused.first_entry().filter(|first| first.key().0 <= now_ms)?.remove_entry();
        Some((lane, span))
    }

    fn pause_key(&self, lane: u8, position: u64) -> Option<(u64, u8, u64)> {
        Some((self.counts.get(lane, position)?.not_before_ms, lane, position))
    }

    pub fn is_paused(&self, lane: u8, position: u64) -> bool {
        self.pause_key(lane, position).is_some_and(|key| self.paused.contains_key(&key))
    }

    pub fn unpause(&mut self, lane: u8, position: u64) -> Option<Span> {
        self.paused.remove(&self.pause_key(lane, position)?)
    }

    /// After a restart, messages ahead of the cursor have counts too.
    pub fn purged(&mut self, lane: u8, from: u64, store: &mut Store) {
        let purged = self.counts.iter().filter(|&(other, position, _)| other == lane && position >= from);
        for position in purged.map(|(_, position, _)| position).collect::<Vec<_>>() {
            self.counts.message_left(lane, Span::one(position, 0, true), store);
        }
    }
}

impl Queue {
    #[inline]
    pub(super) fn settle(&mut self, lane: u8, verdict: Verdict, span: Span, context: &mut Context) {
        let count = u64::from(span.count);
        self.unacknowledged -= Tally { count, body_bytes: span.body_bytes };
        self.counters.acknowledged += if verdict == Verdict::Ack { count } else { 0 };
        self.counters.delivered_no_ack += if verdict == Verdict::Taken { count } else { 0 };
        if let Some(deduplicator) = &mut self.deduplicator
            && !matches!(verdict, Verdict::Ack | Verdict::Taken)
        {
            deduplicator.set_holder(lane, span.positions(), None);
        }
        match verdict {
            // Reading a stream removes nothing.
            _ if self.stream.is_some() => {}
            Verdict::Ack | Verdict::Taken => self.forget(lane, span, context),
            Verdict::Discard => self.die(lane, span, Reason::Rejected, context),
            Verdict::Requeue(how) if self.counts_returns() => self.count_return(lane, span, how, context),
            Verdict::Requeue(_) => self.put_back(lane, span, true),
            Verdict::Unsent { redelivered } => self.put_back(lane, span, redelivered),
        }
    }

    /// The one way in which a message leaves the queue for good.
    #[inline]
    pub(super) fn forget(&mut self, lane: u8, span: Span, context: &mut Context) {
        self.backlog.settle(lane, span, &mut context.store);
        if let Some(retries) = &mut self.retries {
            retries.counts.message_left(lane, span, &mut context.store);
        }
        if let Some(deduplicator) = &mut self.deduplicator {
            deduplicator.message_left(lane, span, &mut context.store);
        }
    }

    pub(super) fn put_back(&mut self, lane: u8, span: Span, redelivered: bool) {
        self.backlog.put_back(lane, span, redelivered);
        self.recheck(lane, span.first);
    }

    fn counts_returns(&self) -> bool {
        let settings = &self.definition.settings;
        self.definition.kind == QueueKind::Quorum
            || settings.delivery_limit != DeliveryLimit::Unset
            || settings.retry.is_some()
    }

    fn exceeds_stated_limit(&self, count: u32) -> bool {
        matches!(self.definition.settings.delivery_limit, DeliveryLimit::Limit(limit) if count > limit)
    }

    pub(super) fn has_default_limit(&self) -> bool {
        self.definition.kind == QueueKind::Quorum
            && self.definition.settings.delivery_limit == DeliveryLimit::Unset
    }

    fn count_return(&mut self, lane: u8, span: Span, how: Returned, context: &mut Context) {
        let (id, stored, settings) = (self.id(), self.definition.is_stored(), &self.definition.settings);
        let retries = self.retries.get_or_insert_with(|| Retries::new(ReturnCounts::new(id, stored)));
        let count = retries.counts.get(lane, span.first).map_or(1, |earlier| earlier.count.saturating_add(1));
        let pause_ms = settings.retry.as_ref().and_then(|retry| retry.pause_ms(count, how));
        // The clock counts whole milliseconds, so one more keeps the pause from ending early.
        let not_before_ms =
            pause_ms.map_or(0, |pause| context.now.clock_ms.saturating_add(pause).saturating_add(1));
        retries.counts.set(
            lane,
            span.first,
            Return { count, not_before_ms },
            span.durable,
            &mut context.store,
        );

        let past_default =
            self.has_default_limit() && settings.dead_letter.is_some() && count > QUORUM_DELIVERY_LIMIT;
        if past_default || self.exceeds_stated_limit(count) {
            self.die(lane, span, Reason::DeliveryLimit, context);
        } else {
            self.come_back(lane, span, context.now.clock_ms);
        }
    }

    /// Makes a returned message ready, now or when its pause ends.
    pub(super) fn come_back(&mut self, lane: u8, span: Span, now_ms: u64) {
        if let Some(retries) = &mut self.retries
            && let Some(key) = retries.pause_key(lane, span.first).filter(|&(until, ..)| until > now_ms)
        {
            retries.paused.insert(key, span);
            self.recheck(lane, span.first);
        } else {
            self.put_back(lane, span, true);
        }
    }

    /// After a restart every message is ready again. True if this one must instead go on pausing or dying.
    pub(super) fn resume_retry(&mut self, taken: &Taken, context: &mut Context) -> bool {
        let (lane, span, now_ms) = (taken.lane, span_of(&taken.entry), context.now.clock_ms);
        match self.retries.as_ref().and_then(|retries| retries.counts.get(lane, span.first)) {
            Some(earlier) if self.exceeds_stated_limit(earlier.count) => {
                self.die(lane, span, Reason::DeliveryLimit, context);
            }
            Some(earlier) if earlier.not_before_ms > now_ms => self.come_back(lane, span, now_ms),
            _ => return false,
        }
        true
    }

    /// Whether some messages that count as ready are really in a pause.
    #[inline]
    pub(super) fn is_resuming(&self) -> bool {
        self.retries.as_ref().is_some_and(|retries| !retries.unresumed.is_empty())
    }

    /// The least of these ready messages that are in no pause. The sizes of unresumed ones are not known.
    #[inline]
    pub(super) fn surely_unpaused(&self, ready: Tally) -> Tally {
        match &self.retries {
            Some(retries) if !retries.unresumed.is_empty() => {
                Tally { count: ready.count.saturating_sub(retries.recovered_pauses), body_bytes: 0 }
            }
            _ => ready,
        }
    }

    /// Takes each lane up to its last paused message, all of which was out before the restart. True when done.
    #[cold]
    pub(super) fn resume_pauses(&mut self, context: &mut Context) -> bool {
        while let Some((&lane, &last)) =
            self.retries.as_ref().and_then(|retries| retries.unresumed.last_key_value())
        {
            let store = &mut context.store;
            let first = self.backlog.lane(lane).and_then(|lane| store.first_live(lane, store.cursor(lane)));
            if first.is_none_or(|first| first > last) {
                self.retries.as_mut().and_then(|retries| retries.unresumed.pop_last());
                continue;
            }
            if !self.has_room_to_die() || !self.step() {
                return false;
            }
            match self.backlog.take_fresh(lane, store) {
                Next::Ready(taken) if !self.resume_retry(&taken, context) => {
                    self.put_back(lane, span_of(&taken.entry), taken.redelivered);
                }
                Next::Pending => return false,
                _ => {}
            }
        }
        true
    }

    /// A paused message is at no lane's head, so only the schedule can make it expire.
    pub(super) fn recheck_paused(&mut self) {
        let paused = self.retries.iter().flat_map(|retries| retries.paused.keys());
        for (_, lane, position) in Vec::from_iter(paused.copied()) {
            self.recheck(lane, position);
        }
    }

    pub(super) fn end_pauses(&mut self, context: &mut Context) {
        let now_ms = context.now.clock_ms;
        while self.retries.is_some()
            && self.step()
            && let Some((lane, span)) = self.retries.as_mut().and_then(|retries| retries.pop_due(now_ms))
        {
            self.backlog.put_back(lane, span, true);
        }
    }
}
