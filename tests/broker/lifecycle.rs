//! Starting, failing to start, and stopping.

use std::fs;
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;

use leveret::amqp::Method;
use rustix::process::Signal;

use crate::SHARD_COUNTS;
use crate::support::{Broker, Launch, eventually};

#[track_caller]
fn assert_one_line(text: &str, parts: &[&str]) {
    assert_eq!(text.lines().count(), 1, "{text}");
    assert!(parts.iter().all(|part| text.contains(part)), "{text}");
}

#[test]
fn a_port_that_another_broker_shares_among_its_shards_is_taken() {
    let first = Broker::start(3);
    let address = first.amqp().to_string();
    assert_one_line(
        &Launch::new(3).with(&["--amqp-listen", &address]).refusal(),
        &[&address, "in use", "--amqp-listen"],
    );
    assert_eq!(first.wire().declare("still-here"), 0);
}

#[test]
fn a_taken_http_port_is_named_before_any_data_is_made() {
    let (other, parent) = (TcpListener::bind("127.0.0.1:0").unwrap(), tempfile::tempdir().unwrap());
    let (address, data) = (other.local_addr().unwrap().to_string(), parent.path().join("data"));
    let launch = Launch::new(1).with(&["--http-listen", &address, "--data-dir", data.to_str().unwrap()]);
    assert_one_line(&launch.refusal(), &[&address, "--http-listen"]);
    assert!(!data.exists());
}

#[test]
fn a_folder_in_use_is_refused_and_its_broker_is_unharmed() {
    let first = Broker::start(1);
    let data = first.launch().path("data");
    assert_one_line(
        &Launch::new(1).with(&["--data-dir", data.to_str().unwrap()]).refusal(),
        &["in use", "--data-dir"],
    );
    first.cli(&["status"]);
}

#[test]
fn too_little_locked_memory_for_io_uring_is_explained() {
    let mut launch = Launch::new(2);
    launch.limits = "ulimit -l 64";
    assert_one_line(&launch.refusal(), &["io_uring", "ulimit -l"]);
}

#[test]
fn data_goes_to_the_users_folder_by_default_and_is_private() {
    let home = tempfile::tempdir().unwrap();
    let mut launch = Launch::new(1).variable("HOME", home.path().to_str().unwrap());
    launch.limits = "umask 0 && unset LEVERET_DATA_DIR";
    let (broker, data) = (launch.start(), home.path().join(".local/share/leveret"));
    assert!(broker.start_lines.contains(data.to_str().unwrap()), "{}", broker.start_lines);
    for entry in fs::read_dir(data).unwrap().map(Result::unwrap) {
        assert_eq!(entry.metadata().unwrap().permissions().mode() & 0o077, 0, "{entry:?}");
    }
}

#[test]
fn several_addresses_are_served() {
    let broker = Launch::new(2).with(&["--amqp-listen", "127.0.0.1:0,127.0.0.2:0"]).start();
    for host in ["amqp://127.0.0.1", "amqp://127.0.0.2"] {
        crate::support::wire::Wire::dial(broker.address(host)).log_in("guest", "guest", "/").unwrap();
    }
}

#[test]
fn a_signal_closes_clients_with_320_and_exits_cleanly() {
    for (shards, signal) in SHARD_COUNTS.into_iter().zip([Signal::TERM, Signal::INT]) {
        let mut broker = Broker::start(shards);
        let mut clients: Vec<_> = (0..6).map(|_| broker.wire()).collect();
        let _silent = crate::support::wire::connect(broker.amqp());
        broker.signal(signal);
        for client in &mut clients {
            assert!(matches!(client.next(), Method::ConnectionClose { reply_code: 320, .. }));
        }
        assert_eq!(broker.wait().code(), Some(0));
    }
}

#[test]
fn a_clean_stop_forgets_no_acknowledgement_from_any_shard() {
    let broker = Broker::start(3);
    let queues: Vec<_> = (0..6).map(|number| format!("queue-{number}")).collect();
    let mut client = broker.wire();
    for queue in &queues {
        client.declare(queue);
        client.publish("", queue, b"first").publish("", queue, b"second");
        client.send(Method::BasicGet { queue, no_ack: false }).expect("basic.get-ok");
        client.body();
    }
    client.send(Method::BasicAck { delivery_tag: 6, multiple: true });
    client
        .send(Method::BasicQos { prefetch_size: 0, prefetch_count: 1, global: false })
        .expect("basic.qos-ok");
    let mut launch = broker.stop();
    launch.shards = 2;
    let broker = launch.start();
    let mut client = broker.wire();
    for queue in &queues {
        assert_eq!((client.get(queue), client.get(queue)), (Some(b"second".to_vec()), None));
    }
}

#[test]
fn sixteen_shards_pass_messages_under_the_usual_limit_of_locked_memory() {
    let mut launch = Launch::new(16);
    launch.limits = "{ ulimit -l 8192 || true; }";
    let broker = launch.start();
    let (mut publisher, mut consumer) = (broker.wire(), broker.wire());
    for queue in (0..32).map(|number| number.to_string()) {
        consumer.declare(&queue);
        consumer.consume(&queue, true);
        publisher.publish("", &queue, queue.as_bytes()).flush().unwrap();
        assert_eq!(consumer.delivery(), queue.as_bytes());
    }
    drop((publisher, consumer));
    broker.stop();
}

#[test]
fn the_shards_of_an_idle_broker_come_to_rest() {
    let broker = Broker::start(3);
    let mut client = broker.wire();
    client.declare("quiet");
    assert_eq!(client.publish("", "quiet", b"x").get("quiet").unwrap(), b"x");
    let run_times = || {
        let threads = fs::read_dir(broker.proc("task")).unwrap().map(|entry| entry.unwrap().path());
        let read = |thread: &std::path::Path, name| fs::read_to_string(thread.join(name)).unwrap_or_default();
        let shards = threads.filter(|thread| read(thread, "comm").starts_with("shard-"));
        shards.map(|thread| read(&thread, "schedstat") + &read(&thread, "stat")).collect::<Vec<_>>()
    };
    eventually("no shard runs for half a second", || {
        let before = run_times();
        std::thread::sleep(std::time::Duration::from_millis(500));
        (before.len() >= 3 && run_times() == before).then_some(())
    });
}
