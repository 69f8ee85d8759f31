//! The settings of sockets and connections, and their defaults.

use std::any::TypeId;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use socket2::Socket;

use super::layer::{Layer, LayerError, LayerFactory};
use super::reason::CloseReason;
use crate::error::Error;
use crate::panic::catch_and_log_panic;

const KIB: usize = 1024;
const MIB: usize = 1024 * KIB;

pub(crate) type SocketHook = dyn Fn(&Socket) -> io::Result<()> + Send + Sync;

type MakeLayer = dyn Fn() -> Result<Box<dyn Layer>, LayerError> + Send + Sync;

/// The direction that had no activity.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum IdleKind {
    /// Nothing was received.
    Read,
    /// No write completed.
    Write,
    /// Neither happened.
    All,
}

impl IdleKind {
    pub(super) const VARIANTS: [Self; 3] = [Self::Read, Self::Write, Self::All];
}

/// An idle event. It repeats every period until there is activity, and closes nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Idle {
    /// The direction that had no activity.
    pub kind: IdleKind,
    /// Whether this is the first such event since the last activity.
    pub first: bool,
}

/// Settings for a listener and its connections, or for one dialled connection.
///
/// ```
/// use std::time::Duration;
/// use ringloop::{IdleKind, Options};
///
/// let options = Options::new().max_connections(10_000).idle(IdleKind::Read, Duration::from_secs(60));
/// ```
#[derive(Clone)]
#[must_use]
pub struct Options {
    pub(super) low_water: usize,
    pub(crate) high_water: usize,
    pub(crate) pause_above: Option<usize>,
    pub(crate) max_output: usize,
    pub(super) max_input: usize,
    pub(crate) idle: [Option<Duration>; 3],
    pub(super) progress_is_activity: bool,
    pub(super) write_timeout: Option<Duration>,
    pub(crate) close_timeout: Duration,
    pub(crate) connect_timeout: Duration,
    pub(crate) max_connections: Option<usize>,
    pub(crate) backlog: Option<u32>,
    pub(crate) reuse_port: bool,
    /// The layer factories from the socket up, each with the `TypeId` of its layer.
    layers: Vec<(TypeId, Arc<MakeLayer>)>,
    pub(super) handshake_timeout: Duration,
    pub(super) frame_timeout: Duration,
    pub(crate) nodelay: bool,
    pub(crate) socket_hook: Option<Arc<SocketHook>>,
    pub(crate) is_task_owned: bool,
    pub(super) allows_truncation: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            low_water: 32 * KIB,
            high_water: 64 * KIB,
            pause_above: None,
            max_output: 256 * MIB,
            max_input: 16 * MIB,
            idle: [None; 3],
            progress_is_activity: false,
            write_timeout: None,
            close_timeout: Duration::from_secs(30),
            connect_timeout: Duration::from_secs(30),
            max_connections: None,
            backlog: None,
            reuse_port: false,
            layers: Vec::new(),
            handshake_timeout: Duration::from_secs(10),
            frame_timeout: Duration::from_secs(30),
            nodelay: true,
            socket_hook: None,
            is_task_owned: false,
            allows_truncation: false,
        }
    }
}

impl Options {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// A connection becomes unwritable when its send queue exceeds `high` bytes, and writable again when the queue
    /// is below `low` or empty. The defaults are 32 KiB and 64 KiB.
    pub fn water_marks(self, low: usize, high: usize) -> Self {
        Self { low_water: low, high_water: high, ..self }
    }

    /// Pauses reads when the connection's own send queue exceeds `bytes`, until it is below half of that.
    /// `usize::MAX` disables the pause.
    ///
    /// By default an accepted connection pauses while it is not writable, and a dialled or linked
    /// one does not pause for its own send queue at all.
    pub fn pause_above(self, bytes: usize) -> Self {
        Self { pause_above: Some(bytes), ..self }
    }

    /// Aborts a connection whose send queue would exceed `bytes`, not counting its largest write. The default is
    /// 256 MiB.
    pub fn max_output(self, bytes: usize) -> Self {
        Self { max_output: bytes, ..self }
    }

    /// Closes a connection whose handler leaves more than `bytes` unconsumed. The default is 16 MiB.
    pub fn max_input(self, bytes: usize) -> Self {
        Self { max_input: bytes, ..self }
    }

