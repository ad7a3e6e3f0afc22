//! The data folder: its owner, its lock, its format version and its parts.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::{Access, access};

use super::disk::allow;
use super::names::{Name, RESERVE};
use super::{Disk, FileDisk, StoreError, is_shortage};

pub const FORMAT: u32 = 1;
const FORMAT_FILE: &str = "format";
const MESSAGES_FOLDER: &str = "messages";
const TOPOLOGY_FILE: &str = "topology.redb";
const DIGEST_FILE: &str = "definitions.sha256";
const ROOT: u32 = 0;

/// Locked for as long as this value lives.
pub struct DataFolder {
    path: PathBuf,
    _lock: File,
}

impl DataFolder {
    /// Opens the folder, and makes it if need be.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, StoreError> {
        let path = path.as_ref();
        check_owner(path)?;
        make_folder(path).map_err(unusable(path))?;
        let folder = Self::lock(path)?;
        if !path.join(FORMAT_FILE).exists() && !path.join(MESSAGES_FOLDER).exists() {
            folder.replace(FORMAT_FILE, &format!("{FORMAT}\n"))?;
        }
        folder.check_format()?;
        if folder.topology_path().exists() {
            folder.check_messages()?;
        }
        let messages = path.join(MESSAGES_FOLDER);
        make_folder(&messages).map_err(failed(&messages))?;
        let journals = folder.journal_paths().map_err(failed(&messages))?;
        if !fs::metadata(folder.topology_path()).is_ok_and(|file| file.len() > 0) {
            // A new topology would have none of their queues, and so all the messages would be dropped.
            if !journals.is_empty() {
                return Err(StoreError::NoTopology(folder.topology_path()));
            }
            // Nor would it have the definitions.
            if path.join(DIGEST_FILE).exists() {
                folder.set_definitions_digest("")?;
            }
        }
        // A killed broker's last write through io_uring can outlive it. It holds its file's lock until it ends.
        for journal in &journals {
            File::open(journal).and_then(|file| file.lock()).map_err(failed(journal))?;
        }
        Ok(folder)
    }

    /// Opens a folder that a broker has made, and changes nothing.
    pub fn open_existing(path: impl AsRef<Path>) -> Result<Self, StoreError> {
        let folder = Self::lock(path.as_ref())?;
        folder.check_format()?;
        folder.check_messages()?;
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

    /// A crash leaves the old text or the new.
    fn replace(&self, name: &str, text: &str) -> Result<(), StoreError> {
        let (disk, draft) = (FileDisk::new(&self.path), &format!("{name}.new"));
        let write = || {
            disk.create(draft)?;
            disk.write(draft, 0, text.as_bytes())?;
            disk.sync(draft)?;
            disk.rename(draft, name)?;
            disk.sync_folder()
        };
        write().map_err(failed(&self.path.join(name)))
    }

    /// Empty if there is no such file.
    fn read(&self, name: &str) -> Result<String, StoreError> {
        let path = self.path.join(name);
        match fs::read(&path) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(String::new()),
            result => Ok(String::from_utf8_lossy(&result.map_err(failed(&path))?).trim().into()),
        }
    }

    fn check_messages(&self) -> Result<(), StoreError> {
        let path = self.path.join(MESSAGES_FOLDER);
        match fs::read_dir(&path) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => Err(StoreError::NoMessages(path)),
            result => result.map(drop).map_err(failed(&path)),
        }
    }

    fn check_format(&self) -> Result<(), StoreError> {
        match self.read(FORMAT_FILE)?.parse() {
            Ok(FORMAT) => Ok(()),
            Ok(found) if found > FORMAT => {
                Err(StoreError::NewerFormat { path: self.path.clone(), found, known: FORMAT })
            }
            _ => Err(StoreError::NotOurs(self.path.clone())),
        }
    }

    pub fn topology_path(&self) -> PathBuf {
        self.path.join(TOPOLOGY_FILE)
    }

    /// Of the definitions that a start last imported. Empty if none has.
    pub fn definitions_digest(&self) -> Result<String, StoreError> {
        self.read(DIGEST_FILE)
    }

    /// A full disk must not stop the start. The old digest then goes, or it could skip a later import.
    pub fn set_definitions_digest(&self, digest: &str) -> Result<(), StoreError> {
        match self.replace(DIGEST_FILE, &format!("{digest}\n")) {
            Err(StoreError::File { path, cause }) if is_shortage(&cause) => {
                tracing::warn!(%cause, "cannot note the definitions as imported; the next start imports them again");
                let disk = FileDisk::new(&self.path);
                let removed = allow(io::ErrorKind::NotFound, disk.remove(DIGEST_FILE));
                removed.and_then(|()| disk.sync_folder()).map_err(failed(&path))
            }
            result => result,
        }
    }

    pub fn disk(&self) -> Arc<dyn Disk> {
        Arc::new(FileDisk::new(self.path.join(MESSAGES_FOLDER)))
    }
}

