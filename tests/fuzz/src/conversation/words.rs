//! What a client says: every method, with a few names and mostly sensible values, so that the parts meet.

use leveret::amqp::{
    Array, ArrayWriter, FieldTable, Method, NESTING_MAX, Properties, Publish, TableWriter, Value,
    write_content, write_heartbeat,
};

use crate::choices::Choices;

pub const FRAME_MAX: u32 = 8192;

const QUEUES: &[&str] = &["a", "a", "a", "b", "b", "c", "", "amq.rabbitmq.reply-to"];
const EXCHANGES: &[&str] = &["x", "x", "y", "amq.fanout", "amq.topic", "amq.headers", ""];
const KEYS: &[&str] = &["a", "a", "b", "c", "", "1", "#", "a.*.#", "a.b", "amq.rabbitmq.reply-to.AAAA"];
const KINDS: &[&str] = &["fanout", "direct", "topic", "headers", "x-consistent-hash", "x-delayed-message"];

/// Names with the texts that they take. One without any takes a number.
type Fields = &'static [(&'static str, &'static [&'static str])];

const QUEUE_FIELDS: Fields = &[
    ("x-queue-type", &["quorum", "stream", "classic"]),
    ("x-dead-letter-exchange", EXCHANGES),
    ("x-dead-letter-exchange", &[""]),
    ("x-dead-letter-routing-key", KEYS),
    ("x-dead-letter-strategy", &["at-least-once"]),
    ("x-overflow", &["reject-publish", "reject-publish-dlx"]),
    ("x-max-age", &["1s", "500000000Y"]),
    ("x-delayed-retry-type", &["failed", "returned", "disabled"]),
    ("x-message-deduplication", FLAG),
    ("x-single-active-consumer", FLAG),
    ("x-expires", &[]),
    ("x-message-ttl", &[]),
    ("x-max-length", &[]),
    ("x-max-length-bytes", &[]),
    ("x-max-priority", &[]),
    ("x-consumer-timeout", &[]),
    ("x-delivery-limit", &[]),
    ("x-delayed-retry-min", &[]),
    ("x-delayed-retry-max", &[]),
    ("x-delayed-retry-multiplier", &[]),
    ("x-cache-ttl", &[]),
    ("x-cache-size", &[]),
    ("x-stream-max-segment-size-bytes", &[]),
];
const EXCHANGE_FIELDS: Fields = &[
    ("x-delayed-type", KINDS),
    ("alternate-exchange", EXCHANGES),
    ("hash-header", &["h"]),
    ("hash-property", &["message_id", "correlation_id", "timestamp"]),
];
const BINDING_FIELDS: Fields = &[("x-match", &["any", "all", "any-with-x"]), ("h", &[]), ("x-delay", &[])];
const CONSUMER_FIELDS: Fields = &[
    ("x-priority", &[]),
    ("x-stream-offset", &["first", "last", "next", "1s"]),
    ("x-stream-offset", &[]),
    ("x-stream-filter", LIST),
    ("x-stream-match-unfiltered", FLAG),
    ("x-consumer-timeout", &[]),
];
const HEADERS: Fields = &[
    ("x-delay", &[]),
    ("h", &[]),
    ("CC", LIST),
    ("BCC", LIST),
    ("x-death", LIST),
    ("x-deduplication-header", &[]),
    ("x-delivery-count", &[]),
    ("x-stream-filter-value", KEYS),
    ("x-first-death-queue", QUEUES),
];
const DEATH_FIELDS: Fields = &[
    ("queue", QUEUES),
    ("reason", &["expired", "rejected", "maxlen"]),
    ("count", &[]),
    ("routing-keys", LIST),
];
const FLAG: &[&str] = &["a flag"];
const LIST: &[&str] = &["a list"];

/// The byte that a body of this size is made of.
pub fn filling(size: usize) -> u8 {
    (size % 251) as u8
}

