//! A queue's consumers, and whose turn it is.

use std::cmp::Reverse;
use std::collections::{BTreeSet, BinaryHeap, VecDeque};

use foldhash::HashMap;
use slab::Slab;

use super::link::{LinkKey, Links};
use super::stream::Reader;
use super::{ChannelId, ConsumerSlot, Pace, SourceSlot, Subscription};
use crate::message::QueueId;

/// The most that a consumer without a prefetch holds unacknowledged, and a channel by `basic.get`.
pub const MAX_UNACKNOWLEDGED: u32 = 500_000;

pub(super) struct Consumer {
    pub channel: ChannelId,
    pub source: SourceSlot,
    pub link: LinkKey,
    pub reader: Option<Box<Reader>>,
    /// What is left of a grant from the channel-wide prefetch.
    pub grant: u32,
    /// How many ready messages are kept for it until its channel answers.
    reserved: u32,
    /// Its channel's answer, while it waits for those who asked earlier, or for the disk.
    pub early_grant: Option<u32>,
    pace: Pace,
    unacknowledged: u32,
    /// Its place in the order of service: highest priority first, then longest since it was served.
    rank: Rank,
    state: State,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Rank {
    priority: i64,
    turn: Reverse<u64>,
    slot: ConsumerSlot,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    /// In the heap.
    Ready,
    /// At its prefetch, or not the single active one.
    Idle,
    /// Waits for delivery credit.
    Stalled,
    /// Waits for a grant.
    Asking,
    Halted,
}

impl Consumer {
    #[inline]
    pub fn room(&self) -> u32 {
        let limit = if self.pace.prefetch == 0 { MAX_UNACKNOWLEDGED } else { self.pace.prefetch.into() };
        limit.saturating_sub(self.unacknowledged)
    }

    #[inline]
    pub fn needs_grant(&self) -> bool {
        self.pace.channel_wide > 0 && self.grant == 0
    }
}

/// How many consumers are served at a time.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Sharing {
    All,
    Single,
    /// One, which gives way to a higher priority once it holds nothing.
    SingleHighest,
}

#[derive(Default)]
pub(super) struct Consumers {
    all: Slab<Consumer>,
    /// May hold ranks of consumers that have left; those are dropped when they surface.
    ready: BinaryHeap<Rank>,
    stalled: HashMap<LinkKey, Vec<ConsumerSlot>>,
    /// With a single active consumer: that one, and the rest in their order of succession.
    active: Option<ConsumerSlot>,
    successors: BTreeSet<Rank>,
    gives_way: bool,
    /// The active one gets nothing more, and is waited for.
    is_outranked: bool,
    exclusive: bool,
    turns: u64,
    reserved: u64,
    reserved_at_ms: u64,
    /// Those for whom messages are reserved, in the order of their turns. It may name some that have left.
    askers: VecDeque<ConsumerSlot>,
    /// How many have ever joined `askers`.
    asks: u64,
    /// The last ask that was out when the queue passed its length limit.
    awaited_ask: Option<u64>,
}

impl Consumers {
    pub fn len(&self) -> usize {
        self.all.len()
    }

