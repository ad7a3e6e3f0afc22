//! Immutable bytes that many messages share.

use std::cell::Cell;
use std::rc::Rc;

use bytes::Bytes;

thread_local! {
    static HELD_BYTES: Cell<usize> = const { Cell::new(0) };
}

/// One shard's handle on shared bytes. Cloning it is not atomic; only passing it to another shard is.
#[derive(Clone, Debug)]
pub struct Block(Rc<Held>);

#[derive(Debug)]
struct Held {
    bytes: Bytes,
    charged: usize,
}

impl Drop for Held {
    fn drop(&mut self) {
        HELD_BYTES.set(HELD_BYTES.get() - self.charged);
    }
}

impl Block {
    pub fn from_vec(bytes: Vec<u8>) -> Self {
        let charged = bytes.capacity();
        Self::charged(bytes.into(), charged)
    }

    /// Bytes of a segment, which the store's cache accounts for.
    pub fn uncharged(bytes: Bytes) -> Self {
        Self::charged(bytes, 0)
    }

    pub(super) fn charged(bytes: Bytes, charged: usize) -> Self {
        HELD_BYTES.set(HELD_BYTES.get() + charged);
        Self(Rc::new(Held { bytes, charged }))
    }

    /// The heap that this thread's blocks keep alive, however little of them is still wanted.
    pub fn held_bytes() -> usize {
        HELD_BYTES.get()
    }

    #[inline]
    pub fn bytes(&self) -> &Bytes {
        &self.0.bytes
    }

    /// This block's share of [`Block::held_bytes`].
    pub fn heap_bytes(&self) -> usize {
        self.0.charged
    }

    #[inline]
    pub fn is_same(&self, other: &Self) -> bool {
        Rc::ptr_eq(&self.0, &other.0)
    }
}
