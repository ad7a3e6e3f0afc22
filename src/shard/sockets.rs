//! A shard's client sockets, from accept to close, and whose turn it is to be read.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::{io, mem};

use rustls::ServerConnection;
use slab::Slab;

use super::acceptor::{Arrival, Place};
use super::poller::{Poller, SocketEvent};
use super::stream::{READ_BYTES, ReadBuffers, Stream};
use super::{Clock, Tls};
use crate::client::Peer;
use crate::engine::Engine;
use crate::message::{ConnectionId, Now};

/// A turn stops reading once it has this much, which keeps it short and its bytes in the cache.
const TURN_BYTES: usize = READ_BYTES;
/// The work of a system call and of a TLS handshake, in bytes of messages.
const READ_COST_BYTES: usize = 1024;
const HANDSHAKE_COST_BYTES: usize = 64 * 1024;
/// A client whose last read was smaller than this is read ahead of the floods.
const QUIET_BYTES: usize = 8 * 1024;
/// Closing a socket with unread input resets it, and the client may then lose our last words. So we
/// say that we are done, and wait this long for the client to say the same.
const LINGER_MS: u64 = 3000;

enum Stage {
    /// The engine hears of a TLS client only once its certificate is known.
    Handshake(Box<(Peer, Arc<Tls>)>),
    Open(ConnectionId),
    Lingering,
}

struct Socket {
    stream: Stream,
    stage: Stage,
    /// When a handshake or the lingering ends.
    deadline_ms: u64,
    /// It may have input, of which the poller will say no more.
    readable: bool,
    /// It stands in one of the lines.
    in_line: bool,
    quiet: bool,
    _place: Place,
}

pub struct Sockets {
    sockets: Slab<Socket>,
    /// The socket of each connection, by the connection's slot.
    keys: Vec<u32>,
    /// The readable sockets.
    quiet_line: VecDeque<u32>,
    busy_line: VecDeque<u32>,
    deadlines: BTreeSet<(u64, u32)>,
    buffers: ReadBuffers,
    handshake_timeout_ms: u64,
    clock: Clock,
}

