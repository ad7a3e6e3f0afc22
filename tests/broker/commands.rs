//! The commands that manage a running broker.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use leveret::amqp::Method;
use serde_json::json;

use crate::support::wire::Wire;
use crate::support::{Broker, Launch, run, succeeded};

fn words(line: &str) -> Vec<&str> {
    line.split(' ').collect()
}

/// The cause that a failing command gives.
#[track_caller]
fn failure(command: &mut std::process::Command) -> String {
    let output = run(command, "");
    assert_eq!((output.status.code(), output.stdout.len()), (Some(1), 0));
    String::from_utf8(output.stderr).unwrap()
}

#[test]
fn queues_exchanges_and_bindings_are_made_used_and_removed() {
    let broker = Broker::start(3);
    let (cli, json) = (|line| broker.cli(&words(line)), |line| broker.cli_json(&words(line)));
    let fails = |line| failure(broker.launch().leveret().args(words(line)));
    cli("queue declare a/b?c#注文 x-max-length=5");
    cli("exchange declare events --type topic");
    cli("binding add events a/b?c#注文 --key order.#");
    cli("exchange publish events order.paid hello --header attempt=1");
    assert!(fails("exchange publish events nowhere hello").contains("no queue"));
    assert_eq!(json("queue show a/b?c#注文")["arguments"]["x-max-length"], 5);
    let table = cli("queue list");
    let row: Vec<_> = table.lines().nth(1).unwrap().split_whitespace().collect();
    assert_eq!(row, ["/", "a/b?c#注文", "classic", "1", "0", "0", "-"]);
    assert!(cli("status").lines().any(|line| line.split_whitespace().eq(["Ready", "1"])));
    assert!(cli("binding list").contains("order.#") && cli("exchange list").contains("events"));

    assert!(fails("queue declare a/b?c#注文 x-max-length=6").contains("x-max-length"));
    assert!(fails("queue delete a/b?c#注文 --if-empty").contains("not empty"));
    assert!(fails("exchange delete events --if-unused").contains("in use"));
    assert!(fails("binding delete events a/b?c#注文 --key other").contains("no binding"));
    cli("queue purge a/b?c#注文");
    cli("binding delete events a/b?c#注文 --key order.#");
    cli("exchange delete events --if-unused");
    cli("queue delete a/b?c#注文 --if-empty");
    assert_eq!(json("queue list"), json!([]));
    assert!(fails("queue show a/b?c#注文").contains("404"));
}

#[test]
fn the_owner_of_the_folder_manages_users_and_resets_a_lost_password() {
    let broker = Broker::start(1);
    let cli = |line, input| succeeded(run(broker.launch().leveret().args(words(line)), input));
    let log_in = |password| Wire::dial(broker.amqp()).log_in("clerk", password, "shop");
    cli("vhost add shop --description Orders", "");
    cli("vhost add shop --default-queue-type quorum", "");
    cli("user add clerk --tags monitoring", "lost\r\n");
    assert!(log_in("lost").is_err());
    cli("permission set clerk .* .* .* --vhost shop", "");
    cli("permission set-topic clerk amq.topic ^a ^b --vhost shop", "");
    cli("user password clerk", "p@ss/word\n");
    cli("user tags clerk management,policymaker", "");
    assert!(log_in("lost").is_err());
    let mut client = log_in("p@ss/word").unwrap();
    cli("vhost limit shop max-connections 1", "");
    assert!(log_in("p@ss/word").is_err());
    for (line, expected) in [
        ("vhost list", "Orders"),
        ("vhost limits", "shop"),
        ("user list", "management,policymaker"),
        ("permission list -p shop", "clerk"),
        ("permission list --topic", "^a"),
    ] {
        assert!(cli(line, "").contains(expected), "{line}");
    }

    let remote = |login: &str, line| {
        let mut command = broker.launch().leveret();
        command.args(words(line)).env("LEVERET_URL", format!("http://{login}@{}/", broker.http()));
        command
    };
    assert!(succeeded(run(&mut remote("clerk:p%40ss%2Fword", "status"), "")).contains("Leveret"));
    assert!(failure(&mut remote("clerk:p%40ss%2Fword", "user list")).contains("401"));
    for login in ["clerk:secret", "clerk:1/secret", "clerk:1#secret"] {
        let cause = failure(&mut remote(login, "status"));
        assert!(cause.contains("LEVERET_URL") && !cause.contains("secret"), "{cause}");
    }
    assert!(failure(&mut remote("guest:guest", "queue purge q --data-dir data")).contains("both"));
    assert!(
        !cli("user list -p shop", "").contains("guest") && cli("user list -p shop", "").contains("clerk")
    );
    assert!(failure(&mut remote("guest:guest", "user list -p missing")).contains("404"));
    cli("vhost limit shop max-connections", "");
    cli("permission delete clerk -p shop", "");
    cli("vhost delete shop", "");
    assert!(matches!(client.next(), Method::ConnectionClose { reply_code: 320, .. }));
}

