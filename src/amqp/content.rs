//! What goes over the wire once for each message.
//!
//! These methods are also in [`Method`](super::Method). Here their names stay bytes, which skips the
//! UTF-8 check and carries a routing key that is not UTF-8, as RabbitMQ does.

use super::frame::{FRAME_END, frame_start};
use super::method::write_method;
use super::wire::{Reader, cut_short, put_short_string};
use super::{FRAME_MIN_SIZE, FRAME_OVERHEAD, Frame, FrameKind, Malformed, MethodId, ReplyCode};

const BASIC_CLASS: u16 = 60;

/// The arguments in a method frame's payload, if the method is `id`.
#[inline]
fn arguments_of(payload: &[u8], id: MethodId) -> Option<Reader<'_>> {
    let mut reader = Reader(payload);
    (reader.array()? == id.to_bytes()).then_some(reader)
}

/// `basic.publish`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Publish<'a> {
    pub exchange: &'a [u8],
    pub routing_key: &'a [u8],
    pub mandatory: bool,
    pub immediate: bool,
}

impl<'a> Publish<'a> {
    /// `None` for any other method and for a malformed one: `Method::decode` tells which.
    #[inline]
    pub fn decode(payload: &'a [u8]) -> Option<Self> {
        let mut reader = arguments_of(payload, MethodId::BASIC_PUBLISH)?;
        let _reserved = reader.u16()?;
        let (exchange, routing_key) = (reader.short_string()?, reader.short_string()?);
        let &[bits] = reader.0 else { return None };
        Some(Self { exchange, routing_key, mandatory: bits & 1 != 0, immediate: bits & 2 != 0 })
    }

    /// Appends a whole frame.
    #[inline]
    pub fn encode(&self, channel: u16, out: &mut Vec<u8>) {
        let (exchange, routing_key) = (cut_short(self.exchange), cut_short(self.routing_key));
        let mut start = frame_start::<13>(FrameKind::Method, channel, 9 + exchange.len() + routing_key.len());
        start[7..11].copy_from_slice(&MethodId::BASIC_PUBLISH.to_bytes());
        out.extend_from_slice(&start);
        put_short_string(out, exchange);
        put_short_string(out, routing_key);
        out.extend_from_slice(&[u8::from(self.mandatory) | u8::from(self.immediate) << 1, FRAME_END]);
    }
}

/// `basic.deliver`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Deliver<'a> {
    pub consumer_tag: &'a [u8],
    pub delivery_tag: u64,
    pub redelivered: bool,
    pub exchange: &'a [u8],
    pub routing_key: &'a [u8],
}

impl<'a> Deliver<'a> {
    /// `None` for any other method and for a malformed one: `Method::decode` tells which.
    #[inline]
    pub fn decode(payload: &'a [u8]) -> Option<Self> {
        let mut reader = arguments_of(payload, MethodId::BASIC_DELIVER)?;
        let deliver = Self {
            consumer_tag: reader.short_string()?,
            delivery_tag: reader.u64()?,
            redelivered: reader.u8()? & 1 != 0,
            exchange: reader.short_string()?,
            routing_key: reader.short_string()?,
        };
        reader.is_empty().then_some(deliver)
    }
}

/// `basic.get-ok`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GetOk<'a> {
    pub delivery_tag: u64,
    pub redelivered: bool,
    pub exchange: &'a [u8],
    pub routing_key: &'a [u8],
    pub message_count: u32,
}

impl<'a> GetOk<'a> {
    /// `None` for any other method and for a malformed one: `Method::decode` tells which.
    pub fn decode(payload: &'a [u8]) -> Option<Self> {
        let mut reader = arguments_of(payload, MethodId::BASIC_GET_OK)?;
        let got = Self {
            delivery_tag: reader.u64()?,
            redelivered: reader.u8()? & 1 != 0,
            exchange: reader.short_string()?,
            routing_key: reader.short_string()?,
            message_count: reader.u32()?,
        };
        reader.is_empty().then_some(got)
    }
}

/// `basic.ack`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ack {
    pub delivery_tag: u64,
    pub multiple: bool,
}

