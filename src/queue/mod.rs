//! A queue as a state machine: a command and the time in, effects out.

pub mod death;
pub mod deduplication;
pub mod returns;
pub mod schedule;
mod side_lane;
#[cfg(test)]
mod test_store;
