//! Carries the log to standard error on a thread of its own, so that a reader who stalls holds up no shard.

use std::io::{self, Write};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use std::{mem, thread};

/// Lines that find this much waiting are left out.
const WAITING_BYTES: usize = 1 << 20;
/// Between two lines that say how many were left out.
const REPORT_PAUSE: Duration = Duration::from_secs(1);
const FLUSH_PATIENCE: Duration = Duration::from_secs(2);

pub static OUTPUT: Output = Output::new();

pub struct Output {
    state: Mutex<State>,
    changed: Condvar,
}

struct State {
    waiting: Vec<u8>,
    left_out: u64,
    has_thread: bool,
    is_writing: bool,
}

impl Output {
    const fn new() -> Self {
        let state = State { waiting: Vec::new(), left_out: 0, has_thread: false, is_writing: false };
        Self { state: Mutex::new(state), changed: Condvar::new() }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Until this, lines go straight to standard error.
    pub fn start(&'static self, sink: impl Write + Send + 'static) -> io::Result<()> {
        thread::Builder::new().name("log".into()).spawn(|| self.run(sink))?;
        self.state().has_thread = true;
        Ok(())
    }

    fn run(&self, mut sink: impl Write) {
        let mut reported = Instant::now();
        loop {
            let mut state = self.state();
            state.is_writing = false;
            self.changed.notify_all();
            state = (self.changed.wait_while(state, |state| state.waiting.is_empty() && state.left_out == 0))
                .unwrap_or_else(PoisonError::into_inner);
            (state, _) =
                (self.changed.wait_timeout_while(state, REPORT_PAUSE, |state| state.waiting.is_empty()))
                    .unwrap_or_else(PoisonError::into_inner);
            let count = if reported.elapsed() >= REPORT_PAUSE { mem::take(&mut state.left_out) } else { 0 };
            let lines = mem::take(&mut state.waiting);
            state.is_writing = true;
            drop(state);
            // The broker serves whether or not its log can be written.
            let _ = sink.write_all(&lines);
            if count > 0 {
                reported = Instant::now();
                tracing::warn!(count, "lines were left out of the log");
            }
        }
    }

    /// Counts a line that is not to be written.
    pub fn leave_out(&self) {
        let mut state = self.state();
        state.left_out += 1;
        if state.left_out == 1 {
            self.changed.notify_all();
        }
    }

    /// Waits for the lines so far, but not for ever.
    pub fn drain(&self) {
        let is_behind = |state: &mut State| state.is_writing || !state.waiting.is_empty();
        drop(self.changed.wait_timeout_while(self.state(), FLUSH_PATIENCE, is_behind));
    }
}

/// Each write must be of whole lines.
impl Write for &Output {
    fn write(&mut self, lines: &[u8]) -> io::Result<usize> {
        let mut state = self.state();
        if !state.has_thread {
            return io::stderr().write(lines);
        }
        if state.waiting.len() < WAITING_BYTES {
            state.waiting.extend_from_slice(lines);
            self.changed.notify_all();
        } else {
            state.left_out += 1;
        }
        Ok(lines.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader};

    use super::*;

    #[test]
    fn a_reader_who_stalls_holds_up_nobody_and_gets_the_oldest_lines_whole() {
        static OUTPUT: Output = Output::new();
        let (reader, sink) = io::pipe().unwrap();
        OUTPUT.start(sink).unwrap();
        let line = |number: usize| format!("{number:999}\n");
        (0..5000).for_each(|number| (&OUTPUT).write_all(line(number).as_bytes()).unwrap());
        assert!(OUTPUT.state().waiting.len() < WAITING_BYTES + 1000);
        let lines = BufReader::new(reader).lines().take(1000).map(|line| line.unwrap() + "\n");
        assert!(lines.eq((0..1000).map(line)));
    }
}
