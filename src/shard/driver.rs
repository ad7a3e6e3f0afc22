//! A shard's one task: it feeds the engine from sockets, mailbox and disk, and carries out what it asks.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::{Poll, Waker};

use super::acceptor::{Acceptor, Arrival};
use super::disk::DiskDriver;
use super::ready::{Event, ReadyList};
use super::sleep::Sleep;
use super::sockets::Sockets;
use super::threads::{Seat, Shared};
use crate::engine::{Engine, Envelope, Setup};
use crate::message::Now;
use crate::store::Store;

/// How long a stopping shard waits for clients to read their last bytes.
const STOP_LINGER_MS: u64 = 500;
/// The allocator returns memory only while it is in use, so we ask it to once work has ended this long ago.
const TRIM_AFTER_MS: u64 = 1000;

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Serving,
    /// Our clients are closed, but other shards may still pass on their clients' settlements.
    AwaitingOthers,
    ClosingStore {
        linger_until_ms: u64,
    },
}

pub struct Driver {
    shard: u16,
    shared: Arc<Shared>,
    engine: Engine,
    disk: DiskDriver,
    acceptors: Vec<Acceptor>,
    sockets: Sockets,
    ready: Arc<ReadyList>,
    sleep: Sleep,
    phase: Phase,
    trim_ms: Option<u64>,
    // Empty between turns, and kept for their capacity.
    events: Vec<Event>,
    arrivals: Vec<Arrival>,
    mail: Vec<Envelope>,
}

impl Driver {
    pub fn new(seat: Seat, shared: Arc<Shared>, task: &Waker) -> Self {
        let Seat { shard, topology, recovered, listeners } = seat;
        let setup = Setup {
            shard,
            shard_count: shared.mailboxes.shard_count(),
            topology,
            store: Store::new(recovered),
            settings: shared.settings.clone(),
            secret: shared.secret,
        };
        let ready = ReadyList::new(task.clone());
        let acceptor = |(index, (socket, tls))| {
            Acceptor::new(socket, tls, shared.room.clone(), ready.waker(Event::Acceptable(index)))
        };
        shared.mailboxes.attach(shard, task.clone());
        Self {
            shard,
            engine: Engine::new(setup, shared.clock.now()),
            disk: DiskDriver::new(shared.disk.clone(), task.clone()),
            acceptors: (0..).zip(listeners).map(acceptor).collect(),
            sockets: Sockets::new(ready.clone(), shared.settings.handshake_timeout_ms, shared.clock),
            ready,
            sleep: Sleep::new(task.clone()),
            phase: Phase::Serving,
            trim_ms: None,
            events: Vec::new(),
            arrivals: Vec::new(),
            mail: Vec::new(),
            shared,
        }
    }

    /// One turn. Ready when the shard has stopped, with the cause if its store failed.
    pub fn poll(&mut self) -> Poll<Result<(), String>> {
        let now = self.shared.clock.now();
        // Read before the mailbox, which then holds the last that the other shards sent.
        let all_stopped =
            self.phase == Phase::AwaitingOthers && self.shared.serving.load(Ordering::SeqCst) == 0;
        let had_news = self.gather(now);
        self.run_engine(now);
        self.sockets.flush_touched(&mut self.engine);
        // What sending set free is mostly credit on its way home, too little to be worth a visit to the reactor.
        if self.engine.has_work() && !self.sockets.has_input() {
            self.run_engine(now);
            self.sockets.flush_touched(&mut self.engine);
        }
        let busy = self.engine.has_work();
        if let Some(cause) = self.engine.store_mut().failure() {
            return Poll::Ready(Err(cause.to_owned()));
        }
        if self.engine.is_stopped() && self.advance_stop(now, all_stopped && !busy) {
            return Poll::Ready(Ok(()));
        }
        self.trim_when_quiet(now, had_news || busy);
        if busy || self.sockets.has_input() {
            self.sleep.briefly();
        } else if let Some(due_ms) = self.next_deadline(now) {
            self.sleep.until(due_ms, now.clock_ms, &self.shared.clock);
        }
        Poll::Pending
    }

    /// Gives the engine what has arrived. False if only time has passed.
    fn gather(&mut self, now: Now) -> bool {
        let Self { engine, sockets, mail, shared, shard, .. } = self;
        self.ready.take(&mut self.events);
        let mut had_news = !self.events.is_empty();
        for event in self.events.drain(..) {
            match event {
                Event::Readable(key) => sockets.on_readable(key),
                Event::Writable(key) => sockets.on_writable(key, engine),
                Event::Acceptable(index) => {
                    self.acceptors.get_mut(index as usize).into_iter().for_each(|it| it.due_ms = Some(0));
                }
            }
        }
        self.acceptors.iter_mut().for_each(|acceptor| acceptor.accept(now.clock_ms, &mut self.arrivals));
        self.arrivals.drain(..).for_each(|arrival| sockets.add(arrival, engine, now));
        sockets.expire(now.clock_ms, engine);

        let mut told_to_stop = false;
        let mut catch_up = |engine: &mut Engine, now| {
            shared.mailboxes.take(*shard, mail);
            for envelope in mail.drain(..) {
                had_news = true;
                told_to_stop |= matches!(envelope, Envelope::Stop);
                engine.post(envelope, now);
            }
        };
        catch_up(engine, now);
        sockets.read(engine, now, &mut catch_up);
        if told_to_stop {
            self.acceptors.clear();
            sockets.drop_handshakes(engine);
        }
        while let Some(completion) = self.disk.next_completion() {
            engine.store_mut().complete(completion);
        }
        had_news
    }

    fn run_engine(&mut self, now: Now) {
        self.engine.turn(now);
        while let Some((shard, envelope)) = self.engine.next_envelope() {
            self.shared.mailboxes.post(shard, envelope);
        }
        // After the envelopes, so that no topology change overtakes the messages routed before it.
        while let Some(notice) = self.engine.next_notice() {
            (self.shared.notify)(notice);
        }
        while let Some(job) = self.engine.store_mut().next_job() {
            self.disk.submit(job);
        }
    }

    /// True once the shard may end.
    fn advance_stop(&mut self, now: Now, drained: bool) -> bool {
        match self.phase {
            Phase::Serving => {
                self.shared.serving.fetch_sub(1, Ordering::SeqCst);
                self.phase = Phase::AwaitingOthers;
            }
            Phase::AwaitingOthers if drained => {
                self.engine.store_mut().begin_close();
                self.phase = Phase::ClosingStore { linger_until_ms: now.clock_ms + STOP_LINGER_MS };
            }
            Phase::AwaitingOthers => {}
            Phase::ClosingStore { linger_until_ms } => {
                let flushed = self.sockets.is_empty() || now.clock_ms >= linger_until_ms;
                return flushed && self.engine.store_mut().is_closed();
            }
        }
        false
    }

    fn trim_when_quiet(&mut self, now: Now, worked: bool) {
        if worked {
            self.trim_ms = Some(now.clock_ms + TRIM_AFTER_MS);
        } else if self.trim_ms.take_if(|due_ms| *due_ms <= now.clock_ms).is_some() {
            super::process::return_free_memory();
        }
    }

    fn next_deadline(&mut self, now: Now) -> Option<u64> {
        let stopping = (self.phase != Phase::Serving).then_some(now.clock_ms + 1);
        let accepts = self.acceptors.iter().map(|acceptor| acceptor.due_ms);
        let others = [self.engine.next_deadline(), self.sockets.next_deadline(), self.trim_ms, stopping];
        accepts.chain(others).flatten().min()
    }
}
