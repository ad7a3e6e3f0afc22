//! Who is calling, and what their tags let them reach.

use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;
use std::time::Duration;

use axum::http::{HeaderMap, header};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;

use super::State;
use super::error::{ApiError, ApiResult};
use crate::topology::{OWNER, Role, User, Vhost};

/// Who may call a route. All but `Public` need one of the management tags, and an administrator passes all.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Guard {
    Public,
    /// Has permissions in the path's vhost, if it names one.
    Member,
    /// The same, or has the `monitoring` tag.
    Observer,
    Monitoring,
    /// A member with the `policymaker` tag.
    Policymaker,
    Administrator,
}

impl Guard {
    pub fn check(self, user: &User, vhost: Option<&Vhost>) -> ApiResult<()> {
        let member = vhost.is_none_or(|vhost| is_member(user, vhost));
        let (allowed, reason) = match self {
            Self::Public => return Ok(()),
            _ if !user.has_role(Role::Management) => (false, "Not management user"),
            Self::Member => (member, "User not authorised to access virtual host"),
            Self::Observer => {
                (member || user.has_role(Role::Monitoring), "User not authorised to access virtual host")
            }
            Self::Monitoring => (user.has_role(Role::Monitoring), "Not monitor user"),
            Self::Policymaker => {
                (member && user.has_role(Role::Policymaker), "User not authorised to access object")
            }
            Self::Administrator => (user.has_role(Role::Administrator), "Not administrator user"),
        };
        if allowed { Ok(()) } else { Err(ApiError::not_authorised(reason)) }
    }
}

/// Whether the user may list what is in the vhost.
pub fn is_member(user: &User, vhost: &Vhost) -> bool {
    user.has_role(Role::Administrator) || vhost.permission(&user.name).is_some()
}

/// Whoever reaches the socket in the data folder.
pub fn owner() -> Arc<User> {
    Arc::new(User { name: OWNER.into(), tags: vec!["administrator".into()], ..User::default() })
}

/// Finds the user from a request's credentials.
pub async fn identify(state: &State, headers: &HeaderMap, address: Option<IpAddr>) -> ApiResult<Arc<User>> {
    let (name, password) = basic_credentials(headers).ok_or_else(ApiError::no_login)?;
    log_in(state, &name, &password, address).await
}

/// Checks a password, slowly if the address has had many wrong ones. An unknown address counts as remote.
pub async fn log_in(
    state: &State,
    name: &str,
    password: &[u8],
    address: Option<IpAddr>,
) -> ApiResult<Arc<User>> {
    let address = address.map_or(Ipv4Addr::UNSPECIFIED.into(), |address| address.to_canonical());
    let topology = state.control.topology().await;
    let user = topology
        .authenticate(name, password, address.is_loopback())
        .map(|name| topology.user(&name).cloned());
    drop(topology);
    match (state.logins.pause_ms(address, user.is_ok(), state.control.clock().now().clock_ms), &user) {
        (0, Ok(_)) => {}
        (0, Err(refusal)) => {
            tracing::warn!(peer = %address, cause = ?refusal.reply_text(), "refused an HTTP login")
        }
        (pause_ms, _) => tokio::time::sleep(Duration::from_millis(pause_ms)).await,
    }
    user.ok().flatten().ok_or_else(ApiError::no_login)
}

fn basic_credentials(headers: &HeaderMap) -> Option<(String, Vec<u8>)> {
    let (scheme, encoded) = headers.get(header::AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    let decoded =
        BASE64_STANDARD.decode(encoded.trim()).ok().filter(|_| scheme.eq_ignore_ascii_case("basic"))?;
    let colon = decoded.iter().position(|byte| *byte == b':')?;
    Some((str::from_utf8(&decoded[..colon]).ok()?.into(), decoded[colon + 1..].into()))
}
