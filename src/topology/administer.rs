//! The changes that operators make: vhosts, users, permissions, policies and live queue arguments.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::arguments::{self, RULES};
use super::decide::{check_count, check_name, check_sizes};
use super::{
    Change, Defaults, ExchangeDefinition, ExchangeId, HashAlgorithm, PasswordHash, Pattern, Permission,
    Planner, Policy, PolicyClass, QueueDefinition, QueueKind, TopicPermission, User, VhostDefinition,
    VhostId, limits,
};
use crate::amqp::{FieldTable, Refusal, Value};
use crate::message::QueueId;
use crate::routing::ExchangeKind;

const STANDARD_EXCHANGES: [(&str, ExchangeKind); 7] = [
    ("", ExchangeKind::Direct),
    ("amq.direct", ExchangeKind::Direct),
    ("amq.fanout", ExchangeKind::Fanout),
    ("amq.headers", ExchangeKind::Headers),
    ("amq.match", ExchangeKind::Headers),
    ("amq.rabbitmq.trace", ExchangeKind::Topic),
    ("amq.topic", ExchangeKind::Topic),
];

/// What an empty broker is given. The default is the vhost `/`, and `guest` as its administrator.
#[derive(Clone)]
pub struct FirstStart {
    pub vhost: String,
    /// A name and a password.
    pub user: Option<(String, String)>,
    pub tags: Vec<String>,
    /// The user's configure, write and read patterns.
    pub permissions: [String; 3],
}

impl Default for FirstStart {
    fn default() -> Self {
        Self {
            vhost: "/".into(),
            user: Some(("guest".into(), "guest".into())),
            tags: vec!["administrator".into()],
            permissions: [".*"; 3].map(String::from),
        }
    }
}

/// The parts of a vhost to change. `None` keeps what is there.
#[derive(Clone, Debug, Default)]
pub struct VhostDetails {
    pub description: Option<String>,
    pub tags: Option<Vec<String>>,
    pub default_queue_kind: Option<QueueKind>,
    pub max_connections: Option<Option<u32>>,
    pub max_queues: Option<Option<u32>>,
    pub protected_from_deletion: Option<bool>,
}

impl Planner {
    pub fn first_start(&mut self, first: &FirstStart) -> Result<VhostId, Refusal> {
        let vhost = self.put_vhost(&first.vhost, VhostDetails::default())?;
        if let Some((name, password)) = &first.user {
            let password = PasswordHash::new(HashAlgorithm::default(), password);
            self.put_user(User {
                name: name.as_str().into(),
                password,
                tags: first.tags.clone(),
                ..User::default()
            })?;
            self.put_permission(vhost, name, first.permissions.each_ref().map(String::as_str))?;
        }
        Ok(vhost)
    }

    pub fn set_defaults(&mut self, defaults: Defaults) {
        self.push(Change::SetDefaults(Arc::new(defaults)));
    }

    /// Creates it with the standard exchanges, or updates it.
    pub fn put_vhost(&mut self, name: &str, details: VhostDetails) -> Result<VhostId, Refusal> {
        check_given_name("a vhost's name", name)?;
        let old = self.topology().vhost(name).map(|vhost| vhost.definition.clone());
        let base = match &old {
            Some(old) => VhostDefinition::clone(old),
            None => {
                check_count("vhosts", self.topology().vhosts().len(), limits::VHOSTS)?;
                VhostDefinition {
                    id: VhostId(self.new_id()),
                    name: name.into(),
                    ..VhostDefinition::default()
                }
            }
        };
        let id = base.id;
        let new = Arc::new(VhostDefinition {
            description: details.description.unwrap_or(base.description),
            tags: details.tags.unwrap_or(base.tags),
            default_queue_kind: details.default_queue_kind.or(base.default_queue_kind),
            max_connections: details.max_connections.unwrap_or(base.max_connections),
            max_queues: details.max_queues.unwrap_or(base.max_queues),
            protected_from_deletion: details.protected_from_deletion.unwrap_or(base.protected_from_deletion),
            ..base
        });
        if old.as_ref() != Some(&new) {
            self.push(Change::PutVhost(new));
        }
        if old.is_none() {
            self.create_standard_exchanges(id);
        }
        Ok(id)
    }

