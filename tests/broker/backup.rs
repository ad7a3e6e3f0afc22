//! Backups as `docs/backup.md` describes them, each restored in another folder with another number of shards.

use std::collections::BTreeMap;
use std::fs;
use std::process::Command;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::thread;

use leveret::amqp::Method;
use rustix::process::Signal;

use crate::support::{Broker, Launch, eventually, run, succeeded};

const QUEUES: [&str; 3] = ["idle", "also idle", "worked"];
const BATCH: u32 = 100;
const TAKEN: u32 = 5;

fn body(number: u32) -> Vec<u8> {
    number.to_le_bytes().repeat(4 << (number % 12))
}

/// Publishes to all of [`QUEUES`], takes a few from the last, and declares a queue for each batch.
/// `confirmed` counts the batches of which all that was answered.
fn load(broker: &Broker, confirmed: &AtomicU32, goes_on: impl Fn() -> bool) {
    let (mut wire, mut worker) = (broker.wire(), broker.wire());
    for queue in QUEUES {
        wire.declare(queue);
        let (routing_key, no_wait, arguments) = Default::default();
        wire.send(Method::QueueBind { queue, exchange: "amq.fanout", routing_key, no_wait, arguments });
        wire.expect("queue.bind-ok");
    }
    wire.send(Method::ConfirmSelect { no_wait: false }).expect("confirm.select-ok");
    for batch in (0..).take_while(|_| goes_on()) {
        let mut unconfirmed = Vec::from_iter(batch * BATCH..(batch + 1) * BATCH);
        unconfirmed.iter().for_each(|&number| _ = wire.publish("amq.fanout", "", &body(number)));
        wire.flush().unwrap();
        worker.declare(&format!("batch {batch}"));
        while !unconfirmed.is_empty() {
            let Method::BasicAck { delivery_tag, multiple } = wire.next() else { panic!("not a confirm") };
            let last = delivery_tag as u32 - 1;
            unconfirmed.retain(|&number| number > last || (number < last && !multiple));
        }
        (0..TAKEN).for_each(|_| _ = worker.get("worked").unwrap());
        confirmed.store(batch + 1, Ordering::SeqCst);
    }
}

/// Gives the numbers in each queue, which must follow each other.
fn restore(launch: Launch, batches: u32) -> [std::ops::Range<u32>; 3] {
    succeeded(run(launch.leveret().arg("check"), ""));
    let broker = launch.start();
    let mut wire = broker.wire();
    (0..batches).for_each(|batch| assert_eq!(wire.count(&format!("batch {batch}")), 0));
    QUEUES.map(|queue| {
        let count = wire.count(queue);
        wire.consume(queue, true);
        let bodies = Vec::from_iter((0..count).map(|_| wire.delivery()));
        let first = u32::from_le_bytes(*bodies[0].first_chunk().unwrap());
        assert!(bodies.into_iter().eq((first..first + count).map(body)), "{queue}");
        first..first + count
    })
}

#[test]
fn a_copy_of_a_stopped_broker_s_folder_has_exactly_what_it_had() {
    let (broker, confirmed) = (Broker::start(3), AtomicU32::new(0));
    load(&broker, &confirmed, || confirmed.load(Ordering::SeqCst) < 10);
    let (original, copy) = (broker.stop(), Launch::new(2));
    let (folder, archive) = (original.path("data"), copy.path("backup.tar.gz"));
    let script = r#"tar -C "$1" --exclude=reserve -czf "$2" . && mkdir "$3" && tar -C "$3" -xzf "$2""#;
    succeeded(run(
        Command::new("sh").args(["-c", script, "sh"]).args([folder, archive, copy.path("data")]),
        "",
    ));
    drop(original);
    assert_eq!(restore(copy, 10), [0..1000, 0..1000, 50..1000]);
}

/// `None` if a file went while they were read.
fn files(broker: &Broker) -> Option<BTreeMap<String, Vec<u8>>> {
    let names =
        fs::read_dir(broker.launch().path("data/messages")).unwrap().map(|entry| entry.unwrap().file_name());
    let names =
        names.filter(|name| name != "reserve").map(|name| format!("data/messages/{}", name.display()));
    let names = names.chain(["data/format", "data/topology.redb"].map(String::from));
    names.map(|name| Some((name.clone(), fs::read(broker.launch().path(&name)).ok()?))).collect()
}

#[test]
fn a_snapshot_under_load_has_all_that_was_confirmed() {
    let (broker, confirmed, is_over) = (Broker::start(2), AtomicU32::new(0), AtomicBool::new(false));
    let count = || confirmed.load(Ordering::SeqCst);
    let snapshots = thread::scope(|scope| {
        // The count ends it too, should this thread fail.
        scope.spawn(|| load(&broker, &confirmed, || !is_over.load(Ordering::SeqCst) && count() < 500));
        let snapshots = [(1, 1), (3, 8)].map(|(shards, batches)| {
            let wanted = count() + batches;
            eventually("more is confirmed", || (count() >= wanted).then_some(()));
            broker.signal(Signal::STOP);
            // Writes that were under way may still land. Two equal readings show the folder at one moment.
            let (batches, mut last) = (count(), None);
            let snapshot = eventually("the folder is still", || {
                std::mem::replace(&mut last, files(&broker)).filter(|before| Some(before) == last.as_ref())
            });
            broker.signal(Signal::CONT);
            (
                snapshot.into_iter().fold(Launch::new(shards), |copy, (name, bytes)| copy.file(&name, bytes)),
                batches,
            )
        });
        is_over.store(true, Ordering::SeqCst);
        snapshots
    });
    drop(broker);
    for (copy, batches) in snapshots {
        let [idle, also_idle, worked] = restore(copy, batches);
        assert!([&idle, &also_idle, &worked].iter().all(|numbers| numbers.end >= batches * BATCH));
        // The load was at most two batches further when the broker stood still.
        assert!((idle.start, also_idle.start) == (0, 0) && worked.start <= (batches + 2) * TAKEN);
    }
}
