//! Gives disk space back: drops empty segments, and copies what is live in mostly dead ones to a new file.

use std::io::{self, ErrorKind};

use super::disk::{BLOCK_BYTES, Disk, allow};
use super::job::{JobKind, Outcome, with_reserve};
use super::lanes::DURABLE;
use super::positions::Positions;
use super::record::Buffer;
use super::segment::{Layout, Pass, Reader, Writer};
use super::{Job, Lane, LaneKey, Options, Store};

/// A segment that consumers are working through is gone before this time is up.
const GRACE_MS: u64 = 2000;

pub(super) struct Compaction {
    lane: Lane,
    key: LaneKey,
    old: Layout,
    new: Layout,
    /// What was live at the start. At the end, those of them that were not found.
    wanted: [Positions; 2],
}

impl Store {
    /// To be called when a segment has changed. It may remove it.
    pub(super) fn review_segment(&mut self, lane: Lane, index: usize) {
        let log = &mut self.lanes[lane];
        let (key, shelf) = (log.key, log.shelf());
        let segment = &mut shelf.segments[index];
        let least_bytes = (self.options.segment_bytes / 64).max(BLOCK_BYTES as u32);
        if segment.is_busy {
        } else if segment.live_count() == 0 {
            let segment = shelf.segments.remove(index).expect("it was there");
            self.discard_file(lane, key, &segment.layout, segment.stated_in);
        } else if !segment.awaits_compaction
            && segment.layout.length > least_bytes
            && segment.is_mostly_dead()
        {
            segment.awaits_compaction = true;
            self.compactions.push_back((self.now_ms + GRACE_MS, lane, segment.layout.first));
        }
    }

    /// The file goes once the journal can do without it.
    fn discard_file(&mut self, lane: Lane, key: LaneKey, layout: &Layout, stated_in: u32) {
        self.reading.drop_pages(self.lanes[lane].shelf(), &(layout.first..layout.end));
        let sequence = if stated_in == 0 { 0 } else { self.journal.open_sequence() };
        self.garbage.add(layout.name(key), sequence);
    }

    /// Spills go first, but not for ever: an overdue compaction goes before them.
    pub(super) fn next_compaction(&mut self, only_overdue: bool) -> Option<Job> {
        let patience_ms = if only_overdue { GRACE_MS } else { 0 };
        // While publishers wait, compactions only keep pace with the spills.
        let is_behind = self.spilled_bytes >= self.options.segment_bytes as usize / 2;
        if only_overdue && self.is_memory_full() && !is_behind {
            return None;
        }
        loop {
            let (_, lane, first) = self.compactions.pop_front_if(|due| due.0 + patience_ms <= self.now_ms)?;
            let Some(log) = self.lanes.get(lane) else { continue };
            let (key, shelf) = (log.key, log.shelf());
            let index = shelf.index_from(first);
            let Some(segment) = shelf.segments.get_mut(index).filter(|found| found.layout.first == first)
            else {
                continue;
            };
            segment.awaits_compaction = false;
            if !segment.is_mostly_dead() {
                continue;
            }
            (segment.is_busy, self.spilled_bytes) = (true, 0);
            let old = segment.layout.clone();
            let new = Layout { end: old.end, ..Layout::new(self.random.u64(..), first) };
            let (mut compaction, options) =
                (Compaction { lane, key, old, new, wanted: segment.live.clone() }, self.options);
            return Some(Job::new(JobKind::Write, move |disk| {
                let name = compaction.new.name(key).to_string();
                let (new, wanted) = (compaction.new.clone(), compaction.wanted.clone());
                let result = with_reserve(disk, || {
                    (compaction.new, compaction.wanted) = (new.clone(), wanted.clone());
                    compaction.copy(disk, &name, &options)
                });
                let result =
                    result.or_else(|error| allow(ErrorKind::NotFound, disk.remove(&name)).and(Err(error)));
                Outcome::Compacted(compaction, result)
            }));
        }
    }

    pub(super) fn complete_compaction(&mut self, compaction: Compaction, is_written: bool) {
        let Compaction { lane, key, old, new, wanted: missing } = compaction;
        let Some(log) = self.lanes.get(lane) else { return self.garbage.add(new.name(key), 0) };
        let index = log.shelf().index_from(old.first);
        if is_written {
            self.lose(lane, index, old.first..old.end, |position| {
                missing.iter().any(|set| set.contains(position))
            });
            let segment = &mut self.lanes[lane].shelf().segments[index];
            let stated_in = std::mem::take(&mut segment.stated_in);
            // Rebuilt, so that a few messages keep no large bitmap.
            segment.live = segment.live.each_ref().map(|live| live.within(0..u64::MAX).collect());
            (segment.can_grow, segment.layout, segment.dead_bytes) = (new.length > 0, new, 0);
            self.journal_segment(lane, index);
            self.discard_file(lane, key, &old, stated_in);
        }
        self.lanes[lane].shelf().segments[index].is_busy = false;
        self.review_segment(lane, index);
    }
}

impl Compaction {
    fn copy(&mut self, disk: &dyn Disk, name: &str, options: &Options) -> io::Result<()> {
        let (needs_sync, mut buffer) = (self.wanted[DURABLE].count() > 0, Buffer::new());
        disk.create(name)?;
        let mut writer = Writer::new(disk, self.key, &mut self.new, options, &mut buffer);
        for extent in self.old.extents(self.key) {
            if self.wanted.iter().all(|wanted| wanted.within(extent.positions.clone()).next().is_none()) {
                continue;
            }
            let run = Reader::new(disk, &extent, Pass::Other).read_all()?;
            for found in &run.found {
                let position = found.label.position;
                if self.wanted[usize::from(found.label.durable)].remove(position..position + 1) == 1 {
                    writer.add(found.label, run.message(found))?;
                }
            }
        }
        writer.finish()?;
        if needs_sync { disk.sync(name).and_then(|()| disk.sync_folder()) } else { Ok(()) }
    }
}
