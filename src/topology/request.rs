//! What clients ask of the topology, and what they are told.

use std::borrow::Cow;
use std::sync::Arc;

use super::VhostId;
use crate::amqp::{FieldTable, Refusal};
use crate::message::{ConnectionId, QueueId};

/// Names are as the client sent them: line breaks are stripped here.
#[derive(Clone, Debug)]
pub enum Request {
    DeclareExchange {
        vhost: VhostId,
        name: String,
        kind: String,
        durable: bool,
        auto_delete: bool,
        internal: bool,
        arguments: FieldTable,
    },
    DeleteExchange {
        vhost: VhostId,
        name: String,
        if_unused: bool,
    },
    DeclareQueue {
        vhost: VhostId,
        /// Empty for a name of the broker's choice.
        name: String,
        durable: bool,
        auto_delete: bool,
        exclusive: bool,
        connection: Option<ConnectionId>,
        arguments: FieldTable,
    },
    DeleteQueue {
        id: QueueId,
    },
    Bind(BindingRequest),
    Unbind(BindingRequest),
    /// Counts a connection against the limits of its vhost and user.
    Admit {
        vhost: VhostId,
        user: String,
        connection: ConnectionId,
    },
    /// Drops its exclusive queues and frees its place.
    ConnectionGone(ConnectionId),
}

#[derive(Clone, Debug)]
pub struct BindingRequest {
    pub vhost: VhostId,
    pub source: String,
    pub destination: String,
    pub to_exchange: bool,
    pub key: String,
    pub arguments: FieldTable,
    pub connection: Option<ConnectionId>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Reply {
    Done,
    Queue { id: QueueId, name: Arc<str>, created: bool },
}

pub type Outcome = Result<Reply, Refusal>;

/// RabbitMQ drops CR and LF from the names of queues and exchanges.
pub fn strip_line_breaks(name: &str) -> Cow<'_, str> {
    if name.contains(['\r', '\n']) { name.replace(['\r', '\n'], "").into() } else { name.into() }
}

/// Stands for the default exchange in permissions and paths, where an empty name would not do.
const DEFAULT_EXCHANGE: &str = "amq.default";

pub fn spell_exchange(name: &str) -> &str {
    if name.is_empty() { DEFAULT_EXCHANGE } else { name }
}

/// Undoes [`spell_exchange`].
pub fn exchange_spelt(spelling: &str) -> &str {
    if spelling == DEFAULT_EXCHANGE { "" } else { spelling }
}
