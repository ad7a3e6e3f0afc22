//! Whole brokers in one thread, on a disk in memory and a clock that the tests move.

mod broker;
mod chaos;
mod client;
mod crashes;
mod duplicates;
mod eviction;
mod features;
mod hang_ups;
mod hogs;
mod limits;
mod model;
mod parking;
mod permissions;
mod scenario;
mod shortage;
mod timeouts;
mod tools;
mod world;
