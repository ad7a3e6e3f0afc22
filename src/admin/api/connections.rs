//! Connections, channels and consumers. Without the `monitoring` tag, a user sees only their own.

use std::sync::Arc;

use foldhash::HashMap;
use serde_json::{Value, json};

use crate::admin::NODE;
use crate::admin::call::{Call, DONE, Reply};
use crate::admin::error::{ApiError, ApiResult};
use crate::admin::json::{merged, table_to_json, without_nulls};
use crate::admin::listing::Row;
use crate::admin::shards::Client;
use crate::client::{ChannelStatus, ConnectionStatus, ConsumerStatus};
use crate::engine::Engine;
use crate::message::QueueId;
use crate::queue::{ChannelId, Queue, SourceSlot};
use crate::topology::{QueueDefinition, Role, Topology};

pub struct ConnectionRow {
    pub client: Client,
    name: String,
    vhost: String,
}

pub struct ChannelRow {
    connection: Arc<ConnectionRow>,
    index: usize,
    name: String,
}

fn name_of(status: &ConnectionStatus) -> String {
    format!("{} -> {}", status.peer.remote, status.peer.local)
}

impl ConnectionRow {
    pub fn new(client: Client, topology: &Topology) -> Self {
        Self {
            name: name_of(&client.status),
            vhost: topology.vhost_name(client.status.identity.vhost).into(),
            client,
        }
    }

    pub fn channels(self) -> impl Iterator<Item = ChannelRow> {
        let connection = Arc::new(self);
        (0..connection.client.channels.len()).map(move |index| {
            let name = format!("{} ({})", connection.name, connection.client.channels[index].id.number);
            ChannelRow { connection: connection.clone(), index, name }
        })
    }

    /// What the client calls it.
    fn given_name(&self) -> Option<&str> {
        self.client.status.client_properties.get("connection_name")?.as_str()
    }

    fn summary(&self) -> Value {
        let remote = self.client.status.peer.remote;
        json!({ "name": self.name, "peer_host": remote.ip(), "peer_port": remote.port() })
    }
}

impl Row for ConnectionRow {
    fn vhost(&self) -> &str {
        &self.vhost
    }

    fn name(&self) -> &str {
        &self.name
    }

    fn other_names(&self) -> [&str; 2] {
        [&self.client.status.identity.user, self.given_name().unwrap_or("")]
    }

    fn to_json(&self) -> Value {
        let status = &self.client.status;
        let details = without_nulls(json!({
            "vhost": self.vhost,
            "user": status.identity.user,
            "user_provided_name": self.given_name(),
            "node": NODE,
            "shard": status.id.shard,
            "type": "network",
            "protocol": "AMQP 0-9-1",
            "state": status.state,
            "host": status.peer.local.ip(),
            "port": status.peer.local.port(),
            "ssl": status.peer.tls,
            "peer_cert_subject": status.peer.certificate_name,
            "auth_mechanism": status.mechanism.name(),
            "client_properties": table_to_json(status.client_properties.as_table()),
            "connected_at": status.connected_at_ms,
            "channels": status.channels,
            "channel_max": status.channel_max,
            "frame_max": status.frame_max,
            "timeout": status.heartbeat_seconds,
            "recv_oct": status.received_bytes,
            "send_oct": status.sent_bytes,
            "send_pend": status.pending_bytes,
        }));
        merged(self.summary(), details)
    }
}

impl ChannelRow {
    pub fn status(&self) -> &ChannelStatus {
        &self.connection.client.channels[self.index]
    }

    fn consumer_json(
        &self,
        consumer: &ConsumerStatus,
        active: &Actives,
        topology: &Topology,
    ) -> Option<Value> {
        let (queue, id) = (topology.queue_by_id(consumer.queue)?, self.status().id);
        let activity = match active.get(&queue.id) {
            None => "up",
            Some(active) if *active == (id, consumer.source) => "single_active",
            Some(_) => "waiting",
        };
        let user = &self.connection.client.status.identity.user;
        let channel = json!({ "name": self.name, "connection_name": self.connection.name, "number": id.number, "node": NODE, "user": user });
        Some(without_nulls(json!({
            "consumer_tag": consumer.tag,
            "queue": { "name": queue.name, "vhost": self.vhost() },
            "channel_details": merged(self.connection.summary(), channel),
            "ack_required": !consumer.no_ack,
            "exclusive": consumer.exclusive,
            "prefetch_count": consumer.prefetch,
            "arguments": table_to_json(consumer.arguments.as_table()),
            "active": activity != "waiting",
            "activity_status": activity,
            "consumer_timeout": consumer.timeout_ms,
            "messages_unacknowledged": consumer.unacknowledged,
        })))
    }
}

