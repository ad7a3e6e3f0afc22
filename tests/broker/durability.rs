//! Kills under load, a full volume, and damage.

use std::collections::BTreeSet;
use std::fs;
use std::io::{self, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::process::Command;
use std::thread;

use leveret::amqp::Method;
use serde_json::Value;

use crate::support::wire::Wire;
use crate::support::{Broker, Launch, eventually, run};

const MIB: u64 = 1 << 20;

fn body(number: u64, length: usize) -> Vec<u8> {
    number.to_le_bytes().repeat(length / 8)
}

fn number_of(received: &[u8]) -> u64 {
    let number = u64::from_le_bytes(received[..8].try_into().unwrap());
    assert!(received == body(number, received.len()), "message {number} is damaged");
    number
}

fn publisher(broker: &Broker) -> Wire {
    let mut wire = broker.wire();
    wire.send(Method::ConfirmSelect { no_wait: false }).expect("confirm.select-ok");
    wire
}

/// Reads confirms until all up to `tag` are in. `confirmed` holds the tags so far.
fn await_confirms(wire: &mut Wire, confirmed: &mut BTreeSet<u64>, tag: u64) {
    while (confirmed.range(..=tag).count() as u64) < tag {
        match wire.next() {
            Method::BasicAck { delivery_tag, multiple: true } => confirmed.extend(1..=delivery_tag),
            Method::BasicAck { delivery_tag, multiple: false } => _ = confirmed.insert(delivery_tag),
            other => panic!("expected a confirm, got {other:?}"),
        }
    }
}

fn publish_confirmed(mut wire: Wire, queue: &str, numbers: Range<u64>, length: usize) {
    let mut confirmed = BTreeSet::new();
    for (tag, number) in (1..).zip(numbers.clone()) {
        wire.publish("", queue, &body(number, length));
        if tag % 50 == 0 || number + 1 == numbers.end {
            await_confirms(&mut wire, &mut confirmed, tag);
        }
    }
}

/// The number of the next delivery, which is acknowledged, and whether it is marked as redelivered.
fn receive(wire: &mut Wire) -> (u64, bool) {
    let Method::BasicDeliver { delivery_tag, redelivered, .. } = wire.next() else {
        panic!("not a delivery")
    };
    let number = number_of(&wire.body());
    wire.send(Method::BasicAck { delivery_tag, multiple: false });
    (number, redelivered)
}

fn consumer(broker: &Broker, queue: &str) -> Wire {
    let mut wire = broker.wire();
    wire.send(Method::BasicQos { prefetch_size: 0, prefetch_count: 100, global: false })
        .expect("basic.qos-ok");
    wire.consume(queue, false);
    wire
}

fn drain(broker: &Broker, queue: &str) -> Vec<(u64, bool)> {
    let count = broker.wire().count(queue);
    let mut wire = consumer(broker, queue);
    let received = (0..count).map(|_| receive(&mut wire)).collect();
    // Its answer follows the last acknowledgement.
    wire.count(queue);
    received
}

/// The exit code and the report of `leveret check`.
fn check(launch: &Launch) -> (Option<i32>, Value) {
    let output = run(launch.leveret().args(["check", "--json"]), "");
    (output.status.code(), serde_json::from_slice(&output.stdout).unwrap())
}

#[test]
fn every_confirmed_message_outlives_kills_under_load_and_changes_of_the_shard_count() {
    let (mut random, mut broker) = (fastrand::Rng::with_seed(1), Broker::start(1));
    let mut wire = broker.wire();
    for queue in ["worked", "idle"] {
        wire.declare(queue);
        let (routing_key, no_wait, arguments) = Default::default();
        wire.send(Method::QueueBind { queue, exchange: "amq.fanout", routing_key, no_wait, arguments });
        wire.expect("queue.bind-ok");
    }
    let (mut next, mut promised, mut received) = (0, BTreeSet::new(), BTreeSet::new());
    for shards in [1, 1, 3, 3, 2, 1, 1, 1] {
        let (mut wire, mut worker) = (publisher(&broker), consumer(&broker, "worked"));
        let (first, mut confirmed) = (next, BTreeSet::new());
        for batch in 0..random.u64(2..20) {
            for _ in 0..50 {
                wire.publish("amq.fanout", "", &body(next, 8 << random.usize(..14)));
                next += 1;
            }
            // The last batch is always in flight.
            wire.flush().unwrap();
            await_confirms(&mut wire, &mut confirmed, batch * 50);
            received.extend((0..random.usize(..45)).map(|_| receive(&mut worker).0));
        }
        let mut launch = broker.kill();
        promised.extend(confirmed.iter().map(|tag| first + tag - 1));
        launch.shards = shards;
        broker = launch.start();
    }
    for (queue, may_be_gone) in [("worked", received), ("idle", BTreeSet::new())] {
        let (found, redelivered): (Vec<_>, Vec<_>) = drain(&broker, queue).into_iter().unzip();
        assert!(found.is_sorted_by(|one, next| one < next) && !redelivered.contains(&false), "{queue}");
        let lost: Vec<_> =
            promised.difference(&may_be_gone).filter(|n| found.binary_search(n).is_err()).collect();
        assert!(lost.is_empty(), "{queue} lost {lost:?}");
    }
    let (code, report) = check(&broker.stop());
    assert_eq!((code, report["records"].as_u64()), (Some(0), Some(0)), "{report}");
}

#[test]
fn a_clean_stop_forgets_no_acknowledgement_and_marks_only_what_was_delivered() {
    let broker = Broker::start(1);
    let mut wire = broker.wire();
    wire.declare("orders");
    publish_confirmed(publisher(&broker), "orders", 0..4, 8);
    assert_eq!(wire.get("orders"), Some(body(0, 8)));
    wire.send(Method::BasicGet { queue: "orders", no_ack: false }).expect("basic.get-ok");
    assert_eq!(drain(&broker.stop().start(), "orders"), [(1, true), (2, false), (3, false)]);
}

/// A broker whose data is on a volume of 160 MiB that only it can see, if this machine allows that.
fn on_small_volume(launch: Launch) -> Option<Broker> {
    let script = r#"mkdir data && exec unshare -Urm /bin/sh -c \
        'mount -t tmpfs -o size=160m,mode=700 tmpfs data && exec "$@"' sh "$@""#;
    start_with_mounts(launch, script)
}

fn start_with_mounts(mut launch: Launch, script: &'static str) -> Option<Broker> {
    let trial =
        Command::new("unshare").args(["-Urm", "mount", "-t", "tmpfs", "tmpfs"]).arg(launch.path("")).output();
    if !trial.is_ok_and(|output| output.status.success()) {
        // Not `eprintln!`, which the test runner would hide.
        io::stderr()
            .write_all(b"SKIPPED: the full volume test needs `unshare -Urm` to mount a tmpfs\n")
            .unwrap();
        return None;
    }
    launch.limits = script;
    Some(launch.variable("PATH", &std::env::var("PATH").unwrap()).start())
}

#[test]
fn a_full_volume_holds_publishers_back_until_consumers_make_room() {
    // With the alarm, and without it, so that writes really fail.
    for (config, full_below) in [("", 40 * MIB), ("disk_free_limit.absolute = 0", 8 * MIB)] {
        let Some(broker) = on_small_volume(Launch::new(1).config(config)) else { return };
        let free_bytes = || {
            let volume = rustix::fs::statvfs(broker.proc("cwd/data")).unwrap();
            volume.f_bavail * volume.f_frsize
        };
        broker.wire().declare("orders");
        let (wire, count) = (publisher(&broker), 4000);
        let publishing = thread::spawn(move || publish_confirmed(wire, "orders", 0..count, 64 << 10));
        eventually("the volume is full", || (free_bytes() < full_below).then_some(()));
        broker.await_log("WARN");
        assert!(!publishing.is_finished());

        let mut wire = consumer(&broker, "orders");
        assert!((0..count).all(|number| receive(&mut wire) == (number, false)));
        wire.flush().unwrap();
        publishing.join().unwrap();
        eventually("the room is back", || (free_bytes() > 40 * MIB).then_some(()));
    }
}

#[test]
fn a_first_start_that_finds_no_room_spoils_nothing() {
    let script = r#"mkdir data && exec unshare -Urm /bin/sh -c 'mount -t tmpfs -o size=4k tmpfs data &&
        ! timeout 60 "$@" && mount -o remount,size=160m data && exec "$@"' sh "$@""#;
    let Some(broker) = start_with_mounts(Launch::new(1), script) else { return };
    assert!(broker.log().contains("No space left"));
    assert_eq!(broker.wire().declare("orders"), 0);
}

#[test]
fn a_stop_that_a_hung_disk_holds_up_is_given_up() {
    let mut broker = Broker::start(1);
    broker.wire().declare("orders");
    publish_confirmed(publisher(&broker), "orders", 0..1, 8);
    // Opening a pipe that nobody reads never returns.
    let stop_file = broker.launch().path("data/messages/1-0.stop");
    rustix::fs::mkfifoat(rustix::fs::CWD, &stop_file, rustix::fs::Mode::RWXU).unwrap();
    broker.signal(rustix::process::Signal::TERM);
    assert_eq!(broker.wait().code(), Some(1));
    assert!(broker.log().contains("gave up"));
    fs::remove_file(stop_file).unwrap();
    assert_eq!(drain(&broker.kill().start(), "orders"), [(0, true)]);
}

fn files(launch: &Launch) -> Vec<(PathBuf, Vec<u8>)> {
    let entries =
        ["data", "data/messages"].into_iter().flat_map(|folder| fs::read_dir(launch.path(folder)).unwrap());
    let paths = entries.map(|entry| entry.unwrap().path()).filter(|path| path.is_file());
    let paths: BTreeSet<_> = paths.filter(|path| !path.ends_with("reserve")).collect();
    paths.into_iter().map(|path| (path.clone(), fs::read(path).unwrap())).collect()
}

#[test]
fn check_finds_damage_and_changes_nothing_and_the_broker_serves_the_rest() {
    let broker = Broker::start(1);
    broker.wire().declare("orders");
    publish_confirmed(publisher(&broker), "orders", 0..200, 64 << 10);
    let refused = run(broker.launch().leveret().arg("check"), "");
    assert!(String::from_utf8_lossy(&refused.stderr).contains("in use") && !refused.status.success());
    let launch = broker.kill();
    assert_eq!(check(&launch).1["records"], 200);

    let (segment, _) = files(&launch)
        .into_iter()
        .find(|(path, _)| path.extension().is_some_and(|it| it == "segment"))
        .unwrap();
    fs::File::options().write(true).open(segment).unwrap().write_all_at(b"?", 1000).unwrap();
    let before = files(&launch);
    let (code, report) = check(&launch);
    assert!(files(&launch) == before);
    let damage = &report["damage"][0];
    assert_eq!(
        (code, &damage["queue_name"], &damage["lost_messages"]),
        (Some(1), &"orders".into(), &1.into())
    );

    let broker = launch.start();
    let mut wire = consumer(&broker, "orders");
    assert!((1..200).all(|number| receive(&mut wire).0 == number));
    broker.await_log("damaged messages are lost");
    let (code, report) = check(&broker.stop());
    assert_eq!((code, report["set_aside"].as_array().map(Vec::len)), (Some(0), Some(1)));
}

#[test]
fn messages_are_not_dropped_for_want_of_their_topology() {
    let broker = Broker::start(1);
    broker.wire().declare("orders");
    publish_confirmed(publisher(&broker), "orders", 0..1, 8);
    let launch = broker.stop();
    let mut topology = fs::read(launch.path("data/topology.redb")).unwrap();
    for at in 0..topology.len() - 6 {
        if topology[at..].starts_with(b"orders") {
            topology[at] = b'O';
        }
    }
    fs::write(launch.path("data/topology.redb"), topology).unwrap();
    assert_eq!(check(&launch).0, Some(1));
    fs::remove_file(launch.path("data/topology.redb")).unwrap();
    assert!(launch.refusal().contains("topology.redb\" is missing"));
}

#[test]
fn a_backlog_is_read_back_although_it_cannot_be_locked_in_memory() {
    let Some(broker) = on_small_volume(Launch::new(1)) else { return };
    broker.wire().declare("orders");
    publish_confirmed(publisher(&broker), "orders", 0..200, 64 << 10);
    // In its own namespace even root is held to the limit.
    let pid = broker.proc("").file_name().unwrap().to_str().unwrap().parse().unwrap();
    let none = rustix::process::Rlimit { current: Some(0), maximum: Some(0) };
    rustix::process::prlimit(rustix::process::Pid::from_raw(pid), rustix::process::Resource::Memlock, none)
        .unwrap();
    assert!(drain(&broker, "orders").into_iter().eq((0..200).map(|number| (number, false))));
}
