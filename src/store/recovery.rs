//! The start: replays the journals, repairs them, and hands each shard its lanes.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::io::{self, ErrorKind};
use std::sync::Arc;

use super::disk::{BLOCK_BYTES, Disk, allow, fetch};
use super::garbage::set_aside;
use super::job::Outcome;
use super::journal::fact::{Fact, Stop};
use super::journal::replay::{LaneState, Replay};
use super::journal::{Journal, JournalFile, Tail};
use super::lanes::DURABLE;
use super::names::{JournalId, Name};
use super::record::Record;
use super::shelf::Segment;
use super::turn::Phase;
use super::window::Slot;
use super::{Damage, Lane, LaneKey, Options, Store, StoreError, Tally, salvage};
use crate::message::{Block, Message, QueueId};

/// One shard's state, on its way to [`Store::new`].
pub struct Recovered {
    options: Options,
    seed: u64,
    journal: JournalId,
    tail: Tail,
    lanes: BTreeMap<LaneKey, LaneState>,
    /// Lanes of queues that no longer exist.
    dead: Vec<LaneKey>,
    garbage: Vec<Name>,
    is_damaged: bool,
}

/// What a folder holds, as read without changing it.
pub(super) struct Survey {
    /// Sorted.
    pub names: Vec<Name>,
    /// 0 in a new folder.
    pub generation: u32,
    /// One for each shard of that generation.
    pub replays: Vec<Replay>,
}

impl Survey {
    pub fn of(disk: &dyn Disk) -> io::Result<Self> {
        let mut names: Vec<_> = disk.list()?.iter().filter_map(|name| Name::parse(name)).collect();
        names.sort_unstable();
        let newest = names.iter().rev().find_map(|name| match *name {
            Name::Generation { generation, shard_count } => Some((generation, shard_count)),
            _ => None,
        });
        let is_empty_journal = |name: &Name| {
            matches!(name, Name::Journal { .. })
                && disk.length(&name.to_string()).is_ok_and(|length| length == 0)
        };
        if newest.is_none() && !names.iter().all(is_empty_journal) {
            return Err(io::Error::other("the folder has messages, but its `.generation` file is missing"));
        }
        let (generation, shard_count) = newest.unwrap_or_default();
        let replays =
            (0..shard_count).map(|shard| replay(disk, &names, JournalId { generation, shard }, shard_count));
        Ok(Self { replays: replays.collect::<io::Result<_>>()?, names, generation })
    }

    fn marker(&self) -> Name {
        Name::Generation { generation: self.generation, shard_count: self.replays.len() as u16 }
    }

    /// The files that nothing refers to: segments, and the remains of other generations.
    pub fn unreferenced(&self) -> Vec<Name> {
        let lanes = self.replays.iter().flat_map(|replay| &replay.lanes);
        let summaries =
            lanes.flat_map(|(key, lane)| lane.segments.values().map(|segment| (*key, &segment.value)));
        let referenced: BTreeSet<_> = summaries.map(|(key, summary)| summary.layout.name(key)).collect();
        let is_referenced = |name: &Name| match name {
            Name::Journal { journal, .. } | Name::Stop { journal } => journal.generation == self.generation,
            Name::Generation { .. } => *name == self.marker(),
            Name::Segment { .. } => referenced.contains(name),
        };
        self.names.iter().copied().filter(|name| !is_referenced(name)).collect()
    }
}

fn replay(disk: &dyn Disk, names: &[Name], id: JournalId, shard_count: u16) -> io::Result<Replay> {
    let (mut files, mut stop) = (Vec::new(), None::<Stop>);
    for name in names {
        match *name {
            Name::Journal { journal, number, salt } if journal == id => {
                files.push(JournalFile::new(id, number, salt, disk.length(&name.to_string())?));
            }
            Name::Stop { journal } if journal == id => {
                let name = name.to_string();
                let bytes = fetch(disk, &name, 0..disk.length(&name)?)?;
                stop = Record::at(&bytes, 0, 0, 0).and_then(|record| record.decode()).filter(Stop::is_sound);
            }
            _ => {}
        }
    }
    let mut replay = Replay::of(disk, &files, stop.as_ref())?;
    if files.is_empty() {
        let name = format!("{}-{}-*.journal", id.generation, id.shard);
        replay.damage.push(Damage::in_journal(&name, "the shard's journal is missing", None));
    }
    for (key, _) in replay.lanes.extract_if(.., |key, _| key.queue.shard(shard_count) != id.shard) {
        replay.damage.push(Damage::in_journal(&files[0].name, "it has a lane of another shard", Some(key)));
    }
    match stop.filter(|stop| stop.last_sequence == replay.tail.last_sequence) {
        None => replay.lanes.values_mut().for_each(|lane| lane.delivered_before = lane.end),
        Some(stop) => {
            for (key, position) in stop.delivered {
                replay
                    .lanes
                    .entry(key.into())
                    .and_modify(|lane| lane.delivered_before = position.min(lane.end));
            }
        }
    }
    Ok(replay)
}

