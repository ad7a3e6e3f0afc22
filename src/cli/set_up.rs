//! What a start puts into the topology: the first user and vhost, and the boot definitions.

use std::fs;
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};

use super::config::Config;
use super::{Outcome, read_text};
use crate::admin;
use crate::amqp::Refusal;
use crate::control::Control;
use crate::store::DataFolder;

/// Each file with its text.
type Definitions = Vec<(PathBuf, String)>;

/// The file, or the folder's JSON files in the order of their names.
pub fn read_definitions(path: &Path) -> Outcome<Definitions> {
    let mut paths = vec![path.to_owned()];
    if path.is_dir() {
        let entries = fs::read_dir(path).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
        paths = entries.map_err(|error| format!("cannot read {path:?}: {error}"))?;
        paths.retain(|path| path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("json")));
        paths.sort();
    }
    paths.into_iter().map(|path| read_text(&path).map(|text| (path, text))).collect()
}

pub fn run(
    control: &mut Control,
    folder: &DataFolder,
    config: &Config,
    definitions: Option<Definitions>,
) -> Outcome {
    let Some(definitions) = definitions else { return store(control, config, None) };
    let digest = digest(&definitions);
    let is_unchanged = digest == folder.definitions_digest()?;
    if is_unchanged && config.skip_if_unchanged {
        tracing::info!("the definitions are unchanged, and are not imported again");
        return store(control, config, Some(Vec::new()));
    }
    store(control, config, Some(definitions))?;
    // A crash before this only repeats the import, and no port has been open for anybody to change anything.
    if !is_unchanged {
        folder.set_definitions_digest(&digest)?;
    }
    Ok(())
}

/// Of the texts alone, however their lines end.
fn digest(definitions: &Definitions) -> String {
    let mut hasher = Sha256::new();
    definitions.iter().for_each(|(_, text)| hasher.update(Sha256::digest(text.replace('\r', ""))));
    hasher.finalize().iter().map(|byte| format!("{byte:02x}")).collect()
}

fn store(control: &mut Control, config: &Config, definitions: Option<Definitions>) -> Outcome {
    control.set_up(|planner, first| {
        if first {
            planner.first_start(&config.first_start())?;
        }
        for (path, text) in definitions.iter().flatten() {
            let options =
                admin::ImportOptions { skip_unsupported: config.skip_unsupported, ..Default::default() };
            let notices =
                admin::import_definitions(planner, text.as_bytes(), options).map_err(|refusal| {
                    Refusal::new(refusal.code, format!("{}: {}", path.display(), refusal.text))
                })?;
            notices
                .iter()
                .for_each(|notice| tracing::warn!(file = ?path, ?notice, "not imported as it stands"));
        }
        Ok(())
    })?;
    Ok(())
}
