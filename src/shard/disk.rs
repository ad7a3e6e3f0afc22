//! Runs a store's jobs without blocking its shard: small journal groups through io_uring, the rest on threads.

use std::cell::Cell;
use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::{Arc, mpsc};
use std::task::Waker;
use std::thread;

use glommio::io::{DmaFile, OpenOptions};
use rustix::fs::FlockOperation;
use rustix::process::getpid;
use rustix::thread::{sched_getaffinity, sched_setaffinity};

use super::trim::receive_or_trim;
use crate::store::{Completion, Disk, GroupWrite, Job, JobKind, MOST_LOADS, is_direct_refused, is_shortage};

/// glommio writes only from buffers of its own. From this size on, the copy costs more than waking a thread.
const LARGE_GROUP_BYTES: usize = 128 * 1024;

type Work = Box<dyn FnOnce(&dyn Disk) -> Completion + Send>;
/// `None` only wakes it.
type Thread = mpsc::Sender<Option<Work>>;

/// Make it on the shard's executor, and keep it until the store is closed.
pub struct DiskDriver {
    shared: Rc<Shared>,
    completions: mpsc::Receiver<Completion>,
}

struct Shared {
    disk: Arc<dyn Disk>,
    outbox: Outbox,
    journal_thread: Thread,
    large_group_thread: Thread,
    write_thread: Thread,
    read_threads: [Thread; MOST_LOADS],
    reads: Cell<usize>,
    /// The journal file that was written last. The store has one group in flight at a time.
    journal: Cell<Option<(Arc<str>, DmaFile)>>,
    is_direct_allowed: Cell<bool>,
}

#[derive(Clone)]
struct Outbox {
    completions: mpsc::Sender<Completion>,
    waker: Waker,
}

impl Outbox {
    fn send(&self, completion: Completion) {
        if self.completions.send(completion).is_ok() {
            self.waker.wake_by_ref();
        }
    }
}

impl DiskDriver {
    /// `waker` is woken, from any thread, whenever a completion is ready.
    pub fn new(disk: Arc<dyn Disk>, waker: Waker) -> Self {
        let (sender, completions) = mpsc::channel();
        let outbox = Outbox { completions: sender, waker };
        let thread = |name| spawn(name, disk.clone(), outbox.clone());
        let shared = Shared {
            journal_thread: thread("disk-journal"),
            large_group_thread: thread("disk-group"),
            write_thread: thread("disk-write"),
            read_threads: ["disk-read"; MOST_LOADS].map(thread),
            reads: Cell::new(0),
            journal: Cell::new(None),
            is_direct_allowed: Cell::new(disk.folder().is_some()),
            disk,
            outbox,
        };
        Self { shared: Rc::new(shared), completions }
    }

    pub fn submit(&mut self, job: Job) {
        match job.into_group() {
            Ok(group) if !self.shared.is_direct_allowed.get() => self.shared.run_on_thread(group.into()),
            Ok(group) if group.bytes.len() >= LARGE_GROUP_BYTES => {
                hand_over(&self.shared.large_group_thread, move |disk| write_large_group(disk, group));
            }
            Ok(group) => _ = glommio::spawn_local(self.shared.clone().write_group(group)).detach(),
            Err(job) => self.shared.run_on_thread(job),
        }
    }

    /// Whether a write is under way that only glommio's reactor can finish.
    pub fn needs_reactor(&self) -> bool {
        Rc::strong_count(&self.shared) > 1
    }

    /// A thread's pages go back only through that thread, and the shard frees what was read long after the read.
    pub fn trim_threads(&self) {
        let Shared { write_thread, read_threads, .. } = &*self.shared;
        read_threads.iter().chain([write_thread]).for_each(|thread| _ = thread.send(None));
    }

    pub fn next_completion(&mut self) -> Option<Completion> {
        self.completions.try_recv().ok()
    }
}

fn spawn(name: &str, disk: Arc<dyn Disk>, outbox: Outbox) -> Thread {
    let (jobs, inbox) = mpsc::channel::<Option<Work>>();
    let work = move || {
        // Any of the process's cores, not the shard's alone. If that is refused, the shard's will do.
        let _ = sched_getaffinity(Some(getpid())).and_then(|cores| sched_setaffinity(None, &cores));
        while let Ok(work) = receive_or_trim(&inbox) {
            if let Some(work) = work {
                outbox.send(work(&*disk));
            }
        }
    };
    thread::Builder::new().name(name.into()).spawn(work).expect("cannot start a disk thread");
    jobs
}

fn hand_over(thread: &Thread, work: impl FnOnce(&dyn Disk) -> Completion + Send + 'static) {
    thread.send(Some(Box::new(work))).expect("a disk thread outlives its driver");
}

impl Shared {
    fn run_on_thread(&self, job: Job) {
        let thread = match job.kind() {
            JobKind::Journal => &self.journal_thread,
            JobKind::Read => &self.read_threads[self.reads.replace(self.reads.get() + 1) % MOST_LOADS],
            JobKind::Write => &self.write_thread,
        };
        hand_over(thread, move |disk| job.run(disk));
    }

    async fn write_group(self: Rc<Self>, group: GroupWrite) {
        let result = match self.journal_file(&group.file).await {
            Ok(file) => {
                let result = write_direct(&file, &group).await;
                self.journal.set(Some((group.file.clone(), file)));
                result
            }
            Err(error) if is_direct_refused(&error) => Err(error),
            // Nothing was written, and the job can tell a shortage from a failure.
            Err(_) => return self.run_on_thread(group.into()),
        };
        match result {
            Err(error) if is_direct_refused(&error) => {
                self.is_direct_allowed.set(false);
                self.run_on_thread(group.into());
            }
            // The job knows how to make room.
            Err(error) if is_shortage(&error) => self.run_on_thread(group.into()),
            result => self.outbox.send(group.complete(result)),
        }
    }

    async fn journal_file(&self, name: &str) -> io::Result<DmaFile> {
        match self.journal.take() {
            Some((last, file)) if *last == *name => return Ok(file),
            Some((_, file)) => file.close().await?,
            None => {}
        }
        open_journal(&path_of(&*self.disk, name)).await
    }
}

fn path_of(disk: &dyn Disk, name: &str) -> PathBuf {
    disk.folder().expect("a folder of real files").join(name)
}

fn write_large_group(disk: &dyn Disk, group: GroupWrite) -> Completion {
    let file = File::options()
        .write(true)
        .custom_flags(libc::O_DIRECT | libc::O_DSYNC)
        .open(path_of(disk, &group.file));
    match file.and_then(|file| file.write_all_at(&group.bytes, group.offset)) {
        Err(error) if is_direct_refused(&error) || is_shortage(&error) => Job::from(group).run(disk),
        result => group.complete(result),
    }
}

async fn write_direct(file: &DmaFile, group: &GroupWrite) -> io::Result<()> {
    let mut buffer = file.alloc_dma_buffer(group.bytes.len());
    buffer.as_bytes_mut().copy_from_slice(&group.bytes);
    let written = file.write_at(buffer, group.offset).await?;
    // A write to a file is short when the disk fills up under it.
    if written == group.bytes.len() { Ok(()) } else { Err(io::ErrorKind::StorageFull.into()) }
}

async fn open_journal(path: &Path) -> io::Result<DmaFile> {
    let file = OpenOptions::new().write(true).custom_flags(libc::O_DSYNC).dma_open(path).await?;
    // The next start waits for this lock, which a write in flight holds even after a kill.
    rustix::fs::flock(&file, FlockOperation::NonBlockingLockShared)?;
    Ok(file)
}
