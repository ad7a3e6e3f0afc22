//! The shard's connections, as the driver and the rest of the engine reach them.

use std::mem;

use super::alarm_clock::{AlarmClock, Sleeper};
use super::{Engine, Peer};
use crate::client::{Connection, Context};
use crate::message::{ConnectionId, Now, Parcel};
use crate::queue::{ChannelId, Event};

pub(super) const SHUTDOWN: &str = "broker forced connection closure with reason 'shutdown'";
const TRAFFIC_NOTICE_MS: u64 = 100;
const TRAFFIC_NOTICE_BYTES: usize = 4 << 20;

/// Takes the output of a connection that has no socket. An empty slice says that it has ended.
pub(super) type Sink = Box<dyn FnMut(&[u8])>;

pub(super) struct Client {
    pub connection: Box<Connection>,
    pub sink: Option<Sink>,
    alarm_clock: AlarmClock,
    is_stirred: bool,
    is_touched: bool,
    /// The driver has let go of it, but its messages may still be on their way back.
    is_disconnected: bool,
}

#[derive(Default)]
pub(super) struct Traffic {
    bytes: usize,
    noticed_at_ms: u64,
    is_due: bool,
}

impl Traffic {
    fn record(&mut self, bytes: usize, now_ms: u64) {
        self.bytes += bytes;
        if self.bytes >= TRAFFIC_NOTICE_BYTES || now_ms >= self.noticed_at_ms + TRAFFIC_NOTICE_MS {
            *self = Self { bytes: 0, noticed_at_ms: now_ms, is_due: true };
        }
    }

    pub fn take_notice(&mut self) -> bool {
        mem::take(&mut self.is_due)
    }
}

impl Engine {
    pub(super) fn client(&self, id: ConnectionId) -> Option<&Client> {
        self.clients.get(id.slot as usize).filter(|client| client.connection.id() == id)
    }

    #[inline]
    fn with_context<T>(&mut self, act: impl FnOnce(&mut slab::Slab<Client>, &mut Context) -> T) -> T {
        let shared = &mut self.shared;
        let mut context = Context {
            topology: &shared.topology,
            settings: &self.settings,
            post: &mut shared.post,
            routes: &mut shared.routes,
            alarm: &mut self.alarm,
            departed: &mut self.departed,
            secret: &self.secret,
            now: shared.now,
        };
        act(&mut self.clients, &mut context)
    }

    /// Lets a connection act, if it still exists.
    #[inline]
    fn visit(
        &mut self,
        id: ConnectionId,
        act: impl FnOnce(&mut Connection, &mut Context),
    ) -> Option<&mut Client> {
        self.client(id)?;
        self.with_context(|clients, context| act(&mut clients[id.slot as usize].connection, context));
        Some(&mut self.clients[id.slot as usize])
    }

    /// Gives a connection news. It goes on with what had to wait at the end of the round.
    #[inline]
    pub(super) fn stir(&mut self, id: ConnectionId, act: impl FnOnce(&mut Connection, &mut Context)) {
        if self.visit(id, act).is_some_and(|client| !mem::replace(&mut client.is_stirred, true)) {
            self.stirred.push(id);
        }
    }

    #[inline]
    pub(super) fn tell_channel(&mut self, to: ChannelId, events: &[Event], parcel: &Parcel) {
        if self.client(to.connection).is_none() {
            return self.tell_departed(events);
        }
        self.stir(to.connection, |connection, context| connection.handle_events(to, events, parcel, context));
    }

    fn tell_departed(&mut self, events: &[Event]) {
        for event in events {
            let Event::PublishCredit { bytes } = *event else { continue };
            for id in self.departed.repaid(bytes) {
                self.stir(id, |connection, _| connection.leave_line());
            }
        }
    }

    pub(super) fn stir_all(&mut self, mut act: impl FnMut(&mut Connection, &mut Context)) {
        for id in self.clients.iter().map(|(_, client)| client.connection.id()).collect::<Vec<_>>() {
            self.stir(id, &mut act);
        }
    }

