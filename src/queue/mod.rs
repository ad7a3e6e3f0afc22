//! A queue as a state machine: a command and the time in, effects out.

mod backlog;
mod command;
mod consumers;
mod counters;
pub mod death;
pub mod deduplication;
mod departures;
mod dispatch;
pub mod errand;
mod expiry;
mod intake;
mod link;
mod operations;
mod parking;
mod post;
mod refusals;
pub mod returns;
mod rewriting;
pub mod schedule;
mod settlement;
mod side_lane;
mod state;
mod status;
mod stream;
#[cfg(test)]
mod test_store;
#[cfg(test)]
mod tests;

pub use command::{
    Answer, ChannelId, Command, ConsumerSlot, Delivery, Event, Operation, Origin, Pace, Reading, SourceSlot,
    Start, Subscription, Verdict,
};
pub use consumers::MAX_UNACKNOWLEDGED;
pub use counters::{Counters, DropLog, Loss};
pub use expiry::parse_expiration;
pub use intake::Intake;
pub use link::{Links, MESSAGE_CHARGE, delivery_window};
pub use post::{Batch, Post};
pub use state::{Context, Queue};
pub use status::Depth;
