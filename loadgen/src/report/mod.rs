//! Findings as tables and plots, for a terminal or as one HTML file.

mod machine;
mod plots;

use std::fmt;
use std::fs::{self, File};
use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result};
use askama::Template;
use clap::Args;
pub use machine::Machine;
pub use plots::{Plot, Series, Spread};

pub struct Table {
    pub title: &'static str,
    pub header: Vec<String>,
    pub rows: Vec<Vec<String>>,
}

#[derive(Template)]
#[template(path = "report.html")]
pub struct Report {
    pub title: String,
    pub tables: Vec<Table>,
    pub notes: Vec<String>,
    pub plots: Vec<Plot>,
    /// The machine, versions and settings.
    pub facts: Vec<(String, String)>,
}

#[derive(Args)]
#[command(next_help_heading = "Output")]
pub struct Output {
    /// Print one JSON object in place of the tables
    #[arg(long)]
    json: bool,
    /// Also write a self-contained HTML report
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Also write each plot as an SVG file in this folder
    #[arg(long, value_name = "FOLDER")]
    plots: Option<PathBuf>,
}

impl Output {
    /// Finds out before the measuring, not after it, that a path cannot be written.
    pub fn prepare(&self) -> Result<()> {
        if let Some(path) = &self.plots {
            fs::create_dir_all(path).with_context(|| format!("cannot make the folder {path:?}"))?;
        }
        if let Some(path) = &self.html {
            let file = File::options().create(true).append(true).open(path);
            file.with_context(|| format!("cannot write {path:?}"))?;
        }
        Ok(())
    }

    pub fn write(&self, data: &impl serde::Serialize, report: &Report) -> Result<()> {
        let write = |path: PathBuf, text: &str| {
            fs::write(&path, text).with_context(|| format!("cannot write {path:?}"))
        };
        if let Some(path) = &self.html {
            write(path.clone(), &report.render()?)?;
        }
        if let Some(folder) = &self.plots {
            report.plots.iter().try_for_each(|plot| write(folder.join(plot.file_name), &plot.svg))?;
        }
        print(self.json, data, &Text(report))
    }
}

pub fn print(json: bool, data: &impl serde::Serialize, text: &impl fmt::Display) -> Result<()> {
    let text = if json { serde_json::to_string(data)? + "\n" } else { text.to_string() };
    Ok(std::io::stdout().write_all(text.as_bytes())?)
}

/// A report for a terminal.
struct Text<'a>(&'a Report);

impl fmt::Display for Text<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        writeln!(formatter, "{}\n", self.0.title)?;
        for table in &self.0.tables {
            writeln!(formatter, "{}", table.title)?;
            let lines = || std::iter::once(&table.header).chain(&table.rows);
            let width = |column: usize| lines().map(|line| line[column].chars().count()).max().unwrap_or(0);
            for line in lines() {
                let cells =
                    line.iter().enumerate().map(|(column, cell)| format!("  {cell:0$}", width(column)));
                writeln!(formatter, "{}", cells.collect::<String>().trim_end())?;
            }
            writeln!(formatter)?;
        }
        self.0.notes.iter().try_for_each(|note| writeln!(formatter, "- {note}"))
    }
}

pub fn texts<const N: usize>(cells: [&str; N]) -> Vec<String> {
    cells.map(str::to_owned).into()
}
