//! The control thread's loop: plan what has arrived, sync it once, tell the shards, answer.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};
use std::{mem, thread};

use super::database::Database;
use super::{ControlError, SharedPlanner};
use crate::amqp::{Refusal, ReplyCode};
use crate::engine::{Envelope, ReplyTo};
use crate::shard::{Mailboxes, receive_or_trim};
use crate::topology::{Change, Outcome, Planner, Request, Step};

/// Requests per commit, at most.
const GROUP_SIZE: usize = 4096;
/// Changes that a shard applies in one turn, at most.
pub(super) const SLICE_SIZE: usize = 512;
/// A shard that has not taken its slice by then is stopping, or too busy to gain from a pause.
const SLICE_PATIENCE: Duration = Duration::from_millis(50);
const RETRY_PAUSE: Duration = Duration::from_secs(1);

/// Is told whether the work's changes were stored.
pub type Finish = Box<dyn FnOnce(Result<(), Refusal>) + Send>;
pub type Work = Box<dyn FnOnce(&mut Planner) -> Finish + Send>;

pub enum Command {
    Request(Request, Option<ReplyTo>),
    Work(Work),
    SaveClock,
    SetMemoryLow(bool),
    Stop,
}

pub struct Writer {
    pub database: Database,
    pub planner: SharedPlanner,
    pub mailboxes: Mailboxes<Envelope>,
}

type Group = Vec<(Request, Option<ReplyTo>)>;

impl Writer {
    /// Returns when told to stop, or when storing has failed for good. Nothing unstored is ever announced.
    pub fn run(mut self, commands: &Receiver<Command>) -> Result<(), ControlError> {
        // Clean-ups that a full disk refused. Nobody else would ask for them again.
        let mut postponed = Group::new();
        let mut is_clock_unsaved = false;
        let mut retry_at = Instant::now();
        loop {
            let first = match postponed.is_empty() && !is_clock_unsaved {
                true => receive_or_trim(commands),
                false => commands.recv_timeout(retry_at.saturating_duration_since(Instant::now())),
            };
            if matches!(first, Err(RecvTimeoutError::Disconnected)) {
                return Ok(());
            }
            let mut group = Group::new();
            if Instant::now() >= retry_at {
                (group, retry_at) = (mem::take(&mut postponed), Instant::now() + RETRY_PAUSE);
                is_clock_unsaved = is_clock_unsaved && !self.save_clock()?;
            }
            let mut other = None;
            for command in first.into_iter().chain(commands.try_iter().take(GROUP_SIZE)) {
                let Command::Request(request, reply_to) = command else {
                    other = Some(command);
                    break;
                };
                group.push((request, reply_to));
            }
            postponed.extend(self.serve(group)?);
            match other {
                Some(Command::Work(work)) => self.work(work)?,
                Some(Command::SaveClock) => is_clock_unsaved = !self.save_clock()?,
                Some(Command::SetMemoryLow(is_low)) => self.planner.blocking_write().set_memory_low(is_low),
                Some(Command::Stop) => return self.save_clock().map(drop),
                Some(Command::Request(..)) | None => {}
            }
        }
    }

    /// False if the disk is full.
    fn save_clock(&mut self) -> Result<bool, ControlError> {
        match self.database.save_clock() {
            Err(error) if error.is_full_disk() => Ok(false),
            result => result.map(|()| true),
        }
    }

