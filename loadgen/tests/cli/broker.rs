//! Against Leveret itself: every kind of workload runs and passes its checks.

use std::io::{BufRead, BufReader};
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{json, loadgen, refusal};

fn leveret() -> PathBuf {
    let path = Path::new(env!("CARGO_BIN_EXE_leveret-loadgen")).with_file_name("leveret");
    assert!(path.exists(), "these tests need the broker: run `cargo test --workspace`");
    path
}

struct Broker {
    process: Child,
    url: String,
    _folder: TempDir,
}

impl Broker {
    /// Starts it in `folder`, with one listener.
    fn start(folder: TempDir, options: &str) -> Self {
        let mut command = Command::new(leveret());
        command
            .args("serve --data-dir data --http-listen none --shards 2".split(' ').chain(options.split(' ')));
        let mut process = command.current_dir(&folder).stdout(Stdio::piped()).spawn().unwrap();
        let lines = BufReader::new(process.stdout.as_mut().unwrap()).lines().map(Result::unwrap);
        let banner: Vec<_> = lines.take_while(|line| !line.contains("is ready")).collect();
        let url = banner.iter().flat_map(|line| line.split(' ')).find(|word| word.contains("://127.0.0.1:"));
        Self { url: url.expect("the broker did not start").to_owned(), process, _folder: folder }
    }

    fn plain() -> Self {
        Self::start(TempDir::new().unwrap(), "--amqp-listen 127.0.0.1:0")
    }

    fn run(&self, options: &str) -> Value {
        let (code, outcome) = json(&mut loadgen(&format!("run --url {} {options}", self.url)));
        assert_eq!(code, 0, "{options}: {outcome}");
        outcome
    }
}

impl Drop for Broker {
    fn drop(&mut self) {
        _ = self.process.kill();
        _ = self.process.wait();
    }
}

#[test]
fn every_named_workload_delivers_all_that_it_sends() {
    let broker = Broker::plain();
    let listing = String::from_utf8(loadgen("workloads").output().unwrap().stdout).unwrap();
    let names: Vec<_> = listing.lines().filter_map(|line| line.split(' ').next()).collect();
    assert!(names.contains(&"durable"));
    for name in names {
        let copies = match name {
            "fanout" => 10,
            "stream" => 4,
            _ => 1,
        };
        assert_eq!(
            broker.run(&format!("--workload {name} --messages 333"))["received"],
            333 * copies,
            "{name}"
        );
    }
}

#[test]
fn other_shapes_deliver_all_that_they_send() {
    let broker = Broker::plain();
    for options in [
        "--exchange direct --queues 3 --bindings 7 --publishers 5 --consumers 7 --channels 3 --prefetch 4",
        "--exchange headers --queues 3 --bindings 5 --priorities 3 --properties --headers 20",
        "--exchange consistent-hash --queues 3 --size 0",
        "--size 300KiB --in-flight 4",
        "--transaction 7 --publishers 3 --rate 5000",
        "--exchange topic --bindings 5 --chain 3",
        "--get --consumers 3 --ack-every 2",
        "--shuffle-acks --prefetch 16 --ack-every 16",
        "--reject requeue --prefetch 9 --ack-every 3 --consumers 2",
        "--reject requeue --prefetch 9 --queue-argument x-delayed-retry-min=5",
        "--reject dead-letter --prefetch 9 --queues 2",
        "--deduplicate --properties",
        "--delay 10ms..50ms --persistent --confirms 10",
        "--delay 10ms..50ms --delay-by ttl --exchange topic --queues 2",
    ] {
        let outcome = broker.run(&format!("--messages 100 {options}"));
        assert_eq!(json!([outcome["received"], outcome["early"]]), json!([100, 0]), "{options}");
    }
}

#[test]
fn what_a_full_queue_nacks_is_not_a_fault() {
    let limit = "--queue-argument x-max-length=30 --queue-argument x-overflow=reject-publish";
    let outcome = Broker::plain().run(&format!("--backlog --messages 100 {limit}"));
    assert_eq!(json!([outcome["received"], outcome["nacked"], outcome["dropped"]]), json!([30, 70, 0]));
}

#[test]
fn a_timed_run_receives_what_was_still_in_flight_at_its_end() {
    let outcome = Broker::plain().run("--duration 100ms --warmup 50ms --in-flight 500 --transaction 7");
    assert_ne!(outcome["received"], 0);
    assert_eq!([&outcome["received"], &outcome["confirmed"]], [&outcome["published"]; 2]);
}

