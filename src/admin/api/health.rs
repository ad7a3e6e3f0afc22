//! Probes and health checks.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use axum::Json;
use axum::http::StatusCode;
use axum::response::IntoResponse;
use serde_json::{Value, json};

use crate::admin::NODE;
use crate::admin::call::{Call, Reply};
use crate::admin::error::{ApiError, ApiResult};
use crate::admin::json::merged;
use crate::admin::session::Session;
use crate::message::QueueId;
use crate::topology::Topology;

fn ok(details: Value) -> ApiResult<Reply> {
    Ok(Reply::Json(merged(json!({ "status": "ok" }), details)))
}

fn failed(reason: &str, details: Value) -> ApiResult<Reply> {
    let body = merged(json!({ "status": "failed", "reason": reason }), details);
    Ok(Reply::Raw((StatusCode::SERVICE_UNAVAILABLE, Json(body)).into_response()))
}

/// The process serves HTTP. It asks nothing of the shards, so a long recovery is not taken for death.
pub fn alive(_: &Call, _: &Topology) -> ApiResult<Reply> {
    ok(Value::Null)
}

/// Every shard answers and takes clients. An alarm does not count: consumers must still be let in.
pub async fn ready(call: Arc<Call>) -> ApiResult<Reply> {
    match call.state.shards.ask_all(|engine| engine.is_stopping()).await {
        Ok(stopping) if stopping.contains(&true) => failed("the broker is stopping", Value::Null),
        Ok(_) => ok(Value::Null),
        Err(error) => failed(&error.reason, Value::Null),
    }
}

pub async fn alarms(call: Arc<Call>) -> ApiResult<Reply> {
    let readings = call.state.control.readings();
    let raised = [("memory", readings.memory_alarm()), ("disk", readings.disk_alarm())]
        .into_iter()
        .filter(|alarm| alarm.1);
    match raised.map(|(resource, _)| json!({ "node": NODE, "resource": resource })).collect::<Vec<_>>() {
        alarms if alarms.is_empty() => ok(Value::Null),
        alarms => failed("There are alarms in effect in the cluster", json!({ "alarms": alarms })),
    }
}

pub async fn node(call: Arc<Call>) -> ApiResult<Reply> {
    if call.optional("node").is_some_and(|name| name != NODE) {
        return Err(ApiError::missing());
    }
    ready(call).await
}

/// Opens and closes a channel in the vhost.
pub async fn aliveness(call: Arc<Call>) -> ApiResult<Reply> {
    call.vhost(&*call.state.control.topology().await)?;
    Session::open(&call, QueueId::default()).await?.close().await?;
    ready(call).await
}

pub fn single_node(_: &Call, _: &Topology) -> ApiResult<Reply> {
    ok(json!({ "reason": "single node cluster" }))
}

pub fn port_listener(call: &Call, _: &Topology) -> ApiResult<Reply> {
    let port: u16 = call.segment("port").parse().map_err(|_| ApiError::bad_request("Invalid port"))?;
    let ports: Vec<_> = call.state.about.listeners.iter().map(|listener| listener.1.port()).collect();
    if ports.contains(&port) {
        ok(json!({ "port": port }))
    } else {
        failed("No active listener", json!({ "missing": port, "ports": ports }))
    }
}

pub fn protocol_listener(call: &Call, _: &Topology) -> ApiResult<Reply> {
    let protocols: Vec<_> = call.state.about.listeners.iter().map(|listener| listener.0).collect();
    let wanted = call.segment("protocols").to_lowercase();
    let missing = wanted.split(',').filter(|name| {
        !protocols.contains(&match *name {
            "amqp091" | "amqp0-9-1" | "amqp0_9_1" | "amqp0.9.1" => "amqp",
            "amqps" | "amqp091/ssl" => "amqp/ssl",
            "http_api" | "management" | "ui" => "http",
            "prometheus" => "http/prometheus",
            other => other,
        })
    });
    match missing.collect::<Vec<_>>() {
        missing if missing.is_empty() => ok(json!({ "protocols": protocols })),
        missing => failed("No active listener", json!({ "missing": missing, "protocols": protocols })),
    }
}

pub fn certificates(call: &Call, _: &Topology) -> ApiResult<Reply> {
    let count: u16 = call.segment("within").parse().map_err(|_| ApiError::bad_request("Invalid period"))?;
    let days = match call.segment("unit") {
        "days" => 1,
        "weeks" => 7,
        "months" => 30,
        "years" => 365,
        _ => return Err(ApiError::bad_request("Invalid unit: use days, weeks, months or years")),
    };
    let horizon = SystemTime::now() + Duration::from_secs(u64::from(count) * days * 86_400);
    let expiring = call.state.about.tls.iter().filter(|(_, tls)| tls.expires_at() <= horizon).map(|(port, tls)| {
        json!({ "node": NODE, "port": port, "certfile_expires_on": [humantime::format_rfc3339_seconds(tls.expires_at()).to_string()] })
    });
    match expiring.collect::<Vec<_>>() {
        expired if expired.is_empty() => ok(Value::Null),
        expired => failed("Certificates expiring", json!({ "expired": expired })),
    }
}
