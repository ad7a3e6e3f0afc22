//! `basic.qos`. The channel owns its channel-wide prefetch, and lends it to queues that have messages ready.

use std::collections::VecDeque;

use super::Context;
use super::channel::Channel;
use super::session::Session;
use crate::amqp::Method;
use crate::queue::{Operation, Pace, SourceSlot};

#[derive(Default)]
pub(super) struct Prefetch {
    /// For consumers that start from now on.
    pub per_consumer: u16,
    pub channel_wide: u16,
    /// Held by consumers that acknowledge.
    pub unacknowledged: u32,
    /// Granted, and neither used nor handed back yet.
    pub lent: u32,
    /// Consumers whose queues asked, in the order of asking, and for how many.
    pub wanting: VecDeque<(SourceSlot, u32)>,
    /// How many asked in this round. Their queues keep messages for them until they hear.
    pub unanswered: usize,
}

impl Prefetch {
    /// A no-ack consumer is stopped by a full channel-wide prefetch, but takes up none of it.
    pub fn allowance(&self, no_ack: bool) -> u16 {
        if no_ack && self.channel_wide > 0 { u16::MAX } else { self.channel_wide }
    }
}

impl Channel {
    pub fn set_prefetch(&mut self, count: u16, global: bool, session: &mut Session, context: &mut Context) {
        // As in RabbitMQ, a plain qos also lifts the channel-wide limit.
        self.prefetch.channel_wide = if global { count } else { 0 };
        if !global {
            self.prefetch.per_consumer = count;
        }
        let follows = !global && session.capabilities.qos_updates_consumers;
        for &slot in self.consumer_tags.values() {
            let source = &mut self.sources[slot as usize];
            let pace = Pace {
                prefetch: if follows && !source.no_ack { count } else { source.pace.prefetch },
                channel_wide: if source.can_be_metered() {
                    self.prefetch.allowance(source.no_ack)
                } else {
                    0
                },
            };
            if let Some(consumer) = source.consumer.filter(|_| pace != source.pace) {
                source.pace = pace;
                context.post.operate(self.id, source.queue, Operation::Pace { consumer, pace });
            }
            session.flow.exerted(self.id, source.shard, 1, context.post);
        }
        self.send(Method::BasicQosOk, session);
    }

    /// Shares what is free evenly among those who wait.
    pub fn lend_prefetch(&mut self, context: &mut Context) {
        let prefetch = &mut self.prefetch;
        while let Some(&(slot, wanted)) = prefetch.wanting.front() {
            let limit = if prefetch.channel_wide == 0 { u32::MAX } else { prefetch.channel_wide.into() };
            let free = limit.saturating_sub(prefetch.unacknowledged + prefetch.lent);
            if free == 0 {
                break;
            }
            let source = &mut self.sources[slot as usize];
            let share = free.div_ceil(prefetch.wanting.len() as u32);
            let count = if source.no_ack { wanted.min(u16::MAX.into()) } else { wanted.min(share) };
            source.lent = if source.no_ack { 0 } else { count };
            prefetch.lent += source.lent;
            prefetch.wanting.pop_front();
            if let Some(consumer) = source.consumer {
                context.post.operate(
                    self.id,
                    source.queue,
                    Operation::Grant { consumer, source: slot, count },
                );
                source.grants += 1;
            }
        }
        // They stand last in the line. To decline an earlier one again does no harm.
        let declined = prefetch.wanting.iter().rev().take(std::mem::take(&mut prefetch.unanswered));
        for source in declined.map(|&(slot, _)| &self.sources[slot as usize]) {
            if let Some(consumer) = source.consumer {
                context.post.operate(self.id, source.queue, Operation::Decline { consumer });
            }
        }
    }

    pub fn grant_ended(&mut self, slot: SourceSlot) {
        let source = &mut self.sources[slot as usize];
        self.prefetch.lent -= std::mem::take(&mut source.lent);
        source.grants -= 1;
        self.drop_if_unused(slot);
    }
}