#[test]
fn every_kind_of_churn_counts_its_cycles() {
    let broker = Broker::plain();
    for kind in ["connections", "channels", "queues", "bindings --exchange topic"] {
        let outcome = broker.run(&format!("--churn {kind} --churners 3 --duration 50ms --warmup 0s"));
        assert_ne!(outcome["cycles"], 0, "{kind}");
    }
    assert_eq!(broker.run("--churn arrivals --churners 40")["cycles"], 40);
}

#[test]
fn a_quiet_client_is_counted_apart_from_the_flood() {
    let outcome = Broker::plain().run("--rate 1 --flood 2 --duration 200ms --warmup 0s");
    assert_eq!(outcome["received"], outcome["published"]);
    assert!(outcome["flood_per_second"].is_f64() && outcome["published"].as_u64() < Some(100), "{outcome}");
}

#[test]
fn the_wide_suite_gives_costs_and_goes_on_past_rows_without_a_figure() {
    let broker = Broker::plain();
    let compare = |rows: &str, with: &str| {
        json(loadgen(&format!("compare a={} --workload {rows}", broker.url)).args(["--with", with]))
    };
    let (code, comparison) = compare("wide/tls,wide/chain", "--messages 50");
    let [tls, chain] = [0, 1].map(|index| &comparison["wide"][index]);
    assert_eq!((code, &tls["rows"][0]["cells"][0]["absent"]), (0, &json!("not run")));
    let [small, large] = [0, 1].map(|size| chain["rows"][size]["cells"][0]["median"].as_f64().unwrap());
    assert!((chain["costs"][0].as_f64().unwrap() / (small / large / 10.0) - 1.0).abs() < 1e-9);

    let (code, comparison) = compare("wide/chain", "--time-limit 0s");
    assert_eq!((code, &comparison["rows"][1]["cells"][0]["absent"]), (1, &json!("timed out")));
}

#[test]
fn tls_carries_a_load_but_only_to_a_broker_that_is_trusted() {
    let folder = TempDir::new().unwrap();
    let path = folder.path().to_owned();
    let [own, other] =
        [(); 2].map(|()| rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap());
    for (name, text) in [
        ("own.pem", own.cert.pem()),
        ("own.key", own.signing_key.serialize_pem()),
        ("other.pem", other.cert.pem()),
        ("tls.conf", "ssl_options.certfile = own.pem\nssl_options.keyfile = own.key\n".to_owned()),
    ] {
        std::fs::write(path.join(name), text).unwrap();
    }
    let mut broker = Broker::start(folder, "--config tls.conf --amqp-listen none --amqps-listen 127.0.0.1:0");
    broker.url += &format!("?cacertfile={}/", path.display());
    assert!(refusal(&format!("run --url {}other.pem", broker.url)).contains("invalid peer certificate"));
    broker.url += "own.pem";
    assert_eq!(broker.run("--workload large --messages 300")["received"], 300);
    assert_eq!(broker.run("--churn arrivals --churners 5")["cycles"], 5);
}

/// The exit code and the verdict on reliability, when `before` runs ahead of each start of the broker.
fn reliability(before: &str) -> (i32, Value) {
    let folder = TempDir::new().unwrap();
    // Other tests' clients take ports on 127.0.0.1, and could take this one between two starts.
    let address = TcpListener::bind("127.0.0.77:0").unwrap().local_addr().unwrap();
    let serve =
        format!("\"$LEVERET\" serve --data-dir data --amqp-listen {address} --http-listen none --shards 1");
    let mut command =
        loadgen("claims --duration 100ms --repeat 1 --kills 1 --backlog 100 --html claims.html");
    command.args(["--url", &format!("amqp://{address}"), "--start", &format!("{before}; {serve}")]);
    let (code, assessment) = json(command.env("LEVERET", leveret()).current_dir(&folder));
    assert!(TcpListener::bind(address).is_ok(), "the broker was left running");
    assert!(std::fs::read_to_string(folder.path().join("claims.html")).unwrap().contains("<svg"));
    let claims = assessment["claims"].as_array().unwrap();
    assert!(claims.iter().all(|claim| claim["verdict"] != "failed"), "{claims:?}");
    (code, claims.iter().find(|claim| claim["claim"] == "Reliability").unwrap()["verdict"].clone())
}

#[test]
fn claims_kills_and_restarts_its_own_broker() {
    assert_eq!(reliability("true"), (0, json!("met")));
}

#[test]
fn claims_notices_confirmed_messages_that_a_restart_lost() {
    assert_eq!(reliability("rm -f data/messages/*.journal data/messages/*.segment"), (1, json!("not_met")));
}
