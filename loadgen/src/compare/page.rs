//! A comparison as people read it.

use std::collections::BTreeSet;

use anyhow::Result;

use super::rows::{Cell, NOT_RUN, Row, Unit};
use super::{Comparison, Entrant};
use crate::figures;
use crate::report::{Plot, Report, Series, Table};

impl Comparison {
    pub(super) fn report(&self) -> Result<Report> {
        let repeats: BTreeSet<_> = self.workloads.iter().map(|contest| contest.repeat).collect();
        let repeats: Vec<_> = repeats.iter().map(u32::to_string).collect();
        let mut notes = Vec::new();
        if !self.rows.is_empty() {
            notes.push(format!(
                "Each figure is the median of {} run(s); ± is half their range. \
                 A ratio above 1 is better than {}.",
                repeats.join(" or "),
                self.brokers[0].name
            ));
        }
        if !self.wide.is_empty() {
            notes.push(
                "Cost is that of one item at the larger size against the smaller: 1× is flat.".to_owned(),
            );
        }
        if self.rows.iter().any(|row| row.cells.iter().any(|cell| cell.absent == Some(NOT_RUN))) {
            notes.push("Not run: the row needs a feature of Leveret's, or a --tls URL.".to_owned());
        }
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
            tables: [self.workload_table(), self.wide_table(), self.sweep_table()]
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

    fn figure_header(&self, first: &str) -> Vec<String> {
        let mut header = self.header(first);
        header.extend(self.brokers[1..].iter().map(|other| format!("{} ratio", other.name)));
        header
    }

    fn workload_table(&self) -> Table {
        let is_wide =
            |row: &Row| self.wide.iter().flat_map(|growth| &growth.rows).any(|one| one.name == row.name);
        let rows = self.rows.iter().filter(|row| !is_wide(row)).map(|row| line(row.name.clone(), row));
        Table { title: "Workloads", header: self.figure_header("Workload"), rows: rows.collect() }
    }

    fn wide_table(&self) -> Table {
        let mut header = self.figure_header("Row");
        header.insert(1, "Size".to_owned());
        header.extend(self.brokers.iter().map(|entrant| format!("{} cost", entrant.name)));
        let mut rows = Vec::new();
        for growth in &self.wide {
            let costs = growth
                .costs
                .iter()
                .map(|cost| cost.map_or("-".to_owned(), |_| format!("{} a {}", times(*cost), growth.item)));
            let [small, large] = [0, 1]
                .map(|step| line(format!("{} {}", growth.sizes[step], growth.size_unit), &growth.rows[step]));
            rows.push([vec![growth.name.clone()], small, vec![String::new(); self.brokers.len()]].concat());
            rows.push([vec![String::new()], large, costs.collect()].concat());
        }
        Table { title: "The wide suite", header, rows }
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

        let mut alone = self.workloads.iter().filter(|contest| contest.workload.flood.is_none());
        let paced = alone.find_map(|contest| Some((contest, contest.workload.rate?)));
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

fn times(factor: Option<f64>) -> String {
    factor.map_or("-".to_owned(), |factor| figures::plain(factor) + "×")
}

fn line(name: String, row: &Row) -> Vec<String> {
    let figures = row.cells.iter().map(|cell| describe(cell, row.unit));
    std::iter::once(name).chain(figures).chain(row.cells[1..].iter().map(|cell| times(cell.ratio))).collect()
}

fn describe(cell: &Cell, unit: Unit) -> String {
    let Some(spread) = cell.spread else { return cell.absent.unwrap_or_default().to_owned() };
    let mut text = match unit {
        Unit::PerSecond => figures::rate(spread.median),
        Unit::Microseconds => figures::time(spread.median),
    };
    if spread.most > spread.least {
        text += &format!(" ±{:.0}%", 50.0 * (spread.most - spread.least) / spread.median);
    }
    text + if cell.loadgen_was_bottleneck { " *" } else { "" }
}
