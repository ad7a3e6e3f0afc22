//! The load generator as its users run it.

mod broker;
mod checks;
mod mock;

use std::process::{Command, Output};

use serde_json::Value;

fn loadgen(options: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_leveret-loadgen"));
    command.args(options.split_whitespace());
    command
}

fn errors(output: &Output) -> String {
    String::from_utf8_lossy(&output.stderr).into_owned()
}

/// The exit code and the JSON object.
fn json(command: &mut Command) -> (i32, Value) {
    let output = command.arg("--json").output().unwrap();
    let object = serde_json::from_slice(&output.stdout);
    (output.status.code().unwrap(), object.unwrap_or_else(|_| panic!("{command:?}: {}", errors(&output))))
}

/// What a command says that must end without a result.
fn refusal(options: &str) -> String {
    let output = loadgen(options).output().unwrap();
    assert_eq!(
        (output.status.code(), &output.stdout[..]),
        (Some(2), &[][..]),
        "{options}: {}",
        errors(&output)
    );
    errors(&output)
}
