//! Frames, methods, properties and tables: what is accepted is read to its end, and survives being written.

use leveret::amqp::{
    Ack, Array, ContentHeader, Deliver, FieldTable, Frame, FrameKind, Method, NESTING_MAX, Properties,
    Publish, Refusal, SHORT_STRING_MAX, Table, TableWriter, Value, write_content, write_deliver,
};

use crate::Target;

pub const TARGET: Target = Target { name: "frames", check, seeds, memory_bytes: 1 << 20 };

const FRAME_MAX: u32 = 4096;

fn written(write: impl FnOnce(&mut Vec<u8>)) -> Vec<u8> {
    let mut out = Vec::new();
    write(&mut out);
    out
}

fn payload(frame: &[u8]) -> &[u8] {
    Frame::parse(frame, u32::MAX).unwrap().unwrap().payload
}

/// Every parser gets the input, so that the fuzzer need not keep a frame's length right to reach them.
fn check(input: &[u8]) {
    let mut rest = input;
    while let Ok(Some(frame)) = Frame::parse(rest, FRAME_MAX) {
        let whole = rest.split_off(..frame.size()).unwrap();
        assert_eq!(written(|out| frame.encode(out)), whole);
        assert_eq!(Frame::parse(&whole[..whole.len() - 1], FRAME_MAX), Ok(None));
        match frame.kind {
            FrameKind::Method => check_method(frame.payload),
            FrameKind::Header => check_header(frame.payload),
            FrameKind::Body | FrameKind::Heartbeat => {}
        }
    }
    check_method(input);
    check_header(input);
    check_properties(input);
    if let Ok(table) = Table::parse(input) {
        check_table(table);
    }
    if let Ok(array) = Array::parse(input) {
        check_value(Value::Array(array), 0);
    }
}

fn check_method(bytes: &[u8]) {
    let (publish, deliver, ack) = (Publish::decode(bytes), Deliver::decode(bytes), Ack::decode(bytes));
    if let Some(publish) = publish {
        assert_eq!(Publish::decode(payload(&written(|out| publish.encode(1, out)))), Some(publish));
    }
    if let Some(Deliver { consumer_tag, delivery_tag, redelivered, exchange, routing_key }) = deliver {
        let frame = written(|out| {
            write_deliver(out, 1, consumer_tag, delivery_tag, redelivered, exchange, routing_key)
        });
        assert_eq!(Deliver::decode(payload(&frame)), deliver);
    }
    let method = match Method::decode(bytes) {
        Ok(method) => method,
        Err(malformed) => {
            assert_eq!(ack, None);
            return assert!(Refusal::from(malformed).reply_text().len() <= SHORT_STRING_MAX);
        }
    };
    assert_eq!(Method::decode(payload(&written(|out| method.encode(1, out)))), Ok(method));
    // The decoders of the message path must agree with the general one.
    let expected = match method {
        Method::BasicPublish { exchange, routing_key, mandatory, immediate } => {
            let (exchange, routing_key) = (exchange.as_bytes(), routing_key.as_bytes());
            (Some(Publish { exchange, routing_key, mandatory, immediate }), None)
        }
        Method::BasicAck { delivery_tag, multiple } => (None, Some(Ack { delivery_tag, multiple })),
        _ => (None, None),
    };
    assert_eq!((publish, ack), expected);
    assert_eq!(deliver.is_some(), matches!(method, Method::BasicDeliver { .. }));
}

fn check_header(bytes: &[u8]) {
    if let Ok(header) = ContentHeader::decode(bytes) {
        check_properties(header.properties);
    }
}

fn check_properties(bytes: &[u8]) {
    let trusted = Properties::decode_trusted(bytes);
    let Ok(properties) = Properties::decode(bytes) else {
        return assert!(trusted.headers.unwrap_or_default().iter().count() <= bytes.len());
    };
    assert_eq!(properties, trusted);
    let mut expected = bytes.to_vec();
    // Two flags name no property.
    expected[1] &= !3;
    assert_eq!(written(|out| properties.encode(out)), expected);
    properties.headers.into_iter().for_each(check_table);
}

fn check_table(table: Table) {
    check_value(Value::Table(table), 0);
    let sorted = FieldTable::from(table);
    assert_eq!(Table::parse(sorted.as_table().as_bytes()).map(FieldTable::from).as_ref(), Ok(&sorted));
    assert!(sorted.iter().is_sorted_by(|one, next| one.0 < next.0));
    // As bytes, since a NaN does not equal itself.
    let encoded = |value: Option<Value>| written(|out| value.unwrap().encode(out));
    for name in table.iter().filter_map(|(name, _)| str::from_utf8(name).ok()).take(8) {
        assert_eq!(encoded(sorted.get(name)), encoded(table.get(name)));
    }
}

/// Gives its size on the wire, after checking that the parts of a table or an array fill it.
fn check_value(value: Value, depth: usize) -> usize {
    let (bytes, filled): (_, usize) = match value {
        Value::Table(table) => (
            table.as_bytes(),
            table.iter().map(|(name, it)| 1 + name.len() + check_value(it, depth + 1)).sum(),
        ),
        Value::Array(array) => (array.as_bytes(), array.iter().map(|it| check_value(it, depth + 1)).sum()),
        plain => {
            let encoded = written(|out| plain.encode(out));
            let again = Array::parse(&encoded).unwrap().iter().next().unwrap();
            assert_eq!(written(|out| again.encode(out)), encoded);
            return encoded.len();
        }
    };
    assert!(depth < NESTING_MAX);
    assert_eq!(filled, bytes.len());
    5 + filled
}

fn seeds() -> Vec<Vec<u8>> {
    let mut entries = Vec::new();
    let mut writer = TableWriter::new(&mut entries);
    writer
        .insert("s", "text".into())
        .insert("n", 7.into())
        .insert("d", Value::Decimal { scale: 1, value: 5 });
    writer.array("a", |array| {
        _ = array.push(Value::F64(0.5)).table(|table| _ = table.insert("v", Value::Void))
    });
    let table = writer.finish();
    let properties = Properties { headers: Some(table), message_id: Some(b"id"), ..Properties::default() };
    let properties = written(|out| properties.encode(out));
    let message = written(|out| {
        Publish { exchange: b"x", routing_key: b"k", ..Publish::default() }.encode(1, out);
        write_content(out, 1, &properties, b"body", FRAME_MAX);
    });
    let nested = (1..NESTING_MAX)
        .fold(Vec::new(), |inner, _| written(|out| Value::Array(Array::parse(&inner).unwrap()).encode(out)));
    // Zeros of the right length are valid arguments for every method.
    let ids = [10, 20, 30, 40, 50, 60, 85, 90]
        .into_iter()
        .flat_map(|class| (10..=120).map(move |id| [0, class, 0, id]));
    let methods = ids.filter_map(|id| {
        (0..24)
            .map(|length| [&id[..], &[0; 24][..length]].concat())
            .find(|bytes| Method::decode(bytes).is_ok())
    });
    methods.chain([table.as_bytes().to_vec(), properties.clone(), message, nested]).collect()
}
