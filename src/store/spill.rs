//! Moves the oldest messages of windows to segments. They stay in memory until the write is done.

use std::io::{self, ErrorKind};

use super::disk::{Disk, allow};
use super::job::{JobKind, Outcome};
use super::lanes::DURABLE;
use super::record::Buffer;
use super::segment::{Label, Layout, OVERHEAD_BYTES, Writer};
use super::shelf::Segment;
use super::{Job, Lane, LaneKey, Options, Store};
use crate::message::{Enclosed, Packer, Parcel};

/// Segments further than this from a lane's readers are written past the page cache. They are read last, and
/// would push out the head of the queue and everything else.
const CACHED_SEGMENTS: usize = 8;

pub(super) struct Spill(Vec<Part>);

/// What goes to one segment.
struct Part {
    lane: Lane,
    key: LaneKey,
    layout: Layout,
    /// 0 for a new file.
    old_length: u32,
    messages: Vec<(Label, Enclosed)>,
    needs_sync: bool,
    is_name_synced: bool,
    is_far_back: bool,
}

impl Store {
    pub(super) fn next_spill(&mut self) -> Option<Job> {
        let (mut parts, mut packer, mut budget) = (Vec::new(), None, self.options.job_bytes());
        for lane in self.lanes_to_spill() {
            // The rest of the budget is not worth a sync.
            if !parts.is_empty() && budget < self.options.large_window_bytes() {
                break;
            }
            parts.extend(self.plan_part(lane, packer.get_or_insert_with(Packer::default), &mut budget));
        }
        let (parcel, options, mut spill) = (packer?.seal(), self.options, Spill(parts));
        Some(Job::new(JobKind::Write, move |disk| {
            let result = spill.write(disk, &parcel, &options);
            let result = result.or_else(|error| spill.undo(disk).and(Err(error)));
            Outcome::Spilled(spill, result)
        }))
    }

    fn plan_part(&mut self, lane: Lane, packer: &mut Packer, budget: &mut usize) -> Option<Part> {
        let Options { segment_bytes, segment_positions, .. } = self.options;
        let log = &mut self.lanes[lane];
        let first = log.window.first_from(0)?.position;
        let has_room = |length: usize, layout: &Layout, position: u64| {
            length < segment_bytes as usize && position - layout.first < segment_positions.into()
        };
        let last = log.shelf().segments.back_mut();
        let (layout, is_stated) = match last {
            Some(last) if last.can_grow && has_room(last.layout.length as usize, &last.layout, first) => {
                last.is_busy = true;
                (last.layout.clone(), last.stated_in != 0)
            }
            _ => (Layout::new(self.random.u64(..), first), false),
        };
        let (mut messages, mut length, mut needs_sync) = (Vec::new(), layout.length as usize, is_stated);
        for slot in log.window.live_from(first) {
            let label =
                Label { position: slot.position, stamp_ms: slot.stamp_ms, durable: slot.is_durable() };
            if !messages.is_empty() && (*budget == 0 || !has_room(length, &layout, label.position)) {
                break;
            }
            messages.push((label, packer.share(slot.message())));
            length += slot.message().flat_len() + OVERHEAD_BYTES;
            *budget = budget.saturating_sub(slot.cost());
            needs_sync |= label.durable;
        }
        let (key, old_length) = (log.key, layout.length);
        let (is_name_synced, is_far_back) = (is_stated, log.unread_segments() > CACHED_SEGMENTS);
        Some(Part { lane, key, layout, old_length, messages, needs_sync, is_name_synced, is_far_back })
    }

    pub(super) fn complete_spill(&mut self, spill: Spill, is_written: bool) {
        for Part { lane, key, layout, old_length, .. } in spill.0 {
            let is_new = old_length == 0;
            self.spilled_bytes += layout.length.saturating_sub(old_length) as usize;
            if is_new {
                self.garbage.count_new_file();
            }
            let Some(log) = self.lanes.get(lane) else {
                if is_new {
                    self.garbage.add(layout.name(key), 0);
                }
                continue;
            };
            let shelf = log.shelf.get_or_insert_default();
            if is_new && !is_written {
                continue;
            } else if is_new {
                shelf.segments.push_back(Segment { can_grow: true, ..Segment::default() });
            }
            let index = shelf.segments.len() - 1;
            let segment = &mut shelf.segments[index];
            segment.is_busy = false;
            if is_written {
                let mut dead_bytes = (layout.length - old_length) as usize;
                let moved = log.window.remove(0..layout.end, &mut self.memory.usage, |slot| {
                    segment.live[usize::from(slot.is_durable())].push(slot.position);
                    dead_bytes -= slot.message().flat_len() + OVERHEAD_BYTES;
                });
                segment.dead_bytes += dead_bytes as u64;
                (log.shelf_end, segment.layout) = (layout.end, layout);
                shelf.durable += moved[DURABLE];
                self.journal_segment(lane, index);
            }
            self.review_segment(lane, index);
        }
    }
}

impl Spill {
    fn write(&mut self, disk: &dyn Disk, parcel: &Parcel, options: &Options) -> io::Result<()> {
        let mut buffer = Buffer::with_capacity(options.write_bytes() / 4 * 5);
        for part in &mut self.0 {
            let name = part.layout.name(part.key).to_string();
            if part.old_length == 0 {
                disk.create(&name)?;
            }
            let mut writer = Writer::new(disk, part.key, &mut part.layout, options, &mut buffer);
            writer.expect(part.messages.iter().map(|message| message.1.flat_len() + OVERHEAD_BYTES).sum());
            writer.is_uncached = part.is_far_back;
            for (label, enclosed) in std::mem::take(&mut part.messages) {
                writer.add(label, parcel.flat(enclosed))?;
            }
            writer.finish()?;
            if part.needs_sync {
                disk.sync(&name)?;
            }
        }
        let mut durable = self.0.iter().filter(|part| part.needs_sync);
        if durable.any(|part| !part.is_name_synced) { disk.sync_folder() } else { Ok(()) }
    }

    /// Gives back the room that a failed write took.
    fn undo(&self, disk: &dyn Disk) -> io::Result<()> {
        self.0.iter().try_for_each(|part| {
            let name = part.layout.name(part.key).to_string();
            let undone = if part.old_length == 0 {
                disk.remove(&name)
            } else {
                disk.truncate(&name, part.old_length.into())
            };
            allow(ErrorKind::NotFound, undone)
        })
    }
}
