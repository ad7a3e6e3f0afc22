//! Deadlines: a message expires, or a delay ends, on time wherever it stands.
//!
//! Deadlines that rise in the order of a lane need only a look at its head. The others are in the schedule.

use std::collections::VecDeque;

use super::backlog::{Next, span_of};
use super::death::Reason;
use super::departures::Cause;
use super::schedule::{Due, Schedule, hash_id};
use super::{Context, Queue};
use crate::amqp::Properties;
use crate::message::{Flags, Message, View};
use crate::store::{Entry, Read};
use crate::topology::{self, QueueKind};

/// How many due messages are read from disk at once.
const READ_AHEAD: usize = 256;
/// How many lingering entries a turn looks at, beyond two for each new one.
const REVIEWS_PER_TURN: usize = 16;
const NEVER: u64 = u64::MAX;

pub(super) struct Deadlines {
    pub schedule: Schedule,
    /// Out of order, and whether durable. A transient one that a consumer takes in this turn is not indexed.
    pub unindexed: Vec<(Due, bool)>,
    /// Returned, and so out of order, with a deadline that has yet to be read.
    rechecks: VecDeque<(u8, u64)>,
    /// Popped from the schedule, and waiting for the disk or for room to depart.
    pub due: VecDeque<Due>,
    /// Popped while their messages were out. A crash would put those back, so the entries must stay too.
    lingering: VecDeque<Due>,
    /// The next delay to index anew, after damage took entries.
    reindexing: Option<u64>,
    has_reindexed: bool,
    /// The schedule's next entry is due, but something other than time must happen first.
    blocked: bool,
}

impl Deadlines {
    pub fn new(schedule: Schedule) -> Box<Self> {
        let (rechecks, due, lingering) = Default::default();
        Box::new(Self {
            schedule,
            unindexed: Vec::new(),
            rechecks,
            due,
            lingering,
            reindexing: None,
            has_reindexed: false,
            blocked: false,
        })
    }
}

/// The milliseconds that an `expiration` property spells.
pub fn parse_expiration(text: &[u8]) -> Option<u64> {
    str::from_utf8(text).ok()?.parse().ok()
}

/// Stamps are whole milliseconds, rounded down, so one more keeps a deadline from being early.
#[inline]
fn after(stamp_ms: u64, lifetime_ms: u64) -> u64 {
    stamp_ms.saturating_add(lifetime_ms).saturating_add(1)
}

/// The deadline that the message itself carries.
#[inline]
pub(super) fn own_deadline(kind: QueueKind, view: &View, stamp_ms: u64) -> Option<u64> {
    let properties = || Properties::decode_trusted(view.properties);
    let lifetime_ms = match kind {
        QueueKind::Delay => topology::delay_of(&properties()).unwrap_or(0),
        QueueKind::Stream => return None,
        _ if view.flags.contains(Flags::EXPIRES) => parse_expiration(properties().expiration?)?,
        _ => return None,
    };
    Some(after(stamp_ms, lifetime_ms))
}

/// What ends the wait of a queue's messages.
#[derive(Clone, Copy)]
pub(super) struct Lifetimes {
    ttl_ms: Option<u64>,
    /// The queue's kind, if its messages may carry deadlines of their own.
    own: Option<QueueKind>,
}

impl Lifetimes {
    #[inline(always)]
    pub fn end(self, stamp_ms: u64, message: &Message) -> Option<u64> {
        let by_queue = self.ttl_ms.map(|ttl_ms| after(stamp_ms, ttl_ms));
        match self.own.and_then(|kind| own_deadline(kind, &message.view(), stamp_ms)) {
            Some(own) => Some(by_queue.map_or(own, |by_queue| by_queue.min(own))),
            None => by_queue,
        }
    }
}

impl Queue {
    pub(super) fn deadlines(&mut self) -> &mut Deadlines {
        let (id, stored) = (self.id(), self.definition.is_stored());
        self.deadlines.get_or_insert_with(|| Deadlines::new(Schedule::new(id, stored)))
    }

    #[inline]
    fn may_expire(&self) -> bool {
        self.has_expirations || self.definition.settings.message_ttl_ms.is_some()
    }

    #[inline]
    pub(super) fn lifetimes(&self) -> Lifetimes {
        let own = self.has_expirations.then_some(self.definition.kind);
        Lifetimes { ttl_ms: self.definition.settings.message_ttl_ms, own }
    }

    pub(super) fn deadline_of(&self, entry: &Entry) -> Option<u64> {
        self.lifetimes().end(entry.stamp_ms, &entry.message)
    }

    pub(super) fn has_expired(&self, entry: &Entry, now_ms: u64) -> bool {
        self.deadline_of(entry).is_some_and(|deadline| deadline <= now_ms)
    }

