//! Runs scenarios, and shows that they would notice a broken store.

use std::ops::Range;
use std::panic::{self, AssertUnwindSafe};

use crate::model::BROKEN;
use crate::scenario::{Sabotage, Scenario};

const SEEDS: Range<u64> = 0..16;

pub fn seeds() -> Range<u64> {
    let Ok(text) = std::env::var("LEVERET_SEEDS") else { return SEEDS };
    let number = |text: &str| text.parse::<u64>().expect("LEVERET_SEEDS is like 17 or 0..1000");
    match text.split_once("..") {
        Some((first, end)) => number(first)..number(end),
        None => number(&text)..number(&text) + 1,
    }
}

/// The trace, and the number of deliveries or the failure's text.
fn run(seed: u64, sabotage: Sabotage) -> (Vec<String>, Result<u64, String>) {
    let mut scenario = Scenario::new(seed, sabotage);
    let outcome = panic::catch_unwind(AssertUnwindSafe(|| scenario.run()));
    (scenario.trace, outcome.map_err(|panic| panic.downcast_ref::<String>().cloned().unwrap_or_default()))
}

#[test]
fn promises_hold() {
    let (mut deliveries, mut failed) = (0, Vec::new());
    for seed in seeds() {
        match run(seed, Sabotage::default()) {
            (_, Ok(count)) => deliveries += count,
            (trace, Err(_)) if seeds().count() == 1 => {
                panic!("seed {seed} fails after:\n{}", trace.join("\n"))
            }
            (_, Err(_)) => {
                println!("LEVERET_SEEDS={seed} replays the failure above");
                failed.push(seed);
            }
        }
    }
    assert!(failed.is_empty(), "seeds {failed:?} fail");
    assert!(deliveries > 0);
}

#[test]
fn a_move_that_a_full_disk_held_up_is_still_under_way_just_after_there_is_room() {
    run(3_012_394, Sabotage::default()).1.unwrap();
}

#[test]
fn a_move_gets_past_more_leaving_messages_than_the_cache_holds() {
    run(700_503, Sabotage::default()).1.unwrap();
}

#[test]
fn a_stop_ends_with_parked_messages_and_a_congested_store() {
    run(800_091, Sabotage::default()).1.unwrap();
}

#[test]
fn a_seed_replays_exactly() {
    for seed in 0..3 {
        assert!(run(seed, Sabotage::default()) == run(seed, Sabotage::default()), "seed {seed}");
    }
}

fn assert_noticed(sabotage: Sabotage) {
    let failure = SEEDS.into_iter().find_map(|seed| run(seed, sabotage).1.err());
    assert!(failure.as_ref().is_some_and(|text| text.starts_with(BROKEN)), "{sabotage:?} gives {failure:?}");
}

#[test]
fn a_removed_sync_is_noticed() {
    for ending in [".journal", ".segment"] {
        assert_noticed(Sabotage { ignore_syncs_of: Some(ending), ..Sabotage::default() });
    }
}

#[test]
fn an_early_reuse_of_a_journal_file_is_noticed() {
    assert_noticed(Sabotage { reuse_journal_early: true, ..Sabotage::default() });
}
