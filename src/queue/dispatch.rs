//! Hands ready messages to consumers and to `basic.get`.

use super::backlog::{Handout, Next, Taken, span_of};
use super::consumers::MAX_UNACKNOWLEDGED;
use super::death::Reason;
use super::state::STEPS_PER_TURN;
use super::{Answer, ChannelId, ConsumerSlot, Context, Delivery, Event, Links, Origin, Post, Queue};
use crate::message::Packer;
use crate::store::{Lent, Tally};
use crate::topology::QueueKind;

impl Queue {
    pub(super) fn dispatch(&mut self, context: &mut Context) {
        self.dispatch_as_of(self.expiry_clock_ms(context), context);
    }

    /// Messages that had not expired at `as_of_ms` are delivered.
    fn dispatch_as_of(&mut self, as_of_ms: u64, context: &mut Context) {
        while self.backlog.ready().count > 0
            && !self.is_encumbered()
            && let Some(slot) = self.consumers.next(self.definition.id, &mut context.links)
        {
            if self.consumers.get(slot).needs_grant() {
                if !self.ask_for_grant(slot, as_of_ms, context) {
                    return;
                }
                continue;
            }
            // Those who asked before it came to its turn are answered first.
            if self.consumers.reserved() > 0 && self.consumers.get(slot).grant == 0 {
                return;
            }
            let Context { store, links, post, .. } = context;
            let (lifetimes, weighted) = (self.lifetimes(), self.definition.kind == QueueKind::Quorum);
            let is_alive =
                |lent: &Lent| lifetimes.end(lent.stamp_ms, lent.message).is_none_or(|end| end > as_of_ms);
            if self.steps > 0
                && let Some(handout) = self.backlog.lend(weighted, is_alive, store)
            {
                self.steps -= 1;
                self.deliver(slot, handout, links, post);
            } else if let Next::Ready(taken) = self.take_deliverable(as_of_ms, context) {
                self.deliver(slot, self.handout_of(&taken), &mut context.links, &mut context.post);
            } else {
                return;
            }
        }
    }

    /// False if there is nothing to deliver just now: a grant that came too early would only be handed back.
    #[cold]
    fn ask_for_grant(&mut self, slot: ConsumerSlot, as_of_ms: u64, context: &mut Context) -> bool {
        if self.backlog.ready().count <= self.consumers.reserved() {
            return false;
        }
        let Next::Ready(taken) = self.take_deliverable(as_of_ms, context) else { return false };
        self.backlog.put_back(taken.lane, span_of(&taken.entry), taken.redelivered);
        self.recheck(taken.lane, taken.entry.position);
        let spare = self.backlog.ready().count.saturating_sub(self.consumers.reserved()).max(1);
        let consumer = self.consumers.get(slot);
        let count = spare.min(consumer.room().into()) as u32;
        context.post.tell(consumer.channel, Event::Wants { source: consumer.source, count });
        self.consumers.set_asking(slot, count, context.now.clock_ms);
        true
    }

    pub(super) fn use_grant(&mut self, slot: ConsumerSlot, count: u32, context: &mut Context) {
        let as_of_ms = self.expiry_clock_ms(context);
        self.consumers.grant(slot, count);
        self.steps += count.max(STEPS_PER_TURN);
        self.dispatch_as_of(as_of_ms, context);
        self.consumers.get(slot).grant = 0;
        if count > 0 {
            let consumer = self.consumers.get(slot);
            context.post.tell(consumer.channel, Event::GrantEnded { source: consumer.source });
        }
    }

    /// A channel has granted `count` messages, or declined with 0.
    pub(super) fn hear_answer(&mut self, slot: ConsumerSlot, count: u32, context: &mut Context) {
        if count > 0 && !self.consumers.has_reservation(slot) && self.backlog.is_loading(&mut context.store) {
            self.consumers.reserve(slot, 1, self.expiry_clock_ms(context));
        }
        if self.consumers.has_reservation(slot) {
            let early = &mut self.consumers.get(slot).early_grant;
            *early = (*early).max(Some(count));
        } else {
            self.use_grant(slot, count, context);
        }
        self.use_early_grants(context);
    }

