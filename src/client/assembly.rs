//! Puts a published message together from its frames.

use super::Context;
use super::channel::Channel;
use super::publish::marked;
use super::session::Session;
use crate::amqp::{ContentHeader, Frame, FrameKind, MethodId, Properties, Publish, Refusal, ReplyCode};
use crate::message::{Message, View, write_message};

/// Growing copies the message, so it grows in few steps.
const ROOM_FACTOR: usize = 16;

/// A message whose frames did not all come in one read.
pub(super) struct Assembly {
    /// Its flat form so far.
    flat: Vec<u8>,
    mandatory: bool,
    /// The body bytes still to come; `None` before the content header.
    missing: Option<usize>,
}

impl Assembly {
    fn add_body(
        &mut self,
        part: &[u8],
        missing: usize,
        session: &mut Session,
        context: &Context,
    ) -> Result<(), Refusal> {
        session.buffer(part.len(), context)?;
        // Room follows the bytes that came, not the size that was claimed, and ends exactly full.
        if self.flat.capacity() - self.flat.len() < part.len() {
            self.flat.reserve_exact(missing.min(ROOM_FACTOR * (self.flat.len() + part.len())));
        }
        self.flat.extend_from_slice(part);
        self.missing = Some(missing - part.len());
        Ok(())
    }
}

/// The properties and body, if both are whole at the start of `rest`, as they nearly always are.
#[inline(always)]
fn take_content<'a>(rest: &mut &'a [u8], channel: u16, frame_max: u32) -> Option<(&'a [u8], &'a [u8])> {
    let next = |input: &'a [u8], kind| {
        let frame = Frame::parse(input, frame_max).ok()??;
        (frame.kind == kind && frame.channel == channel).then(|| (frame.payload, &input[frame.size()..]))
    };
    let (header, after) = next(rest, FrameKind::Header)?;
    let header = ContentHeader::decode(header).ok()?;
    let (body, after) = if header.body_size == 0 { (&[][..], after) } else { next(after, FrameKind::Body)? };
    (body.len() as u64 == header.body_size).then(|| {
        *rest = after;
        (header.properties, body)
    })
}

#[inline]
fn check_size(size: u64, context: &Context) -> Result<(), Refusal> {
    let limit = context.settings.max_message_size;
    if size > limit {
        return Err(Refusal::precondition(format!(
            "message size {size} is larger than configured max size {limit}"
        )));
    }
    Ok(())
}

impl Channel {
    #[inline(always)]
    pub fn begin_publish(
        &mut self,
        publish: Publish,
        rest: &mut &[u8],
        session: &mut Session,
        context: &mut Context,
    ) -> Result<(), Refusal> {
        let Publish { exchange, routing_key: key, mandatory, immediate } = publish;
        self.method = MethodId::BASIC_PUBLISH;
        if immediate {
            return Err(Refusal::new(ReplyCode::NotImplemented, "immediate=true"));
        }
        let view = View { exchange, key, ..View::default() };
        if let Some((properties, body)) = take_content(rest, self.id.number, session.frame_max) {
            check_size(body.len() as u64, context)?;
            return self.publish(View { properties, body, ..view }, None, mandatory, session, context);
        }
        let mut flat = Vec::new();
        write_message(&mut flat, &view);
        session.buffer(flat.len(), context)?;
        self.assembly = Some(Box::new(Assembly { flat, mandatory, missing: None }));
        Ok(())
    }

    pub fn assemble(
        &mut self,
        frame: Frame,
        session: &mut Session,
        context: &mut Context,
    ) -> Result<(), Refusal> {
        let unexpected = |expected: &str, got: &str| {
            Err(Refusal::new(
                ReplyCode::UnexpectedFrame,
                format!("expected {expected}, got {got} frame instead"),
            ))
        };
        let Some(assembly) = &mut self.assembly else {
            self.method = MethodId::default();
            return unexpected("method frame", "non method");
        };
        match (assembly.missing, frame.kind) {
            (None, FrameKind::Header) => {
                let ContentHeader { body_size, properties } = ContentHeader::decode(frame.payload)?;
                check_size(body_size, context)?;
                session.buffer(properties.len(), context)?;
                let mut flat = Vec::new();
                let view = View { properties, ..View::of(&assembly.flat) };
                write_message(&mut flat, &marked(view, &Properties::decode(properties)?));
                (assembly.flat, assembly.missing) = (flat, Some(body_size as usize));
            }
            (None, _) => return unexpected("content header for class 60", "non content header"),
            (Some(missing), FrameKind::Body) if frame.payload.len() <= missing => {
                assembly.add_body(frame.payload, missing, session, context)?;
            }
            (Some(_), FrameKind::Body) => {
                return Err(Refusal::new(ReplyCode::FrameError, "the body is larger than its header says"));
            }
            (Some(_), _) => return unexpected("content body", "non content body"),
        }
        let Some(assembly) = self.assembly.take_if(|assembly| assembly.missing == Some(0)) else {
            return Ok(());
        };
        session.buffered_bytes -= assembly.flat.len();
        let whole = Message::from_flat(assembly.flat);
        self.publish(whole.view(), Some(&whole), assembly.mandatory, session, context)
    }

    /// Takes the first part of a body frame of this size. False if the frame has to come whole.
    pub fn assemble_early(
        &mut self,
        part: &[u8],
        size: usize,
        session: &mut Session,
        context: &Context,
    ) -> bool {
        let is_next = !self.is_busy() && self.deferred.is_empty();
        let Some(assembly) = self.assembly.as_mut().filter(|_| is_next) else { return false };
        let missing = assembly.missing.filter(|&missing| size <= missing);
        missing.is_some_and(|missing| assembly.add_body(part, missing, session, context).is_ok())
    }

    pub fn abandon_assembly(&mut self, session: &mut Session) {
        if let Some(assembly) = self.assembly.take() {
            session.buffered_bytes -= assembly.flat.len();
        }
    }
}
