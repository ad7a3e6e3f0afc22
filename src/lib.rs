//! Leveret, an AMQP 0-9-1 message broker. `docs/architecture.md` says how the parts fit.

pub mod admin;
pub mod amqp;
pub mod cli;
pub mod client;
pub mod control;
pub mod engine;
pub mod message;
pub mod queue;
pub mod routing;
pub mod shard;
pub mod store;
pub mod timer;
pub mod topology;
