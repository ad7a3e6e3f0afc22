//! The counts and rates of queues, vhosts and the broker.
//!
//! The ledger mirrors each queue's figures. A reader first fetches those that have changed, so counts are
//! current and cost nothing for idle queues. Rates are taken over five seconds, while anything moves.

use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use serde_json::{Map, Value, json};
use tokio::sync::{Mutex, MutexGuard};

use super::error::ApiResult;
use super::shards::Shards;
use crate::client::ClientCounters;
use crate::control::Handle;
use crate::engine::{Engine, Report};
use crate::message::QueueId;
use crate::queue::{Counters, Depth, Loss};
use crate::shard::thread_cpu_time;
use crate::topology::{QueueKind, Topology, VhostId};

pub const RATE_PERIOD: Duration = Duration::from_secs(5);
const QUEUES_PER_QUESTION: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Figure {
    // Levels.
    Messages,
    Ready,
    ReadyBytes,
    Unacknowledged,
    UnacknowledgedBytes,
    Paused,
    Departing,
    Consumers,
    /// Held by a delayed exchange, and not among `Messages`.
    Delayed,
    // Counts that only grow.
    Published,
    Delivered,
    DeliveredNoAck,
    Redelivered,
    Got,
    GotEmpty,
    Acknowledged,
    Refused,
    Released,
    // Counted by connections, so known only for the whole broker.
    Received,
    Confirmed,
    Returned,
    Unroutable,
}

const LEVELS: usize = Figure::Published as usize;
const DEAD_LETTERED: usize = Figure::Unroutable as usize + 1;
const DROPPED: usize = DEAD_LETTERED + 4;
const FIGURES: usize = DROPPED + Loss::ALL.len();

type Counts = [u64; FIGURES];
type Rates = [f32; FIGURES];

/// The fields of `message_stats`.
const MESSAGE_STATS: [(&str, Figure); 7] = [
    ("publish", Figure::Published),
    ("deliver_get", Figure::Delivered),
    ("deliver_no_ack", Figure::DeliveredNoAck),
    ("redeliver", Figure::Redelivered),
    ("get", Figure::Got),
    ("get_empty", Figure::GotEmpty),
    ("ack", Figure::Acknowledged),
];
const DEPTHS: [(&str, Figure); 3] = [
    ("messages", Figure::Messages),
    ("messages_ready", Figure::Ready),
    ("messages_unacknowledged", Figure::Unacknowledged),
];

fn counts_of(kind: QueueKind, depth: &Depth, counters: &Counters) -> Counts {
    let mut counts = [0; FIGURES];
    let Depth { ready, unacknowledged, paused, departing, consumers } = *depth;
    let held = ready.count + unacknowledged.count + paused + departing;
    let figures: &[_] = match kind {
        QueueKind::Delay => &[(Figure::Delayed, held)],
        _ => &[
            (Figure::Messages, if kind == QueueKind::Stream { ready.count } else { held }),
            (Figure::Ready, ready.count),
            (Figure::ReadyBytes, ready.body_bytes),
            (Figure::Unacknowledged, unacknowledged.count),
            (Figure::UnacknowledgedBytes, unacknowledged.body_bytes),
            (Figure::Paused, paused),
            (Figure::Departing, departing),
            (Figure::Consumers, consumers.into()),
        ],
    };
    let flows = [
        (Figure::Published, counters.published),
        (Figure::Delivered, counters.delivered),
        (Figure::DeliveredNoAck, counters.delivered_no_ack),
        (Figure::Redelivered, counters.redelivered),
        (Figure::Got, counters.got),
        (Figure::GotEmpty, counters.got_empty),
        (Figure::Acknowledged, counters.acknowledged),
        (Figure::Refused, counters.refused),
        (Figure::Released, counters.released),
    ];
    figures.iter().chain(&flows).for_each(|(figure, count)| counts[*figure as usize] = *count);
    counts[DEAD_LETTERED..DROPPED].copy_from_slice(&counters.dead_lettered);
    counts[DROPPED..].copy_from_slice(&counters.dropped);
    counts
}

