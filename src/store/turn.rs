//! The end of a turn, the results of jobs, and the stop.

use std::io;

use super::disk::is_shortage;
use super::job::{Backoff, JobKind, Outcome};
use super::journal::fact::Stop;
use super::names::Name;
use super::{Completion, Job, Options, Store, record};

#[derive(PartialEq)]
pub(super) enum Phase {
    Running,
    Closing,
    WritingStop,
    Closed,
    Failed(String),
}

impl Store {
    pub fn options(&self) -> &Options {
        &self.options
    }

    /// Covers every durable operation so far.
    #[inline]
    pub fn ticket(&self) -> u64 {
        self.ticket
    }

    /// How many journal writes have been synced.
    pub fn sync_count(&self) -> u64 {
        self.journal.sync_count
    }

    /// How long those took together.
    pub fn sync_time(&self) -> std::time::Duration {
        self.journal.sync_time
    }

    /// An operation is on disk once this reaches its ticket.
    #[inline]
    pub fn synced(&self) -> u64 {
        self.journal.synced()
    }

    /// Asks for a write at the end of this turn. Only settlements need it.
    #[inline]
    pub fn request_sync(&mut self) {
        if self.ticket > self.synced() {
            self.journal.hurry();
        }
    }

    /// Whether publishers should wait. It ends without any consumer's help, unless the disk is full.
    #[inline]
    pub fn is_congested(&self) -> bool {
        self.journal.unwritten_bytes() > self.options.unwritten_bytes
            || self.journal.is_starved()
            || self.is_memory_full()
    }

    /// Why the store has stopped for good. Nothing is reported as synced after it.
    pub fn failure(&self) -> Option<&str> {
        if let Phase::Failed(cause) = &self.phase { Some(cause) } else { None }
    }

    pub fn end_turn(&mut self, now_ms: u64) {
        let was_congested = self.is_congested();
        (self.now_ms, self.last_journaled, self.wants_turn) = (now_ms, None, false);
        match self.phase {
            Phase::Running => self.keep_up(),
            Phase::Closing => self.go_on_closing(),
            _ => return,
        }
        self.wants_turn |= was_congested && !self.is_congested();
    }

    fn keep_up(&mut self) {
        self.journal.advance(self.now_ms, &mut self.jobs);
        self.carry_forward();
        self.advance_reading();
        self.watch_memory();
        if self.is_writing {
            return;
        }
        // Removals and writes take turns, so that neither a huge purge nor a flood holds up the other.
        let early_write = if self.was_removing { self.next_write() } else { None };
        let removal = early_write
            .is_none()
            .then(|| self.garbage.next_job(self.journal.synced(), self.now_ms))
            .flatten();
        self.was_removing = removal.is_some();
        let job = early_write.or(removal).or_else(|| self.next_write());
        self.is_writing = job.is_some();
        self.jobs.extend(job);
    }

    fn next_write(&mut self) -> Option<Job> {
        if self.write_backoff.is_pausing(self.now_ms) {
            return None;
        }
        // On a full disk, compaction is what makes room.
        if self.journal.is_starved() {
            return self.next_compaction(false);
        }
        let job = self.next_compaction(!self.write_backoff.is_short());
        let job = job.or_else(|| self.next_spill()).or_else(|| self.next_compaction(false));
        if job.is_none() {
            // With nothing left to write, no success would ever end the shortage.
            self.write_backoff = Backoff::default();
        }
        job
    }

    /// When [`Store::end_turn`] is to be called, if nothing else happens.
    pub fn next_deadline(&self) -> Option<u64> {
        match self.phase {
            Phase::Running | Phase::Closing if self.wants_turn => return Some(self.now_ms),
            Phase::Running => {}
            _ => return None,
        }

        let compaction = self.compactions.front().map(|&(due_ms, ..)| due_ms);
        let write = self.write_backoff.deadline().or(compaction);
        // While a job runs, its end brings the next turn.
        let upkeep = [write, self.garbage.deadline()].into_iter().filter(|_| !self.is_writing);
        [self.journal.next_deadline(), self.reading.deadline()].into_iter().chain(upkeep).flatten().min()
    }

