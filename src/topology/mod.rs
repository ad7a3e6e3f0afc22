//! Vhosts, users, exchanges, queues, bindings and policies, and the changes to them.
//!
//! Every shard holds a private [`Topology`]. The one [`Planner`] turns requests into [`Change`]s, with every
//! cascade spelt out, and each copy applies them in the same order.

mod access;
mod administer;
mod administer_policies;
mod administer_users;
mod arguments;
mod change;
mod decide;
mod definition;
mod exchange_arguments;
mod explain;
#[cfg(test)]
pub mod fixtures;
pub mod limits;
mod password;
mod pattern;
mod planner;
mod policy;
mod request;
mod route;
mod settings;
mod state;
#[cfg(test)]
mod tests;
mod user;
mod values;

pub use access::{Access, OWNER, Resource};
pub use administer::{FirstStart, VhostDetails};
pub use arguments::{live_arguments, parse_max_age};
pub use change::{Change, Step};
pub use definition::{
    Binding, Defaults, Destination, ExchangeDefinition, ExchangeId, QueueDefinition, QueueKind,
    VhostDefinition, VhostId,
};
pub use exchange_arguments::{ALTERNATE, DELAYED_KIND};
pub use explain::{Explanation, Visit};
pub use password::{HashAlgorithm, PasswordHash};
pub use pattern::Pattern;
pub use planner::Planner;
pub use policy::{ApplyTo, Policies, Policy, PolicyBook, PolicyClass, key_suits};
pub use request::{
    BindingRequest, Outcome, Reply, Request, exchange_spelt, spell_exchange, strip_line_breaks,
};
pub use route::{Routes, delay_of};
pub use settings::{
    DeadLetter, Deduplication, DeliveryLimit, Effective, Overflow, QUORUM_DELIVERY_LIMIT, QueueSettings,
    Retry, RetryOn, Returned, Source, effective_arguments,
};
pub use state::{CLUSTER_NAME, Exchange, Topology, Vhost};
pub use user::{Permission, Role, TopicPermission, User};
