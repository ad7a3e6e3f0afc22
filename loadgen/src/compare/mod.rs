//! The same workloads on several brokers, interleaved and repeated.

mod page;
mod rows;

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::{Args, value_parser};
use indicatif::ProgressBar;
use rows::Row;
use serde::Serialize;

use crate::net::{Broker, Endpoint};
use crate::presets::{self, PRESETS};
use crate::report::{Machine, Output};
use crate::trial::{Sweep, Trial, lasting};
use crate::workload::{Workload, pair};

/// The name under which the sweep of offered loads is chosen, like a workload.
const SWEEP: &str = "sweep";
const SWEEP_OPTIONS: &str = "--size 256";

#[derive(Args)]
pub struct Options {
    /// The brokers. Ratios are to the first
    #[arg(required = true, value_name = "NAME=URL")]
    brokers: Vec<String>,
    /// Named workloads, "sweep" for latency against load, or your own as 'NAME=OPTIONS' [default: all]
    #[arg(long = "workload", value_name = "NAMES", value_delimiter = ',')]
    workloads: Vec<String>,
    /// How many times to run each workload on each broker. A backlog and the sweep are run once
    #[arg(long, default_value = "3", value_parser = value_parser!(u32).range(1..))]
    repeat: u32,
    /// How long to measure in each run
    #[arg(long, default_value = "2s", value_parser = humantime::parse_duration)]
    duration: Duration,
    /// Options of `run` to add to every workload, such as '--properties --headers 20'
    #[arg(long, value_name = "OPTIONS", default_value = "", allow_hyphen_values = true)]
    with: String,
    #[command(flatten)]
    output: Output,
}

#[derive(Serialize)]
struct Entrant {
    name: String,
    #[serde(flatten)]
    broker: Broker,
    #[serde(skip)]
    endpoint: Endpoint,
    sweep: Sweep,
}

#[derive(Serialize)]
struct Contest {
    name: String,
    options: String,
    #[serde(skip)]
    workload: Workload,
    /// By broker, then by round.
    runs: Vec<Vec<Trial>>,
}

#[derive(Serialize)]
struct Comparison {
    passed: bool,
    rows: Vec<Row>,
    machine: Machine,
    brokers: Vec<Entrant>,
    workloads: Vec<Contest>,
    sweep_options: Option<String>,
    repeat: u32,
}

impl Options {
    fn contest(&self, choice: &str) -> Result<Contest> {
        let (name, options) = match choice.split_once('=') {
            Some(own) => own,
            None if choice == SWEEP => (SWEEP, SWEEP_OPTIONS),
            None => presets::find(choice).map(|preset| (preset.name, preset.options))?,
        };
        let options = format!("{} {options} {}", lasting(self.duration), self.with).trim_end().to_owned();
        let workload =
            Workload::from_options(&options).and_then(|workload| workload.check().map(|()| workload));
        Ok(Contest {
            name: name.to_owned(),
            workload: workload.with_context(|| format!("in the workload {name:?}"))?,
            options,
            runs: self.brokers.iter().map(|_| Vec::new()).collect(),
        })
    }

    fn entrants(&self) -> Result<Vec<Entrant>> {
        let mut entrants: Vec<Entrant> = Vec::new();
        for text in &self.brokers {
            let named = pair(text).ok().filter(|(name, _)| !name.contains("://"));
            let (name, url) = named.context("a broker is given as NAME=URL")?;
            ensure!(entrants.iter().all(|other| other.name != name), "two brokers are called {name:?}");
            let endpoint = url.parse()?;
            entrants.push(Entrant {
                name,
                broker: Broker::at(&endpoint)?,
                endpoint,
                sweep: Sweep::default(),
            });
        }
        Ok(entrants)
    }
}

/// Tells whether every run passed.
pub fn execute(options: &Options, progress: &ProgressBar) -> Result<bool> {
    let mut choices: Vec<_> = options.workloads.iter().map(String::as_str).collect();
    if choices.is_empty() {
        choices.extend(PRESETS.iter().map(|preset| preset.name).chain([SWEEP]));
    }
    let mut contests = choices.iter().map(|choice| options.contest(choice)).collect::<Result<Vec<_>>>()?;
    let sweep = contests.extract_if(.., |contest| contest.name == SWEEP).last();
    let mut brokers = options.entrants()?;
    options.output.prepare()?;

    // Backlogs come last: a broker may still be tidying up after one when the next run starts.
    let timed = (0..options.repeat).map(|round| (round, false));
    let rounds = timed.chain([(0, true)]).flat_map(|(round, backlog)| {
        let chosen =
            contests.iter().enumerate().filter(move |(_, contest)| contest.workload.backlog == backlog);
        chosen.map(move |(index, _)| (round as usize, index))
    });
    let schedule: Vec<_> = rounds.collect();
    if let Some(sweep) = &sweep {
        let mut going = true;
        while std::mem::take(&mut going) {
            for entrant in &mut brokers {
                progress.set_prefix(format!("sweep on {}: ", entrant.name));
                going |= entrant.sweep.step(&entrant.endpoint, &sweep.workload, progress)?;
            }
        }
    }
    for (step, &(round, contest)) in schedule.iter().enumerate() {
        let contest = &mut contests[contest];
        // Each round starts with another broker, so that none always runs in the same one's wake.
        for index in (0..brokers.len()).map(|turn| (turn + round) % brokers.len()) {
            let Entrant { name, endpoint, .. } = &brokers[index];
            progress.set_prefix(format!("[{}/{}] {} on {name}: ", step + 1, schedule.len(), contest.name));
            contest.runs[index].push(Trial::run(endpoint, &contest.workload, progress)?);
        }
    }
    progress.finish_and_clear();

    let mut comparison = Comparison {
        passed: true,
        rows: contests.iter().flat_map(|contest| rows::of(contest, &brokers)).collect(),
        machine: Machine::describe(),
        brokers,
        workloads: contests,
        sweep_options: sweep.map(|sweep| sweep.options),
        repeat: options.repeat,
    };
    comparison.passed = comparison.failures().is_empty();
    options.output.write(&comparison, &comparison.report()?)?;
    Ok(comparison.passed)
}

impl Comparison {
    fn failures(&self) -> Vec<String> {
        let mut failures = Vec::new();
        for (index, Entrant { name, sweep, .. }) in self.brokers.iter().enumerate() {
            for contest in &self.workloads {
                let failure = contest.runs[index].iter().find_map(|trial| trial.sound().err());
                failures
                    .extend(failure.map(|failure| format!("{} failed on {name}: {failure}", contest.name)));
            }
            failures.extend(sweep.failure().map(|failure| format!("The sweep failed on {name}: {failure}")));
        }
        failures
    }
}
