//! The changes that operators make: vhosts, global parameters and live queue arguments.

use std::sync::Arc;

use super::administer_users::topic_revocation;
use super::arguments::{self, RULES};
use super::decide::{check_count, check_given_name, check_name, check_sizes};
use super::{
    CLUSTER_NAME, Change, Defaults, ExchangeDefinition, ExchangeId, HashAlgorithm, PasswordHash, Planner,
    PolicyClass, QueueDefinition, QueueKind, User, VhostDefinition, VhostId, limits,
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

    /// `json` is the value as JSON text.
    pub fn put_parameter(&mut self, name: &str, json: &str) -> Result<(), Refusal> {
        check_given_name("a parameter's name", name)?;
        if name == CLUSTER_NAME {
            // Every client is sent it, before it has logged in.
            let text: Result<String, _> = serde_json::from_str(json);
            let text = text.map_err(|_| Refusal::precondition("the cluster's name must be a string"))?;
            check_name("the cluster's name", &text)?;
        }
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
