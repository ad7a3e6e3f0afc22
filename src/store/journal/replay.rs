//! Reads a journal back into the state of its lanes. It changes nothing.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::ops::Range;

use bytes::Bytes;

use super::fact::{Fact, GROUP_HEADER_BYTES, GroupHeader, GroupPlace, LaneFact, Stop, Summary};
use super::{JournalFile, Tail};
use crate::store::check::Damage;
use crate::store::disk::{BLOCK_BYTES, Disk, fetch, fetch_counting};
use crate::store::record::{self, Record};
use crate::store::segment::{Layout, record_bytes};
use crate::store::{LaneKey, Tally};

/// Something that is true, with the number of the file that says so.
pub struct Stated<T> {
    pub value: T,
    pub file: u32,
}

pub struct Replayed {
    pub stamp_ms: u64,
    pub flat: Bytes,
}

#[derive(Default)]
pub struct LaneState {
    pub end: u64,
    /// The file that states `end`.
    pub end_in: u32,
    pub shelved_bytes: u64,
    /// By first position.
    pub segments: BTreeMap<u64, Stated<Summary>>,
    /// The messages that are in no segment, by position.
    pub messages: Vec<(u64, Stated<Replayed>)>,
    pub delivered_before: u64,
}

#[derive(Default)]
pub struct Replay {
    pub lanes: BTreeMap<LaneKey, LaneState>,
    pub tail: Tail,
    /// A last group that was not written whole, and so never confirmed.
    pub torn: Option<GroupPlace>,
    pub damage: Vec<Damage>,
    /// One map for all lanes while replaying, as a map for each would be mostly empty.
    messages: BTreeMap<(LaneKey, u64), Stated<Replayed>>,
    oldest_needed: u32,
}

fn header_at(bytes: &[u8], offset: usize, file: &JournalFile) -> Option<GroupHeader> {
    let header: GroupHeader = Record::at(bytes, offset, file.salt, 0)?.decode()?;
    header.is_sound_at(file.number, offset as u64).then_some(header)
}

/// A group's intact facts, and the places where others should be.
fn parse<'a>(group: &'a [u8], place: &GroupPlace) -> (Vec<Record<'a>>, Vec<Range<usize>>) {
    let facts: Vec<_> = record::walk(group, place.salt, 0).collect();
    let ends = [GROUP_HEADER_BYTES].into_iter().chain(facts.iter().map(|fact| fact.place.end));
    let starts = facts.iter().map(|fact| fact.place.start).chain([place.length as usize]);
    let holes = ends.zip(starts).map(|(end, start)| end..start).filter(|hole| !hole.is_empty()).collect();
    (facts, holes)
}

impl Replay {
    /// `files` are in the order of their numbers. `stop` is what a clean stop has left.
    pub fn of(disk: &dyn Disk, files: &[JournalFile], stop: Option<&Stop>) -> io::Result<Self> {
        let mut replay = Self::default();
        let mut broken: Option<GroupHeader> = None;
        let (mut used_count, mut filled) = (0, vec![0; files.len()]);
        for (index, file) in files.iter().enumerate() {
            // Spares are used in order, so one that follows an empty file needs only a glance.
            let first_block = || fetch(disk, &file.name, 0..BLOCK_BYTES as u64);
            if index > used_count && header_at(&first_block()?, 0, file).is_none() {
                continue;
            }
            let mut unreadable = 0;
            let bytes = fetch_counting(disk, &file.name, 0..file.length, &mut unreadable)?;
            if unreadable > 0 {
                // Or confirmed groups at the end would pass for a torn tail.
                replay.damage.push(Damage::in_journal(
                    &file.name,
                    &format!("{unreadable} blocks cannot be read"),
                    None,
                ));
            }
            let mut offset = 0;
            while offset < bytes.len() {
                let Some(header) = header_at(&bytes, offset, file) else {
                    offset += BLOCK_BYTES;
                    continue;
                };
                // A group is written only once the one before it is synced. So that one was whole.
                if let Some(broken) = broken.take() {
                    replay.salvage(disk, files, &broken.place)?;
                    replay.pass(&broken);
                }
                if index > 0 || offset > 0 {
                    replay.bridge_gap(disk, files, &header)?;
                }
                let end = offset.saturating_add(header.place.length.max(1) as usize).min(bytes.len());
                let (facts, holes) = parse(&bytes[offset..end], &header.place);
                if holes.is_empty() {
                    replay.apply_group(&facts, file);
                    replay.pass(&header);
                } else {
                    broken = Some(header);
                }
                (used_count, offset) = (index + 1, end.next_multiple_of(BLOCK_BYTES));
                filled[index] = offset as u64;
            }
        }
        if let Some(broken) = broken {
            if stop.is_some_and(|stop| stop.last_sequence >= broken.sequence) {
                replay.salvage(disk, files, &broken.place)?;
                replay.pass(&broken);
            } else {
                (replay.torn, filled[used_count - 1]) = (Some(broken.place), broken.place.offset);
            }
        }
        if let Some(stop) = stop.filter(|stop| stop.last_sequence > replay.tail.last_sequence) {
            let file = files.iter().find(|file| file.number == stop.last_place.file).or(files.last());
            let name = file.map_or("journal", |file| &file.name);
            replay.damage.push(Damage::in_journal(name, "the last group's header is missing", None));
            replay.salvage(disk, files, &stop.last_place)?;
        }
        replay.finish(files, used_count);
        replay.tail.used.iter_mut().zip(filled).for_each(|(file, filled)| file.filled = filled);
        Ok(replay)
    }

