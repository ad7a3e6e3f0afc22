//! A queue: its parts, its life, and the order in which it does its work.

use std::collections::VecDeque;
use std::sync::Arc;

use super::backlog::Backlog;
use super::consumers::Consumers;
use super::deduplication::{self, Deduplicator};
use super::departures::Departures;
use super::errand::Errands;
use super::expiry::Deadlines;
use super::parking;
use super::refusals::Refusals;
use super::returns::{self, ReturnCounts};
use super::rewriting::Drafts;
use super::schedule::{self, Schedule};
use super::settlement::Retries;
use super::stream::Stream;
use super::{ChannelId, Counters, DropLog, Event, Links, Loss, Origin, Post};
use crate::message::{Now, QueueId};
use crate::store::{Lane, LaneKey, Store, Tally};
use crate::topology::{QueueDefinition, QueueKind, Request, Routes, Topology};

/// How many messages one call of [`Queue::work`] handles, beyond those just published.
pub(super) const STEPS_PER_TURN: u32 = 1024;

/// What the queues of one shard share.
pub struct Context {
    pub store: Store,
    pub topology: Topology,
    pub post: Post,
    pub links: Links,
    pub routes: Routes,
    pub(super) drafts: Drafts,
    pub(super) refusals: Refusals,
    pub drops: DropLog,
    /// Events to send once all that this turn has stored is on disk.
    pub after_sync: Vec<(Origin, Event)>,
    /// Events to send once the store is no longer congested.
    pub after_relief: Vec<(Origin, Event)>,
    /// How many of the queues' own publishes wait for a confirm.
    pub unconfirmed: u64,
    /// What the queues' own routing has cost, until the engine counts it against the turn.
    pub routing_steps: usize,
    /// No new move starts, so that a clean stop leaves none half done.
    pub is_stopping: bool,
    pub now: Now,
}

impl Context {
    pub fn new(store: Store, topology: Topology, shard: u16, shard_count: u16, now: Now) -> Self {
        Self {
            store,
            topology,
            post: Post::new(shard, shard_count),
            links: Links::new(shard_count),
            routes: Routes::default(),
            drafts: Drafts::default(),
            refusals: Refusals::default(),
            drops: DropLog::default(),
            after_sync: Vec::new(),
            after_relief: Vec::new(),
            unconfirmed: 0,
            routing_steps: 0,
            is_stopping: false,
            now,
        }
    }

    /// Gives up the room that busy turns have needed.
    pub fn shrink(&mut self) {
        self.store.shrink_buffers();
        self.store.drop_caches();
        self.post.shrink();
        self.drafts = Drafts::default();
        self.routes = Routes::default();
        self.after_relief.shrink_to_fit();
    }
}

/// A queue of any type, or the pending messages of a delayed exchange.
///
/// Commands only change its state. [`Queue::work`] then delivers, expires and moves messages in bulk,
/// and must be called in the same turn, when the store wakes one of its lanes, and at its deadline.
/// What a feature needs is boxed and made on first use, so that a plain queue stays small.
pub struct Queue {
    pub(super) definition: Arc<QueueDefinition>,
    pub(super) backlog: Backlog,
    pub(super) consumers: Consumers,
    /// Channels whose `basic.get` waits for the disk.
    pub(super) getters: VecDeque<ChannelId>,
    pub(super) counters: Counters,
    pub(super) unacknowledged: Tally,
    pub(super) deadlines: Option<Box<Deadlines>>,
    pub(super) departures: Option<Box<Departures>>,
    pub(super) retries: Option<Box<Retries>>,
    pub(super) deduplicator: Option<Box<Deduplicator>>,
    pub(super) stream: Option<Box<Stream>>,
    pub(super) errands: Option<Box<Errands>>,
    /// Some message in it may have the `expiration` property.
    pub(super) has_expirations: bool,
    /// When the first message at the head of a lane expires.
    pub(super) head_deadline: Option<u64>,
    /// When the oldest deduplication id is forgotten.
    ids_deadline: Option<u64>,
    pub(super) last_used_ms: u64,
    /// Its deletion is under way, and to clients it is gone already.
    pub(super) condemned: bool,
    pub(super) steps: u32,
}

