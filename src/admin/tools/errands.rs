//! Peek, replay and move, and the delays of an exchange: each request is one errand of the queue.

use std::sync::Arc;

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use memchr::memmem::Finder;
use serde_json::{Map, Value, json};
use tokio::sync::oneshot;

use super::strictly;
use crate::admin::api::messages::{payload_to_json, properties_to_json};
use crate::admin::call::{Call, Reply, off_thread};
use crate::admin::error::{ApiError, ApiResult};
use crate::admin::fields::Fields;
use crate::admin::json::merged;
use crate::admin::shards::PATIENCE;
use crate::amqp::{Properties, Refusal, ReplyCode};
use crate::message::{QueueId, View};
use crate::queue::errand::{Action, Cursor, Filter, Home, Report, Shown, Task};
use crate::topology::Access::{self, Read, Write};
use crate::topology::{QueueDefinition, QueueKind, Resource, Topology};

const SHOWN_MAX: u64 = 1000;
const FILTER_HEADERS_MAX: usize = 32;

type Source = Arc<QueueDefinition>;

pub async fn peek(call: Arc<Call>) -> ApiResult<Reply> {
    let fields = strictly(call.fields()?, &["offset", "count", "truncate", "filter", "cursor"])?;
    let queue = readable_queue(&call, &*call.state.control.topology().await)?;
    show(&call, queue, &fields).await
}

pub async fn replay(call: Arc<Call>) -> ApiResult<Reply> {
    let fields = strictly(call.fields()?, &["filter", "limit", "dry_run", "cursor"])?;
    let queue = queue_to_take_from(&call, &*call.state.control.topology().await)?;
    change(&call, queue, Action::Replay { user: call.user.name.clone() }, &fields).await
}

pub async fn move_messages(call: Arc<Call>) -> ApiResult<Reply> {
    let fields = strictly(call.fields()?, &["to", "filter", "limit", "dry_run", "cursor"])?;
    let topology = call.state.control.topology().await;
    let queue = queue_to_take_from(&call, &topology)?;
    topology.check(&call.user.name, queue.vhost, Write, Resource::Exchange(""))?;
    let target = find_queue(&call, &topology, fields.required("to")?)?;
    drop(topology);
    if queue.is_stored() && !target.is_stored() {
        return Err(ApiError::bad_request(format!(
            "queue '{}' is transient or exclusive, so the messages would no longer survive a restart",
            target.name
        )));
    }
    if target.id == queue.id {
        return Err(ApiError::bad_request("the messages are in that queue already"));
    }
    change(&call, queue, Action::Move(target.id), &fields).await
}

pub async fn list_delayed(call: Arc<Call>) -> ApiResult<Reply> {
    let fields = strictly(call.fields()?, &["message_id", "count", "truncate", "filter", "cursor"])?;
    let queue = delay_queue(&call, &*call.state.control.topology().await, &[Read])?;
    show(&call, queue, &fields).await
}

pub async fn cancel_delayed(call: Arc<Call>) -> ApiResult<Reply> {
    end_delays(&call, Action::Cancel).await
}

pub async fn release_delayed(call: Arc<Call>) -> ApiResult<Reply> {
    end_delays(&call, Action::Release).await
}

async fn end_delays(call: &Call, action: Action) -> ApiResult<Reply> {
    let fields = strictly(call.fields()?, &["message_id", "all", "filter", "limit", "dry_run", "cursor"])?;
    let queue = delay_queue(call, &*call.state.control.topology().await, &[Read, Write])?;
    // An application whose id is null by mistake must not cancel everything.
    if fields.get("message_id").is_some() == (fields.flag("all")? == Some(true)) {
        return Err(ApiError::bad_request("give either 'message_id' or 'all': true"));
    }
    change(call, queue, action, &fields).await
}

pub(super) fn find_queue(call: &Call, topology: &Topology, name: &str) -> ApiResult<Source> {
    let vhost = call.target_vhost(topology)?;
    let missing = || ApiError::not_found(topology.describe("no queue", vhost, name));
    topology.queue(vhost, name).cloned().ok_or_else(missing)
}

fn readable_queue(call: &Call, topology: &Topology) -> ApiResult<Source> {
    let name = call.segment("queue");
    topology.check(&call.user.name, call.target_vhost(topology)?, Read, Resource::Queue(name))?;
    let queue = find_queue(call, topology, name)?;
    if queue.owner.is_some() {
        return Err(unfit(&queue, topology, "is exclusive to a connection"));
    }
    Ok(queue)
}

