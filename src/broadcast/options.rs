//! The limits of a broadcast, and their defaults.

/// What happens to a subscriber whose send queue would exceed [`BroadcastOptions::max_backlog`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum SlowPolicy {
    /// It is reset, with the reason [`SlowSubscriber`](crate::CloseReason::SlowSubscriber). A
    /// subscriber that is still connected has missed nothing.
    #[default]
    Disconnect,
    /// It misses the whole message, which is [counted](crate::Broadcast::dropped).
    DropMessages,
}

/// Settings for a [`Broadcast`](crate::Broadcast).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct BroadcastOptions {
    pub(super) slow_policy: SlowPolicy,
    pub(super) max_backlog: usize,
    pub(super) max_pending: usize,
}

impl Default for BroadcastOptions {
    fn default() -> Self {
        Self { slow_policy: SlowPolicy::default(), max_backlog: 8 * 1024 * 1024, max_pending: 1024 * 1024 }
    }
}

impl BroadcastOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// What to do with a slow subscriber. The default is to disconnect it.
    pub fn slow_policy(self, policy: SlowPolicy) -> Self {
        Self { slow_policy: policy, ..self }
    }

    /// A subscriber is slow when a message would take its send queue past `bytes`, not counting its largest
    /// write. The default is 8 MiB.
    pub fn max_backlog(self, bytes: usize) -> Self {
        Self { max_backlog: bytes, ..self }
    }

    /// The broadcast is full while `bytes` of messages have yet to be delivered by some loop. Each counts as
    /// its length plus one for each subscriber, and at least plus 128. The default is 1 MiB.
    ///
    /// It is also full while the pending messages of all broadcasts take an eighth of the
    /// [`buffer_budget`](crate::buffer_budget).
    pub fn max_pending(self, bytes: usize) -> Self {
        Self { max_pending: bytes.max(1), ..self }
    }
}
