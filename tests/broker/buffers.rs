//! Clients that are slow, deaf or many meet bounded buffers, and harm nobody else.

use std::fs;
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
    SHARD_COUNTS.into_iter().for_each(run_out_of_descriptors);
}

fn run_out_of_descriptors(shards: u16) {
    let mut launch = Launch::new(shards);
    launch.limits = "ulimit -n 220";
    let broker = launch.start();
    let log_in = || Wire::dial(broker.amqp()).log_in("guest", "guest", "/").ok();
    let mut admitted: Vec<_> = (0..200).map_while(|_| log_in()).collect();
    assert!((50..200).contains(&admitted.len()), "{} were admitted", admitted.len());
    let _idle_browsers: Vec<_> = (0..100).map(|_| wire::connect(broker.http())).collect();

    // More queues than there are descriptors left, each with enough to go to a file.
    let (queues, rounds) = (Vec::from_iter((0..100).map(|number| format!("orders {number}"))), 4);
    let body = |queue: &str, round: u8| [queue.as_bytes(), &[round; 128 << 10]].concat();
    let old = &mut admitted[0];
    old.send(Method::ConfirmSelect { no_wait: true });
    for queue in &queues {
        old.declare(queue);
        (0..rounds).for_each(|round| old.publish("", queue, &body(queue, round)).expect("basic.ack"));
    }
    eventually("most queues have spilled", || {
        let files = fs::read_dir(broker.launch().path("data/messages")).unwrap();
        let segments =
            files.filter(|file| file.as_ref().unwrap().path().extension() == Some("segment".as_ref()));
        (segments.count() > 80).then_some(())
    });
    assert!(log_in().is_none());
    for round in 0..rounds {
        queues.iter().for_each(|queue| assert!(admitted[1].get(queue) == Some(body(queue, round))));
    }
    assert!(!broker.log().contains("Too many open files"));
    broker.cli(&["status"]);
    eventually("it says so", || broker.log().contains("refusing new connections").then_some(()));
    admitted.pop();
    eventually("a place is free", log_in);
}

#[test]
fn blocked_publishers_that_hang_up_give_their_places_back_during_the_alarm() {
    let broker = Launch::new(1).config("disk_free_limit.absolute = 1000000GB\nconnection_max = 3").start();
    let (api, log_in) = (broker.api(), || Wire::dial(broker.amqp()).log_in("guest", "guest", "/").ok());
    let blocked = || {
        let connections = api.get("connections");
        connections.as_array().unwrap().iter().filter(|connection| connection["state"] == "blocked").count()
    };
    eventually("the alarm is raised", || broker.log().contains("publishers are blocked").then_some(()));
    // The end of the second one's socket is stuck behind what it could not send.
    let mut publishers = Vec::from([1, 16 << 20, 1].map(|size| {
        let mut publisher = broker.wire();
        publisher.stream.set_write_timeout(Some(Duration::from_millis(100))).unwrap();
        assert_eq!(publisher.publish("", "nowhere", &vec![0; size]).flush().is_ok(), size == 1);
        publisher
    }));
    eventually("all are blocked", || (blocked() == 3).then_some(()));
    assert!(log_in().is_none());
    publishers.truncate(1);
    eventually("two are gone", || (blocked() == 1).then_some(()));
    assert!(log_in().is_some());
}

#[test]
fn an_idle_broker_gives_back_the_buffers_of_a_burst() {
    let broker = Broker::start(1);
    let mut wire = broker.wire();
    wire.declare("orders");
    wire.send(Method::ConfirmSelect { no_wait: true });
    let mut pass = |size: usize| {
        for _ in 0..4 {
            wire.publish("", "orders", &vec![1; size]).expect("basic.ack");
            assert_eq!(wire.get("orders").unwrap().len(), size);
        }
    };
    pass(1);
    let before = broker.resident_bytes();
    pass(1900 << 10);
    eventually("the memory is back", || (broker.resident_bytes() < before + 2 * MIB).then_some(()));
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
