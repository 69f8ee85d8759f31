//! A connection's state. Each submodule implements one group of its methods.

mod actions;
mod closing;
mod events;
mod files_and_relays;
mod layers;
mod memory;
mod queries;
mod receiving;
mod sending;
mod timeouts;

use std::sync::Arc;

use super::drain::Drain;
use super::inbound::Addresses;
use super::layers::Layers;
use super::lifecycle::{ConnPhase, ConnRole, LoopShutdownStage, NotifiedStage, SetupStage};
use super::memory_usage::MemoryUsage;
use super::options::Options;
use super::reason::CloseReason;
use super::recv::{PauseReasons, RecvState};
use super::send::SendState;
use super::timeouts::{Activity, Timeouts};

/// The maximum send queue length up to which [`Connection::try_merge`] appends.
pub(crate) const MERGE_LIMIT: usize = 64 * 1024;

/// Rarely used state. It is boxed, so that an idle connection stays small.
#[derive(Default)]
struct ColdConnState {
    timeouts: Timeouts,
    drain: Option<Drain>,
    /// If `None`, the close reason is [`Connection::orderly_reason`].
    reason: Option<CloseReason>,
    /// Indexed by `GuardKind`.
    guard_counts: [usize; 3],
    is_finish_event_requested: bool,
    /// The number of bytes in the send queue that broadcasts wrote.
    broadcast_len: usize,
    /// Completed flushes that have not been reported in an `ConnEvent::Flushed`.
    completed_flushes: usize,
    addresses: Option<Box<Addresses>>,
    external_memory: MemoryUsage,
    /// See [`Connection::transferred_bytes`].
    transferred_bytes: u64,
}

impl ColdConnState {
    fn is_only_for_handshake(&self) -> bool {
        matches!(
            self,
            Self {
                timeouts,
                drain: None,
                reason: None,
                guard_counts: [0, 0, 0],
                is_finish_event_requested: false,
                broadcast_len: 0,
                completed_flushes: 0,
                addresses: None,
                external_memory: MemoryUsage { input: 0, output: 0 },
                transferred_bytes: _,
            } if timeouts.is_only_for_handshake()
        )
    }
}

/// The sans-I/O state machine of one connection.
///
/// The `on_*` methods report socket and timer events, and the other methods are user operations. After any of them,
/// call [`poll_actions`](Self::poll_actions) and perform the returned actions.
///
/// 1. `phase` and `shutdown` only advance. So do `setup` and `notified`, except when a layer is added or the
///    handler is replaced.
/// 2. From `Closing` on no write is accepted, and from `Lingering` on the send queue is empty.
/// 3. Only an `Open` connection buffers input.
/// 4. A connection that has dropped output, or whose handler has failed, ends in a reset.
/// 5. After a socket error, the input received before it is delivered before the error is reported.
/// 6. Automatic closes start only in `poll_event`, and so never during a callback.
pub(crate) struct Connection {
    options: Arc<Options>,
    recv: RecvState,
    send: SendState,
    layers: Option<Box<Layers>>,
    cold_state: Option<Box<ColdConnState>>,
    role: ConnRole,
    setup: SetupStage,
    phase: ConnPhase,
    shutdown: LoopShutdownStage,
    notified: NotifiedStage,
    is_linked: bool,
    /// `notify_flushed` has been called since the connection was last fully flushed.
    is_flushed_event_requested: bool,
    /// [`Actions::DISPATCH`](super::Actions::DISPATCH) has been requested.
    is_queued: bool,
}

impl Connection {
    /// A connection that has no socket until [`on_connected`](Self::on_connected).
    pub fn new(role: ConnRole, options: Arc<Options>, shutdown: LoopShutdownStage) -> Self {
        Self {
            options,
            recv: RecvState::default(),
            send: SendState::default(),
            layers: None,
            cold_state: None,
            role,
            setup: SetupStage::Connecting,
            phase: ConnPhase::Open,
            shutdown,
            notified: NotifiedStage::None,
            is_linked: false,
            is_flushed_event_requested: false,
            is_queued: false,
        }
    }

    fn cold_state_mut(&mut self) -> &mut ColdConnState {
        self.cold_state.get_or_insert_default()
    }

    #[inline]
    fn record_activity(&mut self, activity: Activity) {
        if let Some(cold_state) = &mut self.cold_state
            && (cold_state.timeouts.is_running() || cold_state.drain.is_some())
        {
            cold_state.timeouts.record_activity(activity);
        }
    }

    /// Dropping the previous options may run user code, so the caller must hold a reference to them.
    pub fn set_options(&mut self, options: Arc<Options>) {
        self.options = options;
        self.restart_idle();
    }

    fn restart_idle(&mut self) {
        if self.notified >= NotifiedStage::Open
            && (self.cold_state.is_some() || self.options.has_idle_period())
        {
            self.cold_state.get_or_insert_default().timeouts.restart_idle(&self.options);
        }
    }

    /// A linked connection is one half of a relay. It pauses reads for the other half's send queue, not for its
    /// own.
    pub fn set_linked(&mut self, is_linked: bool) {
        self.is_linked = is_linked;
        if !is_linked {
            self.set_paused(PauseReasons::LINKED_CONN, false);
        }
        self.record_activity(Activity::OTHER);
    }
}
