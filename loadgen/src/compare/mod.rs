//! The same workloads on several brokers, interleaved and repeated.

mod growth;
mod page;
mod rows;

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::{Args, value_parser};
use growth::Growth;
use indicatif::ProgressBar;
use rows::Row;
use serde::Serialize;

use crate::net::{Broker, Endpoint};
use crate::presets::{self, PRESETS};
use crate::report::{Machine, Output};
use crate::trial::{Sweep, Trial, lasting};
use crate::wide::{self, Need};
use crate::workload::{Workload, pair};

/// The name under which the sweep of offered loads is chosen, like a workload.
const SWEEP: &str = "sweep";
const SWEEP_OPTIONS: &str = "--size 256";

#[derive(Args)]
pub struct Options {
    /// The brokers. Ratios are to the first
    #[arg(required = true, value_name = "NAME=URL")]
    brokers: Vec<String>,
    /// A broker's amqps URL, for the wide suite's TLS rows; may be repeated
    #[arg(long, value_name = "NAME=URL")]
    tls: Vec<String>,
    /// Named workloads, "sweep" for latency against load, "wide" or "wide/ROW" for the wide suite, or your own
    /// as 'NAME=OPTIONS' [default: all but the wide suite]
    #[arg(long = "workload", value_name = "NAMES", value_delimiter = ',')]
    workloads: Vec<String>,
    /// How many times to run each workload on each broker. A backlog and the sweep are run once
    /// [default: 3; 1 in the wide suite]
    #[arg(long, value_parser = value_parser!(u32).range(1..))]
    repeat: Option<u32>,
    /// How long to measure in each run [default: 2s; 1s in the wide suite]
    #[arg(long, value_parser = humantime::parse_duration)]
    duration: Option<Duration>,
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
    #[serde(skip)]
    tls: Option<Endpoint>,
    sweep: Sweep,
}

impl Entrant {
    /// Where to run a workload, if this broker can take it.
    fn endpoint_for(&self, need: Need) -> Option<&Endpoint> {
        match need {
            Need::Nothing => Some(&self.endpoint),
            Need::Tls => self.tls.as_ref(),
            Need::Leveret => (self.broker.product == "Leveret").then_some(&self.endpoint),
        }
    }
}

#[derive(Serialize)]
struct Contest {
    name: String,
    options: String,
    #[serde(skip)]
    workload: Workload,
    #[serde(skip)]
    need: Need,
    repeat: u32,
    /// By broker, then by round.
    runs: Vec<Vec<Trial>>,
}

#[derive(Serialize)]
struct Comparison {
    passed: bool,
    rows: Vec<Row>,
    wide: Vec<Growth>,
    machine: Machine,
    brokers: Vec<Entrant>,
    workloads: Vec<Contest>,
    sweep_options: Option<String>,
}

impl Options {
    fn contest(&self, choice: &str) -> Result<Contest> {
        let (name, options) = match choice.split_once('=') {
            Some((name, options)) => (name.to_owned(), options.to_owned()),
            None if choice == SWEEP => (SWEEP.to_owned(), SWEEP_OPTIONS.to_owned()),
            None => (choice.to_owned(), presets::find(choice)?),
        };
        let wide_row = wide::find(choice).map(|(row, _)| row);
        let (repeat, seconds) = if wide_row.is_some() { (1, 1) } else { (3, 2) };
        let duration = self.duration.unwrap_or(Duration::from_secs(seconds));
        let options = format!("{} {options} {}", lasting(duration), self.with).trim_end().to_owned();
        let workload =
            Workload::from_options(&options).and_then(|workload| workload.check().map(|()| workload));
        let workload = workload.with_context(|| format!("in the workload {name:?}"))?;
        Ok(Contest {
            name,
            need: wide_row.map_or(Need::Nothing, |row| row.need),
            repeat: if workload.backlog { 1 } else { self.repeat.unwrap_or(repeat) },
            workload,
            options,
            runs: self.brokers.iter().map(|_| Vec::new()).collect(),
        })
    }

    fn entrants(&self) -> Result<Vec<Entrant>> {
        let mut entrants: Vec<Entrant> = Vec::new();
        for text in &self.brokers {
            let (name, endpoint) = named_endpoint(text)?;
            ensure!(entrants.iter().all(|other| other.name != name), "two brokers are called {name:?}");
            entrants.push(Entrant {
                name,
                broker: Broker::at(&endpoint)?,
                endpoint,
                tls: None,
                sweep: Sweep::default(),
            });
        }
        for text in &self.tls {
            let (name, endpoint) = named_endpoint(text)?;
            ensure!(endpoint.tls.is_some(), "--tls needs an amqps URL");
            let entrant = entrants.iter_mut().find(|entrant| entrant.name == name);
            entrant.with_context(|| format!("--tls: no broker is called {name:?}"))?.tls = Some(endpoint);
        }
        Ok(entrants)
    }
}

fn named_endpoint(text: &str) -> Result<(String, Endpoint)> {
    let named = pair(text).ok().filter(|(name, _)| !name.contains("://"));
    let (name, url) = named.context("a broker is given as NAME=URL")?;
    Ok((name, url.parse()?))
}

/// Tells whether every run passed.
pub fn execute(options: &Options, progress: &ProgressBar) -> Result<bool> {
    let mut choices: Vec<_> = options.workloads.iter().flat_map(|choice| wide::expand(choice)).collect();
    if choices.is_empty() {
        choices.extend(PRESETS.iter().map(|preset| preset.name).chain([SWEEP]).map(str::to_owned));
    }
    let mut contests = choices.iter().map(|choice| options.contest(choice)).collect::<Result<Vec<_>>>()?;
    let sweep = contests.extract_if(.., |contest| contest.name == SWEEP).last();
    let mut brokers = options.entrants()?;
    options.output.prepare()?;

    // Backlogs come last: a broker may still be tidying up after one when the next run starts.
    let rounds = contests.iter().map(|contest| contest.repeat).max().unwrap_or(0);
    let timed = (0..rounds).map(|round| (round, false));
    let rounds = timed.chain([(0, true)]).flat_map(|(round, backlog)| {
        let chosen = contests
            .iter()
            .enumerate()
            .filter(move |(_, contest)| contest.workload.backlog == backlog && round < contest.repeat);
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
    for (step, &(round, number)) in schedule.iter().enumerate() {
        let contest = &mut contests[number];
        // Each round and workload starts with another broker, so that none always runs in the same one's wake.
        for index in (0..brokers.len()).map(|turn| (turn + round + number) % brokers.len()) {
            let name = &brokers[index].name;
            let Some(endpoint) = brokers[index].endpoint_for(contest.need) else { continue };
            progress.set_prefix(format!("[{}/{}] {} on {name}: ", step + 1, schedule.len(), contest.name));
            contest.runs[index].push(Trial::run(endpoint, &contest.workload, progress)?);
        }
    }
    progress.finish_and_clear();

    let rows: Vec<_> = contests.iter().flat_map(|contest| rows::of(contest, &brokers)).collect();
    let mut comparison = Comparison {
        passed: true,
        wide: growth::of(&rows),
        rows,
        machine: Machine::describe(),
        brokers,
        workloads: contests,
        sweep_options: sweep.map(|sweep| sweep.options),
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
