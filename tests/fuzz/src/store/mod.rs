//! Recovery, from a real folder whose files are damaged or whose records are altered behind their checksums.
//!
//! Whatever the folder holds, the broker refuses it or serves. Plain damage moreover yields no wrong message,
//! and costs none without `check` saying so.

mod folder;

use std::collections::BTreeSet;
use std::sync::{Arc, LazyLock};

use leveret::store::{self, Disk, MemoryDisk};

use self::folder::{File, Folder, is_intact};
use crate::Target;
use crate::choices::{Choices, random_seeds};

pub const TARGET: Target =
    Target { name: "store", check, seeds: || random_seeds(60, 12), memory_bytes: 32 << 20 };

/// After a kill and after a clean stop, each with the messages that it serves.
static FOLDERS: LazyLock<[(Folder, BTreeSet<Vec<u8>>); 2]> = LazyLock::new(|| {
    [false, true].map(|is_clean| {
        let folder = Folder::make(is_clean);
        let served = folder.serve(disk_with(&folder.files), 2).unwrap();
        assert!(served.len() > 100 && served.iter().all(|body| is_intact(body)));
        (folder, served)
    })
});

fn disk_with(files: &[File]) -> Arc<MemoryDisk> {
    let disk = MemoryDisk::new(1);
    for File { name, bytes, .. } in files {
        disk.create(name).and_then(|()| disk.write(name, 0, bytes)).and_then(|()| disk.sync(name)).unwrap();
    }
    Arc::new(disk)
}

fn check(input: &[u8]) {
    let choices = &mut Choices::new(input);
    let (folder, expected) = &FOLDERS[choices.below(2)];
    let (shard_count, is_forged) = (choices.pick(&[2, 1, 3]), !choices.one_in(4));
    let mut files = folder.files.clone();
    for _ in 0..8 {
        match choices.is_over() {
            true => break,
            false if is_forged && !choices.one_in(4) => forge(&mut files, choices),
            false => damage(&mut files, choices),
        }
    }
    let disk = disk_with(&files);
    let changes = disk.changes();
    let report = store::check(&*disk, |_, _| {});
    assert_eq!(disk.changes(), changes);
    let Some(served) = folder.serve(disk, shard_count).filter(|_| !is_forged) else { return };
    assert!(served.iter().all(|body| is_intact(body)));
    // Without the record of a clean stop, damage to the last write looks like a torn tail.
    let stops = |files: &[File]| {
        Vec::from_iter(
            files.iter().filter(|file| file.name.ends_with(".stop")).map(|file| file.bytes.clone()),
        )
    };
    if !stops(&files).is_empty() && stops(&files) == stops(&folder.files) && report.unwrap().damage.is_empty()
    {
        assert_eq!(&served, expected);
    }
}

/// What a disk or an operator may do.
fn damage(files: &mut Vec<File>, choices: &mut Choices) {
    let index = choices.below(files.len());
    let File { bytes, records, .. } = &mut files[index];
    let near = records.get(choices.below(records.len())).map_or(0, |record| record.archive.start - 16);
    let start = bytes.len().min(near + choices.below(256));
    let end = bytes.len().min(start + choices.pick(&[1, 8, 512, 4096]));
    match choices.below(8) {
        0 => _ = files.remove(index),
        1 => bytes.truncate(start),
        2 => bytes[start..end].fill(0),
        3 => bytes.copy_within(start..end, 0),
        _ => bytes[start..end].iter_mut().for_each(|byte| *byte ^= 0x55),
    }
}

/// What only a fault of the broker could do.
fn forge(files: &mut [File], choices: &mut Choices) {
    let File { name, bytes, records } = &mut files[choices.below(files.len())];
    if records.is_empty() || choices.one_in(16) {
        let Some((stem, ending)) = name.split_once('.') else { return };
        let mut numbers: Vec<_> = stem.split('-').map(String::from).collect();
        let index = choices.below(numbers.len());
        // They count from one, and a start makes a file for each shard.
        numbers[index] = choices.below(12).to_string();
        return *name = format!("{}.{ending}", numbers.join("-"));
    }
    // By kind first, or nearly all would be messages.
    let kinds = Vec::from_iter(BTreeSet::from_iter(records.iter().map(|record| record.kind)));
    let kind = choices.pick(&kinds);
    let alike = Vec::from_iter(records.iter().filter(|record| record.kind == kind));
    let record = choices.pick(&alike);
    if record.message.end > bytes.len() {
        return;
    }
    let place =
        if record.message.is_empty() || choices.one_in(2) { &record.archive } else { &record.message };
    let mut part = bytes[place.clone()].to_vec();
    choices.spoil(&mut part);
    part.resize(place.len(), 0);
    bytes[place.clone()].copy_from_slice(&part);
    record.seal(bytes);
}
