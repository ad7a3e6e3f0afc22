//! The flat form of a message, which is the same in memory and on disk.
//!
//! Eight bytes (exchange length, key length, flags, priority, and the properties' length as a
//! little-endian `u32`) are followed by the exchange, the routing key, the properties and the body.

use std::ops::BitOr;

use smallvec::SmallVec;

use super::Block;
use crate::amqp::Properties;

const PREFIX_BYTES: usize = 8;

/// What the broker learned when the message arrived, so that it need not decode the properties again.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Flags(u8);

impl Flags {
    pub const NONE: Self = Self(0);
    pub const PERSISTENT: Self = Self(1);
    /// It has the `expiration` property.
    pub const EXPIRES: Self = Self(2);
    /// It has a `BCC` header, which routes it but must not reach a consumer.
    pub const BLIND_COPIES: Self = Self(4);
    /// Its `x-death` header is the broker's own, and not one that a client sent.
    pub const DIED: Self = Self(8);
    /// A dead-letter routing key has replaced all its keys, so `CC` and `BCC` route it no more.
    pub const KEY_REPLACED: Self = Self(16);

    #[inline]
    pub fn contains(self, other: Self) -> bool {
        self.0 & other.0 == other.0
    }

    #[inline]
    pub fn with(self, other: Self, present: bool) -> Self {
        Self(if present { self.0 | other.0 } else { self.0 & !other.0 })
    }
}

impl BitOr for Flags {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        self.with(other, true)
    }
}

/// The parts of a message. `exchange` and `key` are short strings, of at most 255 bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct View<'a> {
    pub exchange: &'a [u8],
    pub key: &'a [u8],
    /// The property flags and list, as they arrived.
    pub properties: &'a [u8],
    pub body: &'a [u8],
    pub flags: Flags,
    pub priority: u8,
}

impl<'a> View<'a> {
    /// The parts of bytes that [`write_message`] wrote.
    #[inline(always)]
    pub fn of(flat: &'a [u8]) -> Self {
        Self::parse(flat).expect("a message's lengths are checked when it is made")
    }

    /// `None` if the bytes are shorter than their stated parts.
    #[inline(always)]
    pub fn parse(flat: &'a [u8]) -> Option<Self> {
        let (&[exchange, key, flags, priority, a, b, c, d], rest) = flat.split_first_chunk()?;
        let (exchange, rest) = rest.split_at_checked(exchange.into())?;
        let (key, rest) = rest.split_at_checked(key.into())?;
        let (properties, body) = rest.split_at_checked(u32::from_le_bytes([a, b, c, d]) as usize)?;
        Some(Self { exchange, key, properties, body, flags: Flags(flags), priority })
    }

    /// The routing key, then those that the `CC` and `BCC` headers add.
    pub fn routing_keys(&self, properties: &Properties<'a>) -> SmallVec<&'a [u8], 4> {
        let headers = ["CC", "BCC"].into_iter().filter(|_| !self.flags.contains(Flags::KEY_REPLACED));
        let copies =
            headers.filter_map(|name| properties.header(name)?.as_array()).flat_map(|keys| keys.iter());
        [self.key].into_iter().chain(copies.filter_map(|key| key.as_bytes())).collect()
    }

    #[inline]
    pub fn flat_len(&self) -> usize {
        PREFIX_BYTES + self.exchange.len() + self.key.len() + self.properties.len() + self.body.len()
    }
}

/// Appends the flat form. The body comes last, so a caller may go on appending to it.
#[inline(always)]
pub fn write_message(out: &mut Vec<u8>, view: &View) {
    assert!(view.exchange.len() <= 255 && view.key.len() <= 255, "not a short string");
    out.reserve(view.flat_len());
    let [a, b, c, d] = (view.properties.len() as u32).to_le_bytes();
    let (exchange, key) = (view.exchange.len() as u8, view.key.len() as u8);
    out.extend_from_slice(&[exchange, key, view.flags.0, view.priority, a, b, c, d]);
    out.extend_from_slice(view.exchange);
    out.extend_from_slice(view.key);
    out.extend_from_slice(view.properties);
    out.extend_from_slice(view.body);
}

/// A flat message inside a shared block.
#[derive(Clone, Debug)]
pub struct Message {
    pub(super) block: Block,
    /// Its offset, and above that its length. As one word it is copied without stalling on two stores.
    place: u64,
}

impl Message {
    #[inline(always)]
    pub(super) fn at(block: &Block, offset: u32, length: u32) -> Self {
        Self { block: block.clone(), place: u64::from(length) << 32 | u64::from(offset) }
    }

