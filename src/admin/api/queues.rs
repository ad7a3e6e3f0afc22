//! Queues.

use std::sync::Arc;

use serde_json::{Map, Value, json};

use super::connections;
use crate::admin::NODE;
use crate::admin::call::{Call, DONE, Reply};
use crate::admin::error::{ApiError, ApiResult};
use crate::admin::fields::Fields;
use crate::admin::figures::{Figure, Reading};
use crate::admin::json::{merged, table_to_json, value_to_json, without_nulls};
use crate::admin::listing::{Key, Row};
use crate::admin::session::Session;
use crate::admin::statistics::Statistics;
use crate::amqp::{FieldTable, Method};
use crate::queue::Loss;
use crate::topology::{
    DeliveryLimit, Planner, Policy, QUORUM_DELIVERY_LIMIT, QueueDefinition, QueueKind, Request, Topology,
    Vhost, VhostId, effective_arguments, strip_line_breaks,
};

/// As definitions have it. RabbitMQ writes the type among the arguments.
pub fn to_json(queue: &QueueDefinition, vhost: &str) -> Value {
    let arguments =
        merged(table_to_json(queue.arguments.as_table()), json!({ "x-queue-type": queue.kind.name() }));
    json!({
        "name": queue.name,
        "vhost": vhost,
        "durable": queue.durable,
        "auto_delete": queue.auto_delete,
        "arguments": arguments,
    })
}

pub fn declaration(vhost: VhostId, name: &str, fields: &Fields) -> ApiResult<Request> {
    let mut arguments = fields.table("arguments")?;
    // Some clients, and exports of 3.x, give the type beside the arguments.
    if let Some(kind) =
        fields.text("type")?.filter(|kind| !kind.is_empty() && arguments.get("x-queue-type").is_none())
    {
        arguments.insert("x-queue-type", kind.into());
    }
    let (durable, auto_delete) =
        (fields.flag("durable")?.unwrap_or(false), fields.flag("auto_delete")?.unwrap_or(false));
    Ok(Request::DeclareQueue {
        vhost,
        name: name.into(),
        durable,
        auto_delete,
        exclusive: false,
        connection: None,
        arguments,
    })
}

fn delivery_limit(queue: &QueueDefinition) -> Value {
    match (queue.settings.delivery_limit, queue.kind) {
        (DeliveryLimit::Limit(limit), _) => limit.into(),
        (DeliveryLimit::Unset, QueueKind::Quorum) if queue.settings.dead_letter.is_some() => {
            QUORUM_DELIVERY_LIMIT.into()
        }
        (DeliveryLimit::Unlimited, _) | (_, QueueKind::Quorum) => "unlimited".into(),
        _ => Value::Null,
    }
}

fn policy_key(policy: &Option<Arc<Policy>>) -> Key<'_> {
    policy.as_ref().map_or(Key::Absent, |policy| Key::Text((&*policy.name).into()))
}

pub struct QueueRow {
    pub definition: Arc<QueueDefinition>,
    vhost: Arc<str>,
    pub reading: Reading,
}

impl QueueRow {
    pub fn all<'a>(
        vhost: &'a Vhost,
        topology: &'a Topology,
        statistics: &'a Statistics,
    ) -> impl Iterator<Item = Self> {
        topology.queues_in(vhost).map(move |queue| Self {
            definition: queue.clone(),
            vhost: vhost.name.clone(),
            reading: statistics.queue(queue.id),
        })
    }

    /// What is in force, where each value comes from, and what was dropped.
    fn details(&self) -> Value {
        let (queue, policies) = (&self.definition, &self.definition.policies);
        let effective = effective_arguments(queue.kind, &queue.arguments, policies).map(|setting| {
            (setting.name, json!({ "value": value_to_json(setting.value), "source": setting.source.name() }))
        });
        json!({
            "effective_arguments": effective.collect::<Value>(),
            "messages_dropped": Loss::ALL.map(|reason| (reason.name(), self.reading.dropped(reason))).into_iter().collect::<Value>(),
            "incoming": [],
            "deliveries": [],
        })
    }
}

impl Row for QueueRow {
    fn vhost(&self) -> &str {
        &self.vhost
    }

    fn name(&self) -> &str {
        &self.definition.name
    }

