//! Time and failure, feature by feature. Deadlines are exact to the clock's one millisecond.

use leveret::amqp::{Method, Properties, Value};
use leveret::queue::errand::{Action, Task};
use leveret::queue::schedule::FIRST_LANE;

use crate::broker::{Broker, NOTHING, TO_DEAD, persistent};
use crate::client::{Client, table};

const YEAR_MS: u64 = 365 * 24 * 3_600_000;

#[test]
fn a_queues_ttl_runs_on_through_a_crash() {
    let mut broker = Broker::new(&[("x-message-ttl", Value::I32(1000))]);
    broker.put("m");
    broker.crash(400);
    broker.assert_arrives("dead", 600, &["m"]);
}

#[test]
fn a_message_expires_on_time_behind_a_live_head_on_disk_and_in_any_priority() {
    let mut broker = Broker::new(&[("x-max-priority", Value::I32(2))]);
    (0..3).for_each(|priority| broker.put_expiring("head", YEAR_MS, priority));
    for number in (0..300).rev() {
        broker.put_expiring(&format!("{number:<1000}"), 100 + 2 * number, (number % 3) as u8);
    }
    broker.world.pass(99);
    for number in 0..300 {
        if number == 150 {
            broker.crash(0);
            broker.world.settle();
            // What was acknowledged or moved just before the crash may come again.
            assert!(broker.drain("dead").iter().all(|body| body.parse::<u64>().unwrap() < number));
        }
        broker.assert_arrives("dead", 1, &[&number.to_string()]);
    }
    assert_eq!(broker.drain("work"), ["head"; 3]);
}

#[test]
fn a_message_that_was_unacknowledged_in_a_crash_expires_on_time_behind_a_live_head() {
    let mut broker = Broker::new(&[]);
    let mut consumer = Client::connect(&mut broker.world);
    consumer.consume(&mut broker.world, "work", 0, false);
    for (body, expiration_ms) in [("head", YEAR_MS), ("before", 100), ("after", 900)] {
        broker.put_expiring(body, expiration_ms, 0);
    }
    assert_eq!(consumer.take_deliveries().len(), 3);
    broker.world.pass(400);
    broker.crash(0);
    assert_eq!(broker.drain("dead"), ["before"]);
    broker.assert_arrives("dead", 500, &["after"]);
}

#[test]
fn heads_too_large_to_be_cached_together_expire_on_time_and_let_the_broker_rest() {
    let mut broker = Broker::new(&[("x-max-priority", Value::I32(3))]);
    (0..4).for_each(|priority| broker.put_expiring(&format!("{priority:<20000}"), 5000, priority));
    broker.crash(0);
    broker.world.pass(5000);
    assert_eq!(broker.drain("dead"), NOTHING);
    broker.world.pass(1);
    assert_eq!(broker.drain("dead").len(), 4);
}

#[test]
fn a_queue_expires_once_it_is_unused_for_that_long() {
    let arguments = [&[("x-expires", Value::I32(1000))][..], &TO_DEAD].concat();
    let mut broker = Broker::new(&arguments);
    broker.put("m");
    for (unused_ms, count) in [(1000, 1), (1000, 1), (1001, 0)] {
        broker.world.pass(unused_ms);
        assert_eq!(broker.client.declare(&mut broker.world, "work", &arguments), Some(count));
    }
}

#[test]
fn a_full_queue_drops_its_head_or_refuses() {
    for limit in [("x-max-length", Value::I32(2)), ("x-max-length-bytes", Value::I32(2))] {
        for (overflow, accepted, kept, dead) in [
            ("drop-head", true, ["b", "c"], &["a"][..]),
            ("reject-publish", false, ["a", "b"], &[]),
            ("reject-publish-dlx", false, ["a", "b"], &["c"]),
        ] {
            let mut broker = Broker::new(&[limit, ("x-overflow", overflow.into())]);
            assert_eq!(["a", "b", "c"].map(|body| broker.put(body)), [true, true, accepted], "{overflow}");
            broker.world.pass(100);
            broker.crash(0);
            assert_eq!(broker.drain("work"), kept, "{overflow}");
            assert_eq!(broker.drain("dead"), dead, "{overflow}");
        }
    }
}

