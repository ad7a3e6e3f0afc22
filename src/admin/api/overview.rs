//! The broker as a whole.

use std::sync::Arc;

use rustix::process::{Resource, getrlimit};
use serde_json::{Value, json};

use crate::admin::call::{Call, DONE, Reply};
use crate::admin::error::{ApiError, ApiResult};
use crate::admin::figures::{Figure, Reading};
use crate::admin::json::merged;
use crate::admin::statistics::Statistics;
use crate::admin::{About, NODE, RABBITMQ_VERSION, VERSION};
use crate::client::ConnectionStatus;
use crate::routing::ExchangeKind;
use crate::topology::{CLUSTER_NAME, DELAYED_KIND, Planner, Role, Topology};

/// The files that are open, and how many may be.
pub fn file_descriptors() -> (u64, u64) {
    let open = std::fs::read_dir("/proc/self/fd").map_or(0, Iterator::count);
    (open as u64, getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX))
}

fn exchange_types() -> Value {
    let names = ExchangeKind::ALL.map(ExchangeKind::name).into_iter().chain([DELAYED_KIND]);
    names
        .map(|name| json!({ "name": name, "description": format!("The {name} exchange"), "enabled": true }))
        .collect()
}

fn listeners(about: &About) -> Value {
    let describe = |(protocol, address): &(&str, std::net::SocketAddr)| {
        let tls = protocol.ends_with("/ssl") || protocol.starts_with("https");
        json!({ "node": NODE, "protocol": protocol, "ip_address": address.ip(), "port": address.port(), "tls": tls })
    };
    about.listeners.iter().map(describe).collect()
}

fn contexts(about: &About) -> Value {
    let web = about.listeners.iter().filter(|listener| listener.0.starts_with("http"));
    web.map(|(protocol, address)| {
        let description = if protocol.ends_with("prometheus") { "Leveret Prometheus" } else { "Leveret Management" };
        json!({ "node": NODE, "description": description, "path": "/", "ip": address.ip(), "port": address.port().to_string() })
    })
    .collect()
}

fn churn(statistics: &Statistics) -> Value {
    json!({
        "connection_created": statistics.total(|shard| shard.clients.connections_opened),
        "connection_closed": statistics.total(|shard| shard.connections_closed()),
        "channel_created": statistics.total(|shard| shard.clients.channels_opened),
        "channel_closed": statistics.total(|shard| shard.channels_closed()),
        "queue_created": statistics.total(|shard| shard.queues_created()),
        "queue_deleted": statistics.total(|shard| shard.queues_deleted),
    })
}

/// A monitoring user gets the whole broker's figures, and others those of their vhosts and connections.
pub async fn overview(call: Arc<Call>) -> ApiResult<Reply> {
    let (state, monitors) = (&call.state, call.user.has_role(Role::Monitoring));
    let user = call.user.name.clone();
    let is_own = move |status: &ConnectionStatus| status.identity.user == user;
    let own = if monitors { Vec::new() } else { state.shards.clients(is_own, false).await? };
    let statistics = state.ledger.current(&state.shards).await?;
    let topology = state.control.topology().await;
    let vhosts = call.observed_vhosts(&topology)?;
    let reading = if monitors {
        statistics.broker()
    } else {
        Reading::sum(vhosts.iter().map(|vhost| statistics.vhost(vhost.id)))
    };
    let mut overview = json!({
        "product_name": "Leveret",
        "product_version": VERSION,
        "management_version": RABBITMQ_VERSION,
        "rabbitmq_version": RABBITMQ_VERSION,
        "erlang_version": "",
        "erlang_full_version": "",
        "cluster_name": topology.cluster_name(),
        "node": NODE,
        "rates_mode": "basic",
        "disable_stats": false,
        "default_queue_type": topology.defaults().queue_kind.name(),
        "exchange_types": exchange_types(),
        "message_stats": reading.message_stats(),
        "queue_totals": reading.depths(),
        "object_totals": {
            "connections": own.len(),
            "channels": own.iter().map(|client| client.status.channels).sum::<usize>(),
            "consumers": reading.count(Figure::Consumers),
            "queues": vhosts.iter().map(|vhost| vhost.queue_count()).sum::<usize>(),
            "exchanges": vhosts.iter().map(|vhost| vhost.exchange_count()).sum::<usize>(),
        },
    });
    if monitors {
        let from_clients = [
            ("publish", Figure::Received),
            ("confirm", Figure::Confirmed),
            ("return_unroutable", Figure::Returned),
            ("drop_unroutable", Figure::Unroutable),
        ];
        overview["message_stats"] = merged(reading.message_stats(), reading.fields(&from_clients));
        overview["object_totals"]["connections"] = statistics.total(|shard| shard.connections).into();
        overview["object_totals"]["channels"] = statistics.total(|shard| shard.channels).into();
        overview["churn_rates"] = churn(&statistics);
        overview["listeners"] = listeners(&state.about);
        overview["contexts"] = contexts(&state.about);
    }
    Ok(Reply::Json(overview))
}

