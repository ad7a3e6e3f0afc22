//! Latencies, and their summary.

use hdrhistogram::Histogram;
use serde::Serialize;

/// A histogram that records a run of equal values at once: messages sent and read together have one latency.
pub struct Recorder {
    histogram: Histogram<u64>,
    value_ns: u64,
    repeats: u64,
}

#[derive(Clone, Serialize)]
pub struct Latency {
    pub p50_us: f64,
    pub p90_us: f64,
    pub p99_us: f64,
    pub p999_us: f64,
    pub max_us: f64,
    /// Pairs of percentile and microseconds, as far into the tail as there are samples.
    pub curve: Vec<(f64, f64)>,
}

impl Default for Recorder {
    fn default() -> Self {
        let histogram = Histogram::new_with_max(1 << 47, 3).expect("the bounds are valid");
        Self { histogram, value_ns: 0, repeats: 0 }
    }
}

impl Recorder {
    #[inline]
    pub fn record(&mut self, value_ns: u64) {
        if value_ns != self.value_ns {
            self.settle();
            self.value_ns = value_ns;
        }
        self.repeats += 1;
    }

    fn settle(&mut self) {
        if self.repeats > 0 {
            self.histogram.saturating_record_n(self.value_ns, std::mem::take(&mut self.repeats));
        }
    }

    pub fn reset(&mut self) {
        self.repeats = 0;
        self.histogram.reset();
    }

    pub fn summary(&mut self) -> Option<Latency> {
        self.settle();
        let at = |quantile| self.histogram.value_at_quantile(quantile) as f64 / 1000.0;
        let tails = (0..=20).map(|step| 10f64.powf(f64::from(-step) / 4.0));
        let curve = tails.take_while(|tail| tail * self.histogram.len() as f64 >= 1.0);
        (!self.histogram.is_empty()).then(|| Latency {
            p50_us: at(0.5),
            p90_us: at(0.9),
            p99_us: at(0.99),
            p999_us: at(0.999),
            max_us: at(1.0),
            curve: curve.map(|tail| (100.0 * (1.0 - tail), at(1.0 - tail))).collect(),
        })
    }
}
