//! Who has signed in. Sessions live in memory, so a restart ends them.

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use axum::http::header;
use axum::http::request::Parts;
use axum::http::uri::Authority;
use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use foldhash::HashMap;
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use crate::topology::{PasswordHash, Role, Topology, User};

const IDLE_LIMIT: Duration = Duration::from_secs(8 * 3600);
const AGE_LIMIT: Duration = Duration::from_secs(7 * 24 * 3600);
/// One more ends the one that was used longest ago.
const SESSIONS_PER_USER: usize = 200;

/// What a request says about its browser.
#[derive(Clone, Copy)]
pub struct Visitor<'a>(pub &'a Parts);

impl<'a> Visitor<'a> {
    pub fn header(self, name: &str) -> &'a str {
        self.0.headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or("")
    }

    pub fn knows(self, token: &str) -> bool {
        self.header("x-csrf-token").as_bytes().ct_eq(token.as_bytes()).into()
    }

    pub fn theme(self) -> &'static str {
        ["light", "dark"]
            .into_iter()
            .find(|theme| self.cookie("leveret-theme") == Some(theme))
            .unwrap_or("system")
    }

    fn is_local(self) -> bool {
        crate::admin::login::is_local(self.0)
    }

    fn cookie(self, name: &str) -> Option<&'a str> {
        // Other programs on this host may set cookies that are not text.
        let lines = self.0.headers.get_all(header::COOKIE).into_iter();
        let pairs = lines.flat_map(|line| line.as_bytes().split(|byte| *byte == b';'));
        pairs
            .filter_map(|pair| str::from_utf8(pair).ok())
            .find_map(|pair| pair.trim().strip_prefix(name)?.strip_prefix('='))
    }

    /// Browsers share cookies between the ports of a host, and each port may be another broker.
    fn cookie_name(self) -> String {
        let port = self.header("host").parse::<Authority>().ok().and_then(|host| host.port_u16());
        port.map_or("leveret-session".into(), |port| format!("leveret-session-{port}"))
    }

    fn key(self) -> Option<Key> {
        self.cookie(&self.cookie_name()).map(key_of)
    }

    fn set_cookie(self, value: &str, age: Duration) -> String {
        // The origin is right also behind a proxy that ends TLS.
        let secure = if self.header("origin").starts_with("https:") { "; Secure" } else { "" };
        format!("{}={value}; Max-Age={}; HttpOnly; SameSite=Lax{secure}", self.cookie_name(), age.as_secs())
    }
}

/// The cookie's hash, so that the time of a look-up tells nothing of any cookie.
type Key = [u8; 32];

fn key_of(cookie: &str) -> Key {
    Sha256::digest(cookie).into()
}

fn secret() -> String {
    let mut bytes = [0; 32];
    getrandom::fill(&mut bytes).expect("the kernel has random numbers");
    BASE64_URL_SAFE_NO_PAD.encode(bytes)
}

struct Session {
    user: Arc<str>,
    /// A new password ends the session.
    password: PasswordHash,
    token: String,
    /// Its user may be one who can sign in only from this machine.
    is_local: bool,
    begun: Instant,
    used: Instant,
}

impl Session {
    fn is_live(&self, now: Instant) -> bool {
        now - self.used < IDLE_LIMIT && now - self.begun < AGE_LIMIT
    }
}

#[derive(Default)]
pub struct Sessions(Mutex<HashMap<Key, Session>>);

impl Sessions {
    fn lock(&self) -> MutexGuard<'_, HashMap<Key, Session>> {
        self.0.lock().expect("nothing panics while it holds the sessions")
    }

    /// Returns the `Set-Cookie` value.
    pub(super) fn begin(&self, user: &User, visitor: Visitor) -> String {
        let (mut sessions, now, cookie) = (self.lock(), Instant::now(), secret());
        sessions.retain(|_, session| session.is_live(now));
        let own = sessions.iter().filter(|(_, session)| session.user == user.name);
        let own: Vec<_> = own.map(|(key, session)| (session.used, *key)).collect();
        if let Some((_, oldest)) = own.iter().min().filter(|_| own.len() >= SESSIONS_PER_USER) {
            sessions.remove(oldest);
        }
        let (user, password, is_local) = (user.name.clone(), user.password.clone(), visitor.is_local());
        sessions.insert(
            key_of(&cookie),
            Session { user, password, token: secret(), is_local, begun: now, used: now },
        );
        visitor.set_cookie(&cookie, AGE_LIMIT)
    }

    /// The user with today's tags, and the token that the session's forms must send.
    pub(super) fn resume(
        &self,
        visitor: Visitor,
        topology: &Topology,
        now: Instant,
    ) -> Option<(Arc<User>, String)> {
        let mut sessions = self.lock();
        let session = sessions.get_mut(&visitor.key()?)?;
        let user = topology.user(&session.user)?;
        let is_valid = session.is_live(now)
            && user.password == session.password
            && user.has_role(Role::Management)
            && (visitor.is_local() || !session.is_local);
        is_valid.then(|| {
            session.used = now;
            (user.clone(), session.token.clone())
        })
    }

    /// Returns the `Set-Cookie` value.
    pub(super) fn end(&self, visitor: Visitor) -> String {
        if let Some(key) = visitor.key() {
            self.lock().remove(&key);
        }
        visitor.set_cookie("", Duration::ZERO)
    }
}

#[cfg(test)]
mod tests {
    use std::net::SocketAddr;

    use axum::extract::ConnectInfo;

    use super::*;
    use crate::topology::Change;

    fn request(address: &str, set_cookie: &str) -> Parts {
        let cookies = format!("other=\u{e9}; {}", set_cookie.split(';').next().unwrap());
        let request = axum::http::Request::builder()
            .header("host", "localhost:15672")
            .header("origin", "https://localhost:15672")
            .header("cookie", cookies.as_bytes())
            .extension(ConnectInfo(SocketAddr::new(address.parse().unwrap(), 1)));
        request.body(()).unwrap().into_parts().0
    }

    #[test]
    fn a_session_ends_with_time_and_does_not_leave_loopback() {
        let user = Arc::new(User { name: "ann".into(), tags: vec!["management".into()], ..User::default() });
        let (sessions, mut topology) = (Sessions::default(), Topology::default());
        topology.apply(&Change::PutUser(user.clone()));
        let begin = || sessions.begin(&user, Visitor(&request("127.0.0.1", "")));
        let resumes = |cookie: &str, address, later| {
            sessions.resume(Visitor(&request(address, cookie)), &topology, Instant::now() + later).is_some()
        };
        let cookie = begin();
        assert!(
            cookie.starts_with("leveret-session-15672=")
                && cookie.ends_with("HttpOnly; SameSite=Lax; Secure")
        );
        assert!(!resumes(&cookie, "192.0.2.1", Duration::ZERO) && !resumes(&cookie, "::1", IDLE_LIMIT));
        let steps = (0..).take_while(|step| resumes(&cookie, "::1", IDLE_LIMIT / 2 * *step)).count();
        assert_eq!(IDLE_LIMIT / 2 * steps as u32, AGE_LIMIT);
        (0..2 * SESSIONS_PER_USER).for_each(|_| drop(begin()));
        assert_eq!(sessions.lock().len(), SESSIONS_PER_USER);
    }
}