    /// Returns the requests to try again later.
    fn serve(&mut self, group: Group) -> Result<Group, ControlError> {
        if group.is_empty() {
            return Ok(group);
        }
        let shared = self.planner.clone();
        let mut planner = shared.blocking_write();
        let outcomes: Vec<_> = group.iter().map(|(request, _)| planner.plan(request)).collect();
        let Err(full) = self.commit(&mut planner)? else {
            group
                .into_iter()
                .zip(outcomes)
                .for_each(|((_, reply_to), outcome)| self.reply(reply_to, outcome));
            return Ok(Group::new());
        };
        // What needs no disk must still go through.
        let mut postponed = Group::new();
        for (request, reply_to) in group {
            let outcome = planner.plan(&request);
            if !self.database.is_behind(&planner) {
                self.announce(&mut planner);
                self.reply(reply_to, outcome);
                continue;
            }
            planner.roll_back(0);
            self.reply(reply_to, Err(full.clone()));
            if reply_to.is_none()
                || matches!(request, Request::ConnectionGone(_) | Request::DeleteQueue { .. })
            {
                postponed.push((request, None));
            }
        }
        Ok(postponed)
    }

    fn work(&mut self, work: Work) -> Result<(), ControlError> {
        let shared = self.planner.clone();
        let mut planner = shared.blocking_write();
        let finish = work(&mut planner);
        finish(self.commit(&mut planner)?);
        Ok(())
    }

    /// Stores and announces the pending changes, or else takes them back.
    fn commit(&mut self, planner: &mut Planner) -> Result<Result<(), Refusal>, ControlError> {
        let saved = unless_full(self.database.save(planner));
        match saved {
            Ok(Ok(())) => self.announce(planner),
            _ => planner.roll_back(0),
        }
        saved
    }

    fn announce(&self, planner: &mut Planner) {
        for (index, changes) in slices(planner.take_steps()).enumerate() {
            if index > 0 {
                self.let_shards_serve();
            }
            self.mailboxes.broadcast(|_| Envelope::Changes(changes.clone()));
        }
    }

    /// Waits until the shards have read their mail, and then leaves them as long again for their clients.
    fn let_shards_serve(&self) {
        let (started, (reading, all_have_read)) = (Instant::now(), mpsc::channel::<()>());
        self.mailboxes.broadcast(move |_| {
            let reading = reading.clone();
            Envelope::Inspect(Box::new(|_| drop(reading)))
        });
        if all_have_read.recv_timeout(SLICE_PATIENCE) == Err(RecvTimeoutError::Disconnected) {
            thread::sleep(started.elapsed());
        }
    }

    fn reply(&self, reply_to: Option<ReplyTo>, outcome: Outcome) {
        if let Some(reply_to) = reply_to {
            self.mailboxes.post(reply_to.connection.shard, Envelope::Reply(reply_to, outcome));
        }
    }
}

/// Cuts a commit into parts, between which clients may be served.
fn slices(mut steps: Vec<Step>) -> impl Iterator<Item = Arc<[Change]>> {
    let has = |is_sought: fn(&Change) -> bool| steps.iter().any(|step| is_sought(&step.change));
    if steps.len() > SLICE_SIZE && has(|change| matches!(change, Change::DeleteVhost(_))) {
        // No client may work in a vhost that is half gone, so it goes first, and closes its connections.
        steps.sort_by_key(|step| !matches!(step.change, Change::DeleteVhost(_)));
    } else if steps.len() > SLICE_SIZE && !has(|change| matches!(change, Change::DeleteQueue(_))) {
        // A live queue's new limit or TTL acts at once, so the way of its dead letters must be there first.
        steps.sort_by_key(|step| matches!(step.undo, Change::PutQueue(_)));
    }
    let mut changes = steps.into_iter().map(|step| step.change).peekable();
    std::iter::from_fn(move || changes.peek().is_some().then(|| changes.by_ref().take(SLICE_SIZE).collect()))
}

/// Turns a full disk into a refusal. Any other error stays fatal.
fn unless_full(result: Result<(), ControlError>) -> Result<Result<(), Refusal>, ControlError> {
    match result {
        Err(error) if error.is_full_disk() => {
            // Clients decide how often this comes up, and a `peer` makes the log limit it.
            tracing::warn!(peer = tracing::field::Empty, %error, "a change to the topology was refused");
            Ok(Err(Refusal::new(ReplyCode::ResourceError, "the change cannot be stored: the disk is full")))
        }
        other => other.map(Ok),
    }
}
