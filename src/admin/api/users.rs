//! Users and their limits.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::{Value, json};

use crate::admin::call::{Call, DONE, Reply};
use crate::admin::error::{ApiError, ApiResult};
use crate::admin::fields::{Fields, key_missing};
use crate::admin::json::without_nulls;
use crate::topology::{HashAlgorithm, PasswordHash, Planner, Role, Topology, User};

pub fn to_json(user: &User) -> Value {
    json!({
        "name": user.name,
        "password_hash": BASE64_STANDARD.encode(&user.password.bytes),
        "hashing_algorithm": user.password.algorithm.name(),
        "tags": user.tags,
        "limits": limits_json(user),
    })
}

fn limits_json(user: &User) -> Value {
    without_nulls(json!({ "max-connections": user.max_connections, "max-channels": user.max_channels }))
}

pub fn algorithm(fields: &Fields) -> ApiResult<HashAlgorithm> {
    match fields.text("hashing_algorithm")?.filter(|name| !name.is_empty()) {
        None => Ok(HashAlgorithm::default()),
        Some(name) => HashAlgorithm::from_name(name)
            .ok_or_else(|| ApiError::bad_request(format!("the password hash '{name}' is not supported"))),
    }
}

/// As in RabbitMQ, giving neither a password nor a hash clears the password.
pub fn store(planner: &mut Planner, name: &str, fields: &Fields) -> ApiResult<()> {
    let given = |field| Ok::<_, ApiError>(fields.text(field)?.filter(|text| !text.is_empty()));
    let algorithm = algorithm(fields)?;
    let password = match (given("password")?, given("password_hash")?) {
        (Some(_), Some(_)) => {
            return Err(ApiError::bad_request("both_password_and_password_hash_are_provided"));
        }
        (Some(password), None) => PasswordHash::new(algorithm, password),
        (None, hash) => {
            let bytes = BASE64_STANDARD.decode(hash.unwrap_or(""));
            PasswordHash {
                algorithm,
                bytes: bytes.map_err(|_| ApiError::bad_request("'password_hash' is not base64"))?,
            }
        }
    };
    let tags = fields.names("tags")?.ok_or_else(|| ApiError::bad_request("tags_not_present"))?;
    let old = planner.topology().user(name).cloned().unwrap_or_default();
    let [max_connections, max_channels] =
        fields.object("limits")?.limits(["max-connections", "max-channels"], "users")?;
    Ok(planner.put_user(User {
        name: name.into(),
        password,
        tags,
        max_connections: max_connections.unwrap_or(old.max_connections),
        max_channels: max_channels.unwrap_or(old.max_channels),
    })?)
}

pub fn list(_: &Call, topology: &Topology) -> ApiResult<Reply> {
    Reply::list(topology.users().map(|user| to_json(user)))
}

pub fn without_permissions(_: &Call, topology: &Topology) -> ApiResult<Reply> {
    let granted: foldhash::HashSet<_> =
        topology.vhosts().flat_map(|vhost| vhost.permissions()).map(|grant| &grant.user).collect();
    Reply::list(topology.users().filter(|user| !granted.contains(&user.name)).map(|user| to_json(user)))
}

pub fn get(call: &Call, topology: &Topology) -> ApiResult<Reply> {
    Reply::found(topology.user(call.segment("user")).map(|user| to_json(user)))
}

pub fn put(call: &Call, planner: &mut Planner) -> ApiResult<Reply> {
    let existed = planner.topology().user(call.segment("user")).is_some();
    store(planner, call.segment("user"), &call.fields()?)?;
    Reply::stored(existed)
}

pub fn delete(call: &Call, planner: &mut Planner) -> ApiResult<Reply> {
    Reply::deleted(planner.delete_user(call.segment("user")).is_ok())
}

pub fn bulk_delete(call: &Call, planner: &mut Planner) -> ApiResult<Reply> {
    for name in call.fields()?.names("users")?.ok_or_else(|| key_missing("users"))? {
        // One that is already gone is no obstacle.
        let _ = planner.delete_user(&name);
    }
    DONE
}

/// Monitoring users see everyone's, and others their own.
pub fn limits(call: &Call, topology: &Topology) -> ApiResult<Reply> {
    let shown = topology.users().filter(|user| {
        call.optional("user").is_none_or(|name| name == &*user.name)
            && (call.user.has_role(Role::Monitoring) || user.name == call.user.name)
            && user.max_connections.or(user.max_channels).is_some()
    });
    Reply::list(shown.map(|user| json!({ "user": user.name, "value": limits_json(user) })))
}

pub fn put_limit(call: &Call, planner: &mut Planner) -> ApiResult<Reply> {
    set_limit(call, planner, call.fields()?.limit("value")?.ok_or_else(|| key_missing("value"))?)
}

pub fn delete_limit(call: &Call, planner: &mut Planner) -> ApiResult<Reply> {
    set_limit(call, planner, None)
}

fn set_limit(call: &Call, planner: &mut Planner, limit: Option<u32>) -> ApiResult<Reply> {
    let mut user = User::clone(planner.topology().user(call.segment("user")).ok_or_else(ApiError::missing)?);
    match call.segment("limit") {
        "max-connections" => user.max_connections = limit,
        "max-channels" => user.max_channels = limit,
        other => return Err(ApiError::bad_request(format!("'{other}' is not a limit of users"))),
    }
    planner.put_user(user)?;
    DONE
}
