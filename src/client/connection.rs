//! A connection: cuts its input into frames for its channels, and stops reading when it must.

use std::mem;
use std::sync::Arc;

use foldhash::HashMap;

use super::channel::{Channel, State, decode};
use super::flow::Flow;
use super::handshake::HANDSHAKE_FRAME_MAX;
use super::output::Output;
use super::session::{Capabilities, Fault, Handled, Session};
use super::{Context, Identity, Mechanism, Peer};
use crate::amqp::{
    FRAME_OVERHEAD, FieldTable, Frame, FrameKind, Method, MethodId, PROTOCOL_HEADER, ReplyCode,
};
use crate::message::{ConnectionId, Now, Parcel};
use crate::queue::{ChannelId, Event};
use crate::topology::Outcome;

/// Past this, one channel's wait for an answer holds up the others of its connection.
const DEFERRED_BYTES: usize = 256 * 1024;
const FINISH_RETRY_MS: u64 = 100;

pub(super) enum Phase {
    ProtocolHeader,
    StartOk,
    /// The user, if the login was right. The answer is yet to be sent.
    LoginChecked(Option<Arc<str>>),
    TuneOk,
    Open,
    /// The control thread is counting it against the limits.
    Admission,
    Running,
    /// The broker has sent `connection.close`. Settlements that were on their way still count.
    AwaitingCloseOk {
        honours_acks: bool,
    },
    /// Its channels are finishing what they were sent, and closing. `answer` is whether to send `close-ok`.
    Draining {
        answer: bool,
    },
    /// The control thread is deleting its exclusive queues.
    Leaving {
        answer: bool,
    },
    /// Only the last output remains to be sent.
    Done,
}

/// Feed it with [`receive`](Self::receive), [`handle_events`](Self::handle_events), [`changed`](Self::changed)
/// and [`tick`](Self::tick); after any of them, send its [`output`](Self::output).
pub struct Connection {
    pub(super) session: Session,
    pub(super) peer: Peer,
    pub(super) phase: Phase,
    pub(super) channels: HashMap<u16, Box<Channel>>,
    /// Input that is not a whole frame yet, or that has to wait. The first `parsed` bytes are done with.
    input: Vec<u8>,
    parsed: usize,
    /// It has a whole frame that it may not take now.
    pub(super) is_stalled: bool,
    /// An alarm keeps it from publishing.
    pub(super) is_blocked: bool,
    /// The frames' boundaries are lost, so all further input is discarded.
    is_garbled: bool,
    pub(super) is_admitted: bool,
    pub(super) is_disconnected: bool,
    /// Whether its closing counts as a return of the messages that it holds.
    pub(super) counts_returns: bool,
    /// Channels with frames deferred, and those with something to flush.
    deferring: Vec<u16>,
    unflushed: Vec<u16>,
    next_epoch: u32,

    pub(super) channel_max: u16,
    pub(super) heartbeat_seconds: u16,
    pub(super) mechanism: Mechanism,
    pub(super) client_properties: FieldTable,
    pub(super) connected_at_ms: u64,
    pub(super) received_bytes: u64,
    pub(super) sent_bytes: u64,
    pub(super) pulse: super::keepalive::Pulse,
    /// The end of the handshake, of the wait for `close-ok`, or of the next half of a heartbeat.
    pub(super) deadline_ms: u64,
    /// When to ask again whether it may finish a message during an alarm.
    pub(super) retry_ms: u64,
}

impl Connection {
    pub fn new(id: ConnectionId, peer: Peer, context: &Context) -> Self {
        let session = Session {
            id,
            identity: Identity::default(),
            capabilities: Capabilities::default(),
            frame_max: HANDSHAKE_FRAME_MAX,
            output: Output::default(),
            flow: Flow::new(context.post.shard_count()),
            muted: false,
            deferred_bytes: 0,
            buffered_bytes: 0,
            consumer_deadline_ms: u64::MAX,
            has_exclusive_queues: false,
            gets: Default::default(),
            consumer_bytes: Default::default(),
            counters: Default::default(),
        };
        Self {
            session,
            peer,
            phase: Phase::ProtocolHeader,
            channels: HashMap::default(),
            input: Vec::new(),
            parsed: 0,
            is_stalled: false,
            is_blocked: false,
            is_garbled: false,
            is_admitted: false,
            is_disconnected: false,
            counts_returns: true,
            deferring: Vec::new(),
            unflushed: Vec::new(),
            next_epoch: 0,
            channel_max: context.settings.channel_max,
            heartbeat_seconds: 0,
            mechanism: Mechanism::Plain,
            client_properties: FieldTable::default(),
            connected_at_ms: context.now.wall_ms,
            received_bytes: 0,
            sent_bytes: 0,
            pulse: Default::default(),
            retry_ms: u64::MAX,
            deadline_ms: context.now.clock_ms + context.settings.handshake_timeout_ms,
        }
    }

