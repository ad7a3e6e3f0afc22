//! Whole brokers in one thread, on a disk in memory and a clock that the tests move.
//!
//! `LEVERET_SEEDS=0..100000 cargo test --profile profiling --test simulation crashes` is a long run, and
//! `LEVERET_SEEDS=17` replays one seed.

mod client;
mod crashes;
mod features;
mod model;
mod scenario;
mod world;
