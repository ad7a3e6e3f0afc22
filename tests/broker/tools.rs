//! Each of the tools for the messages inside the broker, through its command.

use std::process::Stdio;

use leveret::amqp::{FieldTable, Method, Properties, Value};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value as Json, json};

use crate::SHARD_COUNTS;
use crate::support::wire::Wire;
use crate::support::{Broker, eventually, run, succeeded};

const TO_DEAD: &str = "x-dead-letter-exchange= x-dead-letter-routing-key=dead";

fn words(line: &str) -> Vec<&str> {
    line.split(' ').collect()
}

/// A broker, a confirming client, and the login that its commands use. Without one they are the owner's.
struct Desk {
    broker: Broker,
    wire: Wire,
    login: Option<&'static str>,
}

impl Desk {
    fn new(shards: u16, set_up: &[&str]) -> Self {
        let desk = Self::at(Broker::start(shards));
        set_up.iter().for_each(|line| drop(desk.text(line)));
        desk
    }

    fn at(broker: Broker) -> Self {
        let mut wire = broker.wire();
        wire.send(Method::ConfirmSelect { no_wait: false }).expect("confirm.select-ok");
        Self { broker, wire, login: None }
    }

    fn command(&self, line: &str) -> std::process::Command {
        let mut command = self.broker.launch().leveret();
        command
            .envs(self.login.map(|login| ("LEVERET_URL", format!("http://{login}@{}", self.broker.http()))));
        command.args(words(line));
        command
    }

    #[track_caller]
    fn text(&self, line: &str) -> String {
        succeeded(run(&mut self.command(line), ""))
    }

    #[track_caller]
    fn json(&self, line: &str) -> Json {
        serde_json::from_str(&self.text(&format!("{line} --json"))).unwrap()
    }

    #[track_caller]
    fn fails(&self, line: &str, cause: &str) {
        let output = run(&mut self.command(line), "");
        let said = String::from_utf8(output.stderr).unwrap();
        assert!(output.status.code() == Some(1) && said.contains(cause), "{line}: {said}");
    }

    /// The bodies that a peek or a list shows.
    #[track_caller]
    fn bodies(&self, line: &str) -> Vec<String> {
        self.json(line)
            .as_array()
            .unwrap()
            .iter()
            .map(|shown| shown["payload"].as_str().unwrap().into())
            .collect()
    }

    /// A persistent message whose id is its body.
    fn publish(&mut self, exchange: &str, key: &str, headers: &[(&str, Value)], body: impl AsRef<[u8]>) {
        let headers = FieldTable::from_iter(headers.iter().copied());
        let (headers, message_id) = (Some(headers.as_table()), Some(body.as_ref()));
        let properties = Properties { headers, message_id, delivery_mode: Some(2), ..Properties::default() };
        self.wire.publish_with(exchange, key, &properties, body.as_ref()).expect("basic.ack");
    }

    fn fill(&mut self, queue: &str, count: u32) {
        (0..count).for_each(|number| self.publish("", queue, &[], number.to_string()));
    }

    fn reject_first(&mut self, queue: &str, requeue: bool) {
        let got = self.wire.send(Method::BasicGet { queue, no_ack: false }).next();
        let Method::BasicGetOk { delivery_tag, .. } = got else { panic!("{queue} is empty") };
        self.wire.body();
        self.wire.send(Method::BasicReject { delivery_tag, requeue }).count(queue);
    }

    fn wait_for(&mut self, queue: &str, count: u32) {
        eventually("the messages are there", || (self.wire.count(queue) == count).then_some(()));
    }
}

