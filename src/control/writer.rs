//! The control thread's loop: plan what has arrived, sync it once, tell the shards, answer.

use std::mem;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use super::database::Database;
use super::{ControlError, SharedPlanner};
use crate::amqp::{Refusal, ReplyCode};
use crate::engine::{Envelope, ReplyTo};
use crate::shard::Mailboxes;
use crate::topology::{Outcome, Planner, Request};

/// Requests per commit, at most.
const GROUP_SIZE: usize = 4096;
const RETRY_PAUSE: Duration = Duration::from_secs(1);

/// Is told whether the work's changes were stored.
pub type Finish = Box<dyn FnOnce(Result<(), Refusal>) + Send>;
pub type Work = Box<dyn FnOnce(&mut Planner) -> Finish + Send>;

pub enum Command {
    Request(Request, Option<ReplyTo>),
    Work(Work),
    SaveClockOffset(i64),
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
        let mut retry_at = Instant::now();
        loop {
            let first = match postponed.is_empty() {
                true => commands.recv().map_err(RecvTimeoutError::from),
                false => commands.recv_timeout(retry_at.saturating_duration_since(Instant::now())),
            };
            if matches!(first, Err(RecvTimeoutError::Disconnected)) {
                return Ok(());
            }
            let mut group = Group::new();
            if Instant::now() >= retry_at {
                (group, retry_at) = (mem::take(&mut postponed), Instant::now() + RETRY_PAUSE);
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
                Some(Command::SaveClockOffset(offset_ms)) => {
                    _ = unless_full(self.database.save_clock_offset(offset_ms))?
                }
                Some(Command::Stop) => return Ok(()),
                Some(Command::Request(..)) | None => {}
            }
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
        if !planner.pending().is_empty() {
            let changes: Arc<[_]> = planner.take_changes().into();
            self.mailboxes.broadcast(|_| Envelope::Changes(changes.clone()));
        }
    }

    fn reply(&self, reply_to: Option<ReplyTo>, outcome: Outcome) {
        if let Some(reply_to) = reply_to {
            self.mailboxes.post(reply_to.connection.shard, Envelope::Reply(reply_to, outcome));
        }
    }
}

/// Turns a full disk into a refusal. Any other error stays fatal.
fn unless_full(result: Result<(), ControlError>) -> Result<Result<(), Refusal>, ControlError> {
    match result {
        Err(error) if error.is_full_disk() => {
            tracing::warn!(%error, "a change to the topology was refused");
            Ok(Err(Refusal::new(ReplyCode::ResourceError, "the change cannot be stored: the disk is full")))
        }
        other => other.map(Ok),
    }
}