    /// Calls [`Handler::on_idle`](crate::Handler::on_idle) after each `period` without activity of that `kind`.
    /// Zero, the default, disables it; any other value is raised to at least 1 ms. Unread input counts as activity.
    /// After the first `Read` or `All` event, further ones are suppressed while the peer is receiving output that
    /// was queued at that time, since a ping would be queued behind it.
    pub fn idle(mut self, kind: IdleKind, period: Duration) -> Self {
        self.idle[kind as usize] = (!period.is_zero()).then(|| period.max(Duration::from_millis(1)));
        self
    }

    /// Counts any progress of a large write as activity. By default only its completion counts.
    pub fn progress_is_activity(self, counts: bool) -> Self {
        Self { progress_is_activity: counts, ..self }
    }

    /// Aborts a connection whose peer accepts no bytes of the send queue, or after a close of the socket send
    /// buffer, for `limit`. Zero, the default, disables it. This timeout and the close timeout can expire up to an
    /// eighth late.
    pub fn write_timeout(self, limit: Duration) -> Self {
        Self { write_timeout: (!limit.is_zero()).then_some(limit), ..self }
    }

    /// How long a closing connection waits for its peer, measured from the last send progress. It is then reset if
    /// its send queue is not empty. Otherwise the kernel continues to deliver the socket send buffer. The default
    /// is 30 s; zero is no limit.
    pub fn close_timeout(self, limit: Duration) -> Self {
        Self { close_timeout: zero_as_unlimited(limit), ..self }
    }

    /// How long a connect may take, name resolution included. The default is 30 s; zero is no limit.
    pub fn connect_timeout(self, limit: Duration) -> Self {
        Self { connect_timeout: zero_as_unlimited(limit), ..self }
    }

    /// Leaves further clients in the listen backlog while `count` are connected. By default only the limit on open
    /// files applies.
    pub fn max_connections(self, count: usize) -> Self {
        Self { max_connections: Some(count), ..self }
    }

    /// The length of the listen backlog. The default is the system's `somaxconn`.
    pub fn backlog(self, clients: u32) -> Self {
        Self { backlog: Some(clients), ..self }
    }

    /// Sets `SO_REUSEPORT`, so that other processes can share the port. Each loop then has its own
    /// listener, and the kernel distributes the connections.
    pub fn reuse_port(self, reuse: bool) -> Self {
        Self { reuse_port: reuse, ..self }
    }

    /// Sets `TCP_NODELAY`, which is on by default.
    pub fn nodelay(self, nodelay: bool) -> Self {
        Self { nodelay, ..self }
    }

    /// Sets any other socket option, just before the socket is bound or connected. Accepted TCP
    /// sockets inherit their listener's options. `hook` runs after keepalive has been turned on, so it
    /// can change that too.
    pub fn configure_socket(self, hook: impl Fn(&Socket) -> io::Result<()> + Send + Sync + 'static) -> Self {
        Self { socket_hook: Some(Arc::new(hook)), ..self }
    }