impl Row for ChannelRow {
    fn vhost(&self) -> &str {
        &self.connection.vhost
    }

    fn name(&self) -> &str {
        &self.name
    }

    fn to_json(&self) -> Value {
        let (status, connection) = (self.status(), &self.connection.client.status);
        json!({
            "name": self.name,
            "number": status.id.number,
            "vhost": self.vhost(),
            "user": connection.identity.user,
            "node": NODE,
            "state": if connection.state == "flow" { "flow" } else { "running" },
            "connection_details": self.connection.summary(),
            "confirm": status.confirms,
            "transactional": status.transactional,
            "consumer_count": status.consumers.len(),
            "prefetch_count": status.prefetch,
            "global_prefetch_count": status.channel_wide_prefetch,
            "messages_unacknowledged": status.unacknowledged,
            "messages_unconfirmed": status.unconfirmed,
            "messages_uncommitted": status.uncommitted_publishes,
            "acks_uncommitted": status.uncommitted_settlements,
            "message_stats": {
                "publish": status.counters.published,
                "confirm": status.counters.confirmed,
                "return_unroutable": status.counters.returned,
                "drop_unroutable": status.counters.dropped_unroutable,
                "deliver_get": status.counters.delivered,
                "redeliver": status.counters.redelivered,
                "ack": status.counters.acknowledged,
            },
        })
    }
}

/// The connections that the path selects. Naming another user's needs `role`; lists just leave them out.
async fn selected(call: &Call, with_channels: bool, role: Role) -> ApiResult<Vec<ConnectionRow>> {
    let (shards, topology) = (&call.state.shards, call.state.control.topology().await);
    let vhost = call.optional("vhost").map(|_| call.vhost(&topology).map(|vhost| vhost.id)).transpose()?;
    drop(topology);
    let of_channel =
        call.optional("channel").map(|name| name.rsplit_once(" (").map_or(name, |parts| parts.0));
    let name = call.optional("connection").or(of_channel).map(Arc::<str>::from);
    let (is_named, forbidden) =
        (name.is_some(), ApiError::not_authorised("User not authorised to access object"));
    let only = (!call.user.has_role(role)).then_some(&*call.user.name);
    if call.optional("user").zip(only).is_some_and(|(user, only)| user != only) {
        return Err(forbidden);
    }
    let is_chosen = move |status: &ConnectionStatus| {
        vhost.is_none_or(|vhost| vhost == status.identity.vhost)
            && name.as_ref().is_none_or(|name| **name == name_of(status))
    };
    let (user, fits) = (call.optional("user").or(only).map(Arc::<str>::from), is_chosen.clone());
    let wanted = move |status: &ConnectionStatus| {
        user.as_ref().is_none_or(|user| *user == status.identity.user) && fits(status)
    };
    let clients = shards.clients(wanted, with_channels).await?;
    if is_named && clients.is_empty() {
        let is_others = only.is_some() && !shards.clients(is_chosen, false).await?.is_empty();
        return Err(if is_others { forbidden } else { ApiError::missing() });
    }
    let topology = call.state.control.topology().await;
    Ok(clients.into_iter().map(|client| ConnectionRow::new(client, &topology)).collect())
}

async fn selected_channels(call: &Call) -> ApiResult<Vec<ChannelRow>> {
    let channels =
        selected(call, true, Role::Monitoring).await?.into_iter().flat_map(ConnectionRow::channels);
    Ok(channels.filter(|row| call.optional("channel").is_none_or(|name| name == row.name)).collect())
}

pub async fn list(call: Arc<Call>) -> ApiResult<Reply> {
    Reply::list(selected(&call, false, Role::Monitoring).await?)
}

