//! The cost of one route, by exchange type and number of bindings.

use divan::Bencher;
use leveret::amqp::{FieldTable, Properties, Value};
use leveret::routing::{ExchangeKind, Router};

const BINDINGS: [usize; 3] = [10, 1000, 100_000];
const MESSAGES: usize = 100_000;

/// A key and a table: a binding's, or a message's.
type Label = (String, FieldTable);

fn main() {
    divan::main();
}

fn key(text: String) -> Label {
    (text, FieldTable::default())
}

fn measure(
    bencher: Bencher,
    kind: ExchangeKind,
    bindings: impl Iterator<Item = Label>,
    message: impl Fn(usize) -> Label,
) {
    let mut router = Router::new(kind, &FieldTable::default());
    for (destination, (key, arguments)) in bindings.enumerate() {
        router.bind(&key, &arguments, destination, &destination.to_string());
    }
    let messages: Vec<_> = (0..MESSAGES).map(message).collect();
    let mut messages = messages.iter().cycle();
    let mut found = Vec::new();
    bencher.bench_local(|| {
        let (key, headers) = messages.next().expect("a cycle has no end");
        let properties = Properties { headers: Some(headers.as_table()), ..Properties::default() };
        found.clear();
        router.route(key.as_bytes(), &properties, &mut found);
        assert!(!found.is_empty());
    });
}

#[divan::bench(args = BINDINGS)]
fn direct(bencher: Bencher, bindings: usize) {
    let label = |number| key(format!("customer-{}", number % bindings));
    measure(bencher, ExchangeKind::Direct, (0..bindings).map(label), label);
}

#[divan::bench(args = BINDINGS)]
fn topic(bencher: Bencher, bindings: usize) {
    let pattern = |number| match number % 3 {
        0 => key(format!("orders.shop{number}.#")),
        1 => key(format!("orders.shop{number}.*.paid")),
        _ => key(format!("*.shop{number}.#.paid")),
    };
    let message = |number| key(format!("orders.shop{}.item{number}.paid", number % bindings));
    measure(bencher, ExchangeKind::Topic, (0..bindings).map(pattern), message);
}

#[divan::bench(args = BINDINGS)]
fn headers(bencher: Bencher, bindings: usize) {
    let label = |number| {
        let mut fields = FieldTable::default();
        fields.insert("format", Value::String(b"invoice"));
        fields.insert("tenant", Value::I64((number % bindings) as i64));
        (String::new(), fields)
    };
    measure(bencher, ExchangeKind::Headers, (0..bindings).map(label), label);
}

#[divan::bench(args = [4, 64, 1000])]
fn consistent_hash(bencher: Bencher, bindings: usize) {
    let weights = (0..bindings).map(|_| key("1".to_owned()));
    measure(bencher, ExchangeKind::ConsistentHash, weights, |number| key(format!("customer-{number}")));
}
