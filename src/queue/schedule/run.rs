//! A sorted run: a full table on disk, of which only the head is in memory.
//!
//! Its lane holds a header, the entries in blocks by deadline, and then those with an id once more,
//! in buckets by its hash. Blocks are settled as they are used up.

use std::collections::{BTreeSet, VecDeque};
use std::task::Poll;

use super::entry::{ENTRY_BYTES, Entry, Marks};
use crate::message::{Message, Span};
use crate::store::{self, Lane, Read, Store};

const FIRST_BLOCK: u64 = 1;
/// Far more than any table holds.
const ENTRIES_MAX: u64 = 1 << 22;

#[derive(Clone, Debug, Default)]
pub(super) struct Header {
    pub entries: u64,
    pub block_entries: u64,
    pub buckets: u64,
    /// Just past the highest position in the run.
    pub ends: Marks,
}

impl Header {
    pub fn encode(&self) -> Message {
        let words =
            [self.entries, self.block_entries, self.buckets].into_iter().chain(self.ends.0.iter().copied());
        Message::opaque(&words.flat_map(u64::to_le_bytes).collect::<Vec<_>>())
    }

    /// One that makes no sense is as good as lost: the run is empty.
    fn decode(record: &[u8]) -> Self {
        let mut words = record.as_chunks().0.iter().copied().map(u64::from_le_bytes);
        let [entries, block_entries, buckets] = [(); 3].map(|()| words.next().unwrap_or(0));
        if block_entries == 0 || entries.max(block_entries).max(buckets) > ENTRIES_MAX {
            return Self::default();
        }
        Self { entries, block_entries, buckets, ends: Marks(words.collect()) }
    }

    pub fn bucket_of(&self, id_hash: u64) -> u64 {
        id_hash % self.buckets
    }

    /// The position after the last block.
    pub fn first_bucket(&self) -> u64 {
        FIRST_BLOCK + self.entries.div_ceil(self.block_entries.max(1))
    }
}

/// A place in a run's order, and the entries that are loaded from there on.
#[derive(Clone, Debug, Default)]
pub(super) struct Reader {
    pub entries: VecDeque<Entry>,
    next_block: u64,
    /// Those loaded and not yet settled, with their least and greatest entries.
    blocks: VecDeque<(Span, Entry, Entry)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stage {
    FindingHeader,
    FindingFirstBlock,
    Open,
}

/// What does not change as a run is read.
#[derive(Debug)]
pub(super) struct Layout {
    pub lane: Lane,
    pub header: Header,
    stage: Stage,
    /// It is from before a restart, which its transient messages have not survived.
    recovered: bool,
}

impl Layout {
    pub fn is_open(&self) -> bool {
        self.stage == Stage::Open
    }

    pub fn is_read_through(&self, reader: &Reader) -> bool {
        self.is_open() && reader.entries.is_empty() && reader.next_block >= self.header.first_bucket()
    }

    pub fn entries_of<'a>(&self, record: &'a store::Entry) -> impl Iterator<Item = Entry> + use<'a> {
        let recovered = self.recovered;
        Entry::decode_all(record.message.view().body).filter(move |entry| entry.is_durable() || !recovered)
    }

    /// Bisects the blocks below `high` for the last that does not start after `last`. Ends with `high` at 0.
    pub fn seek(
        &self,
        reader: &mut Reader,
        high: &mut u64,
        last: Option<Entry>,
        store: &mut Store,
    ) -> Poll<()> {
        *high = self.header.first_bucket().min(store.end(self.lane)).min(*high);
        while last.is_some() && reader.next_block + 1 < *high {
            let middle = reader.next_block.midpoint(*high);
            match store.read(self.lane, middle) {
                Read::Pending => return Poll::Pending,
                Read::Ready(record) if Entry::decode_all(record.message.view().body).next() > last => {
                    *high = middle
                }
                _ => *reader = Reader { next_block: middle, ..Reader::default() },
            }
        }
        *high = 0;
        Poll::Ready(())
    }

    /// Loads until `wanted` entries are at hand. If it must wait, it asks for all their blocks at once.
    pub fn fill(&self, reader: &mut Reader, wanted: usize, store: &mut Store) {
        if reader.entries.len() >= wanted || !self.is_open() {
            return;
        }
        let end = if self.recovered { u64::MAX } else { store.end(self.lane) };
        let written = self.header.first_bucket().min(end);
        while reader.entries.len() < wanted && reader.next_block < written {
            match store.read(self.lane, reader.next_block) {
                Read::Ready(record) => {
                    let body = record.message.view().body;
                    if let Some((first, last)) =
                        Entry::decode_all(body).min().zip(Entry::decode_all(body).max())
                    {
                        reader.blocks.push_back((
                            Span::one(record.position, body.len(), record.durable),
                            first,
                            last,
                        ));
                    }
                    reader.entries.reserve_exact(body.len() / ENTRY_BYTES);
                    reader.entries.extend(self.entries_of(&record));
                }
                // Only a listing can fall behind the settled blocks. The store reports damaged ones.
                Read::End => {}
                Read::Pending => {
                    let blocks = (wanted - reader.entries.len()) as u64 / self.header.block_entries;
                    for ahead in reader.next_block + 1..written.min(reader.next_block + blocks) {
                        store.read(self.lane, ahead);
                    }
                    return;
                }
            }
            reader.next_block += 1;
        }
    }
}

