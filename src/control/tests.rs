use std::io::ErrorKind;
use std::sync::{Mutex, mpsc};
use std::task::{Wake, Waker};

use futures_lite::future::block_on;

use super::*;
use crate::amqp::Value;
use crate::engine::{Notice, ReplyTo};
use crate::message::ConnectionId;
use crate::shard::ClockMark;
use crate::topology::fixtures::{bind, declare_exchange, declare_queue, everything, policy, table};
use crate::topology::{Change, FirstStart, PolicyClass, Reply, Request, VhostDetails, VhostId};

const CHANNEL: ReplyTo =
    ReplyTo { connection: ConnectionId { shard: 1, slot: 0, serial: 0 }, number: 1, epoch: 0 };

struct Bell(mpsc::Sender<()>);

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        let _ = self.0.send(());
    }
}

/// A running control thread, seen from shard 1 of 2.
struct Bench {
    handle: Handle,
    mailboxes: Mailboxes<Envelope>,
    bell: mpsc::Receiver<()>,
    vhost: VhostId,
    fault: Arc<Mutex<Option<ErrorKind>>>,
}

fn open(folder: &Path) -> Control {
    let mut control = Control::open(&folder.join("topology.redb"), 2, Defaults::default()).unwrap();
    let set_up = |planner: &mut Planner, first| match first {
        true => planner.first_start(&FirstStart::default()).map(drop),
        false => Ok(()),
    };
    control.set_up(set_up).unwrap();
    control
}

impl Bench {
    fn start(folder: &Path, limits: Limits) -> Self {
        Self::of(open(folder), limits)
    }

    fn of(control: Control, limits: Limits) -> Self {
        let vhost = control.topology().vhost("/").unwrap().id;
        let (mailboxes, fault) = (Mailboxes::new(2), control.database.fault.clone());
        let (ring, bell) = mpsc::channel();
        mailboxes.attach(1, Waker::from(Arc::new(Bell(ring))));
        Self { handle: control.start(mailboxes.clone(), limits).unwrap(), mailboxes, bell, vhost, fault }
    }

    fn mail_until(&self, last: impl Fn(&Envelope) -> bool) -> Vec<Envelope> {
        let mut mail = Vec::new();
        while !mail.last().is_some_and(&last) {
            self.bell.recv().unwrap();
            let mut more = Vec::new();
            self.mailboxes.take(1, &mut more);
            mail.append(&mut more);
        }
        mail
    }

    fn ask(&self, request: Request) -> Vec<Envelope> {
        self.handle.notify(Notice::Request(request, Some(CHANNEL)));
        self.mail_until(|envelope| matches!(envelope, Envelope::Reply(..)))
    }
}

fn no_alarms() -> Limits {
    Limits { memory: MemoryLimit::Bytes(u64::MAX), disk_free: Some(MemoryLimit::Bytes(0)) }
}

fn transient_queue(vhost: VhostId) -> Request {
    let mut request = declare_queue(vhost, "", &[]);
    if let Request::DeclareQueue { durable, .. } = &mut request {
        *durable = false;
    }
    request
}

/// A copy of the file as it is now: what a kill would leave.
fn after_kill(folder: &Path) -> tempfile::TempDir {
    let copy = tempfile::tempdir().unwrap();
    std::fs::copy(folder.join("topology.redb"), copy.path().join("topology.redb")).unwrap();
    copy
}

#[test]
fn a_change_is_stored_and_announced_before_its_reply() {
    let folder = tempfile::tempdir().unwrap();
    let bench = Bench::start(folder.path(), no_alarms());
    let mail = bench.ask(declare_queue(bench.vhost, "orders", &[]));
    let [Envelope::Changes(changes), Envelope::Reply(_, Ok(Reply::Queue { id, created: true, .. }))] =
        &mail[..]
    else {
        panic!("expected the change, then the reply");
    };
    assert!(matches!(&changes[..], [Change::PutQueue(queue)] if queue.id == *id));
    assert_eq!(
        open(after_kill(folder.path()).path()).topology().queue(bench.vhost, "orders").unwrap().id,
        *id
    );
}