    fn quick_key(&self, field: &str) -> Option<Key<'_>> {
        let flag = |is_set: bool| Some(Key::Number(is_set.into()));
        let sum = |figures: &[Figure]| {
            Some(Key::Number(figures.iter().map(|figure| self.reading.count(*figure) as f64).sum()))
        };
        match field {
            "type" => Some(Key::Text(self.definition.kind.name().into())),
            "policy" => Some(policy_key(&self.definition.policies.user)),
            "operator_policy" => Some(policy_key(&self.definition.policies.operator)),
            "state" | "node" => Some(Key::Absent),
            "durable" => flag(self.definition.durable),
            "auto_delete" => flag(self.definition.auto_delete),
            "exclusive" => flag(self.definition.owner.is_some()),
            "consumers" => sum(&[Figure::Consumers]),
            "message_bytes" => sum(&[Figure::ReadyBytes, Figure::UnacknowledgedBytes]),
            "message_bytes_ready" => sum(&[Figure::ReadyBytes]),
            "message_bytes_unacknowledged" => sum(&[Figure::UnacknowledgedBytes]),
            _ => self.reading.number(field).map(Key::Number),
        }
    }

    fn to_json(&self) -> Value {
        let (queue, policies, none) = (&self.definition, &self.definition.policies, FieldTable::new());
        let count = |figure| self.reading.count(figure);
        let from_policies = effective_arguments(queue.kind, &none, policies)
            .map(|setting| (setting.name.trim_start_matches("x-").to_owned(), value_to_json(setting.value)));
        let state = without_nulls(json!({
            "type": queue.kind.name(),
            "exclusive": queue.owner.is_some(),
            "node": NODE,
            "state": "running",
            "policy": policies.user.as_ref().map(|policy| &policy.name),
            "operator_policy": policies.operator.as_ref().map(|policy| &policy.name),
            "effective_policy_definition": from_policies.collect::<Map<_, _>>(),
            "delivery_limit": delivery_limit(queue),
            "consumers": count(Figure::Consumers),
            "message_bytes": count(Figure::ReadyBytes) + count(Figure::UnacknowledgedBytes),
            "message_bytes_ready": count(Figure::ReadyBytes),
            "message_bytes_unacknowledged": count(Figure::UnacknowledgedBytes),
            "messages_delayed": count(Figure::Paused),
            "messages_dlx": count(Figure::Departing),
        }));
        merged(merged(to_json(queue, self.vhost()), state), self.reading.to_json())
    }
}

pub fn find<'a>(call: &Call, topology: &'a Topology) -> ApiResult<&'a Arc<QueueDefinition>> {
    topology.queue(call.vhost(topology)?.id, call.segment("queue")).ok_or_else(ApiError::missing)
}

pub async fn list(call: Arc<Call>) -> ApiResult<Reply> {
    let statistics = call.state.ledger.current(&call.state.shards).await?;
    let topology = call.state.control.topology().await;
    Reply::list(
        call.vhosts(&topology)?.into_iter().flat_map(|vhost| QueueRow::all(vhost, &topology, &statistics)),
    )
}

pub async fn get(call: Arc<Call>) -> ApiResult<Reply> {
    let row = {
        let statistics = call.state.ledger.current(&call.state.shards).await?;
        let topology = call.state.control.topology().await;
        let (vhost, definition) = (call.vhost(&topology)?, find(&call, &topology)?.clone());
        let vhost = vhost.name.clone();
        QueueRow { reading: statistics.queue(definition.id), definition, vhost }
    };
    let users = connections::users_of_queue(&call, &row.definition).await?;
    Ok(Reply::Json(merged(
        merged(row.to_json(), row.details()),
        merged(users, json!({ "shard": row.definition.id.shard(call.state.shards.count()) })),
    )))
}

pub fn put(call: &Call, planner: &mut Planner) -> ApiResult<Reply> {
    let vhost = call.target_vhost(planner.topology())?;
    if strip_line_breaks(call.segment("queue")).is_empty() {
        return Err(ApiError::bad_request("a queue needs a name"));
    }
    let existed = find(call, planner.topology()).is_ok();
    call.perform(planner, &declaration(vhost, call.segment("queue"), &call.fields()?)?)?;
    Reply::stored(existed)
}

pub async fn delete(call: Arc<Call>) -> ApiResult<Reply> {
    let queue = find(&call, &*call.state.control.topology().await)?.clone();
    let mut session = Session::open(&call, queue.id).await?;
    let (if_unused, if_empty) = (call.strict_flag("if-unused")?, call.strict_flag("if-empty")?);
    session.call(Method::QueueDelete { queue: &queue.name, if_unused, if_empty, no_wait: false }).await?;
    DONE
}
