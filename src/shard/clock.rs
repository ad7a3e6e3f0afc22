//! The source of the time that state machines are told.

use std::time::{Duration, SystemTime, UNIX_EPOCH};
use std::{io, thread};

use nix::errno::Errno;
use nix::sys::time::TimeSpec;
use nix::sys::timerfd::{self, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};
use nix::time::ClockId;

use crate::message::Now;

/// What is stored of the broker's clock. A start goes on from there, and adds the time that it was down.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ClockMark {
    /// No start sets the clock to less, whatever the wall clock says.
    pub clock_ms: u64,
    /// What a start adds to the wall clock.
    pub offset_ms: i64,
}

impl ClockMark {
    /// A wall clock that has gained on the broker's must not pass for downtime, so the offset falls. It never
    /// rises: a wall clock that is behind may be corrected while the broker is down, and that is no downtime either.
    fn renewed(self, now: Now) -> Self {
        Self { clock_ms: now.clock_ms, offset_ms: self.offset_ms.min(now.offset_ms()) }
    }

    fn resumed_at(self, wall: Duration) -> Duration {
        let offset = Duration::from_millis(self.offset_ms.unsigned_abs());
        let by_wall = if self.offset_ms < 0 { wall.saturating_sub(offset) } else { wall + offset };
        by_wall.max(Duration::from_millis(self.clock_ms))
    }
}

/// Made once and copied to every thread, so that all of them agree.
#[derive(Clone, Copy, Debug)]
pub struct Clock {
    started: Duration,
    /// The broker's clock at `started`, since the epoch.
    origin: Duration,
    started_from: ClockMark,
}

impl Clock {
    pub fn start(mark: ClockMark) -> Self {
        Self { origin: mark.resumed_at(wall()), started: uptime(), started_from: mark }
    }

    pub fn mark(&self) -> ClockMark {
        self.started_from.renewed(self.now())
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
        self.origin + (uptime() - self.started)
    }
}

/// Unlike `Instant`, it goes on while the machine is suspended, as the wall clock does.
fn uptime() -> Duration {
    ClockId::CLOCK_BOOTTIME.now().expect("Linux has this clock").into()
}

/// Calls `on_step` whenever the wall clock is set, from a thread that otherwise sleeps.
pub fn watch_wall_clock(on_step: impl Fn() + Send + 'static) -> io::Result<()> {
    let timer = TimerFd::new(timerfd::ClockId::CLOCK_REALTIME, TimerFlags::TFD_CLOEXEC)?;
    let never = Expiration::OneShot(TimeSpec::new(1 << 33, 0));
    let flags = TimerSetTimeFlags::TFD_TIMER_ABSTIME | TimerSetTimeFlags::TFD_TIMER_CANCEL_ON_SET;
    let watch = move || {
        // Setting the timer reports a step that came since the last wait.
        while let Ok(()) | Err(Errno::ECANCELED) = timer.set(never, flags).and_then(|()| timer.wait()) {
            on_step();
        }
    };
    thread::Builder::new().name("clock".into()).spawn(watch).map(drop)
}

fn wall() -> Duration {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    const UP_MS: u64 = 10;
    const DOWN_MS: u64 = 100;

    /// Each run is how wrong the wall clock is at its start and at its stop. Gives what is counted of each downtime.
    fn downtimes(runs: &[(i64, i64)]) -> Vec<u64> {
        let (mut true_ms, mut mark, mut counted) = (1_000_000_u64, ClockMark::default(), Vec::new());
        for &(at_start, at_stop) in runs {
            let wall = Duration::from_millis(true_ms.saturating_add_signed(at_start));
            let started_ms = mark.resumed_at(wall).as_millis() as u64;
            counted.push(started_ms.checked_sub(mark.clock_ms).expect("it never goes back"));
            let wall_ms = (true_ms + UP_MS).saturating_add_signed(at_stop);
            mark = mark.renewed(Now { clock_ms: started_ms + UP_MS, wall_ms });
            true_ms += UP_MS + DOWN_MS;
        }
        counted.split_off(1)
    }

    #[test]
    fn a_start_with_a_slow_wall_clock_costs_at_most_its_own_downtime() {
        assert_eq!(downtimes(&[(0, 0), (-900_000, 0), (0, 0)]), [0, 100]);
        assert_eq!(downtimes(&[(0, 0), (-30, 0), (0, 0)]), [70, 100]);
    }

    #[test]
    fn a_slow_wall_clock_that_is_corrected_between_runs_gives_back_only_what_it_cost() {
        assert_eq!(downtimes(&[(0, 0), (-900_000, -900_000), (0, 0), (0, 0)]), [0, 200, 100]);
        assert_eq!(downtimes(&[(0, -900_000), (0, 0)]), [100]);
    }

    #[test]
    fn a_step_forward_is_not_taken_for_downtime() {
        assert_eq!(downtimes(&[(0, 900_000), (900_000, 900_000)]), [100]);
    }

    #[test]
    fn what_a_fast_wall_clock_added_is_added_once_and_taken_from_later_downtimes() {
        assert_eq!(downtimes(&[(0, 0), (150, 0), (150, 0), (0, 0), (0, 0), (0, 0)]), [250, 100, 0, 50, 100]);
    }
}