#[test]
fn every_kind_of_object_comes_back_as_it_was() {
    let folder = tempfile::tempdir().unwrap();
    let bench = Bench::start(folder.path(), no_alarms());
    let build = |planner: &mut Planner| -> Result<_, Refusal> {
        let details =
            VhostDetails { description: Some("d".into()), max_queues: Some(Some(9)), ..Default::default() };
        let vhost = planner.put_vhost("shop", details)?;
        planner.put_permission(vhost, "guest", ["^a", "", "(?!b)"])?;
        planner.put_topic_permission(vhost, "guest", "amq.topic", ["^{username}", ".*"])?;
        planner.put_parameter("cluster_name", "\"shop\"")?;
        planner.plan(&declare_exchange(
            vhost,
            "later",
            "x-delayed-message",
            &[("x-delayed-type", "topic".into())],
        ))?;
        planner.plan(&declare_queue(vhost, "q", &[("x-queue-type", "quorum".into())]))?;
        planner.plan(&declare_queue(vhost, "gone", &[]))?;
        for (destination, to_exchange) in [("q", false), ("gone", false), ("amq.fanout", true)] {
            planner.plan(&Request::Bind(bind(vhost, "later", destination, to_exchange, "a.#")))?;
        }
        let id = |planner: &Planner, name| planner.topology().queue(vhost, name).unwrap().id;
        planner.plan(&Request::DeleteQueue { id: id(planner, "gone") })?;
        planner.set_queue_arguments(id(planner, "q"), &table(&[("x-max-length", Value::I8(3))]))?;
        planner.put_policies(vec![
            policy(vhost, PolicyClass::User, "p", 1, &[("alternate-exchange", "ae".into())]),
            policy(vhost, PolicyClass::Operator, "p", 0, &[("message-ttl", 5.into())]),
        ])?;
        Ok(everything(planner.topology()))
    };
    let before = block_on(bench.handle.change(build)).unwrap();
    bench.ask(transient_queue(bench.vhost));
    assert_eq!(everything(open(after_kill(folder.path()).path()).topology()), before);
    bench.handle.stop();
    assert_eq!(everything(open(folder.path()).topology()), before);
}

#[test]
fn temporary_queues_write_nothing_and_their_ids_are_never_reused() {
    let mut folder = tempfile::tempdir().unwrap();
    let mut ids = Vec::new();
    for _ in 0..3 {
        let bench = Bench::start(folder.path(), no_alarms());
        let mut declare = || match bench.ask(transient_queue(bench.vhost)).pop() {
            Some(Envelope::Reply(_, Ok(Reply::Queue { id, .. }))) => ids.push(id),
            _ => panic!("expected a queue"),
        };
        declare();
        let contents = || std::fs::read(folder.path().join("topology.redb")).unwrap();
        let before = contents();
        (0..10).for_each(|_| declare());
        assert!(contents() == before);
        folder = after_kill(folder.path());
    }
    assert!(ids.is_sorted_by(|earlier, later| earlier < later));
}

#[test]
fn a_deleted_guest_stays_deleted_and_a_failed_first_start_is_not_counted() {
    let folder = tempfile::tempdir().unwrap();
    let mut control = Control::open(&folder.path().join("topology.redb"), 2, Defaults::default()).unwrap();
    assert!(control.set_up(|_, _| Err(Refusal::precondition("bad definitions"))).is_err());
    drop(control);
    let mut control = open(folder.path());
    control.set_up(|planner, _| planner.delete_user("guest")).unwrap();
    drop(control);
    assert_eq!(open(folder.path()).topology().users().len(), 0);
}

#[test]
fn failed_work_changes_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let bench = Bench::start(folder.path(), no_alarms());
    let work =
        |planner: &mut Planner| planner.delete_user("guest").and_then(|()| planner.delete_user("nobody"));
    assert!(block_on(bench.handle.change(work)).is_err());
    assert!(block_on(bench.handle.topology()).user("guest").is_some());
    assert_eq!(bench.ask(Request::ConnectionGone(CHANNEL.connection)).len(), 1);
}

