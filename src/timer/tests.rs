use std::collections::BTreeSet;

use super::*;

/// As likely to be milliseconds as to be years.
fn any_span(random: &mut fastrand::Rng) -> u64 {
    let bits = random.u32(..40);
    random.u64(..1 << bits)
}

#[test]
fn the_wheel_agrees_with_a_sorted_set() {
    for seed in 0..200 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut now_ms = any_span(&mut random);
        let mut wheel = Wheel::new(now_ms);
        let mut model = BTreeSet::new();
        let mut issued = Vec::new();
        for number in 0..400 {
            match random.u8(..4) {
                0 | 1 => {
                    let timer = (now_ms + any_span(&mut random), number);
                    issued.push((wheel.insert(timer.0, number), timer));
                    model.insert(timer);
                }
                2 => {
                    if let Some((key, timer)) = random.choice(&issued) {
                        assert_eq!(wheel.cancel(*key), model.take(timer).map(|(_, number)| number), "{seed}");
                    }
                }
                _ => {
                    now_ms += any_span(&mut random);
                    for _ in 0..random.u8(..8) {
                        let due = model.first().copied().filter(|&(due_ms, _)| due_ms <= now_ms);
                        assert_eq!(wheel.poll(now_ms), due.map(|(_, number)| number), "{seed}");
                        due.map(|timer| model.remove(&timer));
                    }
                }
            }
            assert_eq!(wheel.len(), model.len());
            assert_eq!(wheel.next_due().is_some(), !model.is_empty());
            assert!(wheel.next_due() <= model.first().map(|&(due_ms, _)| due_ms), "{seed}");
        }
    }
}

#[test]
fn a_deadline_in_the_past_fires_at_the_next_poll() {
    let mut wheel = Wheel::new(1000);
    wheel.insert(3, "late");
    assert_eq!(wheel.poll(1000), Some("late"));
}

#[test]
fn the_most_distant_deadline_takes_one_wake_per_level() {
    let mut wheel = Wheel::new(0);
    wheel.insert(u64::MAX, ());
    let mut wakes = Vec::new();
    while let Some(now_ms) = wheel.next_due() {
        wakes.push(now_ms);
        assert_eq!(wheel.poll(now_ms).is_some(), now_ms == u64::MAX);
    }
    assert_eq!(wakes.len(), LEVELS);
}
