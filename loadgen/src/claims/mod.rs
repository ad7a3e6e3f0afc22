//! Measures one broker against a widely quoted comparison table.

mod child;
mod crash;
mod page;
mod verdicts;

use std::time::Duration;

use anyhow::{Result, ensure};
use child::Child;
use clap::{Args, value_parser};
use crash::Crash;
use indicatif::ProgressBar;
use serde::Serialize;
use verdicts::Claim;

use crate::net::{Broker, Endpoint, Url};
use crate::report::{Machine, Output};
use crate::trial::{Sweep, Trial, lasting};
use crate::workload::Workload;

const TRANSIENT: &str = "--size 256";
const PERSISTENT: &str = "--size 256 --persistent --confirms 1000 --prefetch 1000 --ack-every 100";
const BACKLOG: &str = "--size 256 --persistent --prefetch 1000 --ack-every 100 --backlog";
const DELAYS: &str = "--size 256 --persistent --confirms 1000 --rate 1000";

#[derive(Args)]
pub struct Options {
    #[command(flatten)]
    url: Url,
    /// A shell command that runs the broker in the foreground, on the same data each time. It is killed and run again
    #[arg(long, value_name = "COMMAND")]
    start: Option<String>,
    /// How many times to kill the broker
    #[arg(long, default_value = "3", requires = "start", value_parser = value_parser!(u32).range(1..))]
    kills: u32,
    /// How many times to measure each throughput
    #[arg(long, default_value = "3", value_parser = value_parser!(u32).range(1..))]
    repeat: u32,
    /// How long to measure in each run
    #[arg(long, default_value = "2s", value_parser = humantime::parse_duration)]
    duration: Duration,
    /// Messages in the backlog
    #[arg(long, default_value = "2000000", value_parser = value_parser!(u64).range(1..1 << 40))]
    backlog: u64,
    #[command(flatten)]
    output: Output,
}

/// One of the two ways of publishing.
#[derive(Serialize)]
struct Mode {
    name: &'static str,
    floods: Vec<Trial>,
    sweep: Sweep,
}

#[derive(Serialize)]
struct Findings {
    modes: Vec<Mode>,
    backlog: Trial,
    delayed_exchange: Trial,
    delay_by_ttl: Trial,
    crashes: Vec<Trial<Crash>>,
}

#[derive(Serialize)]
struct Assessment {
    /// No run broke off or failed a check. A rate or latency that is not met is no failure.
    passed: bool,
    claims: Vec<Claim>,
    broker: Broker,
    machine: Machine,
    settings: Vec<(String, String)>,
    findings: Findings,
}

/// Runs workloads, and keeps a list of them.
struct Bench<'a> {
    endpoint: &'a Endpoint,
    progress: &'a ProgressBar,
    settings: Vec<(String, String)>,
}

impl Bench<'_> {
    fn begin(&mut self, name: &str, options: String) -> Result<Workload> {
        self.progress.set_prefix(format!("{name}: "));
        let workload = Workload::from_options(&options);
        self.settings.push((name.to_owned(), options));
        workload
    }

    fn once(&mut self, name: &str, options: String) -> Result<Trial> {
        Trial::run(self.endpoint, &self.begin(name, options)?, self.progress)
    }

    fn mode(&mut self, name: &'static str, base: &str, options: &Options) -> Result<Mode> {
        let workload = self.begin(name, format!("{base} {}", lasting(options.duration)))?;
        let mut sweep = Sweep::default();
        while sweep.step(self.endpoint, &workload, self.progress)? {}
        let floods = (0..options.repeat).map(|_| Trial::run(self.endpoint, &workload, self.progress));
        Ok(Mode { name, floods: floods.collect::<Result<_>>()?, sweep })
    }
}

/// Tells whether every run passed.
pub fn execute(options: &Options, progress: &ProgressBar) -> Result<bool> {
    ensure!(options.duration >= Duration::from_millis(20), "--duration must be 20ms or more");
    let endpoint = &options.url.endpoint()?;
    options.output.prepare()?;
    progress.set_message("waiting for the broker");
    let mut child = options.start.as_ref().map(|command| Child::start(command, endpoint)).transpose()?;
    let broker = Broker::at(endpoint)?;

    let mut bench = Bench { endpoint, progress, settings: Vec::new() };
    let milliseconds = options.duration.as_millis();
    let delays =
        format!("{DELAYS} --messages {milliseconds} --delay {}ms..{}ms", milliseconds / 20, milliseconds / 2);
    let mut findings = Findings {
        modes: vec![
            bench.mode("transient", TRANSIENT, options)?,
            bench.mode("persistent", PERSISTENT, options)?,
        ],
        delayed_exchange: bench.once("delayed exchange", delays.clone())?,
        delay_by_ttl: bench.once("delay by TTL", delays + " --delay-by ttl")?,
        backlog: bench.once("backlog", format!("{BACKLOG} --messages {}", options.backlog))?,
        crashes: Vec::new(),
    };
    if let Some(child) = &mut child {
        bench.begin("kill under load", crash::OPTIONS.to_owned())?;
        for _ in 0..options.kills {
            findings.crashes.push(Trial::of(crash::measure(
                endpoint,
                child,
                options.duration / 2,
                progress,
            ))?);
        }
    }
    drop(child);
    progress.finish_and_clear();

    let claims = verdicts::judge(&findings);
    let faulty =
        |trial: &Trial<Crash>| matches!(trial, Trial::Done(crash) if crash.faults.describe().is_some());
    let passed = !claims.iter().any(Claim::failed) && !findings.crashes.iter().any(faulty);
    let assessment = Assessment {
        passed,
        claims,
        broker,
        machine: Machine::describe(),
        settings: bench.settings,
        findings,
    };
    options.output.write(&assessment, &assessment.report()?)?;
    Ok(passed)
}
