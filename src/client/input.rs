//! Cuts a connection's input into frames for its channels, and stops reading when it must.

use std::mem;

use super::Context;
use super::channel::{Channel, decode};
use super::connection::{Connection, Phase};
use super::fault::{Fault, Handled};
use crate::amqp::{
    BodyStart, FRAME_OVERHEAD, Frame, FrameKind, Method, MethodId, PROTOCOL_HEADER, ReplyCode,
};
use crate::message::ConnectionId;
use crate::queue::ChannelId;

const FINISH_RETRY_MS: u64 = 100;

impl Connection {
    pub fn receive(&mut self, mut bytes: &[u8], context: &mut Context) {
        self.received_bytes += bytes.len() as u64;
        // Only the frame that the last read cut is copied. The rest is parsed where it lies.
        while !self.input.is_empty() && !self.is_stalled && !bytes.is_empty() {
            bytes = self.pass_on_body(bytes, context);
            let (first, rest) = bytes.split_at(self.missing_bytes().min(bytes.len()));
            self.input.extend_from_slice(first);
            self.parse_kept(context);
            bytes = rest;
        }
        if self.input.is_empty() {
            bytes = &bytes[self.parse(bytes, context)..];
            if let Some((start, payload)) = bytes.split_at_checked(BodyStart::BYTES) {
                self.input.extend_from_slice(start);
                bytes = self.pass_on_body(payload, context);
            }
        }
        self.input.extend_from_slice(bytes);
        self.flush(context);
    }

