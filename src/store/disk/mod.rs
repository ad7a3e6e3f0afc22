//! The one way to the disk: a flat folder of named files.

mod direct;
mod file;
mod memory;
mod recycled;

use std::io;
use std::ops::Range;
use std::path::Path;

pub use file::FileDisk;
pub use memory::{Faults, MemoryDisk};
pub use recycled::drop_spare_buffers;

/// Each synced write is padded to this, so that a torn one cannot touch what was synced before.
pub const BLOCK_BYTES: usize = 4096;

/// Every call blocks. A crash may undo any part of what was not synced: a file's bytes and length until
/// [`Disk::sync`], and the making, renaming and removal of names until [`Disk::sync_folder`].
pub trait Disk: Send + Sync {
    /// The names of all files.
    fn list(&self) -> io::Result<Vec<String>>;

    fn length(&self, name: &str) -> io::Result<u64>;

    /// Makes an empty file, or empties an existing one.
    fn create(&self, name: &str) -> io::Result<()>;

    /// Fills `buffer`, or fails.
    fn read(&self, name: &str, offset: u64, buffer: &mut [u8]) -> io::Result<()>;

    /// Maps a range that the file has, and that nobody will write or cut off while it is mapped.
    /// Its pages are read before this returns, and never again. They are released when the mapping is dropped.
    fn map(&self, name: &str, range: Range<u64>) -> io::Result<bytes::Bytes>;

    /// Reads a range past the page cache. `None` if it is cached already, or for any failure.
    fn read_uncached(&self, _name: &str, _range: Range<u64>) -> Option<bytes::Bytes> {
        None
    }

    fn write(&self, name: &str, offset: u64, bytes: &[u8]) -> io::Result<()>;

    /// As [`Disk::write`], but past the page cache if it can. The address, offset and length are whole blocks.
    fn write_uncached(&self, name: &str, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.write(name, offset, bytes)
    }

    /// Takes up room for a file of that length.
    fn allocate(&self, name: &str, length: u64) -> io::Result<()>;

    fn truncate(&self, name: &str, length: u64) -> io::Result<()>;

    /// To hear of every failed write, call it on the thread that wrote, before writing to another file.
    fn sync(&self, name: &str) -> io::Result<()>;

    /// Replaces `to`, if it exists, in one step.
    fn rename(&self, from: &str, to: &str) -> io::Result<()>;

    /// Gives a file a second name.
    fn link(&self, from: &str, to: &str) -> io::Result<()>;

    fn remove(&self, name: &str) -> io::Result<()>;

    fn sync_folder(&self) -> io::Result<()>;

    /// A number that no client can guess, for salts and names. It is here so that a simulation can seed it.
    fn random(&self) -> u64;

    /// Where the files are, for a driver that writes the journal by itself.
    fn folder(&self) -> Option<&Path>;
}

/// Whether the call lacked room, descriptors or memory, so that the same work may be done again later.
pub fn is_shortage(error: &io::Error) -> bool {
    use io::ErrorKind::{OutOfMemory, QuotaExceeded, StorageFull};
    matches!(error.kind(), StorageFull | QuotaExceeded | OutOfMemory)
        || matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE))
}

/// The file system has no direct I/O, none of this alignment, or none that can be polled, which glommio asks
/// for wherever the device has it.
pub fn is_direct_refused(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::InvalidInput | io::ErrorKind::Unsupported)
}

/// Takes one kind of error for success.
pub fn allow(kind: io::ErrorKind, result: io::Result<()>) -> io::Result<()> {
    result.or_else(|error| if error.kind() == kind { Ok(()) } else { Err(error) })
}

/// Reads a range of a file that may be damaged: what is unreadable comes back as zeros, and what is
/// past its end not at all.
pub fn fetch(disk: &dyn Disk, name: &str, range: Range<u64>) -> io::Result<bytes::Bytes> {
    fetch_counting(disk, name, range, &mut 0)
}

/// As [`fetch`], for bytes that nobody is likely to read again, and so are not worth caching.
pub fn fetch_once(disk: &dyn Disk, name: &str, range: Range<u64>) -> io::Result<bytes::Bytes> {
    disk.read_uncached(name, range.clone()).map_or_else(|| fetch(disk, name, range), Ok)
}

fn fetch_whole(disk: &dyn Disk, name: &str, range: Range<u64>) -> io::Result<bytes::Bytes> {
    /// Below this, a copy costs less than a mapping.
    const MAP_FROM_BYTES: u64 = 128 << 10;
    let length = range.end.saturating_sub(range.start);
    if length >= MAP_FROM_BYTES {
        return disk.map(name, range);
    }
    let mut bytes = vec![0; length as usize];
    disk.read(name, range.start, &mut bytes).map(|()| bytes.into())
}

/// As [`fetch`], and counts the blocks that the file has but the disk cannot read.
pub fn fetch_counting(
    disk: &dyn Disk,
    name: &str,
    range: Range<u64>,
    unreadable: &mut u64,
) -> io::Result<bytes::Bytes> {
    let is_unreadable = |error: &io::Error| matches!(error.raw_os_error(), Some(libc::EIO | libc::EBADMSG));
    let is_damage = |error: &io::Error| {
        is_unreadable(error) || matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::UnexpectedEof)
    };
    let mut whole = fetch_whole(disk, name, range.clone());
    // A disk that is only away for a moment must cost no message.
    for pause_ms in [10, 100, 1000, 4000] {
        let Some(error) = whole.as_ref().err().filter(|error| is_unreadable(error)) else { break };
        tracing::warn!(%error, file = name, "cannot read; will try again");
        std::thread::sleep(std::time::Duration::from_millis(pause_ms));
        whole = fetch_whole(disk, name, range.clone());
    }
    if !whole.as_ref().is_err_and(is_damage) {
        return whole;
    }
    let end = match disk.length(name) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => 0,
        length => length?.min(range.end),
    };
    let mut bytes = vec![0; end.saturating_sub(range.start) as usize];
    let mut offset = range.start;
    while offset < end {
        let next = (offset + 1).next_multiple_of(BLOCK_BYTES as u64).min(end);
        let block = &mut bytes[(offset - range.start) as usize..(next - range.start) as usize];
        match disk.read(name, offset, block) {
            Err(error) if is_damage(&error) => {
                block.fill(0);
                *unreadable += 1;
            }
            result => result?,
        }
        offset = next;
    }
    Ok(bytes.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_refusal_of_direct_io_gives_it_up() {
        for (code, gives_up) in [(libc::EINVAL, true), (libc::EOPNOTSUPP, true), (libc::EIO, false)] {
            assert_eq!(is_direct_refused(&io::Error::from_raw_os_error(code)), gives_up);
        }
    }

    #[test]
    fn a_failed_read_is_tried_again_and_in_the_end_costs_only_its_block() {
        let disk = MemoryDisk::new(1);
        disk.create("file").and_then(|()| disk.write("file", 0, &[7; 2 * BLOCK_BYTES])).unwrap();
        for (failing_reads, lost_blocks) in [(2, 0), (6, 1)] {
            disk.set_faults(Faults { failing_reads, ..Faults::default() });
            let mut unreadable = 0;
            let bytes = fetch_counting(&disk, "file", 0..2 * BLOCK_BYTES as u64, &mut unreadable).unwrap();
            let (lost, kept) = bytes.split_at(lost_blocks * BLOCK_BYTES);
            assert!(lost.iter().all(|&byte| byte == 0) && kept.iter().all(|&byte| byte == 7));
            assert_eq!(unreadable, lost_blocks as u64);
        }
    }
}