impl Queue {
    /// `lanes` are what the store recovered of it.
    pub fn new(definition: Arc<QueueDefinition>, lanes: Vec<(LaneKey, Lane)>, context: &mut Context) -> Self {
        let (id, stored) = (definition.id, definition.is_stored());
        let mut queue = Self {
            definition,
            backlog: Backlog::default(),
            consumers: Consumers::default(),
            getters: VecDeque::new(),
            counters: Counters::default(),
            unacknowledged: Tally::default(),
            deadlines: None,
            departures: None,
            retries: None,
            deduplicator: None,
            stream: None,
            errands: None,
            has_expirations: !lanes.is_empty(),
            head_deadline: None,
            ids_deadline: None,
            last_used_ms: context.now.clock_ms,
            condemned: false,
            steps: 0,
        };
        let mut runs = Vec::new();
        for (key, lane) in lanes {
            match key.number {
                number if parking::has_lane(number) => {
                    queue.departures().parking.adopt(number, lane, &context.store)
                }
                returns::LANE => queue.retries = Some(Retries::new(ReturnCounts::recover(id, lane))),
                deduplication::LANE => queue.deduplicator = Some(Box::new(Deduplicator::recover(id, lane))),
                schedule::FIRST_LANE.. => runs.push((key, lane)),
                number => match u8::try_from(number) {
                    Ok(priority) => queue.backlog.adopt(priority, lane, &context.store),
                    // It stays on disk until the first start without its queue.
                    Err(_) => tracing::error!(queue = id.0, lane = number, "an unknown lane is left unread"),
                },
            }
        }
        if !runs.is_empty() {
            queue.deadlines = Some(Deadlines::new(Schedule::recover(id, stored, runs)));
        }
        if queue.definition.kind == QueueKind::Stream {
            let lane = queue.backlog.open(id, stored, 0, &mut context.store);
            queue.stream = Some(Stream::new(lane, &context.store));
        }
        queue
    }

    /// Reads back return counts and deduplication ids. Until it says true, the queue takes no command.
    pub fn load(&mut self, context: &mut Context) -> bool {
        let (store, now_ms) = (&mut context.store, context.now.clock_ms);
        self.end_deduplication_if_unset(store);
        let has_counts = self.retries.as_mut().is_none_or(|retries| retries.load(now_ms, store));
        if let Some(ids) = &mut self.deduplicator {
            if !(ids.load(now_ms, store) && has_counts) {
                return false;
            }
            ids.forget_lost(|(lane, position), store| self.backlog.is_live(lane, position, store), store);
        }
        has_counts
    }

    fn end_deduplication_if_unset(&mut self, store: &mut Store) {
        if let Some(deduplicator) =
            self.deduplicator.take_if(|_| self.definition.settings.deduplication.is_none())
        {
            deduplicator.remove(store);
        }
    }

    #[inline]
    pub fn id(&self) -> QueueId {
        self.definition.id
    }

    pub fn reconfigure(&mut self, definition: Arc<QueueDefinition>, context: &mut Context) {
        if definition.settings.expires_ms != self.definition.settings.expires_ms {
            self.last_used_ms = context.now.clock_ms;
        }
        let ttl_of = |definition: &QueueDefinition| definition.settings.message_ttl_ms.unwrap_or(u64::MAX);
        let is_ttl_lower = ttl_of(&definition) < ttl_of(&self.definition);
        self.definition = definition;
        self.end_deduplication_if_unset(&mut context.store);
        self.backlog.forget_heads();
        if is_ttl_lower {
            self.recheck_paused();
        }
    }

