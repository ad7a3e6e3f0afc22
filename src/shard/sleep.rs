//! Arranges the shard's next turn with glommio's timers.
//!
//! Each poll of a `Timer` registers it once more, and after 2³² registrations glommio can no longer
//! cancel one. So a timer here is polled once and always left to fire.

use std::pin::Pin;
use std::task::{Context, Waker};
use std::time::Duration;

use glommio::timer::Timer;

use super::Clock;

/// A longer wait is cut to a power of two, which bounds the timers that are pending together.
const EXACT_WAIT_MS: u64 = 16;
const LONGEST_WAIT_MS: u64 = 1 << 20;

pub struct Sleep {
    task: Waker,
    nudge: Timer,
    /// Pending timers and when each fires, the soonest last.
    pending: Vec<(u64, Timer)>,
}

impl Sleep {
    pub fn new(task: Waker) -> Self {
        Self { task, nudge: Timer::new(Duration::ZERO), pending: Vec::new() }
    }

    /// Asks for a turn once the reactor has looked at the sockets. Waking the task would skip that.
    pub fn briefly(&mut self) {
        let mut pause = Duration::from_nanos(250);
        loop {
            self.nudge.reset(pause);
            if register(&mut self.nudge, &self.task) {
                return;
            }
            pause *= 2;
        }
    }

    /// Asks for a turn no later than `due_ms`.
    pub fn until(&mut self, due_ms: u64, now_ms: u64, clock: &Clock) {
        while self.pending.pop_if(|(at_ms, _)| *at_ms <= now_ms).is_some() {}
        if self.pending.last().is_some_and(|&(at_ms, _)| at_ms <= due_ms) {
            return;
        }
        let wait_ms = due_ms.saturating_sub(now_ms).min(LONGEST_WAIT_MS);
        let at_ms = now_ms + if wait_ms <= EXACT_WAIT_MS { wait_ms } else { 1 << wait_ms.ilog2() };
        let mut timer = Timer::new(clock.until(at_ms));
        if register(&mut timer, &self.task) { self.pending.push((at_ms, timer)) } else { self.briefly() }
    }
}

/// False if the timer had run out already.
fn register(timer: &mut Timer, task: &Waker) -> bool {
    Pin::new(timer).poll(&mut Context::from_waker(task)).is_pending()
}
