//! What happened to a queue's messages, and a log of the dropped ones that cannot flood.

use std::ops::AddAssign;

use super::death::Reason;

const LOG_INTERVAL_MS: u64 = 10_000;

/// Why a message left without reaching a consumer or another queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Loss {
    Rejected,
    Expired,
    Maxlen,
    DeliveryLimit,
    /// A dead letter or a due delay had no route.
    Unroutable,
    /// A dead letter would have gone round for ever.
    Cycle,
    Duplicate,
}

impl Loss {
    pub const ALL: [Self; 7] = [
        Self::Rejected,
        Self::Expired,
        Self::Maxlen,
        Self::DeliveryLimit,
        Self::Unroutable,
        Self::Cycle,
        Self::Duplicate,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Rejected => Reason::Rejected.name(),
            Self::Expired => Reason::Expired.name(),
            Self::Maxlen => Reason::Maxlen.name(),
            Self::DeliveryLimit => Reason::DeliveryLimit.name(),
            Self::Unroutable => "unroutable",
            Self::Cycle => "cycle",
            Self::Duplicate => "duplicate",
        }
    }
}

impl From<Reason> for Loss {
    fn from(reason: Reason) -> Self {
        match reason {
            Reason::Rejected => Self::Rejected,
            Reason::Expired => Self::Expired,
            Reason::Maxlen => Self::Maxlen,
            Reason::DeliveryLimit => Self::DeliveryLimit,
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counters {
    pub published: u64,
    /// To consumers and by `basic.get`, redeliveries included.
    pub delivered: u64,
    pub redelivered: u64,
    pub got: u64,
    pub got_empty: u64,
    pub acknowledged: u64,
    pub delivered_no_ack: u64,
    /// Publishes refused because the queue was full.
    pub refused: u64,
    /// Delayed messages that were passed on.
    pub released: u64,
    /// Dead letters that were passed on, indexed by the first four kinds of [`Loss`].
    pub dead_lettered: [u64; 4],
    /// Indexed by [`Loss`].
    pub dropped: [u64; Loss::ALL.len()],
}

impl AddAssign<&Counters> for Counters {
    fn add_assign(&mut self, other: &Self) {
        self.published += other.published;
        self.delivered += other.delivered;
        self.redelivered += other.redelivered;
        self.got += other.got;
        self.got_empty += other.got_empty;
        self.acknowledged += other.acknowledged;
        self.delivered_no_ack += other.delivered_no_ack;
        self.refused += other.refused;
        self.released += other.released;
        self.dead_lettered.iter_mut().zip(other.dead_lettered).for_each(|(sum, count)| *sum += count);
        self.dropped.iter_mut().zip(other.dropped).for_each(|(sum, count)| *sum += count);
    }
}

/// One line for each reason and shard in ten seconds, at most.
#[derive(Default)]
pub struct DropLog {
    quiet_until_ms: [u64; Loss::ALL.len()],
    unlogged: [u64; Loss::ALL.len()],
    waits_quiet_until_ms: u64,
}

impl DropLog {
    pub(super) fn record_wait(&mut self, queue: &str, why: &str, now_ms: u64) {
        if now_ms >= self.waits_quiet_until_ms {
            tracing::info!(?queue, "messages wait to be passed on: {why}");
            self.waits_quiet_until_ms = now_ms + LOG_INTERVAL_MS;
        }
    }

    pub(super) fn record(&mut self, queue: &str, loss: Loss, count: u64, now_ms: u64) {
        let index = loss as usize;
        if now_ms < self.quiet_until_ms[index] {
            self.unlogged[index] += count;
            return;
        }
        let since_last_line = std::mem::take(&mut self.unlogged[index]);
        tracing::info!(?queue, reason = loss.name(), count, since_last_line, "dropped messages");
        self.quiet_until_ms[index] = now_ms + LOG_INTERVAL_MS;
    }
}
