//! Runs a replay, move, cancel or release step by step, and adds up what it did.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::thread;
use std::time::{Duration, Instant};

use clap::Args;
use serde::Serialize;
use serde_json::{Value, json};

use super::{in_steps, messages, number};
use crate::cli::manage::{Outcome, Session, printable};

const STEPS_PER_SECOND: u64 = 5;
const REASONS: [(&str, &str); 3] = [
    ("no_origin", "with no known origin"),
    ("no_queue", "whose first queue no longer exists"),
    ("no_route", "that no queue would receive"),
];

/// As in "would move" and "Moved".
#[derive(Clone, Copy)]
pub struct Verb(pub &'static str, pub &'static str);

#[derive(Args, Clone, Copy)]
pub struct Extent {
    /// Stop after this many messages
    #[arg(long, value_name = "N")]
    limit: Option<u64>,
    /// At most this many messages a second
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    rate: Option<u64>,
    /// Only say what would be done
    #[arg(long)]
    pub dry_run: bool,
}

#[derive(Default, Serialize)]
struct Summary {
    dry_run: bool,
    count: u64,
    examined: u64,
    total: u64,
    targets: BTreeMap<String, u64>,
    stayed: BTreeMap<String, u64>,
    stopped: Option<String>,
}

impl Extent {
    pub(super) fn run(self, session: &Session, route: &str, request: Value, verb: Verb) -> Outcome {
        let mut summary = Summary { dry_run: self.dry_run, ..Summary::default() };
        let outcome = self.carry_out(session, route, request, &mut summary);
        // What was done before a failure is done, and worth knowing.
        if outcome.is_ok() || summary.count > 0 {
            summary.stopped = summary.stopped.take().or(outcome.as_ref().err().map(ToString::to_string));
            session.report(&json!(summary), || summary.for_people(verb))?;
        }
        outcome?;
        summary.stopped.map_or(Ok(()), |cause| Err(format!("stopped early: {cause}").into()))
    }

    /// How many messages it would deal with.
    pub(super) fn rehearse(self, session: &Session, route: &str, request: Value) -> Outcome<u64> {
        let mut summary = Summary::default();
        Self { dry_run: true, ..self }.carry_out(session, route, request, &mut summary)?;
        Ok(summary.count)
    }

    fn carry_out(self, session: &Session, route: &str, mut request: Value, summary: &mut Summary) -> Outcome {
        request["dry_run"] = self.dry_run.into();
        let rate = self.rate.filter(|_| !self.dry_run);
        let step_size = rate.map_or(u64::MAX, |rate| rate.div_ceil(STEPS_PER_SECOND));
        let (mut began, pause) = (Instant::now(), Cell::new(Duration::ZERO));
        let prepare = |request: &mut Value, left: u64| {
            thread::sleep(pause.get().saturating_sub(began.elapsed()));
            began = Instant::now();
            request["limit"] = left.min(step_size).min(i64::MAX as u64).into();
        };
        in_steps(session, route, request, self.limit.unwrap_or(u64::MAX), prepare, |reply, progress| {
            let count = number(&reply["count"]);
            pause
                .set(rate.map_or(Duration::ZERO, |rate| Duration::from_secs_f64(count as f64 / rate as f64)));
            summary.add(reply);
            if !reply["cursor"].is_null() {
                progress.set_message(format!(", {} done", summary.count));
            }
            Ok(count)
        })
    }
}

impl Summary {
    fn add(&mut self, reply: &Value) {
        self.count += number(&reply["count"]);
        self.examined += number(&reply["examined"]);
        self.total = number(&reply["total"]);
        self.stopped = reply["stopped"].as_str().map(String::from);
        for (sums, counts) in [(&mut self.targets, &reply["targets"]), (&mut self.stayed, &reply["stayed"])] {
            for (name, count) in counts.as_object().into_iter().flatten() {
                *sums.entry(name.clone()).or_default() += number(count);
            }
        }
    }

    fn for_people(&self, Verb(would, done): Verb) -> String {
        let (done, left) =
            if self.dry_run { (format!("Would {would}"), "Would leave") } else { (done.into(), "Left") };
        let mut text = format!("{done} {} of {}.\n", messages(self.count), self.total);
        for (queue, count) in &self.targets {
            text += &format!("  {count} to '{}'\n", printable(queue));
        }
        for (reason, words) in REASONS {
            if let Some(&count @ 1..) = self.stayed.get(reason) {
                text += &format!("{left} {} {words}.\n", messages(count));
            }
        }
        text
    }
}
