//! Checks the kernel features and resource limits that affect an event loop, and suggests fixes.
//!
//! This is the report that `ringloop doctor` prints. A server can log it when it starts:
//!
//! ```
//! let report = ringloop::doctor::Report::gather()?;
//! println!("running on {}", report.backend);
//! for check in &report.checks {
//!     if let Some(fix) = &check.fix {
//!         println!("{} is {}: {fix}", check.name, check.value);
//!     }
//! }
//! # Ok::<(), ringloop::Error>(())
//! ```

use std::str::FromStr;
use std::{env, fmt};

use rustix::process::{Resource, getrlimit};

use crate::limits::{self, read_trimmed};
use crate::{Backend, Error, EventLoopGroup, KernelFeature, Wait};

/// Enough for 10,000 connections.
const MIN_OPEN_FILES: u64 = 10_240;

/// The usual default, which is enough for the rings of any group.
const MIN_MEMLOCK_KIB: u64 = 8 << 10;

const MIN_LISTEN_BACKLOG: u64 = 1024;

/// The backend that this process gets by default, and the limits that affect a server.
///
/// It prints as a few lines of text. With the cargo feature `cli` it implements `serde::Serialize`.
#[derive(Clone, Debug)]
#[cfg_attr(feature = "cli", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Report {
    /// The kernel release. It is informational: a probe selects the backend, never the version.
    pub kernel: String,
    /// [`Backend::IoUring`] or [`Backend::Epoll`].
    #[cfg_attr(feature = "cli", serde(serialize_with = "serialize::backend"))]
    pub backend: Backend,
    /// Why io_uring was not selected, and the usual fix.
    pub fallback_reason: Option<String>,
    /// The kernel features that the backend uses if they are available.
    #[cfg_attr(feature = "cli", serde(serialize_with = "serialize::features"))]
    pub features: Vec<KernelFeature>,
    /// The limits and settings that were checked.
    pub checks: Vec<Check>,
    /// The io_uring probe ran and failed.
    #[cfg_attr(feature = "cli", serde(skip))]
    ring_failed: bool,
}

/// One limit or setting.
#[derive(Clone, Debug)]
#[cfg_attr(feature = "cli", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Check {
    /// The name of the limit or setting.
    pub name: &'static str,
    /// Its current value.
    pub value: String,
    /// The suggested fix, if the value is a problem.
    pub fix: Option<String>,
}

impl Report {
    /// Probes io_uring as a loop would, unless `RINGLOOP_BACKEND` is `epoll`, and reads this process's
    /// limits.
    ///
    /// # Errors
    /// Fails if no backend can start at all, as when the process is out of descriptors.
    pub fn gather() -> Result<Self, Error> {
        // Skip the probe if epoll is forced: a seccomp filter may kill the process on an io_uring call.
        let is_epoll_forced =
            env::var("RINGLOOP_BACKEND").is_ok_and(|text| matches!(text.parse(), Ok(Backend::Epoll)));
        let backend = if is_epoll_forced { Backend::Epoll } else { Backend::Auto };
        let group = EventLoopGroup::builder().loops(1).backend(backend).wait(Wait::Sleep).build()?;
        let selected = group.backend();
        let ring_failed = !is_epoll_forced && selected.kind() == Backend::Epoll;
        let fallback_reason = if is_epoll_forced {
            Some("RINGLOOP_BACKEND is epoll, so io_uring was not tried".to_owned())
        } else {
            selected.fallback_reason().map(Error::to_string)
        };
        Ok(Self {
            kernel: rustix::system::uname().release().to_string_lossy().into_owned(),
            backend: selected.kind(),
            fallback_reason,
            features: selected.features().to_vec(),
            checks: vec![
                check_open_files(),
                check_memlock(),
                check_listen_backlog(),
                check_io_uring_disabled(ring_failed),
                check_seccomp(ring_failed),
                check_cpu_quota(),
                check_env_var::<Backend>("RINGLOOP_BACKEND"),
                check_env_var::<Wait>("RINGLOOP_WAIT"),
            ],
            ring_failed,
        })
    }

    /// Names what should be fixed: `io_uring` if that was tried and does not work, and each check that
    /// has a fix.
    pub fn problems(&self) -> Vec<&'static str> {
        let failed = self.checks.iter().filter(|check| check.fix.is_some()).map(|check| check.name);
        self.ring_failed.then_some("io_uring").into_iter().chain(failed).collect()
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let reason =
            self.fallback_reason.as_deref().unwrap_or("a trial ring passed a byte between two sockets");
        writeln!(f, "Backend: {} on Linux {}\n  {reason}", self.backend, self.kernel)?;
        if !self.features.is_empty() {
            writeln!(f, "\nKernel features")?;
        }
        for feature in &self.features {
            writeln!(f, "  {:<4} {}", if feature.enabled { "on" } else { "off" }, feature.name)?;
        }
        writeln!(f, "\nLimits and settings")?;
        for Check { name, value, fix } in &self.checks {
            writeln!(f, "  {:<4} {name:<18} {value}", if fix.is_some() { "FIX" } else { "ok" })?;
            if let Some(fix) = fix {
                writeln!(f, "       {fix}")?;
            }
        }
        Ok(())
    }
}

