//! Gives free memory back to the kernel. The allocator does so only on a thread that keeps using it, so each
//! thread asks once its work has ended.

use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::Duration;

use crate::store::drop_spare_buffers;

pub const TRIM_AFTER: Duration = Duration::from_secs(1);
/// A growing backlog scatters its few megabytes over the allocator's pages, so they are returned this often.
const BACKLOG_TRIM_MS: u64 = 10;

#[derive(Debug, PartialEq)]
pub(super) enum Trim {
    DuringBacklog,
    AfterBacklog,
    Idle,
}

/// When a shard trims.
#[derive(Default)]
pub(super) struct Trims {
    idle_ms: Option<u64>,
    backlog_ms: Option<u64>,
    /// Since `backlog_ms` was set.
    has_built_backlog: bool,
}

impl Trims {
    /// To be called after each turn.
    pub fn next(&mut self, now_ms: u64, worked: bool, is_building_backlog: bool) -> Option<Trim> {
        let take_due = |due_ms: &mut Option<u64>| due_ms.take_if(|due_ms| *due_ms <= now_ms);
        self.has_built_backlog |= is_building_backlog;
        let of_backlog = take_due(&mut self.backlog_ms)
            .map(|_| if self.has_built_backlog { Trim::DuringBacklog } else { Trim::AfterBacklog });
        if self.backlog_ms.is_none() && std::mem::take(&mut self.has_built_backlog) {
            self.backlog_ms = Some(now_ms + BACKLOG_TRIM_MS);
        }
        if worked {
            self.idle_ms = Some(now_ms + TRIM_AFTER.as_millis() as u64);
        }
        take_due(&mut self.idle_ms).map(|_| Trim::Idle).or(of_backlog)
    }

    /// Only the idle trim is worth waking up for.
    pub fn deadline(&self) -> Option<u64> {
        self.idle_ms
    }
}

/// Of the calling thread.
pub fn return_free_memory() {
    drop_spare_buffers();
    // SAFETY: `mi_collect` takes no pointer, and may be called on any thread at any time.
    unsafe { libmimalloc_sys::mi_collect(true) }
}

/// Waits for work, and returns free memory if that takes a while. It fails only without a sender.
pub fn receive_or_trim<T>(inbox: &Receiver<T>) -> Result<T, RecvTimeoutError> {
    inbox.recv_timeout(TRIM_AFTER).or_else(|_| {
        return_free_memory();
        Ok(inbox.recv()?)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shard_trims_while_a_backlog_grows_once_after_it_and_once_when_idle() {
        let mut trims = Trims::default();
        let due: Vec<_> = (0..3000).filter_map(|ms| Some((ms, trims.next(ms, ms <= 100, ms < 5)?))).collect();
        assert_eq!(due, [(10, Trim::DuringBacklog), (20, Trim::AfterBacklog), (1100, Trim::Idle)]);
        assert_eq!(trims.deadline(), None);
    }
}
