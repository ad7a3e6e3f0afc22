//! Commands that cross a close, a stop or a change of mode on their way.

use leveret::amqp::{Method, Value};
use rustix::process::Signal;

use crate::SHARD_COUNTS;
use crate::support::Broker;

const CLOSE: Method = Method::ChannelClose { reply_code: 200, reply_text: "", class_id: 0, method_id: 0 };

#[test]
fn deliveries_that_cross_a_channels_close_use_up_none_of_the_connections_credit() {
    for broker in SHARD_COUNTS.map(Broker::start) {
        let mut client = broker.wire();
        client.declare("work");
        for _ in 0..8 {
            client.publish("", "work", &[0; 400_000]);
        }
        for _ in 0..6 {
            client
                .send(Method::BasicQos { prefetch_size: 0, prefetch_count: 1, global: false })
                .expect("basic.qos-ok");
            client.consume("work", false);
            client.delivery();
            client.send(Method::BasicAck { delivery_tag: 1, multiple: false }).send(CLOSE);
            while let Method::BasicDeliver { .. } = client.next() {
                client.body();
            }
            client.send(Method::ChannelOpen).expect("channel.open-ok");
        }
        assert_eq!(client.count("work"), 2);
    }
}

#[test]
fn acks_that_cross_a_stop_count_only_until_a_frame_is_discarded() {
    let mut broker = Broker::start(1);
    let mut client = broker.wire();
    client.declare("work");
    client.consume("work", false);
    for body in [b"a", b"b", b"c"] {
        assert_eq!(client.publish("", "work", body).delivery(), body);
    }
    broker.signal(Signal::TERM);
    client.expect("connection.close");
    client.send(Method::BasicAck { delivery_tag: 1, multiple: false });
    client.send(Method::BasicNack { delivery_tag: 2, multiple: false, requeue: true });
    client.send(Method::BasicAck { delivery_tag: 3, multiple: true });
    client.send_on(0, Method::ConnectionCloseOk).flush().unwrap();
    assert!(broker.wait().success());

    let broker = broker.kill().start();
    let mut client = broker.wire();
    assert_eq!(std::iter::from_fn(|| client.get("work")).collect::<Vec<_>>(), [b"b", b"c"]);
}

#[test]
fn a_refusal_before_confirm_select_is_not_blamed_on_the_first_confirmed_publish() {
    let broker = Broker::start(1);
    let mut client = broker.wire();
    let full = [("x-max-length", Value::I32(0)), ("x-overflow", Value::String(b"reject-publish"))];
    client.declare_with("full", &full);
    client.declare("roomy");
    client
        .publish("", "full", b"refused")
        .send(Method::ConfirmSelect { no_wait: true })
        .publish("", "roomy", b"kept");
    assert_eq!(client.next(), Method::BasicAck { delivery_tag: 1, multiple: false });
}

#[test]
fn gets_on_many_channels_wait_until_the_client_reads_their_answers() {
    let broker = Broker::start(1);
    let (mut reader, mut watcher) = (broker.wire(), broker.wire());
    reader.declare("work");
    for channel in 2..=64 {
        reader
            .publish("", "work", &[0; 1 << 20])
            .send_on(channel, Method::ChannelOpen)
            .expect("channel.open-ok");
    }
    for channel in 2..=64 {
        reader.send_on(channel, Method::BasicGet { queue: "work", no_ack: true });
    }
    reader.expect("basic.get-ok");
    assert!(watcher.count("work") > 20, "more than the unread limit and the sockets hold was taken");
    reader.body();
    for _ in 3..=64 {
        reader.expect("basic.get-ok");
        assert_eq!(reader.body().len(), 1 << 20);
    }
}

#[test]
fn an_at_least_once_dead_letter_outlives_the_deletion_of_its_full_target() {
    for broker in SHARD_COUNTS.map(Broker::start) {
        let mut client = broker.wire();
        let full = [("x-max-length", Value::I32(0)), ("x-overflow", Value::String(b"reject-publish"))];
        client.declare_with("dead", &full);
        let forwarding = [
            ("x-message-ttl", Value::I32(0)),
            ("x-dead-letter-exchange", Value::String(b"")),
            ("x-dead-letter-routing-key", Value::String(b"dead")),
            ("x-dead-letter-strategy", Value::String(b"at-least-once")),
        ];
        client.declare_with("work", &forwarding);
        assert_eq!(client.publish("", "work", b"kept").count("work"), 0);
        client.send(Method::QueueDelete { queue: "dead", if_unused: false, if_empty: false, no_wait: true });
        client.declare("dead");
        client.consume("dead", true);
        assert_eq!(client.delivery(), b"kept");
    }
}
