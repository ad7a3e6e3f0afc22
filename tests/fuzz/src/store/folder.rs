//! A folder with every kind of lane, and a broker that serves what is left of it.

use std::collections::BTreeSet;
use std::sync::Arc;

use leveret::amqp::{Method, Properties};
use leveret::message::Now;
use leveret::store::{Disk, MemoryDisk, Options};

use crate::client::{Arguments, Client, table};
use crate::format::{self, Record};
use crate::world::World;

/// A target comes after the queues that feed it.
const QUEUES: [&str; 9] = ["plain", "twin", "ranked", "stream", "retry", "unique", "source", "lost", "full"];

#[derive(Clone)]
pub struct File {
    pub name: String,
    pub bytes: Vec<u8>,
    pub records: Arc<[Record]>,
}

pub struct Folder {
    pub files: Vec<File>,
    now: Now,
}

fn body(number: u16) -> Vec<u8> {
    number.to_le_bytes().repeat(20 + usize::from(number % 7) * 30)
}

pub fn is_intact(received: &[u8]) -> bool {
    received.first_chunk().is_some_and(|&number| received == body(u16::from_le_bytes(number)))
}

/// The same ids each time.
fn declared() -> (World, Client) {
    let mut world = World::new(1, 2, Options { reserve_bytes: 4096, ..Options::small() });
    let mut client = Client::connect(&mut world);
    let exchange = ("x-dead-letter-exchange", "".into());
    let arguments: [Arguments; 9] = [
        &[],
        &[("x-message-ttl", 60_000.into())],
        &[("x-max-priority", 2.into())],
        &[("x-queue-type", "stream".into()), ("x-max-age", "1D".into())],
        &[("x-delivery-limit", 5.into()), ("x-delayed-retry-min", 50.into())],
        &[("x-message-deduplication", true.into())],
        &[exchange, ("x-dead-letter-routing-key", "full".into()), ("x-max-length", 1.into())],
        &[
            ("x-dead-letter-exchange", "amq.direct".into()),
            ("x-dead-letter-strategy", "at-least-once".into()),
            ("x-max-length", 1.into()),
        ],
        &[("x-max-length", 1.into()), ("x-overflow", "reject-publish".into())],
    ];
    for (queue, arguments) in QUEUES.into_iter().zip(arguments) {
        client.declare(&mut world, queue, arguments);
    }
    client.declare_exchange(&mut world, "later", "x-delayed-message", &[("x-delayed-type", "fanout".into())]);
    for (queue, exchange) in
        [("plain", "amq.fanout"), ("twin", "amq.fanout"), ("ranked", "amq.fanout"), ("plain", "later")]
    {
        client.bind(&mut world, queue, exchange, "");
    }
    (world, client)
}

fn publish(client: &mut Client, exchange: &str, key: &str, number: u16) {
    let (id, headers) = (number.to_string(), table(&[("x-delay", (100 - i64::from(number % 50)).into())]));
    let properties = Properties {
        delivery_mode: Some(2),
        priority: Some(number as u8 % 3),
        message_id: Some(id.as_bytes()),
        headers: Some(headers.as_table()),
        ..Properties::default()
    };
    client.publish(exchange, key, properties, &body(number));
}

impl Folder {
    pub fn make(is_clean: bool) -> Self {
        let (mut world, mut client) = declared();
        let batches = [("", "plain", 50), ("", "stream", 20), ("later", "", 30), ("amq.fanout", "", 6)];
        let others = ["retry", "unique", "source", "lost"].map(|queue| ("", queue, 4));
        let places =
            batches.into_iter().chain(others).flat_map(|(exchange, key, count)| vec![(exchange, key); count]);
        for (number, (exchange, key)) in (0..).zip(places) {
            publish(&mut client, exchange, key, number);
            if number % 8 == 0 {
                world.settle();
            }
        }
        let held: Vec<_> = (0..8).map(|_| client.get(&mut world, "plain").unwrap()).collect();
        held.iter().step_by(3).for_each(|delivery| client.ack(delivery.tag));
        let returned = client.get(&mut world, "retry").unwrap();
        client.reject(returned.tag, true);
        world.pass(45);
        if is_clean {
            assert!(world.stop())
        } else {
            world.kill(false)
        }

        let file = |name: String| {
            let bytes = world.disk.map(&name, 0..world.disk.length(&name).unwrap()).unwrap().to_vec();
            File { records: format::records(&name, &bytes).into(), name, bytes }
        };
        Self { files: world.disk.list().unwrap().into_iter().map(file).collect(), now: world.now }
    }

    /// Starts on the disk, takes every message, and restarts. `None` if the first start is refused.
    pub fn serve(&self, disk: Arc<MemoryDisk>, shard_count: u16) -> Option<BTreeSet<Vec<u8>>> {
        let (mut world, _) = declared();
        world.kill(false);
        (world.disk, world.now) = (disk, self.now);
        world.start(shard_count).ok()?;
        let (mut client, mut served) = (Client::connect(&mut world), BTreeSet::new());
        client.bind(&mut world, "plain", "amq.direct", "lost");
        client.call(&mut world, Method::BasicQos { prefetch_size: 0, prefetch_count: 500, global: false });
        for queue in QUEUES {
            let offset = table(&[("x-stream-offset", "first".into())][..usize::from(queue == "stream")]);
            let (no_local, no_ack, exclusive, no_wait, arguments) =
                (false, false, false, true, offset.as_table());
            client.send(Method::BasicConsume {
                queue,
                consumer_tag: queue,
                no_local,
                no_ack,
                exclusive,
                no_wait,
                arguments,
            });
        }
        for number in 1000..1004 {
            world.jump(200);
            world.settle();
            let (exchange, key) =
                [("later", ""), ("amq.fanout", ""), ("", "stream"), ("", "unique")][usize::from(number % 4)];
            publish(&mut client, exchange, key, number);
            for delivery in client.take_deliveries() {
                // Some stay, so that the segments are compacted and their summaries written again.
                if delivery.tag % 16 != 0 {
                    client.ack(delivery.tag);
                }
                served.insert(delivery.body);
            }
        }
        for _ in 0..2 {
            world.jump(3000);
            world.settle();
        }
        served.extend(client.take_deliveries().into_iter().map(|delivery| delivery.body));
        drop(client);
        assert!(world.stop());
        world.start(shard_count).expect("a broker opens what it has left");
        world.settle();
        Some(served)
    }
}