pub async fn nodes(call: Arc<Call>) -> ApiResult<Reply> {
    let (state, readings, (fd_used, fd_total)) =
        (&call.state, call.state.control.readings(), file_descriptors());
    let statistics = state.ledger.current(&state.shards).await?;
    let node = json!({
        "name": NODE,
        "type": "disc",
        "running": true,
        "being_drained": false,
        "partitions": [],
        "cluster_links": [],
        "rabbitmq_version": RABBITMQ_VERSION,
        "os_pid": std::process::id().to_string(),
        "uptime": state.started.elapsed().as_millis() as u64,
        "processors": state.shards.count(),
        "mem_used": readings.memory_used,
        "mem_limit": readings.memory_limit,
        "mem_alarm": readings.memory_alarm(),
        "disk_free": readings.disk_free,
        "disk_free_limit": readings.disk_free_limit,
        "disk_free_alarm": readings.disk_alarm(),
        "fd_used": fd_used,
        "fd_total": fd_total,
        "sockets_used": statistics.total(|shard| shard.connections),
        "io_sync_count": statistics.total(|shard| shard.syncs),
        "rates_mode": "basic",
        "exchange_types": exchange_types(),
        "contexts": contexts(&state.about),
    });
    let node = merged(node, churn(&statistics));
    match call.optional("node") {
        None => Reply::list([node]),
        Some(NODE) => Ok(Reply::Json(node)),
        Some(_) => Err(ApiError::missing()),
    }
}

pub fn version(_: &Call, _: &Topology) -> ApiResult<Reply> {
    Ok(Reply::Json(RABBITMQ_VERSION.into()))
}

pub fn whoami(call: &Call, _: &Topology) -> ApiResult<Reply> {
    Ok(Reply::Json(json!({ "name": call.user_name(), "tags": call.user.tags, "is_internal_user": true })))
}

pub fn cluster_name(_: &Call, topology: &Topology) -> ApiResult<Reply> {
    Ok(Reply::Json(json!({ "name": topology.cluster_name() })))
}

pub fn set_cluster_name(call: &Call, planner: &mut Planner) -> ApiResult<Reply> {
    planner.put_parameter(CLUSTER_NAME, &Value::from(call.fields()?.required("name")?).to_string())?;
    DONE
}

/// Those of RabbitMQ's whose feature we have. Some clients refuse to start without them.
const FEATURE_FLAGS: [&str; 6] = [
    "implicit_default_bindings",
    "quorum_queue",
    "stream_filtering",
    "stream_queue",
    "user_limits",
    "virtual_host_metadata",
];

/// Those that we have are always enabled.
pub fn enable_feature_flag(call: &Call, _: &Topology) -> ApiResult<Reply> {
    if FEATURE_FLAGS.contains(&call.segment("name")) {
        DONE
    } else {
        Err(ApiError::bad_request("unsupported"))
    }
}

pub fn feature_flags(_: &Call, _: &Topology) -> ApiResult<Reply> {
    Reply::list(FEATURE_FLAGS.map(|name| {
        json!({ "name": name, "desc": "Always on", "doc_url": "", "state": "enabled", "stability": "required", "provided_by": "rabbit" })
    }))
}

/// For lists of things that Leveret has none of, which tools ask for as they start.
pub fn none(_: &Call, _: &Topology) -> ApiResult<Reply> {
    Ok(Reply::Json(json!([])))
}
