//! Says when to store the broker's clock between changes to the topology, and logs what the wall clock does.

use std::time::Duration;

use humantime::format_duration;

use crate::message::Now;
use crate::shard::Clock;

/// A smaller difference may only be the time between the readings of the two clocks.
const STEP_MS: i64 = 1000;
/// Bounds how far a start after a crash, with a slow wall clock, can fall behind the last publish.
const SAVE_EVERY_MS: u64 = 60_000;

pub struct ClockWatch {
    clock: Clock,
    saved: Now,
}

impl ClockWatch {
    pub fn new(clock: Clock) -> Self {
        let now = clock.now();
        let behind_ms = now.offset_ms() - clock.mark().offset_ms;
        if behind_ms > STEP_MS {
            tracing::warn!(
                by = %span(behind_ms),
                "the wall clock is behind the last run: the time since does not count towards delays and lifetimes"
            );
        }
        Self { clock, saved: now }
    }

    pub fn is_save_due(&mut self) -> bool {
        self.observe(self.clock.now())
    }

    fn observe(&mut self, now: Now) -> bool {
        let step_ms = self.saved.offset_ms() - now.offset_ms();
        if step_ms.abs() > STEP_MS {
            let direction = if step_ms > 0 { "forward" } else { "back" };
            tracing::warn!(by = %span(step_ms), "the wall clock was set {direction}, which moves no deadline");
        } else if now.clock_ms < self.saved.clock_ms + SAVE_EVERY_MS {
            return false;
        }
        self.saved = now;
        true
    }
}

fn span(length_ms: i64) -> impl std::fmt::Display {
    format_duration(Duration::from_secs(length_ms.unsigned_abs() / 1000))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_save_is_due_after_each_step_and_each_minute() {
        let mut watch = ClockWatch { clock: Clock::start(Default::default()), saved: Now::default() };
        let readings = [(59_999, 0), (60_000, 0), (60_001, 0), (60_002, 5000), (60_003, 5001), (60_004, 0)];
        let due = readings
            .map(|(clock_ms, ahead_ms)| watch.observe(Now { clock_ms, wall_ms: clock_ms + ahead_ms }));
        assert_eq!(due, [false, true, false, true, false, true]);
    }
}
