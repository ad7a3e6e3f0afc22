//! Requests that come close to what a check allows, and must not get past it.

use std::io::{BufRead, BufReader, Write};
use std::path::Path;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use leveret::amqp::{FieldTable, Method, Properties, TableWriter};
use leveret::control::{self, Record};
use serde_json::json;

use crate::support::Broker;
use crate::support::http::Api;
use crate::support::wire::{Wire, connect, declaration};

/// Publishes with one more key, in `CC` or `BCC`.
fn publish_copy(wire: &mut Wire, exchange: &str, key: &str, header: &str, copy: &str) {
    let mut entries = Vec::new();
    let mut headers = TableWriter::new(&mut entries);
    headers.array(header, |keys| _ = keys.push(copy.into()));
    let properties = Properties { headers: Some(headers.finish()), ..Properties::default() };
    wire.publish_with(exchange, key, &properties, b"");
}

#[test]
fn a_permitted_key_permits_no_key_that_it_starts_with() {
    let broker = Broker::start(1);
    let grant = json!({ "exchange": "amq.topic", "write": "ok$", "read": "" });
    broker.api().put("topic-permissions/%2F/guest", grant);
    let (mut wire, longest) = (broker.wire(), "k".repeat(255));
    wire.send(Method::ConfirmSelect { no_wait: true });
    publish_copy(&mut wire, "amq.topic", "ok", "CC", &format!("{longest}.ok"));
    wire.expect("basic.ack");
    let answer = wire.publish("amq.topic", &longest, b"").next();
    assert!(matches!(answer, Method::ChannelClose { reply_code: 403, .. }), "{answer:?}");
}

#[test]
fn a_peek_neither_shows_nor_finds_blind_copies() {
    let broker = Broker::start(1);
    let mut wire = broker.wire();
    wire.declare("q");
    publish_copy(&mut wire, "", "q", "BCC", "hidden");
    assert_eq!(wire.count("q"), 1);
    assert_eq!(broker.cli_json(&["queue", "peek", "q"])[0]["properties"]["headers"], json!({}));
    assert_eq!(broker.cli_json(&["queue", "peek", "q", "--header", "BCC=hidden"]), json!([]));
}

#[test]
fn only_an_administrator_names_the_cluster() {
    let broker = Broker::start(1);
    broker.api().put("users/maker", json!({ "password": "p", "tags": "policymaker" }));
    let (api, body) = (Api::new(broker.http(), "maker", "p"), json!({ "value": "mine" }));
    api.expect(201, "PUT /api/global-parameters/other", &body);
    api.expect(401, "PUT /api/global-parameters/cluster_name", &body);
    api.expect(401, "DELETE /api/global-parameters/cluster_name", "");
}

#[test]
fn a_misspelt_limit_of_a_user_is_refused() {
    let broker = Broker::start(1);
    let user = json!({ "password": "p", "tags": "", "limits": { "max_connections": 1 } });
    assert!(broker.api().expect(400, "PUT /api/users/app", user).text.contains("max_connections"));
}

#[test]
fn a_condition_that_is_neither_true_nor_false_changes_nothing() {
    let broker = Broker::start(1);
    let (api, mut wire) = (broker.api(), broker.wire());
    wire.declare("q");
    api.put("exchanges/%2F/x", json!({}));
    let file = json!({ "queues": [{ "name": "imported", "durable": true }] });
    for ending in ["", "=1", "=yes"] {
        api.expect(400, &format!("POST /api/definitions/%2F?dry_run{ending}"), &file);
        api.expect(400, &format!("DELETE /api/queues/%2F/q?if-empty{ending}"), "");
        api.expect(400, &format!("DELETE /api/queues/%2F/q?if-unused{ending}"), "");
        api.expect(400, &format!("DELETE /api/exchanges/%2F/x?if-unused{ending}"), "");
    }
    api.expect(404, "GET /api/queues/%2F/imported", "");
    api.expect(204, "DELETE /api/queues/%2F/q?if-empty=True&if-unused=false", "");
}

