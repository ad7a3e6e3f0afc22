use std::collections::BTreeSet;

use fastrand::Rng;

use super::*;
use crate::amqp::{ReplyCode, Value};

fn table(fields: &[(&str, Value)]) -> FieldTable {
    let mut table = FieldTable::default();
    fields.iter().for_each(|&(name, value)| table.insert(name, value));
    table
}

fn text(text: &str) -> Value<'_> {
    Value::String(text.as_bytes())
}

fn route(router: &Router<u8>, key: &str, headers: &FieldTable) -> Vec<u8> {
    let mut found = Vec::new();
    let properties = Properties { headers: Some(headers.as_table()), ..Properties::default() };
    router.route(key.as_bytes(), &properties, &mut found);
    found
}

/// A key and a table: a binding's, or a message's.
type Label = (String, FieldTable);

/// Binds and unbinds at random, and compares each route with asking every binding in turn.
fn agrees_with(
    kind: ExchangeKind,
    any_label: impl Fn(&mut Rng) -> Label,
    matches: impl Fn(&Label, &Label) -> bool,
) {
    for seed in 0..30 {
        let mut random = Rng::with_seed(seed);
        let mut router = Router::new(kind, &FieldTable::default());
        let mut bindings: Vec<(Label, u8)> = Vec::new();
        for step in 0.. {
            if step < 150 && (bindings.is_empty() || random.u8(..4) > 0) {
                let ((key, arguments), destination) = (any_label(&mut random), random.u8(..40));
                router.check_binding(&key, &arguments).unwrap();
                router.bind(&key, &arguments, destination, "");
                bindings.push(((key, arguments), destination));
            } else if bindings.is_empty() {
                break;
            } else {
                let ((key, arguments), destination) = bindings.swap_remove(random.usize(..bindings.len()));
                router.unbind(&key, &arguments, destination, "");
            }
            let message = any_label(&mut random);
            let expected =
                bindings.iter().filter(|(binding, _)| matches(binding, &message)).map(|&(_, to)| to);
            let found = BTreeSet::from_iter(route(&router, &message.0, &message.1));
            assert_eq!(found, expected.collect(), "seed {seed}, {message:?}");
        }
        match &router.0 {
            Bindings::Topic(topic) => assert!(topic.is_empty()),
            Bindings::Headers(headers) => assert!(headers.is_empty()),
            _ => {}
        }
    }
}

fn any_words(random: &mut Rng, words_max: usize) -> Label {
    let words = (0..random.usize(..=words_max)).map(|_| ["a", "b", "", "*", "#"][random.usize(..5)]);
    (words.collect::<Vec<_>>().join("."), FieldTable::default())
}

#[test]
fn direct_takes_equal_keys() {
    agrees_with(
        ExchangeKind::Direct,
        |random| any_words(random, 1),
        |binding, message| binding.0 == message.0,
    );
}

#[test]
fn fanout_takes_everything() {
    agrees_with(ExchangeKind::Fanout, |random| any_words(random, 1), |_, _| true);
}

#[test]
fn topic_agrees_with_backtracking() {
    fn words(text: &str) -> Vec<&str> {
        if text.is_empty() { Vec::new() } else { text.split('.').collect() }
    }
    fn matches(pattern: &[&str], key: &[&str]) -> bool {
        match (pattern, key) {
            (["#", rest @ ..], _) => (0..=key.len()).any(|skipped| matches(rest, &key[skipped..])),
            ([wanted, rest @ ..], [word, key @ ..]) => {
                (*wanted == "*" || wanted == word) && matches(rest, key)
            }
            _ => pattern.is_empty() && key.is_empty(),
        }
    }
    let any_label = |random: &mut Rng| any_words(random, 6);
    agrees_with(ExchangeKind::Topic, any_label, |binding, message| {
        matches(&words(&binding.0), &words(&message.0))
    });
}

#[test]
fn a_pattern_of_many_hashes_is_reached_once() {
    for pattern in [["#"; 128].join("."), ["#.a"; 60].join("."), ["#.*"; 60].join(".")] {
        let none = FieldTable::default();
        let mut router = Router::new(ExchangeKind::Topic, &none);
        router.bind(&pattern, &none, 7, "");
        assert_eq!(route(&router, &["a"; 128].join("."), &none), [7]);
    }
}

#[test]
fn headers_agree_with_comparing_each_field() {
    let any_label = |random: &mut Rng| {
        let values = [Value::I32(1), Value::I64(1), Value::I32(2), text("1"), Value::Bool(true), Value::Void];
        let mut fields = FieldTable::default();
        for _ in 0..random.u8(..5) {
            fields.insert(["a", "b", "c", "x-d"][random.usize(..4)], values[random.usize(..values.len())]);
        }
        if let Some(mode) = ["all", "any", "all-with-x", "any-with-x"].get(random.usize(..5)) {
            fields.insert("x-match", text(mode));
        }
        (String::new(), fields)
    };
    agrees_with(ExchangeKind::Headers, any_label, |(_, binding), (_, message)| {
        let mode = binding.get("x-match").and_then(|mode| mode.as_str()).unwrap_or("all");
        let names = &["a", "b", "c", "x-d"][..if mode.ends_with("-x") { 4 } else { 3 }];
        let mut met = names.iter().filter_map(|name| {
            let wanted = binding.get(name)?;
            Some(message.get(name).is_some_and(|value| match wanted.as_integer() {
                Some(number) => value.as_integer() == Some(number),
                None => wanted == Value::Void || wanted == value,
            }))
        });
        if mode.starts_with("any") { met.any(|met| met) } else { met.all(|met| met) }
    });
}

