//! The event loop: all of a run's connections on one thread.

use std::io::ErrorKind;
use std::time::{Duration, Instant};

use anyhow::Result;
use indicatif::{HumanCount, ProgressBar};
use mio::{Events, Poll, Token};

use super::client::Client;
use super::ledger::{Counts, Ledger};
use super::publisher::{Pace, Turn};
use super::ready::Ready;
use super::script::Script;
use super::topology::Topology;
use crate::interrupt::{self, Deadline};
use crate::net::Endpoint;
use crate::workload::Workload;

/// How often heartbeats, progress and stalls are looked after.
pub const TICK_NS: u64 = 100_000_000;
/// A sleep is only good to a millisecond, so the last of the wait for a message's due time is spent polling.
const SPIN_NS: u64 = 2_000_000;

/// The state of a run at one moment.
#[derive(Clone, Copy, Default)]
pub struct Mark {
    pub time_ns: u64,
    pub counts: Counts,
    /// Time spent so far with nothing to do.
    pub idle_ns: u64,
}

impl Mark {
    pub fn per_second(&self, since: &Self, count: impl Fn(&Counts) -> u64) -> f64 {
        let elapsed_ns = (self.time_ns - since.time_ns).max(1);
        (count(&self.counts) - count(&since.counts)) as f64 * 1e9 / elapsed_ns as f64
    }

    pub fn busy_share(&self, since: &Self) -> f64 {
        1.0 - (self.idle_ns - since.idle_ns) as f64 / (self.time_ns - since.time_ns).max(1) as f64
    }
}

pub struct Session<'a> {
    pub workload: &'a Workload,
    pub endpoint: &'a Endpoint,
    pub topology: &'a Topology,
    progress: &'a ProgressBar,
    pub deadline: Deadline,
    script: Script,
    pub ledger: Ledger,
    pub pace: Pace,
    poll: Poll,
    events: Events,
    /// The publishers' connections come first.
    clients: Vec<Client>,
    ready: Ready,
    /// The most connections to serve between two polls.
    turn_length: usize,
    origin: Instant,
    pub idle_ns: u64,
    /// How many messages are to be published in all, as far as is known.
    goal: u64,
    last_tick: Mark,
    /// The last moment at which something was published, confirmed or received.
    pub last_progress: Mark,
    /// Why the broker blocked publishers, if it ever did.
    pub block_reason: Option<String>,
}

impl<'a> Session<'a> {
    pub fn new(
        endpoint: &'a Endpoint,
        workload: &'a Workload,
        topology: &'a Topology,
        progress: &'a ProgressBar,
    ) -> Result<Self> {
        Ok(Self {
            workload,
            endpoint,
            topology,
            progress,
            deadline: Deadline::after(workload.time_limit),
            script: Script::new(workload, topology)?,
            ledger: Ledger::new(workload),
            pace: Pace::new(workload),
            poll: Poll::new()?,
            events: Events::with_capacity(1024),
            clients: Vec::new(),
            ready: Ready::default(),
            turn_length: usize::MAX,
            origin: Instant::now(),
            idle_ns: 0,
            goal: 0,
            last_tick: Mark::default(),
            last_progress: Mark::default(),
            block_reason: None,
        })
    }

    /// Connects the publishers and the consumers, in place of any earlier ones. None is active yet.
    pub fn connect(&mut self) -> Result<()> {
        self.clients.clear();
        self.ready = Ready::default();
        (self.goal, self.pace.released) = (0, 0);
        let channels = u32::from(self.workload.channels);
        for (count, publishing) in [(self.workload.publishers, true), (self.workload.consumers(), false)] {
            for first in (0..count).step_by(channels as usize) {
                let open = if publishing { Client::publishing } else { Client::consuming };
                let mut client = open(self.endpoint, self.workload, first..count.min(first + channels))?;
                client.link.register(self.poll.registry(), Token(self.clients.len()))?;
                self.clients.push(client);
                self.ready.add();
                // Keeps the earlier connections alive while many more are opened.
                self.turn(0)?;
            }
        }
        Ok(())
    }