    /// True if it used any. A grant waits for the disk: if it were handed back, a message that is larger than
    /// the store's cache would be evicted again before the next one came.
    pub(super) fn use_early_grants(&mut self, context: &mut Context) -> bool {
        let mut has_used = false;
        while let Some((slot, count)) =
            self.consumers.next_answer(|| self.backlog.is_loading(&mut context.store))
        {
            self.use_grant(slot, count, context);
            has_used = true;
        }
        has_used
    }

    /// The time by which ready messages expire.
    #[inline]
    pub(super) fn expiry_clock_ms(&self, context: &Context) -> u64 {
        self.consumers.reserved_at_ms().unwrap_or(context.now.clock_ms)
    }

    /// Messages set aside cost memory, so past a limit no more are handed out until some have moved on.
    #[inline]
    fn is_encumbered(&self) -> bool {
        let limit = u64::from(MAX_UNACKNOWLEDGED);
        self.retries.as_ref().is_some_and(|retries| retries.paused_count() >= limit)
            || self.departures.as_ref().is_some_and(|departures| departures.dying.len() as u64 >= limit)
    }

    #[inline]
    fn take_deliverable(&mut self, as_of_ms: u64, context: &mut Context) -> Next {
        while self.step() {
            let taken = match self.backlog.take(self.definition.kind == QueueKind::Quorum, &mut context.store)
            {
                Next::Ready(taken) => taken,
                nothing => return nothing,
            };
            if self.has_expired(&taken.entry, as_of_ms) {
                self.die(taken.lane, span_of(&taken.entry), Reason::Expired, context);
            } else if self.retries.is_none() || !self.resume_retry(&taken, context) {
                return Next::Ready(taken);
            }
        }
        Next::Pending
    }

    pub(super) fn handout_of<'a>(&self, taken: &'a Taken) -> Handout<'a> {
        let Taken { lane, ref entry, redelivered } = *taken;
        let returns = self.retries.as_ref().and_then(|retries| retries.counts.get(lane, entry.position));
        Handout { lane, lent: entry.lend(), redelivered, returns: returns.map_or(0, |returns| returns.count) }
    }

    /// Sends a message to the consumer whose turn it is.
    #[inline(always)]
    pub(super) fn deliver(
        &mut self,
        slot: ConsumerSlot,
        handout: Handout,
        links: &mut Links,
        post: &mut Post,
    ) {
        let consumer = self.consumers.get(slot);
        let (channel, source) = (consumer.channel, consumer.source);
        links.charge(consumer.link, handout.lent.message.flat_len());
        let outbox = post.to(Origin::Channel(channel));
        let delivery = self.hand_out(handout, channel, &mut outbox.packer);
        outbox.events.push(Event::Deliver { source, delivery });
        self.consumers.served(slot);
    }

    #[inline(always)]
    fn hand_out(&mut self, handout: Handout, to: ChannelId, packer: &mut Packer) -> Delivery {
        let Handout { lane, lent: Lent { position, durable, body_bytes, message, .. }, redelivered, returns } =
            handout;
        self.counters.delivered += 1;
        self.counters.redelivered += u64::from(redelivered);
        self.unacknowledged += Tally { count: 1, body_bytes: body_bytes.into() };
        if let Some(deduplicator) = &mut self.deduplicator {
            deduplicator.set_holder(lane, position..position + 1, Some(to.connection));
        }
        Delivery { message: packer.share(message), position, returns, lane, durable, redelivered }
    }

    pub(super) fn serve_getters(&mut self, context: &mut Context) {
        while let Some(&channel) = self.getters.front() {
            let next = if self.is_encumbered() {
                Next::Empty
            } else {
                self.take_deliverable(context.now.clock_ms, context)
            };
            let answer = match next {
                Next::Ready(taken) => {
                    self.counters.got += 1;
                    let delivery = self.hand_out(
                        self.handout_of(&taken),
                        channel,
                        &mut context.post.to(Origin::Channel(channel)).packer,
                    );
                    Answer::Got {
                        delivery,
                        remaining: self.backlog.ready().count.try_into().unwrap_or(u32::MAX),
                    }
                }
                Next::Pending => return,
                Next::Empty => {
                    self.counters.got_empty += 1;
                    Answer::Empty
                }
            };
            context.post.tell(channel, Event::Answer(answer));
            self.getters.pop_front();
        }
    }
}
