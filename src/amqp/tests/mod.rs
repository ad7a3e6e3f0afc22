mod malformed;
mod witness;

use proptest::test_runner::{Config, RngSeed};

use super::*;

fn seeded() -> Config {
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

fn written(write: impl FnOnce(&mut Vec<u8>)) -> Vec<u8> {
    let mut out = Vec::new();
    write(&mut out);
    out
}

fn payload(frame: &[u8]) -> &[u8] {
    Frame::parse(frame, u32::MAX).unwrap().unwrap().payload
}

#[test]
fn a_field_table_does_not_depend_on_order_and_keeps_the_first_of_a_name() {
    let table = |entries: &[(&str, i64)]| -> FieldTable {
        entries.iter().map(|&(name, value)| (name, value.into())).collect()
    };
    let mut changed = table(&[("b", 2), ("a", 1), ("b", 3)]);
    assert_eq!(changed, table(&[("a", 1), ("b", 2)]));
    changed.insert("b", 4.into());
    assert_eq!((changed.remove("a"), changed.remove("a")), (true, false));
    assert_eq!(changed, table(&[("b", 4)]));
}

#[test]
fn a_stored_field_table_is_checked_when_it_is_read() {
    let table: FieldTable = [("a", Value::U16(7))].into_iter().collect();
    assert_eq!(serde_json::from_str::<FieldTable>(&serde_json::to_string(&table).unwrap()).unwrap(), table);
    assert!(serde_json::from_str::<FieldTable>("[1, 97, 117, 0]").is_err());
}

#[test]
fn both_tags_of_a_long_integer_are_read_and_kept() {
    for tag in *b"lL" {
        let bytes = [&[tag][..], &(-2i64).to_be_bytes()].concat();
        let value = Array::parse(&bytes).unwrap().iter().next().unwrap();
        assert_eq!((value.as_integer(), written(|out| value.encode(out))), (Some(-2), bytes.clone()));
    }
}

#[test]
fn long_texts_are_cut_between_characters() {
    let refusal = Refusal::not_found("é".repeat(200));
    assert_eq!(refusal.reply_text(), format!("NOT_FOUND - {}", "é".repeat(121)));
    let frame = written(|out| Method::ConnectionBlocked { reason: &refusal.text }.encode(0, out));
    assert_eq!(Method::decode(payload(&frame)), Ok(Method::ConnectionBlocked { reason: &"é".repeat(127) }));
}

#[test]
fn a_routing_key_that_is_not_utf_8_passes_the_message_path() {
    let publish = Publish { routing_key: b"\xff", ..Publish::default() };
    assert_eq!(Publish::decode(payload(&written(|out| publish.encode(1, out)))), Some(publish));
}
