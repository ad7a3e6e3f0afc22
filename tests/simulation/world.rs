//! Engines, the planner and the disk, joined as the drivers join them. A seed picks who runs next.
//!
//! As in the real broker, a shard runs only when something wakes it, so a lost wake-up shows as a stall.

use std::cell::{OnceCell, RefCell};
use std::collections::VecDeque;
use std::mem;
use std::net::{Ipv4Addr, SocketAddr};
use std::rc::Rc;
use std::sync::Arc;

use fastrand::Rng;
use leveret::amqp::FieldTable;
use leveret::engine::{Engine, Envelope, Notice, Peer, Setup};
use leveret::message::{ConnectionId, Now, QueueId};
use leveret::queue::errand::{Report, Task};
use leveret::store::{self, Completion, Job, JobKind, MemoryDisk, Options, Store, StoreError};
use leveret::topology::{Change, FirstStart, Planner, Request};

const START_MS: u64 = 1_800_000_000_000;
/// More steps than this without the clock moving are taken for a busy loop.
const STEPS_MAX: usize = 50_000;

/// A socket.
#[derive(Default)]
pub struct Pipe {
    pub to_broker: Vec<u8>,
    pub to_client: Vec<u8>,
    /// The broker learns of it after all that was written before.
    pub hung_up: bool,
    /// It takes no more of the broker's output.
    pub is_clogged: bool,
}

struct Shard {
    engine: Engine,
    mailbox: VecDeque<Envelope>,
    sockets: Vec<(ConnectionId, Rc<RefCell<Pipe>>)>,
    jobs: VecDeque<Job>,
    completions: Vec<Completion>,
}

impl Shard {
    fn is_readable(&self, id: ConnectionId, pipe: &Pipe) -> bool {
        if pipe.to_broker.is_empty() { pipe.hung_up } else { self.engine.wants_input(id) }
    }

    fn is_awake(&self, now: Now) -> bool {
        self.engine.has_work()
            || !self.mailbox.is_empty()
            || !self.completions.is_empty()
            || self.sockets.iter().any(|(id, pipe)| self.is_readable(*id, &pipe.borrow()))
            || self.engine.next_deadline().is_some_and(|deadline| deadline <= now.clock_ms)
    }
}

#[derive(Clone, Copy)]
enum Actor {
    Shard(usize),
    Disk(usize),
    Control,
}

pub struct World {
    pub now: Now,
    pub disk: Arc<MemoryDisk>,
    /// While this is set the disks finish nothing.
    pub disk_stalled: bool,
    /// This shard does not run, and gets no new connections.
    pub paused_shard: Option<usize>,
    /// No deletion of a queue takes effect, as on a full disk.
    pub deletions_stalled: bool,
    /// Each turn is followed by another, as other clients would bring about.
    pub is_busy: bool,
    /// How many jobs have read from the disk.
    pub reads: usize,
    random: Rng,
    options: Options,
    shards: Vec<Shard>,
    planner: Planner,
    notices: VecDeque<Notice>,
    /// Stands in for the topology's database.
    committed: Vec<Change>,
    down: bool,
}

impl World {
    pub fn new(seed: u64, shard_count: u16, options: Options) -> Self {
        let mut planner = Planner::new(shard_count);
        planner.first_start(&FirstStart::default()).unwrap();
        let mut world = Self {
            now: Now { clock_ms: START_MS, wall_ms: START_MS },
            disk: Arc::new(MemoryDisk::new(seed)),
            disk_stalled: false,
            paused_shard: None,
            deletions_stalled: false,
            is_busy: false,
            reads: 0,
            random: Rng::with_seed(seed),
            options,
            shards: Vec::new(),
            committed: planner.take_changes(),
            planner,
            notices: VecDeque::new(),
            down: true,
        };
        world.start(shard_count).unwrap();
        world
    }

    /// The power has gone or a write has failed, so nothing runs until the next start.
    pub fn is_down(&self) -> bool {
        self.down
    }

    pub fn start(&mut self, shard_count: u16) -> Result<(), StoreError> {
        let mut planner = Planner::new(shard_count);
        planner.skip_ids(self.planner.next_id());
        assert!(self.committed.iter().all(|change| planner.restore(change.clone())));
        let transient = planner.topology().queues().filter(|queue| !queue.is_stored()).map(|queue| queue.id);
        for id in transient.collect::<Vec<_>>() {
            planner.plan(&Request::DeleteQueue { id }).unwrap();
        }
        self.committed.extend(planner.take_changes());
        self.planner = planner;

        let topology = self.planner.topology();
        let is_live = |id| topology.queue_by_id(id).is_some();
        let stores = store::open(self.disk.clone(), shard_count, &is_live, self.options)?;
        for (shard, recovered) in (0..).zip(stores) {
            let (topology, store) = (topology.clone(), Store::new(recovered));
            let setup =
                Setup { shard, shard_count, topology, store, settings: Arc::default(), secret: [7; 32] };
            let (mailbox, sockets, jobs, completions) = Default::default();
            let engine = Engine::new(setup, self.now);
            self.shards.push(Shard { engine, mailbox, sockets, jobs, completions });
        }
        self.down = false;
        Ok(())
    }

