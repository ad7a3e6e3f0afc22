//! A connection's timers: the handshake, heartbeats, the close, and consumers that never acknowledge.

use super::Context;
use super::channel::Ending;
use super::connection::{Connection, Phase};
use super::fault::Fault;
use crate::amqp::{self, MethodId};
use crate::message::Now;

/// A peer is dead after two whole heartbeats of silence.
const SILENT_HALVES: u8 = 4;
/// Each check walks all that the connection holds, so they are at least this far apart.
const CONSUMER_CHECK_MS: u64 = 100;
/// How often a connection that an alarm blocks is tested for a client that has left.
const PROBE_MS: u64 = 3000;

/// The byte counts when half a heartbeat last ended.
#[derive(Default)]
pub(super) struct Pulse {
    received_bytes: u64,
    sent_bytes: u64,
    silent_halves: u8,
    probe: Probe,
}

#[derive(Clone, Copy, Default)]
struct Probe {
    due_ms: u64,
    /// The count at the last one.
    received_bytes: u64,
}

impl Connection {
    /// When it next needs [`Connection::tick`].
    #[inline]
    pub fn deadline(&self) -> Option<u64> {
        Some(self.deadline_ms.min(self.retry_ms).min(self.session.consumer_deadline_ms).min(self.probe_ms()))
            .filter(|&deadline| deadline != u64::MAX)
    }

    #[inline]
    fn probe_ms(&self) -> u64 {
        let is_wanted = (self.is_blocked || self.is_in_line) && self.is_admitted && !self.session.muted;
        if is_wanted { self.pulse.probe.due_ms } else { u64::MAX }
    }

    /// The end of a socket lies behind the input that we do not read, so only a write finds it. Publishers that
    /// give up and dial again would otherwise take every place, and keep out the consumers that can end the alarm.
    /// A client that asked for no heartbeats must discard one (AMQP 0-9-1, 4.2.7).
    fn probe(&mut self, now: Now) {
        if self.pulse.probe.received_bytes == self.received_bytes && self.output().pending_bytes() == 0 {
            amqp::write_heartbeat(self.session.output.buffer());
        }
        self.pulse.probe = Probe { due_ms: now.clock_ms + PROBE_MS, received_bytes: self.received_bytes };
    }

    pub(super) fn schedule_pulse(&mut self, now: Now) {
        let half_ms = u64::from(self.heartbeat_seconds) * 500;
        self.deadline_ms = if half_ms == 0 { u64::MAX } else { now.clock_ms + half_ms };
    }

    pub fn tick(&mut self, context: &mut Context) {
        self.retry_ms = u64::MAX;
        if self.session.consumer_deadline_ms <= context.now.clock_ms {
            self.time_out_consumers(context);
        }
        if self.probe_ms() <= context.now.clock_ms {
            self.probe(context.now);
        }
        if self.deadline_ms <= context.now.clock_ms {
            self.deadline_ms = u64::MAX;
            match self.phase {
                Phase::Running => self.beat(context),
                Phase::LoginChecked(_) => {
                    self.deadline_ms = context.now.clock_ms + context.settings.handshake_timeout_ms;
                    self.answer_login(context);
                }
                _ => self.give_up(context),
            }
        }
        self.resume(context);
    }

    fn give_up(&mut self, context: &mut Context) {
        self.session.output.clear();
        self.hang_up(context);
    }

    fn beat(&mut self, context: &mut Context) {
        // A client that the broker holds back cannot be heard. One that leaves its replies unread is to blame.
        let is_held_back = self.is_stalled && !self.session.is_overrun();
        let is_silent = self.pulse.received_bytes == self.received_bytes && !is_held_back;
        let is_reading = self.is_stalled && self.pulse.sent_bytes != self.sent_bytes;
        let silent_halves = if is_silent && !is_reading { self.pulse.silent_halves + 1 } else { 0 };
        if silent_halves >= SILENT_HALVES {
            tracing::warn!(peer = %self.peer.remote, timeout_seconds = self.heartbeat_seconds, "missed heartbeats");
            return self.give_up(context);
        }
        let mut sent_bytes = self.sent_bytes;
        if self.pulse.sent_bytes >= sent_bytes && self.output().pending_bytes() == 0 {
            amqp::write_heartbeat(self.session.output.buffer());
            sent_bytes += self.output().pending_bytes() as u64;
        }
        self.pulse = Pulse { received_bytes: self.received_bytes, sent_bytes, silent_halves, ..self.pulse };
        self.schedule_pulse(context.now);
    }

    fn time_out_consumers(&mut self, context: &mut Context) {
        let (now_ms, mut earliest) = (context.now.clock_ms, u64::MAX);
        for channel in self.channels.values_mut().filter(|channel| channel.is_open()) {
            let Some(refusal) = channel.timeout_refusal(now_ms) else {
                earliest = earliest.min(channel.consumer_deadline());
                continue;
            };
            tracing::warn!(peer = %self.peer.remote, error = ?refusal.text, "a consumer timed out");
            channel.end(Ending::Failed(Fault::new(refusal, MethodId::default())), &mut self.session, context);
        }
        self.session.consumer_deadline_ms = earliest.max(now_ms + CONSUMER_CHECK_MS);
        self.flush_all(context);
    }
}
