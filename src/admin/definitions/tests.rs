use serde_json::{Value, json};

use super::{ImportOptions, export, import_definitions};
use crate::topology::fixtures::everything;
use crate::topology::{Planner, VhostDetails};

const SAMPLE: &str = include_str!("../../../tests/samples/definitions-rabbitmq-4.2.json");

fn shop() -> Planner {
    let mut planner = Planner::new(2);
    assert_eq!(import_definitions(&mut planner, SAMPLE.as_bytes(), ImportOptions::default()), Ok(vec![]));
    planner.take_changes();
    planner
}

fn import(planner: &mut Planner, file: &Value, skip_unsupported: bool) -> Result<Vec<String>, String> {
    let options = ImportOptions { skip_unsupported, ..ImportOptions::default() };
    import_definitions(planner, file.to_string().as_bytes(), options).map_err(|refusal| refusal.text)
}

fn exported(planner: &Planner, vhost: Option<&str>) -> Value {
    let topology = planner.topology();
    serde_json::from_str(&export::export(topology, vhost.and_then(|name| topology.vhost(name)))).unwrap()
}

#[test]
fn the_export_has_what_rabbitmq_exported() {
    let (theirs, ours): (Value, _) = (serde_json::from_str(SAMPLE).unwrap(), exported(&shop(), None));
    for section in [
        "users",
        "permissions",
        "topic_permissions",
        "parameters",
        "policies",
        "queues",
        "exchanges",
        "bindings",
    ] {
        let [theirs, ours] = [&theirs, &ours].map(|file| file[section].as_array().unwrap());
        assert!(theirs.len() == ours.len() && theirs.iter().all(|item| ours.contains(item)), "{section}");
    }
    assert_eq!(ours["vhosts"][1]["metadata"], theirs["vhosts"][1]["metadata"]);
}

#[test]
fn an_import_can_be_repeated_and_one_vhost_can_be_copied() {
    let mut planner = shop();
    let before = everything(planner.topology());
    let again = exported(&planner, None);
    assert_eq!(import(&mut planner, &serde_json::from_str(SAMPLE).unwrap(), false), Ok(vec![]));
    assert_eq!(everything(planner.topology()), before);
    assert_eq!(import(&mut planner, &again, false), Ok(vec![]));
    assert_eq!(exported(&planner, None), again);

    let billing = exported(&planner, Some("billing"));
    assert!(import(&mut planner, &billing, false).unwrap_err().contains("names no vhost"));
    planner.put_vhost("copy", VhostDetails::default()).unwrap();
    let into_copy = ImportOptions { vhost: Some("copy".into()), ..ImportOptions::default() };
    import_definitions(&mut planner, billing.to_string().as_bytes(), into_copy).unwrap();
    let copy = exported(&planner, Some("copy"));
    for section in ["parameters", "policies", "queues", "exchanges", "bindings"] {
        assert_eq!(copy[section], billing[section]);
    }
}

#[test]
fn a_fault_in_the_last_item_undoes_all_and_names_its_place() {
    let mut file: Value = serde_json::from_str(SAMPLE).unwrap();
    file["bindings"][15]["destination"] = "missing".into();
    let mut planner = Planner::new(2);
    assert_eq!(
        import(&mut planner, &file, false).unwrap_err(),
        "bindings[15]: no queue 'missing' in vhost 'billing'"
    );
    assert_eq!(everything(planner.topology()), everything(Planner::new(2).topology()));
}

#[test]
fn a_file_of_3_8_loses_only_mirroring_and_what_it_is_told_to() {
    let mut file = json!({
        "rabbit_version": "3.8.9",
        "users": [{ "name": "old", "password_hash": "", "hashing_algorithm": "rabbit_password_hashing_sha256", "tags": "management,policymaker" }],
        "vhosts": [{ "name": "/", "limits": [], "metadata": { "description": "d", "tags": [], "default_queue_type": "undefined" } }],
        "policies": [
            { "vhost": "/", "name": "ha", "pattern": "", "definition": { "ha-mode": "all" } },
            { "vhost": "/", "name": "mixed", "pattern": "", "priority": 1, "definition": { "ha-mode": "all", "expires": 5 } },
        ],
        "queues": [{ "vhost": "/", "name": "q", "durable": true, "type": "classic", "arguments": [] }],
    });
    let mut planner = Planner::new(1);
    assert_eq!(import(&mut planner, &file, false).unwrap().len(), 4);
    assert_eq!(planner.topology().user("old").unwrap().tags, ["management", "policymaker"]);
    assert_eq!(planner.topology().queues().next().unwrap().settings.expires_ms, Some(5));

    file["parameters"] = json!([{ "vhost": "/", "component": "shovel", "name": "mover", "value": { "src-uri": "amqp://u:secret@h" } }]);
    file["exchanges"] = json!([{ "vhost": "/", "name": "x", "type": "x-recent-history" }]);
    file["bindings"] =
        json!([{ "vhost": "/", "source": "x", "destination": "q", "destination_type": "queue" }]);
    file["queues"][0]["arguments"] = json!({ "x-max-length": 1 });
    assert!(
        import(&mut planner, &file, false).unwrap_err().contains("the shovel \"mover\" is not supported")
    );
    let notices = import(&mut planner, &file, true).unwrap().join("\n");
    assert!(
        ["shovel", "x-recent-history", "inequivalent arg"].iter().all(|word| notices.contains(word)),
        "{notices}"
    );
    assert!(!notices.contains("secret"));
}

