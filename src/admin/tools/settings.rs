//! A queue's settings in force, where each comes from, and changes to its live arguments.

use std::sync::Arc;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::errands::{find_queue, run};
use super::strictly;
use crate::admin::call::{Call, Reply};
use crate::admin::error::{ApiError, ApiResult};
use crate::admin::fields::key_missing;
use crate::admin::json::{merged, table_to_json, value_to_json};
use crate::amqp::FieldTable;
use crate::message::QueueId;
use crate::queue::errand::{Action, Task};
use crate::topology::{Planner, QueueDefinition, Resource, Source, effective_arguments, live_arguments};

/// A change waits for what its new limit drops only while that keeps getting less.
const STALL: Duration = Duration::from_millis(500);
const LOOK_INTERVAL: Duration = Duration::from_millis(5);

pub async fn get(call: Arc<Call>) -> ApiResult<Reply> {
    let topology = call.state.control.topology().await;
    let queue = find_queue(&call, &topology, call.segment("queue"))?;
    let settings = to_json(&queue);
    drop(topology);
    with_backlog(&call, queue.id, settings).await
}

pub async fn patch(call: Arc<Call>) -> ApiResult<Reply> {
    let fields = strictly(call.fields()?, &["arguments", "dry_run"])?;
    let (changes, dry_run) = (fields.table("arguments")?, fields.flag("dry_run")? == Some(true));
    fields.get("arguments").ok_or_else(|| key_missing("arguments"))?;
    let caller = call.clone();
    let change = move |planner: &mut Planner| {
        if dry_run {
            // An error undoes the work, and carries its outcome.
            return planner.atomically(|planner| Err::<(), _>(set(&caller, &changes, planner))).unwrap_err();
        }
        let outcome = set(&caller, &changes, planner)?;
        let (user, vhost, queue) = (caller.user_name(), caller.segment("vhost"), caller.segment("queue"));
        tracing::info!(?user, ?vhost, ?queue, changes = %table_to_json(changes.as_table()), "set a queue's arguments");
        Ok::<_, ApiError>(outcome)
    };
    let (id, settings) = call.change(change).await?;
    if !dry_run {
        wait_for_limits(&call, id).await?;
    }
    with_backlog(&call, id, settings).await
}

fn set(call: &Call, changes: &FieldTable, planner: &mut Planner) -> ApiResult<(QueueId, Value)> {
    let (topology, name) = (planner.topology(), call.segment("queue"));
    let (vhost, current) = (call.target_vhost(topology)?, find_queue(call, topology, name));
    let steers_dead_letters = changes.iter().any(|(name, _)| name.starts_with(b"x-dead-letter-"));
    let exchange = [Some(changes), current.as_ref().ok().map(|queue| &queue.arguments)]
        .into_iter()
        .find_map(|arguments| arguments?.get("x-dead-letter-exchange"))
        .and_then(|exchange| exchange.as_str());
    topology.check_declare(
        &call.user.name,
        vhost,
        Resource::Queue(name),
        exchange.filter(|_| steers_dead_letters),
    )?;
    let id = current?.id;
    planner.set_queue_arguments(id, changes)?;
    Ok((id, to_json(&*find_queue(call, planner.topology(), name)?)))
}

fn to_json(queue: &QueueDefinition) -> Value {
    let (policies, changeable) = (&queue.policies, Vec::from_iter(live_arguments(queue.kind)));
    let settings = effective_arguments(queue.kind, &queue.arguments, policies).map(|setting| {
        let policy = match setting.source {
            Source::Argument => None,
            Source::Policy => policies.user.as_ref(),
            Source::OperatorPolicy => policies.operator.as_ref(),
        };
        json!({
            "name": setting.name,
            "value": value_to_json(setting.value),
            "source": setting.source.name(),
            "policy": policy.map(|policy| &policy.name),
            "changeable": changeable.contains(&setting.name),
        })
    });
    let arguments = table_to_json(queue.arguments.as_table());
    json!({ "arguments": arguments, "settings": Vec::from_iter(settings), "changeable": changeable })
}

async fn wait_for_limits(call: &Call, id: QueueId) -> ApiResult<()> {
    let (shards, mut least, mut since) = (&call.state.shards, u64::MAX, Instant::now());
    while since.elapsed() < STALL {
        match shards.ask(id.shard(shards.count()), move |engine| engine.queue(id)?.unshed()).await? {
            None => break,
            Some(left) if left < least => (least, since) = (left, Instant::now()),
            Some(_) => {}
        }
        tokio::time::sleep(LOOK_INTERVAL).await;
    }
    Ok(())
}

async fn with_backlog(call: &Call, id: QueueId, settings: Value) -> ApiResult<Reply> {
    let report = run(call, id, Task::new(Action::FindOldest), |_| {}).await?;
    let backlog = json!({ "messages_ready": report.total, "oldest_message_age_ms": report.oldest_age_ms });
    Ok(Reply::Json(merged(settings, backlog)))
}
