//! Damage is found, reported and kept aside, and the rest is served.

use std::sync::Arc;

use super::rig::Rig;
use super::{body, message};
use crate::store::names::Name;
use crate::store::{Disk, Faults, MemoryDisk, Options, Report, Tally, check};

const LENGTH: usize = 200;

fn report(rig: &Rig) -> Report {
    let changes = rig.disk.changes();
    let report = check(&*rig.disk, |_, _| {}).unwrap();
    assert_eq!(rig.disk.changes(), changes);
    report
}

fn contents(rig: &Rig, name: &str) -> Vec<u8> {
    rig.disk.map(name, 0..rig.disk.length(name).unwrap()).unwrap().to_vec()
}

/// The file and the offset of a message's body.
fn find(rig: &Rig, ending: &str, number: u64) -> (String, usize) {
    let body = body(number, LENGTH);
    let offset_in = |name: &str| contents(rig, name).windows(LENGTH).position(|window| window == body);
    rig.files(ending).into_iter().find_map(|name| Some((name.clone(), offset_in(&name)?))).unwrap()
}

fn all_but(count: u64, missing: &[u64]) -> Vec<u64> {
    (0..count).filter(|position| !missing.contains(position)).collect()
}

fn with_backlog(count: u64) -> Rig {
    let mut rig = Rig::new(Options::small());
    let lane = rig.lane(7);
    rig.append(lane, count, LENGTH, true);
    rig.close();
    rig
}

#[test]
fn a_damaged_record_in_a_segment_costs_only_itself() {
    for is_read_alone in [false, true] {
        let mut rig = with_backlog(100);
        let (name, offset) = find(&rig, ".segment", 30);
        rig.disk.damage(&name, offset);
        let damage = report(&rig).damage;
        assert!(
            matches!(&damage[..], [one] if (one.queue, one.lost_messages) == (Some(7), Some(1))),
            "{damage:?}"
        );

        let lane = rig.restart()[0];
        if is_read_alone {
            assert!(rig.wait_for(|store| store.read(lane, 30)).is_none());
            assert_eq!(rig.store.ahead(lane), Tally { count: 99, body_bytes: 99 * LENGTH as u64 });
        }
        assert_eq!(rig.take_all(lane), all_but(100, &[30]));
        assert_eq!(rig.store.ahead(lane), Tally::default());
        rig.pass(100);
        let lane = rig.restart()[0];
        assert_eq!(rig.store.ahead(lane).count, 99);
        let report = report(&rig);
        assert_eq!((report.damage.len(), report.set_aside), (0, vec![format!("{name}.damaged")]));
    }
}

#[test]
fn compaction_reports_the_damage_that_it_meets() {
    let mut rig = with_backlog(100);
    let (name, offset) = find(&rig, ".segment", 2);
    rig.disk.damage(&name, offset);
    let lane = rig.restart()[0];
    rig.settle(lane, 3..100, LENGTH as u64, true);
    rig.pass(5000);
    assert_eq!(rig.files(".damaged"), [format!("{name}.damaged")]);
    assert_eq!(rig.store.ahead(lane).count, 2);
    assert_eq!(rig.take_all(lane), [0, 1]);
}

#[test]
fn a_missing_or_shortened_segment_costs_only_its_own_messages() {
    for is_removed in [false, true] {
        let mut rig = with_backlog(100);
        let (name, offset) = find(&rig, ".segment", 50);
        if is_removed {
            rig.disk.remove(&name).and_then(|()| rig.disk.sync_folder()).unwrap();
        } else {
            rig.disk.truncate(&name, offset as u64).and_then(|()| rig.disk.sync(&name)).unwrap();
        }
        let lost = report(&rig).damage[0].lost_messages.unwrap();
        let lane = rig.restart()[0];
        let taken = rig.take_all(lane);
        assert!(!taken.contains(&50) && taken.len() as u64 == 100 - lost && lost < 50, "{lost} {taken:?}");
    }
}

