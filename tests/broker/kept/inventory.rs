//! Shows that the folder has every kind of record, by reading its bytes.

use std::collections::BTreeSet;
use std::fs;

use leveret::control::Record;
use redb::{ReadableDatabase, ReadableTable, TableDefinition};

use super::unpacked;
use crate::support::Launch;
use crate::support::format::{self, Kind};

/// It panics at whatever is not format 1.
pub fn records(launch: &Launch) -> Vec<format::Record> {
    let entries = fs::read_dir(launch.path("data/messages")).unwrap().map(Result::unwrap);
    let read = |entry: fs::DirEntry| {
        format::records(entry.file_name().to_str().unwrap(), &fs::read(entry.path()).unwrap())
    };
    entries.flat_map(read).collect()
}

#[test]
fn it_has_every_kind_of_record_and_of_lane() {
    let records = records(&unpacked(1));
    let kinds = BTreeSet::from_iter(records.iter().map(|record| record.kind));
    let all = [
        Kind::GroupHeader,
        Kind::Message,
        Kind::SameMessage,
        Kind::Settled,
        Kind::SegmentWithRange,
        Kind::SegmentWithBitmap,
        Kind::End,
        Kind::Removed,
        Kind::StoredMessage,
        Kind::Index,
        Kind::Stop,
    ];
    assert_eq!(kinds, all.into());

    let lanes_with =
        |kind| BTreeSet::from_iter(records.iter().filter(|it| it.kind == kind).filter_map(|it| it.lane));
    let lanes = &lanes_with(Kind::Message) - &lanes_with(Kind::Removed);
    let purpose = |&(_, number): &(u64, u32)| match number {
        0 => "messages",
        1..=255 => "a priority",
        999 => "unrouted",
        1000 => "return counts",
        1001 => "deduplication ids",
        1024..1_000_001_031 => "parked",
        0x4000_0000.. if number % 2 == 0 => "a log of deadlines",
        0x4000_0000.. => "a run of deadlines",
        _ => panic!("lane {number} has no purpose"),
    };
    let purposes = BTreeSet::from_iter(lanes.iter().map(purpose));
    assert_eq!(purposes.len(), 8, "{purposes:?}");
}

#[test]
fn it_has_every_record_of_the_topology_and_each_is_still_written_the_same() {
    let launch = unpacked(1);
    let database = redb::Database::open(launch.path("data/topology.redb")).unwrap();
    let table =
        database.begin_read().unwrap().open_table(TableDefinition::<&[u8], &[u8]>::new("records")).unwrap();
    let mut classes = BTreeSet::new();
    for (key, value) in table.iter().unwrap().map(Result::unwrap) {
        let record: Record = postcard::from_bytes(value.value()).unwrap();
        let class = match record {
            Record::Vhost { .. } => 1,
            Record::User { .. } => 2,
            Record::Permission { .. } => 3,
            Record::TopicPermission { .. } => 4,
            Record::Policy { operator: false, .. } => 5,
            Record::Policy { operator: true, .. } => 6,
            Record::Parameter { .. } => 7,
            Record::Queue { .. } => 8,
            Record::Exchange { .. } => 9,
            Record::Binding { .. } => 10,
        };
        // Under another key, a changed or deleted object would leave its old row behind.
        assert_eq!(
            (key.value()[0], key.value(), value.value()),
            (class, &record.key()[..], &record.encode()[..])
        );
        classes.insert(class);
    }
    assert_eq!(classes, (1..=10).collect());
}
