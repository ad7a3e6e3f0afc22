//! Logins, and the permission checks of each operation.

use std::sync::Arc;

use super::exchange_arguments::ALTERNATE;
use super::values::text;
use super::{
    BindingRequest, PasswordHash, Request, TopicPermission, Topology, VhostId, spell_exchange,
    strip_line_breaks,
};
use crate::amqp::{Refusal, ReplyCode};

/// Stands for the name of a server-named queue, which is chosen only after the check.
const SERVER_NAME: &str = "amq.gen-JzTY20BRgKO-HjmUJj0wLg";

/// Stands for the owner of the data folder, who passes every permission check. No user can have this name.
pub const OWNER: &str = "\0owner";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    Configure,
    Write,
    Read,
}

impl Access {
    fn name(self) -> &'static str {
        match self {
            Self::Configure => "configure",
            Self::Write => "write",
            Self::Read => "read",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Resource<'a> {
    Queue(&'a str),
    Exchange(&'a str),
}

impl Topology {
    /// The refusal's text is for the log, not for the client.
    pub fn authenticate(&self, user: &str, password: &[u8], loopback: bool) -> Result<Arc<str>, Refusal> {
        // An unknown user costs a hash too, so that timing does not reveal who exists.
        let nothing = PasswordHash::default();
        if !self.user(user).map_or(&nothing, |user| &user.password).matches(password) {
            return Err(invalid_credentials(user));
        }
        self.authenticate_external(user, loopback)
    }

    /// For a user whose identity is proven by other means, such as a certificate.
    pub fn authenticate_external(&self, user: &str, loopback: bool) -> Result<Arc<str>, Refusal> {
        let found = self.user(user).ok_or_else(|| invalid_credentials(user))?;
        if !loopback && (user == "guest" || self.defaults().loopback_users.iter().any(|name| name == user)) {
            return Err(Refusal::access(format!("user '{user}' can only connect via localhost")));
        }
        Ok(found.name.clone())
    }

    pub fn may_enter(&self, user: &str, vhost: VhostId) -> Result<(), Refusal> {
        if self.vhost_by_id(vhost).is_some_and(|vhost| user == OWNER || vhost.permissions.contains_key(user))
        {
            return Ok(());
        }
        let text = format!("access to vhost '{}' refused for user '{user}'", self.vhost_name(vhost));
        Err(Refusal::new(ReplyCode::NotAllowed, text))
    }

    pub fn may_impersonate(&self, user: &str) -> bool {
        user == OWNER || self.user(user).is_some_and(|user| user.has_tag("impersonator"))
    }

    pub fn check(
        &self,
        user: &str,
        vhost: VhostId,
        access: Access,
        resource: Resource,
    ) -> Result<(), Refusal> {
        let (what, name) = match resource {
            Resource::Queue(name) => ("queue", name),
            Resource::Exchange(name) => ("exchange", spell_exchange(name)),
        };
        let grant = self.vhost_by_id(vhost).and_then(|vhost| vhost.permission(user));
        let pattern = grant.map(|grant| match access {
            Access::Configure => &grant.configure,
            Access::Write => &grant.write,
            Access::Read => &grant.read,
        });
        if user == OWNER || pattern.is_some_and(|pattern| pattern.matches(name)) {
            return Ok(());
        }
        let resource = self.describe(what, vhost, name);
        Err(Refusal::access(format!("{} access to {resource} refused for user '{user}'", access.name())))
    }

    fn topic_permission(&self, user: &str, vhost: VhostId, exchange: &str) -> Option<&Arc<TopicPermission>> {
        self.vhost_by_id(vhost)?.topic_permissions.get(user)?.get(exchange)
    }

    /// Without one, [`Self::check_topic`] allows every key.
    pub fn has_topic_permission(&self, user: &str, vhost: VhostId, exchange: &str) -> bool {
        self.topic_permission(user, vhost, exchange).is_some()
    }

    pub fn check_topic(
        &self,
        user: &str,
        vhost: VhostId,
        access: Access,
        exchange: &str,
        key: &str,
    ) -> Result<(), Refusal> {
        let Some(grant) = self.topic_permission(user, vhost, exchange) else { return Ok(()) };
        if (if access == Access::Write { &grant.write } else { &grant.read }).matches(key) {
            return Ok(());
        }
        let (access, exchange) = (access.name(), self.describe("exchange", vhost, exchange));
        Err(Refusal::access(format!(
            "{access} access to topic '{key}' in exchange {exchange} refused for user '{user}'"
        )))
    }

    /// Every permission check that RabbitMQ makes for the request.
    pub fn authorize(&self, user: &str, request: &Request) -> Result<(), Refusal> {
        self.check_request(user, request, false)
    }

    /// For the declare of a queue that is still listed here, but is being deleted.
    pub fn authorize_successor(&self, user: &str, request: &Request) -> Result<(), Refusal> {
        self.check_request(user, request, true)
    }

    fn check_request(&self, user: &str, request: &Request, is_successor: bool) -> Result<(), Refusal> {
        match request {
            Request::DeclareExchange { vhost, name, arguments, .. } => {
                let name = strip_line_breaks(name);
                let alternate = text(arguments, ALTERNATE).filter(|_| self.exchange(*vhost, &name).is_none());
                self.check_declare(user, *vhost, Resource::Exchange(&name), alternate)
            }
            Request::DeleteExchange { vhost, name, .. } => {
                self.check(user, *vhost, Access::Configure, Resource::Exchange(&strip_line_breaks(name)))
            }
            Request::DeclareQueue { vhost, name, arguments, .. } => {
                let name = strip_line_breaks(name);
                let is_new = is_successor || self.queue(*vhost, &name).is_none();
                let target = text(arguments, "x-dead-letter-exchange").filter(|_| is_new);
                let name = if name.is_empty() { SERVER_NAME } else { &name };
                self.check_declare(user, *vhost, Resource::Queue(name), target)
            }
            Request::DeleteQueue { id } => self.queue_by_id(*id).map_or(Ok(()), |queue| {
                self.check(user, queue.vhost, Access::Configure, Resource::Queue(&queue.name))
            }),
            Request::Bind(binding) | Request::Unbind(binding) => self.check_binding_access(user, binding),
            Request::Admit { vhost, .. } => self.may_enter(user, *vhost),
            Request::ConnectionGone(_) => Ok(()),
        }
    }

    /// Declaring something that passes messages on to an exchange is reading the one and writing the other.
    pub fn check_declare(
        &self,
        user: &str,
        vhost: VhostId,
        resource: Resource,
        passes_on_to: Option<&str>,
    ) -> Result<(), Refusal> {
        self.check(user, vhost, Access::Configure, resource)?;
        let Some(exchange) = passes_on_to else { return Ok(()) };
        self.check(user, vhost, Access::Read, resource)?;
        self.check(user, vhost, Access::Write, Resource::Exchange(exchange))
    }

    fn check_binding_access(&self, user: &str, binding: &BindingRequest) -> Result<(), Refusal> {
        let (source, name) = (strip_line_breaks(&binding.source), strip_line_breaks(&binding.destination));
        let destination =
            if binding.to_exchange { Resource::Exchange(&name) } else { Resource::Queue(&name) };
        self.check(user, binding.vhost, Access::Write, destination)?;
        self.check(user, binding.vhost, Access::Read, Resource::Exchange(&source))?;
        if self.exchange(binding.vhost, &source).is_some_and(|exchange| exchange.is_topic()) {
            self.check_topic(user, binding.vhost, Access::Read, &source, &binding.key)?;
        }
        Ok(())
    }
}

fn invalid_credentials(user: &str) -> Refusal {
    Refusal::access(format!("user '{user}' - invalid credentials"))
}
