//! The control thread: puts topology changes in one order, stores the durable ones and tells the shards.
//! A second, mostly sleeping thread raises the memory and disk alarms.

mod alarms;
mod clock_watch;
mod database;
mod handle;
mod record;
mod resources;
#[cfg(test)]
mod tests;
mod writer;

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub use alarms::{Gauges, Limits, MemoryLimit, Readings};
pub use handle::Handle;
pub use record::{Record, write_for};
pub use resources::usable_memory;

use self::database::Database;
use crate::amqp::Refusal;
use crate::engine::Envelope;
use crate::shard::{Clock, Mailboxes};
use crate::topology::{Defaults, Planner, Topology};

#[derive(Debug, thiserror::Error)]
pub enum ControlError {
    #[error("cannot use {path}: {cause}")]
    Database { path: PathBuf, cause: Box<redb::Error> },
    #[error("{path} is damaged or from a newer version: {cause}")]
    Unreadable { path: PathBuf, cause: String },
    #[error("{}", .0.text.trim_end().replace("\n\n", ": "))]
    Refused(#[from] Refusal),
    #[error("cannot start the control thread: {0}")]
    Start(#[from] io::Error),
}

/// The topology of a stopped broker, verified. The file is only read.
pub fn verify(path: &Path) -> Result<Topology, ControlError> {
    let mut planner = Planner::new(1);
    Database::verify(path, &mut planner)?;
    Ok(planner.topology().clone())
}

/// The stored topology, loaded and not yet serving. Call [`Control::set_up`], give each shard a copy of
/// [`Control::topology`], then [`Control::start`].
pub struct Control {
    database: Database,
    planner: Planner,
}

impl Control {
    pub fn open(path: &Path, shard_count: u16, defaults: Defaults) -> Result<Self, ControlError> {
        let mut planner = Planner::new(shard_count);
        planner.set_defaults(defaults);
        planner.take_changes();
        let database = Database::open(path, &mut planner)?;
        Ok(Self { database, planner })
    }

    /// Makes and stores the changes of a start, all or none. `work` is told whether this is the first start
    /// that gets this far.
    pub fn set_up(
        &mut self,
        work: impl FnOnce(&mut Planner, bool) -> Result<(), Refusal>,
    ) -> Result<(), ControlError> {
        let first = self.database.is_new();
        self.planner.atomically(|planner| work(planner, first))?;
        self.database.save(&self.planner)?;
        self.planner.take_changes();
        Ok(())
    }

    pub fn topology(&self) -> &Topology {
        self.planner.topology()
    }

    /// The broker's clock, going on from where it was when it last ran.
    pub fn clock(&self) -> Clock {
        self.database.clock
    }

    pub fn start(self, mailboxes: Mailboxes<Envelope>, limits: Limits) -> Result<Handle, ControlError> {
        Ok(Handle::start(self, mailboxes, limits)?)
    }
}

type SharedPlanner = Arc<tokio::sync::RwLock<Planner>>;
