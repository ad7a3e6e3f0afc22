//! A record: our header, one rkyv archive and, for a message, its flat bytes.
//!
//! The header is four little-endian `u32`s: the checksum of all that follows it, a guard whose low byte is
//! fixed, and the lengths of the archive and of the bytes. Guard and checksum depend on a secret
//! salt and on the record's offset, so neither stale bytes nor a message's body can pass for a record.

use std::ops::Range;

use rkyv::api::high::{HighDeserializer, HighSerializer, HighValidator};
use rkyv::bytecheck::CheckBytes;
use rkyv::rancor::{Failure, Panic, ResultExt};
use rkyv::ser::allocator::ArenaHandle;
use rkyv::util::AlignedVec;
use rkyv::{Archive, Deserialize, Serialize};

use super::disk::BLOCK_BYTES;

pub const HEADER_BYTES: usize = 16;
/// Keeps zeros from passing for a guard. It stays when the folder's format rises, or no old record would be read.
const GUARD_BYTE: u32 = 1;

/// Direct I/O can write it from where it lies.
pub type Buffer = AlignedVec<BLOCK_BYTES>;

/// The guard, and the checksum's starting value.
#[inline]
fn seal_of(salt: u64, offset: u64) -> (u32, u32) {
    let mixed = (salt ^ offset).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let mixed = (mixed ^ (mixed >> 32)).wrapping_mul(0xd6e8_feb8_6659_fd93);
    (((mixed >> 32) as u32 & !0xff) | GUARD_BYTE, mixed as u32)
}

#[inline]
fn checksum(initial: u32, bytes: &[u8]) -> u32 {
    let mut hasher = crc32fast::Hasher::new_with_initial(initial);
    hasher.update(bytes);
    hasher.finalize()
}

/// Appends a record to `out`, whose first byte has the offset `base`.
#[inline]
pub fn write<T>(out: &mut Buffer, salt: u64, base: u64, value: &T, bytes: &[u8])
where
    T: for<'a, 'b> Serialize<HighSerializer<&'b mut Buffer, ArenaHandle<'a>, Panic>>,
{
    let start = out.len();
    out.extend_from_slice(&[0; HEADER_BYTES]);
    rkyv::api::high::to_bytes_in::<_, Panic>(value, &mut *out).always_ok();
    let archive_end = out.len();
    out.extend_from_slice(bytes);
    let (guard, initial) = seal_of(salt, base + start as u64);
    let (archive_bytes, tail_bytes) = (archive_end - start - HEADER_BYTES, out.len() - archive_end);
    let record = &mut out[start..];
    record[4..8].copy_from_slice(&guard.to_le_bytes());
    record[8..12].copy_from_slice(&(archive_bytes as u32).to_le_bytes());
    record[12..16].copy_from_slice(&(tail_bytes as u32).to_le_bytes());
    let sum = checksum(initial, &record[4..]);
    record[..4].copy_from_slice(&sum.to_le_bytes());
}

pub struct Record<'a> {
    archive: &'a [u8],
    pub bytes: &'a [u8],
    /// Where it is in the buffer that it was read from.
    pub place: Range<usize>,
}

impl<'a> Record<'a> {
    /// The intact record at `start` of `buffer`, whose first byte has the offset `base`.
    #[inline]
    pub fn at(buffer: &'a [u8], start: usize, salt: u64, base: u64) -> Option<Self> {
        let (record, sum, initial) = Self::guarded(buffer, start, salt, base)?;
        (checksum(initial, &buffer[start + 4..record.place.end]) == sum).then_some(record)
    }

    /// The same without the checksum, only to say what a damaged record probably was.
    pub fn unverified(buffer: &'a [u8], start: usize, salt: u64, base: u64) -> Option<Self> {
        Some(Self::guarded(buffer, start, salt, base)?.0)
    }

    #[inline]
    fn guarded(buffer: &'a [u8], start: usize, salt: u64, base: u64) -> Option<(Self, u32, u32)> {
        let (header, rest) = buffer.get(start..)?.split_first_chunk::<HEADER_BYTES>()?;
        let word = |index: usize| u32::from_le_bytes(header.as_chunks().0[index]);
        let (guard, initial) = seal_of(salt, base + start as u64);
        if word(1) != guard {
            return None;
        }
        let (archive, rest) = rest.split_at_checked(word(2) as usize)?;
        let bytes = rest.get(..word(3) as usize)?;
        let place = start..start + HEADER_BYTES + archive.len() + bytes.len();
        Some((Self { archive, bytes, place }, word(0), initial))
    }

    /// The archive, validated and read in place.
    #[inline]
    pub fn access<T: Archive>(&self) -> Option<&'a T::Archived>
    where
        T::Archived: for<'v> CheckBytes<rkyv::api::low::LowValidator<'v, Failure>>,
    {
        rkyv::api::low::access::<T::Archived, Failure>(self.archive).ok()
    }

    pub fn decode<T: Archive>(&self) -> Option<T>
    where
        T::Archived:
            for<'v> CheckBytes<HighValidator<'v, Failure>> + Deserialize<T, HighDeserializer<Failure>>,
    {
        rkyv::from_bytes::<T, Failure>(self.archive).ok()
    }
}

/// Every intact record of a buffer. After damage, it goes on with the next one.
pub fn walk(buffer: &[u8], salt: u64, base: u64) -> impl Iterator<Item = Record<'_>> {
    let mut next = 0;
    std::iter::from_fn(move || {
        let record = (next..buffer.len()).find_map(|start| Record::at(buffer, start, salt, base))?;
        next = record.place.end;
        Some(record)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn three_records() -> Vec<u8> {
        let mut out = Buffer::new();
        (0..3_u64).for_each(|number| write(&mut out, 7, 100, &number, b"body"));
        out.to_vec()
    }

    fn numbers(buffer: &[u8], salt: u64, base: u64) -> Vec<u64> {
        walk(buffer, salt, base).map(|record| record.decode().unwrap()).collect()
    }

    #[test]
    fn a_flipped_bit_costs_its_own_record_only() {
        let whole = three_records();
        for bit in 0..whole.len() * 8 {
            let mut damaged = whole.clone();
            damaged[bit / 8] ^= 1 << (bit % 8);
            let hit = (bit / 8 / (whole.len() / 3)) as u64;
            assert_eq!(numbers(&damaged, 7, 100), (0..3).filter(|&number| number != hit).collect::<Vec<_>>());
        }
    }

    #[test]
    fn a_record_is_valid_only_with_its_salt_and_at_its_offset() {
        let whole = three_records();
        assert_eq!(numbers(&whole, 7, 100), [0, 1, 2]);
        assert_eq!(numbers(&whole, 8, 100), [0; 0]);
        assert_eq!(numbers(&whole, 7, 101), [0; 0]);
    }
}