    fn pass(&mut self, header: &GroupHeader) {
        (self.tail.last_sequence, self.tail.last_place) = (header.sequence, header.place);
        self.oldest_needed = header.oldest_file;
    }

    /// Deals with groups before this one whose headers were not found.
    fn bridge_gap(&mut self, disk: &dyn Disk, files: &[JournalFile], next: &GroupHeader) -> io::Result<()> {
        if self.tail.last_sequence.wrapping_add(1) == next.sequence {
            return Ok(());
        }
        let (last, previous) = (self.tail.last_place, next.previous);
        for file in files.iter().filter(|file| (last.file..=next.place.file).contains(&file.number)) {
            self.damage.push(Damage::in_journal(&file.name, "a group's header is missing", None));
        }
        self.salvage(disk, files, &previous)
    }

    /// Applies what is left of a damaged group.
    fn salvage(&mut self, disk: &dyn Disk, files: &[JournalFile], place: &GroupPlace) -> io::Result<()> {
        let Some(file) = files.iter().find(|file| file.number == place.file) else { return Ok(()) };
        let end = place.offset.saturating_add(place.length).min(file.length);
        let group = fetch(disk, &file.name, place.offset..end)?;
        let (facts, holes) = parse(&group, place);
        for hole in holes {
            let remains = Record::unverified(&group, hole.start, place.salt, 0);
            let lane = remains.and_then(|record| record.decode::<LaneFact>()).map(|fact| fact.lane.into());
            let cause =
                format!("{} bytes at offset {} are damaged", hole.len(), place.offset + hole.start as u64);
            self.damage.push(Damage::in_journal(&file.name, &cause, lane));
        }
        self.apply_group(&facts, file);
        Ok(())
    }

    fn apply_group(&mut self, facts: &[Record], file: &JournalFile) {
        let (mut latest, mut expected_start) = (None, GROUP_HEADER_BYTES);
        for record in facts {
            if record.place.start != expected_start {
                // The message that a `SameMessage` means may have been in the hole.
                latest = None;
            }
            expected_start = record.place.end;
            let Some(LaneFact { lane, fact }) =
                record.decode().filter(|it: &LaneFact| it.is_sound(record.bytes))
            else {
                self.damage.push(Damage::in_journal(&file.name, "a record makes no sense", None));
                latest = None;
                continue;
            };
            match &fact {
                Fact::Message { .. } => latest = Some(Bytes::copy_from_slice(record.bytes)),
                Fact::Segment { summary, .. } => self.drop_overlapped(lane.into(), &summary.layout, file),
                _ => {}
            }
            self.apply(lane.into(), fact, latest.as_ref(), file.number);
        }
    }