    pub fn start_consumers(&mut self) -> Result<()> {
        for (index, client) in self.clients.iter_mut().enumerate() {
            client.start_consumers(self.workload, self.topology);
            self.ready.mark(index);
        }
        let started =
            self.wait(self.workload.patience, |session| !session.clients.iter().any(Client::is_starting))?;
        anyhow::ensure!(started, "the broker did not answer basic.consume");
        Ok(())
    }

    pub fn start_publishers(&mut self) {
        self.pace.start_ns = self.now_ns();
        self.goal = self.workload.messages.unwrap_or(u64::MAX);
    }

    pub fn stop_publishers(&mut self) {
        (self.goal, self.pace.released, self.pace.ending) = (0, 0, true);
        self.wake_publishers(0..u64::MAX);
    }

    /// Whether all that is to be published has been, and has had its confirm.
    pub fn has_published(&self) -> bool {
        let Counts { published, confirmed, nacked, .. } = self.ledger.counts;
        published >= self.goal && (!self.pace.awaits_answers() || confirmed + nacked == published)
    }

    /// The broker's reason, if it blocks a connection now.
    pub fn blocked(&self) -> Option<&str> {
        self.clients.iter().find_map(Client::blocked)
    }

    pub fn now_ns(&self) -> u64 {
        self.origin.elapsed().as_nanos() as u64
    }

    pub fn mark(&self) -> Mark {
        Mark { time_ns: self.now_ns(), counts: self.ledger.counts, idle_ns: self.idle_ns }
    }

    pub fn after_ns(&self, time: Duration) -> u64 {
        self.now_ns().saturating_add(time.as_nanos().try_into().unwrap_or(u64::MAX))
    }

    /// Serves one of the flood's connections at a time, so that its own wait for little but the broker.
    pub fn run_beside(&mut self, flood: &mut Session, time: Duration) -> Result<()> {
        flood.turn_length = 1;
        let end_ns = self.after_ns(time);
        while self.now_ns() < end_ns {
            self.turn(0)?;
            let idle_ns = flood.idle_ns;
            flood.turn(0)?;
            self.idle_ns += flood.idle_ns - idle_ns;
        }
        Ok(())
    }

    pub fn run_for(&mut self, time: Duration) -> Result<()> {
        let end_ns = self.after_ns(time);
        while self.now_ns() < end_ns {
            self.turn(end_ns)?;
        }
        Ok(())
    }

    /// Runs until `done`, and gives false if nothing moves for `patience` before then.
    pub fn wait(&mut self, patience: Duration, done: impl Fn(&Self) -> bool) -> Result<bool> {
        let start_ns = self.now_ns();
        while !done(self) {
            let quiet_ns = self.last_tick.time_ns.saturating_sub(self.last_progress.time_ns.max(start_ns));
            if Duration::from_nanos(quiet_ns) > patience {
                return Ok(false);
            }
            self.turn(u64::MAX)?;
        }
        Ok(true)
    }

    pub fn close(&mut self) -> Result<()> {
        self.clients.drain(..).filter(|client| client.blocked().is_none()).try_for_each(Client::close)
    }