fn queue_to_take_from(call: &Call, topology: &Topology) -> ApiResult<Source> {
    let queue = readable_queue(call, topology)?;
    if queue.kind == QueueKind::Stream {
        return Err(unfit(&queue, topology, "is a stream, which only its retention takes messages from"));
    }
    Ok(queue)
}

fn unfit(queue: &QueueDefinition, topology: &Topology, why: &str) -> ApiError {
    ApiError::bad_request(format!("{} {why}", topology.describe_queue(queue)))
}

fn delay_queue(call: &Call, topology: &Topology, needs: &[Access]) -> ApiResult<Source> {
    let (vhost, name) = (call.target_vhost(topology)?, call.exchange_name("exchange"));
    for &access in needs {
        topology.check(&call.user.name, vhost, access, Resource::Exchange(name))?;
    }
    let queue = topology.find_exchange(vhost, name)?.delay_queue.and_then(|id| topology.queue_by_id(id));
    let exchange = || topology.describe("exchange", vhost, name);
    queue
        .cloned()
        .ok_or_else(|| ApiError::bad_request(format!("{} is not of type x-delayed-message", exchange())))
}

fn filter(fields: &Fields) -> ApiResult<Filter> {
    let parts = strictly(fields.object("filter")?, &["headers", "routing_key", "message_id", "body"])?;
    let (Fields(headers), id, same_id) =
        (parts.object("headers")?, fields.text("message_id")?, parts.text("message_id")?);
    if headers.len() > FILTER_HEADERS_MAX {
        return Err(ApiError::bad_request(format!("a filter may name at most {FILTER_HEADERS_MAX} headers")));
    }
    if id.zip(same_id).is_some_and(|(id, same_id)| id != same_id) {
        return Err(ApiError::bad_request("the filter names another 'message_id'"));
    }
    let header = |(name, value)| match value {
        Value::Null => Ok((name, None)),
        Value::String(text) => Ok((name, Some(text))),
        Value::Bool(_) | Value::Number(_) => Ok((name, Some(value.to_string()))),
        _ => {
            Err(ApiError::bad_request(format!("the filter's header '{name}' must be a plain value or null")))
        }
    };
    Ok(Filter {
        headers: headers.into_iter().map(header).collect::<ApiResult<_>>()?,
        routing_key: parts.text("routing_key")?.map(String::from),
        message_id: id.or(same_id).map(String::from),
        body: parts.text("body")?.map(|text| Finder::new(text).into_owned()),
    })
}

fn task(action: Action, queue: QueueId, fields: &Fields) -> ApiResult<Task> {
    let decode = |text| {
        let cursor =
            BASE64_URL_SAFE_NO_PAD.decode(text).ok().and_then(|bytes| postcard::from_bytes(&bytes).ok());
        let foreign =
            || ApiError::bad_request("the cursor is not one of this queue's; start again without it");
        cursor.filter(|cursor: &Cursor| cursor.is_of(queue)).ok_or_else(foreign)
    };
    let cursor = fields.text("cursor")?.map(decode).transpose()?;
    Ok(Task { filter: filter(fields)?, cursor, ..Task::new(action) })
}

/// What every reply says of how far the work has come.
fn position(report: &Report) -> Value {
    let encode =
        |cursor| BASE64_URL_SAFE_NO_PAD.encode(postcard::to_vec(cursor).expect("it is plain numbers"));
    json!({ "examined": report.examined, "total": report.total, "cursor": report.cursor.as_ref().map(encode) })
}

/// The errand runs to its end, and `witness` sees that, even if the caller has gone.
pub(super) async fn run(
    call: &Call,
    queue: QueueId,
    task: Task,
    witness: impl FnOnce(&Report) + Send + 'static,
) -> ApiResult<Report> {
    let ((sender, receiver), shards) = (oneshot::channel(), &call.state.shards);
    let callback = move |report| {
        witness(&report);
        let _ = sender.send(report);
    };
    shards.tell(queue.shard(shards.count()), move |engine| {
        engine.start_errand(queue, task, Box::new(callback))
    });
    let late = |_| ApiError::unavailable("the disk has not kept up; this step goes on when it does");
    let report = tokio::time::timeout(PATIENCE, receiver).await.map_err(late)?;
    match report.map_err(|_| ApiError::not_found("the queue has been deleted, or the broker is stopping"))? {
        // A refusal of the queue's own is news of the work. Any other is the request's failure, if nothing was done.
        Report { count: 0, stopped: Some(refusal), .. } if refusal.code != ReplyCode::PreconditionFailed => {
            Err(refusal.into())
        }
        report => Ok(report),
    }
}