pub async fn get(call: Arc<Call>) -> ApiResult<Reply> {
    Reply::found(selected(&call, false, Role::Monitoring).await?.first().map(Row::to_json))
}

pub async fn close(call: Arc<Call>) -> ApiResult<Reply> {
    for row in selected(&call, false, Role::Administrator).await? {
        let id = row.client.status.id;
        let reason = call.header("x-reason").unwrap_or("Closed via management plugin").to_owned();
        call.state.shards.ask(id.shard, move |engine| engine.close_connection(id, &reason)).await?;
    }
    DONE
}

pub async fn channels(call: Arc<Call>) -> ApiResult<Reply> {
    Reply::list(selected_channels(&call).await?)
}

pub async fn channel(call: Arc<Call>) -> ApiResult<Reply> {
    let rows = selected_channels(&call).await?;
    let details = json!({ "consumer_details": consumers_of(&call, &rows, None).await?, "publishes": [], "deliveries": [] });
    Reply::found(rows.first().map(|row| merged(row.to_json(), details)))
}

pub async fn consumers(call: Arc<Call>) -> ApiResult<Reply> {
    Reply::list(consumers_of(&call, &selected_channels(&call).await?, None).await?)
}

/// The active consumer of each queue that allows only one.
type Actives = HashMap<QueueId, (ChannelId, SourceSlot)>;

async fn consumers_of(call: &Call, channels: &[ChannelRow], only: Option<QueueId>) -> ApiResult<Vec<Value>> {
    let all =
        channels.iter().flat_map(|row| row.status().consumers.iter().map(move |consumer| (row, consumer)));
    let consumers: Vec<_> = all.filter(|(_, consumer)| only.is_none_or(|id| id == consumer.queue)).collect();
    let topology = call.state.control.topology().await;
    let is_single =
        |id: &QueueId| topology.queue_by_id(*id).is_some_and(|queue| queue.settings.single_active_consumer);
    let single: Arc<[_]> = consumers.iter().map(|(_, consumer)| consumer.queue).filter(is_single).collect();
    drop(topology);
    let find_active = move |engine: &mut Engine| -> Vec<_> {
        single.iter().filter_map(|id| Some((*id, engine.queue(*id)?.single_active_consumer()?))).collect()
    };
    let active = call.state.shards.ask_all(find_active).await?.into_iter().flatten().collect();
    let topology = call.state.control.topology().await;
    Ok(consumers
        .into_iter()
        .filter_map(|(row, consumer)| row.consumer_json(consumer, &active, &topology))
        .collect())
}

/// The fields of a queue's page that name its consumers and its owner.
pub async fn users_of_queue(call: &Call, queue: &QueueDefinition) -> ApiResult<Value> {
    let (shards, id) = (&call.state.shards, queue.id);
    let consuming = move |engine: &mut Engine| -> Vec<_> {
        engine
            .queue(id)
            .into_iter()
            .flat_map(Queue::consumers)
            .map(|(channel, _)| channel.connection)
            .collect()
    };
    let mut ids = shards.ask(id.shard(shards.count()), consuming).await?;
    ids.extend(queue.owner);
    let clients = shards.these_clients(ids, |_| true, true).await?;
    let topology = call.state.control.topology().await;
    let rows: Vec<_> = clients.into_iter().map(|client| ConnectionRow::new(client, &topology)).collect();
    drop(topology);
    let owner = rows.iter().find(|row| Some(row.client.status.id) == queue.owner).map(ConnectionRow::summary);
    let channels: Vec<_> = rows.into_iter().flat_map(ConnectionRow::channels).collect();
    let consumers = consumers_of(call, &channels, Some(id)).await?;
    let tag_where = |field, value: Value| {
        consumers.iter().find(|consumer| consumer[field] == value).map(|consumer| &consumer["consumer_tag"])
    };
    let tags = json!({
        "exclusive_consumer_tag": tag_where("exclusive", true.into()),
        "single_active_consumer_tag": tag_where("activity_status", "single_active".into()),
    });
    Ok(merged(tags, without_nulls(json!({ "consumer_details": consumers, "owner_pid_details": owner }))))
}
