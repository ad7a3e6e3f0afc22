//! The three kinds of plot, as SVG.

use std::ops::Range;

use anyhow::Result;
use plotters::coord::Shift;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use crate::figures;

const WIDTH: u32 = 860;
const FONT: (&str, u32) = ("sans-serif", 16);
const GRID: RGBColor = RGBColor(228, 228, 228);
/// Okabe and Ito's colours, which people with colour blindness can tell apart.
const COLOURS: [RGBColor; 6] = [
    RGBColor(213, 94, 0),
    RGBColor(0, 114, 178),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(230, 159, 0),
    RGBColor(86, 180, 233),
];

pub struct Plot {
    pub file_name: &'static str,
    pub svg: String,
}

pub struct Series<Point> {
    pub name: String,
    pub points: Vec<Point>,
}

/// What some runs of one thing gave.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize)]
pub struct Spread {
    pub median: f64,
    pub least: f64,
    pub most: f64,
}

impl Spread {
    pub fn of(values: impl IntoIterator<Item = f64>) -> Option<Self> {
        let mut values: Vec<_> = values.into_iter().collect();
        values.sort_by(f64::total_cmp);
        let (&least, &most) = values.first().zip(values.last())?;
        Some(Self { median: values[values.len() / 2].midpoint(values[(values.len() - 1) / 2]), least, most })
    }
}

type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;

fn colour(series: usize) -> RGBColor {
    COLOURS[series % COLOURS.len()]
}

/// An axis over the logarithms of the values, from one whole power of ten to another, and how many those are.
fn decades(values: impl Iterator<Item = f64>) -> Option<(Range<f64>, usize)> {
    let spread = Spread::of(values.map(|value| value.max(1.0).log10()))?;
    let start = spread.least.floor();
    // The allowance keeps a rounding error from adding an empty decade.
    let end = (spread.most - 1e-6).ceil().max(start + 1.0);
    Some((start..end, (end - start) as usize + 1))
}

impl Plot {
    /// Draws the title and the legend, and leaves the rest of the page to `fill`.
    fn draw<Point>(
        file_name: &'static str,
        title: &str,
        height: u32,
        series: &[Series<Point>],
        fill: impl FnOnce(&Area) -> Result<()>,
    ) -> Result<Option<Self>> {
        let mut svg = String::new();
        {
            let page = SVGBackend::with_string(&mut svg, (WIDTH, height)).into_drawing_area();
            page.fill(&WHITE)?;
            page.draw(&Text::new(title, (16, 14), (FONT.0, 21)))?;
            let mut left = 22;
            for (index, series) in series.iter().enumerate() {
                page.draw(&Circle::new((left, 52), 5, colour(index).filled()))?;
                page.draw(&Text::new(series.name.as_str(), (left + 12, 47), FONT))?;
                left += 44 + 7 * series.name.chars().count() as i32;
            }
            fill(&page.margin(74, 10, 10, 50))?;
            page.present()?;
        }
        Ok(Some(Self { file_name, svg }))
    }