    pub(super) fn recheck(&mut self, lane: u8, position: u64) {
        if self.may_expire() {
            self.deadlines().rechecks.push_back((lane, position));
        }
    }

    /// Gives a delay another deadline, under which its id finds it too.
    pub(super) fn schedule_again(&mut self, due: Due, message: &Message, durable: bool) {
        let message_id = Properties::decode_trusted(message.view().properties).message_id;
        self.deadlines().schedule.insert(due, message_id.map(hash_id), durable);
    }

    pub(super) fn expire_heads(&mut self, context: &mut Context) {
        self.head_deadline = None;
        if !self.may_expire() || self.backlog.ready().count == 0 {
            return;
        }
        for lane in (0..=self.backlog.highest()).rev() {
            self.expire_head(lane, true, context);
            self.expire_head(lane, false, context);
        }
    }

    fn expire_head(&mut self, lane: u8, returned: bool, context: &mut Context) {
        let noted = self.backlog.noted_deadline(lane, returned, &context.store);
        if let Some(deadline) = noted.filter(|&deadline| deadline > context.now.clock_ms) {
            return self.await_head(deadline);
        }
        while let Read::Ready(entry) = self.backlog.head(lane, returned, &mut context.store) {
            let deadline = self.deadline_of(&entry).unwrap_or(NEVER);
            // The channel's answer brings the queue back here.
            if self.consumers.reserved_at_ms().is_some_and(|since| deadline > since) {
                return;
            }
            // A lifetime of zero was the one chance to meet a waiting consumer.
            if deadline > context.now.clock_ms.max(after(entry.stamp_ms, 0)) {
                self.backlog.note_head(lane, returned, entry.position, deadline);
                return self.await_head(deadline);
            }
            if !self.has_room_to_die() || !self.step() {
                return;
            }
            if returned {
                self.backlog.take_returned(lane, entry.position);
            } else if !matches!(self.backlog.take_fresh(lane, &mut context.store), Next::Ready(_)) {
                return;
            }
            self.die(lane, span_of(&entry), Reason::Expired, context);
        }
    }

    fn await_head(&mut self, deadline: u64) {
        if deadline < self.head_deadline.unwrap_or(NEVER) {
            self.head_deadline = Some(deadline);
        }
    }

    pub(super) fn scheduled_deadline(&self) -> Option<u64> {
        self.deadlines.as_ref().filter(|deadlines| !deadlines.blocked)?.schedule.next_due()
    }

    /// Whether a live message at this position is in the queue, and not with a consumer or on its way out.
    pub(super) fn is_waiting(&self, lane: u8, position: u64, context: &Context) -> bool {
        self.backlog.is_ready(lane, position, &context.store)
            || self.retries.as_ref().is_some_and(|retries| retries.is_paused(lane, position))
    }

    fn read_waiting(&self, lane: u8, position: u64, context: &mut Context) -> Read {
        match self.backlog.lane(lane) {
            Some(handle) if self.is_waiting(lane, position, context) => context.store.read(handle, position),
            _ => Read::End,
        }
    }

    /// Indexes new deadlines and acts on those that have passed. True if the schedule has more to do.
    pub(super) fn follow_schedule(&mut self, context: &mut Context) -> bool {
        if self.definition.kind == QueueKind::Delay {
            self.reindex_delays(context);
        }
        let Some(mut deadlines) = self.deadlines.take() else { return false };
        for (due, durable) in deadlines.unindexed.drain(..) {
            if durable || self.backlog.is_ready(due.lane, due.position, &context.store) {
                deadlines.schedule.insert(due, None, durable);
            }
        }
        self.index_returned(&mut deadlines, context);
        let lingered = deadlines.lingering.len();
        self.act_on_due(&mut deadlines, context);
        let reviews = REVIEWS_PER_TURN + 2 * (deadlines.lingering.len() - lingered);
        self.review_lingering(&mut deadlines, reviews, context);

        let depth = self.depth();
        if depth.ready.count + depth.unacknowledged.count + depth.paused + depth.departing == 0 {
            deadlines.due.clear();
            deadlines.lingering.clear();
            deadlines.schedule.clear(&mut context.store);
        } else if !deadlines.schedule.is_empty() {
            for (number, lane) in self.backlog.lanes() {
                let oldest = context.store.first_live(lane, 0).unwrap_or(context.store.end(lane));
                deadlines.schedule.forget_before(number, oldest);
            }
        }
        let more =
            deadlines.schedule.work(&mut context.store) | self.notice_lost_delays(&mut deadlines, context);
        deadlines.blocked = deadlines.schedule.next_due().is_some_and(|due| due <= context.now.clock_ms);
        self.deadlines = Some(deadlines);
        more
    }