fn odd_value<'a>(choices: &mut Choices<'a>) -> Value<'a> {
    let number = choices.number();
    match choices.below(8) {
        0 => Value::Void,
        1 => Value::F64(f64::from_bits(number.swap_bytes())),
        2 => Value::Timestamp(number),
        3 => Value::U8(number as u8),
        4 => Value::Decimal { scale: number as u8, value: 1 },
        5 => Value::Bytes(choices.bytes(8)),
        6 => Value::String(choices.bytes(8)),
        _ => Array::parse(choices.bytes(32))
            .ok()
            .and_then(|array| array.iter().next())
            .unwrap_or(Value::I8(-1)),
    }
}

fn nest(array: &mut ArrayWriter, depth: usize) {
    if depth > 0 {
        array.array(|inner| nest(inner, depth - 1));
    }
}

fn fill(table: &mut TableWriter, fields: Fields, depth: usize, choices: &mut Choices) {
    for _ in 0..choices.below(4) {
        let (name, texts) = choices.pick(fields);
        match (choices.below(32), texts) {
            (31, _) => table.array(name, |array| nest(array, NESTING_MAX - 4 + choices.below(4))),
            (29 | 30, _) => table.insert(name, odd_value(choices)),
            (_, []) => table.insert(name, (choices.number() as i64).into()),
            (_, FLAG) => table.insert(name, true.into()),
            (_, LIST) => table.array(name, |array| {
                for _ in 0..choices.below(4) {
                    match name == "x-death" && depth == 0 {
                        true => array.table(|entry| fill(entry, DEATH_FIELDS, 1, choices)),
                        false if choices.one_in(16) => array.push(odd_value(choices)),
                        false => array.push(choices.pick(KEYS).into()),
                    };
                }
            }),
            _ => table.insert(name, choices.pick(texts).into()),
        };
    }
}

fn table(fields: Fields, choices: &mut Choices) -> FieldTable {
    let mut bytes = Vec::new();
    let mut writer = TableWriter::new(&mut bytes);
    fill(&mut writer, fields, 0, choices);
    writer.finish().into()
}

fn publish(choices: &mut Choices, channel: u16, out: &mut Vec<u8>) {
    let exchange = if choices.one_in(2) { choices.pick(EXCHANGES) } else { "" }.as_bytes();
    let routing_key = if choices.one_in(16) { choices.bytes(255) } else { choices.pick(KEYS).as_bytes() };
    let publish =
        Publish { exchange, routing_key, mandatory: choices.one_in(4), immediate: choices.one_in(64) };
    let (headers, expiration) = (table(HEADERS, choices), choices.number().to_string());
    let properties = Properties {
        headers: Some(headers.as_table()).filter(|headers| !headers.is_empty()),
        delivery_mode: choices.pick(&[Some(2), Some(2), Some(1), None]),
        priority: choices.one_in(3).then(|| choices.number() as u8),
        expiration: choices.one_in(4).then_some(expiration.as_bytes()),
        message_id: choices.one_in(2).then(|| choices.pick(KEYS).as_bytes()),
        reply_to: choices.one_in(8).then(|| choices.pick(QUEUES).as_bytes()),
        user_id: choices.one_in(32).then(|| choices.pick(&["guest", "other"]).as_bytes()),
        ..Properties::default()
    };
    let mut encoded = Vec::new();
    properties.encode(&mut encoded);
    let size = choices.pick(&[5, 0, 1, 40, 300, 300, 2000, 9000]);
    for _ in 0..choices.pick(&[1, 1, 1, 2, 3, 12]) {
        publish.encode(channel, out);
        write_content(out, channel, &encoded, &vec![filling(size); size], FRAME_MAX);
    }
}

pub fn write(choices: &mut Choices, channel: u16, last_tag: u64, out: &mut Vec<u8>) {
    match choices.below(16) {
        ..5 => publish(choices, channel, out),
        5..9 => change_topology(choices, channel, out),
        9..14 => consume(choices, channel, last_tag, out),
        _ => change_mode(choices, channel, out),
    }
}

/// Flags that are seldom set.
fn flags<const COUNT: usize>(choices: &mut Choices) -> [bool; COUNT] {
    let bits = if choices.one_in(3) { choices.below(1 << COUNT) } else { 0 };
    std::array::from_fn(|index| bits >> index & 1 == 1)
}

