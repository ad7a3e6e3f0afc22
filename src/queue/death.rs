//! How a message is rewritten when it leaves its queue as a dead letter or a due delay.

use std::cell::RefCell;

use smallvec::SmallVec;

use crate::amqp::{ArrayWriter, Properties, Table, TableWriter, Value};
use crate::message::{Flags, Message, View, write_message};
use crate::topology::{DeadLetter, delay_of};

/// Past this, `x-death` loses its oldest entries. A usual entry takes about 150 bytes.
const HISTORY_BYTES_MAX: usize = 64 << 10;
/// Past this, an entry's `routing-keys` leaves out the remaining `CC` keys.
const KEYS_BYTES_MAX: usize = 2 << 10;

const FIRST_DEATH: [&str; 3] = ["x-first-death-exchange", "x-first-death-queue", "x-first-death-reason"];
const LAST_DEATH: [&str; 3] = ["x-last-death-exchange", "x-last-death-queue", "x-last-death-reason"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    Rejected,
    Expired,
    Maxlen,
    DeliveryLimit,
}

impl Reason {
    pub fn name(self) -> &'static str {
        match self {
            Self::Rejected => "rejected",
            Self::Expired => "expired",
            Self::Maxlen => "maxlen",
            Self::DeliveryLimit => "delivery_limit",
        }
    }
}

/// The queues in which a message has died since a client last rejected it. To return to one of them
/// would close a loop that nobody takes part in.
#[derive(Clone, Debug, Default)]
pub struct Cycle {
    /// Names, each after its length.
    names: SmallVec<u8, 128>,
}

impl Cycle {
    pub fn includes(&self, queue: &str) -> bool {
        let mut rest = &self.names[..];
        while let Some((&length, tail)) = rest.split_first() {
            let name;
            (name, rest) = tail.split_at(length.into());
            if name == queue.as_bytes() {
                return true;
            }
        }
        false
    }

    fn of<'a>(deaths: impl Iterator<Item = Table<'a>>) -> Self {
        let mut names = SmallVec::new();
        for death in deaths.take_while(|death| text(*death, "reason") != Reason::Rejected.name().as_bytes()) {
            let queue = text(death, "queue");
            if let Ok(length) = u8::try_from(queue.len()) {
                names.push(length);
                names.extend(queue);
            }
        }
        Self { names }
    }
}

fn text<'a>(table: Table<'a>, name: &str) -> &'a [u8] {
    table.get(name).and_then(|value| value.as_bytes()).unwrap_or_default()
}

fn items<'a>(properties: &Properties<'a>, header: &str) -> impl Iterator<Item = Value<'a>> + Clone + use<'a> {
    properties.header(header).and_then(|value| value.as_array()).unwrap_or_default().iter()
}

thread_local! {
    static HISTORY: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) };
    static REWRITTEN: RefCell<[Vec<u8>; 2]> = const { RefCell::new([Vec::new(), Vec::new()]) };
}

/// Appends the flat message that `message` becomes when it dies in `queue`.
pub fn dead_letter(
    message: &Message,
    queue: &str,
    reason: Reason,
    target: &DeadLetter,
    wall_ms: u64,
    out: &mut Vec<u8>,
) -> Cycle {
    let view = message.view();
    let properties = Properties::decode_trusted(view.properties);
    let died_before = view.flags.contains(Flags::DIED);
    let earlier = items(&properties, "x-death").filter(|_| died_before).filter_map(|death| death.as_table());
    let is_same = |death: &Table| {
        text(*death, "queue") == queue.as_bytes() && text(*death, "reason") == reason.name().as_bytes()
    };
    HISTORY.with_borrow_mut(|history| {
        history.clear();
        let mut deaths = ArrayWriter::new(history);
        deaths.table(|death| match earlier.clone().find(is_same) {
            Some(same) => count_again(same, death),
            None => describe(&view, &properties, queue, reason, wall_ms, death),
        });
        let mut bytes = 0;
        for death in earlier.clone().filter(|death| !is_same(death)) {
            bytes += death.as_bytes().len();
            if bytes > HISTORY_BYTES_MAX {
                break;
            }
            deaths.push(Value::Table(death));
        }
        let deaths = deaths.finish();

        let summary = [Value::String(view.exchange), queue.into(), reason.name().into()];
        let first = FIRST_DEATH.into_iter().zip(summary).filter(|_| !died_before);
        let changes =
            first.chain(LAST_DEATH.into_iter().zip(summary)).chain([("x-death", Value::Array(deaths))]);
        let mut moved = View { exchange: target.exchange.as_bytes(), ..view };
        moved.flags = view.flags.with(Flags::EXPIRES, false) | Flags::DIED;
        if let Some(key) = &target.routing_key {
            moved.key = key.as_bytes();
            moved.flags = moved.flags | Flags::KEY_REPLACED;
        }
        rewrite(moved, Properties { expiration: None, ..properties }, changes, out);
        Cycle::of(deaths.iter().filter_map(|death| death.as_table()))
    })
}

