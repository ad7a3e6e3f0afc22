//! What the load generator cannot see from outside: resident size, restart time, a cold drain, many queues.
//!
//! `cargo bench --bench backlog [-- NAME…]`, where a name is `backlog`, `tenfold` or `queues`.
//! The broker runs on core 0 with one shard and 1,024 open files, and this program on core 1.

#[path = "../tests/support/mod.rs"]
mod support;

use std::io::{self, BufReader, Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};
use std::{fs, thread};

use bytesize::ByteSize;
use leveret::amqp::Method;
use rustix::fs::{Advice, fadvise};
use rustix::thread::{CpuSet, sched_setaffinity};
use support::wire::{self, Wire};
use support::{Broker, Launch};

const BATCH: u64 = 1000;
const CONFIRMS_IN_FLIGHT: u64 = 10_000;

struct Buffered(BufReader<TcpStream>);

impl Read for Buffered {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer)
    }
}

impl Write for Buffered {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.get_mut().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn connect(broker: &Broker) -> Wire<Buffered> {
    let stream = Buffered(BufReader::with_capacity(256 << 10, wire::connect(broker.amqp())));
    Wire::over(stream).log_in("guest", "guest", "/").unwrap()
}

fn start() -> Broker {
    let mut launch = Launch::new(1).variable("PATH", &std::env::var("PATH").unwrap());
    launch.limits = "taskset -pc 0 $$ >/dev/null && ulimit -n 1024";
    launch.start()
}

fn publish(broker: &Broker, count: u64, length: usize, queue: impl Fn(u64) -> String) {
    let (mut wire, mut body, mut confirmed) = (connect(broker), vec![7; length], 0);
    wire.send(Method::ConfirmSelect { no_wait: false }).expect("confirm.select-ok");
    let began = Instant::now();
    for sent in 1..=count {
        body[..8].copy_from_slice(&sent.to_le_bytes());
        wire.publish("", &queue(sent), &body);
        if sent % (BATCH / 10) == 0 {
            wire.flush().unwrap();
        }
        while sent - confirmed >= if sent == count { 1 } else { CONFIRMS_IN_FLIGHT } {
            let Method::BasicAck { delivery_tag, .. } = wire.next() else { panic!("not a confirm") };
            confirmed = confirmed.max(delivery_tag);
        }
    }
    println!("  fill: {:.0}/s, peak resident {}", per_second(count, began), peak(broker));
}

fn per_second(count: u64, began: Instant) -> f64 {
    count as f64 / began.elapsed().as_secs_f64()
}

fn peak(broker: &Broker) -> ByteSize {
    ByteSize(broker.peak_resident_bytes())
}

fn files(launch: &Launch) -> impl Iterator<Item = fs::File> {
    let entries = fs::read_dir(launch.path("data/messages")).unwrap();
    entries.filter_map(|entry| fs::File::open(entry.unwrap().path()).ok())
}

/// Kills the broker, empties the page cache of its messages, and times the start up to the first delivery.
fn restart(broker: Broker, queue: &str) -> Broker {
    let launch = broker.kill();
    files(&launch).for_each(|file| fadvise(file, 0, None, Advice::DontNeed).unwrap());
    let began = Instant::now();
    let broker = launch.start();
    connect(&broker).send(Method::BasicGet { queue, no_ack: false }).expect("basic.get-ok");
    println!("  restart after SIGKILL: {:.0?}, peak resident {}", began.elapsed(), peak(&broker));
    broker
}

fn drain(mut wire: Wire<Buffered>, count: u64) -> f64 {
    let prefetch_count = BATCH as u16;
    wire.send(Method::BasicQos { prefetch_size: 0, prefetch_count, global: false }).expect("basic.qos-ok");
    wire.consume("backlog", false);
    let began = Instant::now();
    for number in 1..=count {
        assert_eq!(wire.delivery()[..8], number.to_le_bytes());
        if number % 100 == 0 {
            wire.send(Method::BasicAck { delivery_tag: number, multiple: true });
        }
    }
    per_second(count, began)
}

/// Times persistent messages through another queue, one every millisecond, while `work` runs.
fn beside<T: Send>(broker: &Broker, work: impl FnOnce() -> T + Send) -> (T, Vec<Duration>) {
    let mut wire = connect(broker);
    wire.declare("other");
    wire.consume("other", true);
    thread::scope(|scope| {
        let (working, mut latencies) = (scope.spawn(work), Vec::new());
        while !working.is_finished() {
            let began = Instant::now();
            wire.publish("", "other", &[0; 256]).delivery();
            latencies.push(began.elapsed());
            thread::sleep(Duration::from_millis(1));
        }
        latencies.sort();
        (working.join().unwrap(), latencies)
    })
}

fn backlog(count: u64, length: usize) {
    println!("A backlog of {count} messages of {length} B");
    let broker = start();
    connect(&broker).declare("backlog");
    publish(&broker, count, length, |_| "backlog".into());
    let broker = restart(broker, "backlog");
    let wire = connect(&broker);
    let (rate, latencies) = beside(&broker, || drain(wire, count));
    let at = |percent: usize| latencies[(latencies.len() - 1) * percent / 100];
    println!("  cold drain: {rate:.0}/s, peak resident {}", peak(&broker));
    println!("  another queue meanwhile: median {:.0?}, p99 {:.0?}, most {:.0?}", at(50), at(99), at(100));
}

fn queues(count: u64) {
    println!("{count} durable queues with one message of 1 KiB each");
    let (broker, name) = (start(), |number: u64| format!("queue-{number}"));
    // Each connection waits for a sync at every declare, and many share one.
    let (mut wires, began): (Vec<_>, _) = ((0..500).map(|_| connect(&broker)).collect(), Instant::now());
    for (index, number) in (0..wires.len()).cycle().zip(1..=count) {
        wires[index].send(wire::declaration(&name(number), false, true));
    }
    wires.iter_mut().for_each(|wire| wire.send(wire::declaration(&name(1), false, false)).flush().unwrap());
    wires.into_iter().for_each(|mut wire| wire.expect("queue.declare-ok"));
    println!("  declare: {:.0}/s", per_second(count, began));
    publish(&broker, count, 1024, name);
    let broker = restart(broker, &name(1));
    let mut wire = connect(&broker);
    assert!((2..=count).all(|number| wire.get(&name(number)).unwrap()[..8] == number.to_le_bytes()));
    println!("  all came back, from {} files", files(broker.launch()).count());
}

fn main() {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    // `cargo test --all-targets` runs this too, without the flag.
    if !arguments.iter().any(|argument| argument == "--bench") {
        return;
    }
    let is_wanted = |name: &str| arguments.len() == 1 || arguments.iter().any(|argument| argument == name);
    // Not /tmp, where a sync may be to memory.
    tempfile::env::override_temp_dir(env!("CARGO_TARGET_TMPDIR").as_ref()).unwrap();
    let mut cores = CpuSet::new();
    cores.set(1);
    sched_setaffinity(None, &cores).expect("a second core");
    if is_wanted("backlog") {
        backlog(2_000_000, 1024);
    }
    if is_wanted("tenfold") {
        backlog(20_000_000, 1024);
    }
    if is_wanted("queues") {
        queues(100_000);
    }
}
