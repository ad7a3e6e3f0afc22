//! What operators do.

use leveret::amqp::Method;
use leveret::queue::errand::{Action, Task};

use super::{FANNED_OUT, Scenario, declare};
use crate::model::{BROKEN, Queue};

impl Scenario {
    /// Purges the queue, or deletes it and declares it again, and may crash right after the answer.
    pub(super) fn empty(&mut self, queue: Queue) {
        if !FANNED_OUT.contains(&queue) {
            return;
        }
        let deletes = self.random.u8(..3) == 0;
        if deletes {
            self.disconnect(queue);
        }
        self.catch_up();
        self.note(format!("empty {queue:?}, by deleting it: {deletes}"));
        let (name, no_wait) = (&queue.name(), false);
        let request = match deletes {
            true => Method::QueueDelete { queue: name, if_unused: false, if_empty: false, no_wait },
            false => Method::QueuePurge { queue: name, no_wait },
        };
        let done = self.session.publisher.call(&mut self.world, request).is_some();
        self.model.emptied(queue, done, self.world.now.clock_ms);
        match self.random.u8(..3) {
            0 => self.crash(),
            _ => declare(&mut self.session.publisher, &mut self.world, queue),
        }
    }

    /// Of one pending delay. It may crash right after the answer.
    pub(super) fn cancel_or_release(&mut self) {
        self.catch_up();
        let Some(key) = self.random.choice(self.model.pending_delays(self.world.now.clock_ms)) else {
            return;
        };
        let cancels = self.random.bool();
        self.note(format!("end the delay of {key:?}, by cancelling it: {cancels}"));
        let mut task = Task::new(if cancels { Action::Cancel } else { Action::Release });
        task.filter.message_id = Some(key.0.to_string());
        let report = self.world.start_errand("delayed", task);
        self.world.wait_until(|_| report.get().is_some());
        assert!(report.get().is_none_or(|report| report.count == 1), "{BROKEN}: {key:?} is not found");
        if cancels {
            self.model.cancelled(key, report.get().is_some())
        } else {
            self.model.released(key)
        }
        if self.random.u8(..3) == 0 {
            self.crash();
        }
    }

    /// It goes on beside whatever comes next.
    pub(super) fn move_dead_letters(&mut self) {
        let action = match self.random.bool() {
            true => Action::Move(self.world.queue_id(&Queue::Parked.name())),
            false => Action::Replay { user: "guest".into() },
        };
        self.note(format!("{action:?}"));
        self.model.dead_letters_moved(self.world.now.clock_ms);
        self.world.start_errand(&Queue::Dead.name(), Task::new(action));
    }
}
