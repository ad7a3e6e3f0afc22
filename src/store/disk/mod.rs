//! The one way to the disk: a flat folder of named files.

mod file;
mod memory;

use std::io;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

pub use file::FileDisk;
pub use memory::{Faults, MemoryDisk};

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
    /// Its pages are faulted in before this returns, and released when the mapping is dropped.
    fn map(&self, name: &str, range: Range<u64>) -> io::Result<bytes::Bytes>;

    fn write(&self, name: &str, offset: u64, bytes: &[u8]) -> io::Result<()>;

    fn truncate(&self, name: &str, length: u64) -> io::Result<()>;

    fn sync(&self, name: &str) -> io::Result<()>;

    /// Replaces `to`, if it exists, in one step.
    fn rename(&self, from: &str, to: &str) -> io::Result<()>;

    fn remove(&self, name: &str) -> io::Result<()>;

    fn sync_folder(&self) -> io::Result<()>;

    /// Where the files are, for a driver that writes the journal by itself.
    fn folder(&self) -> Option<&Path>;
}

pub type SharedDisk = Arc<dyn Disk>;
