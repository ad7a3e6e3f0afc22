//! The source of the time that state machines are told.

use std::time::{Duration, SystemTime, UNIX_EPOCH};
use std::{io, thread};

use nix::errno::Errno;
use nix::sys::time::TimeSpec;
use nix::sys::timerfd::{self, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};
use nix::time::ClockId;

use crate::message::Now;

/// Made once and copied to every thread, so that all of them agree.
#[derive(Clone, Copy, Debug)]
pub struct Clock {
    started: Duration,
    /// The broker's clock at `started`, since the epoch.
    origin: Duration,
}

impl Clock {
    /// `offset_ms` is how far the broker's clock was ahead of the wall clock when it last ran.
    pub fn start(offset_ms: i64) -> Self {
        let (wall, offset) = (wall(), Duration::from_millis(offset_ms.unsigned_abs()));
        let origin = if offset_ms < 0 { wall.saturating_sub(offset) } else { wall + offset };
        Self { started: uptime(), origin }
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
