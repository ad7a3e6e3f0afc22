//! What it costs a message to cross to another shard and back.
//!
//! One connection publishes and consumes, through a queue on its own shard and then through one on the other.
//! This program shares core 1 with shard 1, so both places of the connection are tried.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use leveret::amqp::{Method, Table, write_content};

use crate::footprint::{cpu_time, start_on_two_cores};
use crate::support::Broker;
use crate::support::wire::{self, Wire};

const FRAME_MAX: u32 = 128 << 10;
const BATCH_BYTES: usize = 128 << 10;
const BATCHES_IN_FLIGHT: usize = 8;
const ROUNDS: usize = 5;
const ROUND_TIME: Duration = Duration::from_millis(200);

pub fn hop() {
    println!("A queue on the connection's shard, and one on the other (medians of {ROUNDS} rounds)");
    let broker = start_on_two_cores();
    let queues = ["q0", "q1"].map(|name| {
        broker.wire().declare(name);
        (shard_of(&broker, name), name)
    });
    for shard in [0, 1] {
        let queue = |near| queues.iter().find(|queue| (queue.0 == shard) == near).expect("one on each").1;
        for size in [16, 1024] {
            let round = |near| Circuit::new(&broker, shard, queue(near), size).measure(&broker);
            let rounds: Vec<_> = (0..ROUNDS).map(|_| [true, false].map(round)).collect();
            let [cpu, latency] = [0, 1].map(|figure| {
                [0, 1].map(|place| median(rounds.iter().map(|round| round[place][figure]).collect()))
            });
            println!("  {size} B, connection on shard {shard}");
            for (name, [near, far]) in [("broker CPU a message", cpu), ("latency", latency)] {
                let added = far.as_nanos() as i64 - near.as_nanos() as i64;
                println!("    {name}: {near:.1?} and {far:.1?}; both crossings add {added} ns");
            }
        }
    }
}

fn shard_of(broker: &Broker, queue: &str) -> u64 {
    broker.api().get(&format!("queues/%2F/{queue}"))["shard"].as_u64().expect("a shard")
}

fn median(mut times: Vec<Duration>) -> Duration {
    times.sort();
    times[times.len() / 2]
}

/// A client that does little but copy bytes, so that the broker is kept busy and its batches stay full.
struct Circuit {
    socket: TcpStream,
    queue: &'static str,
    content: Vec<u8>,
    delivered: u64,
    input: Vec<u8>,
}

impl Circuit {
    /// The kernel chooses a connection's shard, and an exclusive queue shows which it was.
    fn new(broker: &Broker, shard: u64, queue: &'static str, size: usize) -> Self {
        loop {
            let socket = wire::connect(broker.amqp());
            let mut wire = Wire::over(socket.try_clone().unwrap()).log_in("guest", "guest", "/").unwrap();
            let own = format!("own-{}", fastrand::u64(..));
            wire.send(Method::QueueDeclare {
                queue: &own,
                passive: false,
                durable: false,
                exclusive: true,
                auto_delete: false,
                no_wait: false,
                arguments: Table::default(),
            });
            wire.expect("queue.declare-ok");
            if shard_of(broker, &own) == shard {
                wire.consume(queue, true);
                let mut content = Vec::new();
                write_content(&mut content, 1, &[0, 0], &vec![7; size], FRAME_MAX);
                return Self { socket, queue, content, delivered: 0, input: Vec::new() };
            }
        }
    }

    fn with_content(&self, method: Method) -> Vec<u8> {
        let mut bytes = Vec::new();
        method.encode(1, &mut bytes);
        bytes.extend_from_slice(&self.content);
        bytes
    }

    /// Reads so many deliveries, which all have one length, and checks the last.
    fn receive(&mut self, count: usize) {
        self.delivered += count as u64;
        let last = self.with_content(Method::BasicDeliver {
            consumer_tag: self.queue,
            delivery_tag: self.delivered,
            redelivered: false,
            exchange: "",
            routing_key: self.queue,
        });
        self.input.resize(count * last.len(), 0);
        self.socket.read_exact(&mut self.input).unwrap();
        assert!(self.input.ends_with(&last), "a wrong delivery");
    }

    /// The CPU time for each message of a flood, and the latency of a message that travels alone.
    fn measure(mut self, broker: &Broker) -> [Duration; 2] {
        let (exchange, routing_key) = ("", self.queue);
        let one = self.with_content(Method::BasicPublish {
            exchange,
            routing_key,
            mandatory: false,
            immediate: false,
        });
        let count = BATCH_BYTES / one.len();
        let batch = one.repeat(count);
        let (before, began) = (cpu_time(broker), Instant::now());
        (0..BATCHES_IN_FLIGHT).for_each(|_| self.socket.write_all(&batch).unwrap());
        while began.elapsed() < ROUND_TIME {
            self.receive(count);
            self.socket.write_all(&batch).unwrap();
        }
        (0..BATCHES_IN_FLIGHT).for_each(|_| self.receive(count));
        let cpu = cpu_time(broker).saturating_sub(before).div_f64(self.delivered as f64);

        let (began, mut latencies) = (Instant::now(), Vec::new());
        while began.elapsed() < ROUND_TIME {
            let sent = Instant::now();
            self.socket.write_all(&one).unwrap();
            self.receive(1);
            latencies.push(sent.elapsed());
        }
        // The next round's consumer must be the queue's only one.
        let cancel = Method::BasicCancel { consumer_tag: self.queue, no_wait: false };
        Wire::over(self.socket).send(cancel).expect("basic.cancel-ok");
        [cpu, median(latencies)]
    }
}
