//! The stored form of the topology. It is a lasting format: see `docs/storage.md`.
//!
//! A value is one [`Record`] in postcard's encoding, which numbers variants and fields by position. So never
//! reorder or extend a variant: add a new one at the end, and go on reading the old.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::amqp::{FieldTable, Refusal};
use crate::message::QueueId;
use crate::routing::ExchangeKind;
use crate::topology::{
    ApplyTo, Binding, Change, Destination, ExchangeDefinition, ExchangeId, HashAlgorithm, PasswordHash,
    Pattern, Permission, Planner, Policy, PolicyClass, QueueDefinition, QueueKind, Step, TopicPermission,
    Topology, User, VhostDefinition, VhostId,
};

#[derive(Serialize, Deserialize, PartialEq)]
pub enum Record {
    Vhost {
        id: u64,
        name: Arc<str>,
        description: String,
        tags: Vec<String>,
        default_queue_kind: Option<String>,
        max_connections: Option<u32>,
        max_queues: Option<u32>,
        protected_from_deletion: bool,
    },
    User {
        name: Arc<str>,
        algorithm: String,
        hash: Vec<u8>,
        tags: Vec<String>,
        max_connections: Option<u32>,
        max_channels: Option<u32>,
    },
    Permission {
        vhost: u64,
        user: Arc<str>,
        configure: String,
        write: String,
        read: String,
    },
    TopicPermission {
        vhost: u64,
        user: Arc<str>,
        exchange: Arc<str>,
        write: String,
        read: String,
    },
    Policy {
        vhost: u64,
        operator: bool,
        name: Arc<str>,
        pattern: String,
        apply_to: String,
        priority: i64,
        definition: FieldTable,
    },
    Parameter {
        name: Arc<str>,
        json: Arc<str>,
    },
    Queue {
        id: u64,
        vhost: u64,
        name: Arc<str>,
        kind: String,
        auto_delete: bool,
        arguments: FieldTable,
        former_arguments: Vec<FieldTable>,
    },
    Exchange {
        id: u64,
        vhost: u64,
        name: Arc<str>,
        kind: String,
        delay_queue: Option<u64>,
        auto_delete: bool,
        internal: bool,
        arguments: FieldTable,
    },
    Binding {
        id: u64,
        source: u64,
        to_exchange: bool,
        destination: u64,
        key: Box<str>,
        arguments: FieldTable,
    },
}

/// What a step does to the stored form: the key, and the record to put there or `None` to remove it.
pub fn write_for(step: &Step) -> Option<(Vec<u8>, Option<Record>)> {
    let (old, new) = (Record::of(&step.undo), Record::of(&step.change));
    if old == new {
        return None;
    }
    Some((new.as_ref().or(old.as_ref())?.key(), new))
}

/// Whether a stored object takes no other's id or name, and refers only to what it may.
fn fits(change: &Change, topology: &Topology) -> bool {
    let queue_in = |id, vhost| topology.queue_by_id(id).filter(|queue| queue.vhost == vhost);
    match change {
        Change::PutVhost(vhost) => topology.vhost_by_id(vhost.id).or(topology.vhost(&vhost.name)).is_none(),
        Change::PutQueue(queue) => {
            let namesake =
                topology.queue(queue.vhost, &queue.name).filter(|_| queue.kind != QueueKind::Delay);
            topology.queue_by_id(queue.id).or(namesake).is_none()
        }
        Change::PutExchange(exchange) => {
            let ExchangeDefinition { id, vhost, ref name, delay_queue, .. } = **exchange;
            let is_own = |queue: &Arc<QueueDefinition>| queue.kind == QueueKind::Delay && queue.name == *name;
            topology.exchange_by_id(id).or(topology.exchange(vhost, name)).is_none()
                && delay_queue.is_none_or(|queue| queue_in(queue, vhost).is_some_and(is_own))
        }
        Change::Bind(binding) => {
            topology.exchange_by_id(binding.source).is_some_and(|source| match binding.destination {
                Destination::Queue(id) => {
                    queue_in(id, source.vhost).is_some_and(|it| it.kind != QueueKind::Delay)
                }
                Destination::Exchange(id) => {
                    topology.exchange_by_id(id).is_some_and(|it| it.vhost == source.vhost)
                }
            })
        }
        _ => true,
    }
}

/// A later library or limit may refuse a stored permission, and the folder must open all the same.
fn stored_pattern(text: &str, compiled: Result<Pattern, Refusal>, owner: impl FnOnce() -> String) -> Pattern {
    compiled.unwrap_or_else(|refusal| {
        tracing::warn!(of = ?owner(), cause = ?refusal.text, "a stored pattern matches nothing until it is replaced");
        Pattern::matching_nothing(text)
    })
}

impl Record {
    pub fn encode(&self) -> Vec<u8> {
        postcard::to_vec(self).expect("records encode")
    }

    /// Brings back the object of an encoded record. False if the record makes no sense.
    pub fn restore(encoded: &[u8], planner: &mut Planner) -> bool {
        let record = postcard::from_bytes::<Self>(encoded).ok();
        let change = record.and_then(|record| record.into_change(planner.topology()));
        change.is_some_and(|change| fits(&change, planner.topology()) && planner.restore(change))
    }