/// All but the count stays as it was at the first such death.
fn count_again(same: Table, death: &mut TableWriter) {
    for (name, value) in same.iter() {
        match value {
            Value::I64(count) if name == b"count" => death.insert(name, Value::I64(count.saturating_add(1))),
            _ => death.insert(name, value),
        };
    }
}

fn describe(
    view: &View,
    properties: &Properties,
    queue: &str,
    reason: Reason,
    wall_ms: u64,
    death: &mut TableWriter,
) {
    if let Some(mut digits) = properties.expiration {
        // RabbitMQ prints the number again.
        while let [b'0' | b'+' | b'-', rest @ ..] = digits
            && !rest.is_empty()
        {
            digits = rest;
        }
        death.insert("original-expiration", Value::String(digits));
    }
    death.insert("count", Value::I64(1)).insert("reason", reason.name().into()).insert("queue", queue.into());
    death.insert("time", Value::Timestamp(wall_ms / 1000)).insert("exchange", Value::String(view.exchange));
    death.array("routing-keys", |keys| {
        keys.push(Value::String(view.key));
        let mut bytes = 0;
        for copy in items(properties, "CC").filter(|_| !view.flags.contains(Flags::KEY_REPLACED)) {
            let Value::String(key) = copy else { continue };
            bytes += key.len() + size_of::<u32>();
            if bytes > KEYS_BYTES_MAX {
                break;
            }
            keys.push(copy);
        }
    });
}

/// Appends the flat message with `x-delay` negated, so that no later exchange delays it again.
pub fn release_delayed(message: &Message, out: &mut Vec<u8>) {
    let view = message.view();
    let properties = Properties::decode_trusted(view.properties);
    match delay_of(&properties) {
        Some(delay_ms) => {
            let negated = Value::I64(0i64.saturating_sub_unsigned(delay_ms));
            rewrite(view, properties, [("x-delay", negated)].into_iter(), out);
        }
        None => write_message(out, &view),
    }
}

