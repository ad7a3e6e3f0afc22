//! What a broker costs before it has any traffic.

use std::fs;
use std::thread::sleep;
use std::time::{Duration, Instant};

use crate::rig::summary;
use crate::support::{Broker, Launch};

const COUNT: u64 = 2000;
/// Long enough for the allocator to have given back what it no longer needs.
const REST: Duration = Duration::from_secs(2);

pub fn start_on_two_cores() -> Broker {
    let mut launch = Launch::new(2).variable("PATH", &std::env::var("PATH").unwrap());
    launch.limits = "taskset -pc 0,1 $$ >/dev/null";
    launch.start()
}

/// The time that all of its threads have spent on a CPU.
pub fn cpu_time(broker: &Broker) -> Duration {
    let nanoseconds = |thread: std::io::Result<fs::DirEntry>| {
        let text = fs::read_to_string(thread.unwrap().path().join("schedstat")).unwrap_or_default();
        text.split(' ').next().and_then(|first| first.parse::<u64>().ok()).unwrap_or(0)
    };
    Duration::from_nanos(fs::read_dir(broker.proc("task")).unwrap().map(nanoseconds).sum())
}

fn growth_for_each(what: &str, act: impl FnOnce(&Broker) -> Box<dyn std::any::Any>) {
    let broker = start_on_two_cores();
    sleep(REST);
    let before = broker.resident_bytes();
    let _kept = act(&broker);
    sleep(REST);
    println!("  {what}: {:.1} KiB each", (broker.resident_bytes() - before) as f64 / 1024.0 / COUNT as f64);
}

pub fn idle() {
    println!("An idle broker with two shards");
    let first_reply = |_| {
        let (began, broker) = (Instant::now(), start_on_two_cores());
        broker.wire();
        began.elapsed()
    };
    println!("  from an empty folder to an open channel: {}", summary((0..11).map(first_reply).collect()));

    let broker = start_on_two_cores();
    sleep(REST);
    let before = cpu_time(&broker);
    sleep(Duration::from_secs(10));
    let (mebibytes, cpu) =
        (broker.resident_bytes() as f64 / f64::from(1 << 20), cpu_time(&broker).saturating_sub(before));
    println!("  resident: {mebibytes:.1} MiB; CPU in ten seconds: {cpu:.0?}");

    growth_for_each("connections", |broker| Box::new((0..COUNT).map(|_| broker.wire()).collect::<Vec<_>>()));
    growth_for_each("durable queues with one message", |broker| {
        let mut wire = broker.wire();
        for queue in (0..COUNT).map(|number| format!("queue-{number}")) {
            wire.declare(&queue);
            assert_eq!(wire.publish("", &queue, &[0; 256]).count(&queue), 1);
        }
        Box::new(wire)
    });
}