fn change_topology(choices: &mut Choices, channel: u16, out: &mut Vec<u8>) {
    let action = choices.below(16);
    let fields = table(
        match action {
            ..6 => QUEUE_FIELDS,
            6..8 => EXCHANGE_FIELDS,
            _ => BINDING_FIELDS,
        },
        choices,
    );
    let (queue, exchange, arguments) = (choices.pick(QUEUES), choices.pick(EXCHANGES), fields.as_table());
    let [no_wait, passive, transient, exclusive, auto_delete] = flags(choices);
    let (durable, internal, if_unused, if_empty) = (!transient, exclusive, exclusive, passive);
    let (routing_key, source, destination) = (choices.pick(KEYS), exchange, choices.pick(EXCHANGES));
    let method = match action {
        ..6 => Method::QueueDeclare { queue, passive, durable, exclusive, auto_delete, no_wait, arguments },
        6..8 => {
            let kind = choices.pick(KINDS);
            Method::ExchangeDeclare {
                exchange,
                kind,
                passive,
                durable,
                auto_delete,
                internal,
                no_wait,
                arguments,
            }
        }
        8..11 => Method::QueueBind { queue, exchange, routing_key, no_wait, arguments },
        11 => Method::ExchangeBind { destination, source, routing_key, no_wait, arguments },
        12 if passive => Method::ExchangeUnbind { destination, source, routing_key, no_wait, arguments },
        12 => Method::QueueUnbind { queue, exchange, routing_key, arguments },
        13 => Method::QueuePurge { queue, no_wait },
        14 => Method::QueueDelete { queue, if_unused, if_empty, no_wait },
        _ => Method::ExchangeDelete { exchange, if_unused, no_wait },
    };
    method.encode(channel, out);
}

fn consume(choices: &mut Choices, channel: u16, last_tag: u64, out: &mut Vec<u8>) {
    let action = choices.below(16);
    let fields = if action < 3 { table(CONSUMER_FIELDS, choices) } else { FieldTable::new() };
    let (queue, consumer_tag, arguments) =
        (choices.pick(QUEUES), choices.pick(&["", "c", "d"]), fields.as_table());
    let [no_wait, no_ack, exclusive, no_local, multiple, global] = flags(choices);
    let requeue = choices.one_in(2);
    let delivery_tag = if choices.one_in(4) { last_tag.wrapping_sub(choices.number()) } else { last_tag };
    let method = match action {
        ..3 => Method::BasicConsume { queue, consumer_tag, no_local, no_ack, exclusive, no_wait, arguments },
        3..6 => Method::BasicGet { queue, no_ack },
        6..8 => Method::BasicAck { delivery_tag, multiple },
        8..10 => Method::BasicNack { delivery_tag, multiple, requeue },
        10..12 => Method::BasicReject { delivery_tag, requeue },
        12 => Method::BasicCancel { consumer_tag, no_wait },
        13 if no_wait => Method::BasicRecoverAsync { requeue },
        13 => Method::BasicRecover { requeue },
        _ => Method::BasicQos {
            prefetch_size: no_local.into(),
            prefetch_count: choices.number() as u16,
            global,
        },
    };
    method.encode(channel, out);
}

fn change_mode(choices: &mut Choices, channel: u16, out: &mut Vec<u8>) {
    let (reply_code, reply_text, class_id, method_id) = (200, "", 0, 0);
    let method = match choices.below(16) {
        ..3 => Method::ConfirmSelect { no_wait: choices.one_in(2) },
        3..5 => Method::TxSelect,
        5..8 => Method::TxCommit,
        8 => Method::TxRollback,
        9 => Method::ChannelFlow { active: choices.one_in(2) },
        10 | 11 => {
            Method::ChannelClose { reply_code, reply_text, class_id, method_id }.encode(channel, out);
            Method::ChannelOpen
        }
        12 => choices.pick(&[
            Method::ChannelOpen,
            Method::ChannelCloseOk,
            Method::BasicCancelOk { consumer_tag: "c" },
        ]),
        13 => return Method::ConnectionClose { reply_code, reply_text, class_id, method_id }.encode(0, out),
        14 => return Method::ConnectionUpdateSecret { new_secret: b"", reason: "" }.encode(0, out),
        _ => return write_heartbeat(out),
    };
    method.encode(channel, out);
}