impl Check {
    fn new(name: &'static str, value: impl fmt::Display) -> Self {
        Self { name, value: value.to_string(), fix: None }
    }

    fn fix_if(self, is_problem: bool, fix: &str) -> Self {
        Self { fix: is_problem.then(|| fix.to_owned()), ..self }
    }
}

fn check_open_files() -> Check {
    let limit = getrlimit(Resource::Nofile);
    let [soft, hard] = [limit.current, limit.maximum].map(|limit| format_limit(limit, ""));
    Check::new("open files", format_args!("{soft} (hard limit {hard})")).fix_if(
        limit.current.is_some_and(|limit| limit < MIN_OPEN_FILES),
        "each connection takes one; raise it with ulimit -n, LimitNOFILE= or docker --ulimit nofile=",
    )
}

fn check_memlock() -> Check {
    let kib = getrlimit(Resource::Memlock).current.map(|bytes| bytes >> 10);
    Check::new("memlock", format_limit(kib, " KiB")).fix_if(
        kib.is_some_and(|kib| kib < MIN_MEMLOCK_KIB),
        "some kernels count rings against it; raise it with ulimit -l 8192 or LimitMEMLOCK=8M",
    )
}

fn check_listen_backlog() -> Check {
    let limit = read_trimmed("/proc/sys/net/core/somaxconn");
    let is_small =
        limit.as_ref().is_some_and(|limit| limit.parse().is_ok_and(|limit: u64| limit < MIN_LISTEN_BACKLOG));
    Check::new("listen backlog", limit.as_deref().unwrap_or("unknown"))
        .fix_if(is_small, "bursts of connections will be delayed; run sysctl -w net.core.somaxconn=4096")
}

fn check_io_uring_disabled(ring_failed: bool) -> Check {
    let (value, is_restricted) = match read_trimmed("/proc/sys/kernel/io_uring_disabled").as_deref() {
        None => ("no such setting in this kernel", false),
        Some("0") => ("0 (everyone may use it)", false),
        Some("1") => ("1 (only kernel.io_uring_group and administrators may use it)", true),
        Some(_) => ("2 (no one may use it)", true),
    };
    Check::new("io_uring_disabled", value)
        .fix_if(is_restricted && ring_failed, "run sysctl -w kernel.io_uring_disabled=0")
}

fn check_seccomp(ring_failed: bool) -> Check {
    let status = read_trimmed("/proc/thread-self/status").unwrap_or_default();
    let (value, has_filter) =
        match status.lines().find_map(|line| line.strip_prefix("Seccomp:")).map(str::trim) {
            None => ("unknown", false),
            Some("0") => ("no filter", false),
            Some(_) => ("a filter is installed", true),
        };
    Check::new("seccomp", value).fix_if(
        has_filter && ring_failed && cfg!(feature = "io-uring"),
        "allow io_uring_setup, io_uring_enter and io_uring_register in the profile; Docker's default blocks them",
    )
}

fn check_cpu_quota() -> Check {
    let Some(cores) = limits::cpu_quota() else {
        return Check::new("CPU quota", "none");
    };
    // A group has a loop for each whole core of the quota, and at least one.
    Check::new("CPU quota", format_args!("{cores:.2} cores")).fix_if(
        cores < 1.0,
        "a busy loop will be paused for part of each period; allow a whole core, or set RINGLOOP_WAIT=sleep",
    )
}

fn check_env_var<T: FromStr<Err = Error> + fmt::Display>(name: &'static str) -> Check {
    let text = env::var_os(name).unwrap_or_default().to_string_lossy().into_owned();
    match text.parse::<T>() {
        _ if text.trim().is_empty() => Check::new(name, "unset"),
        Ok(choice) => Check::new(name, format_args!("{choice}, which programs get unless they choose")),
        Err(error) => {
            Check::new(name, format_args!("{text:?}")).fix_if(true, &format!("unset or correct it: {error}"))
        }
    }
}

fn format_limit(limit: Option<u64>, unit: &str) -> String {
    limit.map_or_else(|| "unlimited".to_owned(), |limit| format!("{limit}{unit}"))
}

#[cfg(feature = "cli")]
mod serialize {
    use serde::Serializer;

    use crate::{Backend, KernelFeature};

    pub fn backend<S: Serializer>(backend: &Backend, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(backend)
    }

    pub fn features<S: Serializer>(features: &[KernelFeature], serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(features.iter().map(|feature| (feature.name, feature.enabled)))
    }
}
