//! The steps by which a topology changes.

use std::sync::Arc;

use super::{
    Binding, Defaults, ExchangeDefinition, ExchangeId, Permission, Policy, PolicyClass, QueueDefinition,
    TopicPermission, User, VhostDefinition, VhostId,
};
use crate::message::QueueId;

/// One object is created, replaced or removed. Nothing cascades: what depends on an object is removed by
/// changes that come before its own.
#[derive(Clone, Debug, PartialEq)]
pub enum Change {
    SetDefaults(Arc<Defaults>),
    PutVhost(Arc<VhostDefinition>),
    DeleteVhost(VhostId),
    PutUser(Arc<User>),
    DeleteUser(Arc<str>),
    PutPermission(Arc<Permission>),
    DeletePermission(VhostId, Arc<str>),
    PutTopicPermission(Arc<TopicPermission>),
    DeleteTopicPermission {
        vhost: VhostId,
        user: Arc<str>,
        exchange: Arc<str>,
    },
    PutPolicy(Arc<Policy>),
    DeletePolicy(VhostId, PolicyClass, Arc<str>),
    /// A global parameter's name, and its value as JSON text.
    PutParameter(Arc<str>, Arc<str>),
    DeleteParameter(Arc<str>),
    PutExchange(Arc<ExchangeDefinition>),
    DeleteExchange(ExchangeId),
    PutQueue(Arc<QueueDefinition>),
    DeleteQueue(QueueId),
    Bind(Arc<Binding>),
    Unbind(Arc<Binding>),
}

/// A change that the planner has made, and the one that takes it back.
#[derive(Clone, Debug)]
pub struct Step {
    pub change: Change,
    pub undo: Change,
}
