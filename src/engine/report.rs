//! What has changed on this shard since an operator last asked. Idle queues cost a report nothing.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use super::Engine;
use crate::client::ClientCounters;
use crate::message::QueueId;
use crate::queue::{Counters, Depth};
use crate::topology::{QueueDefinition, VhostId};

#[derive(Default)]
pub struct Report {
    pub changed: Vec<(Arc<QueueDefinition>, Depth, Counters)>,
    /// How many more have changed.
    pub unreported: usize,
    /// Only queues that an earlier report named.
    pub deleted: Vec<(QueueId, VhostId)>,
    /// The counters of all deleted queues.
    pub retired: Counters,
    pub totals: ShardTotals,
}

#[derive(Clone, Copy, Default)]
pub struct ShardTotals {
    /// Of open and closed connections together.
    pub clients: ClientCounters,
    pub connections: u64,
    pub channels: u64,
    pub queues: u64,
    pub queues_deleted: u64,
    pub syncs: u64,
    pub sync_time: Duration,
    /// Of the shard's thread. The engine leaves it for its caller to fill in.
    pub cpu_time: Duration,
}

impl ShardTotals {
    pub fn connections_closed(&self) -> u64 {
        self.clients.connections_opened - self.connections
    }

    pub fn channels_closed(&self) -> u64 {
        self.clients.channels_opened - self.channels
    }

    /// Those recovered at the start too.
    pub fn queues_created(&self) -> u64 {
        self.queues + self.queues_deleted
    }
}

#[derive(Default)]
pub(super) struct News {
    /// In the order of their first change. Some may have been deleted since.
    pub changed: VecDeque<QueueId>,
    deleted: Vec<(QueueId, VhostId)>,
    retired: Counters,
    queues_deleted: u64,
    pub closed_clients: ClientCounters,
}

impl Engine {
    pub(super) fn note_deleted(&mut self, queue: &QueueDefinition, counters: &Counters, was_reported: bool) {
        let news = &mut self.news;
        news.retired += counters;
        news.queues_deleted += 1;
        news.deleted.extend(was_reported.then_some((queue.id, queue.vhost)));
        if news.changed.len() > 2 * self.queues.len() + 64 {
            news.changed.retain(|id| self.queues.contains_key(id));
        }
    }

    /// Takes up to `limit` changed queues. There can be only one reader.
    pub fn report(&mut self, limit: usize) -> Report {
        let news = &mut self.news;
        let changed = news.changed.drain(..limit.min(news.changed.len())).filter_map(|id| {
            let hosted = self.queues.get_mut(&id)?;
            (hosted.has_news, hosted.was_reported) = (false, true);
            Some((hosted.queue.definition().clone(), hosted.queue.depth(), *hosted.queue.counters()))
        });
        let mut report = Report {
            changed: changed.collect(),
            unreported: news.changed.len(),
            deleted: std::mem::take(&mut news.deleted),
            retired: news.retired,
            totals: ShardTotals {
                clients: news.closed_clients,
                queues: self.queues.len() as u64,
                queues_deleted: news.queues_deleted,
                syncs: self.shared.store.sync_count(),
                sync_time: self.shared.store.sync_time(),
                ..ShardTotals::default()
            },
        };
        for connection in self.connections() {
            report.totals.clients += connection.counters();
            if let Some(channels) = connection.open_channels() {
                report.totals.connections += 1;
                report.totals.channels += channels as u64;
            }
        }
        report
    }
}
