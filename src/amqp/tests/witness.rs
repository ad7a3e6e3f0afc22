//! `amq-protocol` is generated from RabbitMQ's own description of the protocol. We must agree with it.

use std::collections::BTreeMap;

use amq_protocol::frame::{AMQPContentHeader, AMQPFrame, gen_frame, parse_frame, serialized_len};
use amq_protocol::protocol::BasicProperties;
use amq_protocol::types::{AMQPValue, DecimalValue, FieldTable as TheirTable, ShortString};
use proptest::collection::{btree_map, vec};
use proptest::prelude::*;

use super::*;

fn their_bytes(frame: &AMQPFrame) -> Vec<u8> {
    gen_frame(frame)(Vec::new().into()).unwrap().into_inner().0
}

fn their_frame(bytes: &[u8]) -> Option<AMQPFrame> {
    parse_frame(bytes).ok().map(|(_, frame)| frame)
}

/// What they read in a method's payload, if they would also write just as many bytes for it.
fn their_method(channel: u16, payload: &[u8]) -> Option<AMQPFrame> {
    let bytes = written(|out| Frame { kind: FrameKind::Method, channel, payload }.encode(out));
    their_frame(&bytes)
        .filter(|frame| serialized_len(gen_frame(frame)).is_ok_and(|size| size == bytes.len() as u64))
}

/// Compares by way of `Debug`, so that a flag in another's place is found although the bytes agree.
fn assert_same_fields(ours: &Method, theirs: &AMQPFrame) {
    let simple = |text: String| text.replace("ShortString(", "").replace([')', '_'], "").to_lowercase();
    let (text, theirs) = (simple(format!("{ours:?}")), simple(format!("{theirs:?}")));
    let (class, method) = ours.name().split_once('.').unwrap();
    assert!(theirs.contains(&format!("{class}({0}({0}", method.replace('-', ""))), "{text} is {theirs}");
    let fields = text.split_once(" { ").map_or("", |(_, fields)| fields.trim_end_matches(" }"));
    // Long strings and tables print differently, and to them the ticket and the prefetch size are reserved.
    let comparable = |field: &&str| {
        field.contains(": ") && !["[", "{", "ticket", "prefetchsize"].iter().any(|part| field.contains(part))
    };
    for field in fields.split(", ").filter(comparable) {
        assert!(
            [",", " }"].iter().any(|end| theirs.contains(&format!(" {field}{end}"))),
            "{field} in {theirs}"
        );
    }
}

fn assert_hot_paths_agree(method: &Method, payload: &[u8], frame: &[u8]) {
    let hot = (Publish::decode(payload), Deliver::decode(payload), Ack::decode(payload));
    let bytes = written(|out| match (*method, hot) {
        (Method::BasicPublish { .. }, (Some(publish), None, None)) => publish.encode(1, out),
        (Method::BasicDeliver { .. }, (None, Some(deliver), None)) => {
            let Deliver { consumer_tag, delivery_tag, redelivered, exchange, routing_key } = deliver;
            write_deliver(out, 1, consumer_tag, delivery_tag, redelivered, exchange, routing_key);
        }
        (Method::BasicAck { .. }, (None, None, Some(ack))) => {
            write_ack(out, 1, ack.delivery_tag, ack.multiple)
        }
        (
            Method::BasicGetOk { delivery_tag: tag, redelivered, exchange, routing_key: key, message_count },
            _,
        ) => {
            write_get_ok(out, 1, tag, redelivered, exchange.as_bytes(), key.as_bytes(), message_count);
        }
        (Method::BasicPublish { .. } | Method::BasicDeliver { .. } | Method::BasicAck { .. }, _) => {}
        (_, (None, None, None)) => out.extend_from_slice(frame),
        _ => {}
    });
    assert_eq!(bytes, frame, "{method:?}");
}

