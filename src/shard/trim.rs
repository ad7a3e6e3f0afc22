//! Gives free memory back to the kernel. The allocator does so only on a thread that keeps using it, so each
//! thread asks once its work has ended.

use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::Duration;

use crate::store::drop_spare_buffers;

pub const TRIM_AFTER: Duration = Duration::from_secs(1);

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
