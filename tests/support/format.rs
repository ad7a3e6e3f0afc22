//! Format 1 of the store's files, as `docs/storage.md` describes it and without the store's own code.

use std::ops::Range;

const HEADER_BYTES: usize = 16;
const BLOCK_BYTES: usize = 4096;
/// An archive ends with its root. That of a fact is a queue, a lane, a tag, and three words.
const FACT_BYTES: usize = 37;
const SUMMARY_BYTES: usize = 88;
const LABEL_BYTES: usize = 18;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    GroupHeader,
    Message,
    SameMessage,
    Settled,
    SegmentWithRange,
    SegmentWithBitmap,
    End,
    Removed,
    StoredMessage,
    Index,
    Stop,
}

#[derive(Clone, Debug)]
pub struct Record {
    pub kind: Kind,
    /// The queue's id and the lane's number.
    pub lane: Option<(u64, u32)>,
    /// These two are places in the file.
    pub archive: Range<usize>,
    pub message: Range<usize>,
    salt: u64,
    offset: usize,
}

fn number<const BYTES: usize>(bytes: &[u8], start: usize) -> u64 {
    bytes[start..start + BYTES].iter().rev().fold(0, |number, &byte| number << 8 | u64::from(byte))
}

impl Record {
    /// `origin` is the place in the file from which the record's offset counts.
    fn at(file: &[u8], start: usize, origin: usize, salt: u64, kind: Kind) -> Option<Self> {
        let header = file.get(start..start + HEADER_BYTES)?;
        let archive = start + HEADER_BYTES..start + HEADER_BYTES + number::<4>(header, 8) as usize;
        let message = archive.end..archive.end + number::<4>(header, 12) as usize;
        let record = Self { kind, lane: None, archive, message, salt, offset: start - origin };
        (record.message.end <= file.len() && header[..8] == record.seal_of(file)).then_some(record)
    }

    /// The checksum and the guard.
    fn seal_of(&self, file: &[u8]) -> [u8; 8] {
        let mixed = (self.salt ^ self.offset as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let mixed = (mixed ^ (mixed >> 32)).wrapping_mul(0xd6e8_feb8_6659_fd93);
        let guard = (mixed >> 32) as u32 & !0xff | 1;
        let mut checksum = crc32fast::Hasher::new_with_initial(mixed as u32);
        checksum.update(&guard.to_le_bytes());
        checksum.update(&file[self.archive.start - 8..self.message.end]);
        (u64::from(guard) << 32 | u64::from(checksum.finalize())).to_le_bytes()
    }

    /// Makes it pass for intact after a change.
    pub fn seal(&self, file: &mut [u8]) {
        let seal = self.seal_of(file);
        file[self.archive.start - HEADER_BYTES..][..8].copy_from_slice(&seal);
    }
}

/// The records of an undamaged file in `messages`.
pub fn records(name: &str, file: &[u8]) -> Vec<Record> {
    let Some((stem, ending)) = name.split_once('.') else { return Vec::new() };
    let numbers: Vec<u64> = stem.split('-').map(|part| part.parse().unwrap()).collect();
    match (ending, &numbers[..]) {
        ("journal", &[_, _, _, salt]) => {
            (0..file.len()).step_by(BLOCK_BYTES).flat_map(|start| group(file, start, salt)).collect()
        }
        ("segment", &[queue, lane, salt]) => segment(file, (queue, lane as u32), salt),
        ("stop", [_, _]) => vec![Record::at(file, 0, 0, 0, Kind::Stop).unwrap()],
        ("generation", [_, _]) => Vec::new(),
        _ => panic!("{name} is no file of format 1"),
    }
}

fn group(file: &[u8], start: usize, file_salt: u64) -> Vec<Record> {
    let Some(header) = Record::at(file, start, 0, file_salt, Kind::GroupHeader) else { return Vec::new() };
    let [length, salt] = [24, 32].map(|field| number::<8>(file, header.archive.start + field));
    let (mut next, mut records) = (header.message.end, vec![header]);
    while next < start + length as usize {
        let record = Record::at(file, next, start, salt, Kind::Message).unwrap();
        let root = record.archive.end - FACT_BYTES;
        let kind = match file[root + 12] {
            0 => Kind::Message,
            1 => Kind::SameMessage,
            2 => Kind::Settled,
            3 if number::<4>(file, root - SUMMARY_BYTES + 76) == 0 => Kind::SegmentWithRange,
            3 => Kind::SegmentWithBitmap,
            4 => Kind::End,
            5 => Kind::Removed,
            tag => panic!("{tag} is no fact of format 1"),
        };
        next = record.message.end;
        let lane = Some((number::<8>(file, root), number::<4>(file, root + 8) as u32));
        records.push(Record { kind, lane, ..record });
    }
    records
}

fn segment(file: &[u8], lane: (u64, u32), salt: u64) -> Vec<Record> {
    let (mut next, mut records) = (0, Vec::new());
    while next < file.len() {
        let Some(record) = Record::at(file, next, 0, salt, Kind::Index) else {
            next = (next + 1).next_multiple_of(BLOCK_BYTES);
            continue;
        };
        let kind = [Kind::StoredMessage, Kind::Index][usize::from(file[record.archive.end - LABEL_BYTES])];
        next = record.message.end;
        records.push(Record { kind, lane: Some(lane), ..record });
    }
    records
}
