//! Keeps imports running one way, and each library in the folder that answers for it.

use std::fs;
use std::path::{Path, PathBuf};

use fancy_regex::Regex;

/// A folder may use only those before it.
const LAYERS: &[&str] = &[
    "amqp", "message", "timer", "routing", "topology", "store", "queue", "client", "engine", "shard",
    "control", "admin", "cli",
];
/// Patterns, and the only folders in which they may stand.
const CONFINED: &[(&str, &[&str])] = &[
    (r"\bglommio::", &["shard"]),
    (r"\b(rkyv|memmap2)::", &["store"]),
    (r"\bunsafe\b", &["store", "shard"]),
    (r"\b(tokio|axum|redb)::", &["control", "admin", "cli"]),
    (r"\b(Instant|SystemTime)::now", &["store", "shard", "control", "admin", "cli"]),
    (r"\bstd::fs\b|\bTcp(Stream|Listener)\b", &["store", "shard", "control", "admin", "cli"]),
];

fn files(folder: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    paths.flat_map(|path| if path.is_dir() { files(&path) } else { vec![path] }).collect()
}

fn faults(layer: &str, source: &str) -> Vec<String> {
    let code: Vec<_> = source.lines().filter(|line| !line.trim_start().starts_with("//")).collect();
    let rank =
        LAYERS.iter().position(|&known| known == layer).unwrap_or_else(|| panic!("{layer} has no layer"));
    let upwards =
        format!(r"\bcrate::(\{{[^;]*?\b)?({})\b", [&LAYERS[rank + 1..], &["none"]].concat().join("|"));
    let misplaced =
        CONFINED.iter().filter(|(_, folders)| !folders.contains(&layer)).map(|&(pattern, _)| pattern);
    let pattern = Regex::new(&misplaced.chain([upwards.as_str()]).collect::<Vec<_>>().join("|")).unwrap();
    pattern.find_iter(&code.join("\n")).map(|found| found.unwrap().as_str().to_owned()).collect()
}

#[test]
fn each_folder_uses_only_what_it_may() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let mut found = Vec::new();
    for folder in fs::read_dir(&root).unwrap().map(|entry| entry.unwrap().path()).filter(|path| path.is_dir())
    {
        let sources = files(&folder).into_iter().filter(|path| path.extension().is_some_and(|it| it == "rs"));
        let source: String = sources.map(|path| fs::read_to_string(path).unwrap()).collect();
        let layer = folder.file_name().unwrap().to_str().unwrap();
        found.extend(faults(layer, &source).into_iter().map(|fault| format!("{layer} uses {fault}")));
    }
    assert_eq!(found, [""; 0]);
}

#[test]
fn a_breach_is_noticed() {
    let source =
        "use crate::amqp::Table;\nuse crate::{timer, engine};\n// unsafe\nglommio::spawn(crate::cli::main)";
    assert_eq!(faults("queue", source), ["crate::{timer, engine", "glommio::", "crate::cli"]);
}