#[test]
fn a_request_whose_user_is_deleted_before_its_body_arrives_is_refused() {
    let broker = Broker::start(1);
    let admin = broker.api();
    admin.put("users/leaver", json!({ "password": "secret", "tags": "administrator" }));
    let (mut stream, body) = (connect(broker.http()), json!({ "password": "p", "tags": "" }).to_string());
    let login = BASE64_STANDARD.encode("leaver:secret");
    let head = format!("Host: h\r\nAuthorization: Basic {login}\r\nContent-Length: {}", body.len());
    write!(stream, "PUT /api/users/late HTTP/1.1\r\n{head}\r\nExpect: 100-continue\r\n\r\n").unwrap();
    let lines = BufReader::new(stream.try_clone().unwrap()).lines().map(Result::unwrap);
    let mut statuses = lines.filter(|line| line.starts_with("HTTP/"));
    assert_eq!(statuses.next().unwrap(), "HTTP/1.1 100 Continue");
    admin.expect(204, "DELETE /api/users/leaver", "");
    stream.write_all(body.as_bytes()).unwrap();
    assert_eq!(statuses.next().unwrap(), "HTTP/1.1 401 Unauthorized");
    admin.expect(404, "GET /api/users/late", "");
}

/// A pattern that no longer compiles.
const BROKEN: &str = ".*|(";

fn store_records(path: &Path, records: &[Record]) {
    let database = redb::Database::open(path).unwrap();
    let transaction = database.begin_write().unwrap();
    for record in records {
        let mut table =
            transaction.open_table(redb::TableDefinition::<&[u8], &[u8]>::new("records")).unwrap();
        table.insert(&record.key()[..], &record.encode()[..]).unwrap();
    }
    transaction.commit().unwrap();
}

#[test]
fn a_folder_is_not_served_without_one_of_its_policies() {
    let launch = Broker::start(1).stop();
    let path = launch.path("data/topology.redb");
    let policy = Record::Policy {
        vhost: control::verify(&path).unwrap().vhost("/").unwrap().id.0,
        operator: false,
        name: "short".into(),
        pattern: BROKEN.into(),
        apply_to: "all".into(),
        priority: 0,
        definition: FieldTable::from_iter([("max-length", 1.into())]),
    };
    store_records(&path, &[policy]);
    assert!(control::verify(&path).is_err());
}

#[test]
fn a_stored_permission_that_no_longer_compiles_is_kept_and_logged_and_grants_nothing() {
    let launch = Broker::start(1).stop();
    let path = launch.path("data/topology.redb");
    let vhost = control::verify(&path).unwrap().vhost("/").unwrap().id.0;
    let (user, all) = (|| "guest".into(), || ".*".into());
    let records = [
        Record::Permission { vhost, user: user(), configure: BROKEN.into(), write: all(), read: all() },
        Record::TopicPermission {
            vhost,
            user: user(),
            exchange: "amq.topic".into(),
            write: BROKEN.into(),
            read: all(),
        },
    ];
    store_records(&path, &records);

    let broker = launch.start();
    for owner in ["the permission of user 'guest'", "a topic permission of user 'guest'"] {
        broker.await_log(owner);
    }
    let api = broker.api();
    assert_eq!(api.get("permissions/%2F/guest")["configure"], BROKEN);
    let is_denied = |wire: &mut Wire| matches!(wire.next(), Method::ChannelClose { reply_code: 403, .. });
    assert!(is_denied(broker.wire().send(declaration("new", false, false))));
    assert!(is_denied(broker.wire().publish("amq.topic", "", b"")));
    api.put("permissions/%2F/guest", json!({ "configure": ".*", "write": ".*", "read": ".*" }));
    broker.wire().declare("new");
}

#[test]
fn a_client_of_a_large_vhost_hears_of_its_deletion_before_anything_in_it_is_gone() {
    let broker = Broker::start(3);
    let (api, mut wire) = (broker.api(), broker.wire());
    let arguments = json!({ "x-dead-letter-exchange": "amq.fanout", "x-message-ttl": 60_000 });
    let queue = |number| json!({ "name": format!("q{number}"), "durable": true, "arguments": arguments });
    let file = json!({ "queues": Vec::from_iter((0..1500).map(queue)) });
    assert!(api.send("POST /api/definitions/%2F", file).status < 300);
    wire.consume("q0", false);
    wire.consume("q1499", false);
    wire.publish("", "q1499", b"held").delivery();
    api.expect(204, "DELETE /api/vhosts/%2F", "");
    assert!(matches!(wire.next(), Method::ConnectionClose { reply_code: 320, .. }));
    drop(wire);
    api.put("vhosts/%2F", json!({}));
    assert_eq!(broker.wire().declare("q1499"), 0);
    assert_eq!(api.get("queues").as_array().unwrap().len(), 1);
    broker.stop();
}
