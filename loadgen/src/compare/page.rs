//! A comparison as people read it.

use anyhow::Result;

use super::rows::{Cell, Row, Unit};
use super::{Comparison, Entrant};
use crate::figures;
use crate::report::{Plot, Report, Series, Table};

impl Comparison {
    pub(super) fn report(&self) -> Result<Report> {
        let mut notes = vec![format!(
            "Each figure is the median of {} run(s), a backlog's of one; ± is half their range. \
             A ratio above 1 is better than {}.",
            self.repeat, self.brokers[0].name
        )];
        if self.rows.iter().flat_map(|row| &row.cells).any(|cell| cell.loadgen_was_bottleneck) {
            notes.push("* The load generator was over 90% busy, so the broker may be faster.".to_owned());
        }
        notes.extend(self.failures());

        let mut facts = self.machine.facts();
        facts.extend(self.brokers.iter().map(|entrant| (entrant.name.clone(), entrant.broker.to_string())));
        facts.extend(self.workloads.iter().map(|contest| (contest.name.clone(), contest.options.clone())));
        facts.extend(self.sweep_options.clone().map(|options| (super::SWEEP.to_owned(), options)));

        let names: Vec<_> = self.brokers.iter().map(|entrant| entrant.name.as_str()).collect();
        Ok(Report {
            title: format!("Comparison of {}", names.join(", ")),
            tables: [self.workload_table(), self.sweep_table()]
                .into_iter()
                .filter(|table| !table.rows.is_empty())
                .collect(),
            notes,
            plots: self.plots()?.into_iter().flatten().collect(),
            facts,
        })
    }

    fn header(&self, first: &str) -> Vec<String> {
        std::iter::once(first.to_owned())
            .chain(self.brokers.iter().map(|entrant| entrant.name.clone()))
            .collect()
    }

    fn workload_table(&self) -> Table {
        let mut header = self.header("Workload");
        header.extend(self.brokers[1..].iter().map(|other| format!("{} ratio", other.name)));
        let line = |row: &Row| {
            let ratio = |cell: &Cell| cell.ratio.map_or("-".to_owned(), |ratio| figures::plain(ratio) + "×");
            let cells =
                row.cells.iter().map(|cell| describe(cell, row.unit)).chain(row.cells[1..].iter().map(ratio));
            std::iter::once(row.name.clone()).chain(cells).collect()
        };
        Table { title: "Workloads", header, rows: self.rows.iter().map(line).collect() }
    }

    fn sweep_table(&self) -> Table {
        let sweeps: Vec<_> = self.brokers.iter().map(|entrant| entrant.sweep.p99_by_load()).collect();
        let longest = sweeps.iter().max_by_key(|sweep| sweep.len()).into_iter().flatten();
        let rows = longest.enumerate().map(|(step, (load, _))| {
            let cells = sweeps.iter().map(|sweep| {
                sweep.get(step).map_or("not sustained".to_owned(), |point| figures::time(point.1))
            });
            std::iter::once(figures::rate(*load)).chain(cells).collect()
        });
        Table {
            title: "Latency, p99, against offered load",
            header: self.header("Load"),
            rows: rows.collect(),
        }
    }

    fn series<Point>(&self, points: impl Fn(usize, &Entrant) -> Vec<Point>) -> Vec<Series<Point>> {
        let series = |(index, entrant): (usize, &Entrant)| Series {
            name: entrant.name.clone(),
            points: points(index, entrant),
        };
        self.brokers.iter().enumerate().map(series).collect()
    }

    fn plots(&self) -> Result<[Option<Plot>; 3]> {
        let rates = || self.rows.iter().filter(|row| row.unit == Unit::PerSecond);
        let names: Vec<_> = rates().map(|row| row.name.as_str()).collect();
        let throughput = self.series(|index, _| rates().map(|row| row.cells[index].spread).collect());

        let paced = self.workloads.iter().find_map(|contest| Some((contest, contest.workload.rate?)));
        let percentiles = paced.map(|(contest, rate)| {
            let curves = self.series(|index, _| {
                let runs =
                    contest.runs[index].iter().filter_map(|trial| trial.sound().ok()?.latency.as_ref());
                let mut runs: Vec<_> = runs.collect();
                runs.sort_by(|a, b| a.p99_us.total_cmp(&b.p99_us));
                runs.get(runs.len() / 2).map_or(Vec::new(), |median| median.curve.clone())
            });
            Plot::percentiles(&format!("Latency by percentile at {}", figures::rate(rate as f64)), &curves)
        });

        let sweeps = self.series(|_, entrant| entrant.sweep.p99_by_load());
        Ok([
            Plot::throughput(&names, &throughput)?,
            percentiles.transpose()?.flatten(),
            Plot::latency_by_load("Latency, p99, at each load that was sustained", &sweeps)?,
        ])
    }
}

fn describe(cell: &Cell, unit: Unit) -> String {
    let Some(spread) = cell.spread else { return "failed".to_owned() };
    let mut text = match unit {
        Unit::PerSecond => figures::rate(spread.median),
        Unit::Microseconds => figures::time(spread.median),
    };
    if spread.most > spread.least {
        text += &format!(" ±{:.0}%", 50.0 * (spread.most - spread.least) / spread.median);
    }
    text + if cell.loadgen_was_bottleneck { " *" } else { "" }
}
