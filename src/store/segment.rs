//! A segment file: chunks of message records, each followed by an index of where its records are.

use std::io;
use std::ops::Range;

use bytes::Bytes;
use rkyv::{Archive, Deserialize, Serialize};

use super::disk::{BLOCK_BYTES, Disk, fetch, fetch_once};
use super::names::Name;
use super::record::{self, Buffer, Record};
use super::{LaneKey, Options, Tally};

/// What a message's record takes beyond the message.
pub const OVERHEAD_BYTES: usize = record::HEADER_BYTES + size_of::<ArchivedStored>();

/// The least that so many messages take in a segment.
pub fn record_bytes(messages: Tally) -> u64 {
    messages.body_bytes + messages.count * OVERHEAD_BYTES as u64
}

#[derive(Archive, Serialize)]
pub enum Stored {
    Message(Label),
    Index(Vec<Place>),
}

#[derive(Archive, Serialize, Clone, Copy, Debug)]
pub struct Label {
    pub position: u64,
    pub stamp_ms: u64,
    pub durable: bool,
}

#[derive(Archive, Serialize)]
pub struct Place {
    /// Counted from the segment's first position.
    position: u32,
    offset: u32,
}

#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug)]
pub struct Chunk {
    /// Counted from the segment's first position.
    pub first: u32,
    pub offset: u32,
    pub index_offset: u32,
}

/// All that is needed to find a record in a segment file.
#[derive(Archive, Serialize, Deserialize, Clone, Debug, Default)]
pub struct Layout {
    /// Also the file's name.
    pub salt: u64,
    pub first: u64,
    pub end: u64,
    pub length: u32,
    pub records: u32,
    pub chunks: Vec<Chunk>,
}

/// One chunk, as a reader needs it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Extent {
    pub lane: LaneKey,
    pub salt: u64,
    segment_first: u64,
    pub positions: Range<u64>,
    pub records: Range<u32>,
    index_end: u32,
}

impl Layout {
    pub fn new(salt: u64, first: u64) -> Self {
        Self { salt, first, end: first, ..Self::default() }
    }

    pub fn name(&self, lane: LaneKey) -> Name {
        Name::Segment { lane, salt: self.salt }
    }

    /// Together they cover all of the segment's positions.
    pub fn extents(&self, lane: LaneKey) -> impl Iterator<Item = Extent> {
        (0..self.chunks.len().max(1)).map(move |index| self.extent(lane, index))
    }

    pub fn extent_of(&self, lane: LaneKey, position: u64) -> Extent {
        let after = self.chunks.partition_point(|chunk| u64::from(chunk.first) <= position - self.first);
        self.extent(lane, after.saturating_sub(1))
    }

    fn extent(&self, lane: LaneKey, index: usize) -> Extent {
        let (chunk, next) = (self.chunks.get(index), self.chunks.get(index + 1));
        let first_of = |chunk: &Chunk| self.first + u64::from(chunk.first);
        Extent {
            lane,
            salt: self.salt,
            segment_first: self.first,
            positions: chunk.filter(|_| index > 0).map_or(self.first, first_of)
                ..next.map_or(self.end, first_of),
            records: chunk.map_or(0..0, |chunk| chunk.offset..chunk.index_offset),
            index_end: next.map_or(self.length, |next| next.offset),
        }
    }
}

/// Adds records to a segment file, which must exist.
pub struct Writer<'a> {
    disk: &'a dyn Disk,
    name: String,
    layout: &'a mut Layout,
    options: &'a Options,
    buffer: &'a mut Buffer,
    places: Vec<Place>,
    chunk_bytes: usize,
    /// Whether to write past the page cache.
    pub is_uncached: bool,
}

impl<'a> Writer<'a> {
    pub fn new(
        disk: &'a dyn Disk,
        lane: LaneKey,
        layout: &'a mut Layout,
        options: &'a Options,
        buffer: &'a mut Buffer,
    ) -> Self {
        buffer.clear();
        let (name, chunk_bytes) = (layout.name(lane).to_string(), options.chunk_bytes);
        Self { disk, name, layout, options, buffer, places: Vec::new(), chunk_bytes, is_uncached: false }
    }