    /// Kills the broker. Without a power cut, what it wrote stays in the page cache.
    pub fn kill(&mut self, power_cut: bool) {
        self.shards.clear();
        self.notices.clear();
        (self.down, self.disk_stalled) = (true, false);
        if power_cut {
            self.disk.crash();
        }
    }

    /// Stops it as a signal does, and then cuts the power. False if the disk failed first.
    pub fn stop(&mut self) -> bool {
        self.shards.iter_mut().for_each(|shard| shard.mailbox.push_back(Envelope::Stop));
        self.wait_until(|world| world.shards.iter().all(|shard| shard.engine.is_stopped()));
        for shard in &mut self.shards {
            shard.engine.store_mut().begin_close();
            shard.jobs.extend(std::iter::from_fn(|| shard.engine.store_mut().next_job()));
        }
        self.wait_until(|world| world.shards.iter_mut().all(|shard| shard.engine.store_mut().is_closed()));
        let clean = !self.down;
        self.kill(true);
        clean
    }

    pub fn connect(&mut self) -> Rc<RefCell<Pipe>> {
        let pipe = Rc::default();
        let address = SocketAddr::from((Ipv4Addr::LOCALHOST, 5672));
        let index = self.random.usize(..self.shards.len());
        let index = (index + usize::from(self.paused_shard == Some(index))) % self.shards.len();
        let shard = &mut self.shards[index];
        let peer = Peer { remote: address, local: address, tls: false, certificate_name: None };
        shard.sockets.push((shard.engine.accept(peer, self.now), Rc::clone(&pipe)));
        pipe
    }

    pub fn engines(&self) -> impl Iterator<Item = &Engine> {
        self.shards.iter().map(|shard| &shard.engine)
    }

    pub fn is_congested(&mut self) -> bool {
        self.shards.iter_mut().any(|shard| shard.engine.store_mut().is_congested())
    }

    /// Without waiting for any client.
    pub fn raise_alarm(&mut self, cause: Option<&str>) {
        self.shards
            .iter_mut()
            .for_each(|shard| shard.mailbox.push_back(Envelope::Alarm(cause.map(Arc::from))));
    }

    /// Sets the clients' patterns: configure, write and read.
    pub fn permit(&mut self, patterns: [&str; 3]) {
        let vhost = self.planner.topology().vhost("/").expect("it is there from the start").id;
        self.planner.put_permission(vhost, "guest", patterns).unwrap();
        self.commit();
    }

    pub fn set_arguments(&mut self, queue: &str, changes: &FieldTable) {
        self.planner.set_queue_arguments(self.queue_id(queue), changes).unwrap();
        self.commit();
    }

    /// A delayed exchange's queue has the exchange's name.
    pub fn queue_id(&self, name: &str) -> QueueId {
        self.planner.topology().queues().find(|queue| &*queue.name == name).expect("it is declared").id
    }

    /// The report is there once the errand has ended.
    pub fn start_errand(&mut self, queue: &str, task: Task) -> Rc<OnceCell<Report>> {
        let (id, report) = (self.queue_id(queue), Rc::new(OnceCell::new()));
        let (index, answer) = (usize::from(id.shard(self.shards.len() as u16)), report.clone());
        let shard = &mut self.shards[index];
        // As for an operator's request, the shard has read its mail and is told the time.
        shard.mailbox.push_back(Envelope::Inspect(Box::new(|_| {})));
        shard.mailbox.drain(..).for_each(|envelope| shard.engine.post(envelope, self.now));
        shard.engine.start_errand(id, task, Box::new(move |report| _ = answer.set(report)));
        report
    }

    /// Lets one of those who have work do some. False if nobody has.
    pub fn step(&mut self) -> bool {
        let mut actors = Vec::from_iter((!self.notices.is_empty()).then_some(Actor::Control));
        for (index, shard) in self.shards.iter().enumerate() {
            let runs = shard.is_awake(self.now) && self.paused_shard != Some(index);
            actors.extend(runs.then_some(Actor::Shard(index)));
            actors.extend((!shard.jobs.is_empty() && !self.disk_stalled).then_some(Actor::Disk(index)));
        }
        match self.random.choice(actors).filter(|_| !self.down) {
            Some(Actor::Shard(index)) => (0..=u8::from(self.is_busy)).for_each(|_| self.turn(index)),
            Some(Actor::Disk(index)) => self.run_job(index),
            Some(Actor::Control) => self.control(),
            None => return false,
        }
        true
    }

