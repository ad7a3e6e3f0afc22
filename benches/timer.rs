//! The timing wheel against a binary heap, each holding a steady number of timers.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use divan::Bencher;
use fastrand::Rng;
use leveret::timer::Wheel;

const PENDING: [usize; 3] = [1000, 100_000, 1_000_000];
const SPREAD_MS: u64 = 60_000;

fn main() {
    divan::main();
}

/// Fires the earliest timer and sets a new one.
#[divan::bench_group(sample_size = 100_000, sample_count = 30)]
mod fire {
    use super::*;

    #[divan::bench(args = PENDING)]
    fn wheel(bencher: Bencher, pending: usize) {
        let (mut random, mut wheel, mut now_ms) = (Rng::with_seed(1), Wheel::new(0), 0);
        (0..pending).for_each(|value| _ = wheel.insert(random.u64(..SPREAD_MS), value));
        bencher.bench_local(|| {
            loop {
                match wheel.poll(now_ms) {
                    Some(value) => break wheel.insert(now_ms + random.u64(..SPREAD_MS), value),
                    None => now_ms = wheel.next_due().expect("timers are pending"),
                }
            }
        });
    }

    #[divan::bench(args = PENDING)]
    fn heap(bencher: Bencher, pending: usize) {
        let mut random = Rng::with_seed(1);
        let mut heap: BinaryHeap<_> =
            (0..pending).map(|value| Reverse((random.u64(..SPREAD_MS), value))).collect();
        bencher.bench_local(|| {
            let Reverse((now_ms, value)) = heap.pop().expect("timers are pending");
            heap.push(Reverse((now_ms + random.u64(..SPREAD_MS), value)));
        });
    }
}

/// Moves a timer before it fires, as traffic does to a heartbeat's. A binary heap cannot do that.
#[divan::bench(args = PENDING)]
fn reschedule(bencher: Bencher, pending: usize) {
    let (mut random, mut wheel) = (Rng::with_seed(1), Wheel::new(0));
    let mut keys: Vec<_> = (0..pending).map(|value| wheel.insert(random.u64(..SPREAD_MS), value)).collect();
    bencher.bench_local(|| {
        let value = wheel.cancel(keys[random.usize(..pending)]).expect("it is pending");
        keys[value] = wheel.insert(random.u64(..SPREAD_MS), value);
    });
}