/// Finds each method that they know by its shortest payload, then walks from there by small changes.
#[test]
fn every_method_is_read_and_written_as_they_do() {
    let mut random = fastrand::Rng::with_seed(1);
    let mut known = 0;
    for id in (10..=90).step_by(5).flat_map(|class| (10..=120).map(move |method| MethodId { class, method }))
    {
        let channel = u16::from(id.class != 10);
        let blank = |length| [&id.to_bytes()[..], &vec![0; length]].concat();
        if their_frame(&written(|out| {
            Frame { kind: FrameKind::Method, channel, payload: &blank(20) }.encode(out)
        }))
        .is_none()
            && Method::decode(&blank(0)) == Err(Malformed::UnknownMethod(id))
        {
            continue;
        }
        known += 1;
        let mut accepted =
            (0..20).map(blank).find(|payload| their_method(channel, payload).is_some()).unwrap();
        let mut payload = accepted.clone();
        for _ in 0..400 {
            if let Some(theirs) = their_method(channel, &payload) {
                let ours = Method::decode(&payload)
                    .unwrap_or_else(|error| panic!("{theirs:?} {payload:?}: {error}"));
                assert_eq!(ours.id(), id);
                assert_same_fields(&ours, &theirs);
                let frame = written(|out| ours.encode(channel, out));
                let they_overwrite_a_field = matches!(
                    ours,
                    Method::AccessRequestOk { .. } | Method::BasicQos { prefetch_size: 1.., .. }
                );
                assert!(
                    frame == their_bytes(&theirs) || they_overwrite_a_field,
                    "{ours:?} is not {theirs:?}"
                );
                assert_hot_paths_agree(&ours, &payload, &frame);
                assert!((0..payload.len()).all(|length| Method::decode(&payload[..length]).is_err()));
                accepted = payload;
            }
            payload = accepted.clone();
            if payload.len() > 4 {
                let place = random.usize(4..payload.len());
                if random.bool() {
                    payload[place] = random.u8(..32);
                } else {
                    payload[place] += 1;
                    payload.insert(place + 1, random.u8(b'a'..=b'z'));
                }
            }
        }
    }
    assert_eq!(known, 66);
}

#[test]
fn a_return_and_a_heartbeat_are_as_they_read_them() {
    let frame = written(|out| write_return(out, 1, ReplyCode::NoRoute, b"e", b"k"));
    let expected =
        Method::BasicReturn { reply_code: 312, reply_text: "NO_ROUTE", exchange: "e", routing_key: "k" };
    assert_same_fields(&expected, &their_frame(&frame).unwrap());
    assert_eq!(written(write_heartbeat), their_bytes(&AMQPFrame::Heartbeat));
}

fn table_of(value: impl Strategy<Value = AMQPValue>) -> impl Strategy<Value = TheirTable> {
    btree_map("[a-cé]{0,3}".prop_map(ShortString::from), value, 0..5).prop_map(TheirTable::from)
}

fn any_value() -> impl Strategy<Value = AMQPValue> {
    let leaf = (0..15, any::<u64>(), vec(any::<u8>(), 0..8)).prop_map(|(kind, number, bytes)| match kind {
        0 => AMQPValue::Boolean(number % 2 == 0),
        1 => AMQPValue::ShortShortInt(number as i8),
        2 => AMQPValue::ShortShortUInt(number as u8),
        3 => AMQPValue::ShortInt(number as i16),
        4 => AMQPValue::ShortUInt(number as u16),
        5 => AMQPValue::LongInt(number as i32),
        6 => AMQPValue::LongUInt(number as u32),
        7 => AMQPValue::LongLongInt(number as i64),
        8 => AMQPValue::Float(number as f32),
        9 => AMQPValue::Double(number as f64),
        10 => AMQPValue::DecimalValue(DecimalValue { scale: (number >> 32) as u8, value: number as u32 }),
        11 => AMQPValue::LongString(bytes.into()),
        12 => AMQPValue::ByteArray(bytes.into()),
        13 => AMQPValue::Timestamp(number),
        _ => AMQPValue::Void,
    });
    leaf.prop_recursive(3, 20, 4, |inner| {
        prop_oneof![
            vec(inner.clone(), 0..4).prop_map(|items| AMQPValue::FieldArray(items.into())),
            table_of(inner).prop_map(AMQPValue::FieldTable),
        ]
    })
}

fn short(text: &[u8]) -> ShortString {
    str::from_utf8(text).unwrap().into()
}

fn as_their_table(table: Table) -> TheirTable {
    table.iter().map(|(name, value)| (short(name), as_their_value(value))).collect::<BTreeMap<_, _>>().into()
}