#[test]
fn peek_filters_changes_nothing_and_is_safe_for_a_terminal() {
    let mut desk = Desk::new(2, &["queue declare a/注文", "binding add amq.fanout a/注文"]);
    desk.publish("amq.fanout", "eu", &[("attempt", Value::I8(2))], "first");
    desk.publish("amq.fanout", "us", &[("\x1b[2J", "\x1b]0;title\x07".into())], "\x1b[31m注文\u{202e}\n#9");
    desk.publish("amq.fanout", "eu", &[("attempt", "3".into())], [0xff, 0]);
    desk.reject_first("a/注文", true);

    let shown = desk.json("queue peek a/注文");
    assert_eq!([0, 1].map(|index| &shown[index]["redelivered"]), [true, false]);
    assert_eq!((&shown[2]["payload_encoding"], &shown[2]["index"]), (&json!("base64"), &json!(2)));
    for (options, expected) in [
        ("--offset 2", &["/wA="][..]),
        ("--offset 3", &[]),
        ("--limit 1", &["first"]),
        ("--routing-key eu", &["first", "/wA="]),
        ("--header attempt", &["first", "/wA="]),
        ("--header attempt=2", &["first"]),
        ("--header attempt=3 --routing-key us", &[]),
        ("--message-id first", &["first"]),
        ("--body 注 --truncate 9", &["\x1b[31m注"]),
    ] {
        assert_eq!(desk.bodies(&format!("queue peek a/注文 {options}")), expected, "{options}");
    }
    let text = desk.text("queue peek a/注文");
    assert!(
        text.contains("  | \\u{1b}[31m注文\\u{202e}\n  | #9\n") && text.ends_with("3 shown, of 3 waiting.\n"),
        "{text}"
    );
    assert!(!text.contains(|letter: char| letter.is_control() && letter != '\n'));
    assert_eq!(desk.wire.count("a/注文"), 3);
    assert_eq!(desk.wire.get("a/注文").unwrap(), b"first");
    desk.fails("queue peek missing", "no queue 'missing'");
}

#[test]
fn replay_sends_each_dead_letter_to_its_first_queue_alone() {
    for shards in SHARD_COUNTS {
        let mut desk = Desk::new(
            shards,
            &[
                "queue declare dead",
                "queue declare work x-dead-letter-exchange= x-dead-letter-routing-key=pause",
                &format!("queue declare pause x-message-ttl=0 {TO_DEAD}"),
                &format!("queue declare gone x-max-length=0 {TO_DEAD}"),
                "queue declare audit",
                "queue declare spring",
                "binding add amq.fanout work",
                "binding add amq.fanout audit",
                "binding add amq.direct spring --key order",
            ],
        );
        for body in ["one", "two"] {
            desk.publish("amq.fanout", "paid", &[("own", "kept".into())], body);
            desk.reject_first("work", false);
        }
        desk.wait_for("dead", 2);
        for key in ["order", "unbound"] {
            let origin =
                [("x-original-exchange", "amq.direct".into()), ("x-original-routingKey", key.into())];
            desk.publish("", "dead", &origin, key);
        }
        desk.publish("", "dead", &[], "stray");
        desk.publish("", "gone", &[], "orphan");
        desk.wait_for("dead", 6);
        desk.text("queue delete gone");
        assert_eq!(desk.json("queue peek dead")[0]["origin"], json!({ "queue": "work" }));

        let rehearsal = desk.json("queue replay dead --dry-run");
        assert_eq!(rehearsal["targets"], json!({ "work": 2, "spring": 1 }));
        assert_eq!(rehearsal["stayed"], json!({ "no_origin": 1, "no_queue": 1, "no_route": 1 }));
        assert!(desk.wire.count("dead") == 6 && !desk.broker.log().contains("replayed"));
        let text = desk.text("queue replay dead");
        assert!(
            text.starts_with("Replayed 3 messages") && text.contains("1 message with no known origin"),
            "{text}"
        );
        assert_eq!(desk.bodies("queue peek dead"), ["unbound", "stray", "orphan"]);
        assert_eq!(desk.bodies("queue peek work"), ["one", "two"]);
        assert_eq!((desk.wire.count("audit"), desk.wire.count("spring")), (2, 1));
        let revived = &desk.json("queue peek work")[0];
        assert_eq!([&revived["exchange"], &revived["routing_key"]], ["amq.fanout", "paid"]);
        assert_eq!(revived["properties"]["headers"], json!({ "own": "kept" }));
    }
}

#[test]
fn move_takes_filters_and_a_limit_and_stops_at_a_full_queue() {
    let full = "queue declare small x-max-length=2 x-overflow=reject-publish";
    let mut desk =
        Desk::new(2, &["queue declare from", "queue declare to", full, "queue declare log --type stream"]);
    desk.fill("from", 13);
    assert!(desk.text("queue move from to --dry-run").starts_with("Would move 13 messages"));
    assert_eq!(desk.json("queue move from to --body 1 --limit 3 --rate 10")["count"], 3);
    assert_eq!(desk.bodies("queue peek to"), ["1", "10", "11"]);
    desk.fails("queue move from small", "queue 'small' in vhost '/' is full");
    assert_eq!(desk.bodies("queue peek small"), ["0", "2"]);
    desk.fails("queue move from from", "already");
    desk.fails("queue move from missing", "no queue 'missing'");
    desk.text("queue move from log");
    desk.fails("queue move log to", "is a stream");
    assert_eq!(desk.bodies("queue peek log --offset 5"), ["8", "9", "12"]);
    assert_eq!(desk.wire.count("from"), 0);
}

