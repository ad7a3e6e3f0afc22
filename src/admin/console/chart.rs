//! Line charts of a history, as SVG that stretches to its place.

use std::time::{Duration, Instant};

use askama::Template;

use super::facts::short;
use super::history::{Sample, WINDOW};
use crate::admin::figures::Figure;
use crate::engine::ShardTotals;

/// Of the SVG's own grid.
const WIDTH: f64 = 1000.0;
const HEIGHT: f64 = 100.0;

#[derive(Template)]
#[template(path = "chart.html")]
pub struct Chart {
    title: &'static str,
    unit: &'static str,
    minutes: u64,
    top: String,
    middle: String,
    /// Of the points, with spaces between them.
    places: String,
    lines: Vec<Line>,
}

struct Line {
    name: String,
    stroke: String,
    area: String,
    latest: String,
    /// Of the points, with spaces between them.
    values: String,
}

/// A line's name, and its value between two samples.
type Measure = (String, Box<dyn Fn(&Sample, &Sample) -> f64>);

fn rate(name: &str, figure: Figure) -> Measure {
    let measure = move |before: &Sample, after: &Sample| {
        if before.at == after.at {
            return after.reading.rate(figure);
        }
        let amount = after.reading.count(figure).saturating_sub(before.reading.count(figure));
        amount as f64 / (after.at - before.at).as_secs_f64()
    };
    (name.into(), Box::new(measure))
}

fn level(name: &str, figure: Figure) -> Measure {
    (name.into(), Box::new(move |_, after| after.reading.count(figure) as f64))
}

/// The least of 2, 4, 6, 8 or 10 times a power of ten that is not below `value`.
fn ceiling(value: f64) -> f64 {
    let step = 2.0 * 10_f64.powf(value.log10().floor());
    (value / step).ceil() * step
}

impl Chart {
    /// `inflow` counts what came in, and `held` is what waits for its time.
    pub fn of_messages(samples: &[Sample], inflow: Figure, held: Figure) -> Vec<Self> {
        let rates = vec![
            rate("Published", inflow),
            rate("Delivered", Figure::Delivered),
            rate("Acknowledged", Figure::Acknowledged),
        ];
        let levels = vec![
            level("Ready", Figure::Ready),
            level("Unacknowledged", Figure::Unacknowledged),
            level("Delayed", held),
        ];
        vec![
            Self::new("Message rates", "/s", 10.0, samples, rates),
            Self::new("Backlog", "", 10.0, samples, levels),
        ]
    }

    pub fn of_shards(samples: &[Sample]) -> Vec<Self> {
        let each = |measure: fn(&ShardTotals, &ShardTotals, Duration) -> f64| -> Vec<Measure> {
            let line = |shard: usize| -> Measure {
                let of = move |before: &Sample, after: &Sample| {
                    measure(&before.shards[shard], &after.shards[shard], after.at - before.at)
                };
                (format!("Shard {shard}"), Box::new(of))
            };
            (0..samples.last().map_or(0, |last| last.shards.len())).map(line).collect()
        };
        let sync = each(|before, after, _| {
            (after.sync_time - before.sync_time).as_secs_f64() * 1000.0
                / (after.syncs - before.syncs).max(1) as f64
        });
        let load = each(|before, after, time| {
            ((after.cpu_time - before.cpu_time).as_secs_f64() / time.as_secs_f64().max(1e-3) * 100.0)
                .min(100.0)
                .round()
        });
        vec![
            Self::new("Time to sync to disk", " ms", 1.0, samples, sync),
            Self::new("Shard load", "%", 100.0, samples, load),
        ]
    }

    fn new(
        title: &'static str,
        unit: &'static str,
        least_top: f64,
        samples: &[Sample],
        measures: Vec<Measure>,
    ) -> Self {
        let now = samples.last().map_or_else(Instant::now, |last| last.at);
        let steps: Vec<_> = match samples {
            // Twice, so that it draws a dot.
            [only] => vec![(only, only); 2],
            _ => samples.iter().zip(samples.iter().skip(1)).collect(),
        };
        let known = steps.first().map_or(0, |step| (now - step.1.at).as_secs());
        let minutes =
            [1, 2, 5].into_iter().find(|minutes| known <= minutes * 60).unwrap_or(WINDOW.as_secs() / 60);
        let place = |at: Instant| (WIDTH * (1.0 - (now - at).as_secs_f64() / (minutes * 60) as f64)).max(0.0);
        let places: Vec<_> = steps.iter().map(|step| format!("{:.0}", place(step.1.at))).collect();
        let series: Vec<Vec<f64>> = (measures.iter())
            .map(|(_, measure)| steps.iter().map(|(before, after)| measure(before, after)).collect())
            .collect();
        let highest = series.iter().flatten().copied().fold(0.0, f64::max);
        let top = if highest > least_top { ceiling(highest) } else { least_top };
        let lines = measures.into_iter().zip(series).map(|((name, _), values)| {
            let points = places
                .iter()
                .zip(&values)
                .map(|(x, value)| format!("{x},{:.1}", HEIGHT * (1.0 - value / top)));
            let stroke = Vec::from_iter(points).join(" ");
            Line {
                name,
                area: format!(
                    "{},{HEIGHT} {stroke} {WIDTH},{HEIGHT}",
                    places.first().map_or("0", String::as_str)
                ),
                stroke,
                latest: values.last().map(|value| short(*value)).unwrap_or_default(),
                values: Vec::from_iter(values.into_iter().map(short)).join(" "),
            }
        });
        let lines = lines.collect();
        Self {
            title,
            unit,
            minutes,
            top: short(top),
            middle: short(top / 2.0),
            places: places.join(" "),
            lines,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn load_and_sync_time_are_taken_between_samples() {
        let start = Instant::now();
        let sample = |second, cpu_ms, syncs, sync_ms| {
            let [cpu_time, sync_time] = [cpu_ms, sync_ms].map(Duration::from_millis);
            let shard = ShardTotals { cpu_time, syncs, sync_time, ..ShardTotals::default() };
            Sample {
                at: start + Duration::from_secs(second),
                reading: Default::default(),
                shards: [shard].into(),
            }
        };
        let charts = Chart::of_shards(&[sample(0, 0, 0, 0), sample(2, 500, 10, 30), sample(8, 6500, 10, 30)]);
        assert_eq!([&charts[0].lines[0].values, &charts[0].top], ["3 0", "4"]);
        assert_eq!(charts[1].lines[0].stroke, "900,75.0 1000,0.0");
    }
}
