//! `leveret definitions`.

use std::fs::{OpenOptions, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use clap::Subcommand;
use serde_json::json;

use super::output::cell;
use super::{Outcome, Session};
use crate::cli::{print, read_text};

#[derive(Subcommand)]
pub enum Command {
    /// Write the users, permissions, policies, queues, exchanges and bindings as JSON
    Export {
        /// [default: standard output]
        file: Option<PathBuf>,
    },
    /// Add what a file defines: all of it, or nothing
    Import {
        /// - is standard input
        file: PathBuf,
        /// Only check that it would work
        #[arg(long)]
        dry_run: bool,
        /// Leave out shovels and federation, instead of refusing the file
        #[arg(long)]
        skip_unsupported: bool,
    },
}

impl Command {
    pub(super) fn run(self, session: &Session) -> Outcome {
        let path = session.all("definitions");
        match self {
            Self::Export { file } => {
                let text = format!("{:#}\n", session.api.get(&path)?);
                let Some(file) = file else { return print(text) };
                write_privately(&file, &text).map_err(|error| format!("cannot write {file:?}: {error}"))?;
                session.done(format!("Wrote {}", file.display()))
            }
            Self::Import { file, dry_run, skip_unsupported } => {
                let text = if file.as_os_str() == "-" {
                    io::read_to_string(io::stdin())?
                } else {
                    read_text(&file)?
                };
                // RabbitMQ would ignore the parameter, and import for real.
                if dry_run && session.api.get("/overview")?["product_name"] != "Leveret" {
                    return Err("only Leveret can do a dry run, and LEVERET_URL names another broker".into());
                }
                let path = format!("{path}?dry_run={dry_run}&skip_unsupported={skip_unsupported}");
                let notices =
                    session.api.post(&path, text)?["notices"].as_array().cloned().unwrap_or_default();
                let done = if dry_run { "The import would succeed; nothing was changed" } else { "Imported" };
                session.report(&json!({ "done": done, "notices": notices }), || {
                    notices
                        .iter()
                        .map(|notice| cell(Some(notice)) + "\n")
                        .chain([format!("{done}.\n")])
                        .collect()
                })
            }
        }
    }
}

/// An export holds the hashes of passwords, so even a file that exists becomes its owner's alone.
fn write_privately(path: &Path, text: &str) -> io::Result<()> {
    let mut file = OpenOptions::new().write(true).create(true).truncate(false).mode(0o600).open(path)?;
    if file.metadata()?.is_file() {
        file.set_permissions(Permissions::from_mode(0o600))?;
        file.set_len(0)?;
    }
    file.write_all(text.as_bytes())
}
