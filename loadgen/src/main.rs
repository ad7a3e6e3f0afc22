//! A load generator for AMQP 0-9-1 brokers that checks what it measures. `docs/loadgen.md` is its manual.

mod claims;
mod compare;
mod figures;
mod interrupt;
mod net;
mod presets;
mod report;
mod run;
mod trial;
mod wide;
mod workload;

use std::io::Write;
use std::process::ExitCode;

use anyhow::{Result, anyhow};
use clap::{Args, CommandFactory, Parser, Subcommand};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use leveret::cli::Describe;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::presets::Preset;
use crate::workload::Workload;

#[derive(Parser)]
#[command(version, about)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run one workload on one broker
    #[command(args_override_self = true)]
    Run(Box<RunOptions>),
    /// Run the named workloads on several brokers, and give medians, spread and ratios
    Compare(compare::Options),
    /// Measure a broker against a widely quoted table of throughput, latency, reliability and availability
    Claims(claims::Options),
    /// List the named workloads and their options
    Workloads {
        /// List the wide suite
        #[arg(long)]
        wide: bool,
    },
    #[command(flatten)]
    Describe(Describe),
}

#[derive(Args)]
struct RunOptions {
    #[command(flatten)]
    url: net::Url,
    /// Start from a named workload; other options override its own
    #[arg(long = "workload", value_name = "NAME", value_parser = presets::find)]
    preset: Option<String>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    workload: Workload,
}

/// A named workload's options go in front of the user's, which then replace them.
fn parse_command() -> Command {
    match Cli::parse().command {
        Command::Run(ref options) if let Some(preset) = &options.preset => {
            let mut arguments: Vec<_> = std::env::args_os().collect();
            arguments.splice(2..2, preset.split_whitespace().map(Into::into));
            Cli::parse_from(arguments).command
        }
        command => command,
    }
}

/// Tells whether all checks passed.
fn execute(command: Command) -> Result<bool> {
    interrupt::install()?;
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?;
    let progress = ProgressBar::new_spinner()
        .with_style(ProgressStyle::with_template("{spinner} {elapsed:>3} {prefix}{wide_msg}")?)
        .with_finish(ProgressFinish::AndClear);
    match command {
        Command::Run(options) => {
            let outcome = run::run(&options.url.endpoint()?, &options.workload, &progress)?;
            progress.finish_and_clear();
            report::print(options.json, &outcome, &outcome)?;
            Ok(outcome.passed)
        }
        Command::Compare(options) => compare::execute(&options, &progress),
        Command::Claims(options) => claims::execute(&options, &progress),
        Command::Workloads { wide: true } => {
            for row in wide::ROWS {
                for size in row.sizes {
                    writeln!(std::io::stdout(), "{:<32}{}", row.name_at(size), row.options(size))?;
                }
            }
            Ok(true)
        }
        Command::Workloads { wide: false } => {
            for Preset { name, options } in presets::PRESETS {
                writeln!(std::io::stdout(), "{name:<14}{options}")?;
            }
            Ok(true)
        }
        Command::Describe(command) => {
            command.run(Cli::command()).map(|()| true).map_err(|error| anyhow!(error))
        }
    }
}

fn main() -> ExitCode {
    match execute(parse_command()) {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => ExitCode::FAILURE,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::from(if interrupt::happened() { interrupt::EXIT_CODE } else { 2 })
        }
    }
}