/// Recovers a folder for any number of shards. It blocks, for a time that does not follow the backlog.
pub fn open(
    disk: Arc<dyn Disk>,
    shard_count: u16,
    is_live: &dyn Fn(QueueId) -> bool,
    options: Options,
) -> Result<Vec<Recovered>, StoreError> {
    let (disk, options) = (&*disk, options.for_shards(shard_count));
    // A killed broker may have left names that a power cut could still undo.
    disk.sync_folder()?;
    let mut survey = Survey::of(disk)?;
    for replay in &survey.replays {
        make_tail_firm(disk, replay)?;
    }
    let is_damaged = survey.replays.iter().any(|replay| !replay.damage.is_empty());
    if is_damaged {
        salvage::adopt_segments(disk, &mut survey, is_live)?;
        for damage in survey.replays.iter().flat_map(|replay| &replay.damage) {
            tracing::error!("{damage}; the file is set aside, and the rest is served");
            set_aside(disk, &damage.file)?;
        }
    }
    if is_damaged || survey.replays.len() != usize::from(shard_count) {
        survey = begin_generation(disk, survey, shard_count, is_live, &options)?;
    }
    // From here on, messages may be delivered that the record of a clean stop does not know of.
    let stops: Vec<_> = survey.names.iter().filter(|name| matches!(name, Name::Stop { .. })).collect();
    stops.iter().try_for_each(|name| disk.remove(&name.to_string()))?;
    if !stops.is_empty() {
        disk.sync_folder()?;
    }
    let mut garbage = survey.unreferenced();
    let recovered = (0..).zip(survey.replays).map(|(shard, Replay { lanes, tail, .. })| Recovered {
        options,
        seed: disk.random(),
        journal: JournalId { generation: survey.generation, shard },
        tail,
        dead: lanes.keys().copied().filter(|key| !is_live(key.queue)).collect(),
        lanes,
        garbage: std::mem::take(&mut garbage),
        is_damaged,
    });
    Ok(recovered.collect())
}

/// Makes sure that the next start finds the same last group and spares as this one did.
fn make_tail_firm(disk: &dyn Disk, replay: &Replay) -> io::Result<()> {
    // A kill may have come before its sync. Emptied by a power cut, it would pass for damage.
    replay.tail.spare.back().map_or(Ok(()), |spare| disk.sync(&spare.name))?;
    let place = replay.torn.unwrap_or(replay.tail.last_place);
    let Some(file) = replay.tail.used.iter().find(|file| file.number == place.file) else { return Ok(()) };
    let bytes = if replay.torn.is_some() {
        tracing::warn!(bytes = place.length, "cut the journal's torn tail, of which nothing was confirmed");
        vec![0; BLOCK_BYTES]
    } else {
        // After a failed sync the page cache may hold a group that the disk lacks, and not know it.
        fetch(disk, &file.name, place.offset..file.length.min(place.offset + place.length))?.to_vec()
    };
    // A file system that copies on write may be too full even for this.
    let written = disk.write(&file.name, place.offset, &bytes);
    allow(ErrorKind::QuotaExceeded, allow(ErrorKind::StorageFull, written))?;
    disk.sync(&file.name)
}

/// Writes all that is live to new journals. One rename then switches to them.
fn begin_generation(
    disk: &dyn Disk,
    survey: Survey,
    shard_count: u16,
    is_live: &dyn Fn(QueueId) -> bool,
    options: &Options,
) -> io::Result<Survey> {
    let (old_marker, generation) = (survey.marker().to_string(), survey.generation + 1);
    let marker = Name::Generation { generation, shard_count }.to_string();
    for name in survey.unreferenced().iter().filter(|name| !matches!(name, Name::Segment { .. })) {
        disk.remove(&name.to_string())?;
    }
    let lanes = survey.replays.into_iter().flat_map(|replay| replay.lanes);
    let lanes: Vec<_> = lanes.filter(|(key, _)| is_live(key.queue)).collect();
    for shard in 0..shard_count {
        // An empty first file tells a journal with nothing in it from one that is missing.
        let id = JournalId { generation, shard };
        let first = JournalFile::new(id, 1, disk.random(), 0);
        disk.create(&first.name)?;
        let journal =
            Journal::new(id, Tail { spare: [first].into(), ..Tail::default() }, options, disk.random());
        let own = lanes.iter().filter(|(key, _)| key.queue.shard(shard_count) == shard);
        write_journal(disk, journal, own, options)?;
    }
    disk.sync_folder()?;
    if survey.generation == 0 {
        disk.create(&marker)?;
    } else {
        disk.rename(&old_marker, &marker)?;
    }
    disk.sync_folder()?;
    let delivered: Vec<_> = lanes.into_iter().map(|(key, lane)| (key, lane.delivered_before)).collect();
    let mut survey = Survey::of(disk)?;
    for (key, position) in delivered {
        let lanes = &mut survey.replays[usize::from(key.queue.shard(shard_count))].lanes;
        lanes.entry(key).and_modify(|lane| lane.delivered_before = position);
    }
    Ok(survey)
}

