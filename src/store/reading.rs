//! Brings shelved messages back: in pages for readers that go in order, and one by one for the others.

use std::collections::VecDeque;
use std::io;
use std::ops::Range;

use foldhash::HashMap;

use super::disk::Disk;
use super::job::{Backoff, JobKind, Outcome};
use super::lanes::DURABLE;
use super::segment::{Extent, Found, Pass, Reader, Run};
use super::shelf::Shelf;
use super::{Entry, Job, Lane, LaneKey, Read, Store, Tally};
use crate::message::{Block, Message, QueueId};

/// Also bounds the mappings.
const MOST_PAGES: usize = 1024;
/// Read jobs under way at once. The disk works on one while the records of the other are checked.
pub const MOST_LOADS: usize = 2;
const MOST_REQUESTS_PER_JOB: usize = 1024;
/// From so many single messages of one chunk on, it is cheaper to map the chunk.
const MANY_PER_CHUNK: usize = 16;
/// What a single message takes in the cache beyond its bytes.
const SINGLE_BYTES: usize = 256;

pub(super) struct Page {
    number: u64,
    run: Run,
    block: Block,
    /// What was asked for. A reader's pages double, so that many slow readers need little memory.
    ahead_bytes: u32,
    is_next_asked: bool,
}

impl Page {
    pub fn end(&self) -> u64 {
        self.run.positions.end
    }

    fn cost(&self) -> usize {
        self.run.bytes.len() + self.run.found.len() * size_of::<Found>()
    }

    #[inline]
    fn entry(&self, position: u64) -> Option<Entry> {
        let found = self.run.find(position)?;
        Some(entry_of(
            found,
            Message::from_block(&self.block, found.place.start as usize, found.place.len())?,
        ))
    }
}

#[inline]
fn entry_of(found: &Found, message: Message) -> Entry {
    let label = found.label;
    Entry { position: label.position, stamp_ms: label.stamp_ms, durable: label.durable, message }
}

struct Request {
    lane: Lane,
    position: u64,
    /// 0 for a single message.
    ahead_bytes: u32,
    extent: Extent,
    pass: Pass,
}

pub(super) struct Loaded {
    requests: Vec<Request>,
    /// For the first requests; the others have to be made again.
    runs: Vec<Run>,
    result: io::Result<()>,
}

enum Cached {
    Page(u64),
    Single(u64),
}

#[derive(Default)]
pub(super) struct Reading {
    requests: VecDeque<Request>,
    /// How many of them jobs have left over. The next takes no others, for it serves them by position.
    left_over: usize,
    loads: usize,
    backoff: Backoff,
    /// `None` while it is on its way.
    singles: HashMap<(Lane, u64), Option<Entry>>,
    /// What was loaded and in which turn, oldest first. Some of the pages are gone already.
    cached: VecDeque<(u64, Lane, Cached)>,
    cached_bytes: usize,
    listed_pages: usize,
    last_page: u64,
    turn: u64,
    woken: VecDeque<Lane>,
}

impl Reading {
    pub fn deadline(&self) -> Option<u64> {
        self.backoff.deadline()
    }

    fn drop_pages_if(&mut self, shelf: &mut Shelf, is_unwanted: impl Fn(&Page) -> bool) {
        let dropped = shelf.pages.extract_if(.., |page| is_unwanted(page));
        self.cached_bytes -= dropped.map(|page| page.cost()).sum::<usize>();
    }

    pub fn drop_pages(&mut self, shelf: &mut Shelf, segment: &Range<u64>) {
        self.drop_pages_if(shelf, |page| segment.contains(&page.run.positions.start));
    }

    /// Releases the page that the cursor has just left.
    #[inline]
    pub fn drop_page_ending(&mut self, shelf: &mut Shelf, end: u64) {
        if shelf.pages.iter().any(|page| page.run.positions.end == end) {
            self.drop_pages_if(shelf, |page| page.run.positions.end == end);
        }
    }
}