/// The TTL and the length limit of a classic and a quorum queue, under a policy that outranks a TTL of 9.
fn limits_under(heading: Value, definition: &Value) -> [(Option<u64>, Option<u64>); 2] {
    let policy = |name, priority, definition| json!({ "vhost": "/", "name": name, "pattern": "", "priority": priority, "definition": definition });
    let queue =
        |kind| json!({ "vhost": "/", "name": kind, "durable": true, "arguments": { "x-queue-type": kind } });
    let sections = json!({
        "vhosts": [{ "name": "/" }],
        "policies": [policy("high", 2, definition), policy("low", 1, &json!({ "message-ttl": 9 }))],
        "queues": [queue("classic"), queue("quorum")],
    });
    let (mut planner, mut copy) = (Planner::new(1), Planner::new(1));
    import(&mut planner, &crate::admin::json::merged(heading, sections), true).unwrap();
    assert_eq!(import(&mut copy, &exported(&planner, None), false), Ok(vec![]));
    assert_eq!(exported(&copy, None), exported(&planner, None));
    let topology = planner.topology();
    ["classic", "quorum"].map(|name| {
        let settings = &topology.queue(topology.vhost("/").unwrap().id, name).unwrap().settings;
        (settings.message_ttl_ms, settings.max_length)
    })
}

#[test]
fn a_policy_governs_the_queues_that_it_did_in_rabbitmq() {
    let (low, high, neither) = ((Some(9), None), (None, Some(1)), (None, None));
    let poison = json!({ "delivery-limit": 5, "max-length": 1 });
    for (version, definition, expected) in [
        ("4.2.5", &poison, [low, high]),
        ("3.9.29", &poison, [high, high]),
        ("3.13.7", &json!({ "ha-mode": "all", "max-length": 1 }), [high, low]),
        ("3.13.7", &json!({ "ha-mode": "all" }), [neither, low]),
        ("3.13.7", &json!({ "ha-mode": "all", "delivery-limit": 5, "max-length": 1 }), [low, low]),
        ("3.13.7", &json!({ "queue-leader-locator": "balanced", "max-length": 1 }), [low, high]),
        ("3.11.28", &json!({ "max-in-memory-length": 0, "max-length": 1 }), [high, high]),
        ("3.8.34", &json!({ "ha-mode": "all" }), [neither, neither]),
        ("4.2.5", &json!({ "federation-upstream-set": "all" }), [neither, neither]),
    ] {
        assert_eq!(
            limits_under(json!({ "rabbit_version": version }), definition),
            expected,
            "{version} {definition}"
        );
    }
    assert_eq!(limits_under(json!({}), &poison), [low, high]);
    assert_eq!(limits_under(json!({ "product_name": "Leveret" }), &poison), [high, high]);
}

#[test]
fn a_split_policy_keeps_its_alternate_exchange_and_a_tie_gets_one_notice() {
    let policy =
        |name, definition| json!({ "vhost": "/", "name": name, "pattern": "", "definition": definition });
    let file = json!({
        "vhosts": [{ "name": "/" }],
        "policies": [
            policy("a", json!({ "ha-mode": "all", "alternate-exchange": "spare", "expires": 1 })),
            policy("b", json!({ "expires": 2 })),
        ],
        "queues": [{ "vhost": "/", "name": "q" }, { "vhost": "/", "name": "r" }],
    });
    let mut planner = Planner::new(1);
    let notices = import(&mut planner, &file, false).unwrap();
    assert!(
        notices[1].ends_with(r#"became "a" for classic_queues; "a (exchanges)" for exchanges"#),
        "{notices:?}"
    );
    assert!(notices.len() == 3 && notices[2].starts_with(r#"policies "a" and "b" tie"#), "{notices:?}");
    let topology = planner.topology();
    let exchange = topology.exchange(topology.vhost("/").unwrap().id, "amq.topic").unwrap();
    assert_eq!(exchange.alternate.as_deref(), Some("spare"));
}

#[test]
fn json_that_is_not_definitions_is_refused() {
    for text in ["", " \n", "[]", "{\"queues\": 1}", "{\"queue\": []}", "{\"queues\": [1]}"] {
        assert!(
            import_definitions(&mut shop(), text.as_bytes(), ImportOptions::default()).is_err(),
            "{text}"
        );
    }
}

fn policies(all: &[(&str, Value)]) -> Value {
    let policy = |(name, definition): &(&str, Value)| json!({ "vhost": "/", "name": name, "pattern": "", "definition": definition });
    json!({ "vhosts": [{ "name": "/" }], "policies": Vec::from_iter(all.iter().map(policy)) })
}

#[test]
fn a_policy_that_only_mirrored_takes_no_alternate_away_and_an_empty_one_is_refused() {
    let spare = ("b", json!({ "alternate-exchange": "spare" }));
    assert!(import(&mut Planner::new(1), &policies(&[("a", json!({})), spare.clone()]), false).is_err());
    let mut planner = Planner::new(1);
    import(&mut planner, &policies(&[("a", json!({ "ha-mode": "all" })), spare]), false).unwrap();
    let topology = planner.topology();
    let exchange = topology.exchange(topology.vhost("/").unwrap().id, "amq.topic").unwrap();
    assert_eq!(exchange.alternate.as_deref(), Some("spare"));
}

#[test]
fn the_longest_name_can_be_split_and_a_part_that_is_left_over_gets_a_notice() {
    let (mut planner, name) = (Planner::new(1), "é".repeat(127));
    let mut left_over = |definition| {
        let notices = import(&mut planner, &policies(&[(&name, definition)]), false).unwrap();
        notices.iter().filter(|notice| notice.contains("é (exchanges)\" is left from")).count()
    };
    let split = json!({ "ha-mode": "all", "alternate-exchange": "spare", "expires": 1 });
    assert_eq!([split.clone(), split, json!({ "expires": 1 })].map(&mut left_over), [0, 0, 1]);
}