#[test]
fn a_dead_letter_that_a_full_target_refuses_is_kept_and_tried_again() {
    let full = [("x-max-length", Value::I32(1)), ("x-overflow", "reject-publish".into())];
    let mut broker = Broker::with_dead(&[], &full);
    for body in ["a", "b"] {
        broker.put(body);
        broker.reject_next(false);
    }
    broker.world.pass(5000);
    assert_eq!(broker.drain("dead"), ["a"]);
    broker.world.pass(1000);
    assert_eq!(broker.drain("dead"), ["b"]);
}

#[test]
fn refused_dead_letters_stay_dead_and_in_order_across_a_crash() {
    let full = [("x-max-length", Value::I32(3)), ("x-overflow", "reject-publish".into())];
    let mut broker = Broker::with_dead(&[], &full);
    let (sent, mut arrived): (Vec<_>, _) = ((0..20).map(|number| number.to_string()).collect(), Vec::new());
    for (index, body) in sent.iter().enumerate() {
        broker.put(body);
        broker.reject_next(false);
        broker.world.pass(30);
        if index % 5 == 4 {
            arrived.extend(broker.drain("dead"));
        }
    }
    // Long enough for the last retry, and then for its settlement to reach the disk.
    broker.world.pass(200);
    broker.crash(0);
    assert_eq!(broker.drain("work"), NOTHING);
    for _ in 0..sent.len() {
        broker.world.pass(200);
        arrived.extend(broker.drain("dead"));
    }
    assert_eq!(arrived, sent);
}

#[test]
fn a_full_target_holds_up_no_delay_for_another() {
    let mut broker =
        Broker::with_dead(&[], &[("x-max-length", Value::I32(0)), ("x-overflow", "reject-publish".into())]);
    broker.client.bind(&mut broker.world, "dead", "delayed", "work");
    let headers = table(&[("x-delay", Value::I32(10))]);
    for _ in 0..4200 {
        let properties = Properties { headers: Some(headers.as_table()), ..persistent() };
        broker.client.publish("delayed", "work", properties, b"m");
    }
    broker.world.settle();
    broker.world.pass(2000);
    assert_eq!(broker.client.declare(&mut broker.world, "work", &TO_DEAD), Some(4200));
}

#[test]
fn a_dead_letter_that_waits_for_a_route_holds_up_none_that_has_one() {
    let mut broker = Broker::new(&[]);
    let waiting =
        [("x-dead-letter-exchange", "amq.direct".into()), ("x-dead-letter-strategy", "at-least-once".into())];
    broker.client.declare(
        &mut broker.world,
        "source",
        &[&waiting[..], &[("x-message-ttl", Value::I32(0))]].concat(),
    );
    broker.client.bind(&mut broker.world, "source", "amq.fanout", "");
    broker.client.bind(&mut broker.world, "dead", "amq.direct", "known");
    for key in ["unknown", "known"] {
        broker.publish("amq.fanout", key, persistent(), key);
    }
    broker.world.pass(1000);
    assert_eq!(broker.drain("dead"), ["known"]);
    broker.client.bind(&mut broker.world, "dead", "amq.direct", "unknown");
    broker.world.pass(1000);
    assert_eq!(broker.drain("dead"), ["unknown"]);
}

#[test]
fn a_dead_letter_without_a_route_waits_only_if_it_is_at_least_once() {
    for (strategy, expected) in [("at-most-once", &[][..]), ("at-least-once", &["m"])] {
        let target = ("x-dead-letter-exchange", "amq.fanout".into());
        let mut broker = Broker::new(&[target, ("x-dead-letter-strategy", strategy.into())]);
        broker.put("m");
        broker.reject_next(false);
        broker.client.bind(&mut broker.world, "dead", "amq.fanout", "");
        broker.world.pass(1000);
        assert_eq!(broker.drain("dead"), expected);
    }
}