    /// A row for each name. Each series has a point for each row.
    pub fn throughput(names: &[&str], series: &[Series<Option<Spread>>]) -> Result<Option<Self>> {
        let spreads = series.iter().flat_map(|series| series.points.iter().flatten());
        let Some((span, marks)) = decades(spreads.flat_map(|spread| [spread.least, spread.most])) else {
            return Ok(None);
        };
        let height = 130 + names.len() as u32 * (12 + 14 * series.len() as u32);
        Self::draw("throughput.svg", "Throughput: median and range", height, series, |area| {
            let mut chart = ChartBuilder::on(area)
                .x_label_area_size(46)
                .y_label_area_size(names.iter().map(|name| 8 * name.len() as u32).fold(150, u32::max))
                .build_cartesian_2d(span.clone(), 0.0..names.len() as f64)?;
            chart
                .configure_mesh()
                .disable_y_mesh()
                .disable_y_axis()
                .max_light_lines(0)
                .bold_line_style(GRID)
                .label_style(FONT)
                .x_labels(marks)
                .x_label_formatter(&|power| figures::count(10f64.powf(*power)))
                .x_desc("messages per second (logarithmic)")
                .draw()?;
            let (canvas, (left, top)) = (chart.plotting_area(), area.get_base_pixel());
            let anchored = |size, side| TextStyle::from((FONT.0, size)).pos(Pos::new(side, VPos::Center));
            for (row, name) in names.iter().enumerate() {
                let ceiling = (names.len() - row) as f64;
                canvas.draw(&PathElement::new([(span.start, ceiling), (span.end, ceiling)], GRID))?;
                let (x, y) = chart.backend_coord(&(span.start, ceiling - 0.5));
                area.draw(&Text::new(*name, (x - left - 10, y - top), anchored(FONT.1, HPos::Right)))?;
                for (index, one) in series.iter().enumerate() {
                    let Some(spread) = one.points[row] else { continue };
                    let height = ceiling - (index as f64 + 0.9) / (series.len() as f64 + 0.8);
                    let at = |rate: f64| (rate.max(1.0).log10(), height);
                    let ink = colour(index);
                    canvas
                        .draw(&PathElement::new([at(spread.least), at(spread.most)], ink.stroke_width(2)))?;
                    canvas.draw(&Circle::new(at(spread.median), 5, ink.filled()))?;
                    let (x, y) = chart.backend_coord(&at(spread.most));
                    let style = anchored(15, HPos::Left).color(&ink);
                    area.draw(&Text::new(figures::count(spread.median), (x - left + 9, y - top), style))?;
                }
            }
            Ok(())
        })
    }

    /// Points are a percentile and microseconds.
    pub fn percentiles(title: &str, series: &[Series<(f64, f64)>]) -> Result<Option<Self>> {
        let axis = Axis {
            name: "percentile",
            position: |percentile| 100.0 / (100.0 - percentile),
            label: |nines| {
                format!("{:.*}", (nines as usize).saturating_sub(2), 100.0 - 100.0 / 10f64.powf(nines))
            },
        };
        Self::latency("latency-by-percentile.svg", title, &axis, series)
    }

    /// Points are messages per second and microseconds.
    pub fn latency_by_load(title: &str, series: &[Series<(f64, f64)>]) -> Result<Option<Self>> {
        let axis = Axis {
            name: "offered load, messages per second (logarithmic)",
            position: |load| load,
            label: |power| figures::count(10f64.powf(power)),
        };
        Self::latency("latency-by-load.svg", title, &axis, series)
    }

    fn latency(
        file_name: &'static str,
        title: &str,
        axis: &Axis,
        series: &[Series<(f64, f64)>],
    ) -> Result<Option<Self>> {
        let points = || series.iter().flat_map(|series| &series.points);
        let across = decades(points().map(|point| (axis.position)(point.0)));
        let Some(((across, across_marks), (up, up_marks))) =
            across.zip(decades(points().map(|point| point.1)))
        else {
            return Ok(None);
        };
        Self::draw(file_name, title, 420, series, |area| {
            let mut chart = ChartBuilder::on(area)
                .x_label_area_size(46)
                .y_label_area_size(84)
                .build_cartesian_2d(across, up)?;
            chart
                .configure_mesh()
                .max_light_lines(0)
                .bold_line_style(GRID)
                .label_style(FONT)
                .x_labels(across_marks)
                .y_labels(up_marks)
                .x_label_formatter(&|power| (axis.label)(*power))
                .y_label_formatter(&|power| figures::time(10f64.powf(*power)))
                .x_desc(axis.name)
                .y_desc("latency (logarithmic)")
                .draw()?;
            for (index, series) in series.iter().enumerate() {
                let line =
                    series.points.iter().map(|&(x, y)| ((axis.position)(x).log10(), y.max(1.0).log10()));
                chart.draw_series(
                    LineSeries::new(line, colour(index).filled().stroke_width(2)).point_size(3),
                )?;
            }
            Ok(())
        })
    }
}

/// A logarithmic horizontal axis.
struct Axis {
    name: &'static str,
    position: fn(f64) -> f64,
    /// From the logarithm of a position.
    label: fn(f64) -> String,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_median_of_an_even_count_lies_between_the_middle_two() {
        assert_eq!(Spread::of([9.0, 1.0, 2.0, 4.0]), Some(Spread { median: 3.0, least: 1.0, most: 9.0 }));
        assert_eq!(Spread::of([9.0, 1.0, 2.0]).unwrap().median, 2.0);
        assert_eq!(Spread::of([]), None);
    }
}
