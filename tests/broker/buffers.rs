//! Clients that are slow, deaf or many meet bounded buffers, and harm nobody else.

use std::io::{ErrorKind, Read, Write};
use std::time::Duration;

use leveret::amqp::Method;

use crate::SHARD_COUNTS;
use crate::support::wire::{self, Wire};
use crate::support::{Broker, Launch, eventually};

const MIB: u64 = 1 << 20;

#[track_caller]
fn assert_serves(client: &mut Wire) {
    client.declare("witness");
    assert_eq!(client.publish("", "witness", b"alive").get("witness").unwrap(), b"alive");
}

#[test]
fn a_consumer_that_stops_reading_leaves_its_messages_on_disk() {
    for broker in SHARD_COUNTS.map(Broker::start) {
        let (mut publisher, mut consumer) = (broker.wire(), broker.wire());
        consumer.declare("backlog");
        consumer.consume("backlog", true);
        let before = broker.peak_resident_bytes();
        let body = |number: u32| number.to_be_bytes().repeat(8 * 1024);
        for number in 0..8192 {
            publisher.publish("", "backlog", &body(number)).flush().unwrap();
        }
        assert!(publisher.count("backlog") > 7000);
        assert_serves(&mut publisher);
        let growth = broker.peak_resident_bytes() - before;
        assert!(growth < 96 * MIB, "256 MiB of backlog took {} MiB", growth / MIB);
        (0..8192).for_each(|number| assert!(consumer.delivery() == body(number)));
    }
}

#[test]
fn a_client_that_asks_and_never_reads_is_no_longer_read() {
    for broker in SHARD_COUNTS.map(Broker::start) {
        let (mut deaf, before) = (broker.wire(), broker.peak_resident_bytes());
        deaf.stream.set_write_timeout(Some(Duration::from_secs(2))).unwrap();
        let stalled = (0..512).find_map(|_| {
            for _ in 0..16 {
                deaf.send(Method::BasicPublish {
                    exchange: "",
                    routing_key: "",
                    mandatory: true,
                    immediate: false,
                });
                leveret::amqp::write_content(&mut deaf.unsent, 1, &[0, 0], &[0; 65_536], 131_072);
            }
            deaf.flush().err()
        });
        assert_eq!(stalled.map(|error| error.kind()), Some(ErrorKind::WouldBlock));
        assert!(broker.peak_resident_bytes() - before < 32 * MIB);
        assert_serves(&mut broker.wire());
    }
}

#[test]
fn half_open_connections_cost_little_and_are_dropped() {
    for shards in SHARD_COUNTS {
        let broker = Launch::new(shards).config("handshake_timeout = 3000").start();
        let mut client = broker.wire();
        assert_serves(&mut client);
        let before = broker.peak_resident_bytes();
        let mut silent: Vec<_> = (0..300).map(|_| wire::connect(broker.amqp())).collect();
        silent.iter_mut().step_by(2).for_each(|stream| stream.write_all(b"AMQP").unwrap());
        assert_serves(&mut client);
        for mut stream in silent {
            stream.read_to_end(&mut Vec::new()).unwrap();
        }
        assert!(broker.peak_resident_bytes() - before < 8 * MIB);
    }
}

#[test]
fn running_out_of_descriptors_refuses_new_connections_and_harms_no_old_one() {
    let mut launch = Launch::new(1);
    launch.limits = "ulimit -n 200";
    let broker = launch.start();
    let log_in = || Wire::dial(broker.amqp()).log_in("guest", "guest", "/").ok();
    let mut admitted: Vec<_> = (0..200).map_while(|_| log_in()).collect();
    assert!((50..200).contains(&admitted.len()), "{} were admitted", admitted.len());
    admitted[0].declare("orders");
    admitted[0]
        .send(Method::ConfirmSelect { no_wait: true })
        .publish("", "orders", b"paid")
        .expect("basic.ack");
    broker.cli(&["status"]);
    assert!(broker.log().contains("refusing new connections"));
    admitted.pop();
    eventually("a place is free", log_in);
}

#[test]
fn the_last_words_reach_a_client_that_is_still_sending() {
    let broker = Broker::start(1);
    let mut stream = wire::connect(broker.amqp());
    stream.write_all(&b"GET / HTTP/1.1\r\n".repeat(500_000)).unwrap();
    let mut answer = Vec::new();
    stream.read_to_end(&mut answer).unwrap();
    assert_eq!(answer, b"AMQP\0\0\x09\x01");
}