#[test]
fn a_damaged_message_in_the_journal_costs_only_itself() {
    // The last one too: after a clean stop it cannot be a torn tail.
    for number in [1, 6] {
        let mut rig = Rig::new(Options { memory_bytes: 1 << 20, ..Options::small() });
        let lane = rig.lane(7);
        rig.append(lane, 7, LENGTH, true);
        rig.close();
        let (name, offset) = find(&rig, ".journal", number);
        rig.disk.damage(&name, offset + 20);
        assert_eq!(report(&rig).damage[0].queue, Some(7));
        let lane = rig.restart()[0];
        assert_eq!(rig.take_all(lane), all_but(7, &[number]));
        let report = report(&rig);
        assert_eq!((report.damage.len(), report.set_aside), (0, vec![format!("{name}.damaged")]));
    }
}

#[test]
fn no_damaged_byte_of_any_file_costs_more_than_one_message_or_goes_unreported() {
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..150 {
        let count = random.u64(20..70);
        let mut rig = with_backlog(count);
        let names = rig.files(if random.u8(..4) == 0 { ".segment" } else { ".journal" });
        let name = random.choice(names).unwrap();
        let bytes = contents(&rig, &name);
        let Some(offset) = random.choice((0..bytes.len()).filter(|&at| bytes[at] != 0).collect::<Vec<_>>())
        else {
            continue;
        };
        rig.disk.damage(&name, offset);
        let is_reported = !report(&rig).damage.is_empty();
        let lane = rig.restart()[0];
        let taken = rig.take_all(lane).len() as u64;
        assert!(
            taken == count || (taken == count - 1 && is_reported),
            "{name} at {offset}: {taken} of {count}"
        );
    }
}

#[test]
fn a_missing_journal_file_is_reported_and_the_segments_are_found_without_it() {
    let mut rig = with_backlog(200);
    let mut names = rig.files(".journal");
    names.sort_by_key(|name| Name::parse(name));
    names[..2].iter().for_each(|name| rig.disk.remove(name).unwrap());
    rig.disk.sync_folder().unwrap();
    assert!(!report(&rig).damage.is_empty());
    let lane = rig.restart()[0];
    assert!(rig.take_all(lane).starts_with(&all_but(190, &[])));
}

#[test]
fn the_loss_of_any_journal_file_in_use_is_noticed_after_a_crash_too() {
    for (count, is_removed) in [12, 60, 200].into_iter().flat_map(|count| [(count, false), (count, true)]) {
        let crashed = || {
            let mut rig = Rig::new(Options { memory_bytes: 4 << 10, ..Options::small() });
            let lane = rig.lane(7);
            rig.append(lane, count, LENGTH, true);
            rig.pass(100);
            rig.disk.crash();
            rig
        };
        let files = &crashed().store.journal.files;
        for lost in files.oldest_needed()..=files.current() {
            let mut rig = crashed();
            assert!(report(&rig).damage.is_empty());
            let is_lost = |name: &String| matches!(Name::parse(name), Some(Name::Journal { number, .. }) if number == lost);
            let name = rig.files(".journal").into_iter().find(is_lost).unwrap();
            if is_removed {
                rig.disk.remove(&name).and_then(|()| rig.disk.sync_folder()).unwrap();
            } else {
                rig.disk.truncate(&name, 0).and_then(|()| rig.disk.sync(&name)).unwrap();
            }
            assert!(!report(&rig).damage.is_empty(), "{name} of {count} messages");
            let lane = rig.restart()[0];
            assert!(rig.take_all(lane).starts_with(&all_but(count - 8, &[])));
        }
    }
}

