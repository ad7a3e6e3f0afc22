//! RabbitMQ's own files, and what a first start creates.

use std::io::{Read, Write};

use crate::support::certificates::Authority;
use crate::support::wire::{self, Wire, declaration};
use crate::support::{Broker, Launch, run, succeeded};

const CONFIG: &str = include_str!("../samples/rabbitmq.conf");
const DEFINITIONS: &str = include_str!("../samples/definitions-rabbitmq-4.2.json");

fn admits(broker: &Broker, user: &str, password: &str, vhost: &str) -> bool {
    Wire::dial(broker.amqp()).log_in(user, password, vhost).is_ok()
}

#[test]
fn the_samples_start_a_working_shop_however_they_were_saved() {
    let saves: [fn(&str) -> String; 3] =
        [str::to_owned, |text| text.replace('\n', "\r\n"), |text| format!("\u{feff}{text}")];
    for save in saves {
        let launch =
            Launch::new(3).config(&save(CONFIG)).file("definitions-rabbitmq-4.2.json", save(DEFINITIONS));
        // The sample's 4 GB may be more than this machine has free.
        let launch =
            launch.file("local.conf", "disk_free_limit.absolute = 1MB").with(&["--config", "local.conf"]);
        let authority = Authority::new("root");
        authority.equip(&launch);
        let broker =
            launch.with(&["--amqps-listen", "127.0.0.1:0", "--prometheus-listen", "127.0.0.1:0"]).start();
        check_shop(&broker, &authority);
        let broker = broker.stop().start();
        assert_eq!(broker.cli_json(&["queue", "show", "shop.orders"])["messages"], 1);
    }
}

fn check_shop(broker: &Broker, authority: &Authority) {
    assert_eq!(broker.cli_json(&["queue", "list"]).as_array().unwrap().len(), 12);
    assert_eq!(broker.cli_json(&["queue", "show", "shop.mail"])["policy"], "mail-limits");
    assert!(admits(broker, "billing-app", "copper-finch-5507", "billing"));
    assert!(!admits(broker, "billing-app", "copper-finch-5507", "/"));
    assert!(!admits(broker, "guest", "guest", "/"));

    let shop = authority.dial(broker.address("amqps://"), None);
    let mut shop = shop.log_in("shop-app", "maple-orbit-2846", "/").unwrap();
    shop.publish("shop.events", "order.paid", b"1").publish("shop.commands", "unknown", b"2");
    for queue in ["shop.orders", "shop.mail", "shop.audit-log", "shop.unrouted"] {
        assert_eq!(shop.count(queue), 1, "{queue}");
    }
    shop.send(declaration("not-the-shops", false, false)).expect("channel.close");

    let mut scrape = wire::connect(broker.address("Prometheus"));
    scrape.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").unwrap();
    let mut metrics = String::new();
    scrape.read_to_string(&mut metrics).unwrap();
    assert!(metrics.contains("rabbitmq_queues 12"), "{metrics}");
    assert!(broker.start_lines.contains("needs no login"));

    let log = broker.await_log("cluster_partition_handling");
    assert_eq!(log.matches("cluster_partition_handling").count(), 1, "{log}");
    assert!(log.lines().all(|line| serde_json::from_str::<serde_json::Value>(line).is_ok()), "{log}");
}

#[test]
fn a_misspelt_key_stops_the_start() {
    let expected = "leveret: rabbitmq.conf:2: chanel_max: there is no such key; did you mean channel_max?\n";
    assert_eq!(Launch::new(1).config("heartbeat = 5\nchanel_max = 9").refusal(), expected);
}

#[test]
fn unsupported_definitions_stop_the_start_unless_they_are_to_be_skipped() {
    let mut definitions: serde_json::Value = serde_json::from_str(DEFINITIONS).unwrap();
    let shovel =
        serde_json::json!({ "component": "shovel", "vhost": "/", "name": "to-warehouse", "value": {} });
    definitions["parameters"].as_array_mut().unwrap().push(shovel);
    let launch =
        || Launch::new(1).file("boot/1.json", definitions.to_string()).with(&["--definitions", "boot"]);
    let refusal = launch().refusal();
    assert!(refusal.contains("boot/1.json") && refusal.contains("to-warehouse"), "{refusal}");
    assert!(admits(&launch().with(&["--skip-unsupported"]).start(), "ops-admin", "teal-anchor-7391", "/"));
}