    /// Gives each connection a [`Layer`] from `factory`, above those that were set before. The first
    /// is next to the socket.
    pub fn layer<F: LayerFactory + Send + Sync + 'static>(mut self, factory: F) -> Self {
        self.layers.push((TypeId::of::<F::Layer>(), Arc::new(move || Ok(Box::new(factory.make()?)))));
        self
    }

    /// How long the handshakes of a connection's layers may take together. The default is 10 s; zero
    /// is no limit.
    pub fn handshake_timeout(self, limit: Duration) -> Self {
        Self { handshake_timeout: zero_as_unlimited(limit), ..self }
    }

    /// How long a peer may send nothing in the middle of a layer's frame or message. The default is
    /// 30 s; zero is no limit.
    pub fn frame_timeout(self, limit: Duration) -> Self {
        Self { frame_timeout: zero_as_unlimited(limit), ..self }
    }

    /// Treats EOF without a layer's close message, such as TLS's `close_notify`, as a normal EOF. Use it for a
    /// protocol that never delimits a message by EOF. It is off by default.
    pub fn allow_truncation(self, allows: bool) -> Self {
        Self { allows_truncation: allows, ..self }
    }

    /// Declares that the handler only forwards events to a task that reads and writes, as for an async stream. It
    /// cannot be changed on an open connection.
    ///
    /// The connection then never counts as idle at a shutdown's deadline, does not pause for its own send queue by
    /// default, reports an error even while paused, and discards input for only 1 s after a close.
    pub fn task_owned(self) -> Self {
        Self { is_task_owned: true, ..self }
    }

    /// The period that [`idle`](Self::idle) has set for `kind`.
    pub fn idle_period(&self, kind: IdleKind) -> Option<Duration> {
        self.idle[kind as usize]
    }

    /// The limit that [`write_timeout`](Self::write_timeout) has set.
    pub fn get_write_timeout(&self) -> Option<Duration> {
        self.write_timeout
    }

    /// Replaces an earlier layer of the same type, if there is one, with the topmost layer.
    #[allow(dead_code, reason = "only optional extensions call it")]
    pub(crate) fn replace_earlier_layer(mut self) -> Self {
        let top = self.layers.last().map(|&(layer_type, _)| layer_type);
        let first = self.layers.iter().position(|&(layer_type, _)| Some(layer_type) == top);
        if let Some(earlier) = first.filter(|first| first + 1 < self.layers.len()) {
            self.layers.swap_remove(earlier);
        }
        self
    }

    /// Creates the layers of a new connection. This runs user code.
    pub(crate) fn make_layers(&self) -> Result<Vec<Box<dyn Layer>>, CloseReason> {
        let layers = catch_and_log_panic("making a layer", || {
            self.layers.iter().map(|(_, make)| make()).collect::<Result<_, _>>()
        });
        layers.ok_or(CloseReason::Panic)?.map_err(CloseReason::from_error)
    }

    pub(crate) fn validate(self) -> Result<Arc<Self>, Error> {
        let Self { low_water: low, high_water: high, .. } = self;
        if low > high {
            return Err(Error::invalid(format_args!(
                "the low-water mark {low} is above the high-water mark {high}"
            )));
        }
        if self.max_connections == Some(0) {
            return Err(Error::invalid("max_connections is 0, so no client could ever connect"));
        }
        Ok(Arc::new(self))
    }

    /// Validates these options as a replacement for `current`, and copies the settings that cannot change from
    /// `current`.
    pub(crate) fn validate_update(self, current: &Self, is_connecting: bool) -> Result<Arc<Self>, Error> {
        let differences = |other: &Self| {
            [
                ("max_connections", self.max_connections != other.max_connections),
                ("backlog", self.backlog != other.backlog),
                ("reuse_port", self.reuse_port != other.reuse_port),
                ("connect_timeout", is_connecting && self.connect_timeout != other.connect_timeout),
                ("TLS or another layer", !self.layer_factories().eq(other.layer_factories())),
            ]
        };
        let mut settings = differences(current).into_iter().zip(differences(&Self::default()));
        if let Some(((name, _), _)) = settings.find(|&((_, is_new), (_, is_set))| is_new && is_set) {
            return Err(Error::invalid(format_args!(
                "{name} cannot be set on an existing connection; pass it to listen_with or connect_with"
            )));
        }
        let Self { max_connections, backlog, reuse_port, connect_timeout, is_task_owned, .. } = *current;
        Self {
            max_connections,
            backlog,
            reuse_port,
            connect_timeout,
            is_task_owned,
            layers: current.layers.clone(),
            ..self
        }
        .validate()
    }

    fn layer_factories(&self) -> impl Iterator<Item = *const ()> {
        self.layers.iter().map(|(_, make)| Arc::as_ptr(make).cast())
    }

    pub(crate) fn to_connection_options(&self) -> Self {
        Self { max_connections: None, backlog: None, reuse_port: false, is_task_owned: false, ..self.clone() }
    }

    /// The send queue length up to which a connection is writable and does not pause.
    #[inline]
    pub(super) fn min_pause_threshold(&self) -> usize {
        self.high_water.min(self.pause_above.unwrap_or(usize::MAX))
    }

    pub(super) fn has_idle_period(&self) -> bool {
        self.idle.iter().any(Option::is_some)
    }
}

fn zero_as_unlimited(limit: Duration) -> Duration {
    if limit.is_zero() { Duration::MAX } else { limit }
}

impl fmt::Debug for Options {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Options")
            .field("water_marks", &(self.low_water, self.high_water))
            .field("pause_above", &self.pause_above)
            .field("max_output", &self.max_output)
            .field("max_input", &self.max_input)
            .field("max_connections", &self.max_connections)
            .finish_non_exhaustive()
    }
}
