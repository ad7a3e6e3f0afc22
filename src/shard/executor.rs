//! Makes a glommio executor that takes little of the user's locked memory.
//!
//! Its rings need 24 KiB of that. It also locks 192 KiB of buffers if the limit lets it, and does well
//! without them; but they would leave no room for the rings of a fortieth shard under the usual 8 MiB.
//! So we raise our soft limit only as far as the rings need, until all are made.

use std::io::ErrorKind;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use glommio::{GlommioError, LocalExecutor, LocalExecutorBuilder, Placement};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// Only the journal's one write and the poller's watch go through the rings.
const RING_DEPTH: usize = 32;
/// If its preemption timer fires just before glommio runs its tasks, it goes to sleep although they are ready, and
/// nothing may wake it again. A thread that loses its core for the usual 100 ms is enough. We yield by ourselves.
const NEVER_PREEMPT: Duration = Duration::from_secs(365 * 24 * 60 * 60);
/// glommio refuses to start under a lower limit.
const LEAST_LIMIT_BYTES: u64 = 512 * 1024;
const STEP_BYTES: u64 = 32 * 1024;

/// The next soft limit to try. The first executor has the hard one, as glommio probes the kernel only once.
static LIMIT_BYTES: Mutex<Option<u64>> = Mutex::new(None);

pub fn make() -> Result<LocalExecutor, GlommioError<()>> {
    let mut limit = LIMIT_BYTES.lock().unwrap_or_else(PoisonError::into_inner);
    let maximum = getrlimit(Resource::Memlock).maximum;
    loop {
        let lowered = limit.filter(|&limit| maximum.is_some_and(|maximum| limit < maximum));
        setrlimit(Resource::Memlock, Rlimit { current: lowered.or(maximum), maximum })
            .map_err(std::io::Error::from)?;
        let builder = LocalExecutorBuilder::new(Placement::Unbound).io_memory(0).ring_depth(RING_DEPTH);
        let made = builder.preempt_timer(NEVER_PREEMPT).make();
        match (made, lowered) {
            // The user's other processes count too, and may hold any amount.
            (Err(GlommioError::IoError(error)), Some(tried)) if error.kind() == ErrorKind::OutOfMemory => {
                *limit = Some(tried + STEP_BYTES.max(tried / 64));
            }
            (made, _) => {
                limit.get_or_insert(LEAST_LIMIT_BYTES);
                return made;
            }
        }
    }
}

/// Once all executors are made, the store may lock what it maps. That has a count of its own.
pub fn allow_all_locked_memory() -> std::io::Result<()> {
    let maximum = getrlimit(Resource::Memlock).maximum;
    Ok(setrlimit(Resource::Memlock, Rlimit { current: maximum, maximum })?)
}
