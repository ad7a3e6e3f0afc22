//! From runs to medians, spreads and ratios.

use serde::Serialize;

use super::{Contest, Entrant};
use crate::interrupt::TIMED_OUT;
use crate::report::Spread;
use crate::run::{Latency, Outcome};
use crate::trial::Trial;

pub const NOT_RUN: &str = "not run";

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Unit {
    PerSecond,
    Microseconds,
}

#[derive(Clone, Serialize)]
pub struct Row {
    pub name: String,
    pub workload: String,
    pub unit: Unit,
    pub cells: Vec<Cell>,
}

#[derive(Clone, Serialize)]
pub struct Cell {
    broker: String,
    /// Absent if any run failed: a figure from a broker that loses messages means nothing.
    #[serde(flatten)]
    pub spread: Option<Spread>,
    /// Why there is no figure.
    pub absent: Option<&'static str>,
    /// How many times better than the first broker.
    pub ratio: Option<f64>,
    pub loadgen_was_bottleneck: bool,
}

type Figure = fn(&Outcome) -> Option<f64>;

fn timing(outcome: &Outcome) -> Option<&Latency> {
    outcome.latency.as_ref().or(outcome.lateness.as_ref())
}

fn absence(runs: &[Trial]) -> &'static str {
    match runs.iter().find_map(|trial| trial.sound().err()) {
        _ if runs.is_empty() => NOT_RUN,
        Some(error) if error.starts_with(TIMED_OUT) => TIMED_OUT,
        Some(_) => "failed",
        None => "none came",
    }
}

/// A workload's rows: its times if its rate is fixed, and otherwise its rates.
pub(super) fn of(contest: &Contest, brokers: &[Entrant]) -> Vec<Row> {
    let workload = &contest.workload;
    let published: Figure = |outcome| Some(outcome.published_per_second);
    let received: Figure = |outcome| Some(outcome.received_per_second);
    let (unit, figures): (_, &[(&str, Figure)]) = if workload.churn.is_some() {
        (Unit::PerSecond, &[("", |outcome| Some(outcome.cycles_per_second))])
    } else if workload.consumers() == 0 {
        (Unit::PerSecond, &[("", published)])
    } else if workload.backlog {
        (Unit::PerSecond, &[(", fill", published), (", drain", received)])
    } else if workload.rate.is_some() {
        (
            Unit::Microseconds,
            &[
                (", median", |outcome| Some(timing(outcome)?.p50_us)),
                (", p99", |outcome| Some(timing(outcome)?.p99_us)),
            ],
        )
    } else {
        (Unit::PerSecond, &[("", received)])
    };
    let row = |&(suffix, figure): &(&str, Figure)| {
        let spread = |broker: usize| {
            let values = contest.runs[broker].iter().map(|trial| figure(trial.sound().ok()?));
            Spread::of(values.collect::<Option<Vec<_>>>()?).filter(|spread| spread.median > 0.0)
        };
        let cells = brokers.iter().enumerate().map(|(index, entrant)| Cell {
            broker: entrant.name.clone(),
            spread: spread(index),
            absent: spread(index).is_none().then(|| absence(&contest.runs[index])),
            ratio: spread(index).zip(spread(0)).map(|(this, first)| match unit {
                Unit::PerSecond => this.median / first.median,
                Unit::Microseconds => first.median / this.median,
            }),
            loadgen_was_bottleneck: contest.runs[index]
                .iter()
                .any(|trial| trial.sound().is_ok_and(|outcome| outcome.loadgen_was_bottleneck)),
        });
        Row {
            name: format!("{}{suffix}", contest.name),
            workload: contest.name.clone(),
            unit,
            cells: cells.collect(),
        }
    };
    figures.iter().map(row).collect()
}