#[derive(Debug)]
pub(super) struct Run {
    pub layout: Layout,
    pub head: Reader,
}

impl Run {
    pub fn new(lane: Lane, header: Header) -> Self {
        let head = Reader { next_block: FIRST_BLOCK, ..Reader::default() };
        Self { layout: Layout { lane, header, stage: Stage::Open, recovered: false }, head }
    }

    pub fn recover(lane: Lane) -> Self {
        let layout = Layout { lane, header: Header::default(), stage: Stage::FindingHeader, recovered: true };
        Self { layout, head: Reader::default() }
    }

    pub fn len(&self) -> u64 {
        let Header { entries, block_entries, .. } = self.layout.header;
        let loaded = self.head.next_block.saturating_sub(FIRST_BLOCK) * block_entries;
        entries.saturating_sub(loaded) + self.head.entries.len() as u64
    }

    pub fn fill(&mut self, wanted: usize, store: &mut Store) {
        let layout = &mut self.layout;
        if layout.stage == Stage::FindingHeader {
            match store.read(layout.lane, 0) {
                Read::Pending => return,
                Read::Ready(record) => layout.header = Header::decode(record.message.view().body),
                Read::End => {}
            }
            layout.stage = Stage::FindingFirstBlock;
        }
        if layout.stage == Stage::FindingFirstBlock {
            self.head.next_block = match store.scan(layout.lane, FIRST_BLOCK) {
                Read::Pending => return,
                Read::Ready(record) => record.position,
                Read::End => layout.header.first_bucket(),
            };
            layout.stage = Stage::Open;
        }
        layout.fill(&mut self.head, wanted, store);
    }

    /// Settles the blocks whose entries have all left and are not `held`. True if that was the last.
    pub fn settle_blocks(&mut self, held: &BTreeSet<Entry>, store: &mut Store) -> bool {
        while let Some(&(span, first, last)) = self.head.blocks.front()
            && self.head.entries.front().is_none_or(|&next| last < next)
            && held.range(first..=last).next().is_none()
        {
            store.settle(self.layout.lane, span);
            self.head.blocks.pop_front();
            self.head.entries.shrink_to(2 * self.head.entries.len());
        }
        self.head.blocks.is_empty() && self.layout.is_read_through(&self.head)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::queue::schedule::Due;
    use crate::queue::test_store::{QUEUE, TestStore};
    use crate::store::{LaneKey, Options};

    #[test]
    fn a_block_that_is_out_of_order_is_settled_once_none_of_it_is_held() {
        let entries = [9, 1].map(|due_ms| Entry::new(Due { due_ms, ..Due::default() }, None, true));
        let (header, mut block) = (Header { entries: 2, block_entries: 2, ..Header::default() }, Vec::new());
        entries.iter().for_each(|entry| entry.encode(&mut block));
        let store = &mut TestStore::new(1, Options::small()).store;
        let lane = store.open_lane(LaneKey { queue: QUEUE, number: 1025 }, true);
        for record in [header.encode(), Message::opaque(&block)] {
            store.append(lane, &record, 0, true);
        }
        let mut run = Run::new(lane, header);
        run.fill(2, store);
        let held = run.head.entries.drain(..).collect();
        assert!(!run.settle_blocks(&held, store));
        assert!(run.settle_blocks(&BTreeSet::new(), store));
    }

    #[test]
    fn a_header_that_makes_no_sense_leaves_the_run_empty() {
        for (entries, block_entries, expected) in [(9, 4, 9), (9, 0, 0), (u64::MAX, 4, 0), (9, u64::MAX, 0)] {
            let record = Header { entries, block_entries, ..Header::default() }.encode();
            assert_eq!(Header::decode(record.view().body).entries, expected);
        }
    }
}