    fn create_standard_exchanges(&mut self, vhost: VhostId) {
        for (name, kind) in STANDARD_EXCHANGES {
            let exchange = ExchangeDefinition {
                id: ExchangeId::default(),
                vhost,
                name: name.into(),
                kind,
                delay_queue: None,
                durable: true,
                auto_delete: false,
                internal: name == "amq.rabbitmq.trace",
                arguments: FieldTable::default(),
                policy: None,
                alternate: None,
            };
            self.create_exchange(exchange, false);
        }
    }

    /// Deletes it with all that is in it.
    pub fn delete_vhost(&mut self, id: VhostId) -> Result<(), Refusal> {
        let vhost = self.topology().find_vhost(id)?;
        if vhost.protected_from_deletion {
            return Err(Refusal::precondition(format!(
                "Refusing to delete virtual host '{}' because it is protected from deletion",
                vhost.name
            )));
        }
        let mut queues: Vec<_> = vhost.queues.values().copied().collect();
        let mut exchanges: Vec<_> = vhost.exchanges.values().copied().collect();
        queues.sort_unstable();
        exchanges.sort_unstable();
        let policies = [PolicyClass::User, PolicyClass::Operator]
            .into_iter()
            .flat_map(|class| vhost.policies.all(class));
        let rest: Vec<_> = policies
            .map(|policy| Change::DeletePolicy(id, policy.class, policy.name.clone()))
            .chain(vhost.permissions().map(|grant| Change::DeletePermission(id, grant.user.clone())))
            .chain(vhost.topic_permissions().map(|grant| topic_revocation(grant)))
            .collect();
        self.delete_exchanges(exchanges);
        queues.into_iter().for_each(|queue| self.delete_queue(queue));
        rest.into_iter().for_each(|change| self.push(change));
        self.push(Change::DeleteVhost(id));
        Ok(())
    }

    pub fn put_user(&mut self, user: User) -> Result<(), Refusal> {
        check_given_name("a user's name", &user.name)?;
        match self.topology().user(&user.name) {
            Some(old) if **old == user => return Ok(()),
            Some(_) => {}
            None => check_count("users", self.topology().users().len(), limits::USERS)?,
        }
        self.push(Change::PutUser(Arc::new(user)));
        Ok(())
    }

    fn find_user(&self, name: &str) -> Result<Arc<str>, Refusal> {
        let user =
            self.topology().user(name).ok_or_else(|| Refusal::not_found(format!("no user '{name}'")))?;
        Ok(user.name.clone())
    }

    /// Deletes the user with all their permissions.
    pub fn delete_user(&mut self, name: &str) -> Result<(), Refusal> {
        let name = self.find_user(name)?;
        for vhost in self.topology().vhosts().map(|vhost| vhost.id).collect::<Vec<_>>() {
            self.delete_permission(vhost, &name);
            self.delete_topic_permissions(vhost, &name, None);
        }
        self.push(Change::DeleteUser(name));
        Ok(())
    }

    pub fn put_permission(
        &mut self,
        vhost: VhostId,
        user: &str,
        [configure, write, read]: [&str; 3],
    ) -> Result<(), Refusal> {
        let grant = Arc::new(Permission {
            user: self.find_user(user)?,
            vhost,
            configure: Pattern::permission(configure)?,
            write: Pattern::permission(write)?,
            read: Pattern::permission(read)?,
        });
        if self.topology().find_vhost(vhost)?.permission(user) != Some(&grant) {
            self.push(Change::PutPermission(grant));
        }
        Ok(())
    }

