//! When a draining connection stops reading, and whether it then ends in FIN or in a reset.
//!
//! 1. Input is served until the peer is silent between requests. The connection then ends in FIN.
//! 2. A peer that keeps sending is served for [`DRAIN_GRACE`], then for the bytes that have arrived by then, and
//!    then to the end of that request. If any later input is discarded, the connection ends in a reset.
//! 3. In both cases the close waits for the connection's output guards, which `Connection` counts.

use std::time::Duration;

use super::event::SocketStatus;
use crate::clock::Time;

/// How long a drain serves new requests, and how long it waits for a silent peer that has had no reply.
pub const DRAIN_GRACE: Duration = Duration::from_millis(500);

/// How long a peer must be silent after a reply to count as between requests.
pub(super) const SILENCE_PERIOD: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum DrainStage {
    /// The drain has not started, for example while requests on other connections may need this one.
    Requested,
    /// All input is served until this time.
    Serving(Time),
    /// The grace period has expired, and this many bytes to serve are still in the socket receive buffer.
    Receiving(usize),
    /// This many bytes to serve have been received and not consumed.
    Consuming(usize),
    /// Reading has stopped. The peer has neither sent more nor been silent for long enough.
    AwaitingSilence,
    /// Reading has stopped, and no input has been lost.
    Complete,
    /// Reading has stopped, and input has been discarded.
    Truncated,
}

pub(super) struct Drain {
    pub stage: DrainStage,
    /// When input last arrived, as of the last deadline.
    last_input: Time,
    /// Whether `Handler::on_drained` has been called or is suppressed.
    pub is_notified: bool,
}

impl Drain {
    pub fn new() -> Self {
        Self { stage: DrainStage::Requested, last_input: Time::ZERO, is_notified: false }
    }

    /// The drain of a connection whose peer has sent EOF.
    pub fn at_eof() -> Self {
        Self { stage: DrainStage::Complete, is_notified: true, ..Self::new() }
    }

    /// Whether `stage` is final.
    pub fn has_outcome(&self) -> bool {
        matches!(self.stage, DrainStage::Complete | DrainStage::Truncated)
    }

    /// Whether the peer kept sending for the whole of [`DRAIN_GRACE`], and has not been silent since.
    pub fn is_past_grace(&self) -> bool {
        matches!(self.stage, DrainStage::Receiving(_) | DrainStage::Consuming(_))
    }

    /// `silence` is how long the peer must be silent to complete the drain, or `Duration::MAX` during a request.
    pub fn deadline(&self, silence: Duration) -> Time {
        match self.stage {
            DrainStage::Requested => Time::ZERO,
            DrainStage::Serving(until) => until.min(self.last_input + silence),
            DrainStage::Complete | DrainStage::Truncated => Time::NEVER,
            _ => self.last_input + silence,
        }
    }

    /// `grace` is how long new requests are served.
    pub fn on_deadline(&mut self, now: Time, status: SocketStatus, silence: Duration, grace: Duration) {
        let SocketStatus { unread, last_input, .. } = status;
        self.last_input = if unread > 0 { now } else { last_input };
        if self.stage == DrainStage::Requested {
            self.stage = DrainStage::Serving(now + grace);
        }
        match self.stage {
            _ if unread == 0 && last_input + silence <= now => self.stage = DrainStage::Complete,
            DrainStage::Serving(until) if until <= now => self.stage = DrainStage::Receiving(unread),
            _ => {}
        }
    }

    pub fn on_received(&mut self, byte_count: usize) {
        if let DrainStage::Receiving(remaining) = &mut self.stage {
            *remaining = remaining.saturating_sub(byte_count);
        }
    }

    pub fn on_consumed(&mut self, byte_count: usize) {
        if let DrainStage::Consuming(remaining) = &mut self.stage {
            *remaining = remaining.saturating_sub(byte_count);
        }
    }
}