#[test]
fn a_replaced_routing_key_ends_routing_by_cc() {
    let mut broker = Broker::new(&[]);
    let mut headers = Vec::new();
    let mut writer = leveret::amqp::TableWriter::new(&mut headers);
    writer.array("CC", |keys| _ = keys.push("work".into()));
    broker.publish("", "work", Properties { headers: Some(writer.finish()), ..persistent() }, "m");
    broker.reject_next(false);
    assert_eq!((broker.drain("work").len(), broker.drain("dead").len()), (0, 1));
}

#[test]
fn delays_of_years_survive_crashes_whatever_the_delivery_mode() {
    let mut broker = Broker::new(&[]);
    broker.delay("later", 5 * YEAR_MS);
    broker.delay("soon", 30);
    broker.crash(10);
    broker.assert_arrives("work", 20, &["soon"]);
    broker.world.pass(YEAR_MS - 31);
    broker.crash(YEAR_MS);
    broker.assert_arrives("work", 3 * YEAR_MS, &["later"]);
}

#[test]
fn what_fell_due_while_the_broker_was_down_is_released_in_order() {
    let mut broker = Broker::new(&[]);
    let mut delays: Vec<u64> = (1..=500).collect();
    fastrand::Rng::with_seed(0).shuffle(&mut delays);
    delays.iter().for_each(|delay_ms| broker.delay(&delay_ms.to_string(), *delay_ms));
    broker.crash(1000);
    assert_eq!(broker.drain("work"), (1..=500).map(|delay_ms| delay_ms.to_string()).collect::<Vec<_>>());
}

#[test]
fn delays_are_released_although_their_index_is_damaged() {
    let mut broker = Broker::new(&[]);
    (0..500).for_each(|number| broker.delay(&number.to_string(), 1000 + number * 7 % 500));
    broker.world.kill(true);
    broker.damage_segments(FIRST_LANE..);
    broker.crash(1000);
    broker.world.pass(500);
    assert_eq!(broker.drain("work").len(), 500);
}

#[test]
fn delays_with_a_damaged_index_do_not_wait_for_later_ones() {
    for in_journal in [false, true] {
        let mut broker = Broker::new(&[]);
        let count = if in_journal { 3 } else { 500 };
        (0..count).for_each(|number| broker.delay(&number.to_string(), 1000 + number * 7 % 500));
        // Their entries outlive them, so that the schedule does not seem short of any.
        (0..count).for_each(|_| broker.delay("cancelled", YEAR_MS));
        let mut cancel = Task::new(Action::Cancel);
        cancel.filter.message_id = Some("cancelled".into());
        let report = broker.world.start_errand("delayed", cancel);
        broker.world.wait_until(|_| report.get().is_some());
        assert_eq!(report.get().unwrap().count, count);
        broker.delay("later", YEAR_MS);
        broker.world.kill(true);
        if in_journal {
            broker.damage_journals(&(broker.world.now.clock_ms + 1001).to_le_bytes());
        } else {
            broker.damage_segments(FIRST_LANE..);
        }
        broker.crash(0);
        broker.world.pass(1500);
        assert_eq!(broker.drain("work").len() as u64, count, "in the journal: {in_journal}");
    }
}

#[test]
fn a_step_of_the_wall_clock_moves_no_deadline() {
    for step_ms in [86_400_000, -86_400_000] {
        let mut broker = Broker::new(&[]);
        broker.put_expiring("expires", 1000, 0);
        broker.delay("delayed", 2000);
        broker.world.now.wall_ms = broker.world.now.wall_ms.saturating_add_signed(step_ms);
        broker.assert_arrives("dead", 1000, &["expires"]);
        broker.assert_arrives("work", 999, &["delayed"]);
    }
}

