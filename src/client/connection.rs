//! A connection: its state, and how news from queues and the control thread reaches its channels.

use std::mem;
use std::sync::Arc;

use foldhash::HashMap;

use super::channel::{Channel, State};
use super::channel_count::Counted;
use super::fault::Handled;
use super::flow::Flow;
use super::handshake::HANDSHAKE_FRAME_MAX;
use super::output::Output;
use super::session::{Capabilities, Session};
use super::{Context, Identity, Mechanism, Peer};
use crate::amqp::{FieldTable, Method};
use crate::message::{ConnectionId, Now, Parcel};
use crate::queue::{ChannelId, Event};
use crate::topology::Outcome;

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
    /// One for each of them, against its user's limit.
    pub(super) counted: Vec<Counted>,
    /// Input that is not a whole frame yet, or that has to wait. The first `parsed` bytes are done with.
    pub(super) input: Vec<u8>,
    pub(super) parsed: usize,
    /// It has a whole frame that it may not take now.
    pub(super) is_stalled: bool,
    /// An alarm keeps it from publishing.
    pub(super) is_blocked: bool,
    /// Its first publish waits for the debts of [departed](super::Departed) connections to be paid.
    pub(super) is_in_line: bool,
    /// The frames' boundaries are lost, so all further input is discarded.
    pub(super) is_garbled: bool,
    pub(super) is_admitted: bool,
    pub(super) is_disconnected: bool,
    /// Whether its closing counts as a return of the messages that it holds.
    pub(super) counts_returns: bool,
    /// Channels with frames deferred, and those with something to flush.
    pub(super) deferring: Vec<u16>,
    pub(super) unflushed: Vec<u16>,
    pub(super) next_epoch: u32,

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
            counted: Vec::new(),
            input: Vec::new(),
            parsed: 0,
            is_stalled: false,
            is_blocked: false,
            is_in_line: false,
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

    pub fn output(&self) -> &Output {
        &self.session.output
    }

    /// True if something waited for room in the output, and needs [`resume`](Self::resume).
    pub fn sent(&mut self, count: usize, context: &mut Context) -> bool {
        self.session.output.advance(count);
        self.sent_bytes += count as u64;
        self.return_credit(context);
        self.is_stalled || !self.deferring.is_empty() || !self.session.gets.line.is_empty()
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
            // Even if the socket is gone: nothing would come back for these frames, and the channel would never end.
            if let Some(channel) = self.channels.get_mut(&number) {
                channel.drop_deferred(&mut self.session);
            }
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
            self.session.flow.return_credit(
                self.session.address(),
                self.output().pending_bytes(),
                context.post,
            );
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
                self.counted.pop();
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