    /// Lets the disks finish what they have been given, stalled or not.
    pub fn finish_jobs(&mut self) {
        for index in 0..self.shards.len() {
            while !self.shards[index].jobs.is_empty() {
                self.run_job(index);
            }
        }
    }

    /// Runs until only time can bring more work.
    pub fn settle(&mut self) {
        assert!((0..STEPS_MAX).any(|_| !self.step()), "the broker never comes to rest");
    }

    /// Moves the clock, and lets everything happen at its time.
    pub fn pass(&mut self, duration_ms: u64) {
        let end_ms = self.now.clock_ms + duration_ms;
        self.settle();
        while self.now.clock_ms < end_ms {
            let deadlines = self.shards.iter().filter_map(|shard| shard.engine.next_deadline());
            let next_ms = deadlines.filter(|_| !self.down).fold(end_ms, u64::min);
            self.jump(next_ms - self.now.clock_ms);
            self.settle();
        }
    }

    /// Moves the clock while nothing runs.
    pub fn jump(&mut self, duration_ms: u64) {
        self.now.clock_ms += duration_ms;
        self.now.wall_ms += duration_ms;
    }

    /// Runs, and if need be lets time pass, until `is_reached` or the broker is down.
    pub fn wait_until(&mut self, mut is_reached: impl FnMut(&mut Self) -> bool) {
        let limit_ms = self.now.clock_ms + 20_000;
        for _ in 0..STEPS_MAX {
            if self.down || is_reached(self) {
                return;
            }
            if !self.step() {
                assert!(self.now.clock_ms < limit_ms, "the broker has stalled");
                self.jump(1);
            }
        }
        panic!("the broker is busy and gets nowhere");
    }

    fn turn(&mut self, index: usize) {
        let (shard, now) = (&mut self.shards[index], self.now);
        shard.completions.drain(..).for_each(|completion| shard.engine.store_mut().complete(completion));
        shard.mailbox.drain(..).for_each(|envelope| shard.engine.post(envelope, now));
        for (id, socket) in mem::take(&mut shard.sockets) {
            let mut pipe = socket.borrow_mut();
            if shard.is_readable(id, &pipe) {
                if pipe.to_broker.is_empty() {
                    shard.engine.disconnect(id);
                    continue;
                }
                let all = pipe.to_broker.len().min(256 << 10);
                let length = if self.random.u8(..4) == 0 { self.random.usize(1..=all) } else { all };
                shard.engine.receive(id, pipe.to_broker.drain(..length).as_slice(), now);
            }
            shard.sockets.push((id, socket.clone()));
        }
        shard.engine.turn(now);

        let envelopes = Vec::from_iter(std::iter::from_fn(|| shard.engine.next_envelope()));
        self.notices.extend(std::iter::from_fn(|| shard.engine.next_notice()));
        shard.jobs.extend(std::iter::from_fn(|| shard.engine.store_mut().next_job()));
        self.down |= shard.engine.store_mut().failure().is_some();
        while let Some(id) = shard.engine.next_touched() {
            let Some(socket) = shard.sockets.iter().position(|(other, _)| *other == id) else { continue };
            let is_clogged = shard.sockets[socket].1.borrow().is_clogged;
            let output = shard.engine.output(id).filter(|_| !is_clogged).collect::<Vec<_>>().concat();
            let length = output.len();
            shard.sockets[socket].1.borrow_mut().to_client.extend(output);
            shard.engine.sent(id, length);
            if shard.engine.is_finished(id) {
                shard.sockets.remove(socket);
                shard.engine.disconnect(id);
            }
        }
        for (to, envelope) in envelopes {
            self.shards[usize::from(to)].mailbox.push_back(envelope);
        }
    }

    fn run_job(&mut self, index: usize) {
        let shard = &mut self.shards[index];
        let job = shard.jobs.remove(self.random.usize(..shard.jobs.len())).expect("it is in range");
        self.reads += usize::from(job.kind() == JobKind::Read);
        shard.completions.push(job.run(&*self.disk));
        self.down |= self.disk.faults().changes_until_power_cut == Some(0);
    }

    fn commit(&mut self) {
        let changes: Arc<[Change]> = self.planner.take_changes().into();
        self.committed.extend_from_slice(&changes);
        self.shards.iter_mut().for_each(|shard| shard.mailbox.push_back(Envelope::Changes(changes.clone())));
    }

    fn control(&mut self) {
        let Some(Notice::Request(request, reply_to)) = self.notices.pop_front() else { return };
        if self.deletions_stalled && matches!(request, Request::DeleteQueue { .. }) {
            return;
        }
        let outcome = self.planner.plan(&request);
        self.commit();
        if let Some(reply_to) = reply_to {
            self.shards[usize::from(reply_to.connection.shard)]
                .mailbox
                .push_back(Envelope::Reply(reply_to, outcome));
        }
    }
}
