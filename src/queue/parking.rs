//! Moves that cannot be made now, because their target is full or, for `at-least-once`, they have no route.
//!
//! Such a message is copied to a side lane in the turn in which its original is settled. It then holds no
//! memory, holds up no other target, keeps its order, and stays dead across a restart.

use std::collections::BTreeMap;
use std::mem;

use super::backlog::span_of;
use super::departures::{Attempt, Contents};
use super::{Command, Context, Event, Loss, Origin, Queue};
use crate::message::{Message, QueueId, Span, View};
use crate::store::{Entry, Lane, LaneKey, Read, Store};
use crate::topology::QueueKind;

const FIRST_LANE: u32 = 1024;
/// A target's line is its id modulo this. A prime, since ids skip by powers of two.
const LANE_COUNT: u32 = 1_000_000_007;
const UNROUTED_LANE: u32 = 999;
/// The pause before a missing route is tried again, and the longest before a full target is.
const RETRY_MS: u64 = 100;
const MAX_BATCH: u32 = 1024;
const MAX_BATCH_BYTES: usize = 1 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Target {
    pub queue: QueueId,
    /// The message went nowhere else, so it may be routed again if this queue is deleted.
    pub is_sole: bool,
    /// An operator sent it, so it may push nothing out. Such a message is parked only if it is not sole.
    pub needs_room: bool,
}

/// A record is the target's id, a byte for its kind, and the flat message.
const PREFIX_BYTES: usize = 9;

fn wrap(target: Option<Target>, message: &Message) -> Message {
    let (id, kind) = target.map_or((0, 0), |target| {
        (
            target.queue.0,
            if target.is_sole {
                2
            } else if target.needs_room {
                3
            } else {
                1
            },
        )
    });
    Message::opaque(&[&id.to_le_bytes()[..], &[kind], message.as_bytes()].concat())
}

/// `None` for a record that `wrap` cannot have written.
fn unwrap(record: &Message) -> Option<(Option<Target>, Message)> {
    let parts = record.view().body.split_first_chunk::<PREFIX_BYTES>();
    let Some((&[id @ .., kind], flat)) = parts.filter(|(_, flat)| View::parse(flat).is_some()) else {
        tracing::error!("a parked message makes no sense, and is lost");
        return None;
    };
    let target = Target { queue: QueueId(u64::from_le_bytes(id)), is_sole: kind == 2, needs_room: kind == 3 };
    Some(((kind > 0).then_some(target), Message::from_flat(flat.to_vec())))
}

fn lane_number(target: Option<QueueId>) -> u32 {
    target.map_or(UNROUTED_LANE, |queue| FIRST_LANE + (queue.0 % u64::from(LANE_COUNT)) as u32)
}

pub(super) fn has_lane(number: u32) -> bool {
    number == UNROUTED_LANE || (FIRST_LANE..FIRST_LANE + LANE_COUNT).contains(&number)
}

struct Line {
    lane: Lane,
    /// One batch is out at a time. What the target refuses is the batch's end.
    unconfirmed: u32,
    accepted: u32,
    is_refused: bool,
    /// It doubles while the target takes all.
    batch: u32,
    /// It doubles while the target takes nothing.
    pause_ms: u64,
    retry_at_ms: Option<u64>,
    /// For the unrouted: where the pass that is under way goes on, and the topology at the last one's start.
    next: Option<u64>,
    version: Option<u64>,
}

impl Line {
    fn new(lane: Lane) -> Self {
        let (retry_at_ms, next, version) = (None, None, None);
        Self {
            lane,
            unconfirmed: 0,
            accepted: 0,
            is_refused: false,
            batch: 1,
            pause_ms: 0,
            retry_at_ms,
            next,
            version,
        }
    }

    fn end_batch(&mut self, now_ms: u64) {
        let (accepted, is_refused) = (mem::take(&mut self.accepted), mem::take(&mut self.is_refused));
        self.batch = if is_refused { accepted.max(1) } else { (2 * self.batch).min(MAX_BATCH) };
        self.pause_ms = if accepted == 0 { (2 * self.pause_ms).clamp(1, RETRY_MS) } else { 0 };
        self.retry_at_ms = (accepted == 0).then_some(now_ms + self.pause_ms);
    }
}

#[derive(Default)]
pub(super) struct Parking {
    lines: BTreeMap<u32, Line>,
    count: u64,
    /// When something was parked since the lines were last served.
    look_again_ms: Option<u64>,
    awaits_relief: bool,
    /// A line has begun while moves were under way. They may have to join it, so nothing leaves until they end.
    pub is_regrouping: bool,
}

impl Parking {
    pub fn adopt(&mut self, number: u32, lane: Lane, store: &Store) {
        self.count += store.ahead(lane).count;
        self.lines.insert(number, Line::new(lane));
    }

    pub fn count(&self) -> u64 {
        self.count
    }