    /// Keys sort so that a record comes after all that it depends on.
    pub fn key(&self) -> Vec<u8> {
        let key = |class: u8, id: u64, name: &[u8]| [&[class][..], &id.to_be_bytes(), name].concat();
        match self {
            Self::Vhost { id, .. } => key(1, *id, b""),
            Self::User { name, .. } => key(2, 0, name.as_bytes()),
            Self::Permission { vhost, user, .. } => key(3, *vhost, user.as_bytes()),
            // UTF-8 never has the byte 0xFF.
            Self::TopicPermission { vhost, user, exchange, .. } => {
                key(4, *vhost, &[user.as_bytes(), exchange.as_bytes()].join(&0xFF))
            }
            Self::Policy { vhost, operator, name, .. } => {
                key(5 + u8::from(*operator), *vhost, name.as_bytes())
            }
            Self::Parameter { name, .. } => key(7, 0, name.as_bytes()),
            Self::Queue { id, .. } => key(8, *id, b""),
            Self::Exchange { id, .. } => key(9, *id, b""),
            Self::Binding { id, .. } => key(10, *id, b""),
        }
    }

    /// The record of the object that a change puts in place, if that survives restarts.
    fn of(change: &Change) -> Option<Self> {
        Some(match change {
            Change::PutVhost(vhost) => Self::Vhost {
                id: vhost.id.0,
                name: vhost.name.clone(),
                description: vhost.description.clone(),
                tags: vhost.tags.clone(),
                default_queue_kind: vhost.default_queue_kind.map(|kind| kind.name().into()),
                max_connections: vhost.max_connections,
                max_queues: vhost.max_queues,
                protected_from_deletion: vhost.protected_from_deletion,
            },
            Change::PutUser(user) => Self::User {
                name: user.name.clone(),
                algorithm: user.password.algorithm.name().into(),
                hash: user.password.bytes.clone(),
                tags: user.tags.clone(),
                max_connections: user.max_connections,
                max_channels: user.max_channels,
            },
            Change::PutPermission(grant) => Self::Permission {
                vhost: grant.vhost.0,
                user: grant.user.clone(),
                configure: grant.configure.as_str().into(),
                write: grant.write.as_str().into(),
                read: grant.read.as_str().into(),
            },
            Change::PutTopicPermission(grant) => Self::TopicPermission {
                vhost: grant.vhost.0,
                user: grant.user.clone(),
                exchange: grant.exchange.clone(),
                write: grant.write.as_str().into(),
                read: grant.read.as_str().into(),
            },
            Change::PutPolicy(policy) => Self::Policy {
                vhost: policy.vhost.0,
                operator: policy.class == PolicyClass::Operator,
                name: policy.name.clone(),
                pattern: policy.pattern.as_str().into(),
                apply_to: policy.apply_to.name().into(),
                priority: policy.priority,
                definition: policy.definition.clone(),
            },
            Change::PutParameter(name, json) => Self::Parameter { name: name.clone(), json: json.clone() },
            Change::PutQueue(queue) if queue.is_stored() => Self::Queue {
                id: queue.id.0,
                vhost: queue.vhost.0,
                name: queue.name.clone(),
                kind: queue.kind.name().into(),
                auto_delete: queue.auto_delete,
                arguments: queue.arguments.clone(),
                former_arguments: queue.former_arguments.clone(),
            },
            Change::PutExchange(exchange) if exchange.durable => Self::Exchange {
                id: exchange.id.0,
                vhost: exchange.vhost.0,
                name: exchange.name.clone(),
                kind: exchange.kind.name().into(),
                delay_queue: exchange.delay_queue.map(|queue| queue.0),
                auto_delete: exchange.auto_delete,
                internal: exchange.internal,
                arguments: exchange.arguments.clone(),
            },
            Change::Bind(binding) if binding.stored => {
                let (Destination::Queue(QueueId(destination))
                | Destination::Exchange(ExchangeId(destination))) = binding.destination;
                Self::Binding {
                    id: binding.id,
                    source: binding.source.0,
                    to_exchange: matches!(binding.destination, Destination::Exchange(_)),
                    destination,
                    key: binding.key.clone(),
                    arguments: binding.arguments.clone(),
                }
            }
            _ => return None,
        })
    }

