//! What the kernel says about memory.

use std::fs;
use std::path::Path;

/// The machine's memory, or the lowest limit of our cgroup and its ancestors if that is less.
pub fn usable_memory() -> u64 {
    let membership = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let limit = cgroup_limit(Path::new("/sys/fs/cgroup"), &membership).unwrap_or(u64::MAX);
    limit.min(size_in("/proc/meminfo", "MemTotal:").unwrap_or(u64::MAX))
}

/// `membership` has lines of `id:controllers:path`. Version 2 of cgroups names no controllers.
fn cgroup_limit(root: &Path, membership: &str) -> Option<u64> {
    let limits = membership.lines().filter_map(|line| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        let (mount, file) = match controllers {
            "" => (root.to_owned(), "memory.max"),
            "memory" => (root.join("memory"), "memory.limit_in_bytes"),
            _ => return None,
        };
        let read = |group: &Path| fs::read_to_string(mount.join(group).join(file)).ok()?.trim().parse().ok();
        Path::new(path.trim_start_matches('/')).ancestors().filter_map(read).min()
    });
    limits.min()
}

/// Our resident memory that no file backs. The kernel can take the rest back by itself.
pub fn own_memory() -> Option<u64> {
    size_in("/proc/self/status", "RssAnon:")
}

/// The bytes in a line such as `MemTotal:  16 kB`.
fn size_in(file: &str, label: &str) -> Option<u64> {
    let text = fs::read_to_string(file).ok()?;
    let size = text.lines().find_map(|line| line.strip_prefix(label))?;
    Some(size.trim().strip_suffix(" kB")?.parse::<u64>().ok()? * 1024)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lowest_limit_on_the_way_to_the_root_counts() {
        let root = tempfile::tempdir().unwrap();
        let files =
            [("a/memory.max", "700\n"), ("a/b/memory.max", "max\n"), ("memory/memory.limit_in_bytes", "9\n")];
        for (path, limit) in files {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, limit).unwrap();
        }
        assert_eq!(cgroup_limit(root.path(), "0::/a/b\n"), Some(700));
        assert_eq!(cgroup_limit(root.path(), "0::/other\n"), None);
        // In a container the path is the host's, and the mount's root is the container's own group.
        assert_eq!(cgroup_limit(root.path(), "5:cpu:/x\n4:memory:/docker/abc\n"), Some(9));
    }
}