    pub fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    pub fn admits(&self, exclusive: bool) -> bool {
        self.is_empty() || !(exclusive || self.exclusive)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Consumer> {
        self.all.iter().map(|(_, consumer)| consumer)
    }

    pub fn active(&self) -> Option<&Consumer> {
        self.active.map(|slot| &self.all[slot as usize])
    }

    /// How many ready messages wait for an answer from a channel with a prefetch of its own.
    #[inline]
    pub fn reserved(&self) -> u64 {
        self.reserved
    }

    /// While messages are reserved: since when. The wait for an answer does not count against their lifetimes.
    #[inline]
    pub fn reserved_at_ms(&self) -> Option<u64> {
        (self.reserved > 0).then_some(self.reserved_at_ms)
    }

    #[inline]
    pub fn get(&mut self, slot: ConsumerSlot) -> &mut Consumer {
        &mut self.all[slot as usize]
    }

    pub fn add(
        &mut self,
        channel: ChannelId,
        asked: &Subscription,
        link: LinkKey,
        sharing: Sharing,
    ) -> ConsumerSlot {
        self.turns += 1;
        let slot = self.all.vacant_key() as ConsumerSlot;
        let rank = Rank { priority: asked.priority, turn: Reverse(self.turns), slot };
        self.all.insert(Consumer {
            channel,
            source: asked.source,
            link,
            reader: None,
            grant: 0,
            reserved: 0,
            early_grant: None,
            pace: asked.pace,
            unacknowledged: asked.held,
            rank,
            state: State::Idle,
        });
        self.exclusive = asked.exclusive;
        self.gives_way = sharing == Sharing::SingleHighest;
        if sharing == Sharing::All {
            self.offer(slot);
        } else {
            self.successors.insert(rank);
            self.choose_active();
        }
        slot
    }

    #[cold]
    fn choose_active(&mut self) {
        let best = self.successors.last().map(|rank| rank.priority);
        // As in RabbitMQ, one that was outranked gets nothing until it has settled all, even if its rival has left.
        let was_outranked = std::mem::take(&mut self.is_outranked);
        if let Some(active) = self.active.map(|slot| &mut self.all[slot as usize])
            && self.gives_way
            && (was_outranked || best > Some(active.rank.priority))
        {
            if active.state == State::Ready {
                active.state = State::Idle;
            }
            self.is_outranked = active.unacknowledged > 0;
            if !self.is_outranked {
                self.successors.insert(active.rank);
                self.active = None;
            }
        }
        self.active = self.active.or_else(|| Some(self.successors.pop_last()?.slot));
        if let Some(active) = self.active {
            self.offer(active);
        }
    }

    pub fn halt(&mut self, slot: ConsumerSlot) {
        self.release_reserved(slot);
        self.get(slot).state = State::Halted;
    }

    pub fn remove(&mut self, slot: ConsumerSlot) {
        self.release_reserved(slot);
        let consumer = self.all.remove(slot as usize);
        self.successors.remove(&consumer.rank);
        if let Some(stalled) =
            self.stalled.get_mut(&consumer.link).filter(|list| list.len() > 2 * self.all.len())
        {
            stalled.sort_unstable();
            stalled.dedup();
            stalled.retain(|&other| self.all.contains(other as usize));
        }
        if self.ready.len() > 2 * self.all.len() {
            self.ready.retain(|rank| is_current(&self.all, rank));
        }
        self.active.take_if(|active| *active == slot);
        self.choose_active();
    }

    /// Lets an idle consumer compete again, if it has room.
    #[inline]
    pub fn offer(&mut self, slot: ConsumerSlot) {
        let consumer = &mut self.all[slot as usize];
        if consumer.state == State::Idle
            && consumer.room() > 0
            && self.active.is_none_or(|active| active == slot && !self.is_outranked)
        {
            consumer.state = State::Ready;
            self.ready.push(consumer.rank);
        }
    }

    fn release(&mut self, slot: ConsumerSlot, from: State) {
        if self.get(slot).state == from {
            self.get(slot).state = State::Idle;
        }
        self.offer(slot);
    }

    #[inline]
    pub fn settled(&mut self, slot: ConsumerSlot, count: u32) {
        self.get(slot).unacknowledged -= count;
        if self.is_outranked { self.choose_active() } else { self.offer(slot) }
    }

    pub fn set_pace(&mut self, slot: ConsumerSlot, pace: Pace) {
        self.get(slot).pace = pace;
        self.offer(slot);
    }

    fn release_reserved(&mut self, slot: ConsumerSlot) {
        let count = std::mem::take(&mut self.get(slot).reserved);
        self.reserved -= u64::from(count);
    }

    /// The answer that may be acted on now. Channels answer in any order, but consumers keep their turns.
    /// A grant also waits while the next message `is_loading`.
    pub fn next_answer(&mut self, is_loading: impl FnOnce() -> bool) -> Option<(ConsumerSlot, u32)> {
        loop {
            let slot = *self.askers.front()?;
            if let Some(asker) = self.all.get_mut(slot as usize).filter(|asker| asker.reserved > 0) {
                let count = asker.early_grant.take_if(|count| *count == 0 || !is_loading())?;
                self.askers.pop_front();
                return Some((slot, count));
            }
            self.askers.pop_front();
        }
    }

    pub fn has_reservation(&self, slot: ConsumerSlot) -> bool {
        self.all[slot as usize].reserved > 0
    }

    /// Whether a queue that is over its limit must not drop its head yet, since that may be about to be
    /// delivered. It waits only for those who had asked by then, or a busy consumer would lift the limit.
    pub fn may_claim_head(&mut self) -> bool {
        let answered = self.asks - self.askers.len() as u64;
        answered < *self.awaited_ask.get_or_insert(self.asks) && self.reserved > 0
    }

    pub fn note_within_limit(&mut self) {
        self.awaited_ask = None;
    }

    /// The channel's answer. After a grant of none the consumer goes on waiting.
    pub fn grant(&mut self, slot: ConsumerSlot, count: u32) {
        self.release_reserved(slot);
        self.get(slot).grant = count;
        if count > 0 {
            self.release(slot, State::Asking);
        }
    }

    pub fn link_refilled(&mut self, link: LinkKey) {
        for slot in self.stalled.remove(&link).unwrap_or_default() {
            // It may have left, and to offer its successor in the slot does no harm.
            if self.all.contains(slot as usize) {
                self.release(slot, State::Stalled);
            }
        }
    }

    /// The consumer whose turn it is. It stays so until it is served or set aside.
    #[inline(always)]
    pub fn next(&mut self, queue: QueueId, links: &mut Links) -> Option<ConsumerSlot> {
        loop {
            let rank = *self.ready.peek()?;
            if is_current(&self.all, &rank) {
                let consumer = &mut self.all[rank.slot as usize];
                if consumer.room() == 0 {
                    consumer.state = State::Idle;
                } else if links.has_credit(consumer.link) {
                    return Some(rank.slot);
                } else {
                    consumer.state = State::Stalled;
                    let link = consumer.link;
                    let join = || {
                        links.wait(link, queue);
                        Vec::new()
                    };
                    self.stalled.entry(link).or_insert_with(join).push(rank.slot);
                }
            }
            self.ready.pop();
        }
    }

    /// The consumer from `next` was sent a message, and goes to the back.
    #[inline(always)]
    pub fn served(&mut self, slot: ConsumerSlot) {
        let consumer = &mut self.all[slot as usize];
        consumer.unacknowledged += 1;
        consumer.grant = consumer.grant.saturating_sub(1);
        // A single active consumer keeps the rank of its arrival, for when it has to wait again.
        if self.all.len() == 1 || self.active.is_some() {
            return;
        }
        self.turns += 1;
        self.all[slot as usize].rank.turn = Reverse(self.turns);
        self.ready.peek_mut().expect("`next` left it on top").turn = Reverse(self.turns);
    }

    /// The consumer from `next` has asked for a grant. Of the `wanted` messages, as many as its channel may
    /// have room for are kept, or else it would lose every turn to consumers that need not ask.
    pub fn set_asking(&mut self, slot: ConsumerSlot, wanted: u32, now_ms: u64) {
        let consumer = &mut self.all[slot as usize];
        let room = u32::from(consumer.pace.channel_wide).saturating_sub(consumer.unacknowledged);
        consumer.state = State::Asking;
        self.reserve(slot, wanted.min(room), now_ms);
        self.ready.pop();
    }

    /// Keeps messages for a consumer that has none kept, if it still waits for a grant.
    pub fn reserve(&mut self, slot: ConsumerSlot, count: u32, now_ms: u64) {
        self.reserved_at_ms = now_ms;
        if count > 0 && self.get(slot).state == State::Asking {
            self.get(slot).reserved = count;
            self.reserved += u64::from(count);
            self.askers.push_back(slot);
            self.asks += 1;
        }
    }

    /// The consumer from `next` has nothing to read until it is offered again.
    pub fn set_idle(&mut self, slot: ConsumerSlot) {
        self.get(slot).state = State::Idle;
        self.ready.pop();
    }

    pub fn offer_all(&mut self) {
        for slot in self.all.iter().map(|(slot, _)| slot as ConsumerSlot).collect::<Vec<_>>() {
            self.offer(slot);
        }
    }
}

#[inline]
fn is_current(all: &Slab<Consumer>, rank: &Rank) -> bool {
    all.get(rank.slot as usize)
        .is_some_and(|consumer| consumer.state == State::Ready && consumer.rank == *rank)
}
