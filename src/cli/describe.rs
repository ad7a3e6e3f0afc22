//! The commands with which a program describes itself, to a shell or to `man`. The load generator has them too.

use std::fs;
use std::path::PathBuf;

use clap::Subcommand;

use super::{Outcome, print};

#[derive(Subcommand)]
pub enum Describe {
    /// Print a script that completes these commands in a shell
    Completions { shell: clap_complete::Shell },
    /// Write a manual page for each command into a folder
    Manual { folder: PathBuf },
}

impl Describe {
    pub fn run(self, mut program: clap::Command) -> Outcome {
        match self {
            Self::Completions { shell } => {
                let (name, mut script) = (program.get_name().to_owned(), Vec::new());
                clap_complete::generate(shell, &mut program, name, &mut script);
                print(script)
            }
            Self::Manual { folder } => fs::create_dir_all(&folder)
                .and_then(|()| clap_mangen::generate_to(program, &folder))
                .map_err(|error| format!("cannot write to {folder:?}: {error}").into()),
        }
    }
}