    /// Waits for work, until `deadline_ns` at most, and serves each connection that has some once.
    pub fn turn(&mut self, deadline_ns: u64) -> Result<()> {
        interrupt::check()?;
        let before_ns = self.now_ns();
        let had_work = self.ready.count() > 0;
        let next_due_ns = self.pace.due_ns(self.pace.released).filter(|_| self.pace.released < self.goal);
        let wake_ns = match next_due_ns {
            _ if had_work => 0,
            Some(due_ns) => due_ns.saturating_sub(SPIN_NS),
            None if self.pace.released < self.goal => 0,
            None => u64::MAX,
        };
        let sleep_ns =
            wake_ns.min(deadline_ns).min(self.last_tick.time_ns + TICK_NS).saturating_sub(before_ns);
        if sleep_ns == 0 && !had_work {
            // The kernel's worker that finishes the broker's disk writes may be waiting for this core.
            std::thread::yield_now();
        }
        match self.poll.poll(&mut self.events, Some(Duration::from_nanos(sleep_ns))) {
            Err(error) if error.kind() == ErrorKind::Interrupted => return Ok(()),
            result => result?,
        }
        for event in &self.events {
            let link = &mut self.clients[event.token().0].link;
            link.readable |= event.is_readable();
            link.hung_up |= event.is_read_closed() || event.is_error();
            self.ready.mark(event.token().0);
        }
        let now_ns = self.now_ns();
        self.release(now_ns);
        if !had_work {
            self.idle_ns += now_ns - before_ns;
        }
        if self.ready.count() > 0 {
            for _ in 0..self.ready.count().min(self.turn_length) {
                self.serve_next()?;
            }
            let (now, then) = (self.ledger.counts, self.last_progress.counts);
            if now != then {
                self.last_progress = self.mark();
            }
        }
        if now_ns >= self.last_tick.time_ns + TICK_NS { self.tick() } else { Ok(()) }
    }

    /// Lets the publishers send what has fallen due.
    fn release(&mut self, now_ns: u64) {
        let due = self.pace.due_count(now_ns).min(self.goal);
        if due > self.pace.released {
            self.wake_publishers(self.pace.released..due);
            self.pace.released = due;
            self.pace.ending = due == self.goal;
            if self.pace.ending {
                self.wake_publishers(0..u64::MAX);
            }
        }
    }

    fn wake_publishers(&mut self, message_numbers: std::ops::Range<u64>) {
        let publishers = u64::from(self.workload.publishers);
        for number in message_numbers.take(publishers as usize) {
            self.ready.mark((number % publishers / u64::from(self.workload.channels)) as usize);
        }
    }

    fn serve_next(&mut self) -> Result<()> {
        let Some(index) = self.ready.pop() else { return Ok(()) };
        let client = &mut self.clients[index];
        let has_input = client.link.may_have_input() && client.link.read()?;
        // One reading of the clock serves a whole batch: after what was read, and before what is written.
        let now_ns = self.origin.elapsed().as_nanos() as u64;
        let mut turn = Turn { script: &self.script, ledger: &mut self.ledger, pace: &self.pace, now_ns };
        if has_input {
            client.receive(&mut turn, &mut self.ready)?;
        }
        if client.send(&mut turn)? || client.link.may_have_input() {
            self.ready.mark(index);
        }
        Ok(())
    }

    fn tick(&mut self) -> Result<()> {
        self.deadline.check()?;
        let (now, mark) = (Instant::now(), self.mark());
        self.clients.iter_mut().try_for_each(|client| client.link.keep_alive(now))?;
        let age = Duration::from_nanos(mark.time_ns - self.pace.start_ns);
        self.pace.dropping = self.workload.drops_after().is_some_and(|after| age >= after);
        if self.pace.dropping && mark.counts == self.last_tick.counts && self.pace.released > 0 {
            // All that is in flight may have been dropped, and then nothing would open the window again.
            for account in &mut self.ledger.accounts {
                let expected = (account.sent - account.nacked.count()) * self.ledger.copies;
                account.written_off = expected.saturating_sub(account.received);
            }
            self.wake_publishers(0..u64::MAX);
        }
        let blocked = self.blocked().map(str::to_owned);
        let rate = |count: fn(&Counts) -> u64| HumanCount(mark.per_second(&self.last_tick, count) as u64);
        self.progress.set_message(match &blocked {
            Some(reason) => format!("blocked by the broker: {reason:?}"),
            None => format!(
                "published {}/s, received {}/s, {} in flight",
                rate(|counts| counts.published),
                rate(|counts| counts.received),
                HumanCount(self.ledger.missing()),
            ),
        });
        self.block_reason = blocked.or(self.block_reason.take());
        self.last_tick = mark;
        Ok(())
    }
}
