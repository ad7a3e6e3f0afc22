//! Kills the broker under load, and counts what it had confirmed and does not have any more.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use indicatif::ProgressBar;
use serde::Serialize;

use super::child::Child;
use crate::interrupt;
use crate::net::Endpoint;
use crate::run::{Faults, with_session};
use crate::workload::Workload;

/// A backlog whose filling only the kill ends.
pub const OPTIONS: &str = "--size 256 --persistent --confirms 1000 --prefetch 1000 --ack-every 100 --backlog --messages 1000000000000";

#[derive(Serialize)]
pub struct Crash {
    pub confirmed: u64,
    /// Here only confirmed messages count as lost.
    pub faults: Faults,
    /// From the kill to the first delivery or, if nothing is left to deliver, to the consumer's start.
    pub out_of_service_seconds: f64,
}

pub fn measure(
    endpoint: &Endpoint,
    child: &mut Child,
    load_time: Duration,
    progress: &ProgressBar,
) -> Result<Crash> {
    let workload = Workload::from_options(OPTIONS)?;
    with_session(endpoint, &workload, progress, |session, _| {
        session.start_publishers();
        let confirming = session.wait(workload.patience, |session| session.ledger.counts.confirmed > 0)?;
        ensure!(confirming, "the broker confirms nothing");
        session.run_for(load_time)?;
        let killed_at = Instant::now();
        child.kill();
        // Confirms that were already on their way count too.
        let lost_connection = session.run_for(workload.patience).is_err();
        progress.set_message("restarting the broker");
        ensure!(lost_connection, "the broker outlived the --start command: it must run in the foreground");
        child.restart()?;
        interrupt::check()?;

        session.connect()?;
        session.start_consumers()?;
        let mut out_of_service = killed_at.elapsed();
        if session.wait(workload.patience, |session| session.ledger.counts.received > 0)? {
            out_of_service = killed_at.elapsed();
            session.wait(workload.patience, |session| {
                let ledger = &session.ledger;
                ledger.counts.received >= ledger.counts.confirmed && ledger.missing_confirmed() == 0
            })?;
        }
        let ledger = &session.ledger;
        let crash = Crash {
            confirmed: ledger.counts.confirmed,
            faults: Faults { lost: ledger.missing_confirmed(), ..ledger.faults },
            out_of_service_seconds: out_of_service.as_secs_f64(),
        };
        session.close().map(|()| crash)
    })
}
