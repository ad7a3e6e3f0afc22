//! Against a broker that misbehaves: each fault is found and named.

use std::process::Stdio;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use crate::mock::{Fault, Mock};
use crate::{errors, json, loadgen, refusal};

fn run(mock: &Mock, options: &str) -> (i32, Value) {
    json(&mut loadgen(&format!("run --url {} --messages 100 --size 5000 --patience 3s {options}", mock.url)))
}

fn assert_cleaned_up(mock: &Mock) {
    let state = mock.state();
    assert!(!state.deleted.is_empty() && state.queues.keys().eq(&state.deleted), "{:?}", state.deleted);
}

#[test]
fn a_sound_broker_passes() {
    for options in
        ["", "--size 0", "--size 15 --headers 3", "--size 16", "--backlog", "--publishers 3 --queues 2"]
    {
        let mock = Mock::start(Fault::None);
        let (code, outcome) = run(&mock, options);
        assert_eq!((code, &outcome["received"], mock.state().published), (0, &json!(100), 100), "{outcome}");
        assert!(outcome["received_per_second"].as_f64().unwrap() > 0.0);
        assert_cleaned_up(&mock);
    }
}

#[test]
fn each_fault_fails_the_run_under_its_own_name() {
    let cases = [
        (Fault::Lose, "", "lost"),
        (Fault::Lose, "--backlog", "lost"),
        (Fault::Lose, "--workload ttl", "lost"),
        (Fault::Duplicate, "", "duplicated"),
        (Fault::Reorder, "", "out_of_order"),
        (Fault::Misroute, "--queues 2", "misrouted"),
        (Fault::Damage(7), "", "damaged"),
        (Fault::Damage(12), "", "damaged"),
        (Fault::Damage(4999), "", "damaged"),
        (Fault::Damage(3), "--size 4", "damaged"),
        (Fault::Truncate, "", "damaged"),
        (Fault::StripProperties, "--persistent", "damaged"),
        (Fault::StripProperties, "--headers 1", "damaged"),
        (Fault::Nack, "--confirms 5", "refused"),
    ];
    std::thread::scope(|scope| {
        for (fault, options, name) in cases {
            scope.spawn(move || {
                let mock = Mock::start(fault);
                let (code, outcome) = run(&mock, options);
                let faults = outcome["faults"].as_object().unwrap().iter().filter(|(_, count)| **count != 0);
                let faults: Vec<_> = faults.map(|(name, count)| format!("{count} {name}")).collect();
                assert_eq!((code, faults), (1, vec![format!("1 {name}")]), "{fault:?} {options}");
                assert_cleaned_up(&mock);
            });
        }
    });
}

#[test]
fn drops_that_were_asked_for_are_reported_and_do_not_stall_the_window() {
    let (code, outcome) = run(&Mock::start(Fault::Lose), "--queue-argument x-max-length=5 --in-flight 1");
    assert_eq!((code, &outcome["dropped"], &outcome["received"]), (0, &json!(1), &json!(99)));
}

#[test]
fn messages_that_come_before_their_delay_are_counted_as_early() {
    let (_, outcome) = run(&Mock::start(Fault::None), "--delay 1h..2h");
    assert_eq!(json!([outcome["early"], outcome["lateness"]["max_us"]]), json!([100, 0.0]));
}

#[test]
fn what_the_broker_says_is_passed_on() {
    for (fault, expected) in [
        (Fault::Block, "the broker blocks publishers: \"low on disk\""),
        (Fault::CloseChannel, "406 \"PRECONDITION_FAILED - too large\""),
        (Fault::ConfirmTwice, "confirmed message 10 twice"),
    ] {
        let mock = Mock::start(fault);
        let said = refusal(&format!("run --url {} --messages 100 --confirms 1 --patience 3s", mock.url));
        assert!(said.contains(expected), "{said}");
        assert_cleaned_up(&mock);
    }
}

#[test]
fn heartbeats_are_sent_and_their_absence_is_noticed() {
    let mock = Mock::start(Fault::Mute);
    let said = refusal(&format!("run --url {} --rate 10 --duration 60s", mock.url));
    assert!(said.contains("the broker sent no heartbeat"), "{said}");
    assert!(mock.state().heartbeats > 0);
}

#[test]
fn ctrl_c_removes_the_queues() {
    let mock = Mock::start(Fault::None);
    let mut command = loadgen(&format!("run --url {} --rate 100 --duration 60s --queues 3", mock.url));
    let child = command.stderr(Stdio::piped()).spawn().unwrap();
    mock.await_first_message();
    kill_process(Pid::from_child(&child), Signal::INT).unwrap();
    let output = child.wait_with_output().unwrap();
    assert_eq!((output.status.code(), errors(&output).as_str()), (Some(130), "error: interrupted\n"));
    assert_cleaned_up(&mock);
}

#[test]
fn options_that_contradict_each_other_are_refused_by_name() {
    let mock = Mock::start(Fault::None);
    for (options, name) in [
        ("--backlog", "--messages"),
        ("--prefetch 5 --ack-every 6", "--ack-every"),
        ("--confirms 1 --transaction 1", "--transaction"),
        ("--queues 3 --consumers 2", "--consumers"),
        ("--keys 5", "--keys"),
        ("--delay 2s..1s", "--delay"),
        ("--workload quick", "transient, acked"),
    ] {
        assert!(refusal(&format!("run --url {} {options}", mock.url)).contains(name), "{options}");
    }
    assert!(mock.state().queues.is_empty());
}

#[test]
fn options_override_a_named_workload_wherever_they_stand() {
    let (_, outcome) = run(&Mock::start(Fault::None), "--persistent false --workload durable");
    let workload = &outcome["workload"];
    assert_eq!(
        json!([workload["size"], workload["persistent"], workload["confirms"]]),
        json!([5000, false, 1000])
    );
}

#[test]
fn a_comparison_gives_no_figure_for_a_broker_that_fails_and_keeps_names_as_text() {
    let [first, second, faulty] = [Fault::None, Fault::None, Fault::Duplicate].map(Mock::start);
    let folder = tempfile::tempdir().unwrap();
    let page = folder.path().join("report.html");
    let mut command = loadgen(&format!("compare a={} <script>={} c={}", first.url, second.url, faulty.url));
    command.args(["--workload", "few=--messages 50,paced=--messages 50 --rate 5000", "--html"]).arg(&page);
    let (code, comparison) = json(&mut command);
    assert_eq!((code, first.state().published), (1, 300));

    let cells = &comparison["rows"][0]["cells"];
    let runs = comparison["workloads"][0]["runs"][1].as_array().unwrap();
    let mut rates: Vec<_> = runs.iter().map(|run| run["received_per_second"].as_f64().unwrap()).collect();
    rates.sort_by(f64::total_cmp);
    assert_eq!(json!([cells[1]["least"], cells[1]["median"], cells[1]["most"]]), json!(rates));
    let ratio = rates[1] / cells[0]["median"].as_f64().unwrap();
    assert!((cells[1]["ratio"].as_f64().unwrap() / ratio - 1.0).abs() < 1e-9);
    assert_eq!((&cells[2]["median"], &cells[2]["ratio"]), (&Value::Null, &Value::Null));

    let page = std::fs::read_to_string(page).unwrap();
    assert!(page.contains("few failed on c: 1 duplicated") && !page.contains("<script"));
    assert_eq!(page.matches("<svg").count(), 2);
}

#[test]
fn claims_never_starts_a_broker_beside_one_that_it_does_not_own() {
    let mock = Mock::start(Fault::None);
    assert!(refusal(&format!("claims --url {} --start true", mock.url)).contains("already listens"));
}
