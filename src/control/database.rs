//! The topology's file: a redb database of records, and one header.

use std::fs::{self, File, OpenOptions};
use std::io::ErrorKind;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use redb::backends::InMemoryBackend;
use redb::{ReadableDatabase, ReadableTable, StorageBackend, TableDefinition, TableError};

use super::ControlError;
use super::record::{Record, write_for};
use crate::shard::{Clock, ClockMark};
use crate::topology::Planner;

const RECORDS: TableDefinition<&[u8], &[u8]> = TableDefinition::new("records");
/// One row: the format, then the fields of [`Header`].
const HEADER: TableDefinition<(), (u32, u64, u64, u64, i64)> = TableDefinition::new("header");
const FORMAT: u32 = 1;

/// The records are read once, at start.
const CACHE_BYTES: usize = 512 * 1024;
/// Ids are reserved this many at a time, so that a temporary queue needs no write to keep its id unique.
const ID_RESERVATION: u64 = 1 << 24;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
struct Header {
    commits: u64,
    /// No id at or above this has been given out.
    id_limit: u64,
    clock: ClockMark,
}

type Writes = Vec<(Vec<u8>, Option<Record>)>;

pub struct Database {
    path: PathBuf,
    /// redb must be reopened after a failed write.
    open: Option<redb::Database>,
    header: Header,
    /// Whether the last commit that was tried had more than the header.
    had_records: bool,
    /// Each commit stores its mark.
    pub clock: Clock,
    /// Makes commits fail.
    #[cfg(test)]
    pub fault: std::sync::Arc<std::sync::Mutex<Option<ErrorKind>>>,
}

impl Database {
    fn unopened(path: &Path) -> Self {
        let header = Header::default();
        Self {
            path: path.into(),
            open: None,
            header,
            had_records: false,
            clock: Clock::start(header.clock),
            #[cfg(test)]
            fault: Default::default(),
        }
    }

    /// Opens or creates it, and loads all that it holds into `planner`.
    pub fn open(path: &Path, planner: &mut Planner) -> Result<Self, ControlError> {
        let database = Self::unopened(path);
        let (open, header) = database.connect()?;
        if header.commits > 0 {
            database.load(&open, planner)?;
        }
        planner.skip_ids(header.id_limit);
        Ok(Self { open: Some(open), header, clock: Clock::start(header.clock), ..database })
    }

