//! What the load generator cannot see from outside: memory, restarts, lateness across a kill.
//!
//! `cargo bench --bench broker [-- NAME…]`, with the names below. Unless it says otherwise, the broker runs
//! on core 0 with one shard and 1,024 open files, and this program on core 1.

mod backlog;
mod delays;
mod footprint;
mod hop;
mod rig;
#[path = "../../tests/support/mod.rs"]
mod support;

use rustix::thread::{CpuSet, sched_setaffinity};

const MEASUREMENTS: [(&str, fn()); 9] = [
    ("idle", footprint::idle),
    ("backlog", || backlog::backlog(2_000_000, 1024)),
    ("tenfold", || backlog::backlog(20_000_000, 1024)),
    ("queues", || backlog::queues(100_000)),
    ("lifetimes", || delays::behind_a_live_head(1000)),
    ("kill", || delays::across_a_kill(1000)),
    ("pending", || delays::pending(10_000_000)),
    ("burst", || delays::burst(1_000_000)),
    ("hop", hop::hop),
];

fn main() {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    // `cargo test --all-targets` runs this too, without the flag.
    if !arguments.iter().any(|argument| argument == "--bench") {
        return;
    }
    let is_wanted = |name: &str| arguments.len() == 1 || arguments.iter().any(|argument| argument == name);
    // Not /tmp, where a sync may be to memory.
    tempfile::env::override_temp_dir(env!("CARGO_TARGET_TMPDIR").as_ref()).unwrap();
    let mut cores = CpuSet::new();
    cores.set(1);
    sched_setaffinity(None, &cores).expect("a second core");
    MEASUREMENTS.iter().filter(|(name, _)| is_wanted(name)).for_each(|(_, measure)| measure());
}
