//! An assessment as people read it.

use anyhow::Result;

use super::{Assessment, Mode};
use crate::report::{Plot, Report, Series, Table, texts};

/// The load at which latency is plotted by percentile.
const PLOTTED_LOAD: f64 = 10_000.0;

const NOTES: [&str; 4] = [
    "The verdicts are about the broker under test only. The quoted table's columns were not measured.",
    "Messages are 256 B. Persistent ones are confirmed and acked. \"Microseconds\" means a p99 under 1 ms, \
     of deliveries and of confirms, from when each message was due.",
    "One node is not high availability: while it restarts, nobody is served.",
    "A kill is SIGKILL, which leaves the page cache whole. A power cut can lose more.",
];

impl Assessment {
    pub(super) fn report(&self) -> Result<Report> {
        let quoted = Table {
            title: "The table as it is quoted",
            header: texts(["", "ActiveMQ", "RabbitMQ", "RocketMQ", "Kafka"]),
            rows: vec![
                texts(["Throughput", "10K/s", "10K/s", "100K/s", "1M/s"]),
                texts(["Latency", "milliseconds", "microseconds", "milliseconds", "milliseconds"]),
                texts(["Reliability", "fair", "high", "high", "medium"]),
                texts(["Availability", "fair", "high", "very high", "very high"]),
            ],
        };
        let rows =
            self.claims.iter().map(|claim| texts([&claim.claim, claim.verdict.text(), &claim.evidence]));
        let measured = Table {
            title: "What was measured",
            header: texts(["Claim", "Verdict", "Evidence"]),
            rows: rows.collect(),
        };
        let mut facts = self.machine.facts();
        facts.push(("Broker".to_owned(), self.broker.to_string()));
        facts.extend(self.settings.iter().cloned());
        Ok(Report {
            title: format!("Claims measured on {}", self.broker),
            tables: vec![quoted, measured],
            notes: texts(NOTES),
            plots: self.plots()?.into_iter().flatten().collect(),
            facts,
        })
    }

    fn plots(&self) -> Result<[Option<Plot>; 3]> {
        let modes = &self.findings.modes;
        let by_mode = |points: fn(&Mode) -> Vec<(f64, f64)>| -> Vec<_> {
            modes.iter().map(|mode| Series { name: mode.name.to_owned(), points: points(mode) }).collect()
        };
        let names: Vec<_> = modes.iter().map(|mode| mode.name).collect();
        let throughput = Series {
            name: self.broker.product.clone(),
            points: modes.iter().map(|mode| mode.throughput().ok()).collect(),
        };
        let curves = by_mode(|mode| {
            let run = mode.sweep.sustained().find(|(load, _)| *load == PLOTTED_LOAD);
            run.and_then(|(_, outcome)| outcome.latency.clone()).map_or(Vec::new(), |latency| latency.curve)
        });
        Ok([
            Plot::throughput(&names, &[throughput])?,
            Plot::percentiles("Latency by percentile at 10k/s", &curves)?,
            Plot::latency_by_load(
                "Latency, p99, at each load that was sustained",
                &by_mode(|mode| mode.sweep.p99_by_load()),
            )?,
        ])
    }
}
