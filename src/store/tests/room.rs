//! Memory and disk space stay within their bounds, and come back.

use super::message;
use super::rig::Rig;
use crate::message::{Block, Message};
use crate::store::{Faults, Job, Lane, Options, Read, Tally};

#[test]
fn transient_messages_that_consumers_keep_up_with_never_touch_the_disk() {
    for (lane_count, in_flight, length) in
        [(1, 20_000, 256), (11, 20_000, 256), (50, 5000, 1024), (1, 200, 65_536)]
    {
        let mut rig = Rig::new(Options::default());
        let lanes: Vec<_> = (0..lane_count).map(|queue| rig.lane(queue)).collect();
        let (changes, message) = (rig.disk.changes(), message(0, length));
        for _ in 0..3 {
            (0..in_flight)
                .for_each(|index| _ = rig.store.append(lanes[index % lanes.len()], &message, 0, false));
            for &lane in &lanes {
                let first = rig.store.cursor(lane);
                while let Read::Ready(_) = rig.store.take(lane) {}
                rig.pass(10);
                assert!(!rig.store.is_congested());
                rig.settle(lane, first..rig.store.end(lane), length as u64, false);
            }
        }
        assert_eq!(rig.disk.changes(), changes);
    }
}

#[test]
fn durable_messages_that_consumers_keep_up_with_need_a_few_journal_files_only() {
    let mut rig = Rig::new(Options::small());
    let (idle, busy) = (rig.lane(1), rig.lane(2));
    rig.append(idle, 1, 20, true);
    for round in 0..500 {
        rig.append(busy, 2, 300, true);
        rig.take_all(busy);
        rig.settle(busy, 2 * round..2 * round + 2, 300, true);
    }
    rig.pass(50);
    assert!(rig.files(".segment").is_empty() && rig.files(".journal").len() <= 6);
    let [idle, busy] = rig.restart()[..] else { panic!("two lanes") };
    assert_eq!((rig.take_all(idle), rig.take_all(busy), rig.store.end(busy)), (vec![0], vec![], 1000));
}

#[test]
fn the_journal_stays_small_when_every_group_fills_a_file_and_the_next_is_always_ready() {
    let mut rig = Rig::new(Options { memory_bytes: 1 << 20, ..Options::small() });
    let (idle, busy) = (rig.lane(1), rig.lane(2));
    rig.append(idle, 1, 20, true);
    let mut groups = Vec::new();
    for position in 0..200 {
        rig.store.append(busy, &message(position, 20_000), position, true);
        assert!(matches!(rig.store.take(busy), Read::Ready(_)));
        rig.settle(busy, position..position + 1, 20_000, true);
        // Files are prepared at once, and a group completes only when the next one is waiting.
        let in_flight = std::mem::take(&mut groups);
        in_flight.into_iter().for_each(|group: Job| rig.store.complete(group.run(&*rig.disk)));
        for _ in 0..4 {
            rig.store.end_turn(0);
            while let Some(job) = rig.store.next_job() {
                match job.into_group() {
                    Ok(group) => groups.push(group.into()),
                    Err(job) => rig.store.complete(job.run(&*rig.disk)),
                }
            }
        }
        assert!(rig.files(".journal").len() <= 8, "at {position}");
    }
    let idle = rig.restart()[0];
    assert_eq!(rig.take_all(idle), [0]);
}

#[test]
fn files_are_removed_as_fast_as_spills_that_never_pause_make_them() {
    let (mut rig, mut most_files) = (Rig::new(Options { memory_bytes: 256 << 10, ..Options::small() }), 0);
    let lanes: Vec<_> = (0..300).map(|queue| rig.lane(queue)).collect();
    for _ in 0..200 {
        for &lane in &lanes {
            rig.store.purge(lane);
            rig.store.append(lane, &message(0, 800), 0, false);
        }
        rig.store.end_turn(0);
        rig.run_jobs();
        most_files = most_files.max(rig.files(".segment").len());
    }
    assert!((20..100).contains(&most_files), "{most_files}");
}

#[test]
fn stragglers_are_compacted_although_the_windows_are_always_full() {
    let mut rig = Rig::new(Options::small());
    let (lane, mut settled) = (rig.lane(1), 0);
    for _ in 0..2000 {
        while !rig.store.is_congested() {
            rig.store.append(lane, &message(rig.store.end(lane), 500), 0, false);
        }
        let shelved = rig.store.lanes[lane].shelf_end;
        for position in (settled..shelved).filter(|position| position % 40 != 0) {
            rig.settle(lane, position..position + 1, 500, false);
        }
        (settled, rig.now_ms) = (shelved, rig.now_ms + 100);
        rig.store.end_turn(rig.now_ms);
        rig.run_jobs();
    }
    assert!(settled > 2000 && rig.bytes_in(".segment") < settled * 500 / 2, "{settled}");
}

#[test]
fn a_fanout_is_journaled_once() {
    let mut rig = Rig::new(Options::default());
    let message = message(0, 10_000);
    for queue in 0..20 {
        let lane = rig.lane(queue);
        rig.store.append(lane, &message, 0, true);
    }
    assert!(rig.store.journal.unwritten_bytes() < 12_000);
}

#[test]
fn many_lanes_of_one_message_need_no_files() {
    let mut rig =
        Rig::new(Options { memory_bytes: 4 << 20, journal_file_bytes: 1 << 20, ..Options::small() });
    for queue in 0..30_000 {
        let lane = rig.lane(queue);
        rig.store.append(lane, &message(0, 64), 0, true);
    }
    rig.pass(100);
    assert_eq!((rig.files(".segment").len(), rig.restart().len()), (0, 30_000));
}

