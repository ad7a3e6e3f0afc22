//! Runtime parameters, which are RabbitMQ's other view of vhost limits and operator policies, and global ones.

use serde_json::{Value, json};

use super::{policies, vhosts};
use crate::admin::call::{Call, DONE, Reply};
use crate::admin::error::{ApiError, ApiResult};
use crate::admin::fields::{Fields, key_missing};
use crate::admin::login::Guard;
use crate::topology::{CLUSTER_NAME, Planner, PolicyClass, Topology, Vhost, VhostDetails, VhostId};

pub const LIMITS: &str = "vhost-limits";
pub const OPERATOR_POLICY: &str = "operator_policy";

pub fn of(vhost: &Vhost) -> impl Iterator<Item = Value> {
    let parameter = |component: &str, name: &str, value| json!({ "vhost": vhost.name, "component": component, "name": name, "value": value });
    let policies = vhost.policies.all(PolicyClass::Operator).iter();
    (vhosts::limits_json(vhost).map(|limits| parameter(LIMITS, "limits", limits)).into_iter()).chain(
        policies.map(move |policy| parameter(OPERATOR_POLICY, &policy.name, policies::content(policy))),
    )
}

pub fn unsupported(component: &str) -> ApiError {
    ApiError::bad_request(format!("the component '{component}' is not supported"))
}

/// `value` replaces all of the vhost's limits.
pub fn store_limits(planner: &mut Planner, vhost: VhostId, value: &Fields) -> ApiResult<()> {
    let VhostDetails { max_connections, max_queues, .. } = vhosts::read_limits(value)?;
    let (max_connections, max_queues) = (Some(max_connections.flatten()), Some(max_queues.flatten()));
    let name = planner.topology().vhost_name(vhost).to_owned();
    planner.put_vhost(&name, VhostDetails { max_connections, max_queues, ..VhostDetails::default() })?;
    Ok(())
}

fn selected(call: &Call, topology: &Topology) -> ApiResult<Vec<Value>> {
    let fits =
        |parameter: &Value, field| call.optional(field).is_none_or(|wanted| parameter[field] == wanted);
    let all = call.vhosts(topology)?.into_iter().flat_map(of);
    Ok(all.filter(|parameter| fits(parameter, "component") && fits(parameter, "name")).collect())
}

pub fn list(call: &Call, topology: &Topology) -> ApiResult<Reply> {
    Reply::list(selected(call, topology)?)
}

pub fn get(call: &Call, topology: &Topology) -> ApiResult<Reply> {
    Reply::found(selected(call, topology)?.pop())
}

pub fn put(call: &Call, planner: &mut Planner) -> ApiResult<Reply> {
    let (vhost, value) = (call.target_vhost(planner.topology())?, call.fields()?.object("value")?);
    let existed = get(call, planner.topology()).is_ok();
    match call.segment("component") {
        LIMITS => store_limits(planner, vhost, &value)?,
        OPERATOR_POLICY => {
            planner.put_policies(vec![policies::read(
                vhost,
                PolicyClass::Operator,
                call.segment("name"),
                &value,
            )?])?;
        }
        other => return Err(unsupported(other)),
    }
    Reply::stored(existed)
}

pub fn delete(call: &Call, planner: &mut Planner) -> ApiResult<Reply> {
    get(call, planner.topology())?;
    if call.segment("component") == OPERATOR_POLICY {
        return policies::delete(call, planner, PolicyClass::Operator);
    }
    store_limits(planner, call.target_vhost(planner.topology())?, &Fields::default())?;
    DONE
}

pub fn globals(topology: &Topology) -> impl Iterator<Item = Value> {
    let parse = |text| serde_json::from_str::<Value>(text).unwrap_or_default();
    topology.parameters().iter().map(move |(name, text)| json!({ "name": name, "value": parse(text) }))
}

pub fn store_global(planner: &mut Planner, name: &str, fields: &Fields) -> ApiResult<()> {
    Ok(planner.put_parameter(name, &fields.get("value").ok_or_else(|| key_missing("value"))?.to_string())?)
}

pub fn list_global(_: &Call, topology: &Topology) -> ApiResult<Reply> {
    Reply::list(globals(topology))
}

pub fn get_global(call: &Call, topology: &Topology) -> ApiResult<Reply> {
    Reply::found(globals(topology).find(|parameter| parameter["name"] == call.segment("name")))
}

/// The cluster's name is guarded here as it is on its own route.
fn may_change_global(call: &Call) -> ApiResult<()> {
    if call.segment("name") == CLUSTER_NAME { Guard::Administrator.check(&call.user, None) } else { Ok(()) }
}

pub fn put_global(call: &Call, planner: &mut Planner) -> ApiResult<Reply> {
    may_change_global(call)?;
    let existed = planner.topology().parameters().contains_key(call.segment("name"));
    store_global(planner, call.segment("name"), &call.fields()?)?;
    Reply::stored(existed)
}

pub fn delete_global(call: &Call, planner: &mut Planner) -> ApiResult<Reply> {
    may_change_global(call)?;
    Reply::deleted(planner.delete_parameter(call.segment("name")))
}
