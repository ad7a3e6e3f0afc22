//! What a run found.

use std::fmt;

use bytesize::ByteSize;
use indicatif::HumanCount;
use serde::Serialize;

use super::latency::Latency;
use super::ledger::{Counts, Faults};
use super::{Period, Session};
use crate::figures;
use crate::net::Broker;
use crate::workload::Workload;

/// Busier than this, the load generator may have been what limited the rate.
const BOTTLENECK_SHARE: f64 = 0.9;

#[derive(Clone, Serialize)]
pub struct Outcome {
    /// Deliveries. With a backlog, this is the rate of draining.
    pub received_per_second: f64,
    /// With a backlog, this is the rate of filling.
    pub published_per_second: f64,
    pub confirmed_per_second: f64,
    pub cycles_per_second: f64,
    /// The deliveries of the flood beside the run.
    pub flood_per_second: Option<f64>,
    pub passed: bool,
    pub faults: Faults,
    /// Over the whole run, with its warm-up.
    #[serde(flatten)]
    pub counts: Counts,
    /// Deliveries that did not come because the workload set a time to live or a limit.
    pub dropped: u64,
    /// From when each message was due, or else written, to its arrival.
    pub latency: Option<Latency>,
    /// In place of the latency when messages are delayed: the same, less each one's delay.
    pub lateness: Option<Latency>,
    pub confirm_latency: Option<Latency>,
    pub loadgen_busy_share: f64,
    pub loadgen_was_bottleneck: bool,
    /// The broker's reason, if it blocked publishers during the run.
    pub blocked: Option<String>,
    pub broker: Broker,
    pub workload: Workload,
}

impl Outcome {
    pub(super) fn new(session: &mut Session, broker: Broker, publishing: Period, receiving: Period) -> Self {
        let (workload, ledger) = (session.workload, &mut session.ledger);
        let mut faults = ledger.faults;
        let missing =
            if workload.consumers() == 0 { 0 } else { ledger.missing().saturating_sub(faults.damaged) };
        let dropped = if session.pace.dropping { missing } else { 0 };
        faults.lost = missing - dropped;
        if workload.drops_after().is_none() {
            faults.refused = ledger.counts.nacked;
        }
        let busy_share = [publishing, receiving]
            .iter()
            .filter(|(start, end)| end.counts != start.counts)
            .map(|(start, end)| end.busy_share(start))
            .fold(0.0, f64::max);
        let latency = ledger.latency.summary().filter(|_| !workload.backlog);
        let (latency, lateness) = if workload.delay.is_some() { (None, latency) } else { (latency, None) };
        Self {
            received_per_second: receiving.1.per_second(&receiving.0, |counts| counts.received),
            published_per_second: publishing.1.per_second(&publishing.0, |counts| counts.published),
            confirmed_per_second: publishing.1.per_second(&publishing.0, |counts| counts.confirmed),
            cycles_per_second: publishing.1.per_second(&publishing.0, |counts| counts.cycles),
            flood_per_second: None,
            passed: faults == Faults::default(),
            faults,
            counts: ledger.counts,
            dropped,
            latency,
            lateness,
            confirm_latency: ledger.confirm_latency.summary(),
            loadgen_busy_share: busy_share,
            loadgen_was_bottleneck: busy_share > BOTTLENECK_SHARE,
            blocked: session.block_reason.clone(),
            broker,
            workload: workload.clone(),
        }
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let mut line = |name: &str, text: String| writeln!(formatter, "{name:<11}{text}");
        line("broker", self.broker.to_string())?;
        let (first, last) =
            if self.workload.backlog { ("filled", "drained") } else { ("published", "received") };
        for (name, rate, total) in [
            (first, self.published_per_second, self.counts.published),
            ("confirmed", self.confirmed_per_second, self.counts.confirmed),
            (last, self.received_per_second, self.counts.received),
        ] {
            if total > 0 {
                let bytes = ByteSize((rate * self.workload.size as f64) as u64);
                line(
                    name,
                    format!(
                        "{}/s ({bytes}/s), {} in all",
                        HumanCount(rate.round() as u64),
                        HumanCount(total)
                    ),
                )?;
            }
        }
        let churn = self.workload.churn.map(|_| self.cycles_per_second);
        for (name, rate) in [("cycles", churn), ("flood", self.flood_per_second)] {
            if let Some(rate) = rate {
                line(name, format!("{}/s", HumanCount(rate.round() as u64)))?;
            }
        }
        for (name, latency) in
            [("latency", &self.latency), ("lateness", &self.lateness), ("confirms", &self.confirm_latency)]
        {
            if let Some(latency) = latency {
                let [p50, p99, p999, max] =
                    [latency.p50_us, latency.p99_us, latency.p999_us, latency.max_us].map(figures::time);
                line(name, format!("median {p50}, p99 {p99}, p99.9 {p999}, max {max}"))?;
            }
        }
        for (name, count) in
            [("early", self.counts.early), ("nacked", self.counts.nacked), ("dropped", self.dropped)]
        {
            if count > 0 {
                line(name, HumanCount(count).to_string())?;
            }
        }
        if let Some(reason) = &self.blocked {
            line("blocked", format!("the broker held publishers back for a time: {reason:?}"))?;
        }
        let warning = if self.loadgen_was_bottleneck {
            ": it was the bottleneck, and the broker may be faster"
        } else {
            ""
        };
        line("loadgen", format!("{:.0}% busy{warning}", 100.0 * self.loadgen_busy_share))?;
        line(
            "checks",
            match self.faults.describe() {
                Some(faults) => format!("FAILED: {faults}"),
                None if churn.is_some() => "passed: every request had its answer and its effect".to_owned(),
                None if self.workload.consumers() == 0 => "none: nothing was consumed".to_owned(),
                None => "passed: nothing lost, duplicated, damaged, misrouted or out of order".to_owned(),
            },
        )
    }
}