impl Ack {
    /// `None` for any other method and for a malformed one: `Method::decode` tells which.
    #[inline]
    pub fn decode(payload: &[u8]) -> Option<Self> {
        let mut reader = arguments_of(payload, MethodId::BASIC_ACK)?;
        let delivery_tag = reader.u64()?;
        let &[bits] = reader.0 else { return None };
        Some(Self { delivery_tag, multiple: bits & 1 != 0 })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ContentHeader<'a> {
    pub body_size: u64,
    /// The flags and the list, not yet checked: `Properties::decode` does that.
    pub properties: &'a [u8],
}

impl<'a> ContentHeader<'a> {
    #[inline]
    pub fn decode(payload: &'a [u8]) -> Result<Self, Malformed> {
        let Some((&[c0, c1, w0, w1, ref size @ ..], properties)) = payload.split_first_chunk::<12>() else {
            return Err(Malformed::PayloadSize);
        };
        let (class, weight) = (u16::from_be_bytes([c0, c1]), u16::from_be_bytes([w0, w1]));
        if (class, weight) != (BASIC_CLASS, 0) {
            return Err(Malformed::ContentClass { class, weight });
        }
        Ok(Self { body_size: u64::from_be_bytes(*size), properties })
    }
}

/// Writes a content header and the body, cut into frames of at most `frame_max` bytes.
#[inline(always)]
pub fn write_content(out: &mut Vec<u8>, channel: u16, properties: &[u8], body: &[u8], frame_max: u32) {
    write_content_with(out, channel, properties, body, frame_max, Vec::extend_from_slice);
}

/// As [`write_content`], for a caller that has its own way to put the parts of the body in their places.
#[inline(always)]
pub fn write_content_with(
    out: &mut Vec<u8>,
    channel: u16,
    properties: &[u8],
    body: &[u8],
    frame_max: u32,
    mut put_payload: impl FnMut(&mut Vec<u8>, &[u8]),
) {
    let mut start = frame_start::<19>(FrameKind::Header, channel, 12 + properties.len());
    start[7..9].copy_from_slice(&BASIC_CLASS.to_be_bytes());
    start[11..].copy_from_slice(&(body.len() as u64).to_be_bytes());
    out.extend_from_slice(&start);
    out.extend_from_slice(properties);
    out.push(FRAME_END);
    for payload in body.chunks(frame_max.max(FRAME_MIN_SIZE) as usize - FRAME_OVERHEAD) {
        Frame { kind: FrameKind::Body, channel, payload }.encode_with(out, &mut put_payload);
    }
}

#[inline(always)]
pub fn write_deliver(
    out: &mut Vec<u8>,
    channel: u16,
    consumer_tag: &[u8],
    delivery_tag: u64,
    redelivered: bool,
    exchange: &[u8],
    routing_key: &[u8],
) {
    let (consumer_tag, exchange, routing_key) =
        (cut_short(consumer_tag), cut_short(exchange), cut_short(routing_key));
    let size = 16 + consumer_tag.len() + exchange.len() + routing_key.len();
    let mut start = frame_start::<12>(FrameKind::Method, channel, size);
    start[7..11].copy_from_slice(&MethodId::BASIC_DELIVER.to_bytes());
    start[11] = consumer_tag.len() as u8;
    out.extend_from_slice(&start);
    out.extend_from_slice(consumer_tag);
    let mut middle = [u8::from(redelivered); 9];
    middle[..8].copy_from_slice(&delivery_tag.to_be_bytes());
    out.extend_from_slice(&middle);
    put_short_string(out, exchange);
    put_short_string(out, routing_key);
    out.push(FRAME_END);
}

#[inline]
pub fn write_ack(out: &mut Vec<u8>, channel: u16, delivery_tag: u64, multiple: bool) {
    let mut frame = frame_start::<21>(FrameKind::Method, channel, 13);
    frame[7..11].copy_from_slice(&MethodId::BASIC_ACK.to_bytes());
    frame[11..19].copy_from_slice(&delivery_tag.to_be_bytes());
    frame[19..].copy_from_slice(&[u8::from(multiple), FRAME_END]);
    out.extend_from_slice(&frame);
}

pub fn write_get_ok(
    out: &mut Vec<u8>,
    channel: u16,
    delivery_tag: u64,
    redelivered: bool,
    exchange: &[u8],
    routing_key: &[u8],
    message_count: u32,
) {
    write_method(out, channel, MethodId::BASIC_GET_OK, |out| {
        out.extend_from_slice(&delivery_tag.to_be_bytes());
        out.push(u8::from(redelivered));
        put_short_string(out, exchange);
        put_short_string(out, routing_key);
        out.extend_from_slice(&message_count.to_be_bytes());
    });
}

/// Writes `basic.return`, with the code's name as its text.
pub fn write_return(out: &mut Vec<u8>, channel: u16, code: ReplyCode, exchange: &[u8], routing_key: &[u8]) {
    write_method(out, channel, MethodId::BASIC_RETURN, |out| {
        out.extend_from_slice(&(code as u16).to_be_bytes());
        put_short_string(out, code.name().as_bytes());
        put_short_string(out, exchange);
        put_short_string(out, routing_key);
    });
}
