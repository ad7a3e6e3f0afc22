//! The counts and rates of queues, vhosts and the broker.
//!
//! The ledger mirrors each queue's figures. A reader first fetches those that have changed, so counts are
//! current and cost nothing for idle queues. Rates are taken over five seconds, while anything moves.

use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use tokio::sync::{Mutex, OwnedMutexGuard};

use super::error::{ApiError, ApiResult};
use super::figures::{Counts, FIGURES, LEVELS, Rates, Reading, counts_of, counts_of_rest};
use super::shards::{PATIENCE, Shards};
use crate::control::Handle;
use crate::engine::{Engine, Report, ShardTotals};
use crate::message::QueueId;
use crate::shard::thread_cpu_time;
use crate::topology::{Topology, VhostId};

pub const RATE_PERIOD: Duration = Duration::from_secs(5);
const QUEUES_PER_QUESTION: usize = 1024;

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
    /// When the last refresh that was completed began.
    as_of: Option<Instant>,
    /// By shard.
    pub shards: Vec<ShardTotals>,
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

    pub fn total(&self, of: impl Fn(&ShardTotals) -> u64) -> u64 {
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
        self.set(
            Subject::Rest(shard),
            counts_of_rest(&report.retired, &report.totals.clients),
            &[Subject::Broker],
        );
        self.shards[usize::from(shard)] = report.totals;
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
    pub async fn current(&self, shards: &Shards) -> ApiResult<OwnedMutexGuard<Statistics>> {
        let arrival = Some(Instant::now());
        let refreshed = async {
            let statistics = self.0.clone().lock_owned().await;
            if statistics.as_of > arrival {
                return Some(statistics);
            }
            // A shard reports each change once, so a caller that goes away must not take the report with it.
            tokio::spawn(refresh(statistics, shards.clone())).await.ok()?
        };
        let statistics = tokio::time::timeout(PATIENCE, refreshed).await.ok().flatten();
        statistics.ok_or_else(|| ApiError::unavailable("a shard does not answer"))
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

async fn refresh(
    mut statistics: OwnedMutexGuard<Statistics>,
    shards: Shards,
) -> Option<OwnedMutexGuard<Statistics>> {
    let start = Instant::now();
    statistics.shards.resize(shards.count().into(), ShardTotals::default());
    for shard in 0..shards.count() {
        // Queues that change from now on can wait for the next reader.
        let mut left = usize::MAX;
        while left > 0 {
            let question = |engine: &mut Engine| {
                let mut report = engine.report(QUEUES_PER_QUESTION);
                report.totals.cpu_time = thread_cpu_time();
                report
            };
            let report = shards.ask_patiently(shard, question).await?;
            left = left.saturating_sub(QUEUES_PER_QUESTION).min(report.unreported);
            statistics.record(shard, report);
        }
    }
    statistics.as_of = Some(start);
    Some(statistics)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::admin::figures::Figure;
    use crate::queue::{Counters, Depth};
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
        let mut statistics = Statistics { shards: vec![ShardTotals::default()], ..Statistics::default() };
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