    /// Only if a lane's removal was lost can a segment overlap another. The later one holds.
    fn drop_overlapped(&mut self, key: LaneKey, layout: &Layout, file: &JournalFile) {
        let Some(LaneState { segments, .. }) = self.lanes.get_mut(&key) else { return };
        let from = segments.range(..layout.first).next_back().map_or(layout.first, |(&first, _)| first);
        let overlaps = |&first: &u64, other: &mut Stated<Summary>| {
            first != layout.first && layout.first < other.value.layout.end
        };
        if segments.extract_if(from..layout.end, overlaps).count() > 0 {
            self.damage.push(Damage::in_journal(&file.name, "two segments overlap", Some(key)));
        }
    }

    fn apply(&mut self, key: LaneKey, fact: Fact, latest: Option<&Bytes>, file: u32) {
        let lane =
            self.lanes.entry(key).or_insert_with(|| LaneState { end_in: file, ..LaneState::default() });
        let mut reach = |end: u64| {
            if end >= lane.end {
                (lane.end, lane.end_in) = (end, file);
            }
        };
        let gone = match fact {
            Fact::Message { position, stamp_ms } | Fact::SameMessage { position, stamp_ms } => {
                reach(position + 1);
                if let Some(flat) = latest.cloned() {
                    self.messages
                        .insert((key, position), Stated { value: Replayed { stamp_ms, flat }, file });
                }
                return;
            }
            Fact::End(end) => return reach(end),
            Fact::Settled { first, end, shelved_bytes } => {
                let freed =
                    std::mem::replace(&mut lane.shelved_bytes, shelved_bytes).saturating_sub(shelved_bytes);
                let span = Tally { count: end - first, body_bytes: freed };
                let from = lane.segments.range(..=first).next_back().map_or(first, |(&start, _)| start);
                let is_emptied = |_: &u64, segment: &mut Stated<Summary>| {
                    let removed = span.share(segment.value.live.remove(first..end));
                    segment.value.dead_bytes += record_bytes(removed);
                    segment.value.live.count() == 0
                };
                lane.segments.extract_if(from..end, is_emptied).for_each(drop);
                first..end
            }
            Fact::Segment { summary, shelved_bytes } => {
                let positions = summary.layout.first..summary.layout.end;
                reach(positions.end);
                lane.shelved_bytes = shelved_bytes;
                lane.segments.insert(positions.start, Stated { value: *summary, file });
                positions
            }
            Fact::Removed => {
                self.lanes.remove(&key);
                0..u64::MAX
            }
        };
        self.messages.extract_if((key, gone.start)..(key, gone.end), |_, _| true).for_each(drop);
    }

    /// Or the loss of the newest groups would pass for a crash before they were written.
    fn find_missing(&mut self, files: &[JournalFile]) {
        let mut report =
            |file: &JournalFile, cause| self.damage.push(Damage::in_journal(&file.name, cause, None));
        if let Some(first) = files.first().filter(|file| file.number > self.oldest_needed.max(1)) {
            report(first, "the file before it is missing");
        }
        for [file, next] in files.array_windows() {
            match next.number - file.number {
                0 => report(next, "another file has its number"),
                2.. => report(next, "the file before it is missing"),
                1 if file.length == 0 => report(file, "it has been emptied"),
                1 => {}
            }
        }
    }

    fn finish(&mut self, files: &[JournalFile], used_count: usize) {
        let (used, spare) = files.split_at(used_count);
        (self.tail.used, self.tail.spare) = (VecDeque::from(used.to_vec()), VecDeque::from(spare.to_vec()));
        self.find_missing(files);
        for ((key, position), message) in std::mem::take(&mut self.messages) {
            let LaneState { messages, segments, .. } = self.lanes.entry(key).or_default();
            let is_below =
                segments.last_key_value().is_some_and(|(_, last)| position < last.value.layout.end);
            if is_below && self.damage.is_empty() {
                self.damage.push(Damage::in_journal(&files[0].name, "a segment is missing", Some(key)));
            }
            messages.reserve_exact(usize::from(messages.is_empty()));
            messages.push((position, message));
        }
    }
}
