//! Where and when the load generator ran.

use std::time::SystemTime;

use bytesize::ByteSize;
use serde::Serialize;

#[derive(Serialize)]
pub struct Machine {
    date: String,
    processor: String,
    processors: usize,
    memory_bytes: u64,
    kernel: String,
    loadgen_version: &'static str,
}

impl Machine {
    pub fn describe() -> Self {
        let processors = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
        let model = processors.lines().find_map(|line| line.strip_prefix("model name")?.split_once(": "));
        let (system, memory) = (rustix::system::uname(), rustix::system::sysinfo());
        Self {
            date: humantime::format_rfc3339_seconds(SystemTime::now()).to_string(),
            processor: model.map_or(std::env::consts::ARCH, |(_, name)| name).to_owned(),
            processors: processors.lines().filter(|line| line.starts_with("processor")).count(),
            memory_bytes: memory.totalram * u64::from(memory.mem_unit),
            kernel: format!("{} {}", system.sysname().to_string_lossy(), system.release().to_string_lossy()),
            loadgen_version: env!("CARGO_PKG_VERSION"),
        }
    }

    pub fn facts(&self) -> Vec<(String, String)> {
        let Self { date, processor, processors, memory_bytes, kernel, loadgen_version } = self;
        let machine = format!("{processors} × {processor}, {}, {kernel}", ByteSize(*memory_bytes));
        vec![
            ("Date".to_owned(), date.clone()),
            ("The load generator's machine".to_owned(), machine),
            (env!("CARGO_PKG_NAME").to_owned(), (*loadgen_version).to_owned()),
        ]
    }
}
