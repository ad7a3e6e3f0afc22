//! The metrics of queues, connections and channels, in RabbitMQ's groups.

use crate::admin::figures::{Figure, Reading};
use crate::client::{ChannelStatus, ConnectionStatus};

pub struct Metric<T> {
    /// What the `family` parameter of `/metrics/detailed` calls it.
    pub group: &'static str,
    pub name: &'static str,
    pub help: &'static str,
    pub value: fn(&T) -> u64,
}

const fn metric<T>(
    group: &'static str,
    name: &'static str,
    help: &'static str,
    value: fn(&T) -> u64,
) -> Metric<T> {
    Metric { group, name, help, value }
}

#[rustfmt::skip]
pub const QUEUES: &[Metric<Reading>] = &[
    metric("queue_coarse_metrics", "queue_messages", "Messages held", |queue| queue.count(Figure::Messages)),
    metric("queue_coarse_metrics", "queue_messages_ready", "Messages waiting for a consumer", |queue| queue.count(Figure::Ready)),
    metric("queue_coarse_metrics", "queue_messages_unacked", "Messages delivered and not settled", |queue| queue.count(Figure::Unacknowledged)),
    metric("queue_consumer_count", "queue_consumers", "Consumers", |queue| queue.count(Figure::Consumers)),
    metric("queue_metrics", "queue_messages_bytes", "Bytes of ready and unsettled bodies", |queue| queue.count(Figure::ReadyBytes) + queue.count(Figure::UnacknowledgedBytes)),
    metric("queue_metrics", "queue_messages_ready_bytes", "Bytes of ready bodies", |queue| queue.count(Figure::ReadyBytes)),
    metric("queue_metrics", "queue_messages_unacked_bytes", "Bytes of unsettled bodies", |queue| queue.count(Figure::UnacknowledgedBytes)),
    metric("channel_queue_exchange_metrics", "queue_messages_published_total", "Messages taken in", |queue| queue.count(Figure::Published)),
    metric("queue_delivery_metrics", "queue_messages_delivered_total", "Deliveries that need no ack", |queue| queue.count(Figure::DeliveredNoAck)),
    metric("queue_delivery_metrics", "queue_messages_redelivered_total", "Redeliveries", |queue| queue.count(Figure::Redelivered)),
    metric("queue_delivery_metrics", "queue_messages_acked_total", "Messages acknowledged", |queue| queue.count(Figure::Acknowledged)),
    metric("queue_delivery_metrics", "queue_get_empty_total", "Gets that found nothing", |queue| queue.count(Figure::GotEmpty)),
];

#[rustfmt::skip]
pub const CONNECTIONS: &[Metric<ConnectionStatus>] = &[
    metric("connection_coarse_metrics", "connection_incoming_bytes_total", "Bytes received", |connection| connection.received_bytes),
    metric("connection_coarse_metrics", "connection_outgoing_bytes_total", "Bytes sent", |connection| connection.sent_bytes),
    metric("connection_metrics", "connection_channels", "Open channels", |connection| connection.channels as u64),
];

#[rustfmt::skip]
pub const CHANNELS: &[Metric<ChannelStatus>] = &[
    metric("channel_metrics", "channel_consumers", "Consumers", |channel| channel.consumers.len() as u64),
    metric("channel_metrics", "channel_messages_unacked", "Messages delivered and not settled", |channel| channel.unacknowledged as u64),
    metric("channel_metrics", "channel_messages_unconfirmed", "Publishes not yet confirmed", |channel| channel.unconfirmed as u64),
    metric("channel_metrics", "channel_messages_uncommitted", "Publishes in an open transaction", |channel| channel.uncommitted_publishes as u64),
    metric("channel_metrics", "channel_acks_uncommitted", "Acks in an open transaction", |channel| channel.uncommitted_settlements as u64),
    metric("channel_metrics", "consumer_prefetch", "Prefetch of each consumer", |channel| channel.prefetch.into()),
    metric("channel_metrics", "channel_prefetch", "Prefetch of the whole channel", |channel| channel.channel_wide_prefetch.into()),
    metric("channel_exchange_metrics", "channel_messages_published_total", "Publishes", |channel| channel.counters.published),
    metric("channel_exchange_metrics", "channel_messages_confirmed_total", "Publishes confirmed", |channel| channel.counters.confirmed),
    metric("channel_exchange_metrics", "channel_messages_unroutable_returned_total", "Unroutable publishes returned", |channel| channel.counters.returned),
    metric("channel_exchange_metrics", "channel_messages_unroutable_dropped_total", "Unroutable publishes dropped", |channel| channel.counters.dropped_unroutable),
    metric("channel_queue_metrics", "channel_messages_redelivered_total", "Redeliveries", |channel| channel.counters.redelivered),
    metric("channel_queue_metrics", "channel_messages_acked_total", "Messages acknowledged", |channel| channel.counters.acknowledged),
];
