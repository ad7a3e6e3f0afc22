//! The data folder: its lock, its format version and its parts.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::names::Name;
use super::{Disk, FileDisk, StoreError};

pub const FORMAT: u32 = 1;
const FORMAT_FILE: &str = "format";
const MESSAGES_FOLDER: &str = "messages";

/// Locked for as long as this value lives.
pub struct DataFolder {
    path: PathBuf,
    _lock: File,
}

impl DataFolder {
    /// Opens the folder, and makes it if need be.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, StoreError> {
        let path = path.as_ref();
        make_folder(path).map_err(unusable(path))?;
        let folder = Self::lock(path)?;
        if !path.join(FORMAT_FILE).exists() && !path.join(MESSAGES_FOLDER).exists() {
            folder.write_format().map_err(unusable(path))?;
        }
        folder.check_format()?;
        if folder.topology_path().exists() && !path.join(MESSAGES_FOLDER).exists() {
            return Err(StoreError::NoMessages(path.join(MESSAGES_FOLDER)));
        }
        make_folder(&path.join(MESSAGES_FOLDER)).map_err(unusable(path))?;
        let journals = folder.journal_paths().map_err(unusable(path))?;
        // A new topology would have none of their queues, and so all the messages would be dropped.
        if !journals.is_empty() && !fs::metadata(folder.topology_path()).is_ok_and(|file| file.len() > 0) {
            return Err(StoreError::NoTopology(folder.topology_path()));
        }
        // A killed broker's last write through io_uring can outlive it. It holds its file's lock until it ends.
        journals.iter().try_for_each(|journal| File::open(journal)?.lock()).map_err(unusable(path))?;
        Ok(folder)
    }

    /// Opens a folder that a broker has made, and changes nothing.
    pub fn open_existing(path: impl AsRef<Path>) -> Result<Self, StoreError> {
        let folder = Self::lock(path.as_ref())?;
        folder.check_format()?;
        Ok(folder)
    }

    fn lock(path: &Path) -> Result<Self, StoreError> {
        let lock = File::open(path).map_err(unusable(path))?;
        match lock.try_lock() {
            Ok(()) => Ok(Self { path: path.into(), _lock: lock }),
            Err(TryLockError::WouldBlock) => Err(StoreError::InUse(path.into())),
            Err(TryLockError::Error(cause)) => Err(unusable(path)(cause)),
        }
    }

    fn journal_paths(&self) -> io::Result<Vec<PathBuf>> {
        let mut names = self.disk().list()?;
        names.retain(|name| matches!(Name::parse(name), Some(Name::Journal { .. })));
        Ok(names.iter().map(|name| self.path.join(MESSAGES_FOLDER).join(name)).collect())
    }

    fn write_format(&self) -> io::Result<()> {
        let (disk, draft) = (FileDisk::new(&self.path), "format.new");
        disk.create(draft)?;
        disk.write(draft, 0, format!("{FORMAT}\n").as_bytes())?;
        disk.sync(draft)?;
        disk.rename(draft, FORMAT_FILE)?;
        disk.sync_folder()
    }

    fn check_format(&self) -> Result<(), StoreError> {
        let text = match fs::read(self.path.join(FORMAT_FILE)) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => Vec::new(),
            result => result.map_err(unusable(&self.path))?,
        };
        match String::from_utf8_lossy(&text).trim().parse() {
            Ok(FORMAT) => Ok(()),
            Ok(found) if found > FORMAT => {
                Err(StoreError::NewerFormat { path: self.path.clone(), found, known: FORMAT })
            }
            _ => Err(StoreError::NotOurs(self.path.clone())),
        }
    }

    pub fn topology_path(&self) -> PathBuf {
        self.path.join("topology.redb")
    }

    pub fn disk(&self) -> Arc<dyn Disk> {
        Arc::new(FileDisk::new(self.path.join(MESSAGES_FOLDER)))
    }
}

fn unusable(path: &Path) -> impl Fn(io::Error) -> StoreError {
    move |cause| StoreError::Folder { path: path.into(), cause }
}

/// Makes what is missing of the path, for the owner only, so that a power cut cannot undo it.
fn make_folder(path: &Path) -> io::Result<()> {
    let path = std::path::absolute(path)?;
    let missing = path.ancestors().take_while(|ancestor| !ancestor.exists()).count();
    DirBuilder::new().recursive(true).mode(0o700).create(&path)?;
    path.ancestors().skip(1).take(missing).try_for_each(|parent| File::open(parent)?.sync_all())
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[test]
    fn a_new_folder_is_private_and_has_one_user_at_a_time() {
        let parent = tempfile::tempdir().unwrap();
        let path = parent.path().join("a/b");
        let folder = DataFolder::open(&path).unwrap();
        for part in ["", FORMAT_FILE, MESSAGES_FOLDER] {
            assert_eq!(fs::metadata(path.join(part)).unwrap().permissions().mode() & 0o077, 0);
        }
        assert!(matches!(DataFolder::open(&path), Err(StoreError::InUse(_))));
        drop(folder);
        DataFolder::open_existing(&path).unwrap();
    }

    #[test]
    fn a_newer_format_is_refused_untouched() {
        let path = tempfile::tempdir().unwrap();
        fs::write(path.path().join(FORMAT_FILE), "2\r\n").unwrap();
        assert!(matches!(DataFolder::open(&path), Err(StoreError::NewerFormat { found: 2, .. })));
        assert_eq!(fs::read_dir(&path).unwrap().count(), 1);
    }
}
