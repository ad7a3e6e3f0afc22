//! The bytes that wait for a socket. An idle connection holds no buffer.

use std::cell::RefCell;
use std::mem;

use crate::amqp::Method;

const SPARE_BUFFERS: usize = 128;
const SPARE_BYTES: usize = 4 << 20;

thread_local! {
    /// Emptied buffers and their total capacity. Reusing them saves growing each anew in every turn.
    static SPARE: RefCell<(Vec<Vec<u8>>, usize)> = const { RefCell::new((Vec::new(), 0)) };
}

pub fn drop_spare_outputs() {
    SPARE.take();
}

#[derive(Default)]
pub(super) struct Output {
    bytes: Vec<u8>,
    sent: usize,
}

impl Output {
    #[inline]
    pub fn buffer(&mut self) -> &mut Vec<u8> {
        if self.bytes.capacity() == 0 {
            self.take_spare();
        }
        &mut self.bytes
    }

    fn take_spare(&mut self) {
        SPARE.with_borrow_mut(|(buffers, capacity)| {
            self.bytes = buffers.pop().unwrap_or_default();
            *capacity -= self.bytes.capacity();
        });
    }

    pub fn send(&mut self, channel: u16, method: Method) {
        method.encode(channel, self.buffer());
    }

    #[inline]
    pub fn pending(&self) -> &[u8] {
        &self.bytes[self.sent..]
    }

    pub fn advance(&mut self, count: usize) {
        self.sent += count;
        if self.sent == self.bytes.len() {
            self.clear();
        } else if self.sent >= 2 * self.pending().len() {
            self.bytes.drain(..mem::take(&mut self.sent));
        }
    }

    pub fn clear(&mut self) {
        let mut bytes = mem::take(self).bytes;
        SPARE.with_borrow_mut(|(buffers, capacity)| {
            if bytes.capacity() > 0
                && buffers.len() < SPARE_BUFFERS
                && *capacity + bytes.capacity() <= SPARE_BYTES
            {
                bytes.clear();
                *capacity += bytes.capacity();
                buffers.push(bytes);
            }
        });
    }
}
