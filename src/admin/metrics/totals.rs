//! The metrics of the broker as a whole. Their cost does not follow the number of queues.

use super::text::Text;
use crate::admin::api::overview::file_descriptors;
use crate::admin::figures::Figure;
use crate::admin::statistics::Statistics;
use crate::admin::{NODE, RABBITMQ_VERSION, State, VERSION};
use crate::engine::ShardTotals;
use crate::queue::Loss;
use crate::topology::Topology;

pub fn identity(text: &mut Text, topology: &Topology, endpoint: &str) {
    let cluster = topology.cluster_name();
    let labels = [
        ("rabbitmq_node", NODE),
        ("rabbitmq_cluster", &cluster),
        ("rabbitmq_cluster_permanent_id", &cluster),
        ("rabbitmq_endpoint", endpoint),
    ];
    text.family("rabbitmq_", "identity_info", "The node and its cluster").sample(&labels, 1);
    let versions =
        [("rabbitmq_version", RABBITMQ_VERSION), ("product_name", "Leveret"), ("product_version", VERSION)];
    text.family("rabbitmq_", "build_info", "Versions").sample(&versions, 1);
}

#[rustfmt::skip]
pub fn node(text: &mut Text, state: &State, statistics: &Statistics, topology: &Topology) {
    let (readings, (open_files, max_files)) = (state.control.readings(), file_descriptors());
    let total = |of: fn(&ShardTotals) -> u64| statistics.total(of);
    let metrics = [
        ("connections", "Open connections", total(|shard| shard.connections)),
        ("channels", "Open channels", total(|shard| shard.channels)),
        ("consumers", "Consumers", statistics.broker().count(Figure::Consumers)),
        ("queues", "Queues", topology.vhosts().map(|vhost| vhost.queue_count() as u64).sum()),
        ("connections_opened_total", "Connections opened", total(|shard| shard.clients.connections_opened)),
        ("connections_closed_total", "Connections closed", total(|shard| shard.connections_closed())),
        ("channels_opened_total", "Channels opened", total(|shard| shard.clients.channels_opened)),
        ("channels_closed_total", "Channels closed", total(|shard| shard.channels_closed())),
        ("queues_created_total", "Queues created or recovered", total(|shard| shard.queues_created())),
        ("queues_deleted_total", "Queues deleted", total(|shard| shard.queues_deleted)),
        ("process_open_fds", "Open files and sockets", open_files),
        ("process_max_fds", "The limit of open files and sockets", max_files),
        ("process_resident_memory_bytes", "Memory that counts against the limit", readings.memory_used),
        ("resident_memory_limit_bytes", "Memory at which publishers are blocked", readings.memory_limit),
        ("disk_space_available_bytes", "Free space on the data volume", readings.disk_free),
        ("disk_space_available_limit_bytes", "Free space at which publishers are blocked", readings.disk_free_limit),
        ("alarms_memory_used_watermark", "1 while memory is low", readings.memory_alarm().into()),
        ("alarms_free_disk_space_watermark", "1 while disk space is low", readings.disk_alarm().into()),
        ("io_sync_ops_total", "Synced journal writes", total(|shard| shard.syncs)),
        ("erlang_uptime_seconds", "Time since the start", state.started.elapsed().as_secs()),
        ("unreachable_cluster_peers_count", "A single node has no peers", 0),
    ];
    for (name, help, value) in metrics {
        text.family("rabbitmq_", name, help).sample(&[], value);
    }
}

#[rustfmt::skip]
pub fn messages(text: &mut Text, statistics: &Statistics) {
    let broker = statistics.broker();
    let delivered = |got: bool, no_ack: bool| statistics.total(|shard| shard.clients.delivered[usize::from(got)][usize::from(no_ack)]);
    let metrics = [
        ("consumers", "Consumers", broker.count(Figure::Consumers)),
        ("messages_received_total", "Publishes received", broker.count(Figure::Received)),
        ("messages_routed_total", "Messages that queues took in", broker.count(Figure::Published)),
        ("messages_confirmed_total", "Publishes confirmed", broker.count(Figure::Confirmed)),
        ("messages_unroutable_returned_total", "Unroutable publishes returned", broker.count(Figure::Returned)),
        ("messages_unroutable_dropped_total", "Unroutable publishes dropped", broker.count(Figure::Unroutable)),
        ("messages_delivered_total", "Deliveries of all kinds", broker.count(Figure::Delivered)),
        ("messages_delivered_consume_manual_ack_total", "Deliveries to consumers that ack", delivered(false, false)),
        ("messages_delivered_consume_auto_ack_total", "Deliveries to no-ack consumers", delivered(false, true)),
        ("messages_delivered_get_manual_ack_total", "Gets that need an ack", delivered(true, false)),
        ("messages_delivered_get_auto_ack_total", "Gets that need no ack", delivered(true, true)),
        ("messages_get_empty_total", "Gets that found nothing", broker.count(Figure::GotEmpty)),
        ("messages_redelivered_total", "Redeliveries", broker.count(Figure::Redelivered)),
        ("messages_acknowledged_total", "Messages acknowledged", broker.count(Figure::Acknowledged)),
    ];
    for (name, help, value) in metrics {
        text.family("rabbitmq_global_", name, help).sample(&[("protocol", "amqp091")], value);
    }
    for reason in &Loss::ALL[..4] {
        let name = format!("messages_dead_lettered_{}_total", reason.name());
        text.family("rabbitmq_global_", &name, "Dead letters passed on").sample(&[], broker.dead_lettered(*reason));
    }
}

#[rustfmt::skip]
pub fn own(text: &mut Text, statistics: &Statistics) {
    let broker = statistics.broker();
    let metrics = [
        ("messages_delayed", "Messages that delayed exchanges hold", Figure::Delayed),
        ("messages_released_total", "Delayed messages passed on", Figure::Released),
        ("messages_awaiting_retry", "Returned messages that wait out a pause", Figure::Paused),
        ("messages_departing", "Dead letters that their target has not confirmed", Figure::Departing),
        ("messages_refused_total", "Publishes that a full queue refused", Figure::Refused),
    ];
    for (name, help, figure) in metrics {
        text.family("leveret_", name, help).sample(&[], broker.count(figure));
    }
    text.family("leveret_", "messages_dropped_total", "Messages that reached no consumer and no other queue");
    Loss::ALL.into_iter().for_each(|reason| text.sample(&[("reason", reason.name())], broker.dropped(reason)));
    type Of = fn(&ShardTotals) -> u64;
    let by_shard: [(_, _, Of); 4] = [
        ("shard_connections", "Open connections", |shard| shard.connections),
        ("shard_queues", "Queues", |shard| shard.queues),
        ("shard_messages_received_total", "Publishes received", |shard| shard.clients.published),
        ("shard_syncs_total", "Synced journal writes", |shard| shard.syncs),
    ];
    for (name, help, of) in by_shard {
        text.family("leveret_", name, help);
        for (number, shard) in statistics.shards.iter().enumerate() {
            text.sample(&[("shard", &number.to_string())], of(shard));
        }
    }
}
