//! One shard's turn: joins its clients, queues, timers and store. It does no I/O and is told the time.

mod alarm_clock;
mod clients;
mod commands;
mod doorway;
mod envelope;
mod inspect;
mod queues;
mod report;

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;

use foldhash::HashMap;
use slab::Slab;

use self::alarm_clock::Sleeper;
use self::clients::Client;
pub use self::envelope::{Envelope, Notice, ReplyTo};
use self::queues::Hosted;
pub use self::report::{Report, ShardTotals};
pub use crate::client::Peer;
use crate::client::{Alarm, Departed, Settings, drop_spare_outputs};
use crate::message::{ConnectionId, Now, QueueId};
use crate::queue::{self, Batch, ChannelId, Event, Origin};
use crate::store::Store;
use crate::timer::Wheel;
use crate::topology::{Change, Topology};

/// A publish, its delivery and its settlement: the rounds that a turn always has time for.
const LEAST_ROUNDS: usize = 3;
/// Further rounds follow while the turn has handled fewer commands and events than this.
const TURN_ITEMS: usize = 512;
const TIMERS_PER_TURN: usize = 512;

pub struct Setup {
    pub shard: u16,
    pub shard_count: u16,
    pub topology: Topology,
    pub store: Store,
    pub settings: Arc<Settings>,
    pub secret: [u8; 32],
}

/// A driver feeds it ([`receive`](Self::receive), [`post`](Self::post), the store's completions), calls
/// [`turn`](Self::turn), and then takes from it, in this order: envelopes, notices, the store's jobs, and
/// the output of touched connections. Mailboxes are first in, first out, so whatever a client is told has
/// by then been sent to every shard that it concerns.
pub struct Engine {
    shard: u16,
    shared: queue::Context,
    settings: Arc<Settings>,
    secret: [u8; 32],
    alarm: Alarm,
    wheel: Wheel<Sleeper>,

    clients: Slab<Client>,
    next_serial: u32,
    /// Connections that had news in this round, and those that the driver must look at.
    stirred: Vec<ConnectionId>,
    touched: VecDeque<ConnectionId>,
    departed: Departed,
    /// Credit that goes back in the next turn.
    efforts: Vec<(ChannelId, u32)>,

    queues: HashMap<QueueId, Box<Hosted>>,
    /// Queues to work on in this round, and in the next turn.
    dirty: Vec<QueueId>,
    busy: Vec<QueueId>,
    news: report::News,
    /// Queues that are reading their side lanes back after a restart. Mail waits until all are done.
    loading: Vec<QueueId>,
    early_mail: VecDeque<Envelope>,

    /// Events that wait for the store to reach a ticket.
    awaiting_sync: VecDeque<(u64, Vec<(Origin, Event)>)>,
    /// Something has happened that the next turn must follow up.
    is_stale: bool,
    traffic: clients::Traffic,
}

impl Engine {
    pub fn new(setup: Setup, now: Now) -> Self {
        let Setup { shard, shard_count, topology, store, settings, secret } = setup;
        let shared = queue::Context::new(store, topology, shard, shard_count, now);
        let mut engine = Self {
            shard,
            shared,
            settings,
            secret,
            alarm: Alarm::default(),
            wheel: Wheel::new(now.clock_ms),
            clients: Slab::new(),
            next_serial: 0,
            stirred: Vec::new(),
            touched: VecDeque::new(),
            departed: Departed::new(shard_count),
            efforts: Vec::new(),
            queues: HashMap::default(),
            dirty: Vec::new(),
            busy: Vec::new(),
            news: Default::default(),
            loading: Vec::new(),
            early_mail: VecDeque::new(),
            awaiting_sync: VecDeque::new(),
            is_stale: true,
            traffic: Default::default(),
        };
        engine.recover_queues();
        engine
    }

    /// Callers may have read the clock at different moments; stamps must never fall.
    fn set_time(&mut self, now: Now) {
        self.is_stale = true;
        if now.clock_ms >= self.shared.now.clock_ms {
            self.shared.now = now;
        }
    }

    pub fn post(&mut self, envelope: Envelope, now: Now) {
        self.set_time(now);
        if !self.loading.is_empty() {
            return self.early_mail.push_back(envelope);
        }
        // What this shard's own clients said earlier comes first.
        self.run_local();
        match envelope {
            Envelope::Batch(batch) => self.run(batch),
            Envelope::Changes(changes) => self.apply(&changes),
            Envelope::Reply(to, outcome) => {
                self.stir(to.connection, |connection, context| connection.changed(to, outcome, context));
            }
            Envelope::Alarm(cause) => {
                self.alarm.cause = cause;
                self.stir_all(|_, _| {});
            }
            Envelope::Stop => {
                self.shared.is_stopping = true;
                self.stir_all(|connection, context| connection.close(clients::SHUTDOWN, context));
            }
            Envelope::Inspect(question) => question(self),
        }
        self.resume_stirred();
    }

    fn apply(&mut self, changes: &[Change]) {
        let access_version = self.shared.topology.access_version();
        for change in changes {
            self.shared.topology.apply(change);
            match change {
                Change::PutQueue(definition) => self.put_queue(definition),
                Change::DeleteQueue(id) => self.delete_queue(*id),
                _ => {}
            }
        }
        self.work_dirty();
        if access_version != self.shared.topology.access_version() {
            self.stir_all(|connection, context| connection.review_access(context));
        }
    }

