//! What the shards need of the process as a whole.

use std::time::Duration;

use nix::time::ClockId;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// Descriptors that clients must leave to the rest of the broker, and to each shard's rings and store.
const RESERVED_FILES: u64 = 64;
const RESERVED_FILES_PER_SHARD: u64 = 24;

/// Call it while the process has one thread: with more, glommio's set-up takes tens of milliseconds.
pub fn prepare_process() {
    glommio::early_init();
    let Rlimit { maximum, .. } = getrlimit(Resource::Nofile);
    // The limit that we have will do if the kernel refuses.
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
}

/// How many sockets clients may have, so that the store can always open its files.
pub fn socket_limit(shard_count: u16) -> usize {
    let files = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    let reserved = RESERVED_FILES + RESERVED_FILES_PER_SHARD * u64::from(shard_count);
    (files - reserved.min(files / 4 * 3)) as usize
}

/// How long the calling thread has run.
pub fn thread_cpu_time() -> Duration {
    ClockId::CLOCK_THREAD_CPUTIME_ID.now().expect("Linux has this clock").into()
}
