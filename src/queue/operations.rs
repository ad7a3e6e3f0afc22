//! What channels ask of a queue, other than to take a message.

use super::consumers::Sharing;
use super::link::LinkKey;
use super::stream::Reader;
use super::{Answer, ChannelId, ConsumerSlot, Context, Event, Operation, Origin, Queue, Subscription};
use crate::amqp::Refusal;
use crate::topology::QueueKind;

impl Operation {
    /// Whether its outcome depends on earlier publishes having been delivered, expired or dropped.
    pub fn observes(&self) -> bool {
        !matches!(self, Self::Settle { .. } | Self::Cancel { .. })
    }

    /// Whether its channel waits for an answer.
    pub fn is_request(&self) -> bool {
        matches!(self.answer_when_gone(), Some(Event::Answer(_)))
    }

    /// What the sender hears if the queue is no more.
    pub fn answer_when_gone(&self) -> Option<Event> {
        match *self {
            Self::Count { .. } | Self::Get | Self::Purge | Self::Condemn { .. } | Self::Consume(_) => {
                Some(Event::Answer(Answer::Gone))
            }
            Self::Grant { source, .. } => Some(Event::GrantEnded { source }),
            Self::Halt { source, .. } => Some(Event::Halted { source }),
            Self::Settle { .. } | Self::Pace { .. } | Self::Decline { .. } | Self::Cancel { .. } => None,
        }
    }
}

impl Queue {
    #[inline]
    pub fn operate(&mut self, channel: ChannelId, operation: &Operation, context: &mut Context) {
        if self.condemned && operation.is_request() {
            return context.post.tell(channel, Event::Answer(Answer::Gone));
        }
        let answer = match *operation {
            Operation::Settle { consumer, lane, verdict, span } => {
                if let Some(slot) = consumer {
                    self.consumers.settled(slot, span.count);
                }
                return self.settle(lane, verdict, span, context);
            }
            Operation::Count { renew } => {
                if renew {
                    self.last_used_ms = context.now.clock_ms;
                }
                self.counts()
            }
            Operation::Get => {
                self.last_used_ms = context.now.clock_ms;
                self.getters.push_back(channel);
                self.steps += 1;
                return self.serve_getters(context);
            }
            Operation::Purge => return self.answer_purge(channel, context),
            Operation::Condemn { if_unused, if_empty } => self.condemn(if_unused, if_empty, context),
            Operation::Consume(ref subscription) => self.consume(channel, subscription, context),
            Operation::Pace { consumer, pace } => return self.consumers.set_pace(consumer, pace),
            Operation::Grant { consumer, count, .. } => return self.hear_answer(consumer, count, context),
            Operation::Decline { consumer } => return self.hear_answer(consumer, 0, context),
            Operation::Halt { consumer, source } => {
                if let Some(count) = self.consumers.get(consumer).early_grant.take() {
                    self.use_grant(consumer, count, context);
                }
                self.consumers.halt(consumer);
                self.use_early_grants(context);
                return context.post.tell(channel, Event::Halted { source });
            }
            Operation::Cancel { consumer } => return self.cancel(consumer, context),
        };
        context.post.tell(channel, Event::Answer(answer));
    }

    pub fn link_refilled(&mut self, link: LinkKey) {
        self.consumers.link_refilled(link);
    }

    fn counts(&self) -> Answer {
        Answer::Counts { messages: self.backlog.ready().count, consumers: self.consumers.len() as u32 }
    }

    fn refusal(&self, make: fn(String) -> Refusal, why: &str, context: &Context) -> Answer {
        Answer::Refused(Box::new(make(format!(
            "{} {why}",
            context.topology.describe_queue(&self.definition)
        ))))
    }

    fn condemn(&mut self, if_unused: bool, if_empty: bool, context: &Context) -> Answer {
        let depth = self.depth();
        if if_empty && depth.ready.count + depth.paused + depth.departing > 0 {
            return self.refusal(Refusal::precondition, "not empty", context);
        }
        if if_unused && depth.consumers > 0 {
            return self.refusal(Refusal::precondition, "in use", context);
        }
        self.condemned = true;
        self.counts()
    }

    fn consume(&mut self, channel: ChannelId, subscription: &Subscription, context: &mut Context) -> Answer {
        if !self.consumers.admits(subscription.exclusive) {
            return self.refusal(Refusal::access, "in exclusive use", context);
        }
        let link = context.links.open(channel.connection);
        let sharing = match (self.definition.settings.single_active_consumer, self.definition.kind) {
            (false, _) => Sharing::All,
            (true, QueueKind::Quorum) => Sharing::SingleHighest,
            (true, _) => Sharing::Single,
        };
        let slot = self.consumers.add(channel, subscription, link, sharing);
        if let (Some(stream), Some(reading)) = (&self.stream, &subscription.reading) {
            self.consumers.get(slot).reader =
                Some(Box::new(Reader::new(reading.clone(), stream, &context.store)));
        }
        Answer::Consuming(slot)
    }

    fn cancel(&mut self, slot: ConsumerSlot, context: &mut Context) {
        self.consumers.remove(slot);
        self.last_used_ms = context.now.clock_ms;
        if self.definition.auto_delete && self.consumers.is_empty() {
            self.delete_itself(context);
        }
    }

    fn answer_purge(&mut self, channel: ChannelId, context: &mut Context) {
        let answer = Event::Answer(Answer::Counts { messages: self.purge(context), consumers: 0 });
        if self.definition.is_stored() {
            context.after_sync.push((Origin::Channel(channel), answer));
        } else {
            context.post.tell(channel, answer);
        }
    }

    /// Removes the ready messages and those in a retry pause, and counts them.
    fn purge(&mut self, context: &mut Context) -> u64 {
        let mut count = self.backlog.ready().count;
        for (number, lane) in self.backlog.lanes().collect::<Vec<_>>() {
            let cursor = context.store.cursor(lane);
            if let Some(departures) = &mut self.departures {
                departures.purged(number, cursor);
            }
            if let Some(deduplicator) = &mut self.deduplicator {
                deduplicator.purged(number, cursor, &mut context.store);
            }
            if let Some(retries) = &mut self.retries {
                retries.purged(number, cursor, &mut context.store);
            }
            for span in self.backlog.purge(number, &mut context.store) {
                self.forget(number, span, context);
            }
        }
        while let Some((lane, span)) = self.retries.as_mut().and_then(|retries| retries.pop_due(u64::MAX)) {
            self.forget(lane, span, context);
            count += 1;
        }
        count
    }
}
