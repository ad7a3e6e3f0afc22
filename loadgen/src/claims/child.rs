//! A broker that we start, and so may kill.

use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use rustix::process::{Pid, Signal, WaitOptions, getpid, kill_process_group, set_child_subreaper, waitpgid};

use crate::interrupt;
use crate::net::{Broker, Endpoint};

const START_PATIENCE: Duration = Duration::from_secs(300);
const STOP_PATIENCE: Duration = Duration::from_secs(30);
const POLL_INTERVAL: Duration = Duration::from_millis(5);

/// A shell command in a process group of its own, which is all that is ever signalled.
pub struct Child<'a> {
    command: &'a str,
    endpoint: &'a Endpoint,
    group: Option<Pid>,
}

impl<'a> Child<'a> {
    pub fn start(command: &'a str, endpoint: &'a Endpoint) -> Result<Self> {
        let taken = std::net::TcpStream::connect((endpoint.host.as_str(), endpoint.port)).is_ok();
        ensure!(!taken, "something already listens at {endpoint}: stop it, or leave --start out");
        // The shell's own children then become ours when it dies, so that we can wait for all of them.
        set_child_subreaper(Some(getpid()))?;
        let mut child = Self { command, endpoint, group: None };
        child.restart().map(|()| child)
    }

    /// Runs the command, and waits until the broker lets a client in.
    pub fn restart(&mut self) -> Result<()> {
        let mut shell = Command::new("sh");
        shell.args(["-c", self.command]).process_group(0).stdin(Stdio::null()).stdout(std::io::stderr());
        self.group = Some(Pid::from_child(&shell.spawn().context("cannot run sh")?));
        let deadline = Instant::now() + START_PATIENCE;
        while let Err(error) = Broker::at(self.endpoint) {
            interrupt::check()?;
            if self.has_ended() {
                bail!("the --start command ended: it must run the broker in the foreground");
            }
            // Once it listens, the cause is the login or the URL, and waiting would not help.
            if Instant::now() > deadline || !error.chain().any(|cause| cause.is::<std::io::Error>()) {
                return Err(error);
            }
            std::thread::sleep(POLL_INTERVAL);
        }
        Ok(())
    }

    pub fn kill(&mut self) {
        self.signal(Signal::KILL);
    }

    fn has_ended(&mut self) -> bool {
        while let Some(group) = self.group {
            match waitpgid(group, WaitOptions::NOHANG) {
                Ok(Some(_)) => {}
                Ok(None) => return false,
                Err(_) => self.group = None,
            }
        }
        true
    }

    /// Signals the group, and waits for it to end.
    fn signal(&mut self, signal: Signal) {
        if self.group.is_some_and(|group| kill_process_group(group, signal).is_ok()) {
            let deadline = Instant::now() + STOP_PATIENCE;
            while !self.has_ended() && Instant::now() < deadline {
                std::thread::sleep(Duration::from_millis(1));
            }
        }
    }
}

impl Drop for Child<'_> {
    fn drop(&mut self) {
        self.signal(Signal::TERM);
        self.signal(Signal::KILL);
    }
}