const BACKOFF: [(&str, Value); 4] = [
    ("x-delayed-retry-min", Value::I32(100)),
    ("x-delayed-retry-multiplier", Value::I32(3)),
    ("x-delayed-retry-max", Value::I32(500)),
    ("x-delivery-limit", Value::I32(3)),
];

#[test]
fn a_message_that_is_always_rejected_pauses_longer_each_time_and_then_dies() {
    for crashes in [false, true] {
        let mut broker = Broker::new(&[&BACKOFF[..], &[("x-max-priority", Value::I32(5))]].concat());
        broker.put("m");
        for (returns, pause_ms) in [(0, 100), (1, 300), (2, 500)] {
            assert_eq!(broker.reject_next(true).number("x-delivery-count").unwrap_or(0), returns);
            broker.put("goes on");
            assert_eq!(broker.drain("work"), ["goes on"]);
            broker.world.pass(pause_ms);
            if crashes {
                broker.crash(0);
            }
            assert!(broker.get("work").is_none());
            broker.world.pass(1);
        }
        assert_eq!(broker.reject_next(true).number("x-delivery-count"), Some(3));
        assert_eq!(broker.get("dead").unwrap().text("x-first-death-reason"), Some("delivery_limit"));
    }
}

#[test]
fn without_a_multiplier_the_pause_grows_by_its_minimum() {
    let mut broker = Broker::new(&BACKOFF[..1]);
    broker.put("m");
    for pause_ms in [100, 200, 300] {
        broker.reject_next(true);
        broker.world.pass(pause_ms);
        assert!(broker.get("work").is_none());
        broker.world.pass(1);
    }
    assert_eq!(broker.drain("work"), ["m"]);
}

#[test]
fn a_nack_and_a_lost_channel_each_count_towards_the_limit() {
    let mut broker = Broker::new(&[("x-delivery-limit", Value::I32(1))]);
    broker.put("m");
    let delivery_tag = broker.get("work").unwrap().tag;
    broker.client.send(Method::BasicNack { delivery_tag, multiple: false, requeue: true });
    assert_eq!(broker.get("work").unwrap().number("x-delivery-count"), Some(1));
    broker.client = Client::confirming(&mut broker.world);
    assert_eq!(broker.drain("dead"), ["m"]);
}

#[test]
fn a_pause_counts_towards_no_length_limit_after_a_crash() {
    for overflow in ["drop-head", "reject-publish"] {
        let mut broker =
            Broker::new(&[BACKOFF[0], ("x-max-length", Value::I32(2)), ("x-overflow", overflow.into())]);
        broker.put("held");
        broker.get("work").unwrap();
        for number in 0..40 {
            broker.put(&format!("{number:<2000}"));
            broker.reject_next(true);
        }
        broker.world.pass(50);
        broker.crash(0);
        let report = broker.world.start_errand("work", Task::new(Action::Show { truncate: 4 }));
        broker.world.settle();
        assert_eq!(report.get().unwrap().shown.len(), 1, "{overflow}");
        assert!(broker.put("new"), "{overflow}");
        assert_eq!(broker.drain("work"), ["held", "new"], "{overflow}");
        let mut consumer = Client::connect(&mut broker.world);
        consumer.consume(&mut broker.world, "work", 0, true);
        broker.world.pass(50);
        assert_eq!(consumer.take_deliveries().len(), 0, "{overflow}");
        broker.world.pass(1);
        assert_eq!(consumer.take_deliveries().len() + broker.drain("dead").len(), 40, "{overflow}");
    }
}

#[test]
fn a_new_or_lower_ttl_reaches_a_message_in_its_pause() {
    let pause = ("x-delayed-retry-min", Value::I32(60_000));
    for arguments in [&[pause][..], &[pause, ("x-message-ttl", Value::I32(30_000))]] {
        let mut broker = Broker::new(arguments);
        broker.put("m");
        broker.reject_next(true);
        broker.world.pass(400);
        broker.set(&[("x-message-ttl", Value::I32(1000))]);
        broker.assert_arrives("dead", 600, &["m"]);
    }
}
