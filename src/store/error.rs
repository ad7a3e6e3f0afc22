//! Why a data folder cannot be used.

use std::io;
use std::path::PathBuf;

#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    #[error("cannot use the data folder {path:?}: {cause}; choose another with --data-dir")]
    Folder { path: PathBuf, cause: io::Error },
    #[error("cannot use {path:?}: {cause}")]
    File { path: PathBuf, cause: io::Error },
    #[error(
        "{path:?} belongs to user {owner}, and this is user {user}; serve as its owner, or make this the \
         broker's user for good with: chown -R {user} {folder:?}"
    )]
    OtherOwner { folder: PathBuf, path: PathBuf, owner: u32, user: u32 },
    #[error("the data folder {0:?} is in use by another process; stop it, or choose another with --data-dir")]
    InUse(PathBuf),
    #[error("{0:?} is not a Leveret data folder: it has no readable `format` file")]
    NotOurs(PathBuf),
    #[error(
        "the data folder {path:?} has format {found}, and this Leveret reads format {known}; use a newer Leveret"
    )]
    NewerFormat { path: PathBuf, found: u32, known: u32 },
    #[error(
        "{0:?} is missing or empty, though the folder has messages; restore it, or use another --data-dir"
    )]
    NoTopology(PathBuf),
    #[error("{0:?} is missing; restore it, or make it as an empty folder to start without messages")]
    NoMessages(PathBuf),
    #[error("cannot recover the stored messages: {0}")]
    Recovery(#[from] io::Error),
}
