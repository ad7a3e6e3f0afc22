//! The immutable descriptions that all copies of the topology share.

use std::hash::{Hash, Hasher};
use std::sync::Arc;

use super::{DELAYED_KIND, Policies, Policy, QueueSettings};
use crate::amqp::FieldTable;
use crate::message::{ConnectionId, QueueId};
use crate::routing::ExchangeKind;

/// Never reused.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct VhostId(pub u64);

/// Never reused.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ExchangeId(pub u64);

/// What the configuration says about the topology. It is not stored.
#[derive(Clone, Debug, PartialEq)]
pub struct Defaults {
    /// Used until the `cluster_name` parameter is set.
    pub cluster_name: String,
    /// For vhosts that name none.
    pub queue_kind: QueueKind,
    /// Users besides `guest` who may log in only from loopback.
    pub loopback_users: Vec<String>,
}

impl Default for Defaults {
    fn default() -> Self {
        Self { cluster_name: "leveret".into(), queue_kind: QueueKind::Classic, loopback_users: Vec::new() }
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct VhostDefinition {
    pub id: VhostId,
    pub name: Arc<str>,
    pub description: String,
    pub tags: Vec<String>,
    pub default_queue_kind: Option<QueueKind>,
    pub max_connections: Option<u32>,
    pub max_queues: Option<u32>,
    pub protected_from_deletion: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum QueueKind {
    #[default]
    Classic,
    Quorum,
    Stream,
    /// The hidden queue in which a delayed exchange keeps its messages.
    Delay,
}

impl QueueKind {
    /// The kinds that a client may ask for.
    pub fn from_name(name: &str) -> Option<Self> {
        match name {
            "classic" | "rabbit_classic_queue" => Some(Self::Classic),
            "quorum" | "rabbit_quorum_queue" => Some(Self::Quorum),
            "stream" | "rabbit_stream_queue" => Some(Self::Stream),
            _ => None,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Classic => "classic",
            Self::Quorum => "quorum",
            Self::Stream => "stream",
            Self::Delay => "delay",
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct QueueDefinition {
    pub id: QueueId,
    pub vhost: VhostId,
    pub name: Arc<str>,
    pub kind: QueueKind,
    pub durable: bool,
    pub auto_delete: bool,
    pub owner: Option<ConnectionId>,
    pub arguments: FieldTable,
    /// What `arguments` were before each live change, as declared first. Declaring any of them still works.
    pub former_arguments: Vec<FieldTable>,
    pub policies: Policies,
    pub settings: Arc<QueueSettings>,
}

impl QueueDefinition {
    pub fn is_stored(&self) -> bool {
        self.durable && self.owner.is_none()
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct ExchangeDefinition {
    pub id: ExchangeId,
    pub vhost: VhostId,
    pub name: Arc<str>,
    /// For a delayed exchange, its `x-delayed-type`.
    pub kind: ExchangeKind,
    pub delay_queue: Option<QueueId>,
    pub durable: bool,
    pub auto_delete: bool,
    pub internal: bool,
    pub arguments: FieldTable,
    pub policy: Option<Arc<Policy>>,
    /// From the arguments or else a policy.
    pub alternate: Option<String>,
}

impl ExchangeDefinition {
    /// Whether topic permissions apply.
    pub fn is_topic(&self) -> bool {
        self.kind == ExchangeKind::Topic
    }

    /// The type as it was declared.
    pub fn kind_name(&self) -> &'static str {
        if self.delay_queue.is_some() { DELAYED_KIND } else { self.kind.name() }
    }

    /// Whether it is one of those that every vhost has.
    pub fn is_standard(&self) -> bool {
        self.name.is_empty() || self.name.starts_with("amq.")
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Destination {
    Queue(QueueId),
    Exchange(ExchangeId),
}

/// Two bindings are equal when their ends, key and arguments are.
#[derive(Clone, Debug)]
pub struct Binding {
    pub id: u64,
    /// Whether both ends survive a restart.
    pub stored: bool,
    pub source: ExchangeId,
    pub destination: Destination,
    pub key: Box<str>,
    pub arguments: FieldTable,
}

impl Binding {
    fn identity(&self) -> impl Hash + Eq + '_ {
        (self.source, self.destination, &self.key, &self.arguments)
    }
}

impl PartialEq for Binding {
    fn eq(&self, other: &Self) -> bool {
        self.identity() == other.identity()
    }
}

impl Eq for Binding {}

impl Hash for Binding {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.identity().hash(state);
    }
}
