//! The states of a connection's life cycle.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ConnRole {
    Accepted,
    Dialled,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum SetupStage {
    Connecting,
    Handshaking,
    Established,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum ConnPhase {
    Open,
    /// Input is discarded. Pending replies may still be written.
    Finishing,
    /// Writes are rejected. The send queue is being flushed.
    Closing,
    /// The kernel has accepted every byte, and only `on_close` remains. The socket stays open until the peer has
    /// acknowledged them and stopped sending, because closing with unread input sends a reset.
    Lingering,
    Closed,
}

/// The stage of the loop's shutdown.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum LoopShutdownStage {
    #[default]
    NotStarted,
    /// Accepted connections drain. Their requests may still need the dialled ones.
    DrainingAccepted,
    DrainingAll,
}

/// The latest one-time callback that the handler has received.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum NotifiedStage {
    None,
    Open,
    Shutdown,
    Close,
}

/// What a guard delays.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum GuardKind {
    /// Reading.
    Pause,
    /// The end of a drain and of a `finish`.
    Reply,
    /// The end of a drain only, since `finish` is how a program stops a stream that never ends.
    Stream,
}