    pub fn turn(&mut self, now: Now) {
        self.set_time(now);
        if self.load() {
            self.follow_store();
            self.repay_efforts();
            self.ring_timers();
            for id in mem::take(&mut self.busy) {
                self.mark_dirty(id);
            }
            self.work_dirty();
            let mut items = 0;
            for round in 0.. {
                let handled = if round < LEAST_ROUNDS || items < TURN_ITEMS { self.run_local() } else { 0 };
                if handled == 0 {
                    break;
                }
                items += handled + mem::take(&mut self.shared.routing_steps);
            }
        }
        let store = &mut self.shared.store;
        if !self.shared.after_sync.is_empty() {
            store.request_sync();
            self.awaiting_sync.push_back((store.ticket(), mem::take(&mut self.shared.after_sync)));
        }
        store.end_turn(self.shared.now.clock_ms);
        self.is_stale = false;
    }

    /// For an idle shard: gives up the room that busy turns have needed.
    pub fn shrink(&mut self) {
        self.shared.shrink();
        self.shared.topology.shrink();
        self.queues.shrink_to_fit();
        self.clients.shrink_to_fit();
        self.awaiting_sync.shrink_to_fit();
        drop_spare_outputs();
    }

    /// Whether another turn is due at once.
    pub fn has_work(&self) -> bool {
        let store = &self.shared.store;
        self.is_stale
            || self.shared.post.has_outgoing()
            || self.loading.is_empty()
                && (self.shared.post.has_local()
                    || !self.busy.is_empty()
                    || !self.efforts.is_empty()
                    || self.awaiting_sync.front().is_some_and(|(ticket, _)| *ticket <= store.synced())
                    || self.is_relieved()
                    || self.wheel.next_due().is_some_and(|due| due <= self.shared.now.clock_ms))
    }

    /// Runs the batch that this shard has for itself, and counts its items.
    fn run_local(&mut self) -> usize {
        let Some(batch) = self.shared.post.take_local() else { return 0 };
        let items = batch.commands.len() + batch.events.len();
        self.run(batch);
        items
    }

    fn run(&mut self, batch: Batch) {
        let Batch { commands, events, parcel } = batch;
        for run in events.chunk_by(|_, next| !matches!(next, Event::To(_))) {
            match run {
                [Event::To(Origin::Channel(to)), events @ ..] => self.tell_channel(*to, events, &parcel),
                [Event::To(Origin::Queue(id)), events @ ..] => self.confirm_moves(*id, events),
                _ => unreachable!("events start with their receiver"),
            }
        }
        if !commands.is_empty() {
            self.execute(&commands, &parcel.unpack());
        }
        self.work_dirty();
        self.resume_stirred();
    }

    /// Whether what a congested store held back may go. That only paces senders, and in a stop none goes on,
    /// so a full disk need not hold the stop up.
    fn is_relieved(&self) -> bool {
        let queue::Context { store, after_relief, is_stopping, .. } = &self.shared;
        !after_relief.is_empty() && (*is_stopping || !store.is_congested())
    }

    /// Acts on what the disk has finished.
    fn follow_store(&mut self) {
        while let Some(lane) = self.shared.store.next_woken() {
            self.mark_dirty(lane.queue);
        }
        let is_relieved = self.is_relieved();
        let queue::Context { store, post, after_sync, after_relief, .. } = &mut self.shared;
        let mut send = |(origin, event)| post.to(origin).events.push(event);
        while let Some((_, events)) = self.awaiting_sync.pop_front_if(|(ticket, _)| *ticket <= store.synced())
        {
            events.into_iter().for_each(&mut send);
        }
        if is_relieved {
            // The others go at once: by the end of the next sync, the store may be congested again.
            after_sync
                .extend(after_relief.extract_if(.., |(_, event)| matches!(event, Event::Confirmed { .. })));
            after_relief.drain(..).for_each(send);
        }
    }

    fn ring_timers(&mut self) {
        for _ in 0..TIMERS_PER_TURN {
            match self.wheel.poll(self.shared.now.clock_ms) {
                Some(Sleeper::Connection(id)) => self.wake_connection(id),
                Some(Sleeper::Queue(id)) => self.wake_queue(id),
                None => break,
            }
        }
        self.resume_stirred();
    }

    pub fn next_envelope(&mut self) -> Option<(u16, Envelope)> {
        self.shared.post.take_remote().map(|(shard, batch)| (shard, Envelope::Batch(batch)))
    }

    pub fn next_notice(&mut self) -> Option<Notice> {
        let request =
            self.shared.post.take_request().map(|(request, reply_to)| Notice::Request(request, reply_to));
        request.or_else(|| self.traffic.take_notice().then_some(Notice::Traffic))
    }

    /// How many connections [`Engine::next_touched`] has to give, at most.
    pub fn touched_count(&self) -> usize {
        self.touched.len()
    }

    pub fn next_deadline(&self) -> Option<u64> {
        let timers = self.wheel.next_due().filter(|_| self.loading.is_empty());
        timers.into_iter().chain(self.shared.store.next_deadline()).min()
    }

    pub fn store_mut(&mut self) -> &mut Store {
        &mut self.shared.store
    }

    /// Whether, after [`Envelope::Stop`], its clients are gone and no move is half done.
    pub fn is_stopped(&self) -> bool {
        self.shared.is_stopping && self.clients.is_empty() && self.shared.unconfirmed == 0
    }
}