    /// Nothing but its entry ever releases a delay, so if any may be lost all get new ones. True if that begins.
    fn notice_lost_delays(&self, deadlines: &mut Deadlines, context: &mut Context) -> bool {
        if self.definition.kind != QueueKind::Delay || deadlines.reindexing.is_some() {
            return false;
        }
        // From damage that an earlier run found. It counts once for each start, so that a count of messages
        // which damage left too high cannot make it spin.
        let is_short = !deadlines.has_reindexed
            && deadlines.schedule.is_loaded()
            && deadlines.schedule.len() + (deadlines.due.len() as u64) < self.backlog.ready().count;
        let begins = context.store.take_damage(self.id()) || is_short;
        if begins {
            (deadlines.reindexing, deadlines.has_reindexed) = (Some(0), true);
        }
        begins
    }

    fn reindex_delays(&mut self, context: &mut Context) {
        let Some(lane) = self.backlog.lane(0) else { return };
        while let Some(from) = self.deadlines().reindexing
            && self.step()
        {
            let entry = match context.store.scan(lane, from) {
                Read::Ready(entry) => entry,
                Read::Pending => return,
                Read::End => return self.deadlines().reindexing = None,
            };
            let (view, position) = (entry.message.view(), entry.position);
            let due_ms = own_deadline(QueueKind::Delay, &view, entry.stamp_ms).unwrap_or(0);
            self.schedule_again(Due { due_ms, lane: 0, position }, &entry.message, entry.durable);
            self.deadlines().reindexing = Some(position + 1);
        }
    }

    fn review_lingering(&self, deadlines: &mut Deadlines, reviews: usize, context: &Context) {
        for _ in 0..reviews.min(deadlines.lingering.len()) {
            deadlines.lingering.rotate_left(1);
            let is_gone = |due: &mut Due| !self.backlog.is_live(due.lane, due.position, &context.store);
            if let Some(due) = deadlines.lingering.pop_back_if(is_gone) {
                deadlines.schedule.done(due);
            }
        }
    }

    fn index_returned(&mut self, deadlines: &mut Deadlines, context: &mut Context) {
        while let Some(&(lane, position)) = deadlines.rechecks.front()
            && self.step()
        {
            match self.read_waiting(lane, position, context) {
                Read::Ready(entry) => {
                    if let Some(due_ms) = self.deadline_of(&entry) {
                        deadlines.schedule.insert(Due { due_ms, lane, position }, None, entry.durable);
                    }
                }
                Read::Pending => return,
                Read::End => {}
            }
            deadlines.rechecks.pop_front();
        }
    }

    fn act_on_due(&mut self, deadlines: &mut Deadlines, context: &mut Context) {
        let now_ms = self.expiry_clock_ms(context);
        while self.has_room_to_depart(context) {
            while deadlines.due.len() < READ_AHEAD
                && let Some(due) = deadlines.schedule.pop(now_ms, &mut context.store)
            {
                deadlines.due.push_back(due);
            }
            let Some(&due) = deadlines.due.front().filter(|_| self.step()) else { return };
            let is_needed = match self.read_waiting(due.lane, due.position, context) {
                // An entry may be stale, or name a position that a transient message once had.
                // Not so a delay's, which is early only if an operator has released it.
                Read::Ready(entry)
                    if self.definition.kind == QueueKind::Delay || self.has_expired(&entry, now_ms) =>
                {
                    self.end_wait(due, &entry, context)
                }
                Read::Pending => {
                    let room = context.store.room_for_reads(self.backlog.ready());
                    for later in deadlines.due.iter().take(room) {
                        self.read_waiting(later.lane, later.position, context);
                    }
                    return;
                }
                Read::End if self.backlog.is_live(due.lane, due.position, &context.store) => {
                    deadlines.lingering.push_back(due);
                    true
                }
                _ => false,
            };
            if !is_needed {
                deadlines.schedule.done(due);
            }
            deadlines.due.pop_front();
        }
    }

    /// True if the message is now on its way to another queue.
    fn end_wait(&mut self, due: Due, entry: &Entry, context: &mut Context) -> bool {
        let is_delay = self.definition.kind == QueueKind::Delay;
        let has_left = if is_delay {
            self.backlog.take_if_first(due.lane, due.position, &mut context.store)
        } else {
            self.retries.as_mut().and_then(|retries| retries.unpause(due.lane, due.position)).is_some()
        };
        if !has_left {
            self.backlog.pull(due.lane, span_of(entry));
        }
        let cause = if is_delay { Cause::Due } else { Cause::Died(Reason::Expired) };
        self.send_on(due.lane, entry, cause, Some(due), context)
    }
}