    #[inline(always)]
    pub(super) fn offset(&self) -> u32 {
        self.place as u32
    }

    /// `None` unless that part of the block holds a flat message.
    #[inline]
    pub fn from_block(block: &Block, offset: usize, length: usize) -> Option<Self> {
        View::parse(block.bytes().get(offset..offset.checked_add(length)?)?)?;
        Some(Self::at(block, offset.try_into().ok()?, length.try_into().ok()?))
    }

    /// A message in a block of its own.
    pub fn new(view: &View) -> Self {
        let mut flat = Vec::with_capacity(view.flat_len());
        write_message(&mut flat, view);
        Self::from_flat(flat)
    }

    /// Takes over what [`write_message`] wrote.
    pub fn from_flat(flat: Vec<u8>) -> Self {
        let length = flat.len();
        Self::from_block(&Block::from_vec(flat), 0, length).expect("a flat message under 4 GiB")
    }

    /// Bytes of the broker's own, to be kept in a lane.
    pub fn opaque(body: &[u8]) -> Self {
        Self::new(&View { body, ..View::default() })
    }

    #[inline]
    pub fn as_bytes(&self) -> &[u8] {
        &self.block.bytes()[self.offset() as usize..][..self.flat_len()]
    }

    #[inline]
    pub fn flat_len(&self) -> usize {
        (self.place >> 32) as usize
    }

    #[inline(always)]
    pub fn view(&self) -> View<'_> {
        View::of(self.as_bytes())
    }

    #[inline(always)]
    pub fn body_len(&self) -> usize {
        self.view().body.len()
    }

    pub fn block(&self) -> &Block {
        &self.block
    }

    /// Whether both are the very same bytes in memory, as the copies of a fanout are.
    #[inline]
    pub fn is_same(&self, other: &Self) -> bool {
        self.place == other.place && self.block.is_same(&other.block)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SAMPLE: View = View {
        exchange: b"orders",
        key: b"eu.paid",
        properties: &[0, 0],
        body: b"{}",
        flags: Flags::PERSISTENT,
        priority: 7,
    };

    #[test]
    fn a_message_gives_back_its_parts() {
        assert_eq!(Message::new(&SAMPLE).view(), SAMPLE);
    }

    #[test]
    fn bytes_shorter_than_their_stated_parts_are_no_message() {
        let whole = Message::new(&SAMPLE);
        let before_body = whole.flat_len() - SAMPLE.body.len();
        for length in 0..whole.flat_len() + 2 {
            let fits = (before_body..=whole.flat_len()).contains(&length);
            assert_eq!(Message::from_block(whole.block(), 0, length).is_some(), fits, "{length}");
        }
    }

    #[test]
    fn a_block_is_counted_until_its_last_message_goes() {
        let before = Block::held_bytes();
        let first = Message::new(&SAMPLE);
        let second = first.clone();
        drop(first);
        assert_eq!(Block::held_bytes() - before, SAMPLE.flat_len());
        drop(second);
        assert_eq!(Block::held_bytes(), before);
    }

    #[test]
    fn each_flag_is_stored_as_in_format_1() {
        let all = [Flags::PERSISTENT, Flags::EXPIRES, Flags::BLIND_COPIES, Flags::DIED, Flags::KEY_REPLACED];
        for (flags, byte) in all.into_iter().zip([1, 2, 4, 8, 16]) {
            let stored = [&[6, 7, byte, 7, 2, 0, 0, 0][..], b"orderseu.paid\0\0{}"].concat();
            assert_eq!(Message::new(&View { flags, ..SAMPLE }).as_bytes(), stored);
        }
    }
}
