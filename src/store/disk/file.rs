//! The real disk. A file is open only during a call, so any number of queues need a handful of descriptors.

use std::fs::{self, File, OpenOptions};
use std::io;
use std::ops::Range;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use bytes::Bytes;
use memmap2::{Advice, MmapOptions};

use super::Disk;

pub struct FileDisk {
    folder: PathBuf,
}

impl FileDisk {
    /// The folder must exist.
    pub fn new(folder: impl Into<PathBuf>) -> Self {
        Self { folder: folder.into() }
    }

    fn open_to_write(&self, name: &str) -> io::Result<File> {
        OpenOptions::new().write(true).open(self.folder.join(name))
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
        // A read error is an error code here. Only a page that is reclaimed and then fails again is a SIGBUS.
        map.advise(Advice::PopulateRead)?;
        Ok(Bytes::from_owner(map))
    }

    fn write(&self, name: &str, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.open_to_write(name)?.write_all_at(bytes, offset)
    }

    fn evict(&self, name: &str) {
        if let Ok(file) = File::open(self.folder.join(name)) {
            rustix::fs::fadvise(file, 0, None, rustix::fs::Advice::DontNeed).ok();
        }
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
