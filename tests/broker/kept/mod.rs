//! The data folder in `tests/kept`, which every version must open.

mod find;
mod inventory;
mod make;

use std::fs;
use std::process::Command;

use leveret::amqp::{Array, FieldTable, Method, Properties, Table, Value};

use crate::support::wire::Wire;
use crate::support::{Broker, Launch, run, succeeded};

const ARCHIVE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/kept/format-1.tar.gz");
const DEFINITIONS: &str = include_str!("../../kept/definitions.json");

/// Enough of [`large_body`] that a queue's messages go to a segment.
const BACKLOG: u8 = 40;
const ACKNOWLEDGED: [u8; 3] = [0, 2, 5];
const RING_KEYS: u8 = 24;

fn large_body(number: u8) -> Vec<u8> {
    vec![number; 64 << 10]
}

fn unpacked(shards: u16) -> Launch {
    let launch = Launch::new(shards);
    fs::create_dir(launch.path("data")).unwrap();
    succeeded(run(Command::new("tar").args(["-xzf", ARCHIVE, "-C"]).arg(launch.path("data")), ""));
    launch
}

fn persistent<'a>() -> Properties<'a> {
    Properties { delivery_mode: Some(2), ..Properties::default() }
}

/// Each publish is confirmed before the next.
struct Publisher(Wire);

impl Publisher {
    fn new(broker: &Broker) -> Self {
        let mut wire = broker.wire();
        wire.send(Method::ConfirmSelect { no_wait: false }).expect("confirm.select-ok");
        Self(wire)
    }

    fn send(&mut self, exchange: &str, key: &str, properties: Properties, body: impl AsRef<[u8]>) {
        self.0.publish_with(exchange, key, &properties, body.as_ref()).expect("basic.ack");
    }

    /// The stored id is a hash of the value's class and bytes, so there is one of each class.
    fn send_ids(&mut self, body: &str) -> usize {
        let values = [
            "text".into(),
            Value::I16(-7),
            Value::Bool(true),
            Value::F32(0.5),
            Value::Decimal { scale: 2, value: 150 },
            Value::Timestamp(9),
            Value::Array(Array::parse(b"t\x01").unwrap()),
            Value::Table(Table::parse(b"\x01aV").unwrap()),
        ];
        for value in values {
            let headers = FieldTable::from_iter([("x-deduplication-header", value)]);
            self.send("", "unique", Properties { headers: Some(headers.as_table()), ..persistent() }, body);
        }
        values.len()
    }

    fn send_to_ring(&mut self) {
        (0..RING_KEYS).for_each(|number| self.send("ring", &number.to_string(), persistent(), [number]));
    }
}