    /// Divides so many bytes of records evenly, since a short last chunk would cost a read like any other.
    pub fn expect(&mut self, bytes: usize) {
        self.chunk_bytes = bytes.div_ceil(bytes.div_ceil(self.options.chunk_bytes));
    }

    pub fn add(&mut self, label: Label, message: &[u8]) -> io::Result<()> {
        let chunk_bytes = self.places.first().map_or(0, |first| self.offset() - first.offset);
        if chunk_bytes as usize >= self.chunk_bytes || self.places.len() >= self.options.chunk_records {
            self.close_chunk();
        }
        if self.buffer.len() >= self.options.write_bytes() {
            self.write_buffer()?;
        }
        let position = (label.position - self.layout.first) as u32;
        self.places.push(Place { position, offset: self.offset() });
        let layout = &mut *self.layout;
        record::write(self.buffer, layout.salt, layout.length.into(), &Stored::Message(label), message);
        layout.end = layout.end.max(label.position + 1);
        layout.records += 1;
        Ok(())
    }

    /// Where the next record goes.
    fn offset(&self) -> u32 {
        self.layout.length + self.buffer.len() as u32
    }

    fn close_chunk(&mut self) {
        let (index_offset, places) = (self.offset(), std::mem::take(&mut self.places));
        let Some(&Place { position: first, offset }) = places.first() else { return };
        let layout = &mut *self.layout;
        layout.chunks.push(Chunk { first, offset, index_offset });
        record::write(self.buffer, layout.salt, layout.length.into(), &Stored::Index(places), &[]);
    }

    /// Writes its whole blocks, and keeps the rest.
    fn write_buffer(&mut self) -> io::Result<()> {
        let (length, rest) = (self.buffer.len(), self.offset() as usize % BLOCK_BYTES);
        let write = if self.is_uncached { Disk::write_uncached } else { Disk::write };
        write(self.disk, &self.name, self.layout.length.into(), &self.buffer[..length - rest])?;
        self.layout.length += (length - rest) as u32;
        self.buffer.copy_within(length - rest.., 0);
        self.buffer.resize(rest, 0);
        Ok(())
    }

    pub fn finish(mut self) -> io::Result<()> {
        if self.places.is_empty() {
            return Ok(());
        }
        self.close_chunk();
        let end = (self.offset() as usize).next_multiple_of(BLOCK_BYTES);
        self.buffer.resize(end - self.layout.length as usize, 0);
        self.write_buffer()
    }
}

/// An intact message in [`Run::bytes`].
#[derive(Clone, Debug)]
pub struct Found {
    pub label: Label,
    pub place: Range<u32>,
}

/// The messages of a range of positions. One that belongs there and is not found is damaged.
pub struct Run {
    pub positions: Range<u64>,
    pub bytes: Bytes,
    pub found: Vec<Found>,
}

impl Run {
    #[inline]
    pub fn find(&self, position: u64) -> Option<&Found> {
        let guess = self.found.get(position.wrapping_sub(self.positions.start) as usize);
        guess.filter(|found| found.label.position == position).or_else(|| {
            let index = self.found.binary_search_by_key(&position, |found| found.label.position).ok()?;
            Some(&self.found[index])
        })
    }

    pub fn message(&self, found: &Found) -> &[u8] {
        &self.bytes[found.place.start as usize..found.place.end as usize]
    }
}

#[inline]
pub fn label_of(record: &Record) -> Option<Label> {
    let ArchivedStored::Message(label) = record.access::<Stored>()? else { return None };
    crate::message::View::parse(record.bytes)?;
    Some(Label { position: label.position.into(), stamp_ms: label.stamp_ms.into(), durable: label.durable })
}

/// Whether what is read will probably be read again, and so is worth the page cache.
#[derive(Clone, Copy, PartialEq)]
pub enum Pass {
    /// The cursor's.
    Last,
    Other,
}