#[test]
fn a_connection_is_listed_and_closed_with_a_reason() {
    let broker = Broker::start(3);
    let mut client = broker.wire();
    client.declare("jobs");
    client.consume("jobs", false);
    assert!(broker.cli(&words("connection consumers")).contains("jobs"));
    assert!(broker.cli(&words("connection channels -p /")).contains("guest"));
    let listed = broker.cli_json(&words("connection list"));
    broker.cli(&["connection", "close", listed[0]["name"].as_str().unwrap(), "--reason", "maintenance"]);
    assert!(
        matches!(client.next(), Method::ConnectionClose { reply_text, .. } if reply_text.contains("maintenance"))
    );
}

#[test]
fn policies_apply_and_definitions_move_to_another_broker() {
    let (source, target) = (Broker::start(1), Broker::start(2));
    source.cli(&words("queue declare mail"));
    source.cli(&words(r#"policy set short ^mail$ {"max-length":9} message-ttl=60000 --priority -1"#));
    source.cli(&words("policy set ceiling .* max-length=3 --operator"));
    assert!(source.cli(&words("policy list")).contains("max-length=9 message-ttl=60000"));
    let saved = source.launch().path("saved.json");
    fs::write(&saved, "x".repeat(100_000)).unwrap();
    fs::set_permissions(&saved, Permissions::from_mode(0o644)).unwrap();
    source.cli(&words("definitions export saved.json"));
    assert_eq!(fs::metadata(&saved).unwrap().permissions().mode() & 0o777, 0o600);
    target.cli(&["definitions", "import", saved.to_str().unwrap(), "--dry-run"]);
    assert_eq!(target.cli_json(&words("queue list")), json!([]));
    let exported = source.cli(&words("definitions export"));
    succeeded(run(target.launch().leveret().args(words("definitions import -")), &exported));
    let effective = || target.cli_json(&words("queue show mail"))["effective_policy_definition"].clone();
    assert_eq!(effective(), json!({ "max-length": 3, "message-ttl": 60000 }));
    target.cli(&words("policy delete short"));
    assert_eq!(effective(), json!({ "max-length": 3 }));
}

#[test]
fn a_folder_with_a_long_path_is_found_and_a_missing_broker_is_explained() {
    let launch = Launch::new(1).variable("LEVERET_DATA_DIR", &"deep/".repeat(40));
    let broker = launch.start();
    broker.cli(&["status"]);
    let cause = failure(broker.kill().leveret().arg("status"));
    assert!(cause.contains("cannot reach a broker") && cause.contains("LEVERET_URL"), "{cause}");
}

#[test]
fn completions_know_the_commands() {
    assert!(succeeded(run(Launch::new(1).leveret().args(["completions", "bash"]), "")).contains("set-topic"));
}

#[test]
fn a_header_that_only_looks_like_a_number_arrives_as_it_was_typed() {
    let broker = Broker::start(1);
    broker.cli(&words("queue declare q"));
    let texts = ["1.10", "12e34", "18446744073709551615", "123456789012345678901234567890"];
    let typed =
        texts.map(|text| (text, json!(text))).into_iter().chain([("-7", json!(-7)), ("2.5", json!(2.5))]);
    for (index, (text, expected)) in typed.enumerate() {
        broker.cli(&["exchange", "publish", "", "q", "body", "--header", &format!("id={text}")]);
        assert_eq!(broker.cli_json(&words("queue peek q"))[index]["properties"]["headers"]["id"], expected);
    }
}

#[test]
fn explain_gives_its_reason_once() {
    let text = Broker::start(1).cli(&words("exchange explain amq.direct key"));
    assert_eq!(text.matches("has no bindings").count(), 1, "{text}");
}

#[test]
fn a_refused_policy_is_explained_in_one_plain_line() {
    let broker = Broker::start(1);
    let cause = failure(broker.launch().leveret().args(words("policy set H ^x ha-mode=all")));
    assert!(cause.starts_with("leveret: Validation failed: ") && !cause.contains("\\n"), "{cause}");
}

#[test]
fn check_names_the_part_that_is_missing() {
    for part in ["data/messages", "data/topology.redb"] {
        let launch = Broker::start(1).stop();
        fs::rename(launch.path(part), launch.path("gone")).unwrap();
        let output = run(launch.leveret().arg("check"), "");
        let said = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert!(!output.status.success() && said.contains(part), "{said}");
    }
}
