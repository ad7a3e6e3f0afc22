//! Runs whose failure is a finding to report, not a reason to stop.

use std::time::Duration;

use anyhow::Result;
use indicatif::ProgressBar;
use serde::Serialize;

use crate::interrupt;
use crate::net::Endpoint;
use crate::run::{self, Outcome};
use crate::workload::Workload;

/// Offered loads of a sweep, in messages per second.
const LOADS: [u64; 9] = [1_000, 3_000, 10_000, 30_000, 100_000, 300_000, 1_000_000, 3_000_000, 10_000_000];
/// A load is sustained if this share of it arrives in time.
const SUSTAINED_SHARE: f64 = 0.95;

/// A result with its error as text. In JSON it is the result's own object, or `{"error": …}`.
#[derive(Serialize)]
#[serde(untagged)]
pub enum Trial<T = Outcome> {
    Done(T),
    Failed { error: String },
}

impl<T> Trial<T> {
    /// Only Ctrl-C stays an error.
    pub fn of(result: Result<T>) -> Result<Self> {
        interrupt::check()?;
        Ok(result.map_or_else(|error| Self::Failed { error: format!("{error:#}") }, Self::Done))
    }
}

impl Trial {
    pub fn run(endpoint: &Endpoint, workload: &Workload, progress: &ProgressBar) -> Result<Self> {
        Self::of(run::run(endpoint, workload, progress))
    }

    /// The outcome if all checks passed, or else what went wrong.
    pub fn sound(&self) -> Result<&Outcome, String> {
        match self {
            Self::Done(outcome) => outcome.faults.describe().map_or(Ok(outcome), Err),
            Self::Failed { error } => Err(error.clone()),
        }
    }
}

/// One workload at rising rates, up to the first that the broker does not sustain.
#[derive(Default, Serialize)]
#[serde(transparent)]
pub struct Sweep(Vec<Trial>);

impl Sweep {
    /// Runs the next load, and tells whether there was one.
    pub fn step(&mut self, endpoint: &Endpoint, workload: &Workload, progress: &ProgressBar) -> Result<bool> {
        let Some(&load) = LOADS.get(self.0.len()).filter(|_| self.sustained().count() == self.0.len()) else {
            return Ok(false);
        };
        self.0.push(Trial::run(endpoint, &Workload { rate: Some(load), ..workload.clone() }, progress)?);
        Ok(true)
    }

    /// Each load that was sustained, with its outcome.
    pub fn sustained(&self) -> impl Iterator<Item = (f64, &Outcome)> {
        let runs =
            LOADS.iter().zip(&self.0).filter_map(|(load, trial)| Some((*load as f64, trial.sound().ok()?)));
        runs.filter(|(load, outcome)| outcome.received_per_second >= SUSTAINED_SHARE * load)
    }

    pub fn p99_by_load(&self) -> Vec<(f64, f64)> {
        self.sustained()
            .filter_map(|(load, outcome)| Some((load, outcome.latency.as_ref()?.p99_us)))
            .collect()
    }

    pub fn failure(&self) -> Option<String> {
        self.0.iter().find_map(|trial| trial.sound().err())
    }
}

/// The options for runs of this length. A short run gets a short warm-up.
pub fn lasting(duration: Duration) -> String {
    let warmup = (duration / 4).min(Duration::from_millis(500));
    format!("--duration {}us --warmup {}us", duration.as_micros(), warmup.as_micros())
}