/// Reads from one chunk.
pub struct Reader<'a> {
    disk: &'a dyn Disk,
    name: String,
    extent: &'a Extent,
    /// Read on first use; empty if it is damaged.
    index: Option<Vec<(u64, u32)>>,
    all_records: Option<Bytes>,
    pass: Pass,
}

impl<'a> Reader<'a> {
    pub fn new(disk: &'a dyn Disk, extent: &'a Extent, pass: Pass) -> Self {
        let name = Name::Segment { lane: extent.lane, salt: extent.salt }.to_string();
        Self { disk, name, extent, index: None, all_records: None, pass }
    }

    fn fetch(&self, range: Range<u32>) -> io::Result<Bytes> {
        let start = self.extent.records.start;
        match &self.all_records {
            Some(all) => {
                let place = |offset: u32| all.len().min((offset - start) as usize);
                Ok(all.slice(place(range.start)..place(range.end)))
            }
            None if self.pass == Pass::Last => {
                fetch_once(self.disk, &self.name, range.start.into()..range.end.into())
            }
            None => fetch(self.disk, &self.name, range.start.into()..range.end.into()),
        }
    }

    /// Before many small reads.
    pub fn fetch_all(&mut self) -> io::Result<()> {
        self.all_records = Some(self.fetch(self.extent.records.clone())?);
        Ok(())
    }

    /// Each record's position and offset; nothing if the index is damaged.
    pub fn index(&mut self) -> io::Result<&[(u64, u32)]> {
        if self.index.is_none() {
            let Extent { salt, segment_first, ref records, index_end, .. } = *self.extent;
            let bytes = fetch(self.disk, &self.name, records.end.into()..index_end.into())?;
            let record = Record::at(&bytes, 0, salt, records.end.into());
            let mut index = Vec::new();
            if let Some(ArchivedStored::Index(places)) = record.and_then(|record| record.access::<Stored>()) {
                let position = |place: &ArchivedPlace| segment_first + u64::from(place.position.to_native());
                index.extend(places.iter().map(|place| (position(place), place.offset.to_native())));
            }
            // A write that is tried again has the same salt and offset. A disk that then loses the second try
            // leaves intact records of the first, which may be of other messages.
            let is_sound = index.is_sorted_by(|one, next| one.0 < next.0 && one.1 < next.1)
                && index
                    .iter()
                    .all(|place| self.extent.positions.contains(&place.0) && records.contains(&place.1));
            self.index = Some(if is_sound { index } else { Vec::new() });
        }
        Ok(self.index.as_deref().unwrap_or_default())
    }

    pub fn read_all(&mut self) -> io::Result<Run> {
        self.read(self.extent.positions.start, u32::MAX)
    }

    /// The record at a position, and those that start within `ahead_bytes` after its start.
    pub fn read(&mut self, from: u64, ahead_bytes: u32) -> io::Result<Run> {
        let Extent { mut positions, mut records, salt, .. } = self.extent.clone();
        if from > positions.start || (ahead_bytes as usize) < records.len() {
            let index = self.index()?;
            let rest = &index[index.partition_point(|place| place.0 < from)..];
            if let Some(&(_, start)) = rest.first() {
                let after = rest.get(rest.partition_point(|place| place.1 - start <= ahead_bytes));
                let (end, end_offset) = after.copied().unwrap_or((positions.end, records.end));
                (positions, records) = (from..end, start..end_offset);
            }
        }
        let bytes = self.fetch(records.clone())?;
        let mut expected = positions.clone();
        let found = record::walk(&bytes, salt, records.start.into()).filter_map(|record| {
            let label = label_of(&record).filter(|label| expected.contains(&label.position))?;
            expected.start = label.position + 1;
            let place = (record.place.end - record.bytes.len()) as u32..record.place.end as u32;
            Some(Found { label, place })
        });
        Ok(Run { positions, found: found.collect(), bytes })
    }
}