    /// The change that brings the object back. `None` if the record names something unknown.
    fn into_change(self, topology: &Topology) -> Option<Change> {
        Some(match self {
            Self::Vhost {
                id,
                name,
                description,
                tags,
                default_queue_kind,
                max_connections,
                max_queues,
                protected_from_deletion,
            } => {
                let default_queue_kind = match default_queue_kind {
                    Some(name) => Some(QueueKind::from_name(&name)?),
                    None => None,
                };
                let id = VhostId(id);
                let vhost = VhostDefinition {
                    id,
                    name,
                    description,
                    tags,
                    default_queue_kind,
                    max_connections,
                    max_queues,
                    protected_from_deletion,
                };
                Change::PutVhost(Arc::new(vhost))
            }
            Self::User { name, algorithm, hash, tags, max_connections, max_channels } => {
                let password = PasswordHash { algorithm: HashAlgorithm::from_name(&algorithm)?, bytes: hash };
                Change::PutUser(Arc::new(User { name, password, tags, max_connections, max_channels }))
            }
            Self::Permission { vhost, user, configure, write, read } => {
                let vhost = VhostId(vhost);
                let owner = || topology.describe("the permission of user", vhost, &user);
                let [configure, write, read] = [configure, write, read]
                    .map(|text| stored_pattern(&text, Pattern::permission(&text), owner));
                Change::PutPermission(Arc::new(Permission { user, vhost, configure, write, read }))
            }
            Self::TopicPermission { vhost, user, exchange, write, read } => {
                let vhost = VhostId(vhost);
                let owner = || topology.describe("a topic permission of user", vhost, &user);
                let [write, read] = [write, read].map(|text| {
                    stored_pattern(
                        &text,
                        Pattern::topic_permission(&text, &user, topology.vhost_name(vhost)),
                        owner,
                    )
                });
                Change::PutTopicPermission(Arc::new(TopicPermission { user, vhost, exchange, write, read }))
            }
            Self::Policy { vhost, operator, name, pattern, apply_to, priority, definition } => {
                Change::PutPolicy(Arc::new(Policy {
                    vhost: VhostId(vhost),
                    class: if operator { PolicyClass::Operator } else { PolicyClass::User },
                    name,
                    // Without it, another policy's limits could drop its queues' messages.
                    pattern: Pattern::new(&pattern).ok()?,
                    apply_to: ApplyTo::from_name(&apply_to)?,
                    priority,
                    definition,
                }))
            }
            Self::Parameter { name, json } => Change::PutParameter(name, json),
            Self::Queue { id, vhost, name, kind, auto_delete, arguments, former_arguments } => {
                let hidden = (kind == QueueKind::Delay.name()).then_some(QueueKind::Delay);
                Change::PutQueue(Arc::new(QueueDefinition {
                    id: QueueId(id),
                    vhost: VhostId(vhost),
                    name,
                    kind: hidden.or(QueueKind::from_name(&kind))?,
                    durable: true,
                    auto_delete,
                    owner: None,
                    arguments,
                    former_arguments,
                    policies: Default::default(),
                    settings: Arc::default(),
                }))
            }
            Self::Exchange { id, vhost, name, kind, delay_queue, auto_delete, internal, arguments } => {
                Change::PutExchange(Arc::new(ExchangeDefinition {
                    id: ExchangeId(id),
                    vhost: VhostId(vhost),
                    name,
                    kind: ExchangeKind::from_name(&kind)?,
                    delay_queue: delay_queue.map(QueueId),
                    durable: true,
                    auto_delete,
                    internal,
                    arguments,
                    policy: None,
                    alternate: None,
                }))
            }
            Self::Binding { id, source, to_exchange, destination, key, arguments } => {
                let destination = match to_exchange {
                    true => Destination::Exchange(ExchangeId(destination)),
                    false => Destination::Queue(QueueId(destination)),
                };
                let source = ExchangeId(source);
                Change::Bind(Arc::new(Binding { id, stored: true, source, destination, key, arguments }))
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::topology::FirstStart;

    #[test]
    fn a_record_that_takes_another_s_id_or_name_or_refers_to_nothing_is_refused() {
        let mut planner = Planner::new(1);
        let vhost = planner.first_start(&FirstStart::default()).unwrap().0;
        let queue = |id, name: &str, kind: QueueKind| {
            let (auto_delete, arguments, former_arguments) = Default::default();
            Record::Queue {
                id,
                vhost,
                name: name.into(),
                kind: kind.name().into(),
                auto_delete,
                arguments,
                former_arguments,
            }
        };
        let exchange = |id, name: &str, delay_queue| {
            let (auto_delete, internal, arguments) = Default::default();
            Record::Exchange {
                id,
                vhost,
                name: name.into(),
                kind: "fanout".into(),
                delay_queue,
                auto_delete,
                internal,
                arguments,
            }
        };
        let binding = |destination| {
            let (to_exchange, key, arguments) = Default::default();
            Record::Binding { id: 70, source: 60, to_exchange, destination, key, arguments }
        };
        let records = [
            (queue(50, "a", QueueKind::Classic), true),
            (queue(50, "b", QueueKind::Classic), false),
            (queue(51, "a", QueueKind::Classic), false),
            (queue(52, "a", QueueKind::Delay), true),
            (exchange(60, "a", Some(50)), false),
            (exchange(60, "a", Some(59)), false),
            (exchange(60, "a", Some(52)), true),
            (exchange(61, "b", Some(52)), false),
            (exchange(61, "a", None), false),
            (exchange(60, "b", None), false),
            (binding(52), false),
            (binding(50), true),
        ];
        for (index, (record, is_accepted)) in records.iter().enumerate() {
            assert_eq!(Record::restore(&record.encode(), &mut planner), *is_accepted, "{index}");
        }
    }
}