impl Sockets {
    pub fn new(handshake_timeout_ms: u64, clock: Clock) -> Self {
        Self {
            sockets: Slab::new(),
            keys: Vec::new(),
            quiet_line: VecDeque::new(),
            busy_line: VecDeque::new(),
            deadlines: BTreeSet::new(),
            buffers: ReadBuffers::new(),
            handshake_timeout_ms,
            clock,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.sockets.is_empty()
    }

    pub fn has_input(&self) -> bool {
        !self.quiet_line.is_empty() || !self.busy_line.is_empty()
    }

    pub fn next_deadline(&self) -> Option<u64> {
        self.deadlines.first().map(|&(deadline_ms, _)| deadline_ms)
    }

    pub fn add(&mut self, arrival: Arrival, poller: &Poller, engine: &mut Engine, now: Now) {
        let Arrival { stream, remote, local, tls, place } = arrival;
        let Ok(session) = tls.as_ref().map(|tls| ServerConnection::new(tls.config())).transpose() else {
            return;
        };
        let key = self.sockets.vacant_key() as u32;
        if let Err(error) = poller.watch_socket(&stream, key) {
            return tracing::warn!(peer = %remote, "cannot watch a new connection: {error}");
        }
        let peer = Peer { remote, local, tls: tls.is_some(), certificate_name: None };
        let deadline_ms = now.clock_ms.saturating_add(self.handshake_timeout_ms);
        let stage = match tls {
            Some(tls) => {
                self.deadlines.insert((deadline_ms, key));
                Stage::Handshake(Box::new((peer, tls)))
            }
            None => open(&mut self.keys, key, engine.accept(peer, now)),
        };
        let stream = Stream::new(stream, session);
        let (readable, in_line, quiet) = (false, false, true);
        self.sockets.insert(Socket { stream, stage, deadline_ms, readable, in_line, quiet, _place: place });
    }

    pub fn on_event(&mut self, event: SocketEvent, engine: &mut Engine) {
        let Some(Socket { stream, .. }) = self.sockets.get_mut(event.key as usize) else { return };
        stream.closing |= event.closing;
        if event.writable && mem::take(&mut stream.blocked) {
            self.flush(event.key, engine);
        }
        if event.readable {
            self.on_readable(event.key);
        }
    }

    fn on_readable(&mut self, key: u32) {
        let Some(socket) = self.sockets.get_mut(key as usize) else { return };
        socket.readable = true;
        if !socket.in_line {
            socket.in_line = true;
            if socket.quiet { &mut self.quiet_line } else { &mut self.busy_line }.push_back(key);
        }
    }

    /// Reads one turn's worth. `catch_up` gives the engine all that happened before the bytes just read.
    pub fn read(&mut self, engine: &mut Engine, now: Now, catch_up: &mut impl FnMut(&mut Engine)) {
        let mut spent = 0;
        for _ in 0..self.quiet_line.len() {
            let Some(key) = self.quiet_line.pop_front_if(|_| spent < TURN_BYTES) else { break };
            spent += self.read_one(key, engine, now, catch_up);
        }
        // Whatever the quiet ones took, the others get a read too.
        spent = spent.min(TURN_BYTES - 1);
        for _ in 0..self.busy_line.len() {
            let Some(key) = self.busy_line.pop_front_if(|_| spent < TURN_BYTES) else { break };
            spent += self.read_one(key, engine, now, catch_up);
        }
    }

    /// Gives the cost of the read.
    fn read_one(
        &mut self,
        key: u32,
        engine: &mut Engine,
        now: Now,
        catch_up: &mut impl FnMut(&mut Engine),
    ) -> usize {
        let Some(socket) = self.sockets.get_mut(key as usize) else { return 0 };
        socket.in_line = false;
        let (input, mut cost) = match socket.stage {
            // It stays readable, and returns to the line when the engine touches it.
            Stage::Open(id) if !engine.wants_input(id) => return 0,
            Stage::Open(_) => (socket.stream.read(&mut self.buffers), READ_COST_BYTES),
            Stage::Handshake(_) => (socket.stream.read(&mut self.buffers), HANDSHAKE_COST_BYTES),
            Stage::Lingering => (socket.stream.discard(&mut self.buffers), READ_COST_BYTES),
        };
        let input = match input {
            Ok(input) => input,
            Err(error) => {
                self.fail(key, &error, engine);
                return cost;
            }
        };
        cost += input.bytes.len();
        socket.readable = false;
        socket.quiet = input.bytes.len() < QUIET_BYTES;
        if let (Stage::Handshake(waiting), Some(session)) = (&socket.stage, socket.stream.tls())
            && !session.is_handshaking()
        {
            let (peer, tls) = &**waiting;
            let peer = Peer { certificate_name: tls.certificate_name(session), ..*peer };
            self.deadlines.remove(&(socket.deadline_ms, key));
            socket.stage = open(&mut self.keys, key, engine.accept(peer, now));
        }
        if let Stage::Open(id) = socket.stage
            && !input.bytes.is_empty()
        {
            catch_up(engine);
            engine.receive(id, input.bytes, now);
        }
        if input.ended {
            self.remove(key, engine);
            return cost;
        }
        let tls_has_an_answer = socket.stream.tls().is_some_and(|session| session.wants_write());
        if input.more {
            self.on_readable(key);
        }
        if tls_has_an_answer {
            self.flush(key, engine);
        }
        cost
    }

    /// Serves the connections that the engine has touched.
    pub fn flush_touched(&mut self, engine: &mut Engine) {
        while let Some(id) = engine.next_touched() {
            let key = self.keys[id.slot as usize];
            let Some(socket) = self.sockets.get(key as usize) else { continue };
            if matches!(socket.stage, Stage::Open(open) if open == id) {
                self.flush(key, engine);
            }
        }
    }

    fn flush(&mut self, key: u32, engine: &mut Engine) {
        if let Err(error) = self.try_flush(key, engine) {
            self.fail(key, &error, engine);
        }
    }

    fn try_flush(&mut self, key: u32, engine: &mut Engine) -> io::Result<()> {
        let socket = &mut self.sockets[key as usize];
        let id = match socket.stage {
            Stage::Open(id) => id,
            Stage::Handshake(_) => return socket.stream.flush(),
            Stage::Lingering => return socket.stream.shut_down(),
        };
        let sent = socket.stream.write(engine.output(id))?;
        if sent > 0 {
            engine.sent(id, sent);
        }
        if engine.is_finished(id) {
            return self.linger(key, engine);
        }
        if socket.readable && engine.wants_input(id) {
            self.on_readable(key);
        }
        Ok(())
    }

    fn linger(&mut self, key: u32, engine: &mut Engine) -> io::Result<()> {
        self.leave_stage(key, engine);
        self.on_readable(key);
        let socket = &mut self.sockets[key as usize];
        socket.deadline_ms = self.clock.now().clock_ms + LINGER_MS;
        self.deadlines.insert((socket.deadline_ms, key));
        socket.stream.shut_down()
    }

    fn fail(&mut self, key: u32, error: &io::Error, engine: &mut Engine) {
        let socket = &self.sockets[key as usize];
        if let Some(cause) = error.get_ref().and_then(|cause| cause.downcast_ref::<rustls::Error>()) {
            let peer = socket.stream.remote().map(tracing::field::display);
            match (&socket.stage, cause) {
                (Stage::Handshake(_), _) => tracing::info!(peer, "TLS handshake failed: {error}"),
                (_, rustls::Error::EncryptError) => {
                    tracing::warn!(
                        peer,
                        "closing a connection whose TLS 1.2 keys are used up; TLS 1.3 renews them"
                    )
                }
                _ => tracing::warn!(peer, "closing a connection whose TLS failed: {error}"),
            }
            // The client is owed the alert that says why.
            if self.linger(key, engine).is_ok() {
                return;
            }
        }
        self.remove(key, engine);
    }

    pub fn expire(&mut self, now_ms: u64, engine: &mut Engine) {
        while let Some(&(_, key)) = self.deadlines.first().filter(|(deadline_ms, _)| *deadline_ms <= now_ms) {
            self.remove(key, engine);
        }
    }

    /// When the broker stops, clients that are still in their TLS handshake get no further.
    pub fn drop_handshakes(&mut self, engine: &mut Engine) {
        let handshaking =
            self.sockets.iter().filter(|(_, socket)| matches!(socket.stage, Stage::Handshake(_)));
        for key in handshaking.map(|(key, _)| key as u32).collect::<Vec<_>>() {
            self.remove(key, engine);
        }
    }

    fn leave_stage(&mut self, key: u32, engine: &mut Engine) {
        let socket = &mut self.sockets[key as usize];
        match mem::replace(&mut socket.stage, Stage::Lingering) {
            Stage::Open(id) => engine.disconnect(id),
            _ => drop(self.deadlines.remove(&(socket.deadline_ms, key))),
        }
    }

    fn remove(&mut self, key: u32, engine: &mut Engine) {
        self.leave_stage(key, engine);
        self.sockets.remove(key as usize);
    }
}

fn open(keys: &mut Vec<u32>, key: u32, id: ConnectionId) -> Stage {
    let slot = id.slot as usize;
    if keys.len() <= slot {
        keys.resize(slot + 1, 0);
    }
    keys[slot] = key;
    Stage::Open(id)
}