#[test]
fn an_interrupted_move_leaves_each_message_in_one_queue() {
    let mut desk = Desk::new(2, &["queue declare from", "queue declare to"]);
    desk.fill("from", 300);
    let mut moving = desk.command("queue move from to --rate 5").stdout(Stdio::null()).spawn().unwrap();
    eventually("some have moved", || (desk.wire.count("to") > 1).then_some(()));
    // Not SIGINT, which a shell's background jobs ignore, and their children too.
    kill_process(Pid::from_child(&moving), Signal::TERM).unwrap();
    assert!(!moving.wait().unwrap().success() && desk.wire.count("from") > 0);
    desk.text("queue move from to");
    desk.wait_for("to", 300);
    assert_eq!(
        desk.bodies("queue peek to --limit 2000"),
        Vec::from_iter((0..300).map(|number| number.to_string()))
    );
}

#[test]
fn delays_are_listed_cancelled_for_good_and_released() {
    let exchange = "exchange declare later --type x-delayed-message x-delayed-type=direct";
    let mut desk = Desk::new(2, &[exchange, "queue declare due", "binding add later due --key due"]);
    for (hours, key, id) in
        [(4, "due", "d"), (1, "due", "a"), (3, "due", "c"), (2, "due", "b"), (5, "lost", "e")]
    {
        desk.publish("later", key, &[("x-delay", Value::I64(hours * 3_600_000))], id);
    }
    assert_eq!(desk.bodies("delayed list later"), ["a", "b", "c", "d", "e"]);
    let second = &desk.json("delayed list later --message-id b")[0];
    assert_eq!(second["due_at"].as_u64().unwrap() - second["enqueued_at"].as_u64().unwrap(), 7_200_001);
    assert_eq!(desk.json("delayed cancel later --dry-run")["count"], 5);
    assert_eq!(desk.json("delayed cancel later --message-id unknown")["count"], 0);
    assert_eq!(desk.json("delayed cancel later --message-id b")["count"], 1);

    let mut desk = Desk::at(desk.broker.kill().start());
    assert_eq!(desk.json("delayed release later --message-id c")["count"], 1);
    assert_eq!(desk.wire.count("due"), 1);
    assert_eq!(desk.json("delayed release later")["stayed"]["no_route"], 1);
    assert_eq!(desk.bodies("queue peek due"), ["c", "a", "d"]);
    assert!(desk.text("delayed cancel later").starts_with("Cancelled 1 message "));
    assert_eq!(desk.json("delayed list later"), json!([]));
    desk.fails("delayed list amq.direct", "not of type x-delayed-message");
}

#[test]
fn set_changes_a_live_queue_and_both_declarations_keep_working() {
    let declare = format!("queue declare work {TO_DEAD}");
    let mut desk =
        Desk::new(2, &["queue declare dead", &declare, "policy set hour ^work$ message-ttl=3600000"]);
    desk.fill("work", 3);
    assert_eq!(desk.json("queue set work x-max-length=1 --dry-run")["arguments"]["x-max-length"], 1);
    assert_eq!(desk.json("queue settings work")["arguments"]["x-max-length"], Json::Null);
    let reply = desk.json("queue set work x-max-length=1");
    assert!(reply["messages_ready"] == 1 && reply["oldest_message_age_ms"].is_u64());
    assert_eq!(desk.bodies("queue peek dead"), ["0", "1"]);

    let desk = Desk::at(desk.broker.kill().start());
    desk.text(&declare);
    desk.text(&format!("{declare} x-max-length=1"));
    desk.fails(&format!("{declare} x-max-length=2"), "inequivalent");
    let table = desk.text("queue settings work");
    for row in ["x-message-ttl 3600000 policy hour", "x-max-length 1 argument -"] {
        assert!(table.lines().any(|line| line.split_whitespace().eq(words(row))), "{table}");
    }
    assert!(!desk.text("queue set work x-max-length=null").contains("x-max-length"));
    desk.fails("queue set work x-max-priority=3", "cannot be changed");
    desk.fails("queue set work x-max-length=-1", "x-max-length");
}

