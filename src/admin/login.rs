//! Who is calling, and what their tags let them reach.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use axum::extract::ConnectInfo;
use axum::http::request::Parts;
use axum::http::{HeaderMap, HeaderValue, StatusCode, Uri, header};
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
pub async fn identify(state: &State, head: &Parts) -> ApiResult<Arc<User>> {
    let (name, password) = basic_credentials(&head.headers).ok_or_else(ApiError::no_login)?;
    log_in(state, &name, &password, head).await
}

/// Checks a password, slowly if the address has had many wrong ones.
pub async fn log_in(state: &State, name: &str, password: &[u8], head: &Parts) -> ApiResult<Arc<User>> {
    let address = address(head);
    let topology = state.control.topology().await;
    let user =
        topology.authenticate(name, password, is_local(head)).map(|name| topology.user(&name).cloned());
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

fn address(head: &Parts) -> IpAddr {
    let peer = head.extensions.get::<ConnectInfo<SocketAddr>>();
    peer.map_or(Ipv4Addr::UNSPECIFIED.into(), |peer| peer.0.ip().to_canonical())
}

/// Whether the caller is on this machine. The socket alone does not tell: a proxy here passes on anybody's
/// requests, and so does a browser here for a site that has pointed its own name at loopback.
pub fn is_local(head: &Parts) -> bool {
    let forwarding = ["forwarded", "via", "x-forwarded-for", "x-forwarded-host", "x-real-ip"];
    let mut names = [header::HOST, header::ORIGIN].into_iter().flat_map(|name| head.headers.get_all(name));
    address(head).is_loopback()
        && !forwarding.iter().any(|name| head.headers.contains_key(*name))
        && names.all(names_loopback)
}

fn names_loopback(value: &HeaderValue) -> bool {
    let Ok(uri) = Uri::try_from(value.as_bytes()) else { return false };
    let host = uri.host().unwrap_or("").trim_matches(['[', ']', '.']);
    match host.parse::<IpAddr>() {
        Ok(address) => address.to_canonical().is_loopback() || address.is_unspecified(),
        Err(_) => host.rsplit('.').next().is_some_and(|last| last.eq_ignore_ascii_case("localhost")),
    }
}

fn basic_credentials(headers: &HeaderMap) -> Option<(String, Vec<u8>)> {
    let (scheme, encoded) = headers.get(header::AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    let decoded =
        BASE64_STANDARD.decode(encoded.trim()).ok().filter(|_| scheme.eq_ignore_ascii_case("basic"))?;
    let colon = decoded.iter().position(|byte| *byte == b':')?;
    Some((str::from_utf8(&decoded[..colon]).ok()?.into(), decoded[colon + 1..].into()))
}

pub fn refuse_cross_site(headers: &HeaderMap) -> ApiResult<()> {
    if is_cross_site(headers) {
        return Err(ApiError::new(
            StatusCode::FORBIDDEN,
            "forbidden",
            "a page of another site made this request",
        ));
    }
    Ok(())
}

/// A browser sends remembered credentials with any site's form. Scripts send neither header, and a
/// browser's GET has no `Origin`.
fn is_cross_site(headers: &HeaderMap) -> bool {
    let text = |name: &str| headers.get(name).and_then(|value| value.to_str().ok());
    let Some(origin) = headers.get(header::ORIGIN) else {
        return matches!(text("sec-fetch-site"), Some("cross-site" | "same-site"));
    };
    let own = origin
        .to_str()
        .ok()
        .and_then(|origin| origin.split_once("://"))
        .is_some_and(|(_, host)| Some(host) == text("host"));
    !own && text("sec-fetch-site") != Some("same-origin")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_request_from_loopback_to_loopback_is_local() {
        let is_local = |peer: &str, name: &str, value: &str| {
            let peer = ConnectInfo(SocketAddr::new(peer.parse().unwrap(), 1));
            is_local(
                &axum::http::Request::get("/")
                    .extension(peer)
                    .header(name, value)
                    .body(())
                    .unwrap()
                    .into_parts()
                    .0,
            )
        };
        for host in ["localhost", "LocalHost.:15672", "shop.localhost", "127.0.0.2:1", "[::1]:1", "0.0.0.0:1"]
        {
            assert!(
                is_local("::ffff:127.0.0.1", "host", host) && !is_local("192.0.2.1", "host", host),
                "{host}"
            );
            assert!(is_local("::1", "origin", &format!("http://{host}")), "{host}");
        }
        for host in ["shop.test:15672", "localhost.shop.test", "127.0.0.1.shop.test", "192.0.2.1", "null", ""]
        {
            assert!(!is_local("127.0.0.1", "host", host) && !is_local("127.0.0.1", "origin", host), "{host}");
        }
        assert!(!is_local("127.0.0.1", "x-forwarded-for", "192.0.2.1"));
    }
}
