//! Named workloads, each as the options that it stands for.

use anyhow::{Context, Result};

use crate::wide;

pub struct Preset {
    pub name: &'static str,
    pub options: &'static str,
}

macro_rules! presets {
    ($($name:literal $($options:literal)+,)*) => {
        pub const PRESETS: &[Preset] = &[$(Preset { name: $name, options: concat!($($options),+) },)*];
    };
}

presets! {
    "transient" "--size 16",
    "acked" "--size 1KiB --prefetch 1000 --ack-every 1 --in-flight 5000",
    "large" "--size 64KiB --prefetch 100 --ack-every 10 --in-flight 200",
    "durable" "--size 1KiB --persistent --confirms 1000 --prefetch 1000 --ack-every 100",
    "one-by-one" "--size 256 --persistent --publishers 32 --queues 32 --confirms 1 --prefetch 100 --ack-every 1",
    "prefetch-1" "--size 256 --prefetch 1 --in-flight 500",
    "50-queues" "--size 256 --publishers 50 --queues 50 --prefetch 200 --ack-every 20",
    "fanout" "--size 256 --exchange fanout --queues 10 --in-flight 2000",
    "topic" "--size 256 --exchange topic --bindings 1000 --keys 100000",
    "priority" "--size 256 --priorities 11 --prefetch 1000 --ack-every 100",
    "ttl" "--size 256 --queue-argument x-message-ttl=600000 --prefetch 1000 --ack-every 100",
    "quorum" "--size 1KiB --persistent --confirms 1000 --prefetch 1000 --ack-every 100 --queue-type quorum",
    "latency" "--size 256 --rate 10000",
    "backlog" "--size 1KiB --persistent --backlog --messages 2000000 --prefetch 1000 --ack-every 100",
    "transactions" "--size 256 --persistent --publishers 32 --queues 32 --transaction 10 "
        "--prefetch 100 --ack-every 10",
    "rpc" "--size 256 --rpc --publishers 32 --consumers 4 --in-flight 320",
    "stream" "--size 256 --queue-type stream --consumers 4 --confirms 1000 --prefetch 1000 --ack-every 100",
}

/// The options of a preset, or of one size of a wide row.
pub fn find(name: &str) -> Result<String> {
    if let Some((row, size)) = wide::find(name) {
        return Ok(row.options(size));
    }
    let preset = PRESETS.iter().find(|preset| preset.name.eq_ignore_ascii_case(name));
    preset.map(|preset| preset.options.to_owned()).with_context(|| {
        let names: Vec<_> = PRESETS.iter().map(|preset| preset.name).collect();
        format!("the workloads are {}, and those of `leveret-loadgen workloads --wide`", names.join(", "))
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::workload::Workload;

    #[test]
    fn every_preset_is_a_sound_workload() {
        for preset in PRESETS {
            Workload::from_options(preset.options).unwrap().check().expect(preset.name);
        }
    }
}
