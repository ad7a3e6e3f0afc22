//! What the machine does: failing disks, crashes and restarts.

use leveret::store::Faults;

use super::{Scenario, Session};
use crate::model::{BROKEN, Ending};

impl Scenario {
    pub(super) fn arm_fault(&mut self) {
        let faults = match self.random.u8(..4) {
            0 => Faults { failure_chance: 0.02, ..self.sound },
            1 => Faults {
                capacity_bytes: Some(self.world.disk.used_bytes() + self.random.u64(..20_000)),
                ..self.sound
            },
            _ => Faults { changes_until_power_cut: Some(self.random.u64(1..60)), ..self.sound },
        };
        self.note(format!("{faults:?}"));
        self.world.disk.set_faults(faults);
    }

    pub(super) fn crash(&mut self) {
        self.observe();
        let power_cut =
            self.world.disk.faults().changes_until_power_cut == Some(0) || self.random.u8(..4) > 0;
        self.note(format!("CRASH, power cut: {power_cut}"));
        self.world.kill(power_cut);
        self.restart(Ending::Crash);
    }

    pub(super) fn stop(&mut self) {
        self.catch_up();
        self.note("STOP".into());
        let clean = self.world.stop();
        self.observe();
        self.restart(if clean { Ending::Stop } else { Ending::FailedStop });
    }

    pub(super) fn restart(&mut self, ending: Ending) {
        self.model.restarted(ending, self.world.now.clock_ms);
        self.world.jump([0, 10, 500][self.random.usize(..3)]);
        loop {
            let changes_until_power_cut = (self.random.u8(..3) == 0).then(|| self.random.u64(1..30));
            self.world.disk.set_faults(Faults { changes_until_power_cut, ..self.sound });
            let shard_count = self.random.u16(1..=3);
            self.note(format!("start {shard_count} shards, power for {changes_until_power_cut:?} changes"));
            let started = self.world.start(shard_count);
            if self.world.disk.faults().changes_until_power_cut != Some(0) {
                started.unwrap_or_else(|error| panic!("{BROKEN}: the folder does not open: {error}"));
                break;
            }
            self.world.kill(true);
        }
        self.session = Session::open(&mut self.world);
        self.declare_all();
    }
}