    pub(super) fn resume_stirred(&mut self) {
        // In the order of their news, so that none always comes last.
        let mut stirred = mem::take(&mut self.stirred);
        for id in stirred.drain(..) {
            if let Some(client) = self.visit(id, Connection::resume) {
                client.is_stirred = false;
                self.follow_up(id);
            }
        }
        self.stirred = stirred;
    }

    /// After a connection has acted: sets its timer, and has the driver look at it or else forgets it.
    fn follow_up(&mut self, id: ConnectionId) {
        let client = &mut self.clients[id.slot as usize];
        if client.is_disconnected && client.connection.is_finished() {
            self.news.closed_clients += client.connection.counters();
            self.visit(id, |connection, context| connection.depart(context));
            return self.clients.remove(id.slot as usize).alarm_clock.cancel(&mut self.wheel);
        }
        client.alarm_clock.set(client.connection.deadline(), Sleeper::Connection(id), &mut self.wheel);
        if !client.is_disconnected && !mem::replace(&mut client.is_touched, true) {
            self.touched.push_back(id);
        }
    }

    pub(super) fn wake_connection(&mut self, id: ConnectionId) {
        self.clients[id.slot as usize].alarm_clock.cancel(&mut self.wheel);
        self.stir(id, Connection::tick);
    }

    pub fn accept(&mut self, peer: Peer, now: Now) -> ConnectionId {
        self.set_time(now);
        self.next_serial = self.next_serial.wrapping_add(1);
        let id = ConnectionId {
            shard: self.shard,
            slot: self.clients.vacant_key() as u32,
            serial: self.next_serial,
        };
        let is_stopping = self.shared.is_stopping;
        self.with_context(|clients, context| {
            let mut connection = Box::new(Connection::new(id, peer, context));
            if is_stopping {
                connection.close(SHUTDOWN, context);
            }
            let alarm_clock = AlarmClock::default();
            let (is_stirred, is_touched, is_disconnected) = Default::default();
            clients.insert(Client {
                connection,
                sink: None,
                alarm_clock,
                is_stirred,
                is_touched,
                is_disconnected,
            });
        });
        self.follow_up(id);
        id
    }

    pub fn wants_input(&self, id: ConnectionId) -> bool {
        self.client(id).is_some_and(|client| client.connection.wants_input())
    }

    pub fn receive(&mut self, id: ConnectionId, bytes: &[u8], now: Now) {
        self.set_time(now);
        self.traffic.record(bytes.len(), now.clock_ms);
        if self.visit(id, |connection, context| connection.receive(bytes, context)).is_some() {
            self.follow_up(id);
        }
    }

    /// The socket is closed. The id means nothing afterwards.
    pub fn disconnect(&mut self, id: ConnectionId) {
        if let Some(client) = self.visit(id, Connection::disconnect) {
            client.is_disconnected = true;
            self.follow_up(id);
        }
    }

    /// A connection that may have output, want input again, or be finished.
    pub fn next_touched(&mut self) -> Option<ConnectionId> {
        loop {
            let id = self.touched.pop_front()?;
            let Some(client) = self.visit(id, |_, _| {}).filter(|client| !client.is_disconnected) else {
                continue;
            };
            client.is_touched = false;
            let Some(sink) = &mut client.sink else { return Some(id) };
            let count = client.connection.output().pending_bytes();
            if count > 0 {
                client.connection.output().parts().for_each(sink);
                self.sent(id, count);
            }
            let client = &mut self.clients[id.slot as usize];
            if let Some(mut sink) = client.sink.take_if(|_| client.connection.is_finished()) {
                sink(&[]);
                self.disconnect(id);
            }
        }
    }

    /// What is to be sent, in parts.
    pub fn output(&self, id: ConnectionId) -> impl Iterator<Item = &[u8]> {
        self.client(id).into_iter().flat_map(|client| client.connection.output().parts())
    }

    pub fn sent(&mut self, id: ConnectionId, count: usize) {
        let mut waited = false;
        self.visit(id, |connection, context| waited = connection.sent(count, context));
        // It goes on in the next turn, so that what it then says to other shards leaves before its output.
        if waited && count > 0 {
            self.stir(id, |_, _| {});
            self.is_stale = true;
        }
    }

    pub fn is_finished(&self, id: ConnectionId) -> bool {
        self.client(id).is_none_or(|client| client.connection.is_finished())
    }
}