#[test]
fn a_backlog_takes_little_memory_in_one_lane_or_in_many() {
    for lane_count in [1, 300] {
        let mut rig = Rig::new(Options::small());
        let (before, lanes): (_, Vec<_>) =
            (Block::held_bytes(), (0..lane_count).map(|queue| rig.lane(queue)).collect());
        for &lane in lanes.iter().cycle().take(3000) {
            rig.append(lane, 1, 50, false);
            assert!(
                Block::held_bytes() - before < Options::small().memory_bytes && !rig.store.is_congested()
            );
        }
        assert_eq!(lanes.into_iter().map(|lane| rig.take_all(lane).len()).sum::<usize>(), 3000);
    }
}

#[test]
fn lingering_messages_do_not_pin_their_blocks() {
    let mut rig = Rig::new(Options { memory_bytes: 1 << 20, ..Options::small() });
    let (before, lane) = (Block::held_bytes(), rig.lane(1));
    for _ in 0..100 {
        let message = Message::from_block(&Block::from_vec(vec![0; 30_000]), 0, 8).unwrap();
        rig.store.append(lane, &message, rig.store.end(lane), false);
        rig.pass(0);
    }
    assert!(Block::held_bytes() - before < 200_000 && rig.files(".segment").is_empty());
    assert_eq!(rig.take_all(lane).len(), 100);
}

#[test]
fn one_old_message_holds_no_settled_ones_on_disk() {
    let mut rig = Rig::new(Options::small());
    let lane = rig.lane(1);
    rig.append(lane, 1000, 500, true);
    rig.take_all(lane);
    let mut others: Vec<u64> = (0..1000).filter(|position| position % 500 != 7).collect();
    fastrand::Rng::with_seed(1).shuffle(&mut others);
    others.into_iter().for_each(|position| rig.settle(lane, position..position + 1, 500, true));
    rig.pass(5000);
    assert_eq!(rig.bytes_in(".segment"), 2 * 4096);
    let lane = rig.restart()[0];
    assert_eq!(rig.take_all(lane), [7, 507]);
}

#[test]
fn a_clean_stop_remembers_what_was_delivered_and_a_later_crash_does_not() {
    let mut rig = Rig::new(Options::small());
    let lane = rig.lane(1);
    rig.append(lane, 10, 50, true);
    (0..3).for_each(|_| _ = rig.wait_for(|store| store.take(lane)));
    rig.close();
    for expected in [3, 10] {
        let lane = rig.restart()[0];
        assert_eq!((rig.store.delivered_before(lane), rig.store.cursor(lane)), (expected, 0));
    }
}

/// Gives the number of messages that it took.
fn fill_disk(rig: &mut Rig, lane: Lane) -> u64 {
    rig.disk.set_faults(Faults { capacity_bytes: Some(600_000), ..Faults::default() });
    while !rig.store.is_congested() {
        rig.append(lane, 4, 500, true);
    }
    rig.pass(1000);
    assert!(rig.store.is_congested());
    rig.store.end(lane)
}

#[test]
fn a_full_disk_still_records_settlements_and_then_takes_messages_again() {
    let mut rig = Rig::new(Options::small());
    let lane = rig.lane(1);
    let count = fill_disk(&mut rig, lane);
    // Others take what room is left, and a large message was already on its way.
    rig.disk.set_faults(Faults { capacity_bytes: Some(rig.disk.used_bytes()), ..Faults::default() });
    rig.append(lane, 1, 60_000, true);
    rig.pass(1000);
    assert!(rig.store.synced() >= rig.store.ticket());
    let lane = rig.restart()[0];
    for position in 0..count {
        rig.wait_for(|store| store.take(lane)).unwrap();
        rig.settle(lane, position..position + 1, 500, true);
        rig.pass(50);
        assert!(rig.store.synced() >= rig.store.ticket(), "at {position}");
    }
    rig.pass(1000);
    assert!(!rig.store.is_congested());
    let lane = rig.restart()[0];
    assert_eq!(rig.store.ahead(lane), Tally { count: 1, body_bytes: 60_000 });
}

#[test]
fn a_full_disk_needs_no_help_once_there_is_room() {
    let mut rig = Rig::new(Options::small());
    let lane = rig.lane(1);
    let count = fill_disk(&mut rig, lane);
    rig.disk.set_faults(Faults::default());
    rig.pass(200);
    assert!(!rig.store.is_congested());
    assert_eq!(rig.take_all(lane).len() as u64, count);
}

#[test]
fn a_restart_remembers_how_much_of_a_segment_is_dead() {
    let mut rig = Rig::new(Options::small());
    let lane = rig.lane(1);
    rig.append(lane, 1, 5, true);
    rig.append(lane, 1, 20_000, true);
    rig.settle(lane, 1..2, 20_000, true);
    rig.pass(100);
    assert!(rig.bytes_in(".segment") > 20_000);
    rig.restart();
    rig.pass(5000);
    assert_eq!(rig.bytes_in(".segment"), 4096);
}

#[test]
fn scattered_settlements_make_room_on_a_disk_without_a_free_byte() {
    let mut rig = Rig::new(Options::small());
    let lane = rig.lane(1);
    let count = fill_disk(&mut rig, lane);
    rig.disk.set_faults(Faults { capacity_bytes: Some(rig.disk.used_bytes()), ..Faults::default() });
    let before = rig.bytes_in(".segment");
    (0..count).filter(|position| position % 10 > 0).for_each(|at| rig.settle(lane, at..at + 1, 500, true));
    rig.pass(10_000);
    assert!(rig.bytes_in(".segment") < before / 2 && !rig.store.is_congested());
}
