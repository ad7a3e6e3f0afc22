//! The real disk. A thread keeps one file open at most, so any number of queues need a handful of descriptors.

use std::cell::RefCell;
use std::fs::{self, File, OpenOptions};
use std::io;
use std::ops::Range;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use bytes::Bytes;
use memmap2::{Advice, MmapOptions};

use super::{Disk, direct, is_direct_refused};

thread_local! {
    /// The file that this thread has written and not yet synced. `fsync` promises to report a failed write-back
    /// only to a descriptor that has been open since the write.
    static UNSYNCED: RefCell<Option<(PathBuf, File)>> = const { RefCell::new(None) };
}

pub struct FileDisk {
    folder: PathBuf,
}

impl FileDisk {
    /// The folder must exist.
    pub fn new(folder: impl Into<PathBuf>) -> Self {
        Self { folder: folder.into() }
    }

    fn open_to_write(&self, name: &str) -> io::Result<File> {
        self.take_unsynced(name)
            .map_or_else(|| OpenOptions::new().write(true).open(self.folder.join(name)), Ok)
    }

    fn write_with(&self, name: &str, write: impl FnOnce(&File) -> io::Result<()>) -> io::Result<()> {
        let file = self.open_to_write(name)?;
        write(&file)?;
        UNSYNCED.set(Some((self.folder.join(name), file)));
        Ok(())
    }

    fn take_unsynced(&self, name: &str) -> Option<File> {
        let path = self.folder.join(name);
        UNSYNCED.with_borrow_mut(|held| held.take_if(|(written, _)| *written == path)).map(|(_, file)| file)
    }
}

impl Disk for FileDisk {
    fn list(&self) -> io::Result<Vec<String>> {
        fs::read_dir(&self.folder)?
            .map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()))
            .collect()
    }

    fn length(&self, name: &str) -> io::Result<u64> {
        Ok(fs::metadata(self.folder.join(name))?.len())
    }

    fn create(&self, name: &str) -> io::Result<()> {
        self.take_unsynced(name);
        OpenOptions::new()
            .write(true)
            .create(true)
            .truncate(true)
            .mode(0o600)
            .open(self.folder.join(name))?;
        Ok(())
    }

    fn read(&self, name: &str, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        File::open(self.folder.join(name))?.read_exact_at(buffer, offset)
    }

    fn map(&self, name: &str, range: Range<u64>) -> io::Result<Bytes> {
        let file = File::open(self.folder.join(name))?;
        if file.metadata()?.len() < range.end {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        let length = (range.end - range.start) as usize;
        // SAFETY: the folder is locked and for its owner only, and the store neither rewrites nor cuts
        // off the records that it maps. Removing or replacing a name leaves a mapping's bytes as they are.
        let map = unsafe { MmapOptions::new().offset(range.start).len(length).map(&file)? };
        // The kernel then reads on past the range, in large pages.
        map.advise(Advice::Sequential)?;
        // A page that the kernel could drop would be read again on the shard: unchecked, and with SIGBUS for an error.
        if map.lock().is_ok() {
            return Ok(Bytes::from_owner(map));
        }
        // Either we may lock no more, or a page is unreadable, and then this says why.
        let mut copy = vec![0; length];
        file.read_exact_at(&mut copy, range.start).map(|()| copy.into())
    }

    fn read_uncached(&self, name: &str, range: Range<u64>) -> Option<Bytes> {
        let file = File::open(self.folder.join(name)).ok()?;
        let is_cached = direct::is_cached(&file, range.start.midpoint(range.end)).ok()?;
        if is_cached { None } else { direct::read(&file, range).ok() }
    }

    fn write(&self, name: &str, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.write_with(name, |file| file.write_all_at(bytes, offset))
    }

    fn write_uncached(&self, name: &str, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.write_with(name, |file| match direct::write(file, offset, bytes) {
            Err(error) if is_direct_refused(&error) => file.write_all_at(bytes, offset),
            result => result,
        })
    }

    fn allocate(&self, name: &str, length: u64) -> io::Result<()> {
        Ok(rustix::fs::fallocate(self.open_to_write(name)?, rustix::fs::FallocateFlags::empty(), 0, length)?)
    }

    fn truncate(&self, name: &str, length: u64) -> io::Result<()> {
        self.open_to_write(name)?.set_len(length)
    }

    fn sync(&self, name: &str) -> io::Result<()> {
        self.open_to_write(name)?.sync_data()
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        fs::rename(self.folder.join(from), self.folder.join(to))
    }

    fn link(&self, from: &str, to: &str) -> io::Result<()> {
        fs::hard_link(self.folder.join(from), self.folder.join(to))
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        self.take_unsynced(name);
        fs::remove_file(self.folder.join(name))
    }

    fn sync_folder(&self) -> io::Result<()> {
        File::open(&self.folder)?.sync_all()
    }

    fn random(&self) -> u64 {
        getrandom::u64().expect("the kernel gives random numbers")
    }

    fn folder(&self) -> Option<&Path> {
        Some(&self.folder)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_mapped_is_locked_or_else_a_copy() {
        let folder = tempfile::tempdir().unwrap();
        let (disk, path) = (FileDisk::new(folder.path()), folder.path().join("file"));
        fs::write(&path, [7; 20_000]).unwrap();
        let bytes = disk.map("file", 5000..20_000).unwrap();
        let maps = fs::read_to_string("/proc/self/smaps").unwrap();
        let mut own = maps.lines().skip_while(|line| !line.ends_with(path.to_str().unwrap()));
        assert!(own.find(|line| line.starts_with("VmFlags:")).is_none_or(|flags| flags.contains(" lo")));
        assert_eq!(bytes, [7; 15_000][..]);
    }

    #[test]
    fn a_file_stays_open_from_its_write_until_its_sync_or_removal() {
        let folder = tempfile::tempdir().unwrap();
        let (disk, is_open) = (FileDisk::new(folder.path()), || UNSYNCED.with_borrow(Option::is_some));
        disk.create("file").unwrap();
        for end in [FileDisk::sync, FileDisk::remove] {
            disk.write("file", 0, b"x").unwrap();
            assert!(is_open());
            end(&disk, "file").unwrap();
            assert!(!is_open());
        }
    }
}