#[test]
fn explain_follows_bindings_alternates_and_delays() {
    let desk = Desk::new(
        1,
        &[
            "exchange declare events --type topic alternate-exchange=rest",
            "exchange declare rest --type headers",
            "exchange declare later --type x-delayed-message x-delayed-type=fanout",
            "queue declare eu",
            "queue declare all",
            "binding add events eu --key eu.*",
            "binding add events later --key *.paid --to-exchange",
            "binding add later all",
            "binding add rest all kind=test",
        ],
    );
    let reply = desk.json("exchange explain events eu.paid --header x-delay=500");
    assert_eq!(reply["queues"], json!(["all", "eu"]));
    assert_eq!(reply["delayed"], json!([{ "exchange": "later", "delay_ms": 500 }]));
    let expected = "Exchange 'events' (topic)\n  yes  '*.paid' -> exchange 'later'\n  no   'eu.*' -> queue 'eu'\n\
                    Exchange 'later' (x-delayed-message)\n  yes  '' -> queue 'all'\nIt reaches 'all'.\n";
    assert_eq!(desk.text("exchange explain events us.paid"), expected);
    let reply = desk.json("exchange explain events us.sent --header kind=test");
    assert_eq!((&reply["steps"][0]["alternate"], &reply["queues"]), (&json!("rest"), &json!(["all"])));
    assert_eq!(
        desk.json("exchange explain events us.sent")["reason"],
        "No binding of exchange 'rest' matches these headers."
    );
    assert_eq!(desk.json("exchange explain amq.default eu")["queues"], json!(["eu"]));
    assert!(desk.text("exchange explain amq.default us").contains("no queue is named 'us'"));
}

#[test]
fn each_tool_needs_its_permissions_and_a_change_is_logged_with_its_user() {
    let exchange = "exchange declare later --type x-delayed-message x-delayed-type=fanout";
    let mut desk =
        Desk::new(1, &["queue declare dead", "queue declare work", exchange, "binding add later work"]);
    succeeded(run(&mut desk.command("user add ada --tags management"), "secret\n"));
    desk.text("binding add amq.topic work --key #");
    let spring = [("x-original-exchange", "amq.topic".into()), ("x-original-routingKey", "eu".into())];
    desk.publish("", "dead", &[("x-first-death-queue", "work".into())], "died");
    desk.publish("", "dead", &spring, "republished");
    desk.publish("", "dead", &[], "stray");
    ["a", "b"]
        .into_iter()
        .for_each(|id| desk.publish("later", "", &[("x-delay", Value::I64(3_600_000))], id));

    // What each needs to configure, to write and to read.
    for (line, needs) in [
        ("queue peek dead", ["-", "-", "dead"]),
        ("queue replay dead --body died", ["-", "amq.default", "dead"]),
        ("queue replay dead --body republished", ["-", "amq.topic", "dead"]),
        ("queue move dead work", ["-", "amq.default", "dead"]),
        ("delayed list later", ["-", "-", "later"]),
        ("delayed cancel later --message-id a", ["-", "later", "later"]),
        ("delayed release later --message-id b", ["-", "later", "later"]),
        ("exchange explain later", ["-", "-", "later"]),
        ("queue set work x-max-length=9", ["work", "-", "-"]),
        ("queue set work x-dead-letter-exchange=later", ["work", "later", "work"]),
        ("queue set work x-dead-letter-routing-key=k", ["work", "later", "work"]),
    ] {
        for withheld in (0..3).filter(|&index| needs[index] != "-").map(Some).chain([None]) {
            let patterns = [0, 1, 2].map(|index| {
                if Some(index) == withheld { "^$".into() } else { format!("^{}$", needs[index]) }
            });
            desk.broker.cli(&words(&format!("permission set ada {}", patterns.join(" "))));
            desk.login = Some("ada:secret");
            if withheld.is_some() {
                desk.fails(line, "refused for user 'ada'")
            } else {
                drop(desk.text(line))
            }
        }
    }
    assert_eq!(desk.wire.count("work"), 4);
    for change in
        ["replayed messages", "moved messages", "cancelled delayed", "released delayed", "set a queue's"]
    {
        let log = desk.broker.await_log(change);
        assert!(log.lines().any(|line| line.contains(change) && line.contains("ada")), "{change}");
    }

    desk.publish("", "dead", &spring, "republished");
    desk.broker.cli(&words("permission set ada .* .* .*"));
    desk.broker.cli(&words("permission set-topic ada amq.topic ^us .*"));
    desk.fails("queue replay dead", "access to topic 'eu'");
}

