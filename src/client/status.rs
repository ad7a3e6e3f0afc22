//! Connections, channels and consumers as an operator sees them.

use std::sync::Arc;

use super::channel::Channel;
use super::connection::{Connection, Phase};
use super::{Identity, Mechanism, Peer};
use crate::amqp::FieldTable;
use crate::message::{ConnectionId, QueueId};
use crate::queue::{ChannelId, SourceSlot};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ChannelCounters {
    pub published: u64,
    pub confirmed: u64,
    pub returned: u64,
    pub dropped_unroutable: u64,
    pub delivered: u64,
    pub redelivered: u64,
    pub acknowledged: u64,
}

/// What a connection has done on all its channels, closed ones too. The broker's totals are sums of these.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ClientCounters {
    pub connections_opened: u64,
    pub channels_opened: u64,
    pub published: u64,
    pub confirmed: u64,
    pub returned: u64,
    pub dropped_unroutable: u64,
    /// By whether it was a get, then by whether it needed no ack.
    pub delivered: [[u64; 2]; 2],
}

impl std::ops::AddAssign for ClientCounters {
    fn add_assign(&mut self, other: Self) {
        self.connections_opened += other.connections_opened;
        self.channels_opened += other.channels_opened;
        self.published += other.published;
        self.confirmed += other.confirmed;
        self.returned += other.returned;
        self.dropped_unroutable += other.dropped_unroutable;
        let delivered = self.delivered.as_flattened_mut().iter_mut();
        delivered.zip(other.delivered.as_flattened()).for_each(|(sum, count)| *sum += count);
    }
}

#[derive(Clone, Debug)]
pub struct ConnectionStatus {
    pub id: ConnectionId,
    pub peer: Peer,
    pub identity: Identity,
    /// RabbitMQ's words: `running`, `flow`, `blocked` or `closing`.
    pub state: &'static str,
    pub mechanism: Mechanism,
    pub client_properties: FieldTable,
    pub frame_max: u32,
    pub channel_max: u16,
    pub heartbeat_seconds: u16,
    pub channels: usize,
    pub connected_at_ms: u64,
    pub received_bytes: u64,
    pub sent_bytes: u64,
    pub pending_bytes: usize,
}

#[derive(Clone, Debug)]
pub struct ChannelStatus {
    pub id: ChannelId,
    pub confirms: bool,
    pub transactional: bool,
    pub prefetch: u16,
    pub channel_wide_prefetch: u16,
    pub unacknowledged: usize,
    pub unconfirmed: usize,
    pub uncommitted_publishes: usize,
    pub uncommitted_settlements: usize,
    pub counters: ChannelCounters,
    pub consumers: Vec<ConsumerStatus>,
}

#[derive(Clone, Debug)]
pub struct ConsumerStatus {
    pub source: SourceSlot,
    pub tag: Arc<str>,
    pub queue: QueueId,
    pub no_ack: bool,
    pub exclusive: bool,
    pub prefetch: u16,
    pub arguments: FieldTable,
    pub timeout_ms: Option<u64>,
    pub unacknowledged: u32,
}

impl Connection {
    /// `None` before it is open and after it has closed.
    pub fn status(&self) -> Option<ConnectionStatus> {
        let state = match self.phase {
            _ if !self.is_admitted || self.is_disconnected => return None,
            Phase::Running if self.is_blocked => "blocked",
            Phase::Running if self.is_stalled => "flow",
            Phase::Running => "running",
            Phase::Admission | Phase::Done => return None,
            _ => "closing",
        };
        Some(ConnectionStatus {
            id: self.session.id,
            peer: self.peer.clone(),
            identity: self.session.identity.clone(),
            state,
            mechanism: self.mechanism,
            client_properties: self.client_properties.clone(),
            frame_max: self.session.frame_max,
            channel_max: self.channel_max,
            heartbeat_seconds: self.heartbeat_seconds,
            channels: self.open_channels()?,
            connected_at_ms: self.connected_at_ms,
            received_bytes: self.received_bytes,
            sent_bytes: self.sent_bytes,
            pending_bytes: self.output().pending_bytes(),
        })
    }

    /// A connection inside the broker is not counted as opened, and nor is its channel.
    pub fn counters(&self) -> ClientCounters {
        let counters = self.session.counters;
        ClientCounters { channels_opened: counters.channels_opened * counters.connections_opened, ..counters }
    }

    /// `None` unless it is open.
    pub fn open_channels(&self) -> Option<usize> {
        let is_open = self.session.counters.connections_opened > 0
            && !self.is_disconnected
            && !matches!(self.phase, Phase::Done);
        is_open.then(|| self.channels.values().filter(|channel| channel.is_open()).count())
    }

    pub fn channel_statuses(&self) -> impl Iterator<Item = ChannelStatus> {
        self.channels.values().filter(|channel| channel.is_open()).map(|channel| channel.status())
    }
}

impl Channel {
    fn status(&self) -> ChannelStatus {
        let consumers = self.consumer_tags.iter().map(|(tag, &slot)| {
            let source = &self.sources[slot as usize];
            ConsumerStatus {
                source: slot,
                tag: tag.clone(),
                queue: source.queue,
                no_ack: source.no_ack,
                exclusive: source.exclusive,
                prefetch: source.pace.prefetch,
                arguments: source.arguments.clone(),
                timeout_ms: Some(source.timeout_ms).filter(|&timeout| timeout != u64::MAX),
                unacknowledged: source.held,
            }
        });
        let transaction = self.transaction.as_ref();
        ChannelStatus {
            id: self.id,
            confirms: self.confirms.is_some() && transaction.is_none(),
            transactional: transaction.is_some(),
            prefetch: self.prefetch.per_consumer,
            channel_wide_prefetch: self.prefetch.channel_wide,
            unacknowledged: self.held.len(),
            unconfirmed: self.confirms.as_ref().map_or(0, |confirms| confirms.len()),
            uncommitted_publishes: transaction.map_or(0, |transaction| transaction.publish_count()),
            uncommitted_settlements: transaction.map_or(0, |transaction| transaction.settlements.len()),
            counters: self.counters,
            consumers: consumers.collect(),
        }
    }
}
