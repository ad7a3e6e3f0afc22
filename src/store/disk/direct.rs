//! Reads and writes that pass by the page cache, whose fresh pages cost more processor time than a fast disk does.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use bytes::Bytes;
use memmap2::MmapOptions;
use rustix::fs::{OFlags, fcntl_setfl};

use super::BLOCK_BYTES;
use super::recycled::Recycled;

pub fn write(file: &File, offset: u64, bytes: &[u8]) -> io::Result<()> {
    fcntl_setfl(file, OFlags::DIRECT)?;
    let written = file.write_all_at(bytes, offset);
    fcntl_setfl(file, OFlags::empty())?;
    written
}

/// The range need not be aligned, but the file must have all the blocks that it touches.
pub fn read(file: &File, range: Range<u64>) -> io::Result<Bytes> {
    let lead = range.start as usize % BLOCK_BYTES;
    let end = lead + range.end.saturating_sub(range.start) as usize;
    let blocks_end = end.next_multiple_of(BLOCK_BYTES);
    let mut buffer = Recycled::take(blocks_end)?;
    fcntl_setfl(file, OFlags::DIRECT)?;
    file.read_exact_at(&mut buffer.memory()[..blocks_end], range.start - lead as u64)?;
    Ok(Bytes::from_owner(buffer).slice(lead..end))
}

/// Whether the page cache has the byte at this offset.
pub fn is_cached(file: &File, offset: u64) -> io::Result<bool> {
    let page_start = offset - offset % rustix::param::page_size() as u64;
    let page = MmapOptions::new().offset(page_start).len(1).map_raw_read_only(file)?;
    let mut state = 0;
    // SAFETY: the address is that of a page which stays mapped, and the call writes one byte for one page.
    let result = unsafe { libc::mincore(page.as_mut_ptr().cast(), 1, &raw mut state) };
    if result == 0 { Ok(state & 1 == 1) } else { Err(io::Error::last_os_error()) }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::disk::{Disk, FileDisk, fetch_once};

    #[test]
    fn any_range_of_what_was_written_past_the_cache_reads_back() {
        let (folder, mut random) = (tempfile::tempdir().unwrap(), fastrand::Rng::with_seed(1));
        let (disk, length) = (FileDisk::new(folder.path()), 64 * BLOCK_BYTES);
        let mut written = Recycled::take(length).unwrap();
        random.fill(written.memory());
        disk.create("file").and_then(|()| disk.write_uncached("file", 0, written.as_ref())).unwrap();
        for _ in 0..200 {
            let start = random.usize(..length);
            let end = random.usize(start..=length);
            let bytes = fetch_once(&disk, "file", start as u64..end as u64).unwrap();
            assert!(bytes == written.as_ref()[start..end]);
        }
        let cut_off = fetch_once(&disk, "file", 10..2 * length as u64).unwrap();
        assert!(cut_off == written.as_ref()[10..]);
    }

    #[test]
    fn a_refused_write_goes_through_the_cache_and_is_read_from_there() {
        let folder = tempfile::tempdir().unwrap();
        let disk = FileDisk::new(folder.path());
        disk.create("file").and_then(|()| disk.write_uncached("file", 1, b"unaligned")).unwrap();
        assert_eq!(disk.read_uncached("file", 1..10), None);
        assert_eq!(fetch_once(&disk, "file", 1..10).unwrap(), b"unaligned"[..]);
    }
}
