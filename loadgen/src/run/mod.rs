//! One run of one workload on one broker.

mod assembly;
mod churn;
mod client;
mod consumer;
mod latency;
mod ledger;
mod outcome;
mod publisher;
mod ready;
mod script;
mod seen;
mod session;
mod topology;

use std::time::Duration;

use anyhow::{Context, Result, bail};
use indicatif::ProgressBar;
pub use latency::Latency;
pub use ledger::Faults;
pub use outcome::Outcome;
use session::Mark;
pub use session::Session;
use topology::{Requests, Topology};

use crate::net::{Broker, Endpoint};
use crate::workload::Workload;

/// How long to wait for stragglers when the broker was asked to drop messages.
const DROP_PATIENCE: Duration = Duration::from_secs(1);
const FLOOD_OPTIONS: &str = "--size 1KiB --prefetch 1000 --ack-every 100 --in-flight 10000";

pub fn run(endpoint: &Endpoint, workload: &Workload, progress: &ProgressBar) -> Result<Outcome> {
    with_session(endpoint, workload, progress, |session, broker| match (workload.churn, workload.flood) {
        (Some(kind), _) => churn::measure(session, broker, kind),
        (None, Some(publishers)) => {
            let options = format!("{FLOOD_OPTIONS} --publishers {publishers} --queues {publishers}");
            let Workload { patience, time_limit, .. } = *workload;
            let flood = Workload { patience, time_limit, ..Workload::from_options(&options)? };
            with_session(endpoint, &flood, progress, |flood, _| measure_beside(session, broker, flood))
        }
        (None, None) => measure(session, broker),
    })
}

/// Makes the workload's queues, connects its clients, calls `work`, and removes the queues however that ends.
pub fn with_session<T>(
    endpoint: &Endpoint,
    workload: &Workload,
    progress: &ProgressBar,
    work: impl FnOnce(&mut Session, Broker) -> Result<T>,
) -> Result<T> {
    workload.check()?;
    progress.set_message("setting up");
    let topology = Topology::new(workload);
    let mut session = Session::new(endpoint, workload, &topology, progress)?;
    let mut requests = Requests::open(endpoint, workload)?;
    let broker = requests.broker();
    let declared = topology.declare(&mut requests, session.deadline);
    // Even after Ctrl-C: a declaration still on its way could overtake the removal.
    let answered = requests.finish();
    let result =
        declared.and(answered).and_then(|()| session.connect()).and_then(|()| work(&mut session, broker));
    drop(session);

    let left = format!("queues and exchanges whose names start with {}", topology.prefix);
    if workload.keep {
        progress.suspend(|| eprintln!("kept the {left}"));
        return result;
    }
    progress.set_message("cleaning up");
    let removed = topology.remove(endpoint).with_context(|| format!("cannot remove the {left}"));
    if let (Err(_), Err(error)) = (&result, &removed) {
        progress.suspend(|| eprintln!("warning: {error:#}"));
    }
    result.and_then(|value| removed.map(|()| value))
}

/// The start and the end of the time over which a rate is taken.
type Period = (Mark, Mark);

fn measure(session: &mut Session, broker: Broker) -> Result<Outcome> {
    let workload = session.workload;
    if !workload.backlog {
        session.start_consumers()?;
    }
    let mut start = session.mark();
    session.start_publishers();
    let (publishing, receiving): (Period, Period);
    if workload.messages.is_some() {
        finish_publishing(session)?;
        publishing = (start, session.mark());
        if workload.backlog {
            start = session.mark();
            session.start_consumers()?;
        }
        finish_receiving(session)?;
        let end = session.last_progress;
        receiving = (start, if end.time_ns > start.time_ns { end } else { start });
    } else {
        publishing = time(session, Session::run_for)?;
        receiving = publishing;
        wind_down(session)?;
    }
    session.close()?;
    Ok(Outcome::new(session, broker, publishing, receiving))
}

fn measure_beside(session: &mut Session, broker: Broker, flood: &mut Session) -> Result<Outcome> {
    flood.start_consumers()?;
    session.start_consumers()?;
    flood.start_publishers();
    session.start_publishers();
    let flood_start = flood.mark();
    let period = time(session, |session, time| session.run_beside(flood, time))?;
    let flooding = (flood_start, flood.mark());
    wind_down(session)?;
    session.close()?;
    wind_down(flood)?;
    flood.close()?;
    let flooded = Outcome::new(flood, broker.clone(), flooding, flooding);
    if let Some(faults) = flooded.faults.describe() {
        bail!("in the flood: {faults}");
    }
    let flood_per_second = Some(flooded.received_per_second);
    Ok(Outcome { flood_per_second, ..Outcome::new(session, broker, period, period) })
}

/// Warms up, then runs for the time that counts.
fn time<'a>(
    session: &mut Session<'a>,
    mut run_for: impl FnMut(&mut Session<'a>, Duration) -> Result<()>,
) -> Result<Period> {
    let workload = session.workload;
    run_for(session, workload.warmup)?;
    session.ledger.latency.reset();
    session.ledger.confirm_latency.reset();
    let start = session.mark();
    run_for(session, workload.duration)?;
    Ok((start, session.mark()))
}

fn wind_down(session: &mut Session) -> Result<()> {
    session.stop_publishers();
    finish_publishing(session)?;
    finish_receiving(session)
}

/// The broker's patience, and the longest that the workload itself lets pass with nothing to see.
fn allowing_for_pauses(workload: &Workload, patience: Duration) -> Duration {
    let delay = Duration::from_millis(workload.delay.map_or(0, |times| times.most_ms));
    patience.saturating_add(delay + Duration::from_secs(workload.rate.map_or(0, |rate| 1 / rate)))
}

fn finish_publishing(session: &mut Session) -> Result<()> {
    let workload = session.workload;
    if session.wait(allowing_for_pauses(workload, workload.patience), Session::has_published)? {
        return Ok(());
    }
    refuse_blocked(session)?;
    let counts = session.ledger.counts;
    bail!(
        "nothing moved for {:?}, with {} messages published, {} confirmed and {} received",
        workload.patience,
        counts.published,
        counts.confirmed,
        counts.received
    )
}

fn finish_receiving(session: &mut Session) -> Result<()> {
    let workload = session.workload;
    if workload.consumers() == 0 {
        return Ok(());
    }
    let patience =
        if session.pace.dropping { workload.patience.min(DROP_PATIENCE) } else { workload.patience };
    // A damaged message will not come again.
    let all_came = |session: &Session| session.ledger.missing() <= session.ledger.faults.damaged;
    if session.wait(allowing_for_pauses(workload, patience), all_came)? {
        Ok(())
    } else {
        refuse_blocked(session)
    }
}

/// Messages that a blocked broker has not read are not lost.
fn refuse_blocked(session: &Session) -> Result<()> {
    match session.blocked() {
        Some(reason) => bail!("the broker blocks publishers: {reason:?}"),
        None => Ok(()),
    }
}
