//! The source of the time that state machines are told.

use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use crate::message::Now;

/// Made once and copied to every thread, so that all of them agree.
#[derive(Clone, Copy, Debug)]
pub struct Clock {
    started: Instant,
    /// The broker's clock at `started`, since the epoch.
    origin: Duration,
}

impl Clock {
    /// `offset_ms` is how far the broker's clock was ahead of the wall clock when it last ran.
    pub fn start(offset_ms: i64) -> Self {
        let (wall, offset) = (wall(), Duration::from_millis(offset_ms.unsigned_abs()));
        let origin = if offset_ms < 0 { wall.saturating_sub(offset) } else { wall + offset };
        Self { started: Instant::now(), origin }
    }

    #[inline]
    pub fn now(&self) -> Now {
        Now { clock_ms: self.precise().as_millis() as u64, wall_ms: wall().as_millis() as u64 }
    }

    /// How long it is until the broker's clock shows `clock_ms`.
    pub fn until(&self, clock_ms: u64) -> Duration {
        Duration::from_millis(clock_ms).saturating_sub(self.precise())
    }

    fn precise(&self) -> Duration {
        self.origin + self.started.elapsed()
    }
}

fn wall() -> Duration {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default()
}
