//! Frames: a type, a channel and a sized payload.

use super::Malformed;

pub const PROTOCOL_HEADER: [u8; 8] = *b"AMQP\x00\x00\x09\x01";
/// The bytes of a frame that are not payload.
pub const FRAME_OVERHEAD: usize = 8;
/// The least `frame_max` that the specification lets peers agree on.
pub const FRAME_MIN_SIZE: u32 = 4096;
pub(super) const FRAME_END: u8 = 0xCE;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum FrameKind {
    Method = 1,
    Header = 2,
    Body = 3,
    Heartbeat = 8,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Frame<'a> {
    pub kind: FrameKind,
    pub channel: u16,
    pub payload: &'a [u8],
}

impl<'a> Frame<'a> {
    /// The frame at the start of `input`, or `None` until all of it is there.
    ///
    /// Like RabbitMQ, it tolerates clients that take `frame_max` for the limit of the payload alone.
    #[inline]
    pub fn parse(input: &'a [u8], frame_max: u32) -> Result<Option<Self>, Malformed> {
        let Some((&[kind, c0, c1, s0, s1, s2, s3], rest)) = input.split_first_chunk() else {
            return Ok(None);
        };
        let size = u32::from_be_bytes([s0, s1, s2, s3]);
        if size > frame_max {
            return Err(Malformed::FrameTooLarge { size, frame_max });
        }
        let Some(&end) = rest.get(size as usize) else { return Ok(None) };
        if end != FRAME_END {
            return Err(Malformed::FrameEnd(end));
        }
        let kind = match kind {
            1 => FrameKind::Method,
            2 => FrameKind::Header,
            3 => FrameKind::Body,
            8 if size == 0 => FrameKind::Heartbeat,
            8 => return Err(Malformed::PayloadSize),
            _ => return Err(Malformed::FrameKind(kind)),
        };
        Ok(Some(Self { kind, channel: u16::from_be_bytes([c0, c1]), payload: &rest[..size as usize] }))
    }

    /// How many bytes it takes on the wire.
    #[inline]
    pub fn size(&self) -> usize {
        self.payload.len() + FRAME_OVERHEAD
    }

    #[inline]
    pub fn encode(&self, out: &mut Vec<u8>) {
        self.encode_with(out, Vec::extend_from_slice);
    }

    #[inline(always)]
    pub(super) fn encode_with(&self, out: &mut Vec<u8>, put_payload: impl FnOnce(&mut Vec<u8>, &[u8])) {
        out.extend_from_slice(&frame_start::<7>(self.kind, self.channel, self.payload.len()));
        put_payload(out, self.payload);
        out.push(FRAME_END);
    }
}

/// The first seven bytes of a body frame whose payload has yet to come.
#[derive(Clone, Copy)]
pub struct BodyStart {
    pub channel: u16,
    pub payload_size: usize,
}

impl BodyStart {
    pub const BYTES: usize = 7;

    /// `None` if the bytes are anything else, or more.
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let &[kind, c0, c1, s0, s1, s2, s3] = bytes else { return None };
        let payload_size = u32::from_be_bytes([s0, s1, s2, s3]) as usize;
        (kind == FrameKind::Body as u8)
            .then_some(Self { channel: u16::from_be_bytes([c0, c1]), payload_size })
    }

    pub fn to_bytes(self) -> [u8; Self::BYTES] {
        frame_start(FrameKind::Body, self.channel, self.payload_size)
    }
}

/// A frame's first seven bytes, and room for the fixed fields after them, so that one copy writes both.
#[inline]
pub(super) fn frame_start<const N: usize>(kind: FrameKind, channel: u16, payload_size: usize) -> [u8; N] {
    let mut start = [0; N];
    start[0] = kind as u8;
    start[1..3].copy_from_slice(&channel.to_be_bytes());
    start[3..7].copy_from_slice(&(payload_size as u32).to_be_bytes());
    start
}

pub fn write_heartbeat(out: &mut Vec<u8>) {
    Frame { kind: FrameKind::Heartbeat, channel: 0, payload: &[] }.encode(out);
}