    pub fn lanes(&self) -> impl Iterator<Item = Lane> {
        self.lines.values().map(|line| line.lane)
    }

    pub fn deadline(&self) -> Option<u64> {
        self.lines.values().filter_map(|line| line.retry_at_ms).chain(self.look_again_ms).min()
    }

    /// Whether a new message for this target would overtake parked ones.
    pub fn has_line_for(&self, target: QueueId, store: &Store) -> bool {
        self.count > 0
            && self.lines.get(&lane_number(Some(target))).is_some_and(|line| store.ahead(line.lane).count > 0)
    }

    fn line(&mut self, number: u32) -> &mut Line {
        self.lines.get_mut(&number).expect("a line lasts until it is empty")
    }

    fn settle(&mut self, number: u32, span: Span, store: &mut Store) {
        store.settle(self.line(number).lane, span);
        self.count = self.count.saturating_sub(1);
    }

    /// The target's answer to a parked message.
    pub fn confirmed(&mut self, number: u32, span: Span, accepted: bool, context: &mut Context) {
        let line = self.line(number);
        line.unconfirmed -= 1;
        line.accepted += u32::from(accepted);
        line.is_refused |= !accepted;
        if line.unconfirmed == 0 {
            line.end_batch(context.now.clock_ms);
        }
        if accepted {
            self.settle(number, span, &mut context.store);
        }
    }

    fn drop_empty_lines(&mut self, store: &mut Store) {
        self.lines.retain(|_, line| {
            let is_needed = line.unconfirmed > 0 || store.ahead(line.lane).count > 0;
            if !is_needed {
                store.remove_lane(line.lane);
            }
            is_needed
        });
        // The store may have lost some to damage.
        self.count = self.lanes().map(|lane| store.ahead(lane).count).sum();
    }
}

impl Queue {
    fn parking(&mut self) -> &mut Parking {
        &mut self.departures().parking
    }

    /// `None` parks it as having no route.
    pub(super) fn park(
        &mut self,
        target: Option<Target>,
        message: &Message,
        durable: bool,
        context: &mut Context,
    ) {
        let (number, store) = (lane_number(target.map(|target| target.queue)), &mut context.store);
        let (key, stored) = (LaneKey { queue: self.id(), number }, self.definition.is_stored());
        if self.parking().count == 0 {
            let why = if target.is_some() { "their target is full" } else { "they have no route" };
            context.drops.record_wait(&self.definition.name, why, context.now.clock_ms);
        }
        let has_moves = self.departures().has_moves();
        let parking = self.parking();
        parking.is_regrouping |=
            has_moves && target.is_some_and(|target| !parking.has_line_for(target.queue, store));
        if !parking.lines.contains_key(&number) {
            let lane = store.open_lane(key, stored);
            parking.adopt(number, lane, store);
        }
        store.append(parking.line(number).lane, &wrap(target, message), context.now.clock_ms, durable);
        parking.count += 1;
        parking.look_again_ms = Some(context.now.clock_ms);
    }

    /// Parks it for each of the queues in `context.routes`.
    pub(super) fn park_routed(&mut self, message: &Message, durable: bool, context: &mut Context) {
        let is_sole = context.routes.queues.len() == 1;
        for index in 0..context.routes.queues.len() {
            self.park(
                Some(Target { queue: context.routes.queues[index], is_sole, needs_room: false }),
                message,
                durable,
                context,
            );
        }
    }

    /// On [`Event::Wake`]. If the store is still congested, it asks for another.
    pub fn woken(&mut self) {
        if let Some(departures) = &mut self.departures {
            departures.parking.awaits_relief = false;
        }
    }

    pub(super) fn tend_parked(&mut self, context: &mut Context) {
        let (id, now_ms, parking) = (self.id(), context.now.clock_ms, self.parking());
        let is_congested = parking.count > 0 && context.store.is_congested();
        // A stop answers at once, so asking again would never let it end.
        if is_congested && !context.is_stopping && !mem::replace(&mut parking.awaits_relief, true) {
            context.after_relief.push((Origin::Queue(id), Event::Wake));
        }
        parking.look_again_ms = None;
        let is_held = is_congested || context.is_stopping || parking.is_regrouping;
        for number in parking.lines.keys().copied().collect::<Vec<_>>() {
            let line = self.parking().line(number);
            line.retry_at_ms.take_if(|at_ms| *at_ms <= now_ms);
            if line.retry_at_ms.is_some() || line.unconfirmed > 0 || is_held {
                continue;
            }
            if number == UNROUTED_LANE { self.seek_routes(context) } else { self.send_batch(number, context) }
        }
        self.parking().drop_empty_lines(&mut context.store);
    }

