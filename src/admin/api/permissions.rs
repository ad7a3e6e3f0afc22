//! Permissions and topic permissions.

use serde_json::{Value, json};

use crate::admin::call::{Call, Reply};
use crate::admin::error::{ApiError, ApiResult};
use crate::admin::fields::Fields;
use crate::topology::{Permission, Planner, TopicPermission, Topology, VhostId};

pub fn to_json(grant: &Permission, topology: &Topology) -> Value {
    json!({
        "user": grant.user,
        "vhost": topology.vhost_name(grant.vhost),
        "configure": grant.configure.as_str(),
        "write": grant.write.as_str(),
        "read": grant.read.as_str(),
    })
}

pub fn topic_to_json(grant: &TopicPermission, topology: &Topology) -> Value {
    json!({
        "user": grant.user,
        "vhost": topology.vhost_name(grant.vhost),
        "exchange": grant.exchange,
        "write": grant.write.as_str(),
        "read": grant.read.as_str(),
    })
}

pub fn store(planner: &mut Planner, vhost: VhostId, user: &str, fields: &Fields) -> ApiResult<()> {
    let patterns = [fields.required("configure")?, fields.required("write")?, fields.required("read")?];
    Ok(planner.put_permission(vhost, user, patterns)?)
}

pub fn store_topic(planner: &mut Planner, vhost: VhostId, user: &str, fields: &Fields) -> ApiResult<()> {
    let patterns = [fields.required("write")?, fields.required("read")?];
    Ok(planner.put_topic_permission(vhost, user, fields.required("exchange")?, patterns)?)
}

/// A test for the path's user, which passes everyone if the path names none.
fn user_filter<'a>(call: &'a Call, topology: &Topology) -> ApiResult<impl Fn(&str) -> bool + 'a> {
    match call.optional("user") {
        Some(name) if topology.user(name).is_none() => Err(ApiError::missing()),
        wanted => Ok(move |user: &str| wanted.is_none_or(|name| name == user)),
    }
}

fn target(call: &Call, topology: &Topology) -> ApiResult<VhostId> {
    let vhost = topology.user(call.segment("user")).and(call.vhost(topology).ok());
    vhost.map(|vhost| vhost.id).ok_or_else(|| ApiError::bad_request("vhost_or_user_not_found"))
}

pub fn list(call: &Call, topology: &Topology) -> ApiResult<Reply> {
    let wanted = user_filter(call, topology)?;
    let grants = call.vhosts(topology)?.into_iter().flat_map(|vhost| vhost.permissions());
    Reply::list(grants.filter(|grant| wanted(&grant.user)).map(|grant| to_json(grant, topology)))
}

pub fn get(call: &Call, topology: &Topology) -> ApiResult<Reply> {
    Reply::found(call.vhost(topology)?.permission(call.segment("user")).map(|grant| to_json(grant, topology)))
}

pub fn put(call: &Call, planner: &mut Planner) -> ApiResult<Reply> {
    let (vhost, user) = (target(call, planner.topology())?, call.segment("user"));
    let existed = planner.topology().may_enter(user, vhost).is_ok();
    store(planner, vhost, user, &call.fields()?)?;
    Reply::stored(existed)
}

pub fn delete(call: &Call, planner: &mut Planner) -> ApiResult<Reply> {
    Reply::deleted(planner.delete_permission(call.vhost(planner.topology())?.id, call.segment("user")))
}

fn topics(call: &Call, topology: &Topology) -> ApiResult<Vec<Value>> {
    let (wanted, exchange) = (user_filter(call, topology)?, call.optional("exchange"));
    let grants = call.vhosts(topology)?.into_iter().flat_map(|vhost| vhost.topic_permissions());
    let grants =
        grants.filter(|grant| wanted(&grant.user) && exchange.is_none_or(|name| name == &*grant.exchange));
    Ok(grants.map(|grant| topic_to_json(grant, topology)).collect())
}

pub fn list_topics(call: &Call, topology: &Topology) -> ApiResult<Reply> {
    Reply::list(topics(call, topology)?)
}

pub fn get_topics(call: &Call, topology: &Topology) -> ApiResult<Reply> {
    Reply::found(Some(topics(call, topology)?).filter(|grants| !grants.is_empty()).map(Value::Array))
}

pub fn put_topic(call: &Call, planner: &mut Planner) -> ApiResult<Reply> {
    let vhost = target(call, planner.topology())?;
    let existed = !topics(call, planner.topology())?.is_empty();
    store_topic(planner, vhost, call.segment("user"), &call.fields()?)?;
    Reply::stored(existed)
}

pub fn delete_topics(call: &Call, planner: &mut Planner) -> ApiResult<Reply> {
    let vhost = call.vhost(planner.topology())?.id;
    Reply::deleted(planner.delete_topic_permissions(vhost, call.segment("user"), call.optional("exchange")))
}
