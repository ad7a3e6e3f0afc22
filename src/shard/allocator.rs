//! mimalloc, with a second heap for what a shard makes at its start. Among the buffers of messages, each such
//! object would keep a page of up to 512 KiB from ever being returned.

use std::alloc::{GlobalAlloc, Layout};
use std::ptr::NonNull;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicPtr, Ordering};

use libmimalloc_sys::{
    mi_heap_get_theap, mi_heap_new, mi_heap_of, mi_heap_t, mi_theap_get_default, mi_theap_get_heap,
    mi_theap_set_default, mi_theap_t, mi_thread_heap_release,
};
use mimalloc::MiMalloc;

/// A program that starts shards and uses mimalloc must use it through this.
pub struct Allocator;

// SAFETY: each call goes to mimalloc with its caller's promises, or is made of such calls.
unsafe impl GlobalAlloc for Allocator {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        unsafe { MiMalloc.alloc(layout) }
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        unsafe { MiMalloc.alloc_zeroed(layout) }
    }

    #[inline]
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        unsafe { MiMalloc.dealloc(block, layout) }
    }

    /// mimalloc refuses to move a block from one heap to another.
    #[inline]
    unsafe fn realloc(&self, block: *mut u8, layout: Layout, new_size: usize) -> *mut u8 {
        unsafe {
            if mi_heap_of(block.cast()) == mi_theap_get_heap(mi_theap_get_default()) {
                return MiMalloc.realloc(block, layout, new_size);
            }
            let moved = self.alloc(Layout::from_size_align_unchecked(new_size, layout.align()));
            if !moved.is_null() {
                moved.copy_from_nonoverlapping(block, layout.size().min(new_size));
                self.dealloc(block, layout);
            }
            moved
        }
    }
}

/// While this lives, its thread allocates from the second heap. A thread can have only one, once.
pub(super) struct LastingHeap {
    usual: *mut mi_theap_t,
}

impl LastingHeap {
    pub fn enter() -> Self {
        // SAFETY: the heap is never deleted, and any thread may ask for its own part of it.
        Self { usual: unsafe { mi_theap_set_default(mi_heap_get_theap(lasting_heap())) } }
    }
}

impl Drop for LastingHeap {
    fn drop(&mut self) {
        // SAFETY: `usual` was this thread's default, as the pointer keeps `self` from changing threads. The part
        // that is released is then no longer in use; its objects stay valid, and any thread may free them.
        unsafe {
            mi_theap_set_default(self.usual);
            mi_thread_heap_release(lasting_heap());
        }
    }
}

fn lasting_heap() -> *mut mi_heap_t {
    // SAFETY: `mi_heap_new` takes no pointer.
    static HEAP: LazyLock<AtomicPtr<mi_heap_t>> = LazyLock::new(|| unsafe { mi_heap_new() }.into());
    NonNull::new(HEAP.load(Ordering::Relaxed)).expect("memory for a heap").as_ptr()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_block_keeps_its_bytes_as_it_grows_into_the_lasting_heap_and_out_again() {
        let layout = |size| Layout::from_size_align(size, 4096).unwrap();
        // SAFETY: each block is used within its size, and given back with its layout.
        unsafe {
            let first = Allocator.alloc(layout(10));
            first.write_bytes(7, 10);
            let lasting = LastingHeap::enter();
            let second = Allocator.realloc(first, layout(10), 20_000);
            assert_eq!(mi_heap_of(second.cast()), lasting_heap());
            drop(lasting);
            let third = Allocator.realloc(second, layout(20_000), 8);
            assert_eq!(mi_heap_of(third.cast()), libmimalloc_sys::mi_heap_main());
            assert_eq!(*third.cast::<[u8; 8]>(), [7; 8]);
            Allocator.dealloc(third, layout(8));
        }
    }
}