#[test]
fn a_full_disk_refuses_only_what_needs_it_and_clean_ups_are_tried_again() {
    let folder = tempfile::tempdir().unwrap();
    let bench = Bench::start(folder.path(), no_alarms());
    bench.ask(declare_queue(bench.vhost, "expiring", &[]));
    let id = block_on(bench.handle.topology()).queue(bench.vhost, "expiring").unwrap().id;
    *bench.fault.lock().unwrap() = Some(ErrorKind::StorageFull);
    bench.handle.notify(Notice::Request(Request::DeleteQueue { id }, None));
    assert!(matches!(
        bench.ask(declare_queue(bench.vhost, "refused", &[]))[..],
        [Envelope::Reply(_, Err(_))]
    ));
    assert!(matches!(
        bench.ask(transient_queue(bench.vhost))[..],
        [Envelope::Changes(_), Envelope::Reply(_, Ok(_))]
    ));
    *bench.fault.lock().unwrap() = None;
    assert!(
        matches!(&bench.mail_until(|_| true)[0], Envelope::Changes(changes) if changes[..] == [Change::DeleteQueue(id)])
    );
    assert_eq!(open(after_kill(folder.path()).path()).topology().queues().len(), 0);
}

#[test]
fn a_failed_commit_is_never_announced_and_stops_the_broker() {
    let folder = tempfile::tempdir().unwrap();
    let bench = Bench::start(folder.path(), no_alarms());
    *bench.fault.lock().unwrap() = Some(ErrorKind::Other);
    bench.handle.notify(Notice::Request(declare_queue(bench.vhost, "lost", &[]), Some(CHANNEL)));
    assert!(block_on(bench.handle.failed()).contains("topology.redb"));
    assert!(block_on(bench.handle.change(|planner| planner.delete_user("guest"))).is_err());
    bench.handle.stop();
    assert!(bench.bell.try_recv().is_err());
}

#[test]
fn a_damaged_record_stops_the_start() {
    let folder = tempfile::tempdir().unwrap();
    let bench = Bench::start(folder.path(), no_alarms());
    bench.ask(declare_queue(bench.vhost, "precious", &[]));
    let killed = after_kill(folder.path());
    bench.handle.stop();
    for path in [&killed, &folder].map(|folder| folder.path().join("topology.redb")) {
        let mut bytes = std::fs::read(&path).unwrap();
        let place = bytes.windows(8).position(|window| window == b"precious").unwrap();
        bytes[place] ^= 1;
        std::fs::write(&path, bytes).unwrap();
        assert!(Control::open(&path, 2, Defaults::default()).is_err());
    }
}

#[test]
fn low_resources_are_announced_with_their_cause() {
    let (none, all) = (MemoryLimit::Bytes(0), MemoryLimit::Bytes(u64::MAX));
    for (memory, disk_free, cause) in [(none, none, "low on memory"), (all, all, "low on disk")] {
        let folder = tempfile::tempdir().unwrap();
        let bench = Bench::start(folder.path(), Limits { memory, disk_free: Some(disk_free) });
        assert!(matches!(&bench.mail_until(|_| true)[0], Envelope::Alarm(Some(given)) if &**given == cause));
        bench.handle.stop();
    }
}

/// Its clock is an hour on, so to the next start the wall clock is an hour slow. Gives its time.
fn open_ahead(folder: &Path) -> (Control, u64) {
    let mut control = open(folder);
    let clock_ms = control.clock().now().clock_ms + 3_600_000;
    control.database.clock = Clock::start(ClockMark { clock_ms, offset_ms: 0 });
    (control, clock_ms)
}

#[test]
fn a_slow_wall_clock_does_not_set_the_clock_behind_the_last_commit_or_stop() {
    for is_killed in [false, true] {
        let folder = tempfile::tempdir().unwrap();
        let (control, clock_ms) = open_ahead(folder.path());
        let bench = Bench::of(control, no_alarms());
        if is_killed {
            bench.ask(declare_queue(bench.vhost, "orders", &[]));
        } else {
            bench.handle.stop();
        }
        let clock = open(after_kill(folder.path()).path()).clock();
        assert_eq!(clock.now().clock_ms.checked_sub(clock_ms).map(|since_ms| since_ms / 600_000), Some(0));
    }
}

#[test]
fn the_clock_goes_on_from_its_saved_offset() {
    let folder = tempfile::tempdir().unwrap();
    let mut control = open(folder.path());
    control.database.clock = Clock::start(ClockMark { clock_ms: 0, offset_ms: -3_600_000 });
    control.database.save_clock().unwrap();
    drop(control);
    assert_eq!((open(folder.path()).clock().mark().offset_ms - 30_000) / 60_000, -60);
}

