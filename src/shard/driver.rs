//! A shard's one task: it feeds the engine from sockets, mailbox and disk, and carries out what it asks.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::acceptor::{Acceptor, Arrival};
use super::disk::DiskDriver;
use super::poller::{Event, Poller};
use super::sockets::Sockets;
use super::threads::{Seat, Shared};
use super::trim::{Trim, Trims, return_free_memory};
use crate::engine::{Engine, Envelope, Setup};
use crate::message::Now;
use crate::store::{JobKind, Store};

/// How long a stopping shard waits for clients to read their last bytes.
const STOP_LINGER_MS: u64 = 500;

/// Writing to so many sockets takes about as long as a full turn.
const SOCKETS_PER_TURN: usize = 64;
const MOST_UNFLUSHED_TURNS: usize = 12;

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
    poller: Poller,
    phase: Phase,
    unflushed_turns: usize,
    trims: Trims,
    // Empty between turns, and kept for their capacity.
    arrivals: Vec<Arrival>,
    mail: Vec<Envelope>,
}

impl Driver {
    pub async fn new(seat: Seat, shared: Arc<Shared>) -> io::Result<Self> {
        let Seat { shard, topology, recovered, listeners, may_spin } = seat;
        let setup = Setup {
            shard,
            shard_count: shared.mailboxes.shard_count(),
            topology,
            store: Store::new(recovered),
            settings: shared.settings.clone(),
            secret: shared.secret,
        };
        let poller = Poller::new(shared.clock, may_spin).await?;
        let mut acceptors = Vec::new();
        for (listener, tls) in listeners {
            poller.watch_listener(&listener, acceptors.len())?;
            acceptors.push(Acceptor::new(listener, tls, shared.room.clone()));
        }
        shared.mailboxes.attach(shard, poller.waker());
        Ok(Self {
            shard,
            engine: Engine::new(setup, shared.clock.now()),
            disk: DiskDriver::new(shared.disk.clone(), poller.waker()),
            acceptors,
            sockets: Sockets::new(shared.settings.handshake_timeout_ms, shared.clock),
            poller,
            phase: Phase::Serving,
            unflushed_turns: 0,
            trims: Trims::default(),
            arrivals: Vec::new(),
            mail: Vec::new(),
            shared,
        })
    }

    /// Turns until the shard has stopped. An error says why its store failed.
    pub async fn run(&mut self) -> Result<(), String> {
        loop {
            // Read before the mailbox, which then holds the last that the other shards sent.
            let all_stopped =
                self.phase == Phase::AwaitingOthers && self.shared.serving.load(Ordering::SeqCst) == 0;
            let had_news = self.gather();
            // The clock is read after the input that it stamps. The thread may lose its core at any moment,
            // and a stamp from before a message was sent would end its delay or its life early.
            let now = self.shared.clock.now();
            self.run_engine(now);
            self.flush_unless_more_follows();
            // Sending has set credit free. Bringing it home now saves a turn.
            if self.engine.has_work() && !self.sockets.has_input() {
                self.run_engine(now);
                self.sockets.flush_touched(&mut self.engine);
            }
            let has_work = self.engine.has_work();
            if let Some(cause) = self.engine.store_mut().failure() {
                return Err(cause.to_owned());
            }
            if self.engine.is_stopped() && self.advance_stop(now, all_stopped && !has_work) {
                return Ok(());
            }
            self.trim_memory(now, had_news || has_work);
            let due_ms = self.next_deadline(now);
            let busy =
                has_work || self.sockets.has_input() || due_ms.is_some_and(|due_ms| due_ms <= now.clock_ms);
            if let Some(due_ms) = due_ms.filter(|_| !busy) {
                self.poller.wake_by(due_ms);
            }
            self.poller.wait(busy, self.disk.needs_reactor()).await;
        }
    }

    /// Gives the engine what has arrived. False if only time has passed.
    fn gather(&mut self) -> bool {
        let Self { engine, sockets, mail, shared, shard, .. } = self;
        let now = shared.clock.now();
        let mut had_news = false;
        for event in self.poller.events() {
            had_news = true;
            match event {
                Event::Socket(event) => sockets.on_event(event, engine),
                Event::Acceptable(index) => _ = self.acceptors[index].due_ms.get_or_insert(0),
            }
        }
        self.acceptors.iter_mut().for_each(|acceptor| acceptor.accept(now.clock_ms, &mut self.arrivals));
        self.arrivals.drain(..).for_each(|arrival| sockets.add(arrival, &self.poller, engine, now));
        sockets.expire(now.clock_ms, engine);

        let mut told_to_stop = false;
        let mut catch_up = |engine: &mut Engine| {
            shared.mailboxes.take(*shard, mail);
            if mail.is_empty() {
                return;
            }
            let now = shared.clock.now();
            for envelope in mail.drain(..) {
                had_news = true;
                told_to_stop |= matches!(envelope, Envelope::Stop);
                engine.post(envelope, now);
            }
        };
        catch_up(engine);
        sockets.read(engine, now, &mut catch_up);
        if told_to_stop {
            self.acceptors.clear();
            sockets.drop_handshakes(engine);
        }
        while let Some(completion) = self.disk.next_completion() {
            had_news = true;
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
            let is_read = job.kind() == JobKind::Read;
            self.disk.submit(job);
            // On a core that the reader shares, the disk would otherwise start only once the shard has run dry.
            if is_read {
                self.poller.make_way();
            }
        }
    }

    /// A write to each of a thousand consumers costs more than their messages, so several turns share it.
    fn flush_unless_more_follows(&mut self) {
        let patience = (self.engine.touched_count() / SOCKETS_PER_TURN).min(MOST_UNFLUSHED_TURNS);
        if self.sockets.has_input() && self.unflushed_turns < patience {
            self.unflushed_turns += 1;
        } else {
            self.unflushed_turns = 0;
            self.sockets.flush_touched(&mut self.engine);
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

    fn trim_memory(&mut self, now: Now, worked: bool) {
        let store = self.engine.store_mut();
        match self.trims.next(now.clock_ms, worked, store.is_building_backlog()) {
            None => return,
            Some(Trim::DuringBacklog) => {}
            Some(Trim::AfterBacklog) => store.shrink_buffers(),
            Some(Trim::Idle) => {
                self.engine.shrink();
                self.mail.shrink_to_fit();
                self.shared.mailboxes.shrink(self.shard);
                self.disk.trim_threads();
            }
        }
        return_free_memory();
    }

    fn next_deadline(&mut self, now: Now) -> Option<u64> {
        let stopping = (self.phase != Phase::Serving).then_some(now.clock_ms + 1);
        let accepts = self.acceptors.iter().map(|acceptor| acceptor.due_ms);
        let others =
            [self.engine.next_deadline(), self.sockets.next_deadline(), self.trims.deadline(), stopping];
        accepts.chain(others).flatten().min()
    }
}
