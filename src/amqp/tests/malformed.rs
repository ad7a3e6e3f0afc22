//! Bad input gets RabbitMQ's reply code, and never a panic.

use proptest::collection::vec;
use proptest::prelude::*;

use super::*;

fn code<T>(result: Result<T, Malformed>) -> Option<u16> {
    result.err().map(|malformed| Refusal::from(malformed).code as u16)
}

#[test]
fn bad_frames_are_frame_errors() {
    for frame in [&b"\x01\0\x01\0\0\0\x01a\0"[..], b"\x09\0\x01\0\0\0\0\xce", b"\x08\0\0\0\0\0\x01a\xce"] {
        assert_eq!(code(Frame::parse(frame, 4096)), Some(501), "{frame:?}");
    }
}

#[test]
fn an_oversized_frame_is_refused_before_its_payload_comes() {
    assert_eq!(Frame::parse(b"\x03\0\x01\0\0\x10\x00", 4096), Ok(None));
    assert_eq!(code(Frame::parse(b"\x03\0\x01\0\0\x10\x01", 4096)), Some(501));
}

#[test]
fn a_frame_is_incomplete_until_its_last_byte() {
    let frame = written(|out| write_ack(out, 1, 2, true));
    assert!((0..frame.len()).all(|length| Frame::parse(&frame[..length], 4096) == Ok(None)));
    assert_eq!(Frame::parse(&frame, 4096).unwrap().unwrap().size(), frame.len());
}

#[test]
fn bad_methods_are_frame_errors() {
    let unknown = Malformed::UnknownMethod(MethodId { class: 60, method: 255 });
    for (payload, expected) in [
        (&b"\0"[..], Malformed::PayloadSize),
        (b"\0\x3c\0\xff", unknown),
        (b"\0\x5a\0\x0ax", Malformed::Arguments),
        (b"\0\x32\0\x0a\0\0\x20short", Malformed::Arguments),
        (b"\0\x32\0\x0a\0\0\x01\xff\0\0\0\0\0", Malformed::Utf8),
        (b"\0\x32\0\x0a\0\0\0\0\0\0\0\x03\x01aZ", Malformed::Table),
    ] {
        assert_eq!((Method::decode(payload), code(Method::decode(payload))), (Err(expected), Some(501)));
    }
}

#[test]
fn bad_content_headers_get_the_codes_of_rabbitmq() {
    assert_eq!(code(ContentHeader::decode(b"\0\x3c")), Some(501));
    assert_eq!(code(ContentHeader::decode(b"\0\x32\0\0\0\0\0\0\0\0\0\0\0\0")), Some(505));
    for properties in [&b""[..], b"\0\0x", b"\x80\0\x05ab", b"\x20\0\0\0\0\x03\x01aZ"] {
        assert_eq!(code(Properties::decode(properties)), Some(541), "{properties:?}");
    }
    assert_eq!(Properties::decode(b"\0\x03"), Ok(Properties::default()));
}

#[test]
fn nesting_stops_at_its_limit() {
    let nested = |depth| {
        (1..depth).fold(Vec::new(), |inner, _| written(|out| Value::Array(Array(&inner)).encode(out)))
    };
    assert!(Array::parse(&nested(NESTING_MAX)).is_ok());
    assert_eq!(Array::parse(&nested(NESTING_MAX + 1)), Err(Malformed::Nesting));
}

proptest! {
    #![proptest_config(Config { cases: 5000, ..seeded() })]

    /// Small numbers and type tags make lengths fit often enough to get deep into a table.
    #[test]
    fn whatever_passes_as_a_table_is_read_to_its_end(
        bytes in vec(prop::sample::select(b"\0\0\0\0\0\0\x01\x02\x05AFSVBsx\xff".as_slice()), 0..12),
    ) {
        let rewritten = written(|out| {
            let mut writer = TableWriter::new(out);
            Table(&bytes).iter().for_each(|(name, value)| _ = writer.insert(name, value));
        });
        prop_assert!(bytes.starts_with(&rewritten));
        prop_assert!(Table::parse(&bytes).is_err() || rewritten == bytes);
    }
}