#[test]
fn a_request_that_could_cancel_too_much_is_refused() {
    let exchange = "exchange declare later --type x-delayed-message x-delayed-type=fanout";
    let mut desk = Desk::new(1, &[exchange, "queue declare other"]);
    desk.publish("later", "", &[("x-delay", Value::I64(3_600_000))], "a");
    desk.fill("other", 2);
    let (api, cancel) = (desk.broker.api(), "POST /api/exchanges/%2F/later/delayed/cancel");
    let foreign =
        api.expect(200, "POST /api/queues/%2F/other/peek", json!({ "count": 1 })).json()["cursor"].take();
    for request in [
        json!({}),
        json!({ "message_id": null }),
        json!({ "message_id": 7 }),
        json!({ "message_id": "b", "all": true }),
        json!({ "all": true, "dryrun": true }),
        json!({ "all": true, "filter": { "routingKey": "k" } }),
        json!({ "all": true, "limit": -1 }),
        json!({ "all": true, "cursor": "?" }),
        json!({ "all": true, "cursor": foreign }),
    ] {
        api.expect(400, cancel, request);
    }
    assert_eq!(api.expect(200, cancel, json!({ "message_id": "a" })).json()["count"], 1);
}

#[test]
fn a_move_pushes_nothing_out_and_keeps_stored_messages_stored() {
    for shards in SHARD_COUNTS {
        let mut desk = Desk::new(shards, &["queue declare from", "queue declare small x-max-length=2"]);
        desk.broker.api().put("queues/%2F/transient", json!({ "durable": false }));
        desk.fill("from", 5);
        desk.fails("queue move from small", "is full");
        desk.fails("queue move from transient", "survive a restart");
        assert_eq!(desk.bodies("queue peek small"), ["0", "1"]);
        assert_eq!(desk.bodies("queue peek from"), ["2", "3", "4"]);

        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let unread =
            |line| desk.command(line).stdout(writer.try_clone().unwrap()).output().unwrap().status.code();
        assert_eq!((unread("queue move from small"), unread("queue list")), (Some(1), Some(0)));
    }
}

#[test]
fn no_tool_reaches_into_an_exclusive_queue() {
    let mut desk = Desk::new(1, &["queue declare from"]);
    let (passive, durable, auto_delete, no_wait, arguments) = Default::default();
    let own = Method::QueueDeclare {
        queue: "own",
        passive,
        durable,
        exclusive: true,
        auto_delete,
        no_wait,
        arguments,
    };
    desk.wire.send(own).expect("queue.declare-ok");
    for line in
        ["queue set own x-max-length=0", "queue peek own", "queue move own from", "queue move from own"]
    {
        desk.fails(line, "exclusive");
    }
}

#[test]
fn a_replay_does_not_delay_a_message_again() {
    let exchange = "exchange declare later --type x-delayed-message x-delayed-type=fanout";
    let mut desk =
        Desk::new(1, &[exchange, "queue declare dead", "queue declare work", "binding add later work"]);
    let headers = [
        ("x-original-exchange", "later".into()),
        ("x-original-routingKey", "key".into()),
        ("x-delay", Value::I64(3_600_000)),
    ];
    desk.publish("", "dead", &headers, "late");
    assert_eq!(desk.json("queue replay dead")["targets"], json!({ "work": 1 }));
    assert_eq!(desk.bodies("queue peek work"), ["late"]);
}

#[test]
fn a_replay_to_several_queues_waits_for_room_in_a_full_one() {
    let queues = ["queue declare dead", "queue declare roomy", "queue declare small x-max-length=1"];
    let mut desk = Desk::new(
        2,
        &[&queues[..], &["binding add amq.fanout roomy", "binding add amq.fanout small"]].concat(),
    );
    desk.publish("", "small", &[], "first");
    let origin = [("x-original-exchange", "amq.fanout".into()), ("x-original-routingKey", "key".into())];
    desk.publish("", "dead", &origin, "second");
    desk.fails("queue replay dead", "is full");
    assert_eq!(desk.bodies("queue peek roomy"), ["second"]);
    assert_eq!(desk.wire.get("small").unwrap(), b"first");
    assert_eq!(eventually("it finds room", || desk.wire.get("small")), b"second");
}
