//! Fuzz targets. Each module turns bytes into input for one part of the broker, and panics if that misbehaves.

mod choices;
#[allow(dead_code, reason = "the simulation uses the rest")]
#[path = "../../simulation/client.rs"]
mod client;
pub mod configuration;
pub mod conversation;
pub mod definitions;
#[allow(dead_code, reason = "the test of the kept folder uses the rest")]
#[path = "../../support/format.rs"]
mod format;
pub mod frames;
pub mod store;
pub mod topology;
#[allow(dead_code, reason = "the simulation uses the rest")]
#[path = "../../simulation/world.rs"]
mod world;

use std::fs;
use std::path::Path;

use peak_alloc::PeakAlloc;

#[global_allocator]
static ALLOCATOR: PeakAlloc = PeakAlloc;

pub struct Target {
    name: &'static str,
    check: fn(&[u8]),
    seeds: fn() -> Vec<Vec<u8>>,
    /// The most that one input may have allocated at a time.
    memory_bytes: usize,
}

impl Target {
    pub fn run(&self, input: &[u8]) {
        let before = ALLOCATOR.current_usage();
        ALLOCATOR.reset_peak_usage();
        (self.check)(input);
        let used = ALLOCATOR.peak_usage().saturating_sub(before);
        assert!(used <= self.memory_bytes, "an input of {} bytes took {used} bytes of memory", input.len());
    }

    /// Into the folder where cargo-fuzz looks for them.
    pub fn write_seeds(&self) {
        let corpus = Path::new(env!("CARGO_MANIFEST_DIR")).join("corpus").join(self.name);
        fs::create_dir_all(&corpus).unwrap();
        for (number, seed) in (self.seeds)().iter().enumerate() {
            fs::write(corpus.join(format!("seed-{number}")), seed).unwrap();
        }
    }
}

/// Under cargo-fuzz a fuzzer, and otherwise a program that runs the files that it is given.
#[macro_export]
macro_rules! main {
    ($module:ident) => {
        use $crate::$module::TARGET;

        #[cfg(fuzzing)]
        libfuzzer_sys::fuzz_target!(init: TARGET.write_seeds(), |input: &[u8]| TARGET.run(input));

        #[cfg(not(fuzzing))]
        fn main() {
            std::env::args_os().skip(1).for_each(|path| TARGET.run(&std::fs::read(path).unwrap()));
        }
    };
}

/// One test for all, since they share the count of memory.
#[test]
fn every_target_passes_its_seeds() {
    for target in [
        frames::TARGET,
        conversation::TARGET,
        store::TARGET,
        topology::TARGET,
        configuration::TARGET,
        definitions::TARGET,
    ] {
        for (number, seed) in (target.seeds)().iter().enumerate() {
            println!("{} {number}", target.name);
            target.run(seed);
        }
    }
}
