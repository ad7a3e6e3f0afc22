//! Short ways to write requests in tests.

use super::*;
use crate::amqp::{FieldTable, Value};

pub type Entries<'a> = &'a [(&'a str, Value<'a>)];

pub fn table(entries: Entries) -> FieldTable {
    entries.iter().copied().collect()
}

/// A durable, shared queue.
pub fn declare_queue(vhost: VhostId, name: &str, arguments: Entries) -> Request {
    let (name, arguments) = (name.into(), table(arguments));
    Request::DeclareQueue {
        vhost,
        name,
        durable: true,
        auto_delete: false,
        exclusive: false,
        connection: None,
        arguments,
    }
}

/// A durable exchange.
pub fn declare_exchange(vhost: VhostId, name: &str, kind: &str, arguments: Entries) -> Request {
    let (name, kind, arguments) = (name.into(), kind.into(), table(arguments));
    Request::DeclareExchange {
        vhost,
        name,
        kind,
        durable: true,
        auto_delete: false,
        internal: false,
        arguments,
    }
}

pub fn bind(vhost: VhostId, source: &str, destination: &str, to_exchange: bool, key: &str) -> BindingRequest {
    let (source, destination, key) = (source.into(), destination.into(), key.into());
    BindingRequest {
        vhost,
        source,
        destination,
        to_exchange,
        key,
        arguments: FieldTable::new(),
        connection: None,
    }
}

/// A policy for all queues and exchanges.
pub fn policy(vhost: VhostId, class: PolicyClass, name: &str, priority: i64, definition: Entries) -> Policy {
    let (name, pattern, definition) = (name.into(), Pattern::new(".*").unwrap(), table(definition));
    Policy { vhost, class, name, pattern, apply_to: ApplyTo::All, priority, definition }
}

/// One sorted line for each object, to compare two topologies by.
pub fn everything(topology: &Topology) -> Vec<String> {
    let mut lines = vec![format!("{:?} {}", topology.parameters(), topology.binding_count())];
    lines.extend(topology.users().map(|user| format!("{user:?} {:?}", user.password.bytes)));
    lines.extend(topology.queues().map(|queue| format!("{queue:?}")));
    for vhost in topology.vhosts() {
        lines.push(format!("{:?} {}", vhost.definition, vhost.queue_count()));
        lines.push(format!(
            "{:?}",
            [PolicyClass::User, PolicyClass::Operator].map(|class| vhost.policies.all(class))
        ));
        lines.extend(vhost.permissions().map(|grant| format!("{grant:?}")));
        lines.extend(vhost.topic_permissions().map(|grant| format!("{grant:?}")));
    }
    for exchange in topology.exchanges() {
        lines.push(format!("{:?}", exchange.definition));
        lines.extend(exchange.bindings().map(|binding| format!("{binding:?}")));
    }
    lines.sort();
    lines
}
