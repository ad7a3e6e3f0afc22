//! Publishing, getting and purging messages.

use std::sync::Arc;

use axum::http::header;
use axum::response::IntoResponse;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::{exchanges, queues};
use crate::admin::body::BODY_BYTES;
use crate::admin::call::{Call, DONE, Reply, off_thread};
use crate::admin::error::{ApiError, ApiResult};
use crate::admin::fields::{Fields, key_missing, without_mark};
use crate::admin::json::{merged, table_to_json, without_nulls};
use crate::admin::listing::Columns;
use crate::admin::session::Session;
use crate::amqp::{Method, Properties, Refusal};
use crate::message::QueueId;
use crate::topology::limits::NAME_BYTES;
use crate::topology::{Access, Resource, Topology};

/// One request stops getting messages at whichever it reaches first.
const MAX_MESSAGES: u64 = 50_000;
const MAX_BYTES: usize = 64 * 1024 * 1024;

pub fn short_text<'a>(fields: &'a Fields, name: &str) -> ApiResult<Option<&'a str>> {
    match fields.text(name)? {
        Some(text) if text.len() > NAME_BYTES => {
            Err(ApiError::bad_request(format!("'{name}' may be at most {NAME_BYTES} bytes long")))
        }
        text => Ok(text),
    }
}

pub fn encode_properties(fields: &Fields) -> ApiResult<Vec<u8>> {
    let text = |name| Ok::<_, ApiError>(short_text(fields, name)?.map(str::as_bytes));
    let (headers, mut encoded) = (fields.table("headers")?, Vec::new());
    let properties = Properties {
        content_type: text("content_type")?,
        content_encoding: text("content_encoding")?,
        headers: fields.get("headers").map(|_| headers.as_table()),
        delivery_mode: fields.integer("delivery_mode")?,
        priority: fields.integer("priority")?,
        correlation_id: text("correlation_id")?,
        reply_to: text("reply_to")?,
        expiration: text("expiration")?,
        message_id: text("message_id")?,
        timestamp: fields.integer("timestamp")?,
        kind: text("type")?,
        user_id: text("user_id")?,
        app_id: text("app_id")?,
        cluster_id: text("cluster_id")?,
    };
    properties.encode(&mut encoded);
    Ok(encoded)
}

pub fn properties_to_json(properties: &Properties) -> Value {
    let text = |bytes: Option<&[u8]>| bytes.map(|bytes| String::from_utf8_lossy(bytes).into_owned());
    without_nulls(json!({
        "content_type": text(properties.content_type),
        "content_encoding": text(properties.content_encoding),
        "headers": properties.headers.map(table_to_json),
        "delivery_mode": properties.delivery_mode,
        "priority": properties.priority,
        "correlation_id": text(properties.correlation_id),
        "reply_to": text(properties.reply_to),
        "expiration": text(properties.expiration),
        "message_id": text(properties.message_id),
        "timestamp": properties.timestamp,
        "type": text(properties.kind),
        "user_id": text(properties.user_id),
        "app_id": text(properties.app_id),
        "cluster_id": text(properties.cluster_id),
    }))
}

/// The first `truncate` bytes, as text if they are text and that is allowed.
pub fn payload_to_json(body: &[u8], truncate: Option<usize>, as_text: bool) -> Value {
    let shown = &body[..truncate.unwrap_or(usize::MAX).min(body.len())];
    let (payload, encoding) = match str::from_utf8(shown) {
        Ok(text) if as_text => (text.to_owned(), "string"),
        _ => (BASE64_STANDARD.encode(shown), "base64"),
    };
    json!({ "payload": payload, "payload_encoding": encoding, "payload_bytes": body.len() })
}

/// Here RabbitMQ answers every refusal with 400, and quotes its AMQP code.
fn quoted(refusal: Refusal) -> ApiError {
    if refusal.code.closes_connection() {
        return refusal.into();
    }
    ApiError::bad_request(format!("{} {}", refusal.code as u16, refusal.reply_text()))
}

/// Publishes and waits for the confirm. Returns whether the message was routed.
async fn publish_confirmed(
    session: &mut Session,
    exchange: &str,
    routing_key: &str,
    properties: &[u8],
    body: &[u8],
) -> Result<bool, Refusal> {
    session.call(Method::ConfirmSelect { no_wait: false }).await?;
    session.send(
        Method::BasicPublish { exchange, routing_key, mandatory: true, immediate: false },
        Some((properties, body)),
    );
    let mut routed = true;
    loop {
        match session.method().await? {
            Method::BasicAck { .. } => return Ok(routed),
            Method::BasicReturn { .. } => routed = session.content().await.map(|_| false)?,
            _ => return Err(Refusal::precondition("Unable to publish message. Check queue limits.")),
        }
    }
}

pub fn may_publish(call: &Call, topology: &Topology) -> ApiResult<()> {
    let exchange = exchanges::find(call, topology).map_err(|_| ApiError::not_found("exchange_not_found"))?;
    topology.may_enter(&call.user.name, exchange.vhost)?;
    topology
        .check(&call.user.name, exchange.vhost, Access::Write, Resource::Exchange(&exchange.name))
        .map_err(quoted)
}