    /// Gives up the room that the largest writes have needed.
    pub fn shrink_buffers(&mut self) {
        self.journal.shrink_buffers();
    }

    pub fn next_job(&mut self) -> Option<Job> {
        self.jobs.pop_front()
    }

    pub fn complete(&mut self, completion: Completion) {
        if self.failure().is_some() {
            return;
        }
        self.wants_turn = true;
        let result = match completion.0 {
            Outcome::Group(group, result) => self.journal.complete_group(group, result),
            Outcome::JournalFile(result) => self.journal.complete_file(result),
            Outcome::Loaded(loaded) => self.complete_load(loaded),
            Outcome::Spilled(spill, result) => {
                self.judge_write(result).map(|is_done| self.complete_spill(spill, is_done))
            }
            Outcome::Compacted(compaction, result) => {
                self.judge_write(result).map(|is_done| self.complete_compaction(compaction, is_done))
            }
            Outcome::Removed(result) => {
                self.is_writing = false;
                self.garbage.complete(result, self.now_ms)
            }
            Outcome::Stopped(result) => {
                self.phase = Phase::Closed;
                // Without the file, the next start only marks more messages as redelivered.
                let error = result.err().filter(|error| !is_shortage(error));
                error.map_or(Ok(()), |error| Err(format!("cannot record the stop: {error}")))
            }
        };
        match result {
            Err(cause) => self.fail(cause),
            Ok(()) if self.phase == Phase::Closing => self.go_on_closing(),
            Ok(()) => {}
        }
    }

    fn judge_write(&mut self, result: io::Result<()>) -> Result<bool, String> {
        self.is_writing = false;
        self.write_backoff.judge("write a segment", result, self.now_ms)
    }

    fn fail(&mut self, cause: String) {
        self.jobs.clear();
        self.phase = Phase::Failed(cause);
    }

    /// Begins a clean stop, after the last turn. Go on running jobs until it [`is_closed`](Self::is_closed).
    pub fn begin_close(&mut self) {
        if self.phase == Phase::Running {
            (self.phase, self.last_journaled) = (Phase::Closing, None);
            self.go_on_closing();
        }
    }

    /// Also true after a failure.
    pub fn is_closed(&self) -> bool {
        matches!(self.phase, Phase::Closed | Phase::Failed(_))
    }

    fn go_on_closing(&mut self) {
        if !self.journal.is_flushed() {
            self.journal.hurry();
            self.journal.advance(self.now_ms, &mut self.jobs);
            if self.journal.is_stuck() && !self.journal.files.is_stepping() {
                self.fail("the disk is too full to record the last acknowledgements".into());
            }
        } else if !self.is_writing && !self.journal.files.is_stepping() {
            self.write_stop();
        }
    }

    fn write_stop(&mut self) {
        if self.synced() == 0 {
            self.phase = Phase::Closed;
            return;
        }
        let journaled = self.lanes.iter().filter(|log| log.end_in != 0);
        let delivered = journaled.map(|log| (log.key.into(), log.cursor.max(log.delivered_before)));
        let stop = Stop {
            last_sequence: self.synced(),
            last_place: self.journal.last_place(),
            delivered: delivered.filter(|lane| lane.1 > 0).collect(),
        };
        let name = Name::Stop { journal: self.journal.files.id() }.to_string();
        self.phase = Phase::WritingStop;
        self.jobs.push_back(Job::new(JobKind::Journal, move |disk| {
            let mut bytes = record::Buffer::new();
            record::write(&mut bytes, 0, 0, &stop, &[]);
            let written = disk.create(&name).and_then(|()| disk.write(&name, 0, &bytes));
            Outcome::Stopped(written.and_then(|()| disk.sync(&name)).and_then(|()| disk.sync_folder()))
        }));
    }
}