    /// Returns whether there was one.
    pub fn delete_permission(&mut self, vhost: VhostId, user: &str) -> bool {
        let found = self.topology().vhost_by_id(vhost).is_some_and(|vhost| vhost.permission(user).is_some());
        if found {
            self.push(Change::DeletePermission(vhost, user.into()));
        }
        found
    }

    pub fn put_topic_permission(
        &mut self,
        vhost: VhostId,
        user: &str,
        exchange: &str,
        [write, read]: [&str; 2],
    ) -> Result<(), Refusal> {
        check_name("an exchange's name", exchange)?;
        let vhost_name = &self.topology().find_vhost(vhost)?.name;
        let grant = TopicPermission {
            user: self.find_user(user)?,
            vhost,
            exchange: exchange.into(),
            write: Pattern::topic_permission(write, user, vhost_name)?,
            read: Pattern::topic_permission(read, user, vhost_name)?,
        };
        self.push(Change::PutTopicPermission(Arc::new(grant)));
        Ok(())
    }

    /// Deletes the user's permission for one exchange, or for all. Returns whether there was any.
    pub fn delete_topic_permissions(&mut self, vhost: VhostId, user: &str, exchange: Option<&str>) -> bool {
        let grants = self.topology().vhost_by_id(vhost).and_then(|vhost| vhost.topic_permissions.get(user));
        let changes: Vec<_> = (grants.into_iter().flat_map(|grants| grants.values()))
            .filter(|grant| exchange.is_none_or(|name| name == &*grant.exchange))
            .map(|grant| topic_revocation(grant))
            .collect();
        let found = !changes.is_empty();
        changes.into_iter().for_each(|change| self.push(change));
        found
    }

    /// Sets them all, then applies them to what is live in one pass per vhost.
    pub fn put_policies(&mut self, policies: Vec<Policy>) -> Result<(), Refusal> {
        self.atomically(|planner| {
            let mut added = BTreeMap::<_, Vec<_>>::new();
            for policy in policies {
                check_given_name("a policy's name", &policy.name)?;
                policy.check()?;
                let vhost = planner.topology().find_vhost(policy.vhost)?;
                match vhost.policies.get(policy.class, &policy.name) {
                    Some(old) if **old == policy => continue,
                    Some(_) => {}
                    None => {
                        check_count("policies", vhost.policies.all(policy.class).len(), limits::POLICIES)?
                    }
                }
                let policy = Arc::new(policy);
                added.entry(policy.vhost).or_default().push(policy.clone());
                planner.push(Change::PutPolicy(policy));
            }
            added.into_iter().try_for_each(|(vhost, added)| planner.reapply_policies(vhost, &added))
        })
    }

    pub fn delete_policy(&mut self, vhost: VhostId, class: PolicyClass, name: &str) -> Result<(), Refusal> {
        if self.topology().find_vhost(vhost)?.policies.get(class, name).is_none() {
            return Err(Refusal::not_found(self.topology().describe("no policy", vhost, name)));
        }
        self.push(Change::DeletePolicy(vhost, class, name.into()));
        self.reapply_policies(vhost, &[])
    }

    /// Governs anew what one of the `added` policies matches, and what has lost its policy.
    fn reapply_policies(&mut self, vhost: VhostId, added: &[Arc<Policy>]) -> Result<(), Refusal> {
        let (topology, mut slow_matches_left) = (self.topology(), limits::SLOW_MATCHES);
        let vhost = topology.find_vhost(vhost)?;
        let is_gone = |policy: &Arc<Policy>| vhost.policies.get(policy.class, &policy.name) != Some(policy);
        let mut is_touched = |name: &str, held: &[&Option<Arc<Policy>>]| {
            let mut touched = held.iter().copied().flatten().any(is_gone);
            for policy in added {
                touched |= policy.matches_in_time(name, &mut slow_matches_left)?;
            }
            Ok::<_, Refusal>(touched)
        };
        let (mut queues, mut exchanges) = (Vec::new(), Vec::new());
        for queue in topology.queues_in(vhost) {
            if is_touched(&queue.name, &[&queue.policies.user, &queue.policies.operator])? {
                queues.push(queue.clone());
            }
        }
        for exchange in topology.exchanges_in(vhost) {
            if is_touched(&exchange.name, &[&exchange.policy])? {
                exchanges.push(exchange.definition.clone());
            }
        }
        queues.sort_unstable_by_key(|queue| queue.id);
        exchanges.sort_unstable_by_key(|exchange| exchange.id);
        for old in queues {
            let mut queue = QueueDefinition::clone(&old);
            self.govern_queue(&mut queue);
            if queue.policies != old.policies {
                self.push(Change::PutQueue(Arc::new(queue)));
            }
        }
        for old in exchanges {
            let mut exchange = ExchangeDefinition::clone(&old);
            self.govern_exchange(&mut exchange);
            if exchange.policy != old.policy {
                self.push(Change::PutExchange(Arc::new(exchange)));
            }
        }
        Ok(())
    }