/// A tree of JSON takes some thirty times the room of its text, so only the payload's string may be large.
fn check_size(text: &[u8]) -> ApiResult<()> {
    #[derive(Deserialize)]
    struct Outline<'a> {
        #[serde(borrow)]
        payload: &'a RawValue,
    }
    let payload_bytes = || {
        let outline: Outline = serde_json::from_slice(without_mark(text)).ok()?;
        Some(outline.payload.get()).filter(|payload| payload.starts_with('"')).map(str::len)
    };
    if text.len() > BODY_BYTES && text.len() - payload_bytes().unwrap_or(0) > BODY_BYTES {
        return Err(ApiError::bad_request(format!(
            "the body must be JSON with at most {BODY_BYTES} bytes besides its 'payload'"
        )));
    }
    Ok(())
}

/// The routing key, the encoded properties and the body.
fn read_message(call: &Call) -> ApiResult<(String, Vec<u8>, Vec<u8>)> {
    check_size(&call.body)?;
    let fields = call.fields()?;
    let key = short_text(&fields, "routing_key")?.ok_or_else(|| key_missing("routing_key"))?;
    let properties = encode_properties(&fields.object("properties")?)?;
    let body = match (fields.required("payload")?, fields.required("payload_encoding")?) {
        (text, "string") => text.into(),
        (text, "base64") => {
            BASE64_STANDARD.decode(text).map_err(|_| ApiError::bad_request("'payload' is not base64"))?
        }
        _ => return Err(ApiError::bad_request("'payload_encoding' must be string or base64")),
    };
    Ok((key.into(), properties, body))
}

pub async fn publish(call: Arc<Call>) -> ApiResult<Reply> {
    let request = call.clone();
    let (key, properties, body) = off_thread(move || read_message(&request)).await?;
    let exchange = call.exchange_name("exchange");
    if let Some(cause) = call.state.control.readings().alarm() {
        return Err(ApiError::unavailable(format!("publishers are blocked: {cause}")));
    }
    let mut session = Session::open(&call, QueueId::default()).await?;
    let routed = publish_confirmed(&mut session, exchange, &key, &properties, &body).await.map_err(quoted)?;
    Ok(Reply::Json(json!({ "routed": routed })))
}

/// How all that was got is settled. `None` is a mere look, which must not count as a failed delivery.
fn settlement(fields: &Fields) -> ApiResult<Option<Method<'static>>> {
    let mode = fields.text("ackmode")?.ok_or_else(|| key_missing("ackmode"))?;
    match mode {
        "ack_requeue_false" => Ok(Some(Method::BasicAck { delivery_tag: 0, multiple: true })),
        "ack_requeue_true" => Ok(None),
        "reject_requeue_true" | "reject_requeue_false" => {
            Ok(Some(Method::BasicNack { delivery_tag: 0, multiple: true, requeue: mode.ends_with("true") }))
        }
        _ => Err(ApiError::bad_request(format!("'{mode}' is not an ackmode"))),
    }
}

pub async fn get(call: Arc<Call>) -> ApiResult<Reply> {
    let queue = queues::find(&call, &*call.state.control.topology().await).cloned();
    let queue = queue.map_err(|_| ApiError::not_found("queue_not_found"))?;
    let fields = call.fields()?;
    let count: u64 = fields.integer("count")?.ok_or_else(|| key_missing("count"))?;
    let (settlement, truncate) = (settlement(&fields)?, fields.integer("truncate")?);
    let as_text = match fields.required("encoding")? {
        encoding @ ("auto" | "base64") => encoding == "auto",
        _ => return Err(ApiError::bad_request("'encoding' must be auto or base64")),
    };
    let mut session = Session::open(&call, queue.id).await?;
    // Each is written at once, as a tree of JSON takes some thirty times the room of its text.
    let (columns, mut text, mut messages, mut bytes) = (Columns::of(&call), b"[".to_vec(), 0, 0);
    while messages < count.min(MAX_MESSAGES) && bytes.max(text.len()) < MAX_BYTES {
        let Some(got) = session.get(&queue.name).await.map_err(quoted)? else { break };
        let mut message = json!({
            "redelivered": got.redelivered,
            "exchange": String::from_utf8_lossy(got.exchange),
            "routing_key": String::from_utf8_lossy(got.routing_key),
            "message_count": got.message_count,
        });
        let (properties, body) = session.content().await?;
        bytes += properties.len() + body.len();
        message["properties"] = properties_to_json(&Properties::decode(&properties).map_err(Refusal::from)?);
        let message = columns.apply(merged(message, payload_to_json(&body, truncate, as_text)));
        text.extend((messages > 0).then_some(b','));
        serde_json::to_writer(&mut text, &message).expect("a Vec takes all JSON");
        messages += 1;
    }
    match settlement.filter(|_| messages > 0) {
        Some(settlement) => {
            session.send(settlement, None);
            session.close().await?;
        }
        None => session.hand_back().await,
    }
    text.push(b']');
    Ok(Reply::Raw(([(header::CONTENT_TYPE, "application/json")], text).into_response()))
}

pub async fn purge(call: Arc<Call>) -> ApiResult<Reply> {
    let queue = queues::find(&call, &*call.state.control.topology().await)?.clone();
    let mut session = Session::open(&call, queue.id).await?;
    session.call(Method::QueuePurge { queue: &queue.name, no_wait: false }).await?;
    DONE
}
