//! Verifies a stopped broker's messages, and changes nothing.

use std::fmt;

use serde::Serialize;

use super::names::SET_ASIDE_ENDING;
use super::recovery::Survey;
use super::segment::{Pass, Reader};
use super::{Disk, LaneKey, StoreError};

#[derive(Clone, Debug, Serialize)]
pub struct Damage {
    pub file: String,
    pub cause: String,
    /// The queue's id, where it is known.
    pub queue: Option<u64>,
    /// Unknown for damage to a journal, where a record may also be a settlement or long out of date.
    pub lost_messages: Option<u64>,
}

impl Damage {
    pub(super) fn in_journal(file: &str, cause: &str, lane: Option<LaneKey>) -> Self {
        Self {
            file: file.into(),
            cause: cause.into(),
            queue: lane.map(|lane| lane.queue.0),
            lost_messages: None,
        }
    }

    pub(super) fn of_messages(file: &str, lane: LaneKey, count: u64) -> Self {
        let cause = if count == 0 { "an index is damaged" } else { "records are damaged or missing" };
        Self { file: file.into(), cause: cause.into(), queue: Some(lane.queue.0), lost_messages: Some(count) }
    }
}

impl fmt::Display for Damage {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{}: {}", self.file, self.cause)?;
        match (self.queue, self.lost_messages) {
            (Some(queue), Some(count)) => write!(out, " (queue {queue}, lost messages: {count})"),
            (Some(queue), None) => write!(out, " (probably a record of queue {queue})"),
            (None, _) => Ok(()),
        }
    }
}

#[derive(Debug, Default, Serialize)]
pub struct Report {
    /// The queues that have or had durable messages.
    pub queues: u64,
    /// The intact durable records, which include the broker's own, such as deduplication ids.
    pub records: u64,
    pub segments: u64,
    /// What a crash left unfinished. None of it was confirmed, so it is no damage.
    pub torn_tail_bytes: u64,
    pub damage: Vec<Damage>,
    /// Damaged files that an earlier run has dealt with, and kept.
    pub set_aside: Vec<String>,
}

/// `progress` is told the bytes of segments that were read so far, and their total.
pub fn check(disk: &dyn Disk, mut progress: impl FnMut(u64, u64)) -> Result<Report, StoreError> {
    let survey = Survey::of(disk)?;
    let mut report = Report { set_aside: disk.list()?, ..Report::default() };
    report.set_aside.retain(|name| name.ends_with(SET_ASIDE_ENDING));
    report.set_aside.sort();
    let lanes = || survey.replays.iter().flat_map(|replay| &replay.lanes);
    let segments =
        || lanes().flat_map(|(key, lane)| lane.segments.values().map(|segment| (*key, &segment.value)));
    for replay in &survey.replays {
        report.damage.extend_from_slice(&replay.damage);
        report.torn_tail_bytes += replay.torn.map_or(0, |torn| torn.length);
    }
    let queues: std::collections::BTreeSet<_> = lanes().map(|(key, _)| key.queue).collect();
    report.queues = queues.len() as u64;
    report.records = lanes().map(|(_, lane)| lane.messages.len() as u64).sum();

    let (mut done, total) = (0, segments().map(|(_, summary)| u64::from(summary.layout.length)).sum());
    for (key, summary) in segments() {
        let (mut intact, mut are_indexes_intact) = (0, true);
        for extent in summary.layout.extents(key) {
            if summary.live.within(extent.positions.clone()).next().is_some() {
                let mut reader = Reader::new(disk, &extent, Pass::Other);
                let found = reader.read_all()?.found;
                intact +=
                    found.iter().filter(|found| summary.live.contains(found.label.position)).count() as u64;
                are_indexes_intact &= !reader.index()?.is_empty();
            }
        }
        let lost = summary.live.count().saturating_sub(intact);
        if lost > 0 || !are_indexes_intact {
            report.damage.push(Damage::of_messages(&summary.layout.name(key).to_string(), key, lost));
        }
        (report.records, report.segments) = (report.records + intact, report.segments + 1);
        done += u64::from(summary.layout.length);
        progress(done, total);
    }
    Ok(report)
}
