//! Starts the shards: one thread and one glommio executor each, pinned when they fill the CPUs.

use std::net::TcpListener;
use std::sync::atomic::AtomicU16;
use std::sync::{Arc, mpsc};
use std::{io, thread};

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use super::allocator::LastingHeap;
use super::driver::Driver;
use super::trim::return_free_memory;
use super::{Clock, Listener, Mailboxes, Room, Tls, executor};
use crate::client::Settings;
use crate::engine::{Envelope, Notice};
use crate::store::{Disk, Recovered};
use crate::topology::Topology;

/// What all the shards have in common.
pub struct Shared {
    pub mailboxes: Mailboxes<Envelope>,
    pub clock: Clock,
    pub disk: Arc<dyn Disk>,
    pub settings: Arc<Settings>,
    pub secret: [u8; 32],
    pub room: Arc<Room>,
    /// Hands a notice to the control thread, without waiting.
    pub notify: Box<dyn Fn(Notice) + Send + Sync>,
    /// Called as each shard ends, with the cause if it failed.
    pub on_end: Box<dyn Fn(Result<(), String>) + Send + Sync>,
    /// The shards that have not yet closed their clients: all of them at first.
    pub serving: AtomicU16,
}

/// What is one shard's own.
pub(super) struct Seat {
    pub shard: u16,
    pub topology: Topology,
    pub recovered: Recovered,
    pub listeners: Vec<(TcpListener, Option<Arc<Tls>>)>,
    pub may_spin: bool,
}

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error("cannot start a shard: {0}; use fewer --shards, or raise the limits of threads and open files")]
    Resources(#[from] io::Error),
    #[error(
        "cannot use io_uring ({0}); Leveret needs Linux 5.14 or later, the sysctl kernel.io_uring_disabled=0, \
         a seccomp profile that allows io_uring (Docker's default does not), and 512 KiB of locked memory \
         with 32 KiB more for each shard (ulimit -l)"
    )]
    IoUring(String),
}

/// One for each CPU that we may use: the affinity mask, or the cgroup's quota if that is less.
pub fn default_shard_count() -> u16 {
    thread::available_parallelism().map_or(1, |count| count.get().try_into().unwrap_or(u16::MAX))
}

/// Returns when every shard is serving. They end after `Envelope::Stop`.
pub fn start(
    shared: Shared,
    topology: &Topology,
    stores: Vec<Recovered>,
    mut listeners: Vec<Listener>,
) -> Result<(), StartError> {
    // Or what the new threads make for good would land on pages that recovery has filled, and keep them whole.
    return_free_memory();
    let mask = sched_getaffinity(None).map_err(io::Error::from)?;
    let cpus: Vec<usize> = (0..CpuSet::MAX_CPU).filter(|&cpu| mask.is_set(cpu)).collect();
    let (shared, shard_count) = (Arc::new(shared), stores.len());
    let may_spin = shard_count <= default_shard_count().into();
    let (started, starts) = mpsc::channel();
    for (shard, recovered) in (0..).zip(stores) {
        let own = |listener: &mut Listener| Some((listener.sockets.pop()?, listener.tls.clone()));
        let listeners = listeners.iter_mut().filter_map(own).collect();
        let seat = Seat { shard, topology: topology.clone(), recovered, listeners, may_spin };
        let cpu = (cpus.len() == shard_count).then(|| cpus[usize::from(shard)]);
        let (shared, started) = (shared.clone(), started.clone());
        thread::Builder::new()
            .name(format!("shard-{shard}"))
            .spawn(move || run(seat, shared, cpu, started))?;
    }
    drop(started);
    starts.iter().take(shard_count).collect::<Result<(), _>>()?;
    Ok(executor::allow_all_locked_memory()?)
}

fn run(seat: Seat, shared: Arc<Shared>, cpu: Option<usize>, started: mpsc::Sender<Result<(), StartError>>) {
    let _report_panic = ReportPanic(&shared);
    if let Some(cpu) = cpu {
        let mut only = CpuSet::new();
        only.set(cpu);
        if let Err(error) = sched_setaffinity(None, &only) {
            tracing::warn!(cpu, "cannot pin a shard to its CPU: {error}");
        }
    }
    let lasting = LastingHeap::enter();
    let executor = match executor::make() {
        Ok(executor) => executor,
        Err(error) => {
            let cause = error.to_string().split_whitespace().collect::<Vec<_>>().join(" ");
            return drop(started.send(Err(StartError::IoUring(cause))));
        }
    };
    executor.run(async {
        let mut driver = match Driver::new(seat, shared.clone()).await {
            Ok(driver) => driver,
            Err(error) => return drop(started.send(Err(error.into()))),
        };
        drop(lasting);
        let _ = started.send(Ok(()));
        drop(started);
        (shared.on_end)(driver.run().await);
    });
}

/// Where a panic unwinds, as in a debug build, the broker must still not live on without the shard.
struct ReportPanic<'a>(&'a Shared);

impl Drop for ReportPanic<'_> {
    fn drop(&mut self) {
        if thread::panicking() {
            (self.0.on_end)(Err("a shard panicked".into()));
        }
    }
}
