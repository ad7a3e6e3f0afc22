//! The one timer that each connection and each queue has in the shard's wheel.

use crate::message::{ConnectionId, QueueId};
use crate::timer::{TimerKey, Wheel};

#[derive(Clone, Copy)]
pub(super) enum Sleeper {
    Connection(ConnectionId),
    Queue(QueueId),
}

#[derive(Default)]
pub(super) struct AlarmClock(Option<(u64, TimerKey)>);

impl AlarmClock {
    /// Only ever moves it earlier. Waking for nothing is cheaper than moving it with each message.
    #[inline]
    pub fn set(&mut self, deadline: Option<u64>, sleeper: Sleeper, wheel: &mut Wheel<Sleeper>) {
        if let Some(due_ms) = deadline.filter(|&due_ms| self.0.is_none_or(|(set_ms, _)| due_ms < set_ms)) {
            self.cancel(wheel);
            self.0 = Some((due_ms, wheel.insert(due_ms, sleeper)));
        }
    }

    pub fn cancel(&mut self, wheel: &mut Wheel<Sleeper>) {
        if let Some((_, key)) = self.0.take() {
            wheel.cancel(key);
        }
    }
}
