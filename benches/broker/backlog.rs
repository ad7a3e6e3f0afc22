//! Backlogs: resident size, restart time, a cold drain, many queues.

use std::time::Instant;

use leveret::amqp::Method;

use crate::rig::{Client, beside, connect, files, peak, per_second, publish_all, restart, start, summary};
use crate::support::{Broker, wire};

const BATCH: u64 = 1000;

fn publish(broker: &Broker, count: u64, length: usize, queue: impl Fn(u64) -> String) {
    let mut body = vec![7; length];
    publish_all(broker, count, |wire, number| {
        body[..8].copy_from_slice(&number.to_le_bytes());
        wire.publish("", &queue(number), &body);
    });
}

fn get_one(queue: &str) -> impl FnOnce(&mut Client) {
    move |wire| wire.send(Method::BasicGet { queue, no_ack: false }).expect("basic.get-ok")
}

fn drain(mut wire: Client, count: u64) -> f64 {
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

pub fn backlog(count: u64, length: usize) {
    println!("A backlog of {count} messages of {length} B");
    let broker = start();
    connect(&broker).declare("backlog");
    publish(&broker, count, length, |_| "backlog".into());
    let broker = restart(broker, get_one("backlog"));
    let wire = connect(&broker);
    let (rate, latencies) = beside(&broker, || drain(wire, count));
    println!("  cold drain: {rate:.0}/s, peak resident {}", peak(&broker));
    println!("  another queue meanwhile: {}", summary(latencies));
}

pub fn queues(count: u64) {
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
    let broker = restart(broker, get_one(&name(1)));
    let mut wire = connect(&broker);
    assert!((2..=count).all(|number| wire.get(&name(number)).unwrap()[..8] == number.to_le_bytes()));
    println!("  all came back, from {} files", files(broker.launch()).count());
}
