//! Records whose checksums are right and whose contents cannot be. They count as damage, and the rest is served.

use super::rig::Rig;
use super::{key, message};
use crate::store::journal::fact::{Fact, Summary};
use crate::store::names::Name;
use crate::store::segment::{Label, Layout, Pass, Reader, Writer};
use crate::store::{Disk, Lane, LaneKey, MemoryDisk, Options, check};

const COUNT: u64 = 100;

fn with_backlog() -> (Rig, Lane) {
    let mut rig = Rig::new(Options::small());
    let lane = rig.lane(7);
    rig.append(lane, COUNT, 200, true);
    rig.pass(5000);
    (rig, lane)
}

/// States a fact that is made from the first segment's summary, and gives what a restart then serves.
fn served_after(bytes: &[u8], make: impl FnOnce(Summary) -> Fact) -> Vec<u64> {
    let (mut rig, lane) = with_backlog();
    let first = &rig.store.lanes[lane].shelf().segments[0];
    let fact = make(Summary { layout: first.layout.clone(), live: first.live[1].clone(), dead_bytes: 0 });
    rig.store.journal.state(key(7), fact, bytes);
    rig.close();
    assert!(!check(&*rig.disk, |_, _| {}).unwrap().damage.is_empty());
    let lane = rig.restart()[0];
    rig.take_all(lane)
}

fn segment(summary: Summary) -> Fact {
    Fact::Segment { summary: Box::new(summary), shelved_bytes: 0 }
}

#[test]
fn an_impossible_fact_is_reported_and_costs_nothing() {
    let (all, flat) = (Vec::from_iter(0..COUNT), message(3, 200));
    for (fact, bytes) in [
        (Fact::Message { position: u64::MAX, stamp_ms: 0 }, flat.as_bytes()),
        (Fact::Message { position: COUNT, stamp_ms: 0 }, b"short"),
        (Fact::Message { position: 3, stamp_ms: 0 }, flat.as_bytes()),
        (Fact::End(u64::MAX), b""),
        (Fact::Settled { first: 9, end: 1, shelved_bytes: 0 }, b""),
        (Fact::Settled { first: 0, end: 0, shelved_bytes: u64::MAX }, b""),
    ] {
        assert_eq!(served_after(bytes, |_| fact), all);
    }
    let changes: [fn(&mut Summary); 6] = [
        |summary| summary.dead_bytes = u64::MAX,
        |summary| summary.layout.end = 1 << 40,
        |summary| summary.layout.length = 0,
        |summary| summary.layout.chunks.reverse(),
        |summary| summary.layout.chunks[0].index_offset = u32::MAX,
        |summary| summary.live = (500..501).collect(),
    ];
    for change in changes {
        let changed = |mut summary| {
            change(&mut summary);
            segment(summary)
        };
        assert_eq!(served_after(b"", changed), all);
    }
}

#[test]
fn a_journal_file_with_the_number_of_another_is_reported_and_costs_nothing() {
    let (mut rig, _) = with_backlog();
    rig.close();
    let twin = rig.disk.list().unwrap().iter().find_map(|name| match Name::parse(name)? {
        Name::Journal { journal, number, salt } => Some(Name::Journal { journal, number, salt: !salt }),
        _ => None,
    });
    rig.disk.create(&twin.unwrap().to_string()).unwrap();
    assert!(!check(&*rig.disk, |_, _| {}).unwrap().damage.is_empty());
    let lane = rig.restart()[0];
    assert_eq!(rig.take_all(lane), Vec::from_iter(0..COUNT));
}

#[test]
fn of_two_segments_that_overlap_the_later_holds() {
    let served = served_after(b"", |mut summary| {
        // It now begins inside the first, and has nothing that can be read.
        (summary.layout.first, summary.live) = (1, (1..2).collect());
        summary.layout.chunks.clear();
        segment(summary)
    });
    assert!(served[0] > 1 && served.iter().copied().eq(served[0]..COUNT), "{served:?}");
}

#[test]
fn a_chunk_gives_only_its_own_positions_in_order_and_no_more_bytes_than_its_file_has() {
    let (disk, options, mut layout) = (MemoryDisk::new(1), Options::small(), Layout::new(9, 0));
    disk.create(&layout.name(key(7)).to_string()).unwrap();
    let mut buffer = Default::default();
    let mut writer = Writer::new(&disk, key(7), &mut layout, &options, &mut buffer);
    for position in [0, 1, 70, 3, 2] {
        let label = Label { position, stamp_ms: 0, durable: true };
        writer.add(label, message(position, 8).as_bytes()).unwrap();
    }
    writer.finish().unwrap();
    layout.end = 4;
    for index_offset in [layout.chunks[0].index_offset, u32::MAX] {
        (layout.chunks[0].index_offset, layout.length) = (index_offset, u32::MAX);
        let extent = layout.extent_of(key(7), 0);
        let mut reader = Reader::new(&disk, &extent, Pass::Other);
        reader.fetch_all().unwrap();
        let run = reader.read(1, 0).unwrap();
        assert_eq!(Vec::from_iter(run.found.iter().map(|found| found.label.position)), [0, 1, 3]);
        assert!(reader.index().unwrap().is_empty() && run.bytes.len() <= 4096);
    }
}

#[test]
fn a_lane_in_the_journal_of_another_shard_is_reported() {
    let (mut rig, _) = with_backlog();
    rig.close();
    // Queue 7 is in the journal of shard 0.
    rig.disk.rename("1-1.generation", "1-2.generation").unwrap();
    let damage = check(&*rig.disk, |_, _| {}).unwrap().damage;
    assert!(damage.iter().any(|damage| damage.queue == Some(7)), "{damage:?}");
}

#[test]
fn a_lane_whose_number_leaves_no_room_for_the_next_is_reported() {
    let (mut rig, _) = with_backlog();
    rig.store.journal.state(LaneKey { number: u32::MAX, ..key(7) }, Fact::End(1), &[]);
    rig.close();
    assert!(!check(&*rig.disk, |_, _| {}).unwrap().damage.is_empty());
    assert_eq!(rig.restart().len(), 1);
}

#[test]
fn no_generation_has_no_shards() {
    assert_eq!((Name::parse("1-0.generation"), Name::parse("0-1.generation")), (None, None));
}
