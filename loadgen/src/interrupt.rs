//! Ctrl-C ends a run with an error, so that it cleans up as after any other. A second one exits at once.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use signal_hook::consts::{SIGINT, SIGTERM};

pub const EXIT_CODE: u8 = 130;

static INTERRUPTED: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);

pub fn install() -> std::io::Result<()> {
    for signal in [SIGINT, SIGTERM] {
        signal_hook::flag::register_conditional_shutdown(signal, EXIT_CODE.into(), INTERRUPTED.clone())?;
        signal_hook::flag::register(signal, INTERRUPTED.clone())?;
    }
    Ok(())
}

pub fn happened() -> bool {
    INTERRUPTED.load(Ordering::Relaxed)
}

pub fn check() -> anyhow::Result<()> {
    anyhow::ensure!(!happened(), "interrupted");
    Ok(())
}

/// How the error of a run that passed its time limit begins.
pub const TIMED_OUT: &str = "timed out";

/// Ends one run as Ctrl-C does, when its time is up.
#[derive(Clone, Copy)]
pub struct Deadline {
    start: Instant,
    limit: Duration,
}

impl Deadline {
    pub fn after(limit: Option<Duration>) -> Self {
        Self { start: Instant::now(), limit: limit.unwrap_or(Duration::MAX) }
    }

    pub fn check(&self) -> anyhow::Result<()> {
        anyhow::ensure!(self.start.elapsed() <= self.limit, "{TIMED_OUT} after {:?}", self.limit);
        check()
    }
}
