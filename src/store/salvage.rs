//! After damage to a journal: finds the messages in segment files whose summaries were lost with it.
//!
//! Some of them may have been settled. To deliver those again is better than to lose the others.

use std::io;

use super::check::Damage;
use super::disk::{Disk, fetch};
use super::journal::fact::Summary;
use super::journal::replay::{LaneState, Stated};
use super::names::Name;
use super::positions::Positions;
use super::recovery::Survey;
use super::segment::{ArchivedStored, Chunk, Layout, Stored, label_of};
use super::soundness::{NUMBER_LIMIT, SEGMENT_POSITIONS_MAX};
use super::{LaneKey, record};
use crate::message::{QueueId, View};

pub(super) fn adopt_segments(
    disk: &dyn Disk,
    survey: &mut Survey,
    is_live: &dyn Fn(QueueId) -> bool,
) -> io::Result<()> {
    let shard_count = survey.replays.len() as u16;
    for &name in &survey.names {
        let Name::Segment { lane: key, salt } = name else { continue };
        let replay = &mut survey.replays[usize::from(key.queue.shard(shard_count))];
        if !replay.damage.is_empty() && is_live(key.queue) {
            let mut lane = replay.lanes.remove(&key).unwrap_or_default();
            adopt(disk, key, salt, &mut lane)?;
            if lane.end > 0 {
                replay.lanes.insert(key, lane);
            }
        }
    }
    for replay in &mut survey.replays {
        let Some(file) = replay.damage.first().map(|damage| damage.file.clone()) else { continue };
        for (&key, lane) in &mut replay.lanes {
            let count = drop_messages_below_segments(lane);
            if count > 0 {
                replay.damage.push(Damage::of_messages(&file, key, count));
            }
        }
    }
    Ok(())
}

/// Takes in what a file holds beyond what the lane knows of it.
fn adopt(disk: &dyn Disk, key: LaneKey, salt: u64, lane: &mut LaneState) -> io::Result<()> {
    let known = lane.segments.values().map(|segment| &segment.value).find(|known| known.layout.salt == salt);
    let mut summary = known.cloned().unwrap_or_else(|| Summary {
        layout: Layout::new(salt, 0),
        live: Positions::default(),
        dead_bytes: 0,
    });
    let is_known = known.is_some();
    let body_bytes = extend(disk, key, &mut summary)?;
    let Layout { first, end, .. } = summary.layout;
    let mut others =
        lane.segments.values().map(|segment| &segment.value.layout).filter(|other| other.salt != salt);
    if let Some(other) = others.find(|other| other.first < end && first < other.end) {
        // The two files of a compaction. If the older is gone, the summary that was lost was the newer's.
        if is_known || disk.length(&other.name(key).to_string()).is_ok() {
            return Ok(());
        }
        let gone = other.first;
        lane.segments.remove(&gone);
    }
    if summary.live.count() > 0 {
        lane.messages.retain(|(position, _)| !summary.live.contains(*position));
        lane.shelved_bytes += body_bytes;
        lane.end = lane.end.max(end);
        lane.delivered_before = lane.end;
        lane.segments.insert(first, Stated { value: summary, file: 0 });
    }
    Ok(())
}

/// Adds the records after the summary's length to it, and gives the size of the durable ones' bodies.
fn extend(disk: &dyn Disk, key: LaneKey, summary: &mut Summary) -> io::Result<u64> {
    let Summary { layout, live, .. } = summary;
    let (name, base) = (layout.name(key).to_string(), layout.length);
    let bytes = fetch(disk, &name, base.into()..disk.length(&name)?.min(u32::MAX.into()))?;
    let (mut body_bytes, mut is_chunk_open) = (0, false);
    for record in record::walk(&bytes, layout.salt, base.into()) {
        let (offset, end) = (base + record.place.start as u32, base + record.place.end as u32);
        let limit = if layout.chunks.is_empty() { u64::MAX } else { layout.first + SEGMENT_POSITIONS_MAX };
        let expected = layout.end..limit.min(NUMBER_LIMIT - 1);
        if let Some(label) = label_of(&record).filter(|label| expected.contains(&label.position)) {
            if layout.chunks.is_empty() {
                layout.first = label.position;
            }
            if !std::mem::replace(&mut is_chunk_open, true) {
                layout.chunks.push(Chunk {
                    first: (label.position - layout.first) as u32,
                    offset,
                    index_offset: 0,
                });
            }
            layout.chunks.last_mut().expect("one is open").index_offset = end;
            (layout.end, layout.length, layout.records) = (label.position + 1, end, layout.records + 1);
            if label.durable {
                live.push(label.position);
                body_bytes += View::of(record.bytes).body.len() as u64;
            }
        } else if let Some(ArchivedStored::Index(_)) = record.access::<Stored>() {
            (layout.length, is_chunk_open) = (end, false);
        }
    }
    Ok(body_bytes)
}

/// A window cannot hold positions below a segment's. They are there only if their own segment is gone.
fn drop_messages_below_segments(lane: &mut LaneState) -> u64 {
    let end = lane.segments.last_key_value().map_or(0, |(_, last)| last.value.layout.end);
    lane.messages.extract_if(.., |(position, _)| *position < end).count() as u64
}
