//! Starts the real binary on free loopback ports, and talks to it.

#![allow(dead_code, reason = "each test binary uses only a part")]

pub mod certificates;
pub mod format;
pub mod http;
pub mod wire;

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Output, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

use self::wire::Wire;

/// Long enough for the busiest machine. Only a failing test waits this long.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// How to start a broker. It works in a folder of its own, and keeps its data in `data` there.
pub struct Launch {
    folder: TempDir,
    pub shards: u16,
    pub arguments: Vec<String>,
    pub variables: Vec<(String, String)>,
    /// A shell command to run first, such as `ulimit -n 256`.
    pub limits: &'static str,
}

/// Killed when it is dropped, and shows its log if the test failed.
pub struct Broker {
    launch: Option<Launch>,
    child: Child,
    pub start_lines: String,
}

impl Launch {
    pub fn new(shards: u16) -> Self {
        let folder = tempfile::tempdir().unwrap();
        Self { folder, shards, arguments: Vec::new(), variables: Vec::new(), limits: ":" }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn with(mut self, arguments: &[&str]) -> Self {
        self.arguments.extend(arguments.iter().map(|&argument| argument.into()));
        self
    }

    pub fn variable(mut self, name: &str, value: &str) -> Self {
        self.variables.push((name.into(), value.into()));
        self
    }

    pub fn file(self, name: &str, contents: impl AsRef<[u8]>) -> Self {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), contents).unwrap();
        self
    }

    pub fn config(self, text: &str) -> Self {
        self.file("rabbitmq.conf", text).with(&["--config", "rabbitmq.conf"])
    }

    /// `leveret` in this folder, untouched by the variables of whoever runs the tests.
    pub fn leveret(&self) -> Command {
        let mut command = Command::new("/bin/sh");
        command.args(["-c", &format!("{} && exec \"$@\"", self.limits), "sh", env!("CARGO_BIN_EXE_leveret")]);
        command
            .current_dir(&self.folder)
            .env_clear()
            .env("LEVERET_DATA_DIR", "data")
            .env("RUST_BACKTRACE", "1");
        command.envs(self.variables.iter().cloned()).stdin(Stdio::null());
        command
    }

    pub fn serve(&self) -> Command {
        let mut command = self.leveret();
        command.args(["serve", "--shards", &self.shards.to_string()]).args(&self.arguments);
        command.env("LEVERET_AMQP_LISTEN", "127.0.0.1:0").env("LEVERET_HTTP_LISTEN", "127.0.0.1:0");
        command
    }

    pub fn start(self) -> Broker {
        let broker = self.spawn();
        assert!(broker.start_lines.contains(" is ready"), "the broker did not start");
        broker
    }

    /// What a broker that must not start says instead.
    pub fn refusal(self) -> String {
        let mut broker = self.spawn();
        assert_eq!(broker.start_lines, "");
        assert_eq!(broker.wait().code(), Some(1));
        broker.log()
    }

    fn spawn(self) -> Broker {
        let log = File::create(self.path("log")).unwrap();
        let mut child = self.serve().stdout(Stdio::piped()).stderr(log).spawn().unwrap();
        let (mut lines, mut start_lines) = (BufReader::new(child.stdout.take().unwrap()), String::new());
        while !start_lines.contains(" is ready") && lines.read_line(&mut start_lines).unwrap() > 0 {}
        Broker { launch: Some(self), child, start_lines }
    }
}

impl Broker {
    pub fn start(shards: u16) -> Self {
        Launch::new(shards).start()
    }

    pub fn launch(&self) -> &Launch {
        self.launch.as_ref().unwrap()
    }

    /// Of the first start-up line that has `text`, such as `amqps://` or `Prometheus`.
    pub fn address(&self, text: &str) -> SocketAddr {
        let line = self.start_lines.lines().find(|line| line.contains(text)).unwrap();
        line.split_once("://").unwrap().1.split('/').next().unwrap().parse().unwrap()
    }

    pub fn amqp(&self) -> SocketAddr {
        self.address("amqp://")
    }

    pub fn http(&self) -> SocketAddr {
        self.address("HTTP API")
    }

    /// Logged in as guest.
    pub fn api(&self) -> http::Api {
        http::Api::new(self.http(), "guest", "guest")
    }

    pub fn url(&self) -> String {
        format!("amqp://guest:guest@{}/%2f", self.amqp())
    }

    /// Logged in as guest, with channel 1 open.
    pub fn wire(&self) -> Wire {
        Wire::dial(self.amqp()).log_in("guest", "guest", "/").unwrap()
    }

    pub async fn lapin(&self) -> lapin::Connection {
        lapin::Connection::connect(&self.url(), Default::default()).await.unwrap()
    }

    /// Runs a command that must succeed against this broker, and gives what it printed.
    pub fn cli(&self, arguments: &[&str]) -> String {
        succeeded(run(self.launch().leveret().args(arguments), ""))
    }

    pub fn cli_json(&self, arguments: &[&str]) -> serde_json::Value {
        serde_json::from_str(&self.cli(&[arguments, &["--json"]].concat())).unwrap()
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.launch().path("log")).unwrap()
    }

    /// The log, once it has `text`. It is written a moment after what it tells of.
    #[track_caller]
    pub fn await_log(&self, text: &str) -> String {
        eventually(&format!("the log says {text:?}"), || Some(self.log()).filter(|log| log.contains(text)))
    }

    /// A file or folder of the process in /proc.
    pub fn proc(&self, name: &str) -> PathBuf {
        Path::new("/proc").join(self.child.id().to_string()).join(name)
    }

    /// The most that has been resident so far.
    pub fn peak_resident_bytes(&self) -> u64 {
        self.status_bytes("VmHWM:")
    }

    pub fn resident_bytes(&self) -> u64 {
        self.status_bytes("VmRSS:")
    }

    fn status_bytes(&self, label: &str) -> u64 {
        let status = fs::read_to_string(self.proc("status")).unwrap();
        let line = status.lines().find_map(|line| line.strip_prefix(label)).unwrap();
        line.trim_end_matches("kB").trim().parse::<u64>().unwrap() * 1024
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    pub fn wait(&mut self) -> ExitStatus {
        eventually("the broker exits", || self.child.try_wait().unwrap())
    }

    /// Stops it cleanly. What is given back starts it again on the same data.
    pub fn stop(mut self) -> Launch {
        self.signal(Signal::TERM);
        assert_eq!(self.wait().code(), Some(0));
        self.launch.take().unwrap()
    }

    /// The same with SIGKILL.
    pub fn kill(mut self) -> Launch {
        self.launch.take().unwrap()
    }
}

impl Drop for Broker {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        if thread::panicking() && self.launch.is_some() {
            eprintln!("the broker's log:\n{}", self.log());
        }
    }
}

pub fn run(command: &mut Command, input: &str) -> Output {
    let mut child =
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    // A command that fails may not read its input.
    let _ = child.stdin.take().unwrap().write_all(input.as_bytes());
    child.wait_with_output().unwrap()
}

#[track_caller]
pub fn succeeded(output: Output) -> String {
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[track_caller]
pub fn eventually<T>(what: &str, mut attempt: impl FnMut() -> Option<T>) -> T {
    let started = Instant::now();
    loop {
        if let Some(found) = attempt() {
            return found;
        }
        assert!(started.elapsed() < PATIENCE, "waited in vain until {what}");
        thread::sleep(Duration::from_millis(10));
    }
}
