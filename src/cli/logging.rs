//! The log: its format, its level, and a bound on what clients can make it say.

use std::io::{self, IsTerminal};
use std::sync::{Mutex, PoisonError};
use std::time::Instant;

use tracing::Metadata;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::{FilterExt, Targets, dynamic_filter_fn};
use tracing_subscriber::layer::Context;
use tracing_subscriber::prelude::*;

use super::config::{Config, LogFormat};
use super::log_output::OUTPUT;

const CLIENT_LINES_PER_SECOND: u32 = 50;

#[derive(Default)]
struct Allowance {
    second: u64,
    used: u32,
}

impl Allowance {
    fn take(&mut self, second: u64) -> bool {
        self.used = if second == self.second { self.used.saturating_add(1) } else { 1 };
        self.second = second;
        self.used <= CLIENT_LINES_PER_SECOND
    }
}

pub fn start(config: &Config) -> io::Result<()> {
    OUTPUT.start(io::stderr())?;
    let level = config.log_level();
    // glommio warns of each buffer that it could not lock in memory, though we use none.
    let filter = Targets::new().with_target("leveret", level).with_default(level.min(LevelFilter::ERROR));
    let lines = tracing_subscriber::fmt::layer()
        .with_writer(|| &OUTPUT)
        .with_target(false)
        .log_internal_errors(false);
    let lines = match config.log_format {
        LogFormat::Text => lines.with_ansi(io::stderr().is_terminal()).boxed(),
        LogFormat::Json => lines.json().flatten_event(true).boxed(),
    };
    let allowance = Mutex::new(Allowance::default());
    let started = Instant::now();
    let limit = move |line: &Metadata, _: &Context<_>| {
        // Clients decide how often a line with a `peer` comes up. Whoever asks for debug lines gets them all.
        let is_limited = line.fields().field("peer").is_some() && level < LevelFilter::DEBUG;
        let passes = !is_limited
            || allowance.lock().unwrap_or_else(PoisonError::into_inner).take(started.elapsed().as_secs());
        if !passes {
            OUTPUT.leave_out();
        }
        passes
    };
    tracing_subscriber::registry().with(lines.with_filter(filter.and(dynamic_filter_fn(limit)))).init();
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_second_has_its_own_allowance() {
        let mut allowance = Allowance::default();
        for second in [0, 1, 7] {
            assert_eq!((0..1000).filter(|_| allowance.take(second)).count(), 50);
        }
    }
}