    /// If the start of a body frame is kept, hands the payload at hand to its message, and keeps the start of a
    /// shorter frame. The last byte stays, so that no message is whole before its frame has ended well.
    fn pass_on_body<'a>(&mut self, bytes: &'a [u8], context: &mut Context) -> &'a [u8] {
        let is_flowing = matches!(self.phase, Phase::Running)
            && !self.is_stalled
            && self.session.has_room()
            && context.alarm.cause.is_none();
        let Some(start) = BodyStart::parse(&self.input[self.parsed..]).filter(|_| is_flowing) else {
            return bytes;
        };
        let is_allowed = start.payload_size <= self.session.frame_max as usize;
        let Some(channel) = self.channels.get_mut(&start.channel).filter(|_| is_allowed) else {
            return bytes;
        };
        let (part, rest) = bytes.split_at(bytes.len().min(start.payload_size.saturating_sub(1)));
        if !channel.assemble_early(part, start.payload_size, &mut self.session, context) {
            return bytes;
        }
        let shorter = BodyStart { payload_size: start.payload_size - part.len(), ..start };
        self.input[self.parsed..].copy_from_slice(&shorter.to_bytes());
        rest
    }

    /// How much more the kept input needs before it can be looked at again.
    fn missing_bytes(&self) -> usize {
        let kept = &self.input[self.parsed..];
        match (&self.phase, kept.first_chunk::<FRAME_OVERHEAD>()) {
            (Phase::ProtocolHeader, _) | (_, None) => FRAME_OVERHEAD.saturating_sub(kept.len()).max(1),
            (_, Some(&[_, _, _, a, b, c, d, _])) => {
                (u32::from_be_bytes([a, b, c, d]) as usize + FRAME_OVERHEAD).saturating_sub(kept.len()).max(1)
            }
        }
    }

    pub(super) fn parse_kept(&mut self, context: &mut Context) {
        let input = mem::take(&mut self.input);
        self.parsed += self.parse(&input[self.parsed..], context);
        if self.parsed == input.len() {
            self.parsed = 0;
        } else if self.is_stalled || self.parsed == 0 {
            self.input = input;
        } else {
            self.input = input[mem::take(&mut self.parsed)..].to_vec();
        }
    }

    /// Takes as many frames as it may, and says how many bytes those were.
    fn parse(&mut self, input: &[u8], context: &mut Context) -> usize {
        let mut rest = input;
        self.is_stalled = false;
        while !rest.is_empty() && !self.is_stalled {
            if self.is_garbled || self.is_ending() {
                return input.len();
            }
            let before = rest.len();
            match self.take_frames(&mut rest, context) {
                Ok(()) if rest.len() == before => break,
                Ok(()) => {}
                Err(fault) => self.fail(fault, context),
            }
        }
        input.len() - rest.len()
    }

    fn take_frames(&mut self, rest: &mut &[u8], context: &mut Context) -> Handled {
        if let Phase::ProtocolHeader = self.phase {
            self.take_protocol_header(rest, context);
            return Ok(());
        }
        let frame = match Frame::parse(rest, self.session.frame_max) {
            Ok(Some(frame)) => frame,
            Ok(None) => return Ok(()),
            Err(malformed) => {
                self.is_garbled = true;
                return Err(Fault::new(malformed, MethodId::default()));
            }
        };
        match self.phase {
            Phase::LoginChecked(_) | Phase::Admission => self.is_stalled = true,
            Phase::Running if frame.channel != 0 => return self.feed_channel(frame.channel, rest, context),
            Phase::Running if !self.session.has_room() => self.is_stalled = true,
            _ => {
                *rest = &rest[frame.size()..];
                return self.handle_own(frame, context);
            }
        }
        Ok(())
    }

    fn take_protocol_header(&mut self, rest: &mut &[u8], context: &mut Context) {
        let Some((header, after)) = rest.split_first_chunk() else { return };
        *rest = after;
        if *header == PROTOCOL_HEADER {
            return self.start(context);
        }
        self.session.output.buffer().extend_from_slice(&PROTOCOL_HEADER);
        self.hang_up(context);
    }

    /// Like RabbitMQ, this limits how many channels there are, and not their numbers.
    fn admit_channel(&mut self, context: &Context) -> Handled {
        let refuse = |whose: &str, limit: u32| {
            let text = format!("number of channels opened has reached the limit of this {whose} ({limit})");
            Fault::with(ReplyCode::NotAllowed, text, Method::ChannelOpen.id())
        };
        if self.channels.len() >= self.channel_max.into() {
            return Err(refuse("connection", self.channel_max.into()));
        }
        let user = &self.session.identity.user;
        let limit = context.topology.user(user).and_then(|user| user.max_channels).unwrap_or(u32::MAX);
        self.counted
            .push(context.settings.channel_counts.add(user, limit).ok_or_else(|| refuse("user", limit))?);
        Ok(())
    }

    /// Hands a run of frames to one channel.
    fn feed_channel(&mut self, number: u16, rest: &mut &[u8], context: &mut Context) -> Handled {
        if !self.channels.contains_key(&number) {
            self.admit_channel(context)?;
        }
        let session = &mut self.session;
        let channel = self.channels.entry(number).or_insert_with(|| {
            Box::new(Channel::new(ChannelId { connection: session.id, number, epoch: self.next_epoch }))
        });
        let was_deferring = !channel.deferred.is_empty();
        let is_alarmed = context.alarm.cause.is_some();
        let is_gated = is_alarmed || context.departed.owe_too_much() && session.counters.published == 0;
        let (mut handled, mut held_back) = (Ok(()), false);
        while handled.is_ok()
            && let Ok(Some(frame)) = Frame::parse(rest, session.frame_max)
            && frame.channel == number
        {
            held_back = is_gated && is_held_back(frame, session.id, context);
            if held_back || !session.has_room() {
                self.is_stalled = true;
                break;
            }
            *rest = &rest[frame.size()..];
            handled = match frame.kind {
                FrameKind::Heartbeat => Err(Fault::with(
                    ReplyCode::UnexpectedFrame,
                    "heartbeat on a channel other than 0",
                    MethodId::default(),
                )),
                _ => channel.receive(frame, rest, session, context),
            };
        }
        // Another channel's commands may follow, and must not overtake these.
        channel.settlements.flush(channel.id, context);
        if !was_deferring && !channel.deferred.is_empty() {
            self.deferring.push(number);
        }
        if self.unflushed.last() != Some(&number) {
            self.unflushed.push(number);
        }
        if held_back && is_alarmed {
            self.set_blocked(context.alarm.cause.as_deref());
            if self.session.buffered_bytes > 0 {
                self.retry_ms = context.now.clock_ms + FINISH_RETRY_MS;
            }
        } else if held_back {
            self.join_line(context);
        }
        handled
    }

    /// A frame for the connection itself, or for a channel when the connection is not running.
    fn handle_own(&mut self, frame: Frame, context: &mut Context) -> Handled {
        if let Phase::AwaitingCloseOk { honours_acks } = self.phase {
            self.handle_while_closing(frame, honours_acks, context);
            return Ok(());
        }
        let method = match frame.kind {
            FrameKind::Heartbeat => return Ok(()),
            FrameKind::Method if frame.channel == 0 => decode(frame.payload)?,
            _ => {
                return Err(Fault::with(ReplyCode::UnexpectedFrame, "unexpected frame", MethodId::default()));
            }
        };
        match (&self.phase, method) {
            (_, Method::ConnectionClose { .. }) => self.drain(true, context),
            // Only tokens can be renewed, and our logins are passwords. RabbitMQ accepts it all the same.
            (Phase::Running, Method::ConnectionUpdateSecret { .. }) => {
                self.session.output.send(0, Method::ConnectionUpdateSecretOk);
            }
            (Phase::Running, _) => {
                return Err(Fault::with(
                    ReplyCode::ChannelError,
                    "unexpected method in connection state running",
                    method.id(),
                ));
            }
            _ => return self.shake_hands(method, context),
        }
        Ok(())
    }
}

/// Whether this frame waits, on a connection that may not publish now.
#[cold]
fn is_held_back(frame: Frame, connection: ConnectionId, context: &mut Context) -> bool {
    match frame.kind {
        FrameKind::Method => MethodId::of(frame.payload) == Some(MethodId::BASIC_PUBLISH),
        _ => context.alarm.cause.is_some() && !context.alarm.lets_finish(connection, context.now.clock_ms),
    }
}