impl Store {
    /// A lane for which a read was pending, and should be made again.
    pub fn next_woken(&mut self) -> Option<LaneKey> {
        std::iter::from_fn(|| self.reading.woken.pop_front()).find_map(|lane| Some(self.lanes.get(lane)?.key))
    }

    /// Whether any of a queue's lanes may have lost records to damage since the last call.
    pub fn take_damage(&mut self, queue: QueueId) -> bool {
        self.damaged.remove(&queue)
    }

    /// How many messages like these can be asked for at once, without pushing each other out of the cache.
    pub fn room_for_reads(&self, like: Tally) -> usize {
        self.options.cache_bytes() / 2 / (like.share(1).body_bytes as usize + SINGLE_BYTES)
    }

    /// Of a live position on the shelf.
    #[inline]
    pub(super) fn read_in_order(&mut self, lane: Lane, position: u64, pass: Pass) -> Read {
        let shelf = self.lanes[lane].shelf();
        let mut pages = shelf.pages.iter_mut().filter(|page| page.run.positions.contains(&position));
        let Some((entry, page)) = pages.find_map(|page| Some((page.entry(position)?, page))) else {
            self.ask_for_page(lane, position, self.first_page_bytes(), pass);
            return Read::Pending;
        };
        if page.is_next_asked {
            return Read::Ready(entry);
        }
        let Range { start, end } = page.run.positions;
        // It has taken page after page, and the cache has room for more.
        let is_fast = page.ahead_bytes as usize > self.options.chunk_bytes
            && self.reading.cached_bytes <= self.options.cache_bytes() / 2;
        if is_fast || 4 * (position + 1 - start) > end - start {
            page.is_next_asked = true;
            let ahead_bytes = page.ahead_bytes.saturating_mul(2);
            self.read_ahead(lane, end, ahead_bytes, if is_fast { MOST_LOADS } else { 1 }, pass);
        }
        Read::Ready(entry)
    }

    #[cold]
    fn read_ahead(&mut self, lane: Lane, mut from: u64, ahead_bytes: u32, pages: usize, pass: Pass) {
        for _ in 0..pages {
            let shelf = self.lanes[lane].shelf();
            let Some(next) = shelf.first_from(from) else { return };
            let loaded = shelf.pages.iter().find(|page| page.run.positions.contains(&next));
            from = loaded.map(Page::end).unwrap_or_else(|| self.ask_for_page(lane, next, ahead_bytes, pass));
        }
    }

    fn first_page_bytes(&self) -> u32 {
        (self.options.chunk_bytes / 32).max(1) as u32
    }

    /// Of a position on the shelf.
    pub(super) fn read_alone(&mut self, lane: Lane, position: u64) -> Read {
        let shelf = self.lanes[lane].shelf();
        if !shelf.contains(position) {
            return Read::End;
        }
        if let Some(single) = self.reading.singles.get(&(lane, position)) {
            return single.clone().map_or(Read::Pending, Read::Ready);
        }
        let mut pages = shelf.pages.iter().filter(|page| page.run.positions.contains(&position));
        if let Some(entry) = pages.find_map(|page| page.entry(position)) {
            return Read::Ready(entry);
        }
        // Neighbours are asked for one after the other when a consumer's messages come back.
        let follows_page = shelf.pages.iter().any(|page| page.run.positions.end == position);
        if shelf.after_miss.replace(position + 1) == Some(position) || follows_page {
            self.ask_for_page(lane, position, 4 * self.first_page_bytes(), Pass::Other);
        } else {
            self.reading.singles.insert((lane, position), None);
            self.ask(lane, position, 0, Pass::Other);
        }
        Read::Pending
    }

    /// Gives the most that the page will reach.
    #[cold]
    fn ask_for_page(&mut self, lane: Lane, position: u64, ahead_bytes: u32, pass: Pass) -> u64 {
        let loading = self.lanes[lane].shelf().loading.iter().find(|range| range.contains(&position));
        loading.map(|range| range.end).unwrap_or_else(|| {
            let end = self.ask(lane, position, ahead_bytes, pass);
            self.lanes[lane].shelf().loading.push(position..end);
            end
        })
    }

