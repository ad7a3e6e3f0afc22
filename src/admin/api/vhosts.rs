//! Vhosts and their limits.

use std::sync::Arc;

use axum::http::StatusCode;
use serde_json::{Value, json};

use crate::admin::NODE;
use crate::admin::call::{Call, DONE, Reply};
use crate::admin::error::{ApiError, ApiResult};
use crate::admin::fields::{Fields, key_missing};
use crate::admin::json::{merged, without_nulls};
use crate::topology::{Planner, QueueKind, Topology, VhostDefinition, VhostDetails, VhostId};

pub fn to_json(vhost: &VhostDefinition, topology: &Topology) -> Value {
    let kind = vhost.default_queue_kind.unwrap_or(topology.defaults().queue_kind);
    let mut metadata =
        json!({ "description": vhost.description, "tags": vhost.tags, "default_queue_type": kind.name() });
    if vhost.protected_from_deletion {
        metadata["protected_from_deletion"] = true.into();
    }
    merged(json!({ "name": vhost.name, "metadata": metadata }), metadata)
}

/// `None` if it has no limits.
pub fn limits_json(vhost: &VhostDefinition) -> Option<Value> {
    let limits = json!({ "max-connections": vhost.max_connections, "max-queues": vhost.max_queues });
    vhost.max_connections.or(vhost.max_queues).map(|_| without_nulls(limits))
}

pub fn read_limits(limits: &Fields) -> ApiResult<VhostDetails> {
    let [max_connections, max_queues] = limits.limits(["max-connections", "max-queues"], "vhosts")?;
    Ok(VhostDetails { max_connections, max_queues, ..VhostDetails::default() })
}

/// `creator` gets all permissions in a new one. Exports have the details inside `metadata`, beside it, or both.
pub fn store(
    planner: &mut Planner,
    name: &str,
    fields: &Fields,
    creator: Option<&str>,
) -> ApiResult<VhostId> {
    if fields.flag("tracing")? == Some(true) {
        return Err(ApiError::bad_request("tracing is not supported"));
    }
    let metadata = fields.object("metadata")?;
    let text = |name| Ok::<_, ApiError>(fields.text(name)?.or(metadata.text(name)?));
    let kind = text("default_queue_type")?
        .or(text("defaultqueuetype")?)
        .filter(|kind| !matches!(*kind, "" | "undefined"));
    let unknown = |kind| ApiError::bad_request(format!("unsupported queue type '{kind}'"));
    let details = VhostDetails {
        description: text("description")?.map(String::from),
        tags: fields.names("tags")?.or(metadata.names("tags")?),
        default_queue_kind: kind
            .map(|kind| QueueKind::from_name(kind).ok_or_else(|| unknown(kind)))
            .transpose()?,
        protected_from_deletion: fields
            .flag("protected_from_deletion")?
            .or(metadata.flag("protected_from_deletion")?),
        ..read_limits(&fields.object("limits")?)?
    };
    let new = planner.topology().vhost(name).is_none();
    let id = planner.put_vhost(name, details)?;
    if let Some(creator) = creator.filter(|creator| new && planner.topology().user(creator).is_some()) {
        planner.put_permission(id, creator, [".*"; 3])?;
    }
    Ok(id)
}

pub async fn show(call: Arc<Call>) -> ApiResult<Reply> {
    let statistics = call.state.ledger.current(&call.state.shards).await?;
    let topology = call.state.control.topology().await;
    let mut shown = call.observed_vhosts(&topology)?.into_iter().map(|vhost| {
        let state = json!({ "tracing": false, "protected_from_deletion": vhost.protected_from_deletion, "cluster_state": { NODE: "running" } });
        merged(merged(to_json(vhost, &topology), state), statistics.vhost(vhost.id).to_json())
    });
    if call.optional("vhost").is_some() { Reply::found(shown.next()) } else { Reply::list(shown) }
}

pub fn put(call: &Call, planner: &mut Planner) -> ApiResult<Reply> {
    let existed = call.vhost(planner.topology()).is_ok();
    store(planner, call.segment("vhost"), &call.fields()?, Some(&call.user.name))?;
    Reply::stored(existed)
}

pub fn delete(call: &Call, planner: &mut Planner) -> ApiResult<Reply> {
    let deleted = planner.delete_vhost(call.vhost(planner.topology())?.id);
    deleted.map_err(|refusal| {
        ApiError::new(StatusCode::PRECONDITION_FAILED, "precondition_failed", refusal.text)
    })?;
    DONE
}

pub fn protect(call: &Call, planner: &mut Planner, protected: bool) -> ApiResult<Reply> {
    call.vhost(planner.topology())?;
    let details = VhostDetails { protected_from_deletion: Some(protected), ..VhostDetails::default() };
    planner.put_vhost(call.segment("vhost"), details)?;
    DONE
}

pub fn limits(call: &Call, topology: &Topology) -> ApiResult<Reply> {
    let vhosts = call.observed_vhosts(topology)?.into_iter();
    Reply::list(vhosts.filter_map(|vhost| Some(json!({ "vhost": vhost.name, "value": limits_json(vhost)? }))))
}

pub fn put_limit(call: &Call, planner: &mut Planner) -> ApiResult<Reply> {
    set_limit(call, planner, call.fields()?.get("value").ok_or_else(|| key_missing("value"))?.clone())
}

pub fn delete_limit(call: &Call, planner: &mut Planner) -> ApiResult<Reply> {
    set_limit(call, planner, json!(-1))
}

fn set_limit(call: &Call, planner: &mut Planner, value: Value) -> ApiResult<Reply> {
    call.target_vhost(planner.topology())?;
    let limits = Fields([(call.segment("limit").into(), value)].into_iter().collect());
    planner.put_vhost(call.segment("vhost"), read_limits(&limits)?)?;
    DONE
}
