//! The `leveret` command: its arguments, its configuration, and the broker's start and stop.

mod check;
pub mod config;
mod describe;
mod listeners;
mod log_output;
mod logging;
mod manage;
mod serve;
mod set_up;
mod web;

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::{env, fs, io};

use clap::parser::ValueSource;
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};

pub use self::describe::Describe;

/// An error is one line for a person: the cause and, where we know it, the remedy.
type Outcome<T = ()> = Result<T, Box<dyn std::error::Error + Send + Sync>>;

#[derive(Parser)]
#[command(name = "leveret", version, about)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    /// The broker's data folder [default: $XDG_DATA_HOME/leveret, or ~/.local/share/leveret]
    #[arg(long, global = true, env = "LEVERET_DATA_DIR", value_name = "DIR")]
    data_dir: Option<PathBuf>,
}

#[derive(Subcommand)]
enum Command {
    /// Run the broker
    Serve(config::Flags),
    /// Verify the data of a stopped broker, and change nothing
    Check(check::Flags),
    #[command(flatten)]
    Manage(manage::Command),
    #[command(flatten)]
    Describe(Describe),
}

pub fn main() -> ExitCode {
    let matches = Arguments::command().get_matches();
    let arguments = Arguments::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    let names_folder = matches.value_source("data_dir") == Some(ValueSource::CommandLine);
    let outcome = run(arguments, names_folder);
    if let Err(error) = &outcome {
        let line = format!("leveret: {}\n", manage::printable(&error.to_string()));
        let _ = io::Write::write_all(&mut &log_output::OUTPUT, line.as_bytes());
    }
    log_output::OUTPUT.drain();
    if outcome.is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

fn run(arguments: Arguments, names_folder: bool) -> Outcome {
    let data_folder = || arguments.data_dir.map_or_else(default_data_folder, Ok);
    match arguments.command {
        Command::Serve(flags) => {
            let config = config::Config::load(&flags, &|name| env::var(name).ok())?;
            if flags.print_config {
                print(config.show(&data_folder()?)?)
            } else {
                serve::run(config, &data_folder()?)
            }
        }
        Command::Check(flags) => check::run(&flags, &data_folder()?),
        Command::Manage(command) => manage::run(command, data_folder, names_folder),
        Command::Describe(command) => command.run(Arguments::command()),
    }
}

fn default_data_folder() -> Outcome<PathBuf> {
    let named = env::var_os("XDG_DATA_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    let base = named.or_else(|| Some(env::home_dir()?.join(".local/share")));
    Ok(base.ok_or("there is no home folder to keep data in; give --data-dir")?.join("leveret"))
}

/// A reader such as `head` may leave early. That is no failure, and must not hide one that follows.
fn print(text: impl AsRef<[u8]>) -> Outcome {
    match io::Write::write_all(&mut io::stdout(), text.as_ref()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => Ok(written?),
    }
}

/// Reads UTF-8, or UTF-16 as Windows marks it.
fn read_text(path: &Path) -> Outcome<String> {
    let bytes = fs::read(path).map_err(|error| format!("cannot read {path:?}: {error}"))?;
    match encoding_rs::UTF_8.decode(&bytes) {
        (text, _, false) => Ok(text.into_owned()),
        _ => Err(format!("{path:?} is not UTF-8 text; save it as UTF-8").into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_commands_are_well_formed_and_every_flag_of_serve_has_its_variable() {
        Arguments::command().debug_assert();
        for flag in Arguments::command().find_subcommand("serve").unwrap().get_arguments() {
            let variable = format!("LEVERET_{}", flag.get_id().as_str().to_uppercase());
            assert_eq!(flag.get_env(), Some(variable.as_ref()));
        }
    }
}
