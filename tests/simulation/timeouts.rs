//! The timeouts of `docs/limits.md`, each a millisecond before its edge and at it.

use std::cell::RefCell;
use std::mem;
use std::rc::Rc;

use leveret::amqp::{Frame, FrameKind, Method, PROTOCOL_HEADER, Properties, Table, write_heartbeat};
use leveret::store::Options;

use crate::client::Client;
use crate::world::{Pipe, World};

type Socket = Rc<RefCell<Pipe>>;

const NOTHING: [&str; 0] = [];

fn world() -> World {
    World::new(0, 1, Options::default())
}

fn send(socket: &Socket, method: Method) {
    method.encode(0, &mut socket.borrow_mut().to_broker);
}

/// The heartbeats and the closes that have come since the last call.
pub fn heard(socket: &Socket) -> Vec<String> {
    let bytes = mem::take(&mut socket.borrow_mut().to_client);
    let (mut rest, mut heard) = (&bytes[..], Vec::new());
    while let Some(frame) = Frame::parse(rest, u32::MAX).unwrap() {
        rest = &rest[frame.size()..];
        heard.extend(match (frame.kind, Method::decode(frame.payload)) {
            (FrameKind::Heartbeat, _) => Some("heartbeat".into()),
            (
                FrameKind::Method,
                Ok(
                    close @ (Method::ChannelClose { reply_code, .. }
                    | Method::ConnectionClose { reply_code, .. }),
                ),
            ) => Some(format!("{} {reply_code}", close.name())),
            _ => None,
        });
    }
    heard
}

#[track_caller]
fn assert_closes(world: &mut World, socket: &Socket, after_ms: u64) {
    // The broker's end holds the only other handle.
    let is_open = || Rc::strong_count(socket) > 1;
    world.pass(after_ms - 1);
    assert!(is_open(), "it is early");
    world.pass(1);
    assert!(!is_open(), "it is late");
}

#[track_caller]
fn assert_hears(world: &mut World, socket: &Socket, after_ms: u64, expected: &str) {
    world.pass(after_ms - 1);
    assert_eq!(heard(socket), NOTHING, "it is early");
    world.pass(1);
    assert_eq!(heard(socket), [expected]);
}

/// All of the handshake but `connection.open`.
fn tuned(world: &mut World, heartbeat: u16) -> Socket {
    let socket = world.connect();
    socket.borrow_mut().to_broker.extend_from_slice(&PROTOCOL_HEADER[..]);
    let (client_properties, response) = (Table::default(), b"\0guest\0guest");
    send(
        &socket,
        Method::ConnectionStartOk { client_properties, mechanism: "PLAIN", response, locale: "en_US" },
    );
    send(&socket, Method::ConnectionTuneOk { channel_max: 8, frame_max: 8192, heartbeat });
    socket
}

fn open(world: &mut World, socket: &Socket) {
    send(socket, Method::ConnectionOpen { virtual_host: "/" });
    world.settle();
}

#[test]
fn a_handshake_may_take_ten_seconds() {
    let world = &mut world();
    let silent = world.connect();
    assert_closes(world, &silent, 10_000);

    let (slow, too_slow) = (tuned(world, 0), tuned(world, 0));
    world.pass(9_999);
    open(world, &slow);
    assert_closes(world, &too_slow, 1);
    world.pass(60_000);
    assert_eq!(Rc::strong_count(&slow), 2);
}

#[test]
fn silence_may_last_two_heartbeats_and_is_noticed_within_half_of_another() {
    // The last word comes just before one of the broker's looks, or just after.
    for (spoke_at_ms, closes_after_ms) in [(9_999, 20_001), (10_000, 25_000)] {
        let world = &mut world();
        let socket = tuned(world, 10);
        open(world, &socket);
        world.pass(spoke_at_ms);
        write_heartbeat(&mut socket.borrow_mut().to_broker);
        assert_closes(world, &socket, closes_after_ms);
    }
}