    /// Verifies every page of a copy in memory, so that the file is not repaired, and loads it into `planner`.
    pub fn verify(path: &Path, planner: &mut Planner) -> Result<(), ControlError> {
        let database = Self::unopened(path);
        let open_copy = || -> Result<_, redb::Error> {
            let (bytes, copy) = (fs::read(path)?, InMemoryBackend::new());
            copy.set_len(bytes.len() as u64)?;
            copy.write(0, &bytes)?;
            Ok(redb::Builder::new().set_check_integrity_on_open(true).create_with_backend(copy)?)
        };
        database.load(&open_copy().map_err(|cause| database.failed(cause))?, planner)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn is_new(&self) -> bool {
        self.header.commits == 0
    }

    /// Whether [`Self::save`] would write.
    pub fn is_behind(&self, planner: &Planner) -> bool {
        self.lacks_ids(planner) || planner.pending().iter().any(|step| write_for(step).is_some())
    }

    /// Syncs what is durable among the planner's pending changes, if anything is.
    pub fn save(&mut self, planner: &Planner) -> Result<(), ControlError> {
        if !self.is_new() && !self.is_behind(planner) {
            return Ok(());
        }
        let writes = planner.pending().iter().filter_map(write_for).collect();
        self.commit(writes, Header { id_limit: planner.next_id() + ID_RESERVATION, ..self.header })
    }

    pub fn save_clock(&mut self) -> Result<(), ControlError> {
        self.commit(Vec::new(), self.header)
    }

    fn lacks_ids(&self, planner: &Planner) -> bool {
        !planner.pending().is_empty() && planner.next_id() > self.header.id_limit
    }

    fn commit(&mut self, writes: Writes, mut header: Header) -> Result<(), ControlError> {
        let open = match self.open.take() {
            Some(open) => open,
            None => match self.connect()? {
                (open, found) if found == self.header => open,
                (open, found) if !self.had_records && found.commits == self.header.commits + 1 => {
                    self.header = found;
                    open
                }
                _ => return Err(self.unreadable("a change that was refused for lack of space took effect")),
            },
        };
        #[cfg(test)]
        if let Some(kind) = *self.fault.lock().unwrap() {
            return Err(self.failed(std::io::Error::from(kind).into()));
        }
        (header.commits, header.clock) = (self.header.commits + 1, self.clock.mark());
        self.had_records = !writes.is_empty();
        write(&open, &writes, header).map_err(|cause| self.failed(cause))?;
        (self.open, self.header) = (Some(open), header);
        Ok(())
    }

    fn connect(&self) -> Result<(redb::Database, Header), ControlError> {
        let attempt = || -> Result<_, redb::Error> {
            if !self.path.try_exists()? {
                create(&self.path)?;
            }
            // A record lost to damage would be a queue whose messages are dropped. We read all pages anyway.
            let mut options = redb::Builder::new();
            let open =
                options.set_cache_size(CACHE_BYTES).set_check_integrity_on_open(true).create(&self.path)?;
            let row = match open.begin_read()?.open_table(HEADER) {
                Err(TableError::TableDoesNotExist(_)) => None,
                table => table?.get(())?.map(|row| row.value()),
            };
            if row.is_none() {
                File::open(self.path.with_file_name("."))?.sync_all()?;
            }
            Ok((open, row))
        };
        match attempt().map_err(|cause| self.failed(cause))? {
            (open, None) => Ok((open, Header::default())),
            (open, Some((FORMAT, commits, id_limit, clock_ms, offset_ms))) => {
                Ok((open, Header { commits, id_limit, clock: ClockMark { clock_ms, offset_ms } }))
            }
            (_, Some((format, ..))) => Err(self.unreadable(format!("its format is {format}, not {FORMAT}"))),
        }
    }

    fn load(&self, open: &redb::Database, planner: &mut Planner) -> Result<(), ControlError> {
        let mut first_bad_key = || -> Result<_, redb::Error> {
            for row in open.begin_read()?.open_table(RECORDS)?.iter()? {
                let (key, value) = row?;
                if !Record::restore(value.value(), planner) {
                    return Ok(Some(key.value().escape_ascii().to_string()));
                }
            }
            Ok(None)
        };
        match first_bad_key().map_err(|cause| self.failed(cause))? {
            Some(key) => Err(self.unreadable(format!("the record {key} makes no sense"))),
            None => Ok(()),
        }
    }

    fn failed(&self, cause: redb::Error) -> ControlError {
        ControlError::Database { path: self.path.clone(), cause: Box::new(cause) }
    }

    fn unreadable(&self, cause: impl Into<String>) -> ControlError {
        ControlError::Unreadable { path: self.path.clone(), cause: cause.into() }
    }
}

/// redb never again opens a file whose making was cut short, by a kill or a full disk.
fn create(path: &Path) -> Result<(), redb::Error> {
    let draft = path.with_added_extension("new");
    // redb would create it readable by all, and it holds password hashes.
    OpenOptions::new().write(true).create(true).truncate(true).mode(0o600).open(&draft)?;
    drop(redb::Database::create(&draft)?);
    Ok(fs::rename(draft, path)?)
}

fn write(open: &redb::Database, writes: &Writes, header: Header) -> Result<(), redb::Error> {
    let mut transaction = open.begin_write()?;
    // With one phase, damage to the last commit would pass for a torn write and be rolled back in silence.
    transaction.set_two_phase_commit(true);
    let row = (FORMAT, header.commits, header.id_limit, header.clock.clock_ms, header.clock.offset_ms);
    transaction.open_table(HEADER)?.insert((), row)?;
    let mut records = transaction.open_table(RECORDS)?;
    for (key, record) in writes {
        match record {
            Some(record) => records.insert(&key[..], &record.encode()[..])?,
            None => records.remove(&key[..])?,
        };
    }
    drop(records);
    Ok(transaction.commit()?)
}

impl ControlError {
    /// A full disk refuses one change. Any other failure to store stops the broker.
    pub(super) fn is_full_disk(&self) -> bool {
        let Self::Database { cause, .. } = self else { return false };
        matches!(&**cause, redb::Error::Io(error)
            if matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refused_commit_that_took_effect_is_fatal_only_if_it_had_records() {
        for writes in [vec![], vec![(b"key".to_vec(), None)]] {
            let folder = tempfile::tempdir().unwrap();
            let mut database = Database::open(&folder.path().join("file"), &mut Planner::new(1)).unwrap();
            let (before, is_harmless) = (database.header, writes.is_empty());
            database.commit(writes, before).unwrap();
            // As if its last sync had failed.
            (database.open, database.header) = (None, before);
            assert_eq!(database.save_clock().is_ok(), is_harmless);
            assert_eq!(database.header.commits, if is_harmless { 2 } else { 0 });
        }
    }
}
