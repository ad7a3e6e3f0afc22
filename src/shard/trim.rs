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

/// Makes something that lasts as long as the process in a heap of its own. Among the buffers of messages, each
/// such part would keep a page of up to 512 KiB from ever being returned.
pub fn apart<T>(make: impl FnOnce() -> T) -> T {
    use libmimalloc_sys::{mi_heap_get_theap, mi_heap_new, mi_theap_set_default};
    // SAFETY: `mi_heap_new` takes no pointer.
    let heap = unsafe { mi_heap_new() };
    assert!(!heap.is_null(), "out of memory");
    // SAFETY: the heap is never deleted, and only this thread allocates from its part of it.
    let usual = unsafe { mi_theap_set_default(mi_heap_get_theap(heap)) };
    let made = make();
    // SAFETY: it was this thread's default a moment ago.
    unsafe { mi_theap_set_default(usual) };
    made
}

/// Waits for work, and returns free memory if that takes a while. It fails only without a sender.
pub fn receive_or_trim<T>(inbox: &Receiver<T>) -> Result<T, RecvTimeoutError> {
    inbox.recv_timeout(TRIM_AFTER).or_else(|_| {
        return_free_memory();
        Ok(inbox.recv()?)
    })
}
