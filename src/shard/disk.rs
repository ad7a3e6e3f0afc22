//! Runs a store's jobs away from its shard.

use std::sync::{Arc, mpsc};
use std::task::Waker;
use std::thread;

use crate::store::{Completion, Disk, Job};

/// Make it on the shard's executor, and keep it until the store is closed.
pub struct DiskDriver {
    jobs: mpsc::Sender<Job>,
    completions: mpsc::Receiver<Completion>,
}

impl DiskDriver {
    /// `waker` is woken, from any thread, whenever a completion is ready.
    pub fn new(disk: Arc<dyn Disk>, waker: Waker) -> Self {
        let (jobs, inbox) = mpsc::channel::<Job>();
        let (outbox, completions) = mpsc::channel();
        thread::spawn(move || {
            for job in inbox {
                if outbox.send(job.run(&*disk)).is_ok() {
                    waker.wake_by_ref();
                }
            }
        });
        Self { jobs, completions }
    }

    pub fn submit(&mut self, job: Job) {
        self.jobs.send(job).expect("the disk thread outlives its driver");
    }

    pub fn next_completion(&mut self) -> Option<Completion> {
        self.completions.try_recv().ok()
    }
}