    /// `json` is the value as JSON text.
    pub fn put_parameter(&mut self, name: &str, json: &str) -> Result<(), Refusal> {
        check_given_name("a parameter's name", name)?;
        let parameters = self.topology().parameters();
        if parameters.get(name).is_none_or(|old| &**old != json) {
            let others = parameters.iter().filter(|other| &**other.0 != name).map(|other| other.1.len());
            check_count("global parameters", others.clone().count(), limits::PARAMETERS)?;
            check_count(
                "bytes of global parameters",
                others.sum::<usize>() + json.len(),
                limits::TOTAL_PARAMETER_BYTES,
            )?;
            self.push(Change::PutParameter(name.into(), json.into()));
        }
        Ok(())
    }

    /// Returns whether there was one.
    pub fn delete_parameter(&mut self, name: &str) -> bool {
        let found = self.topology().parameters().contains_key(name);
        if found {
            self.push(Change::DeleteParameter(name.into()));
        }
        found
    }

    /// Changes the arguments of a live queue. A void value removes one.
    pub fn set_queue_arguments(&mut self, id: QueueId, changes: &FieldTable) -> Result<(), Refusal> {
        let topology = self.topology();
        let old = topology.queue_by_id(id).ok_or_else(|| Refusal::not_found("the queue has been deleted"))?;
        if old.owner.is_some() {
            return Err(topology.locked(old));
        }
        let subject = &|| topology.describe("queue", old.vhost, &old.name);
        let mut queue = QueueDefinition::clone(old);
        for (name, value) in changes.iter() {
            let name = String::from_utf8_lossy(name);
            if !RULES.iter().any(|rule| rule.live && rule.name == name) {
                return Err(arguments::invalid(&name, subject, "it cannot be changed on a live queue"));
            }
            match value {
                Value::Void => _ = queue.arguments.remove(&name),
                value => queue.arguments.insert(&name, value),
            }
        }
        if queue.arguments == old.arguments {
            return Ok(());
        }
        check_sizes("a queue's name", &queue.name, &queue.arguments)?;
        arguments::check(queue.kind, &queue.arguments, subject)?;
        self.check_room_for(&queue.arguments)?;
        if !queue.former_arguments.contains(&old.arguments) {
            queue.former_arguments.push(old.arguments.clone());
        }
        if queue.former_arguments.len() > limits::FORMER_ARGUMENTS {
            // The first set stays: it is the one that applications were written with.
            queue.former_arguments.remove(1);
        }
        self.govern_queue(&mut queue);
        self.push(Change::PutQueue(Arc::new(queue)));
        Ok(())
    }
}

fn topic_revocation(grant: &TopicPermission) -> Change {
    Change::DeleteTopicPermission {
        vhost: grant.vhost,
        user: grant.user.clone(),
        exchange: grant.exchange.clone(),
    }
}

fn check_given_name(what: &str, name: &str) -> Result<(), Refusal> {
    if name.is_empty() || name.contains('\0') {
        return Err(Refusal::precondition(format!("{what} may not be empty or hold a NUL")));
    }
    check_name(what, name)
}
