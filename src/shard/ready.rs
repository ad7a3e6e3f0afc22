//! Tells the shard's one task which of its sockets the reactor has news about.

use std::mem;
use std::sync::{Arc, Mutex, PoisonError};
use std::task::{Wake, Waker};

/// The number is an index into the shard's listeners or sockets. News of a closed socket is harmless.
#[derive(Clone, Copy)]
pub enum Event {
    Acceptable(u32),
    Readable(u32),
    Writable(u32),
}

/// Only the shard's thread takes the lock, which is there because a `Waker` must be `Sync`.
pub struct ReadyList {
    events: Mutex<Vec<Event>>,
    task: Waker,
}

struct Reporter(Arc<ReadyList>, Event);

impl ReadyList {
    pub fn new(task: Waker) -> Arc<Self> {
        Arc::new(Self { events: Mutex::default(), task })
    }

    pub fn waker(self: &Arc<Self>, event: Event) -> Waker {
        Arc::new(Reporter(self.clone(), event)).into()
    }

    /// Moves the news into `events`, which must be empty.
    pub fn take(&self, events: &mut Vec<Event>) {
        mem::swap(&mut *self.events.lock().unwrap_or_else(PoisonError::into_inner), events);
    }
}

impl Wake for Reporter {
    fn wake(self: Arc<Self>) {
        self.0.events.lock().unwrap_or_else(PoisonError::into_inner).push(self.1);
        self.0.task.wake_by_ref();
    }
}
