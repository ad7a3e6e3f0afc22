//! `leveret check`: verifies a stopped broker's data folder.

use std::fmt::Write;
use std::path::Path;

use indicatif::{ProgressBar, ProgressStyle};
use serde_json::{Value, json};

use super::manage::printable;
use super::{Outcome, print};
use crate::control;
use crate::message::QueueId;
use crate::store::{self, Damage, DataFolder, Report};
use crate::topology::Topology;

#[derive(clap::Args)]
pub struct Flags {
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(flags: &Flags, data_folder: &Path) -> Outcome {
    let folder = DataFolder::open_existing(data_folder)?;
    // It is drawn only on a terminal.
    let bar = ProgressBar::no_length()
        .with_style(ProgressStyle::with_template("{wide_bar} {bytes}/{total_bytes}")?);
    let mut report = store::check(&*folder.disk(), |done, total| {
        bar.set_length(total);
        bar.set_position(done);
    })?;
    bar.finish_and_clear();
    let topology = control::verify(&folder.topology_path()).unwrap_or_else(|error| {
        let file = folder.topology_path().display().to_string();
        report.damage.push(Damage { file, cause: error.to_string(), queue: None, lost_messages: None });
        Topology::default()
    });
    print(if flags.json {
        format!("{:#}\n", as_json(&report, &topology)?)
    } else {
        as_text(&report, &topology)?
    })?;
    if report.damage.is_empty() { Ok(()) } else { Err("the data folder is damaged".into()) }
}

/// The vhost's name and the queue's.
fn names<'a>(damage: &Damage, topology: &'a Topology) -> Option<(&'a str, &'a str)> {
    let queue = topology.queue_by_id(QueueId(damage.queue?))?;
    Some((topology.vhost_name(queue.vhost), &queue.name))
}

fn as_json(report: &Report, topology: &Topology) -> Outcome<Value> {
    let mut json = serde_json::to_value(report)?;
    for (index, damage) in report.damage.iter().enumerate() {
        let (vhost, name) = names(damage, topology).unzip();
        json["damage"][index]["vhost"] = json!(vhost);
        json["damage"][index]["queue_name"] = json!(name);
    }
    Ok(json)
}

fn as_text(report: &Report, topology: &Topology) -> Outcome<String> {
    let Report { queues, records, segments, torn_tail_bytes, damage, set_aside } = report;
    let mut text = format!("Queues: {queues}\nIntact records: {records}\nSegments: {segments}\n");
    if *torn_tail_bytes > 0 {
        writeln!(text, "Torn tail: {torn_tail_bytes} bytes, never confirmed; the next start cuts them off")?;
    }
    for name in set_aside {
        writeln!(text, "Set aside earlier: {}", printable(name))?;
    }
    for damage in damage {
        let queue = names(damage, topology).map(|(vhost, name)| format!(": {name:?} in vhost {vhost:?}"));
        writeln!(text, "Damage: {}{}", printable(&damage.to_string()), queue.unwrap_or_default())?;
    }
    if damage.is_empty() {
        text.push_str("No damage.\n");
    }
    Ok(text)
}