#[test]
fn a_default_user_takes_the_place_of_guest_at_the_first_start_only() {
    let launch = Launch::new(1).config("default_user = filed\ndefault_pass = filed\ndefault_vhost = shop");
    let launch =
        launch.variable("RABBITMQ_DEFAULT_USER", "owner").variable("RABBITMQ_DEFAULT_PASS", "first-word");
    let broker = launch.start().stop().variable("RABBITMQ_DEFAULT_PASS", "second-word").start();
    assert!(admits(&broker, "owner", "first-word", "shop"));
    assert!(!admits(&broker, "owner", "second-word", "shop"));
    assert_eq!(broker.cli_json(&["user", "list"]).as_array().unwrap().len(), 1);
    assert!(!(broker.log() + &broker.start_lines).contains("-word"));
}

#[test]
fn guest_stays_deleted() {
    let broker = Broker::start(1);
    broker.cli(&["user", "delete", "guest"]);
    assert!(!admits(&broker.kill().start(), "guest", "guest", "/"));
}

#[test]
fn unchanged_definitions_undo_no_revocation_if_they_are_to_be_skipped() {
    let skip = |launch: Launch, skip: bool| {
        launch.file("rabbitmq.conf", format!("definitions.skip_if_unchanged = {skip}"))
    };
    let has_user = |broker: &Broker| admits(broker, "shop-app", "maple-orbit-2846", "/");
    let revoke = |broker: Broker| {
        assert!(has_user(&broker));
        broker.cli(&["user", "delete", "shop-app", "-y"]);
        broker.kill()
    };
    let launch = Launch::new(1).config("").file("boot/1.json", DEFINITIONS).with(&["--definitions", "boot"]);
    // Without the key, each start imports.
    let launch = revoke(revoke(launch.start()).start());

    let broker = skip(launch, true).file("boot/1.json", DEFINITIONS.replace('\n', "\r\n")).start();
    assert!(!has_user(&broker) && !broker.await_log("unchanged").contains("no effect"));

    // An import that failed is not remembered, and does not make the last one forgotten.
    let launch = broker.kill().file("boot/2.json", r#"{"queues": 1}"#);
    for _ in 0..2 {
        assert_eq!(run(&mut launch.serve(), "").status.code(), Some(1));
    }
    std::fs::remove_file(launch.path("boot/2.json")).unwrap();
    let broker = launch.start();
    assert!(!has_user(&broker));

    // A change to any file imports them all, once.
    let broker = revoke(broker.kill().file("boot/2.json", r#"{"queues": []}"#).start()).start();
    assert!(!has_user(&broker));
    assert!(has_user(&skip(broker.kill(), false).start()));
}

#[test]
fn the_printed_settings_are_those_that_a_start_uses() {
    let file = "total_memory_available_override_value = 500MiB\ndefault_pass = secret\nlog.file = false";
    let launch = Launch::new(2).config(file);
    let shown = succeeded(run(launch.serve().arg("--print-config"), ""));
    assert!(!launch.path("data").exists());
    assert!(!["secret", "None", "Some(", "{"].iter().any(|text| shown.contains(text)), "{shown}");

    let node = &launch.variable("RABBITMQ_DEFAULT_PASS", "guest").start().api().get("nodes")[0];
    assert_eq!(node["mem_limit"], 300 << 20);
    let disk = bytesize::ByteSize(node["disk_free_limit"].as_u64().unwrap()).to_string();
    for (name, value) in [
        ("AMQP listener", "127.0.0.1:0"),
        ("Shards", "2"),
        ("Memory limit", "300.0 MiB"),
        ("Free disk limit", &disk),
        ("Log", "info, as text"),
        ("heartbeat", "60"),
        ("default_user", "guest"),
        ("Without effect", "log.file"),
    ] {
        assert!(
            shown.lines().any(|line| line.strip_prefix(name).map(str::trim) == Some(value)),
            "{name}: {shown}"
        );
    }
}