async fn show(call: &Call, queue: Source, fields: &Fields) -> ApiResult<Reply> {
    let action = Action::Show { truncate: fields.integer("truncate")?.unwrap_or(1 << 16) };
    let mut task = Task { limit: fields.integer("count")?.unwrap_or(10), ..task(action, queue.id, fields)? };
    if task.limit > SHOWN_MAX {
        return Err(ApiError::bad_request(format!(
            "'count' may be at most {SHOWN_MAX}; the cursor gives more"
        )));
    }
    task.offset = fields.integer("offset")?.filter(|_| task.cursor.is_none()).unwrap_or(0);
    let report = run(call, queue.id, task, |_| {}).await?;
    off_thread(move || {
        let mut reply = position(&report);
        reply["messages"] = report.shown.iter().map(shown_to_json).collect();
        Ok(Reply::Json(reply))
    })
    .await
}

fn shown_to_json(shown: &Shown) -> Value {
    let view = View::of(&shown.flat);
    let properties = Properties::decode_trusted(view.properties);
    let origin = properties.headers.and_then(Home::of).map(|home| match home.queue {
        Some(queue) => json!({ "queue": queue }),
        None => json!({ "exchange": home.exchange, "routing_key": home.key }),
    });
    let mut properties = properties_to_json(&properties);
    // No reader of the queue may learn who else has a copy.
    properties.pointer_mut("/headers").and_then(Value::as_object_mut).map(|headers| headers.remove("BCC"));
    let truncated = view.body.len() < shown.body_bytes;
    // Text that is cut in the middle of a character is still text.
    let cut = str::from_utf8(view.body).err().filter(|error| truncated && error.error_len().is_none());
    let fields = json!({
        "index": shown.index,
        "exchange": String::from_utf8_lossy(view.exchange),
        "routing_key": String::from_utf8_lossy(view.key),
        "redelivered": shown.redelivered,
        "delivery_count": shown.returns,
        "properties": properties,
        "payload_bytes": shown.body_bytes,
        "truncated": truncated,
        "enqueued_at": shown.enqueued_at_ms,
        "age_ms": shown.age_ms,
        "due_at": shown.due_at_ms,
        "origin": origin,
    });
    merged(payload_to_json(view.body, cut.map(|error| error.valid_up_to()), true), fields)
}

async fn change(call: &Call, queue: Source, action: Action, fields: &Fields) -> ApiResult<Reply> {
    let done = match action {
        Action::Cancel => "cancelled delayed messages",
        Action::Release => "released delayed messages",
        Action::Replay { .. } => "replayed messages",
        _ => "moved messages",
    };
    let (limit, dry_run) =
        (fields.integer("limit")?.unwrap_or(u64::MAX), fields.flag("dry_run")? == Some(true));
    let task = Task { limit, dry_run, ..task(action, queue.id, fields)? };
    let (user, vhost, id) = (call.user_name().to_owned(), call.segment("vhost").to_owned(), queue.id);
    let (to, message_id) = (fields.text("to")?.map(String::from), task.filter.message_id.clone());
    let log = move |report: &Report| {
        if report.count > 0 && !dry_run {
            let (to, message_id) = (to.map(tracing::field::debug), message_id.map(tracing::field::debug));
            tracing::info!(?user, ?vhost, from = ?queue.name, to, message_id, count = report.count, "{done}");
        }
    };
    let report = run(call, id, task, log).await?;
    let topology = call.state.control.topology().await;
    let mut targets = Map::new();
    for (&id, &count) in report.targets.iter().filter(|&(_, &count)| count > 0) {
        targets.extend(topology.queue_by_id(id).map(|queue| (queue.name.to_string(), count.into())));
    }
    let stopped = report.stopped.as_ref().map(|Refusal { text, .. }| text);
    let outcome =
        json!({ "count": report.count, "targets": targets, "stayed": report.stayed, "stopped": stopped });
    Ok(Reply::Json(merged(position(&report), outcome)))
}
