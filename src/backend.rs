//! Selects the backend for a set of loops. This is the only module that depends on both backends.

use std::fmt;
use std::str::FromStr;

use crate::error::{Error, parse_choice};
use crate::fallback::Epoll;
use crate::selector::{Context, Selector};

/// The kernel interface that a loop uses for I/O.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, strum::Display)]
#[strum(serialize_all = "snake_case")]
pub enum Backend {
    /// io_uring if a run-time probe succeeds, and epoll otherwise.
    #[default]
    Auto,
    /// io_uring. Building fails, with the reason, if it is unavailable.
    IoUring,
    /// epoll, without making any io_uring call.
    Epoll,
}

impl FromStr for Backend {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        parse_choice(text, &[Self::Auto, Self::IoUring, Self::Epoll])
    }
}

/// A kernel feature that the running backend uses if it is available.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct KernelFeature {
    /// The feature's name.
    pub name: &'static str,
    /// Whether this kernel has it.
    pub enabled: bool,
}

/// Which backend runs and, after a fallback, why.
///
/// It prints as `io_uring`, `epoll` or `epoll (the reason)`, and compares equal to its [`Backend`].
#[derive(Debug)]
pub struct BackendInfo {
    kind: Backend,
    fallback_reason: Option<Error>,
    features: Vec<KernelFeature>,
}

impl BackendInfo {
    /// For a test loop, which uses neither backend.
    pub(crate) fn simulated() -> Self {
        Self { kind: Backend::Auto, fallback_reason: None, features: Vec::new() }
    }

    /// [`Backend::IoUring`] or [`Backend::Epoll`]. A test loop uses neither, and returns [`Backend::Auto`].
    pub fn kind(&self) -> Backend {
        self.kind
    }

    /// Why [`Backend::Auto`] fell back to epoll.
    pub fn fallback_reason(&self) -> Option<&Error> {
        self.fallback_reason.as_ref()
    }

    /// The io_uring features in use. Empty on epoll, which needs nothing optional.
    pub fn features(&self) -> &[KernelFeature] {
        &self.features
    }
}

impl fmt::Display for BackendInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.fallback_reason {
            None => self.kind.fmt(f),
            Some(reason) => write!(f, "{} ({reason})", self.kind),
        }
    }
}

impl PartialEq<Backend> for &BackendInfo {
    fn eq(&self, backend: &Backend) -> bool {
        self.kind == *backend
    }
}

type BackendSelectors = (BackendInfo, Vec<Box<dyn Selector + Send>>);

/// Creates one selector per context, all on the same backend. Each ring has `ring_buffers` small buffers.
pub(crate) fn choose(
    requested: Backend,
    ring_buffers: u16,
    contexts: &[Context],
) -> Result<BackendSelectors, Error> {
    if !ring_buffers.is_power_of_two() || !(2..=4096).contains(&ring_buffers) {
        return Err(Error::invalid(format!(
            "ring_buffers ({ring_buffers}) must be a power of two from 2 to 4096"
        )));
    }
    match requested {
        Backend::IoUring => build_rings(ring_buffers, contexts),
        Backend::Epoll => build_epolls(contexts, None),
        Backend::Auto => build_rings(ring_buffers, contexts).or_else(|reason| {
            log::info!("falling back to epoll: {reason}");
            build_epolls(contexts, Some(reason))
        }),
    }
}

fn build_epolls(contexts: &[Context], fallback_reason: Option<Error>) -> Result<BackendSelectors, Error> {
    let selectors = contexts.iter().map(|context| match Epoll::new(context.clone()) {
        Ok(epoll) => Ok(Box::new(epoll) as _),
        Err(error) => Err(Error::io("set up epoll", error)),
    });
    let info = BackendInfo { kind: Backend::Epoll, fallback_reason, features: Vec::new() };
    Ok((info, selectors.collect::<Result<_, _>>()?))
}

#[cfg(feature = "io-uring")]
fn build_rings(ring_buffers: u16, contexts: &[Context]) -> Result<BackendSelectors, Error> {
    let (features, rings) = crate::ring::build(ring_buffers, contexts)?;
    let features = features.into_iter().map(|(name, enabled)| KernelFeature { name, enabled }).collect();
    let info = BackendInfo { kind: Backend::IoUring, fallback_reason: None, features };
    Ok((info, rings.into_iter().map(|ring| Box::new(ring) as _).collect()))
}

#[cfg(not(feature = "io-uring"))]
fn build_rings(_: u16, _: &[Context]) -> Result<BackendSelectors, Error> {
    let message = "io_uring is unavailable: it is compiled out; enable ringloop's cargo feature `io-uring`";
    Err(Error::new(crate::error::ErrorKind::BackendUnavailable, message))
}