/// The figures of one subject at one moment. Cheap to clone.
#[derive(Clone, Default)]
pub struct Reading {
    counts: Option<Arc<Counts>>,
    rates: Option<Arc<Rates>>,
}

impl Reading {
    fn at(&self, index: usize) -> u64 {
        self.counts.as_ref().map_or(0, |counts| counts[index])
    }

    pub fn count(&self, figure: Figure) -> u64 {
        self.at(figure as usize)
    }

    /// For the first four kinds of [`Loss`].
    pub fn dead_lettered(&self, reason: Loss) -> u64 {
        self.at(DEAD_LETTERED + reason as usize)
    }

    pub fn dropped(&self, reason: Loss) -> u64 {
        self.at(DROPPED + reason as usize)
    }

    /// Per second, to one decimal.
    pub fn rate(&self, figure: Figure) -> f64 {
        self.rates.as_ref().map_or(0.0, |rates| (f64::from(rates[figure as usize]) * 10.0).round() / 10.0)
    }

    pub fn sum(readings: impl Iterator<Item = Self>) -> Self {
        let (mut counts, mut rates) = ([0; FIGURES], [0.0; FIGURES]);
        for reading in readings {
            for index in 0..FIGURES {
                counts[index] += reading.at(index);
                rates[index] += reading.rates.as_ref().map_or(0.0, |rates| rates[index]);
            }
        }
        Self { counts: Some(Arc::new(counts)), rates: Some(Arc::new(rates)) }
    }

    /// Each as `name`, and `name_details` with its rate.
    pub fn fields(&self, figures: &[(&str, Figure)]) -> Value {
        let mut fields = Map::new();
        for (name, figure) in figures {
            fields.insert((*name).into(), self.count(*figure).into());
            fields.insert(format!("{name}_details"), json!({ "rate": self.rate(*figure) }));
        }
        Value::Object(fields)
    }

    pub fn depths(&self) -> Value {
        self.fields(&DEPTHS)
    }

    pub fn message_stats(&self) -> Value {
        let mut stats = self.fields(&MESSAGE_STATS);
        stats["deliver"] =
            self.count(Figure::Delivered).saturating_sub(self.count(Figure::DeliveredNoAck)).into();
        let rate = (self.rate(Figure::Delivered) - self.rate(Figure::DeliveredNoAck)).max(0.0);
        stats["deliver_details"] = json!({ "rate": (rate * 10.0).round() / 10.0 });
        stats
    }

    pub fn to_json(&self) -> Value {
        let mut fields = self.depths();
        fields["message_stats"] = self.message_stats();
        fields
    }

