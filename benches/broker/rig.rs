//! What the measurements share: a broker on one core, a quick client, and ways to watch both.

use std::io::{self, BufReader, Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};
use std::{fs, thread};

use bytesize::ByteSize;
use leveret::amqp::Method;
use rustix::fs::{Advice, fadvise};

use crate::support::wire::{self, Wire};
use crate::support::{Broker, Launch};

const CONFIRMS_IN_FLIGHT: u64 = 10_000;

pub type Client = Wire<Buffered>;

pub struct Buffered(BufReader<TcpStream>);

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

pub fn connect(broker: &Broker) -> Client {
    let stream = Buffered(BufReader::with_capacity(256 << 10, wire::connect(broker.amqp())));
    Wire::over(stream).log_in("guest", "guest", "/").unwrap()
}

pub fn start() -> Broker {
    let mut launch = Launch::new(1).variable("PATH", &std::env::var("PATH").unwrap());
    launch.limits = "taskset -pc 0 $$ >/dev/null && ulimit -n 1024";
    launch.start()
}

/// Calls `publish` with the numbers from 1, and waits until all is confirmed.
pub fn publish_all(broker: &Broker, count: u64, mut publish: impl FnMut(&mut Client, u64)) {
    let (mut wire, mut confirmed) = (connect(broker), 0);
    wire.send(Method::ConfirmSelect { no_wait: false }).expect("confirm.select-ok");
    let began = Instant::now();
    for sent in 1..=count {
        publish(&mut wire, sent);
        if sent % 100 == 0 {
            wire.flush().unwrap();
        }
        while sent - confirmed >= if sent == count { 1 } else { CONFIRMS_IN_FLIGHT } {
            let Method::BasicAck { delivery_tag, .. } = wire.next() else { panic!("not a confirm") };
            confirmed = confirmed.max(delivery_tag);
        }
    }
    println!("  fill: {:.0}/s, peak resident {}", per_second(count, began), peak(broker));
}

pub fn per_second(count: u64, began: Instant) -> f64 {
    count as f64 / began.elapsed().as_secs_f64()
}

pub fn peak(broker: &Broker) -> ByteSize {
    ByteSize(broker.peak_resident_bytes())
}

pub fn files(launch: &Launch) -> impl Iterator<Item = fs::File> {
    let entries = fs::read_dir(launch.path("data/messages")).unwrap();
    entries.filter_map(|entry| fs::File::open(entry.unwrap().path()).ok())
}

/// Kills the broker, empties the page cache of its messages, and times the start up to the first delivery.
pub fn restart(broker: Broker, take_one: impl FnOnce(&mut Client)) -> Broker {
    let launch = broker.kill();
    files(&launch).for_each(|file| fadvise(file, 0, None, Advice::DontNeed).unwrap());
    let began = Instant::now();
    let broker = launch.start();
    take_one(&mut connect(&broker));
    println!("  restart after SIGKILL: {:.0?}, peak resident {}", began.elapsed(), peak(&broker));
    broker
}

/// Times persistent messages through another queue, one every millisecond, while `work` runs.
pub fn beside<T: Send>(broker: &Broker, work: impl FnOnce() -> T + Send) -> (T, Vec<Duration>) {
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
        (working.join().unwrap(), latencies)
    })
}

pub fn summary(mut times: Vec<Duration>) -> String {
    times.sort();
    let at = |percent: usize| times[(times.len() - 1) * percent / 100];
    format!("median {:.1?}, p99 {:.1?}, most {:.1?}", at(50), at(99), at(100))
}
