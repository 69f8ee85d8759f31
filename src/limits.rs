//! How much memory and CPU this process may use.

use std::fs;
use std::path::{Path, PathBuf};

use procfs_core::process::StatM;
use procfs_core::{FromRead, ProcessCGroups};
use rustix::process::{Resource, getrlimit};

/// The process's limits on memory, in bytes.
pub(crate) struct MemoryLimits {
    /// The lower of the cgroup's limit and RAM.
    resident: u64,
    address_space: u64,
    data: u64,
}

impl MemoryLimits {
    pub fn for_current_process() -> Self {
        let system = rustix::system::sysinfo();
        let ram = (system.totalram as u64).saturating_mul(system.mem_unit.into());
        let get_limit = |resource| getrlimit(resource).current.unwrap_or(u64::MAX);
        Self {
            resident: ram.min(Cgroups::for_current_process().memory_limit().unwrap_or(u64::MAX)),
            address_space: get_limit(Resource::As),
            data: get_limit(Resource::Data),
        }
    }

    pub fn lowest(&self) -> u64 {
        self.resident.min(self.address_space).min(self.data)
    }

    /// Whether the process uses more than three quarters of any limit. Returns true if the usage cannot be read.
    pub fn is_near_any_limit(&self) -> bool {
        let Ok(pages) = StatM::from_file("/proc/self/statm") else { return true };
        let anonymous = pages.resident.saturating_sub(pages.shared);
        [(anonymous, self.resident), (pages.size, self.address_space), (pages.data, self.data)]
            .into_iter()
            .any(|(page_count, limit)| page_count * rustix::param::page_size() as u64 > limit / 4 * 3)
    }
}

/// The cgroup's CPU quota, in cores.
pub(crate) fn cpu_quota() -> Option<f64> {
    Cgroups::for_current_process().cpu_quota()
}

/// The contents of a file in /proc or /sys.
pub(crate) fn read_trimmed(path: impl AsRef<Path>) -> Option<String> {
    Some(fs::read_to_string(path).ok()?.trim().to_owned())
}

/// Version 2 of cgroups writes no limit as `max`, and version 1 as `-1` or as a huge number.
struct Cgroups {
    mount: PathBuf,
    memberships: ProcessCGroups,
}

impl Cgroups {
    fn for_current_process() -> Self {
        let memberships =
            ProcessCGroups::from_file("/proc/self/cgroup").unwrap_or(ProcessCGroups(Vec::new()));
        Self { mount: "/sys/fs/cgroup".into(), memberships }
    }

    /// The directories of the cgroups that `controller` may limit, and of their ancestors.
    fn directories(&self, controller: &str) -> impl Iterator<Item = PathBuf> {
        let groups = self.memberships.0.iter().filter(move |group| {
            group.controllers.is_empty() || group.controllers.iter().any(|name| name == controller)
        });
        groups.flat_map(|group| {
            let root = self.mount.join(group.controllers.join(","));
            Path::new(group.pathname.trim_start_matches('/')).ancestors().map(move |path| root.join(path))
        })
    }

    fn memory_limit(&self) -> Option<u64> {
        let files = |directory: PathBuf| {
            ["memory.max", "memory.high", "memory.limit_in_bytes"].map(|name| directory.join(name))
        };
        self.directories("memory").flat_map(files).filter_map(|file| read_trimmed(file)?.parse().ok()).min()
    }

    fn cpu_quota(&self) -> Option<f64> {
        let quota = |directory: PathBuf| {
            let read_trimmed = |name| read_trimmed(directory.join(name));
            let version_1 =
                || Some(read_trimmed("cpu.cfs_quota_us")? + " " + &read_trimmed("cpu.cfs_period_us")?);
            let limit = read_trimmed("cpu.max").or_else(version_1)?;
            let (quota_us, period) = limit.split_once(' ')?;
            Some(quota_us.parse::<u64>().ok()? as f64 / period.parse::<u64>().ok()? as f64)
        };
        self.directories("cpu").filter_map(quota).reduce(f64::min)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read_limits(files: &[(&str, &str)], memberships: &str) -> (Option<f64>, Option<u64>) {
        let mount = tempfile::tempdir().unwrap();
        for (path, content) in files {
            let path = mount.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, content).unwrap();
        }
        let memberships = ProcessCGroups::from_read(memberships.as_bytes()).unwrap();
        let cgroups = Cgroups { mount: mount.path().into(), memberships };
        (cgroups.cpu_quota(), cgroups.memory_limit())
    }

    #[test]
    fn parent_cgroup_limits_apply_to_children() {
        let files = [
            ("pod/cpu.max", "50000 100000\n"),
            ("pod/memory.max", "4096\n"),
            ("pod/app/cpu.max", "200000 100000\n"),
            ("pod/app/memory.max", "8192\n"),
        ];
        assert_eq!(read_limits(&files, "0::/pod/app"), (Some(0.5), Some(4096)));
        assert_eq!(
            read_limits(&[("cpu.max", "max 100000\n"), ("memory.max", "max\n")], "0::/"),
            (None, None)
        );
    }

    #[test]
    fn memory_high_is_a_limit() {
        assert_eq!(read_limits(&[("memory.max", "8192\n"), ("memory.high", "4096\n")], "0::/").1, Some(4096));
    }

    #[test]
    fn version_1_limits_are_found_inside_a_container() {
        let files = |quota| {
            [
                ("cpu,cpuacct/cpu.cfs_quota_us", quota),
                ("cpu,cpuacct/cpu.cfs_period_us", "100000\n"),
                ("memory/memory.limit_in_bytes", "4096\n"),
            ]
        };
        let memberships = "6:memory:/docker/abc\n5:cpuset:/\n4:cpu,cpuacct:/docker/abc";
        assert_eq!(read_limits(&files("150000\n"), memberships), (Some(1.5), Some(4096)));
        assert_eq!(read_limits(&files("-1\n"), memberships).0, None);
    }
}
