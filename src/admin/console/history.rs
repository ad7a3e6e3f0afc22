//! The last minutes of figures, for charts: the broker's always, and others while someone watches them.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use foldhash::HashMap;

use crate::admin::figures::Reading;
use crate::admin::statistics::{RATE_PERIOD, Statistics};
use crate::engine::ShardTotals;
use crate::message::QueueId;

pub const WINDOW: Duration = Duration::from_secs(600);
const SHORTEST_STEP: Duration = Duration::from_millis(1900);
/// A history that nobody has looked at for this long starts anew.
const UNWATCHED: Duration = Duration::from_secs(60);
const WATCHED_MAX: usize = 256;

#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Subject {
    Broker,
    /// The vhosts that this user can see.
    Visible(Arc<str>),
    Queue(QueueId),
}

#[derive(Clone)]
pub struct Sample {
    pub at: Instant,
    pub reading: Reading,
    pub shards: Arc<[ShardTotals]>,
}

#[derive(Default)]
pub struct Histories(Mutex<HashMap<Subject, VecDeque<Sample>>>);

impl Histories {
    pub fn record_broker(&self, statistics: &Statistics) -> Vec<Sample> {
        let (reading, shards) = (statistics.broker(), statistics.shards.as_slice().into());
        self.record(Subject::Broker, Sample { at: Instant::now(), reading, shards })
    }

    pub(super) fn record_watched(&self, subject: Subject, reading: Reading) -> Vec<Sample> {
        self.record(subject, Sample { at: Instant::now(), reading, shards: Arc::default() })
    }

    /// Returns the history, oldest first.
    fn record(&self, subject: Subject, sample: Sample) -> Vec<Sample> {
        let mut histories = self.0.lock().expect("nothing panics while it holds the histories");
        let (now, is_broker) = (sample.at, subject == Subject::Broker);
        histories.retain(|subject, samples| {
            *subject == Subject::Broker || samples.back().is_some_and(|last| now - last.at < UNWATCHED)
        });
        if !is_broker && histories.len() > WATCHED_MAX && !histories.contains_key(&subject) {
            return vec![sample];
        }
        let samples = histories.entry(subject).or_default();
        // The broker goes unsampled only while nothing moves, so what has changed did so in the last period.
        if let Some(last) = samples.back().filter(|last| is_broker && now - last.at > 2 * RATE_PERIOD) {
            samples.push_back(Sample { at: now - RATE_PERIOD, ..last.clone() });
        }
        if samples.back().is_none_or(|last| now - last.at >= SHORTEST_STEP) {
            samples.push_back(sample);
        }
        // A rate at the window's edge needs the two samples before it.
        while samples.get(2).is_some_and(|third| now - third.at > WINDOW) {
            samples.pop_front();
        }
        samples.iter().cloned().collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_history_is_bounded_and_a_quiet_time_stays_flat() {
        let (histories, start) = (Histories::default(), Instant::now());
        let record = |subject, second| {
            let sample = Sample {
                at: start + Duration::from_secs(second),
                reading: Reading::default(),
                shards: Arc::default(),
            };
            Vec::from_iter(
                histories.record(subject, sample).iter().map(|sample| (sample.at - start).as_secs()),
            )
        };
        record(Subject::Broker, 0);
        record(Subject::Queue(QueueId::default()), 0);
        assert_eq!(record(Subject::Broker, 100), [0, 95, 100]);
        assert_eq!(record(Subject::Queue(QueueId::default()), 100), [100]);
        assert_eq!((101..2000).map(|second| record(Subject::Broker, second).len()).max(), Some(303));
    }
}
