//! The command-line names of the candidates.

use ringloop::{Backend, Wait};

/// ringloop on io_uring and on epoll.
pub type BackendPair = [&'static str; 2];

pub const DEFAULT: BackendPair = ["io_uring", "epoll"];
pub const SLEEPING: BackendPair = ["io_uring-sleep", "epoll-sleep"];
pub const SPINNING: BackendPair = ["io_uring-spin", "epoll-spin"];

pub const TOKIO: &str = "tokio";
pub const TOKIO_LEAN: &str = "tokio-lean";
pub const MONOIO: &str = "monoio";
pub const COMPIO: &str = "compio";
pub const RINGLINE: &str = "ringline";

pub const BASELINE_EPOLL: &str = "floor-epoll";
pub const BASELINE_EPOLL_SPIN: &str = "floor-epoll-spin";
pub const BASELINE_RING: &str = "floor-ring";
pub const BASELINE_RING_SPIN: &str = "floor-ring-spin";
pub const BASELINE_SPLICE: &str = "floor-splice";

/// A plain thread, for the experiments without sockets.
pub const BASELINE_SLEEP: &str = "floor-sleep";
pub const BASELINE_SPIN: &str = "floor-spin";

/// The backend and wait policy of `name`, if it is a ringloop candidate.
pub fn ringloop_settings(name: &str) -> Option<(Backend, Wait)> {
    let policies = [(DEFAULT, Wait::Adaptive), (SLEEPING, Wait::Sleep), (SPINNING, Wait::Spin)];
    policies.into_iter().find_map(|(pair, wait)| {
        let position = pair.iter().position(|member| *member == name)?;
        Some(([Backend::IoUring, Backend::Epoll][position], wait))
    })
}