    /// Gives the end of the position's chunk.
    fn ask(&mut self, lane: Lane, position: u64, ahead_bytes: u32, pass: Pass) -> u64 {
        let log = &mut self.lanes[lane];
        let (key, shelf) = (log.key, log.shelf());
        let extent = shelf.segments[shelf.index_from(position)].layout.extent_of(key, position);
        let end = extent.positions.end;
        self.reading.requests.push_back(Request { lane, position, ahead_bytes, extent, pass });
        self.wants_turn = true;
        end
    }

    pub(super) fn advance_reading(&mut self) {
        self.evict(self.options.cache_bytes());
        let reading = &mut self.reading;
        reading.turn += 1;
        if reading.backoff.is_pausing(self.now_ms)
            || reading.loads >= MOST_LOADS
            || reading.requests.is_empty()
        {
            return;
        }
        let count = match std::mem::take(&mut reading.left_over) {
            0 => reading.requests.len().min(MOST_REQUESTS_PER_JOB),
            left_over => left_over,
        };
        let (mut requests, budget): (Vec<_>, _) =
            (reading.requests.drain(..count).collect(), self.options.job_bytes());
        reading.loads += 1;
        self.jobs.push_back(Job::new(JobKind::Read, move |disk| {
            requests.sort_by_key(|request| (request.lane, request.position));
            let mut runs = Vec::new();
            let result = load(disk, &requests, budget / 2, &mut runs);
            Outcome::Loaded(Loaded { requests, runs, result })
        }));
    }

    /// For an idle shard: lets go of what was loaded.
    pub fn drop_caches(&mut self) {
        if self.reading.loads > 0 {
            return;
        }
        self.evict(0);
        self.reading.singles.shrink_to_fit();
        self.reading.cached.shrink_to_fit();
        self.reading.requests.shrink_to_fit();
    }

    fn evict(&mut self, most_bytes: usize) {
        let reading = &mut self.reading;
        while reading.cached_bytes > most_bytes || reading.listed_pages > MOST_PAGES {
            // What arrived in or before this turn stays through the next.
            let Some((_, lane, cached)) = reading.cached.pop_front_if(|oldest| oldest.0 < reading.turn)
            else {
                return;
            };
            match cached {
                Cached::Single(position) => {
                    let entry = reading.singles.remove(&(lane, position)).flatten();
                    reading.cached_bytes -= entry.map_or(0, |entry| entry.message.flat_len() + SINGLE_BYTES);
                }
                Cached::Page(number) => {
                    reading.listed_pages -= 1;
                    if let Some(log) = self.lanes.get(lane) {
                        reading.drop_pages_if(log.shelf(), |page| page.number == number);
                    }
                }
            }
        }
    }

    pub(super) fn complete_load(&mut self, loaded: Loaded) -> Result<(), String> {
        let Loaded { mut requests, runs, result } = loaded;
        self.reading.loads -= 1;
        self.reading.backoff.judge("read a segment", result, self.now_ms)?;
        self.reading.left_over += requests.len() - runs.len();
        requests.drain(runs.len()..).rev().for_each(|request| self.reading.requests.push_front(request));
        requests.into_iter().zip(runs).for_each(|(request, run)| self.accept(request, run));
        Ok(())
    }

