//! The delayed exchange at full size, and across a kill.

use std::thread::sleep;
use std::time::{Duration, Instant};

use leveret::amqp::{FieldTable, Method, Properties, Table, Value};

use crate::rig::{Client, beside, connect, publish_all, restart, start, summary};
use crate::support::Broker;

const DAY_MS: i64 = 86_400_000;

/// A broker on which the delayed exchange `later` leads to the queue `due`.
fn prepare() -> Broker {
    let broker = start();
    let mut wire = connect(&broker);
    let arguments = FieldTable::from_iter([("x-delayed-type", Value::String(b"fanout"))]);
    let (passive, auto_delete, internal, no_wait) = Default::default();
    let (exchange, kind, arguments) = ("later", "x-delayed-message", arguments.as_table());
    wire.send(Method::ExchangeDeclare {
        exchange,
        kind,
        passive,
        durable: true,
        auto_delete,
        internal,
        no_wait,
        arguments,
    });
    wire.expect("exchange.declare-ok");
    wire.declare("due");
    wire.send(Method::QueueBind {
        queue: "due",
        exchange,
        routing_key: "",
        no_wait,
        arguments: Table::default(),
    });
    wire.expect("queue.bind-ok");
    broker
}

fn delay(wire: &mut Client, number: u64, delay_ms: i64, body: &[u8]) {
    let (headers, id) =
        (FieldTable::from_iter([("x-delay", Value::I64(delay_ms))]), format!("order-{number}"));
    let properties = Properties {
        headers: Some(headers.as_table()),
        message_id: Some(id.as_bytes()),
        ..Default::default()
    };
    wire.publish_with("later", "", &properties, body);
}

pub fn pending(count: u64) {
    println!("{count} delays of 256 B, spread over a day");
    let (broker, mut random) = (prepare(), fastrand::Rng::with_seed(1));
    publish_all(&broker, count, |wire, number| delay(wire, number, random.i64(600_000..DAY_MS), &[0; 256]));
    restart(broker, |wire| {
        delay(wire, 0, 1, b"probe");
        wire.consume("due", true);
        assert_eq!(wire.delivery(), b"probe");
    });
}

/// They fall due while the broker is down, which makes them all due in its first millisecond.
pub fn burst(count: u32) {
    println!("{count} delays of 256 B that are due at once");
    let (broker, wait) = (prepare(), Duration::from_secs(6));
    publish_all(&broker, count.into(), |wire, number| {
        delay(wire, number, wait.as_millis() as i64, &[0; 256])
    });
    assert_eq!(connect(&broker).count("due"), 0, "filling took longer than the delay");
    let launch = broker.kill();
    sleep(wait);
    let (began, broker) = (Instant::now(), launch.start());
    let mut wire = connect(&broker);
    let ((), latencies) = beside(&broker, || {
        while wire.count("due") < count {
            sleep(Duration::from_millis(5));
        }
    });
    println!("  all in their queue {:.2?} after the start", began.elapsed());
    println!("  another queue meanwhile: {}", summary(latencies));
}

pub fn across_a_kill(count: u64) {
    println!("{count} delays of 3 to 5 s that span a SIGKILL");
    let (broker, mut random) = (prepare(), fastrand::Rng::with_seed(2));
    let (mut wire, mut due) = (connect(&broker), Vec::new());
    wire.send(Method::ConfirmSelect { no_wait: false }).expect("confirm.select-ok");
    for number in 0..count {
        let delay_ms = random.u64(3000..5000);
        due.push(Instant::now() + Duration::from_millis(delay_ms));
        delay(&mut wire, number, delay_ms as i64, &number.to_le_bytes());
        wire.expect("basic.ack");
    }
    let broker = broker.kill().start();
    let mut wire = connect(&broker);
    wire.consume("due", true);
    println!("  late by: {}", lateness(&mut wire, &due));
}

pub fn behind_a_live_head(count: u64) {
    println!("{count} mixed lifetimes of 1 to 3 s behind a message that never expires");
    let (broker, mut random) = (start(), fastrand::Rng::with_seed(3));
    let (mut wire, mut due) = (connect(&broker), Vec::new());
    wire.declare("due");
    wire.declare_with(
        "waiting",
        &[("x-dead-letter-exchange", "".into()), ("x-dead-letter-routing-key", "due".into())],
    );
    wire.publish("", "waiting", b"head").consume("due", true);
    for number in 0..count {
        let lifetime_ms = random.u64(1000..3000);
        let text = lifetime_ms.to_string();
        let properties =
            Properties { expiration: Some(text.as_bytes()), delivery_mode: Some(2), ..Default::default() };
        due.push(Instant::now() + Duration::from_millis(lifetime_ms));
        wire.publish_with("", "waiting", &properties, &number.to_le_bytes()).flush().unwrap();
    }
    println!("  late by: {}", lateness(&mut wire, &due));
}

/// Each body is an index into `due`.
fn lateness(wire: &mut Client, due: &[Instant]) -> String {
    let next = |_| {
        let number = u64::from_le_bytes(wire.delivery().try_into().unwrap());
        Instant::now().checked_duration_since(due[number as usize]).expect("none is early")
    };
    summary(due.iter().map(next).collect())
}
