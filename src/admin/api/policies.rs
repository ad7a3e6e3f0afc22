//! Policies and operator policies.

use serde_json::{Value, json};

use crate::admin::call::{Call, Reply};
use crate::admin::error::{ApiError, ApiResult};
use crate::admin::fields::Fields;
use crate::admin::json::{merged, table_to_json};
use crate::topology::{ApplyTo, Pattern, Planner, Policy, PolicyClass, Topology, VhostId};

/// Without its name and vhost.
pub fn content(policy: &Policy) -> Value {
    json!({
        "pattern": policy.pattern.as_str(),
        "apply-to": policy.apply_to.name(),
        "definition": table_to_json(policy.definition.as_table()),
        "priority": policy.priority,
    })
}

pub fn to_json(policy: &Policy, topology: &Topology) -> Value {
    merged(content(policy), json!({ "vhost": topology.vhost_name(policy.vhost), "name": policy.name }))
}

pub fn read(vhost: VhostId, class: PolicyClass, name: &str, fields: &Fields) -> ApiResult<Policy> {
    let apply_to = fields.text("apply-to")?.filter(|name| !name.is_empty()).unwrap_or("all");
    Ok(Policy {
        vhost,
        class,
        name: name.into(),
        pattern: Pattern::new(fields.required("pattern")?)?,
        apply_to: ApplyTo::from_name(apply_to).ok_or_else(|| {
            ApiError::bad_request(format!(
                "apply-to '{apply_to}' unrecognised; should be one of: 'queues', 'classic_queues', \
                 'quorum_queues', 'streams', 'exchanges', or 'all'"
            ))
        })?,
        priority: fields.integer("priority")?.unwrap_or(0),
        definition: fields.table("definition")?,
    })
}

pub fn list(call: &Call, topology: &Topology, class: PolicyClass) -> ApiResult<Reply> {
    let policies = call.vhosts(topology)?.into_iter().flat_map(|vhost| vhost.policies.all(class));
    Reply::list(policies.map(|policy| to_json(policy, topology)))
}

pub fn get(call: &Call, topology: &Topology, class: PolicyClass) -> ApiResult<Reply> {
    let policy = call.vhost(topology)?.policies.get(class, call.segment("name"));
    Reply::found(policy.map(|policy| to_json(policy, topology)))
}

pub fn put(call: &Call, planner: &mut Planner, class: PolicyClass) -> ApiResult<Reply> {
    let vhost = call.target_vhost(planner.topology())?;
    let existed = get(call, planner.topology(), class).is_ok();
    planner.put_policies(vec![read(vhost, class, call.segment("name"), &call.fields()?)?])?;
    Reply::stored(existed)
}

pub fn delete(call: &Call, planner: &mut Planner, class: PolicyClass) -> ApiResult<Reply> {
    let vhost = call.vhost(planner.topology())?.id;
    Reply::deleted(planner.delete_policy(vhost, class, call.segment("name")).is_ok())
}
