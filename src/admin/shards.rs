//! Questions to the shards, answered between two of their batches.

use std::time::Duration;

use tokio::sync::oneshot;

use super::error::{ApiError, ApiResult};
use crate::client::{ChannelStatus, Connection, ConnectionStatus};
use crate::engine::{Engine, Envelope};
use crate::message::ConnectionId;
use crate::shard::Mailboxes;

pub const PATIENCE: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub struct Shards(Mailboxes<Envelope>);

/// A connection and, if they were asked for, its channels.
pub struct Client {
    pub status: ConnectionStatus,
    pub channels: Vec<ChannelStatus>,
}

impl Client {
    fn of(
        connection: &Connection,
        wanted: impl Fn(&ConnectionStatus) -> bool,
        with_channels: bool,
    ) -> Option<Self> {
        let status = connection.status().filter(wanted)?;
        Some(Self {
            status,
            channels: if with_channels { connection.channel_statuses().collect() } else { Vec::new() },
        })
    }
}

impl Shards {
    pub fn new(mailboxes: Mailboxes<Envelope>) -> Self {
        Self(mailboxes)
    }

    pub fn count(&self) -> u16 {
        self.0.shard_count()
    }

    pub fn tell(&self, shard: u16, order: impl FnOnce(&mut Engine) + Send + 'static) {
        self.0.post(shard, Envelope::Inspect(Box::new(order)));
    }

    /// The shard serves nobody else while `question` runs, so keep it short.
    pub async fn ask<T: Send + 'static>(
        &self,
        shard: u16,
        question: impl FnOnce(&mut Engine) -> T + Send + 'static,
    ) -> ApiResult<T> {
        let answer = tokio::time::timeout(PATIENCE, self.ask_patiently(shard, question)).await.ok().flatten();
        answer.ok_or_else(|| ApiError::unavailable(format!("shard {shard} does not answer")))
    }

    /// `None` if the shard ends without answering.
    pub async fn ask_patiently<T: Send + 'static>(
        &self,
        shard: u16,
        question: impl FnOnce(&mut Engine) -> T + Send + 'static,
    ) -> Option<T> {
        let (sender, receiver) = oneshot::channel();
        self.tell(shard, |engine| _ = sender.send(question(engine)));
        receiver.await.ok()
    }

    pub async fn ask_all<T: Send + 'static>(
        &self,
        question: impl Fn(&mut Engine) -> T + Clone + Send + 'static,
    ) -> ApiResult<Vec<T>> {
        let mut answers = Vec::new();
        for shard in 0..self.count() {
            answers.push(self.ask(shard, question.clone()).await?);
        }
        Ok(answers)
    }

    /// Only the channels of the `wanted` are copied.
    pub async fn clients(
        &self,
        wanted: impl Fn(&ConnectionStatus) -> bool + Clone + Send + 'static,
        with_channels: bool,
    ) -> ApiResult<Vec<Client>> {
        let ids = self.ask_all(|engine| engine.connections().map(Connection::id).collect::<Vec<_>>()).await?;
        self.these_clients(ids.concat(), wanted, with_channels).await
    }

    /// Those that are still open. A few hundred are asked for at a time, so that traffic goes on.
    pub async fn these_clients(
        &self,
        mut ids: Vec<ConnectionId>,
        wanted: impl Fn(&ConnectionStatus) -> bool + Clone + Send + 'static,
        with_channels: bool,
    ) -> ApiResult<Vec<Client>> {
        ids.sort_unstable();
        ids.dedup();
        let parts: Vec<_> = ids
            .chunk_by(|one, next| one.shard == next.shard)
            .flat_map(|ids| ids.chunks(256))
            .map(<[_]>::to_vec)
            .collect();
        let mut clients = Vec::new();
        for part in parts {
            let (shard, wanted) = (part[0].shard, wanted.clone());
            let describe = move |engine: &mut Engine| -> Vec<_> {
                part.iter()
                    .filter_map(|id| Client::of(engine.connection(*id)?, &wanted, with_channels))
                    .collect()
            };
            clients.extend(self.ask(shard, describe).await?);
        }
        Ok(clients)
    }
}
