//! Acks, nacks and rejects, merged into runs on their way to the queues.

use std::mem;

use super::Context;
use super::channel::Channel;
use super::consume::Source;
use super::held::Held;
use crate::amqp::Refusal;
use crate::message::{QueueId, Span};
use crate::queue::{ChannelId, Command, ConsumerSlot, Operation, SourceSlot, Verdict};

struct Run {
    source: SourceSlot,
    queue: QueueId,
    shard: u16,
    consumer: Option<ConsumerSlot>,
    lane: u8,
    verdict: Verdict,
    span: Span,
}

/// The run that is still growing. It is flushed before any other command, and at the end of each input.
#[derive(Default)]
pub(super) struct Settlements(Option<Run>);

impl Settlements {
    #[inline(always)]
    pub fn add(
        &mut self,
        channel: ChannelId,
        source: &Source,
        held: &Held,
        verdict: Verdict,
        context: &mut Context,
    ) {
        let (lane, span) = (held.lane, held.span());
        if let Some(run) = &mut self.0
            && (run.source, run.lane, run.verdict) == (held.source, lane, verdict)
            && run.queue == source.queue
            && verdict.is_final()
            && run.span.absorb(&span)
        {
            return;
        }
        self.flush(channel, context);
        let &Source { queue, shard, consumer, .. } = source;
        self.0 = Some(Run { source: held.source, queue, shard, consumer, lane, verdict, span });
    }

    #[inline]
    pub fn flush(&mut self, channel: ChannelId, context: &mut Context) {
        if self.0.is_some()
            && let Some(Run { queue, shard, consumer, lane, verdict, span, .. }) = self.0.take()
        {
            let settle = Operation::Settle { consumer, lane, verdict, span };
            context.post.command(channel, shard, Command::Queue(queue, settle));
        }
    }
}

impl Channel {
    #[inline]
    pub fn settle(
        &mut self,
        tag: u64,
        multiple: bool,
        verdict: Verdict,
        context: &mut Context,
    ) -> Result<(), Refusal> {
        let mut list = mem::take(&mut self.held);
        let known = list.remove(tag, multiple, |held| match &mut self.transaction {
            Some(transaction) => transaction.settlements.push((held, verdict)),
            None => self.release(held, verdict, context),
        });
        self.held = list;
        if known { Ok(()) } else { Err(Refusal::precondition(format!("unknown delivery tag {tag}"))) }
    }

    /// Tells the queue, and frees what the delivery took up here.
    #[inline(always)]
    pub fn release(&mut self, held: Held, verdict: Verdict, context: &mut Context) {
        let source = &mut self.sources[held.source as usize];
        self.settlements.add(self.id, source, &held, verdict, context);
        self.counters.acknowledged += u64::from(verdict == Verdict::Ack);
        self.prefetch.unacknowledged -= u32::from(source.takes_prefetch());
        source.held -= 1;
        self.drop_if_unused(held.source);
    }

    pub fn return_held(&mut self, verdict: Verdict, context: &mut Context) {
        mem::take(&mut self.held).remove(0, true, |held| self.release(held, verdict, context));
        for (held, redelivered) in mem::take(&mut self.unsent) {
            self.release(held, Verdict::Unsent { redelivered }, context);
        }
        self.settlements.flush(self.id, context);
    }

    /// When the first unacknowledged delivery times out.
    pub fn consumer_deadline(&self) -> u64 {
        self.held.iter().map(|held| held.deadline_ms).min().unwrap_or(u64::MAX)
    }

    pub fn timeout_refusal(&self, now_ms: u64) -> Option<Refusal> {
        let late = self.held.iter().find(|held| held.deadline_ms <= now_ms)?;
        let (channel, timeout_ms) = (self.id.number, self.sources[late.source as usize].timeout_ms);
        Some(Refusal::precondition(format!(
            "delivery acknowledgement on channel {channel} timed out. Timeout value used: {timeout_ms} ms. \
             Set consumer_timeout or x-consumer-timeout to change it"
        )))
    }
}