    /// The number at a path of [`Self::to_json`], such as `message_stats.publish_details.rate`.
    pub fn number(&self, path: &str) -> Option<f64> {
        let (table, path): (&[_], _) =
            path.strip_prefix("message_stats.").map_or((&DEPTHS, path), |path| (&MESSAGE_STATS, path));
        let rate = path.strip_suffix("_details.rate");
        let figure = table.iter().find(|entry| entry.0 == rate.unwrap_or(path))?.1;
        Some(if rate.is_some() { self.rate(figure) } else { self.count(figure) as f64 })
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Subject {
    Queue(QueueId),
    Vhost(VhostId),
    /// A shard's connections and deleted queues.
    Rest(u16),
    Broker,
}

#[derive(Default)]
pub struct Statistics {
    counts: HashMap<Subject, Arc<Counts>>,
    /// The counts at the start of this period, of the subjects that have changed since.
    marks: HashMap<Subject, Option<Arc<Counts>>>,
    /// From the last period, for the subjects that changed in it.
    rates: HashMap<Subject, Arc<Rates>>,
    /// When deleted vhosts were last looked for.
    access_version: u64,
    /// By shard.
    pub shards: Vec<ShardStatistics>,
}

#[derive(Clone, Copy, Default)]
pub struct ShardStatistics {
    pub clients: ClientCounters,
    pub connections: u64,
    pub channels: u64,
    pub queues: u64,
    pub queues_deleted: u64,
    pub syncs: u64,
    pub sync_time: Duration,
    pub cpu_time: Duration,
}

impl Statistics {
    fn reading(&self, subject: Subject) -> Reading {
        Reading { counts: self.counts.get(&subject).cloned(), rates: self.rates.get(&subject).cloned() }
    }

    pub fn queue(&self, id: QueueId) -> Reading {
        self.reading(Subject::Queue(id))
    }

    pub fn vhost(&self, id: VhostId) -> Reading {
        self.reading(Subject::Vhost(id))
    }

    pub fn broker(&self) -> Reading {
        self.reading(Subject::Broker)
    }

    pub fn total(&self, of: impl Fn(&ShardStatistics) -> u64) -> u64 {
        self.shards.iter().map(of).sum()
    }

    fn get(&self, subject: Subject) -> Counts {
        self.counts.get(&subject).map_or([0; FIGURES], |counts| **counts)
    }

    /// Sets a subject's counts, and moves the sums that it is part of by as much.
    fn set(&mut self, subject: Subject, new: Counts, sums: &[Subject]) {
        let old = self.get(subject);
        if old == new {
            return;
        }
        let before = self.counts.insert(subject, Arc::new(new));
        self.marks.entry(subject).or_insert(before);
        for sum in sums {
            let held = self.get(*sum);
            self.set(
                *sum,
                std::array::from_fn(|index| held[index].wrapping_sub(old[index]).wrapping_add(new[index])),
                &[],
            );
        }
    }

    fn record(&mut self, shard: u16, report: Report) {
        for (id, vhost) in report.deleted {
            // Its vhost keeps what it counted. The broker gets that back among the shard's retired counters.
            let mut emptied = self.get(Subject::Queue(id));
            emptied[..LEVELS].fill(0);
            self.set(Subject::Queue(id), emptied, &[Subject::Vhost(vhost), Subject::Broker]);
            self.set(Subject::Queue(id), [0; FIGURES], &[Subject::Broker]);
            self.forget(Subject::Queue(id));
        }
        for (queue, depth, counters) in report.changed {
            let counts = counts_of(queue.kind, &depth, &counters);
            self.set(Subject::Queue(queue.id), counts, &[Subject::Vhost(queue.vhost), Subject::Broker]);
        }
        let Report {
            clients, connections, channels, queues, queues_deleted, syncs, sync_time, cpu_time, ..
        } = report;
        let mut rest = counts_of(QueueKind::Classic, &Depth::default(), &report.retired);
        rest[Figure::Received as usize..DEAD_LETTERED].copy_from_slice(&[
            clients.published,
            clients.confirmed,
            clients.returned,
            clients.dropped_unroutable,
        ]);
        self.set(Subject::Rest(shard), rest, &[Subject::Broker]);
        self.shards[usize::from(shard)] = ShardStatistics {
            clients,
            connections,
            channels,
            queues,
            queues_deleted,
            syncs,
            sync_time,
            cpu_time,
        };
    }

    fn forget(&mut self, subject: Subject) {
        self.counts.remove(&subject);
        self.marks.remove(&subject);
    }

    fn forget_deleted_vhosts(&mut self, topology: &Topology) {
        if std::mem::replace(&mut self.access_version, topology.access_version()) != topology.access_version()
        {
            self.counts.retain(
                |subject, _| !matches!(subject, Subject::Vhost(id) if topology.vhost_by_id(*id).is_none()),
            );
        }
    }

    /// Returns whether anything moved in the period.
    fn end_period(&mut self, length: Duration) -> bool {
        let rates = std::mem::take(&mut self.marks).into_iter().map(|(subject, mark)| {
            let (old, new) = (mark.map_or([0; FIGURES], |mark| *mark), self.get(subject));
            let rate =
                |index: usize| new[index].wrapping_sub(old[index]) as i64 as f32 / length.as_secs_f32();
            (subject, Arc::new(std::array::from_fn(rate)))
        });
        self.rates = rates.collect();
        !self.rates.is_empty()
    }
}

#[derive(Default)]
pub struct Ledger(Arc<Mutex<Statistics>>);

impl Ledger {
    /// Take this before the topology, never while holding it.
    pub async fn current(&self, shards: &Shards) -> ApiResult<MutexGuard<'_, Statistics>> {
        // A shard reports each change once, so a caller that goes away must not take the report with it.
        let refresh = tokio::spawn(refresh(self.0.clone(), shards.clone()));
        let done = tokio::time::timeout(super::shards::PATIENCE, refresh).await.ok().and_then(Result::ok);
        done.flatten().ok_or_else(|| super::error::ApiError::unavailable("a shard does not answer"))?;
        Ok(self.0.lock().await)
    }

    /// Works out rates, period after period, until one passes in which nothing moves.
    pub async fn follow_activity(&self, shards: &Shards, control: &Handle, witness: impl Fn(&Statistics)) {
        let mut start = Instant::now();
        loop {
            tokio::time::sleep(RATE_PERIOD).await;
            let Ok(mut statistics) = self.current(shards).await else { continue };
            statistics.forget_deleted_vhosts(&*control.topology().await);
            witness(&statistics);
            if !statistics.end_period(std::mem::replace(&mut start, Instant::now()).elapsed()) {
                return;
            }
        }
    }
}

async fn refresh(statistics: Arc<Mutex<Statistics>>, shards: Shards) -> Option<()> {
    let mut statistics = statistics.lock().await;
    statistics.shards.resize(shards.count().into(), ShardStatistics::default());
    for shard in 0..shards.count() {
        // Queues that change from now on can wait for the next reader.
        let mut left = usize::MAX;
        while left > 0 {
            let question = |engine: &mut Engine| Report {
                cpu_time: thread_cpu_time(),
                ..engine.report(QUEUES_PER_QUESTION)
            };
            let report = shards.ask_patiently(shard, question).await?;
            left = left.saturating_sub(QUEUES_PER_QUESTION).min(report.unreported);
            statistics.record(shard, report);
        }
    }
    Some(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::Tally;
    use crate::topology::QueueDefinition;

    fn changed(ready: u64, published: u64) -> Report {
        let depth = Depth { ready: Tally { count: ready, body_bytes: 0 }, ..Depth::default() };
        let queue = Arc::new(QueueDefinition::default());
        Report {
            changed: vec![(queue, depth, Counters { published, ..Counters::default() })],
            ..Report::default()
        }
    }

    #[test]
    fn rates_cover_a_whole_period_and_totals_outlive_their_queue() {
        let mut statistics = Statistics { shards: vec![ShardStatistics::default()], ..Statistics::default() };
        let (queue, vhost) = (QueueId::default(), VhostId::default());
        statistics.record(0, changed(50, 50));
        statistics.end_period(RATE_PERIOD);
        statistics.record(0, changed(45, 70));
        statistics.record(0, changed(40, 150));
        assert!(statistics.end_period(RATE_PERIOD));
        for reading in [statistics.queue(queue), statistics.vhost(vhost), statistics.broker()] {
            assert_eq!([reading.rate(Figure::Published), reading.rate(Figure::Ready)], [20.0, -2.0]);
            assert_eq!(reading.number("message_stats.publish_details.rate"), Some(20.0));
        }
        let retired = Counters { published: 155, ..Counters::default() };
        statistics.record(0, Report { deleted: vec![(queue, vhost)], retired, ..Report::default() });
        let figures = |reading: Reading| [reading.count(Figure::Messages), reading.count(Figure::Published)];
        assert_eq!(
            [statistics.queue(queue), statistics.vhost(vhost), statistics.broker()].map(figures),
            [[0, 0], [0, 150], [0, 155]]
        );
        assert!(statistics.end_period(RATE_PERIOD) && !statistics.end_period(RATE_PERIOD));
        assert_eq!(statistics.broker().rate(Figure::Published), 0.0);
    }
}
