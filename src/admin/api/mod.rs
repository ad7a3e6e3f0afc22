//! The handlers, one file for each kind of object. Each kind has one reader and one writer of its JSON, which
//! definitions use too.

pub mod bindings;
pub mod connections;
pub mod exchanges;
pub mod health;
pub mod messages;
pub mod overview;
pub mod parameters;
pub mod permissions;
pub mod policies;
pub mod queues;
pub mod users;
pub mod vhosts;