fn write_journal<'a>(
    disk: &dyn Disk,
    mut journal: Journal,
    lanes: impl Iterator<Item = &'a (LaneKey, LaneState)>,
    options: &Options,
) -> io::Result<()> {
    for (key, lane) in lanes {
        let segments = lane.segments.values().map(|segment| {
            let summary = Box::new(segment.value.clone());
            (Fact::Segment { summary, shelved_bytes: lane.shelved_bytes }, &[][..])
        });
        let messages = lane.messages.iter().map(|(position, message)| {
            (Fact::Message { position: *position, stamp_ms: message.value.stamp_ms }, &message.value.flat[..])
        });
        for (fact, bytes) in segments.chain(messages).chain([(Fact::End(lane.end), &[][..])]) {
            journal.state(*key, fact, bytes);
            if journal.unwritten_bytes() > options.step_bytes() {
                flush(disk, &mut journal)?;
            }
        }
    }
    flush(disk, &mut journal)
}

fn flush(disk: &dyn Disk, journal: &mut Journal) -> io::Result<()> {
    let mut jobs = VecDeque::new();
    journal.hurry();
    while !journal.is_flushed() {
        journal.advance(0, &mut jobs);
        if jobs.is_empty() {
            return Err(ErrorKind::StorageFull.into());
        }
        for job in jobs.drain(..) {
            let result = match job.run(disk).0 {
                Outcome::Group(group, result) => journal.complete_group(group, result),
                Outcome::JournalFile(result) => journal.complete_file(result),
                _ => unreachable!("a journal makes no other jobs"),
            };
            result.map_err(io::Error::other)?;
        }
    }
    Ok(())
}

impl Store {
    /// On the shard's thread.
    pub fn new(recovered: Recovered) -> Self {
        let Recovered { options, seed, journal, tail, lanes, dead, garbage, is_damaged } = recovered;
        let mut random = fastrand::Rng::with_seed(seed);
        let journal = Journal::new(journal, tail, &options, random.u64(..));
        let mut store = Self {
            options,
            random,
            lanes: Default::default(),
            recovered: Vec::new(),
            damaged: lanes.keys().filter(|_| is_damaged).map(|key| key.queue).collect(),
            ticket: journal.synced(),
            journal,
            last_journaled: None,
            memory: Default::default(),
            reading: Default::default(),
            carry: Default::default(),
            garbage: Default::default(),
            compactions: VecDeque::new(),
            is_writing: false,
            was_removing: false,
            spilled_bytes: 0,
            write_backoff: Default::default(),
            jobs: VecDeque::new(),
            phase: Phase::Running,
            now_ms: 0,
            wants_turn: true,
        };
        store.garbage.add_all(garbage.into_iter(), 0);
        for (key, state) in lanes {
            let lane = store.restore_lane(key, state);
            match dead.binary_search(&key) {
                Ok(_) => store.remove_lane(lane),
                Err(_) => store.recovered.push((key, lane)),
            }
        }
        store
    }

    fn restore_lane(&mut self, key: LaneKey, state: LaneState) -> Lane {
        let lane = self.open_lane(key, true);
        for (index, segment) in state.segments.into_values().enumerate() {
            let (log, summary) = (&mut self.lanes[lane], segment.value);
            let body_bytes = if index == 0 { state.shelved_bytes } else { 0 };
            let tally = Tally { count: summary.live.count(), body_bytes };
            log.ahead[DURABLE] += tally;
            log.shelf().durable += tally;
            log.shelf_end = summary.layout.end;
            let (layout, live) = (summary.layout, [Default::default(), summary.live]);
            log.shelf().segments.push_back(Segment {
                layout,
                live,
                dead_bytes: summary.dead_bytes,
                stated_in: segment.file,
                ..Segment::default()
            });
            self.review_segment(lane, index);
        }
        for (position, message) in state.messages {
            let (stamp_ms, stated_in, length) =
                (message.value.stamp_ms, message.file, message.value.flat.len());
            let message = Message::from_block(&Block::uncharged(message.value.flat), 0, length);
            let body_bytes = message.as_ref().expect("replay has checked it").body_len() as u32;
            self.keep(lane, Slot { position, stamp_ms, message, body_bytes, stated_in });
        }
        let log = &mut self.lanes[lane];
        (log.end, log.end_in, log.delivered_before) = (state.end, state.end_in, state.delivered_before);
        lane
    }
}