#[test]
fn the_clock_is_saved_even_if_the_disk_is_full_at_first() {
    let folder = tempfile::tempdir().unwrap();
    let (Control { database, planner }, clock_ms) = open_ahead(folder.path());
    let (fault, (commands, inbox)) = (database.fault.clone(), mpsc::channel());
    *fault.lock().unwrap() = Some(ErrorKind::StorageFull);
    let writer = writer::Writer { database, planner: Arc::new(planner.into()), mailboxes: Mailboxes::new(2) };
    let make_room =
        move |_: &mut Planner| -> writer::Finish { Box::new(move |_| *fault.lock().unwrap() = None) };
    commands.send(writer::Command::SaveClock).unwrap();
    commands.send(writer::Command::Work(Box::new(make_room))).unwrap();
    std::thread::spawn(move || writer.run(&inbox));
    let is_saved = || {
        std::thread::sleep(std::time::Duration::from_millis(100));
        let copy = after_kill(folder.path());
        // A copy that was made during a commit may be no database.
        Control::open(&copy.path().join("topology.redb"), 2, Defaults::default())
            .is_ok_and(|control| control.clock().now().clock_ms >= clock_ms)
    };
    assert!((0..600).any(|_| is_saved()));
}

#[test]
fn a_large_commit_reaches_the_shards_in_slices_with_changes_to_live_queues_last() {
    let folder = tempfile::tempdir().unwrap();
    let bench = Bench::start(folder.path(), no_alarms());
    let vhost = bench.vhost;
    bench.ask(declare_queue(vhost, "live", &[]));
    let mut copy = block_on(bench.handle.topology()).clone();
    let import = move |planner: &mut Planner| -> Result<_, Refusal> {
        planner.put_policies(vec![policy(vhost, PolicyClass::User, "p", 0, &[("message-ttl", 5.into())])])?;
        for number in 0..writer::SLICE_SIZE {
            planner.plan(&declare_queue(vhost, &number.to_string(), &[]))?;
        }
        Ok(everything(planner.topology()))
    };
    let planned = block_on(bench.handle.change(import)).unwrap();
    let mut mail = Vec::new();
    bench.mailboxes.take(1, &mut mail);
    let [Envelope::Changes(first), Envelope::Inspect(_), Envelope::Changes(second)] = &mail[..] else {
        panic!("expected two slices");
    };
    assert!(matches!(&second[..], [.., Change::PutQueue(queue)] if &*queue.name == "live"));
    first.iter().chain(&second[..]).for_each(|change| copy.apply(change));
    assert_eq!(everything(&copy), planned);
}

#[test]
fn a_large_vhost_goes_first_and_what_it_holds_follows_in_slices() {
    let folder = tempfile::tempdir().unwrap();
    let bench = Bench::start(folder.path(), no_alarms());
    let vhost = bench.vhost;
    let fill = move |planner: &mut Planner| -> Result<_, Refusal> {
        planner.put_policies(vec![policy(vhost, PolicyClass::User, "p", 0, &[("message-ttl", 5.into())])])?;
        planner.plan(&declare_exchange(
            vhost,
            "later",
            "x-delayed-message",
            &[("x-delayed-type", "topic".into())],
        ))?;
        for name in (0..writer::SLICE_SIZE).map(|number| number.to_string()) {
            planner.plan(&declare_queue(vhost, &name, &[]))?;
            planner.plan(&Request::Bind(bind(vhost, "later", &name, false, "#")))?;
        }
        Ok(planner.topology().clone())
    };
    let mut copy = block_on(bench.handle.change(fill)).unwrap();
    bench.mailboxes.take(1, &mut Vec::new());
    block_on(bench.handle.change(move |planner| planner.delete_vhost(vhost))).unwrap();
    let mut mail = Vec::new();
    bench.mailboxes.take(1, &mut mail);
    assert!(matches!(&mail[0], Envelope::Changes(changes) if changes[0] == Change::DeleteVhost(vhost)));
    for envelope in mail {
        let Envelope::Changes(changes) = envelope else { continue };
        assert!(changes.len() <= writer::SLICE_SIZE);
        changes.iter().for_each(|change| copy.apply(change));
    }
    assert_eq!((copy.queues().len(), copy.exchanges().len(), copy.binding_count()), (0, 0, 0));
    assert_eq!(everything(&copy), everything(&block_on(bench.handle.topology())));
}
