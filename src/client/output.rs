//! The bytes that wait for a socket. An idle connection holds no buffer.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::mem;

use bytes::{Buf, Bytes};

use crate::amqp::{self, Method};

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
pub struct Output {
    bytes: Vec<u8>,
    sent: usize,
    /// Parts of large bodies, each with its place in `bytes`.
    shared: VecDeque<(usize, Bytes)>,
    shared_bytes: usize,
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

    /// Writes a message's content. A large body that lies in `block` is sent from there.
    #[inline(always)]
    pub fn write_content(
        &mut self,
        channel: u16,
        properties: &[u8],
        body: &[u8],
        frame_max: u32,
        block: Option<&Bytes>,
    ) {
        match block {
            Some(block) => self.share_content(channel, properties, body, frame_max, block),
            None => amqp::write_content(self.buffer(), channel, properties, body, frame_max),
        }
    }

    fn share_content(&mut self, channel: u16, properties: &[u8], body: &[u8], frame_max: u32, block: &Bytes) {
        self.buffer();
        amqp::write_content_with(&mut self.bytes, channel, properties, body, frame_max, |out, payload| {
            self.shared.push_back((out.len(), block.slice_ref(payload)));
        });
        self.shared_bytes += body.len();
    }

    #[inline]
    pub fn pending_bytes(&self) -> usize {
        self.bytes.len() - self.sent + self.shared_bytes
    }

    /// What is to be sent, in order. No part is empty.
    pub fn parts(&self) -> impl Iterator<Item = &[u8]> {
        let mut from = self.sent;
        let last = self.shared.back().map_or(from, |&(place, _)| place);
        let parts = self
            .shared
            .iter()
            .flat_map(move |(place, part)| [&self.bytes[mem::replace(&mut from, *place)..*place], &part[..]]);
        parts.chain([&self.bytes[last..]]).filter(|part| !part.is_empty())
    }

    pub fn advance(&mut self, mut count: usize) {
        while let Some((place, part)) = self.shared.front_mut()
            && count > *place - self.sent
        {
            count -= *place - mem::replace(&mut self.sent, *place);
            let taken = count.min(part.len());
            (count, self.shared_bytes) = (count - taken, self.shared_bytes - taken);
            part.advance(taken);
            self.shared.pop_front_if(|(_, part)| part.is_empty());
        }
        self.sent += count;
        if self.pending_bytes() == 0 {
            self.clear();
        } else if self.sent >= 2 * (self.bytes.len() - self.sent) {
            self.shared.iter_mut().for_each(|(place, _)| *place -= self.sent);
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shared_bodies_come_out_as_copied_ones_do_however_the_socket_takes_them() {
        let mut random = fastrand::Rng::with_seed(1);
        let block = Bytes::from_iter((0..20_000).map(|_| random.u8(..)));
        let (mut output, mut expected, mut sent) = (Output::default(), Vec::new(), Vec::new());
        for _ in 0..500 {
            let body = &block[random.usize(..block.len())..];
            output.write_content(1, &[0, 0], body, 4096, random.bool().then_some(&block));
            amqp::write_content(&mut expected, 1, &[0, 0], body, 4096);
            for _ in 0..random.usize(..6) {
                let boundary = output.parts().take(random.usize(..4)).map(<[u8]>::len).sum();
                let count = if random.bool() { boundary } else { random.usize(..=output.pending_bytes()) };
                sent.extend_from_slice(&output.parts().collect::<Vec<_>>().concat()[..count]);
                output.advance(count);
            }
            assert_eq!(sent.len() + output.pending_bytes(), expected.len());
        }
        sent.extend(output.parts().flatten());
        assert!(sent == expected);
    }
}