/// Sets some headers. As in RabbitMQ, all of them come out sorted by name.
fn rewrite<'a>(
    view: View,
    properties: Properties<'a>,
    changes: impl Iterator<Item = (&'a str, Value<'a>)>,
    out: &mut Vec<u8>,
) {
    let changes = changes.map(|(name, value)| (name.as_bytes(), value));
    let mut fields: SmallVec<_, 20> = changes.chain(properties.headers.unwrap_or_default().iter()).collect();
    fields.sort_by_key(|&(name, _)| name);
    fields.dedup_by_key(|&mut (name, _)| name);
    REWRITTEN.with_borrow_mut(|[headers, encoded]| {
        headers.clear();
        encoded.clear();
        let mut writer = TableWriter::new(headers);
        fields.iter().for_each(|&(name, value)| _ = writer.insert(name, value));
        Properties { headers: Some(writer.finish()), ..properties }.encode(encoded);
        write_message(out, &View { properties: encoded, ..view });
    });
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::amqp::FieldTable;

    fn published(headers: &FieldTable, expiration: Option<&[u8]>) -> Message {
        let mut properties = Vec::new();
        Properties { headers: Some(headers.as_table()), expiration, ..Properties::default() }
            .encode(&mut properties);
        let flags = Flags::PERSISTENT.with(Flags::EXPIRES, expiration.is_some());
        Message::new(&View {
            exchange: b"in",
            key: b"key",
            properties: &properties,
            body: b"m",
            flags,
            priority: 3,
        })
    }

    fn die(message: &Message, queue: &str, reason: Reason) -> (Message, Cycle) {
        let target =
            DeadLetter { exchange: "dead".into(), routing_key: Some("new".into()), at_least_once: false };
        let mut flat = Vec::new();
        let cycle = dead_letter(message, queue, reason, &target, 5_999, &mut flat);
        (Message::from_flat(flat), cycle)
    }

    fn properties(message: &Message) -> Properties<'_> {
        Properties::decode(message.view().properties).unwrap()
    }

    fn history(message: &Message) -> Vec<(&str, i64)> {
        let deaths = items(&properties(message), "x-death").map(|death| death.as_table().unwrap());
        deaths
            .filter_map(|death| death.get("queue")?.as_str().zip(death.get("count")?.as_integer()))
            .collect()
    }

    #[test]
    fn a_first_death_has_rabbitmqs_fields_and_types() {
        let mut sent = Vec::new();
        TableWriter::new(&mut sent)
            .insert("z", Value::I16(7))
            .array("CC", |keys| _ = keys.push("copy".into()));
        let sent = FieldTable::from(Table::parse(&sent).unwrap());
        let (dead, _) = die(&published(&sent, Some(b"020")), "work", Reason::Expired);

        let mut expected = Vec::new();
        let mut writer = TableWriter::new(&mut expected);
        writer.insert("CC", sent.get("CC").unwrap()).array("x-death", |deaths| {
            deaths.table(|death| {
                death.insert("original-expiration", "20".into()).insert("count", Value::I64(1));
                death.insert("reason", "expired".into()).insert("queue", "work".into());
                death.insert("time", Value::Timestamp(5)).insert("exchange", "in".into());
                death.array("routing-keys", |keys| _ = keys.push("key".into()).push("copy".into()));
            });
        });
        for (name, text) in FIRST_DEATH.iter().chain(&LAST_DEATH).zip(["in", "work", "expired"].repeat(2)) {
            writer.insert(name, text.into());
        }
        writer.insert("z", Value::I16(7));
        assert_eq!(properties(&dead), Properties { headers: Some(writer.finish()), ..Properties::default() });
        let flags = Flags::PERSISTENT | Flags::DIED | Flags::KEY_REPLACED;
        let view = View { exchange: b"dead", key: b"new", properties: b"", body: b"m", flags, priority: 3 };
        assert_eq!(View { properties: b"", ..dead.view() }, view);
    }

    #[test]
    fn deaths_are_counted_latest_first_until_a_client_republishes() {
        let mut message = published(&FieldTable::new(), None);
        for (queue, reason) in [("a", Reason::Rejected), ("b", Reason::Expired)].repeat(2) {
            message = die(&message, queue, reason).0;
        }
        message = die(&message, "a", Reason::Maxlen).0;
        assert_eq!(history(&message), [("a", 1), ("b", 2), ("a", 2)]);
        assert_eq!(properties(&message).header("x-first-death-reason"), Some("rejected".into()));
        assert_eq!(properties(&message).header("x-last-death-reason"), Some("maxlen".into()));

        let again = published(&properties(&message).headers.unwrap().into(), None);
        let (again, _) = die(&again, "b", Reason::Expired);
        assert_eq!(history(&again), [("b", 1)]);
        assert_eq!(properties(&again).header("x-first-death-queue"), Some("b".into()));
    }

    #[test]
    fn a_cycle_reaches_back_to_the_last_reject() {
        let (message, _) = die(&published(&FieldTable::new(), None), "a", Reason::Expired);
        let (message, after_reject) = die(&message, "b", Reason::Rejected);
        let (message, _) = die(&message, "c", Reason::Maxlen);
        let (_, cycle) = die(&message, "d", Reason::Expired);
        assert_eq!(
            ["a", "b", "c", "d", "e"].map(|queue| cycle.includes(queue)),
            [false, false, true, true, false]
        );
        assert!(!after_reject.includes("a") && !after_reject.includes("b"));
    }

    #[test]
    fn a_long_history_loses_its_oldest_entries() {
        let mut message = published(&FieldTable::new(), None);
        for number in 0..220 {
            message = die(&message, &format!("{number:0255}"), Reason::Expired).0;
        }
        assert!(message.flat_len() < HISTORY_BYTES_MAX + 2048);
        assert!(history(&message).len() > 150 && history(&message)[0].0.ends_with("219"));
    }

    #[test]
    fn a_released_message_has_its_delay_negated() {
        let sent = FieldTable::from_iter([("x-delay", Value::from("100")), ("k", Value::I8(1))]);
        let mut flat = Vec::new();
        release_delayed(&published(&sent, Some(b"5")), &mut flat);
        let expected = FieldTable::from_iter([("x-delay", Value::I64(-100)), ("k", Value::I8(1))]);
        assert_eq!(flat, published(&expected, Some(b"5")).as_bytes());
    }
}
