//! The wide suite: a row for each feature, at two sizes that are ten times apart.

const SUITE: &str = "wide";
/// Ahead of each row's own options. Few messages in flight leave a slow broker little to drain.
const MESSAGE_OPTIONS: &str = "--size 256 --in-flight 5000 ";
const TIME_LIMIT: &str = "--time-limit 60s ";

/// What a broker must have for a row to be run on it.
#[derive(Clone, Copy)]
pub enum Need {
    Nothing,
    Tls,
    /// Other brokers take the queue arguments and ignore them.
    Leveret,
}

/// What should cost the same at both sizes.
pub enum Item {
    /// That which the rate counts.
    Whole(&'static str),
    /// That of which each message has ten times as many at the larger size.
    Part(&'static str),
}

pub struct WideRow {
    pub name: &'static str,
    pub sizes: [&'static str; 2],
    pub size_unit: &'static str,
    pub item: Item,
    pub need: Need,
    /// With `#` for the size.
    template: &'static str,
}

macro_rules! rows {
    ($($name:literal $small:literal $large:literal $unit:literal $kind:ident $item:literal $need:ident
        $($options:literal)+,)*) => {
        pub const ROWS: &[WideRow] = &[$(WideRow {
            name: $name,
            sizes: [$small, $large],
            size_unit: $unit,
            item: Item::$kind($item),
            need: Need::$need,
            template: concat!($($options),+),
        },)*];
    };
}

// Those that leave a broker with the most to tidy up come last.
rows! {
    "empty" "1000" "10000" "in flight" Whole "message" Nothing "--size 0 --in-flight #",
    "small" "400" "4000" "B" Part "byte" Nothing "--size # --prefetch 1000 --ack-every 100",
    "medium" "16" "160" "KiB" Part "byte" Nothing "--size #KiB --prefetch 100 --ack-every 10 --in-flight 200",
    "huge" "1.6" "16" "MiB" Part "byte" Nothing "--size #MiB --prefetch 2 --in-flight 4",
    "huge-durable" "1.6" "16" "MiB" Part "byte" Nothing
        "--size #MiB --persistent --confirms 4 --prefetch 2 --in-flight 4",
    "properties" "20" "200" "headers" Part "header" Nothing "--properties --headers # --in-flight 2000",
    "keys" "10000" "100000" "keys" Whole "message" Nothing "--exchange topic --bindings 100 --keys #",
    "headers-exchange" "100" "1000" "bindings" Whole "message" Nothing
        "--exchange headers --queues 4 --bindings # --headers 4 --in-flight 500",
    "chain" "3" "30" "exchanges" Part "exchange" Nothing "--exchange direct --chain # --in-flight 2000",
    "consumers" "100" "1000" "consumers" Whole "message" Nothing "--consumers # --prefetch 10",
    "channels" "100" "1000" "channels" Whole "message" Nothing
        "--publishers # --consumers # --channels # --queues 10 --prefetch 10",
    "get" "10" "100" "pollers" Whole "message" Nothing "--get --ack-every 1 --consumers # --in-flight 2000",
    "requeue" "1000" "10000" "held" Whole "message" Nothing "--reject requeue --prefetch # --in-flight #",
    "shuffled-acks" "500" "5000" "held" Whole "message" Nothing "--shuffle-acks --prefetch # --ack-every # --patience 30s",
    "dead-letter" "500" "5000" "held" Whole "message" Nothing
        "--reject dead-letter --persistent --prefetch # --in-flight #",
    "expiry" "1000" "10000" "in flight" Whole "message" Nothing "--delay 1ms --delay-by ttl --in-flight #",
    "delays" "10000" "100000" "in flight" Whole "message" Leveret "--delay 1ms..200ms --in-flight #",
    "priorities" "10" "100" "levels" Whole "message" Nothing "--priorities # --prefetch 1000 --ack-every 100",
    "quorum" "1" "10" "queues" Whole "message" Nothing
        "--queue-type quorum --queues # --confirms 1000 --prefetch 1000 --ack-every 100",
    "retry" "10000" "100000" "in flight" Whole "message" Leveret
        "--reject requeue --queue-argument x-delayed-retry-min=5 --prefetch 1000 --in-flight #",
    "deduplication" "100000" "1000000" "ids" Whole "message" Leveret
        "--deduplicate --queue-argument x-cache-size=#",
    "transactions" "10" "100" "a commit" Whole "message" Nothing
        "--persistent --publishers 32 --queues 32 --transaction # --prefetch 100 --ack-every 10",
    "rpc" "10" "100" "callers" Whole "call" Nothing "--rpc --publishers # --in-flight # --consumers 4",
    "stream" "4" "40" "readers" Whole "delivery" Nothing
        "--queue-type stream --consumers # --confirms 1000 --prefetch 1000 --ack-every 100 --in-flight 2000",
    "tls" "1" "10" "KiB" Part "byte" Tls "--size #KiB --prefetch 1000 --ack-every 100 --in-flight 2000",
    "quiet" "1" "10" "floods" Whole "message" Nothing "--rate 1000 --flood #",
    "churn-channels" "100" "1000" "open" Whole "cycle" Nothing "--churn channels --consumers # --channels 100",
    "churn-connections" "100" "1000" "open" Whole "cycle" Nothing "--churn connections --consumers #",
    "churn-tls" "10" "100" "at once" Whole "cycle" Tls "--churn connections --churners #",
    "churn-bindings" "1000" "10000" "bindings" Whole "cycle" Nothing
        "--churn bindings --exchange topic --bindings #",
    "churn-queues" "100" "1000" "queues" Whole "cycle" Nothing "--churn queues --queues # --consumers 0",
    "fanout" "100" "1000" "queues" Whole "delivery" Nothing
        "--exchange fanout --queues # --channels 100 --in-flight 50",
    "arrivals" "1000" "10000" "at once" Whole "connection" Nothing "--churn arrivals --churners # --patience 30s",
    "direct-bindings" "10000" "100000" "bindings" Whole "message" Nothing
        "--exchange direct --queues 10 --bindings # --patience 60s",
    "topic-bindings" "10000" "100000" "bindings" Whole "message" Nothing
        "--exchange topic --queues 10 --bindings # --patience 60s",
}

impl WideRow {
    /// The name of the workload that is one of its sizes.
    pub fn name_at(&self, size: &str) -> String {
        format!("{SUITE}/{}/{size}", self.name)
    }

    pub fn options(&self, size: &str) -> String {
        let shared = if self.template.starts_with("--churn") { "" } else { MESSAGE_OPTIONS };
        [TIME_LIMIT, shared, &self.template.replace('#', size)].concat()
    }
}

fn workloads() -> impl Iterator<Item = (&'static WideRow, &'static str)> {
    ROWS.iter().flat_map(|row| row.sizes.map(|size| (row, size)))
}

pub fn find(name: &str) -> Option<(&'static WideRow, &'static str)> {
    workloads().find(|(row, size)| row.name_at(size).eq_ignore_ascii_case(name))
}

/// The workloads that `wide` or `wide/ROW` stands for. Any other name stands for itself.
pub fn expand(choice: &str) -> Vec<String> {
    let start = choice.to_lowercase() + "/";
    let names = workloads().map(|(row, size)| row.name_at(size));
    let chosen: Vec<_> = names.filter(|name| name.starts_with(&start)).collect();
    if chosen.is_empty() { vec![choice.to_owned()] } else { chosen }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::workload::Workload;

    #[test]
    fn every_row_is_a_sound_workload_at_sizes_ten_times_apart() {
        for (row, size) in workloads() {
            Workload::from_options(&row.options(size)).expect(row.name).check().expect(row.name);
            let [small, large] = row.sizes.map(|size| size.parse::<f64>().unwrap());
            assert_eq!(small * 10.0, large, "{}", row.name);
            assert!(row.template.contains('#'), "{}", row.name);
        }
    }

    #[test]
    fn a_row_is_chosen_by_its_whole_name() {
        assert_eq!(expand("wide/huge"), ["wide/huge/1.6", "wide/huge/16"]);
        assert_eq!(expand("wide").len(), 2 * ROWS.len());
        assert_eq!(expand("durable"), ["durable"]);
    }
}