#[test]
fn a_spare_that_a_kill_left_unsynced_is_no_damage_after_a_later_power_cut() {
    for seed in 0..20 {
        let mut rig = Rig::open(Arc::new(MemoryDisk::new(seed)), Options::small());
        let lane = rig.lane(7);
        rig.append(lane, 1, LENGTH, true);
        let spare = |number| format!("1-0-{number}-");
        let has =
            |rig: &Rig, number| rig.files(".journal").iter().any(|name| name.starts_with(&spare(number)));
        assert!(has(&rig, 3) && !has(&rig, 4));
        let name = spare(4) + "9.journal";
        rig.disk.create(&name).and_then(|()| rig.disk.write(&name, 0, &[0; 32 << 10])).unwrap();
        let mut rig = Rig::open(rig.disk, Options::small());
        let lane = rig.store.take_recovered()[0].1;
        while !has(&rig, 5) {
            rig.append(lane, 1, LENGTH, true);
        }
        rig.disk.crash();
        assert!(report(&rig).damage.is_empty() && rig.disk.length(&name).unwrap() > 0, "seed {seed}");
    }
}

#[test]
fn a_torn_tail_is_no_damage() {
    let mut rig = Rig::new(Options { memory_bytes: 1 << 20, ..Options::small() });
    let lane = rig.lane(7);
    rig.append(lane, 8, LENGTH, true);
    let (name, offset) = find(&rig, ".journal", 6);
    rig.disk.damage(&name, offset + 20);
    let before = report(&rig);
    assert!(before.damage.is_empty() && before.torn_tail_bytes > 4 * LENGTH as u64);
    let lane = rig.restart()[0];
    assert_eq!(rig.take_all(lane), [0, 1, 2, 3]);
    assert_eq!(report(&rig).torn_tail_bytes, 0);
}

#[test]
fn a_failed_write_is_final() {
    let mut rig = Rig::new(Options::small());
    let lane = rig.lane(7);
    rig.append(lane, 1, LENGTH, true);
    rig.store.append(lane, &message(1, LENGTH), 1, true);
    rig.store.end_turn(0);
    rig.disk.set_faults(Faults { failure_chance: 1.0, ..Faults::default() });
    let completion = rig.store.next_job().unwrap().run(&*rig.disk);
    rig.store.complete(completion);
    rig.store.end_turn(10_000);
    assert!(rig.store.failure().is_some_and(|cause| cause.starts_with("cannot write the journal")));
    assert!(rig.store.synced() < rig.store.ticket() && rig.store.next_job().is_none());
}

#[test]
fn segments_outlive_the_loss_of_their_whole_journal() {
    let mut rig = with_backlog(200);
    rig.files(".journal").iter().chain(&rig.files(".stop")).for_each(|name| rig.disk.remove(name).unwrap());
    rig.disk.sync_folder().unwrap();
    assert!(!report(&rig).damage.is_empty());
    let lane = rig.restart()[0];
    assert!(rig.take_all(lane).starts_with(&all_but(190, &[])));
}

#[test]
fn intact_records_of_an_earlier_try_are_not_taken_for_the_wanted_ones() {
    let mut rig = Rig::new(Options::small());
    let lane = rig.lane(7);
    let (name, start) = loop {
        rig.append(lane, 1, LENGTH, true);
        if let [name] = &rig.files(".segment")[..] {
            break (name.clone(), rig.disk.length(name).unwrap());
        }
    };
    // The next write is refused, and undone. This is what it would have left.
    let mut twin = Rig::new(Options::small());
    let (twin_lane, first) = (twin.lane(7), rig.store.end(lane));
    (0..first).for_each(|_| twin.append(twin_lane, 1, LENGTH, true));
    twin.append(twin_lane, 1, LENGTH, true);
    rig.append(lane, 1, LENGTH, true);
    // Before the second try, one of its messages is settled.
    rig.settle(lane, first..first + 1, LENGTH as u64, true);
    for (rig, lane) in [(&mut twin, twin_lane), (&mut rig, lane)] {
        while rig.disk.length(&name).unwrap() == start {
            rig.append(lane, 1, LENGTH, true);
        }
    }
    let (stale, end) = (contents(&twin, &name), rig.store.end(lane));
    rig.disk.write(&name, 0, &stale).and_then(|()| rig.disk.sync(&name)).unwrap();
    rig.close();

    let lane = rig.restart()[0];
    assert!(rig.wait_for(|store| store.read(lane, end - 1)).is_none());
    assert_eq!(rig.take_all(lane), all_but(end - 1, &[first]));
}