    fn accept(&mut self, request: Request, run: Run) {
        let Request { lane, position, ahead_bytes, extent, .. } = request;
        if ahead_bytes == 0 {
            self.reading.singles.remove(&(lane, position));
        }
        let Some(shelf) = self.lanes.get(lane).map(|log| log.shelf()) else { return };
        if ahead_bytes > 0 {
            shelf.loading.retain(|range| range.start != position);
        }
        if self.reading.woken.back() != Some(&lane) {
            self.reading.woken.push_back(lane);
        }
        // The file may have been removed under the job.
        let Some(index) = shelf.index_of(position, extent.salt) else { return };
        let positions = run.positions.clone();
        let is_whole =
            run.found.len() as u64 == positions.end - positions.start && run.find(position).is_some();
        if !is_whole && self.lose(lane, index, positions, |position| run.find(position).is_none()) {
            self.review_segment(lane, index);
        }
        let (reading, shelf) = (&mut self.reading, self.lanes[lane].shelf());
        if shelf.index_of(position, extent.salt).is_none() {
        } else if ahead_bytes > 0 {
            reading.last_page += 1;
            let block = Block::uncharged(run.bytes.clone());
            let page = Page { number: reading.last_page, run, block, ahead_bytes, is_next_asked: false };
            (reading.cached_bytes, reading.listed_pages) =
                (reading.cached_bytes + page.cost(), reading.listed_pages + 1);
            reading.cached.push_back((reading.turn, lane, Cached::Page(page.number)));
            shelf.pages.push(page);
        } else if let Some(found) = run.find(position) {
            let entry = entry_of(found, Message::from_flat(run.message(found).to_vec()));
            reading.cached_bytes += entry.message.flat_len() + SINGLE_BYTES;
            reading.cached.push_back((reading.turn, lane, Cached::Single(position)));
            reading.singles.insert((lane, position), Some(entry));
        }
    }

    /// Gives up a segment's live messages that were not found, and says whether there were any.
    /// The segment stays, even if it is empty now.
    pub(super) fn lose(
        &mut self,
        lane: Lane,
        index: usize,
        range: Range<u64>,
        is_missing: impl Fn(u64) -> bool,
    ) -> bool {
        let log = &mut self.lanes[lane];
        let key = log.key;
        let segment = &mut log.shelf().segments[index];
        let of_kind =
            |kind: usize| segment.live[kind].within(range.clone()).map(move |position| (kind, position));
        let lost: Vec<_> = (0..2).flat_map(of_kind).filter(|lost| is_missing(lost.1)).collect();
        if lost.is_empty() {
            return false;
        }
        let name = segment.layout.name(key);
        let (queue, count) = (key.queue.0, lost.len());
        tracing::error!(queue, lane = key.number, count, file = %name, "damaged messages are lost; the file is set aside");
        self.garbage.set_aside(name);
        self.damaged.insert(key.queue);
        segment.can_grow = false;
        let was_busy = std::mem::replace(&mut segment.is_busy, true);
        for (kind, position) in lost {
            // Their sizes are lost with them.
            let log = &mut self.lanes[lane];
            let average = if kind == DURABLE { log.shelf().durable } else { log.ahead[kind] }.share(1);
            if position >= log.cursor {
                log.ahead[kind] -= average;
            }
            self.unshelve(lane, position..position + 1, kind, average);
            if kind == DURABLE {
                self.journal_settled(lane, position..position + 1);
            }
        }
        self.lanes[lane].shelf().segments[index].is_busy = was_busy;
        true
    }
}

/// Serves requests in order, until about `budget` bytes are loaded.
fn load(disk: &dyn Disk, requests: &[Request], budget: usize, runs: &mut Vec<Run>) -> io::Result<()> {
    let mut loaded_bytes = 0;
    for neighbours in requests.chunk_by(|one, other| one.extent == other.extent) {
        let is_last = neighbours.iter().all(|request| request.pass == Pass::Last);
        let mut reader =
            Reader::new(disk, &neighbours[0].extent, if is_last { Pass::Last } else { Pass::Other });
        if neighbours.len() >= MANY_PER_CHUNK {
            reader.fetch_all()?;
        }
        for request in neighbours {
            let mut run = reader.read(request.position, request.ahead_bytes)?;
            if neighbours.len() >= MANY_PER_CHUNK {
                // A slice would keep the whole chunk.
                run.bytes = bytes::Bytes::copy_from_slice(&run.bytes);
            }
            loaded_bytes += run.bytes.len();
            runs.push(run);
            if loaded_bytes >= budget {
                return Ok(());
            }
        }
    }
    Ok(())
}