/// The destination of each of many keys, given destinations and their weights.
fn spread(weights: &[(u8, u32)]) -> Vec<u8> {
    let none = FieldTable::default();
    let mut router = Router::new(ExchangeKind::ConsistentHash, &none);
    for &(destination, weight) in weights {
        router.bind(&weight.to_string(), &none, destination, &format!("queue-{destination}"));
    }
    router.bind("5", &none, 99, "passing");
    router.unbind("5", &none, 99, "passing");
    (0..20_000).flat_map(|number| route(&router, &format!("key-{number}"), &none)).collect()
}

#[test]
fn consistent_hash_shares_follow_the_weights() {
    let weights = [(0, 1), (1, 1), (2, 1), (3, 2), (4, 5), (5, 10)];
    let chosen = spread(&weights);
    for (destination, weight) in weights {
        let count = chosen.iter().filter(|&&other| other == destination).count() as u32;
        assert!(count.abs_diff(weight * 1000) < weight * 100, "{destination} got {count}");
    }
}

#[test]
fn consistent_hash_ignores_the_order_of_binding_and_moves_only_a_newcomers_keys() {
    let before = spread(&[(0, 1), (1, 3), (2, 1)]);
    assert_eq!(before, spread(&[(2, 1), (1, 3), (0, 1)]));
    let after = spread(&[(0, 1), (3, 1), (1, 3), (2, 1)]);
    assert!(before.iter().zip(&after).all(|(before, after)| before == after || *after == 3));
}

#[test]
fn consistent_hash_is_the_same_in_every_version() {
    assert_eq!(spread(&[(0, 1), (1, 1), (2, 2)])[..16], [2, 2, 1, 0, 0, 1, 2, 0, 0, 0, 0, 0, 2, 1, 2, 2]);
}

#[test]
fn consistent_hash_may_read_a_header_instead_of_the_key() {
    let none = FieldTable::default();
    let mut router = Router::new(ExchangeKind::ConsistentHash, &table(&[("hash-header", text("user"))]));
    (0..4).for_each(|destination| router.bind("1", &none, destination, &destination.to_string()));
    let reach = |key: &str, user| route(&router, key, &table(&[("user", user)]));
    let chosen: Vec<_> = (0..50).flat_map(|user| reach("one", Value::I32(user))).collect();
    assert_eq!(chosen, (0..50).flat_map(|user| reach("two", Value::I64(user))).collect::<Vec<_>>());
    assert_eq!(BTreeSet::from_iter(chosen).len(), 4);
}

#[test]
fn bad_arguments_and_bindings_are_refused() {
    let none = FieldTable::default();
    let hash = |fields| check_exchange_arguments(ExchangeKind::ConsistentHash, &table(fields));
    let bind = |kind, key: &str, fields| Router::<u8>::new(kind, &none).check_binding(key, &table(fields));
    let names: Vec<_> = (0..257).map(|number| number.to_string()).collect();
    let too_many: Vec<_> = names.iter().map(|name| (name.as_str(), Value::Void)).collect();
    for outcome in [
        hash(&[("hash-property", text("user_id"))]),
        hash(&[("hash-header", Value::I32(1))]),
        hash(&[("hash-header", text("a")), ("hash-property", text("message_id"))]),
        bind(ExchangeKind::ConsistentHash, "heavy", &[]),
        bind(ExchangeKind::ConsistentHash, "0", &[]),
        bind(ExchangeKind::ConsistentHash, "-1", &[]),
        bind(ExchangeKind::Headers, "", &[("x-match", text("most"))]),
        bind(ExchangeKind::Headers, "", &[("x-match", Value::I32(1))]),
        bind(ExchangeKind::Headers, "", &too_many),
        bind(ExchangeKind::Topic, &".".repeat(256), &[]),
    ] {
        assert_eq!(outcome.map_err(|refusal| refusal.code), Err(ReplyCode::PreconditionFailed));
    }
}

#[test]
fn many_keys_find_a_binding_once() {
    let names = Vec::from_iter((0..1000).map(|number| (number % 500).to_string()));
    let keys = Vec::from_iter(names.iter().map(String::as_bytes));
    for (kind, common) in [(ExchangeKind::Topic, "#"), (ExchangeKind::Direct, "7")] {
        let (mut router, mut found) = (Router::new(kind, &FieldTable::default()), Vec::new());
        for (key, destination) in [(common, 1), (common, 2), ("499", 3), ("500", 4)] {
            router.bind(key, &FieldTable::default(), destination, "");
        }
        router.route_all(&keys, &Properties::default(), &mut found);
        assert_eq!(found, [1, 2, 3]);
    }
}
