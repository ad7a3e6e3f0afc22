//! Users, and what they are granted.

use std::sync::Arc;

use super::{PasswordHash, Pattern, VhostId};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct User {
    pub name: Arc<str>,
    pub password: PasswordHash,
    pub tags: Vec<String>,
    pub max_connections: Option<u32>,
    pub max_channels: Option<u32>,
}

/// What a user's tags allow in the HTTP API.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Management,
    Policymaker,
    Monitoring,
    Administrator,
}

impl User {
    pub fn has_tag(&self, tag: &str) -> bool {
        self.tags.iter().any(|own| own == tag)
    }

    pub fn has_role(&self, role: Role) -> bool {
        let granting: &[&str] = match role {
            Role::Management => &["administrator", "monitoring", "policymaker", "management"],
            Role::Policymaker => &["administrator", "policymaker"],
            Role::Monitoring => &["administrator", "monitoring"],
            Role::Administrator => &["administrator"],
        };
        granting.iter().any(|tag| self.has_tag(tag))
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Permission {
    pub user: Arc<str>,
    pub vhost: VhostId,
    pub configure: Pattern,
    pub write: Pattern,
    pub read: Pattern,
}

/// Limits the routing keys that a user may publish (`write`) or bind (`read`) on one topic exchange.
#[derive(Clone, Debug, PartialEq)]
pub struct TopicPermission {
    pub user: Arc<str>,
    pub vhost: VhostId,
    pub exchange: Arc<str>,
    pub write: Pattern,
    pub read: Pattern,
}
