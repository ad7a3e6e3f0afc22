//! Carries the bytes of many messages to a shard, at one allocation or atomic operation per block.

use std::mem;

use bytes::Bytes;

use super::{Block, Message, View, write_message};

/// New messages are gathered into blocks of at most this size; a larger one gets its own.
const BLOCK_BYTES: usize = 64 * 1024;
/// A block's first size after a quiet turn.
const SMALL_BLOCK_BYTES: usize = 512;

/// Where a message is in its parcel.
#[derive(Clone, Copy, Debug)]
pub struct Enclosed {
    block: u32,
    offset: u32,
    length: u32,
}

impl Enclosed {
    #[inline]
    pub fn flat_len(self) -> usize {
        self.length as usize
    }
}

/// Blocks on their way, each with the heap that it keeps alive.
#[derive(Debug, Default)]
pub struct Parcel(Vec<(Bytes, usize)>);

#[derive(Default)]
pub struct Packer {
    parcel: Parcel,
    /// The block being filled, and the place kept for it in the parcel.
    open: Vec<u8>,
    open_index: u32,
    /// Recently shared blocks. Priority lanes and neighbouring queues alternate between a few.
    shared: [Option<(Block, u32)>; 8],
    next_shared: usize,
    /// The bytes written to this parcel and to the last, by which new blocks are sized.
    written: usize,
    expected: usize,
}

impl Packer {
    /// Copies a message in.
    #[inline(always)]
    pub fn write(&mut self, view: &View) -> Enclosed {
        let length = view.flat_len();
        if self.open.capacity() - self.open.len() < length {
            self.open_block(length);
        }
        let offset = self.open.len();
        write_message(&mut self.open, view);
        self.written += length;
        Enclosed { block: self.open_index, offset: offset as u32, length: length as u32 }
    }

    /// Encloses a message without copying it.
    #[inline(always)]
    pub fn share(&mut self, message: &Message) -> Enclosed {
        let known = self.shared.iter().flatten().find(|(block, _)| block.is_same(&message.block));
        let block = known.map(|&(_, index)| index).unwrap_or_else(|| self.add_shared(&message.block));
        Enclosed { block, offset: message.offset(), length: message.flat_len() as u32 }
    }

    fn add_shared(&mut self, block: &Block) -> u32 {
        let index = self.parcel.0.len() as u32;
        self.parcel.0.push((block.bytes().clone(), block.heap_bytes()));
        self.shared[self.next_shared] = Some((block.clone(), index));
        self.next_shared = (self.next_shared + 1) % self.shared.len();
        index
    }

    fn open_block(&mut self, needed: usize) {
        self.close_block();
        let likely = self.expected.saturating_sub(self.written).max(self.written);
        // In few sizes, since the allocator keeps pages for each.
        let wanted = likely.clamp(SMALL_BLOCK_BYTES, BLOCK_BYTES).next_power_of_two();
        // A whole number of such messages, so that a run of one size wastes nothing.
        self.open = Vec::with_capacity((wanted / needed).max(1) * needed);
        self.open_index = self.parcel.0.len() as u32;
        self.parcel.0.push(Default::default());
    }

    fn close_block(&mut self) {
        let mut open = mem::take(&mut self.open);
        if open.is_empty() {
            return;
        }
        if open.len() < open.capacity() / 4 {
            open = open.as_slice().to_vec();
        }
        let capacity = open.capacity();
        self.parcel.0[self.open_index as usize] = (open.into(), capacity);
    }

    pub fn seal(&mut self) -> Parcel {
        self.close_block();
        self.shared = Default::default();
        self.next_shared = 0;
        self.expected = mem::take(&mut self.written);
        mem::take(&mut self.parcel)
    }
}

impl Parcel {
    /// For a reader that keeps nothing.
    #[inline]
    pub fn view(&self, enclosed: Enclosed) -> View<'_> {
        View::of(self.flat(enclosed))
    }

    #[inline]
    pub fn flat(&self, enclosed: Enclosed) -> &[u8] {
        &self.0[enclosed.block as usize].0[enclosed.offset as usize..][..enclosed.length as usize]
    }

    /// The block that holds the message, unless keeping it would keep a part of a segment loaded.
    pub fn heap_block(&self, enclosed: Enclosed) -> Option<&Bytes> {
        let (bytes, heap) = &self.0[enclosed.block as usize];
        (*heap > 0).then_some(bytes)
    }

    /// For a reader that keeps messages.
    pub fn unpack(self) -> Unpacked {
        Unpacked(self.0.into_iter().map(|(bytes, heap)| Block::charged(bytes, heap)).collect())
    }
}

pub struct Unpacked(Vec<Block>);

impl Unpacked {
    #[inline]
    pub fn message(&self, enclosed: Enclosed) -> Message {
        Message::at(&self.0[enclosed.block as usize], enclosed.offset, enclosed.length)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn copied_and_shared_messages_of_any_size_arrive_whole() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut packer = Packer::default();
        for _ in 0..20 {
            let sent: Vec<_> = (0..random.usize(..60))
                .map(|number| {
                    let limit = 1 << random.usize(..19);
                    let body = vec![number as u8; random.usize(..limit)];
                    let message = Message::opaque(&body);
                    (if random.bool() { packer.share(&message) } else { packer.write(&message.view()) }, body)
                })
                .collect();
            let unpacked = packer.seal().unpack();
            for (enclosed, body) in sent {
                assert_eq!(unpacked.message(enclosed).view().body, body);
            }
        }
    }

    #[test]
    fn a_lone_message_after_a_busy_turn_pins_little() {
        let mut packer = Packer::default();
        let view = View { body: &[0; 100], ..View::default() };
        for _ in 0..10_000 {
            packer.write(&view);
        }
        packer.seal();
        let enclosed = packer.write(&view);
        assert_eq!(packer.seal().unpack().message(enclosed).block().heap_bytes(), view.flat_len());
    }
}
