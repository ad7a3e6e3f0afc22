//! A queue as an operator sees it.

use std::sync::Arc;

use super::{ChannelId, Counters, Queue, SourceSlot};
use crate::store::Tally;
use crate::topology::QueueDefinition;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Depth {
    pub ready: Tally,
    pub unacknowledged: Tally,
    /// Returned, and waiting out a retry pause.
    pub paused: u64,
    /// Dead letters and due delays that their target has not confirmed yet.
    pub departing: u64,
    pub consumers: u32,
}

impl Queue {
    pub fn definition(&self) -> &Arc<QueueDefinition> {
        &self.definition
    }

    pub fn counters(&self) -> &Counters {
        &self.counters
    }

    pub fn depth(&self) -> Depth {
        Depth {
            ready: self.backlog.ready(),
            unacknowledged: self.unacknowledged,
            paused: self.retries.as_ref().map_or(0, |retries| retries.paused_count()),
            departing: self.departures.as_ref().map_or(0, |departures| departures.count()),
            consumers: self.consumers.len() as u32,
        }
    }

    /// Each consumer's channel, and its index there.
    pub fn consumers(&self) -> impl Iterator<Item = (ChannelId, SourceSlot)> {
        self.consumers.iter().map(|consumer| (consumer.channel, consumer.source))
    }

    pub fn single_active_consumer(&self) -> Option<(ChannelId, SourceSlot)> {
        self.consumers.active().map(|consumer| (consumer.channel, consumer.source))
    }
}