#[test]
fn the_answer_to_a_close_may_take_two_seconds() {
    let world = &mut world();
    let mut client = Client::connect(world);
    client.send(Method::ChannelOpen);
    world.settle();
    assert_eq!(heard(&client.pipe), ["connection.close 504"]);
    assert_closes(world, &client.pipe, 2_000);
}

#[test]
fn a_closing_client_may_leave_its_answers_unread_for_thirty_seconds() {
    let world = &mut World::new(0, 2, Options::default());
    let mut client = Client::connect(world);
    client.declare(world, "work", &[]);
    (0..3).for_each(|_| _ = client.publish("", "work", Properties::default(), &vec![0; 9 << 20]));
    world.settle();
    // The close must be read before the first answer is there, since that stops the reading.
    world.paused_shard = Some(world.queue_id("work").shard(2).into());
    let mut client = Client::connect(world);
    client.pipe.borrow_mut().is_clogged = true;
    (0..3).for_each(|_| client.send(Method::BasicGet { queue: "work", no_ack: false }));
    client.send(Method::ConnectionClose { reply_code: 200, reply_text: "", class_id: 0, method_id: 0 });
    world.settle();
    world.paused_shard = None;
    assert_closes(world, &client.pipe, 30_000);
    assert_eq!(Client::connect(world).declare(world, "work", &[]), Some(3));
}

#[test]
fn a_declare_waits_five_seconds_for_a_deleted_queue_to_go() {
    let world = &mut world();
    let (mut deleter, mut declarer) = (Client::connect(world), Client::connect(world));
    let queue = "work";
    deleter.declare(world, queue, &[]);
    world.deletions_stalled = true;
    deleter.send(Method::QueueDelete { queue, if_unused: false, if_empty: false, no_wait: false });
    world.settle();
    let (passive, exclusive, auto_delete, no_wait, arguments) = Default::default();
    declarer.send(Method::QueueDeclare {
        queue,
        passive,
        durable: true,
        exclusive,
        auto_delete,
        no_wait,
        arguments,
    });
    // It keeps asking, so the broker does not come to rest.
    let mut heard_after = |duration_ms| {
        world.jump(duration_ms);
        (0..200).for_each(|_| _ = world.step());
        heard(&declarer.pipe)
    };
    assert_eq!(heard_after(0), NOTHING);
    assert_eq!(heard_after(5_000), NOTHING);
    assert_eq!(heard_after(1), ["connection.close 506"]);
}

#[test]
fn a_delivery_may_stay_unacknowledged_for_thirty_minutes() {
    let world = &mut world();
    let mut client = Client::connect(world);
    client.declare(world, "work", &[]);
    client.consume(world, "work", 0, false);
    client.publish("", "work", Properties::default(), b"");
    world.pass(30 * 60_000 - 1);
    client.ack(1);
    client.publish("", "work", Properties::default(), b"");
    assert_hears(world, &client.pipe, 30 * 60_000, "channel.close 406");
}

#[test]
fn a_blocked_connection_gets_a_heartbeat_every_three_seconds() {
    let world = &mut world();
    let mut client = Client::connect(world);
    world.raise_alarm(Some("low on memory"));
    client.publish("", "nowhere", Properties::default(), b"");
    world.settle();
    for _ in 0..3 {
        assert_hears(world, &client.pipe, 3_000, "heartbeat");
    }
}

#[test]
fn so_does_one_whose_first_publish_waits_for_the_disk() {
    let world = &mut world();
    Client::connect(world).declare(world, "work", &[]);
    world.disk_stalled = true;
    let persistent = Properties { delivery_mode: Some(2), ..Properties::default() };
    for _ in 0..20 {
        Client::connect(world).publish("", "work", persistent, &[0; 300_000]);
        world.settle();
    }
    let mut client = Client::connect(world);
    client.publish("", "work", persistent, b"");
    world.settle();
    assert_hears(world, &client.pipe, 3_000, "heartbeat");
}
