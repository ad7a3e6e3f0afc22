//! Transactions: publishes and settlements wait here, and `commit-ok` follows once they are on disk.

use std::mem;

use super::Context;
use super::channel::{Channel, Waiting};
use super::held::Held;
use super::route::Targets;
use super::session::Session;
use crate::amqp::{Method, Refusal};
use crate::message::{Message, View};
use crate::queue::{Command, MESSAGE_CHARGE, Verdict};

/// What a buffered publish costs beyond its bytes and targets.
const PUBLISH_CHARGE: usize = 192;

#[derive(Default)]
pub(super) struct Transaction {
    publishes: Vec<(Message, bool, Targets)>,
    pub settlements: Vec<(Held, Verdict)>,
    buffered_bytes: usize,
}

impl Transaction {
    pub fn publish(
        &mut self,
        view: &View,
        whole: Option<&Message>,
        mandatory: bool,
        targets: &Targets,
        session: &mut Session,
        context: &Context,
    ) -> Result<(), Refusal> {
        let bytes = view.flat_len() + PUBLISH_CHARGE + MESSAGE_CHARGE * targets.len();
        session.buffer(bytes, context)?;
        self.buffered_bytes += bytes;
        self.publishes.push((
            whole.cloned().unwrap_or_else(|| Message::new(view)),
            mandatory,
            targets.clone(),
        ));
        Ok(())
    }

    pub fn publish_count(&self) -> usize {
        self.publishes.len()
    }
}

impl Channel {
    pub fn select_transactions(
        &mut self,
        session: &mut Session,
        context: &mut Context,
    ) -> Result<(), Refusal> {
        if self.transaction.is_none() {
            if self.confirms.is_some() {
                return Err(Refusal::precondition("cannot switch from confirm to tx mode"));
            }
            self.transaction = Some(Box::default());
            self.start_confirms(context);
        }
        self.send(Method::TxSelectOk, session);
        Ok(())
    }

    fn take_transaction(&mut self, session: &mut Session) -> Result<Transaction, Refusal> {
        let open =
            self.transaction.as_mut().ok_or_else(|| Refusal::precondition("channel is not transactional"))?;
        session.buffered_bytes -= open.buffered_bytes;
        Ok(mem::take(open))
    }

    pub fn commit(&mut self, session: &mut Session, context: &mut Context) -> Result<(), Refusal> {
        let transaction = self.take_transaction(session)?;
        for (message, mandatory, targets) in &transaction.publishes {
            self.forward(&message.view(), None, *mandatory, Some(targets), session, context);
        }
        let mut shards = Vec::new();
        for (held, verdict) in transaction.settlements {
            let shard = self.sources[held.source as usize].shard;
            if held.durable && !shards.contains(&shard) {
                shards.push(shard);
            }
            self.release(held, verdict, context);
        }
        self.settlements.flush(self.id, context);
        let confirms = self.confirms.get_or_insert_default();
        for &shard in &shards {
            context.post.command(self.id, shard, Command::Sync);
            context.post.command(self.id, shard, Command::Confirm { sequence: confirms.next_sequence() });
        }
        confirms.push(shards.len() as u16);
        self.waiting = Some(Waiting::Commit { refused: false });
        self.finish_commit(session)
    }

    pub fn finish_commit(&mut self, session: &mut Session) -> Result<(), Refusal> {
        let (Some(Waiting::Commit { refused }), Some(confirms)) = (&mut self.waiting, &mut self.confirms)
        else {
            return Ok(());
        };
        while let Some(run) = confirms.next_run() {
            *refused |= !run.accepted;
        }
        if confirms.len() > 0 {
            return Ok(());
        }
        if let Some(Waiting::Commit { refused: true }) = self.waiting.take() {
            return Err(Refusal::precondition("partial tx completion"));
        }
        self.send(Method::TxCommitOk, session);
        Ok(())
    }

    pub fn roll_back(&mut self, session: &mut Session, context: &mut Context) -> Result<(), Refusal> {
        let transaction = self.take_transaction(session)?;
        let deadlines = transaction.settlements.iter().map(|(held, _)| held.deadline_ms);
        session.consumer_deadline_ms = deadlines.fold(session.consumer_deadline_ms, u64::min);
        let moved = self.held.restore(transaction.settlements.into_iter().map(|(held, _)| held));
        session.flow.exerted(self.id, session.id.shard, moved, context.post);
        self.send(Method::TxRollbackOk, session);
        Ok(())
    }

    pub fn abandon_transaction(&mut self, session: &mut Session) {
        if let Ok(transaction) = self.take_transaction(session) {
            self.held.restore(transaction.settlements.into_iter().map(|(held, _)| held));
        }
    }
}
