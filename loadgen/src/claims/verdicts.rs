//! From findings to a verdict on each claim.

use indicatif::HumanCount;
use serde::Serialize;

use super::crash::Crash;
use super::{Findings, Mode};
use crate::figures;
use crate::report::Spread;
use crate::run::Outcome;
use crate::trial::Trial;

const THROUGHPUTS: [(&str, f64); 3] = [("10K/s", 1e4), ("100K/s", 1e5), ("1M/s", 1e6)];
const MILLISECOND_US: f64 = 1000.0;
const MILLIONS: u64 = 2_000_000;

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Met,
    NotMet,
    /// There is a figure, but the table gives none to hold it against.
    Measured,
    NotMeasured,
    /// The run broke off, or failed its checks.
    Failed,
}

impl Verdict {
    fn of(met: bool) -> Self {
        if met { Self::Met } else { Self::NotMet }
    }

    pub fn text(self) -> &'static str {
        match self {
            Self::Met => "met",
            Self::NotMet => "not met",
            Self::Measured => "measured",
            Self::NotMeasured => "not measured",
            Self::Failed => "FAILED",
        }
    }
}

#[derive(Serialize)]
pub struct Claim {
    pub claim: String,
    pub verdict: Verdict,
    pub evidence: String,
}

impl Claim {
    pub fn failed(&self) -> bool {
        self.verdict == Verdict::Failed
    }
}

/// A verdict with its evidence, or why a run failed.
type Judgement = Result<(Verdict, String), String>;

pub(super) fn judge(findings: &Findings) -> Vec<Claim> {
    let mut claims = Vec::new();
    let mut add = |claim: &str, judgement: Judgement| {
        let (verdict, evidence) = judgement.unwrap_or_else(|failure| (Verdict::Failed, failure));
        claims.push(Claim { claim: claim.to_owned(), verdict, evidence });
    };
    for mode in &findings.modes {
        for (name, rate) in THROUGHPUTS {
            add(&format!("{name}, {}", mode.name), throughput(mode, rate));
        }
    }
    for mode in &findings.modes {
        add(&format!("Microseconds, {}", mode.name), latency(mode));
    }
    add("A backlog of millions", backlog(&findings.backlog));
    add(
        "Delays, by exchange",
        match &findings.delayed_exchange {
            Trial::Failed { error } if error.contains("x-delayed-message") => {
                Ok((Verdict::NotMeasured, "the broker has no x-delayed-message exchange".to_owned()))
            }
            trial => lateness(trial),
        },
    );
    add("Delays, by mixed TTLs", lateness(&findings.delay_by_ttl));
    add("Reliability", after_kills(&findings.crashes, reliability));
    add("Availability", after_kills(&findings.crashes, availability));
    claims
}

impl Mode {
    pub(super) fn throughput(&self) -> Result<Spread, String> {
        let rates = self.floods.iter().map(|trial| trial.sound().map(|outcome| outcome.received_per_second));
        Spread::of(rates.collect::<Result<Vec<_>, _>>()?).ok_or_else(|| "no run".to_owned())
    }
}

fn throughput(mode: &Mode, claimed: f64) -> Judgement {
    let Spread { median, least, most } = mode.throughput()?;
    let mut evidence =
        format!("{} ({} to {})", figures::rate(median), figures::count(least), figures::count(most));
    if mode.floods.iter().any(|trial| trial.sound().is_ok_and(|outcome| outcome.loadgen_was_bottleneck)) {
        evidence += ", limited by the load generator";
    }
    Ok((Verdict::of(median >= claimed), evidence))
}

/// Judged by the slower of delivery and confirm, at the highest load at which both are under a millisecond.
fn latency(mode: &Mode) -> Judgement {
    if let Some(failure) = mode.sweep.failure() {
        return Err(failure);
    }
    let p99_us = |outcome: &Outcome| {
        [&outcome.latency, &outcome.confirm_latency]
            .into_iter()
            .flatten()
            .map(|latency| latency.p99_us)
            .fold(0.0, f64::max)
    };
    let points = || mode.sweep.sustained().map(|(load, outcome)| (load, p99_us(outcome)));
    let highest = points().filter(|(_, p99_us)| *p99_us < MILLISECOND_US).last();
    let evidence = match highest.or_else(|| points().min_by(|a, b| a.1.total_cmp(&b.1))) {
        Some((load, p99_us)) => {
            let which = if highest.is_some() { "the highest load under 1 ms" } else { "its best" };
            format!("p99 {} at {}, {which}", figures::time(p99_us), figures::rate(load))
        }
        None => "it sustained none of the loads".to_owned(),
    };
    Ok((Verdict::of(highest.is_some()), evidence))
}

fn backlog(trial: &Trial) -> Judgement {
    let outcome = trial.sound()?;
    let evidence = format!(
        "{} messages, filled at {} and drained at {}",
        HumanCount(outcome.counts.received),
        figures::rate(outcome.published_per_second),
        figures::rate(outcome.received_per_second)
    );
    Ok((if outcome.counts.received >= MILLIONS { Verdict::Met } else { Verdict::NotMeasured }, evidence))
}

fn lateness(trial: &Trial) -> Judgement {
    let outcome = trial.sound()?;
    let late = outcome.lateness.as_ref().ok_or("nothing arrived")?;
    let [p50, p99, max] = [late.p50_us, late.p99_us, late.max_us].map(figures::time);
    Ok((
        Verdict::Measured,
        format!("late by median {p50}, p99 {p99}, max {max}; {} early", outcome.counts.early),
    ))
}

fn after_kills(trials: &[Trial<Crash>], judge: fn(&[&Crash]) -> (Verdict, String)) -> Judgement {
    let crashes = trials.iter().map(|trial| match trial {
        Trial::Done(crash) => Ok(crash),
        Trial::Failed { error } => Err(error.clone()),
    });
    Ok(match crashes.collect::<Result<Vec<_>, _>>()?.as_slice() {
        [] => (Verdict::NotMeasured, "it takes --start".to_owned()),
        crashes => judge(crashes),
    })
}

fn reliability(crashes: &[&Crash]) -> (Verdict, String) {
    let total = |count: fn(&Crash) -> u64| HumanCount(crashes.iter().map(|crash| count(crash)).sum());
    let mut evidence = format!(
        "{} of {} confirmed messages lost in {} kill(s)",
        total(|crash| crash.faults.lost),
        total(|crash| crash.confirmed),
        crashes.len()
    );
    let faults: Vec<_> = crashes.iter().filter_map(|crash| crash.faults.describe()).collect();
    if !faults.is_empty() {
        evidence += &format!(" ({})", faults.join("; "));
    }
    (Verdict::of(faults.is_empty()), evidence)
}

fn availability(crashes: &[&Crash]) -> (Verdict, String) {
    let times = crashes.iter().map(|crash| figures::time(crash.out_of_service_seconds * 1e6));
    (Verdict::Measured, format!("out of service for {}", times.collect::<Vec<_>>().join(", ")))
}
