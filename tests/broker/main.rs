//! Tests of the real binary. They share one executable, since linking each takes a while.

mod access;
mod api;
mod backup;
mod buffers;
mod commands;
mod configuration;
mod crossings;
mod durability;
mod guards;
mod kept;
mod layering;
mod lifecycle;
mod limits;
mod messaging;
mod order;
mod owners;
#[path = "../support/mod.rs"]
mod support;
mod surroundings;
mod tls;
mod tools;

/// Nothing that a client sees may depend on the number of shards.
const SHARD_COUNTS: [u16; 2] = [1, 3];