    /// Does what is due. True if there is more than one turn should take.
    pub fn work(&mut self, context: &mut Context) -> bool {
        self.steps += STEPS_PER_TURN;
        let mut has_more = false;
        match self.definition.kind {
            QueueKind::Classic | QueueKind::Quorum => {
                self.end_pauses(context);
                // Publishes that wait for the outcome of a grant, or for the pauses, need another turn.
                has_more = self.consumers.reserved() > 0 && self.use_early_grants(context);
                self.serve_getters(context);
                self.dispatch(context);
                self.expire_heads(context);
                self.enforce_length(context);
                // Last, since it keeps in memory what it passes, and millions may only be waiting to die.
                has_more |= self.is_resuming() && self.resume_pauses(context);
            }
            QueueKind::Stream => {
                // Readers and retention each get all the steps, so that neither starves the other.
                let steps = self.steps;
                self.commit_stream(context);
                self.dispatch_stream(context);
                has_more = std::mem::replace(&mut self.steps, steps) == 0;
                self.enforce_retention(context);
            }
            QueueKind::Delay => {}
        }
        has_more |= self.depart(context);
        has_more |= self.follow_schedule(context);
        has_more |= !self.is_resuming() && self.run_errands(context);
        self.ids_deadline = self.deduplicator.as_mut().and_then(|ids| {
            ids.expire(
                context.now.clock_ms,
                self.definition.settings.deduplication.as_ref()?,
                &mut context.store,
            )
        });
        if self.unused_at().is_some_and(|at| at <= context.now.clock_ms) {
            self.delete_itself(context);
        }
        std::mem::take(&mut self.steps) == 0 || has_more
    }

    /// Uses up one step of this turn's work, if any is left.
    #[inline]
    pub(super) fn step(&mut self) -> bool {
        let left = self.steps > 0;
        self.steps -= u32::from(left);
        left
    }

    /// When it next needs [`Queue::work`] without being told anything.
    pub fn deadline(&self) -> Option<u64> {
        let pause = self.retries.as_ref().and_then(|retries| retries.next_due());
        let retry = self.departures.as_ref().and_then(|departures| departures.parking.deadline());
        [self.head_deadline, self.ids_deadline, self.scheduled_deadline(), pause, retry, self.unused_at()]
            .into_iter()
            .flatten()
            .min()
    }

    fn unused_at(&self) -> Option<u64> {
        let lease =
            self.definition.settings.expires_ms.filter(|_| self.consumers.is_empty() && !self.condemned)?;
        Some(self.last_used_ms.saturating_add(lease).saturating_add(1))
    }

    pub(super) fn delete_itself(&mut self, context: &mut Context) {
        if !std::mem::replace(&mut self.condemned, true) {
            context.post.request(Request::DeleteQueue { id: self.id() }, None);
        }
    }

    /// The topology has dropped it.
    pub fn delete(mut self, context: &mut Context) {
        let Context { store, post, .. } = context;
        for consumer in self.consumers.iter() {
            if consumer.early_grant.is_some_and(|count| count > 0) {
                post.tell(consumer.channel, Event::GrantEnded { source: consumer.source });
            }
            post.tell(
                consumer.channel,
                Event::QueueDeleted { source: consumer.source, queue: self.definition.id },
            );
        }
        for getter in self.getters.drain(..) {
            post.tell(getter, Event::Answer(super::Answer::Gone));
        }
        let parked = self.departures.iter().flat_map(|departures| departures.parking.lanes());
        self.backlog.lanes().map(|(_, lane)| lane).chain(parked).for_each(|lane| store.remove_lane(lane));
        if let Some(deadlines) = self.deadlines {
            deadlines.schedule.remove(store);
        }
        if let Some(retries) = self.retries {
            retries.counts.remove(store);
        }
        if let Some(deduplicator) = self.deduplicator {
            deduplicator.remove(store);
        }
    }

    pub(super) fn count_drop(&mut self, loss: Loss, count: u64, context: &mut Context) {
        self.counters.dropped[loss as usize] += count;
        context.drops.record(&self.definition.name, loss, count, context.now.clock_ms);
    }
}