fn unusable(path: &Path) -> impl Fn(io::Error) -> StoreError {
    move |cause| StoreError::Folder { path: path.into(), cause }
}

fn failed(path: &Path) -> impl Fn(io::Error) -> StoreError {
    move |cause| StoreError::File { path: path.into(), cause }
}

/// Our files are private, so those that we made among another user's would break that user's next start.
fn check_owner(folder: &Path) -> Result<(), StoreError> {
    let user = rustix::process::geteuid().as_raw();
    // Either folder may be a volume's root, with things in it that are not ours.
    let parts = [FORMAT_FILE, TOPOLOGY_FILE, DIGEST_FILE, MESSAGES_FOLDER].map(|name| folder.join(name));
    let messages = fs::read_dir(folder.join(MESSAGES_FOLDER)).into_iter().flatten().flatten();
    let is_ours = |name: &str| name == RESERVE || Name::parse(name).is_some();
    let messages = messages.filter(|entry| is_ours(&entry.file_name().to_string_lossy()));
    for path in [folder.to_owned()].into_iter().chain(parts).chain(messages.map(|entry| entry.path())) {
        let Ok(owner) = fs::metadata(&path).map(|found| found.uid()) else { continue };
        // A container's volume is root's, and Kubernetes' fsGroup opens all that is in it to the broker's group.
        let may_be_shared = user != ROOT && (owner == ROOT || path != folder);
        if owner != user && !(may_be_shared && access(&path, Access::READ_OK | Access::WRITE_OK).is_ok()) {
            return Err(StoreError::OtherOwner { folder: folder.into(), path, owner, user });
        }
    }
    Ok(())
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
    fn a_digest_that_finds_no_room_leaves_none() {
        let parent = tempfile::tempdir().unwrap();
        let folder = DataFolder::open(parent.path()).unwrap();
        folder.set_definitions_digest("old").unwrap();
        std::os::unix::fs::symlink("/dev/full", parent.path().join(format!("{DIGEST_FILE}.new"))).unwrap();
        folder.set_definitions_digest("new").unwrap();
        assert_eq!(folder.definitions_digest().unwrap(), "");
    }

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
    fn the_digest_lasts_as_long_as_the_topology() {
        let path = tempfile::tempdir().unwrap();
        let open = || DataFolder::open(&path).unwrap();
        fs::write(open().topology_path(), "stored").unwrap();
        open().set_definitions_digest("abc").unwrap();
        assert_eq!(open().definitions_digest().unwrap(), "abc");
        fs::remove_file(open().topology_path()).unwrap();
        assert_eq!(open().definitions_digest().unwrap(), "");
    }

    #[test]
    fn a_newer_format_is_refused_untouched() {
        let path = tempfile::tempdir().unwrap();
        fs::write(path.path().join(FORMAT_FILE), "2\r\n").unwrap();
        assert!(matches!(DataFolder::open(&path), Err(StoreError::NewerFormat { found: 2, .. })));
        assert_eq!(fs::read_dir(&path).unwrap().count(), 1);
    }
}