    fn send_batch(&mut self, number: u32, context: &mut Context) {
        let line = self.parking().line(number);
        let (lane, batch, mut bytes) = (line.lane, line.batch, 0);
        let mut read = context.store.front(lane);
        while let Read::Ready(entry) = read
            && self.parking().line(number).unconfirmed < batch
            && bytes < MAX_BATCH_BYTES
            && self.step()
        {
            // Without a target it is only settled.
            let (target, message) = unwrap(&entry.message).unwrap_or_else(|| (None, entry.message.clone()));
            if let Some(Target { queue, needs_room, .. }) =
                target.filter(|target| context.topology.queue_by_id(target.queue).is_some())
            {
                bytes += message.flat_len();
                if self.parking().line(number).unconfirmed == 0 {
                    let outbox = context.post.from(Origin::Queue(self.id()), context.post.shard_of(queue));
                    outbox.commands.push(Command::Resume { queue });
                }
                self.attempt(
                    Attempt::Parked { number, span: span_of(&entry) },
                    queue,
                    Contents::Shared(&message),
                    entry.durable,
                    needs_room,
                    context,
                );
                self.parking().line(number).unconfirmed += 1;
            } else {
                // What a deleted queue shared with others goes with it, as if it had arrived.
                if target.is_some_and(|target| target.is_sole) && !self.park_anew(&message, &entry, context) {
                    self.lack_route(&message, entry.durable, context);
                }
                self.parking().settle(number, span_of(&entry), &mut context.store);
            }
            read = context.store.scan(lane, entry.position + 1);
        }
    }

    /// Routes depend only on the topology, so the unrouted are passed over once for each change of it.
    fn seek_routes(&mut self, context: &mut Context) {
        let (version, line) = (context.topology.version(), self.parking().line(UNROUTED_LANE));
        let lane = line.lane;
        if line.next.is_none() && line.version.replace(version) == Some(version) {
            line.retry_at_ms =
                (context.store.ahead(lane).count > 0).then_some(context.now.clock_ms + RETRY_MS);
            return;
        }
        line.next.get_or_insert(0);
        while self.step() {
            let line = self.parking().line(UNROUTED_LANE);
            let entry = match context.store.scan(lane, line.next.unwrap_or(0)) {
                Read::Ready(entry) => entry,
                Read::Pending => return,
                Read::End => {
                    (line.next, line.retry_at_ms) = (None, Some(context.now.clock_ms + RETRY_MS));
                    return;
                }
            };
            line.next = Some(entry.position + 1);
            if unwrap(&entry.message).is_none_or(|(_, message)| self.park_anew(&message, &entry, context)) {
                self.parking().settle(UNROUTED_LANE, span_of(&entry), &mut context.store);
            }
        }
    }

    /// Routes a parked message by today's settings and bindings. False if it has no route.
    fn park_anew(&mut self, message: &Message, entry: &Entry, context: &mut Context) -> bool {
        let (definition, view) = (self.definition.clone(), message.view());
        let view = match (&definition.settings.dead_letter, definition.kind) {
            (_, QueueKind::Delay) => view,
            (Some(target), _) => {
                let key = target.routing_key.as_ref().map_or(view.key, String::as_bytes);
                View { exchange: target.exchange.as_bytes(), key, ..view }
            }
            (None, _) => return false,
        };
        self.find_targets(&view, context);
        if context.routes.queues.is_empty() {
            return false;
        }
        self.park_routed(&Message::new(&view), entry.durable, context);
        true
    }

    /// Keeps a rewritten message that has no route if the queue asks for that, and drops it otherwise.
    pub(super) fn lack_route(&mut self, message: &Message, durable: bool, context: &mut Context) {
        if self.definition.settings.dead_letter.as_ref().is_some_and(|target| target.at_least_once) {
            self.park(None, message, durable, context);
        } else {
            self.count_drop(Loss::Unroutable, 1, context);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_was_wrapped_is_unwrapped() {
        let whole = wrap(None, &Message::opaque(b""));
        let body = whole.view().body;
        for length in 0..=body.len() {
            assert_eq!(unwrap(&Message::opaque(&body[..length])).is_some(), length == body.len());
        }
    }

    #[test]
    fn each_kind_is_stored_as_in_format_1() {
        let target = |is_sole, needs_room| Some(Target { queue: QueueId(0x0302), is_sole, needs_room });
        for (target, lane, prefix) in [
            (None, 999, [0, 0, 0, 0, 0, 0, 0, 0, 0]),
            (target(false, false), 1794, [2, 3, 0, 0, 0, 0, 0, 0, 1]),
            (target(true, false), 1794, [2, 3, 0, 0, 0, 0, 0, 0, 2]),
            (target(false, true), 1794, [2, 3, 0, 0, 0, 0, 0, 0, 3]),
        ] {
            let message = Message::opaque(b"m");
            let stored = Message::opaque(&[&prefix, message.as_bytes()].concat());
            assert_eq!(wrap(target, &message).as_bytes(), stored.as_bytes());
            assert!(unwrap(&stored).is_some_and(|read| read.0 == target && read.1.view() == message.view()));
            assert_eq!(lane_number(target.map(|target| target.queue)), lane);
        }
    }
}