fn as_their_value(value: Value) -> AMQPValue {
    match value {
        Value::Bool(value) => AMQPValue::Boolean(value),
        Value::I8(value) => AMQPValue::ShortShortInt(value),
        Value::U8(value) => AMQPValue::ShortShortUInt(value),
        Value::I16(value) => AMQPValue::ShortInt(value),
        Value::U16(value) => AMQPValue::ShortUInt(value),
        Value::I32(value) => AMQPValue::LongInt(value),
        Value::U32(value) => AMQPValue::LongUInt(value),
        Value::I64(value) | Value::SpecI64(value) => AMQPValue::LongLongInt(value),
        Value::F32(value) => AMQPValue::Float(value),
        Value::F64(value) => AMQPValue::Double(value),
        Value::Decimal { scale, value } => AMQPValue::DecimalValue(DecimalValue { scale, value }),
        Value::String(text) => AMQPValue::LongString(text.into()),
        Value::Bytes(bytes) => AMQPValue::ByteArray(bytes.into()),
        Value::Timestamp(seconds) => AMQPValue::Timestamp(seconds),
        Value::Array(array) => {
            AMQPValue::FieldArray(array.iter().map(as_their_value).collect::<Vec<_>>().into())
        }
        Value::Table(table) => AMQPValue::FieldTable(as_their_table(table)),
        Value::Void => AMQPValue::Void,
    }
}

fn copy_entries(table: Table, writer: &mut TableWriter) {
    for (name, value) in table.iter() {
        match value {
            Value::Table(table) => writer.table(name, |inner| copy_entries(table, inner)),
            Value::Array(array) => {
                writer.array(name, |inner| array.iter().for_each(|item| _ = inner.push(item)))
            }
            value => writer.insert(name, value),
        };
    }
}

fn their_header(body_size: usize, properties: BasicProperties) -> Vec<u8> {
    their_bytes(&AMQPFrame::Header(
        7,
        AMQPContentHeader { class_id: 60, body_size: body_size as u64, properties },
    ))
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn tables_keep_every_type_and_value(theirs in table_of(any_value())) {
        let frame = their_header(0, BasicProperties::default().with_headers(theirs.clone()));
        let properties = Properties::decode(ContentHeader::decode(payload(&frame))?.properties)?;
        let ours = properties.headers.unwrap();
        prop_assert_eq!(as_their_table(ours), theirs);
        prop_assert_eq!(written(|out| copy_entries(ours, &mut TableWriter::new(out))), ours.as_bytes());
        let owned = FieldTable::from(ours);
        prop_assert_eq!(owned.as_table(), ours);
    }

    #[test]
    fn content_is_written_as_they_do(
        texts in prop::array::uniform10(prop::option::of("[a-z]{0,9}")),
        numbers: (Option<u8>, Option<u8>, Option<u64>),
        size in prop::sample::select([0, 1, 4087, 4088, 4089, 8176, 20_000].as_slice()),
    ) {
        let (mut ours, mut theirs) = (Properties::default(), BasicProperties::default());
        let mut texts = texts.iter().map(|text| text.as_deref().map(str::as_bytes));
        macro_rules! set {
            ($value:expr, $convert:expr, $($field:ident $with:ident)*) => {$(
                ours.$field = $value;
                theirs = ours.$field.map($convert).into_iter().fold(theirs, BasicProperties::$with);
            )*};
        }
        set!(texts.next().flatten(), short,
            content_type with_content_type content_encoding with_content_encoding reply_to with_reply_to
            correlation_id with_correlation_id expiration with_expiration message_id with_message_id
            kind with_type user_id with_user_id app_id with_app_id cluster_id with_cluster_id);
        set!(numbers.0, u8::from, delivery_mode with_delivery_mode);
        set!(numbers.1, u8::from, priority with_priority);
        set!(numbers.2, u64::from, timestamp with_timestamp);

        let body: Vec<u8> = (0..size).map(|index: usize| index as u8).collect();
        let mut expected = their_header(size, theirs);
        expected.extend(body.chunks(4088).flat_map(|chunk| their_bytes(&AMQPFrame::Body(7, chunk.to_vec()))));
        let properties = written(|out| ours.encode(out));
        prop_assert_eq!(&written(|out| write_content(out, 7, &properties, &body, 4096)), &expected);
        let header = ContentHeader::decode(payload(&expected))?;
        prop_assert_eq!((header.body_size, Properties::decode(header.properties)?), (size as u64, ours));
        prop_assert_eq!(Properties::decode_trusted(header.properties), ours);
    }
}