    /// Skips the handshake, for a caller inside the broker that has checked the login itself.
    pub fn assume(&mut self, identity: Identity, context: &Context) {
        self.session.identity = identity;
        self.session.frame_max = context.settings.frame_max.max(HANDSHAKE_FRAME_MAX);
        self.run(context.now);
    }

    pub(super) fn run(&mut self, now: Now) {
        self.phase = Phase::Running;
        self.schedule_pulse(now);
    }

    pub fn id(&self) -> ConnectionId {
        self.session.id
    }

    /// `None` until it has logged in.
    pub fn identity(&self) -> Option<&Identity> {
        Some(&self.session.identity).filter(|identity| !identity.user.is_empty())
    }

    pub fn wants_input(&self) -> bool {
        !self.is_stalled && !self.is_disconnected
    }

    pub fn output(&self) -> &[u8] {
        self.session.output.pending()
    }

    /// True if something waited for room in the output, and needs [`resume`](Self::resume).
    pub fn sent(&mut self, count: usize, context: &mut Context) -> bool {
        self.session.output.advance(count);
        self.sent_bytes += count as u64;
        self.return_credit(context);
        self.is_stalled || !self.deferring.is_empty() || !self.session.gets.line.is_empty()
    }

    pub fn receive(&mut self, mut bytes: &[u8], context: &mut Context) {
        self.received_bytes += bytes.len() as u64;
        // Only the frame that the last read cut is copied. The rest is parsed where it lies.
        while !self.input.is_empty() && !self.is_stalled && !bytes.is_empty() {
            let (first, rest) = bytes.split_at(self.missing_bytes().min(bytes.len()));
            self.input.extend_from_slice(first);
            self.parse_kept(context);
            bytes = rest;
        }
        if self.input.is_empty() {
            bytes = &bytes[self.parse(bytes, context)..];
        }
        self.input.extend_from_slice(bytes);
        self.flush(context);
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

    fn parse_kept(&mut self, context: &mut Context) {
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
            Phase::Running if !self.has_room() => self.is_stalled = true,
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

    fn has_room(&self) -> bool {
        has_room(&self.session)
    }

    /// Like RabbitMQ, this limits how many channels there are, and not their numbers.
    fn admit_channel(&self, context: &Context) -> Handled {
        let user = context.topology.user(&self.session.identity.user);
        let limit = user.and_then(|user| user.max_channels).unwrap_or(u32::MAX).min(self.channel_max.into());
        if self.channels.len() < limit as usize {
            return Ok(());
        }
        let text =
            format!("number of channels opened has reached the limit of this connection or user ({limit})");
        Err(Fault::with(ReplyCode::NotAllowed, text, Method::ChannelOpen.id()))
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
        let (mut handled, mut blocked) = (Ok(()), false);
        while handled.is_ok()
            && let Ok(Some(frame)) = Frame::parse(rest, session.frame_max)
            && frame.channel == number
        {
            blocked = context.alarm.cause.is_some() && is_blocked(frame, session.id, context);
            if blocked || !has_room(session) {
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
        if blocked {
            self.set_blocked(context.alarm.cause.as_deref());
            if self.session.buffered_bytes > 0 {
                self.retry_ms = context.now.clock_ms + FINISH_RETRY_MS;
            }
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

    pub(super) fn set_blocked(&mut self, cause: Option<&str>) {
        if mem::replace(&mut self.is_blocked, cause.is_some()) != cause.is_some()
            && self.session.capabilities.blocked
            && !self.session.muted
        {
            let notice =
                cause.map_or(Method::ConnectionUnblocked, |reason| Method::ConnectionBlocked { reason });
            self.session.output.send(0, notice);
        }
    }

    /// Events for one of its channels, or for itself.
    pub fn handle_events(&mut self, to: ChannelId, events: &[Event], parcel: &Parcel, context: &mut Context) {
        let mut channel = self.channels.get_mut(&to.number).filter(|channel| channel.id == to);
        let mut handled = Ok(());
        for event in events {
            if let Event::PublishCredit { bytes } = *event {
                self.session.flow.repaid(bytes);
            } else if let Some(channel) = &mut channel {
                handled = handled.and(channel.handle_event(event, parcel, &mut self.session, context));
            }
        }
        self.after_news(to.number, handled, context);
    }

    /// The control thread's answer to one of its channels, or to itself.
    pub fn changed(&mut self, to: ChannelId, outcome: Outcome, context: &mut Context) {
        let handled = match (self.channels.get_mut(&to.number), &self.phase) {
            (Some(channel), _) => channel
                .changed(outcome, &mut self.session, context)
                .or_else(|refusal| channel.refuse(refusal, &mut self.session, context)),
            (None, Phase::Admission) => self.admitted(outcome, context),
            (None, &Phase::Leaving { answer }) => {
                self.finish(answer, context);
                Ok(())
            }
            _ => Ok(()),
        };
        self.after_news(to.number, handled, context);
    }

    pub(super) fn after_news(&mut self, number: u16, handled: Handled, context: &mut Context) {
        if let Err(fault) = handled {
            self.fail(fault, context);
        }
        if self.unflushed.last() != Some(&number) {
            self.unflushed.push(number);
        }
    }

    /// Goes on with whatever had to wait. Call it after events, answers and alarms.
    pub fn resume(&mut self, context: &mut Context) {
        if context.alarm.cause.is_none() {
            self.set_blocked(None);
        }
        self.flush(context);
        for number in mem::take(&mut self.deferring) {
            let Some(channel) = self.channels.get_mut(&number) else { continue };
            let handled = if channel.is_busy() { Ok(()) } else { channel.replay(&mut self.session, context) };
            channel.settlements.flush(channel.id, context);
            if !channel.deferred.is_empty() {
                self.deferring.push(number);
            }
            self.after_news(number, handled, context);
        }
        if self.is_stalled {
            self.parse_kept(context);
        }
        if self.is_disconnected {
            self.session.output.clear();
            let is_reading_on = matches!(self.phase, Phase::Running) && self.is_stalled && !self.is_blocked;
            if !is_reading_on && !self.is_ending() {
                self.drain(false, context);
            }
        }
        self.flush(context);
        self.return_credit(context);
    }

    fn return_credit(&mut self, context: &mut Context) {
        if !self.session.muted {
            self.session.flow.return_credit(self.session.address(), self.output().len(), context.post);
        }
    }

    /// Whether it takes no more frames.
    pub(super) fn is_ending(&self) -> bool {
        matches!(self.phase, Phase::Draining { .. } | Phase::Leaving { .. } | Phase::Done)
    }

    /// Ends a round for the channels that took part in it.
    pub(super) fn flush(&mut self, context: &mut Context) {
        while let Some(number) = self.unflushed.pop() {
            let Some(channel) = self.channels.get_mut(&number) else { continue };
            channel.flush(&mut self.session, context);
            if let Phase::Draining { .. } = self.phase {
                channel.end_with_connection(self.counts_returns, &mut self.session, context);
            }
            channel.try_to_end(&mut self.session, context);
            if matches!(channel.state, State::Closed) && channel.deferred.is_empty() {
                self.next_epoch = self.next_epoch.max(channel.id.epoch);
                self.channels.remove(&number);
            }
        }
        self.session.send_gets(context);
        if let Phase::Draining { answer } = self.phase
            && self.channels.is_empty()
        {
            self.leave(answer, context);
        }
        if self.session.buffered_bytes == 0 || self.is_stalled || self.session.muted {
            context.alarm.finisher.take_if(|&mut (finisher, _)| finisher == self.session.id);
        }
    }

    pub(super) fn flush_all(&mut self, context: &mut Context) {
        self.unflushed.extend(self.channels.keys());
        self.flush(context);
    }

    pub fn awaits_replies(&self, channel: ChannelId, serial: u32) -> bool {
        self.channels.get(&channel.number).is_some_and(|own| own.id == channel && own.awaits_replies(serial))
    }
}

#[inline]
fn has_room(session: &Session) -> bool {
    session.flow.has_publish_credit()
        && session.deferred_bytes < DEFERRED_BYTES
        && !session.flow.is_overrun(session.output.pending().len())
}

/// Whether an alarm stops this frame.
#[cold]
fn is_blocked(frame: Frame, connection: ConnectionId, context: &mut Context) -> bool {
    match frame.kind {
        FrameKind::Method => MethodId::of(frame.payload) == Some(MethodId::BASIC_PUBLISH),
        _ => !context.alarm.lets_finish(connection, context.now.clock_ms),
    }
}
