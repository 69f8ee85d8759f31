//! A connection's next deadline, and what happens when it expires.

use std::time::Duration;

use super::Connection;
use crate::clock::Time;
use crate::stream::buffers::Buffers;
use crate::stream::drain::{DRAIN_GRACE, SILENCE_PERIOD};
use crate::stream::event::SocketStatus;
use crate::stream::lifecycle::{ConnPhase, ConnRole, LoopShutdownStage, SetupStage};
use crate::stream::options::IdleKind;
use crate::stream::reason::CloseReason;
use crate::stream::recv::{ExchangeState, InputState, PauseReasons};
use crate::stream::send::FinState;
use crate::stream::timeouts::{Activity, WaitReason};

/// How many times per timeout the unacknowledged byte count of a stalled socket is polled.
const CHECKS_PER_TIMEOUT: u32 = 8;
/// The minimum and maximum polling interval for the last acknowledgement, for which the kernel has no event.
const ACK_POLL_INTERVALS: (Duration, Duration) = (Duration::from_millis(1), Duration::from_millis(250));
/// During a shutdown, input is discarded for at most this long after the peer has acknowledged everything.
const SHORT_LINGER: Duration = Duration::from_secs(1);
const RESUME_TIMEOUT: Duration = Duration::from_secs(1);

impl Connection {
    #[inline]
    pub(super) fn wait_reason(&self) -> WaitReason {
        let options = &*self.options;
        match self.phase {
            ConnPhase::Closed => WaitReason::None,
            ConnPhase::Lingering if !self.recv.has_socket_ended() && !self.needs_reset() => {
                WaitReason::Linger
            }
            ConnPhase::Lingering => WaitReason::Delivery,
            _ if self.setup == SetupStage::Handshaking => match (self.role, self.shutdown) {
                (ConnRole::Dialled, _) | (_, LoopShutdownStage::NotStarted) => WaitReason::Handshake,
                (ConnRole::Accepted, _) => WaitReason::ShutdownHandshake,
            },
            ConnPhase::Open
                if self.has_failed() && (self.is_paused() || self.recv.input_state() == InputState::Open) =>
            {
                WaitReason::Resume
            }
            _ if !self.send.is_stalled() && self.awaits_close_reply() => WaitReason::CloseReply,
            ConnPhase::Open if !self.send.is_stalled() => self.frame_wait_reason(),
            _ if !self.send.is_stalled() => WaitReason::None,
            // Idle timeouts need send progress to be polled too.
            ConnPhase::Open if options.write_timeout.is_some() || options.has_idle_period() => {
                WaitReason::Write
            }
            ConnPhase::Open => self.frame_wait_reason(),
            _ if options.write_timeout.is_some_and(|limit| limit < options.close_timeout) => {
                WaitReason::Write
            }
            _ => WaitReason::Close,
        }
    }

    #[inline]
    fn frame_wait_reason(&self) -> WaitReason {
        let has_partial_frame = self.layers.as_ref().is_some_and(|layers| layers.has_partial_input());
        if has_partial_frame && self.recv.pauses().is_empty() { WaitReason::Frame } else { WaitReason::None }
    }

    /// The timeout of `wait`, measured from the last progress.
    fn timeout_for(&self, wait: WaitReason) -> Duration {
        match wait {
            WaitReason::None => Duration::MAX,
            WaitReason::Handshake => self.options.handshake_timeout,
            WaitReason::ShutdownHandshake => DRAIN_GRACE,
            WaitReason::Frame => self.options.frame_timeout,
            WaitReason::Write => self.options.write_timeout.unwrap_or(Duration::MAX),
            // Input that was delivered and left unconsumed delays the error for at most `RESUME_TIMEOUT`.
            WaitReason::Resume
                if self.recv.input_state() != InputState::Open && !self.recv.has_pending_input() =>
            {
                RESUME_TIMEOUT
            }
            WaitReason::Close | WaitReason::Resume => self.options.close_timeout,
            WaitReason::CloseReply | WaitReason::Linger | WaitReason::Delivery => {
                self.options.close_timeout.min(self.timeout_for(WaitReason::Write))
            }
        }
    }

    #[inline]
    pub(super) fn has_ack_sample(&self, wait: WaitReason) -> bool {
        self.cold_state.as_ref().is_some_and(|cold_state| cold_state.timeouts.has_ack_sample(wait))
    }

    /// Returns when to call [`on_timeout`](Self::on_timeout). Activity since the last call is timestamped with
    /// `now`.
    pub fn next_deadline(&mut self, now: Time) -> Time {
        let wait = self.wait_reason();
        if wait == WaitReason::None
            && self.cold_state.take_if(|cold_state| cold_state.is_only_for_handshake()).is_some()
        {
            return Time::NEVER;
        }
        self.cold_state_mut().timeouts.update(now, wait);
        let limit = self.timeout_for(wait);
        let Some(cold_state) = &self.cold_state else { return Time::NEVER };
        let timeouts = &cold_state.timeouts;
        let (shortest, longest) = ACK_POLL_INTERVALS;
        let longest = if self.shutdown == LoopShutdownStage::NotStarted { longest } else { SILENCE_PERIOD };
        let next_check = match wait {
            WaitReason::None
            | WaitReason::Handshake
            | WaitReason::ShutdownHandshake
            | WaitReason::Frame
            | WaitReason::Resume => Time::NEVER,
            WaitReason::Delivery => timeouts.next_check(shortest, longest),
            WaitReason::Linger if self.shutdown != LoopShutdownStage::NotStarted => {
                timeouts.next_check(shortest, longest)
            }
            WaitReason::Linger if self.options.is_task_owned => timeouts.next_check(longest, longest),
            WaitReason::Write | WaitReason::Close | WaitReason::CloseReply | WaitReason::Linger => {
                let interval = shortest.max(limit / CHECKS_PER_TIMEOUT);
                timeouts.next_check(interval, interval)
            }
        };
        let mut deadline = next_check.min(timeouts.last_progress() + limit).min(self.drain_deadline());
        if self.is_open() {
            deadline = IdleKind::VARIANTS
                .map(|kind| timeouts.idle_deadline(kind, &self.options))
                .into_iter()
                .fold(deadline, Time::min);
        }
        deadline
    }

    fn drain_deadline(&self) -> Time {
        let Some(drain) = self.cold_state.as_ref().and_then(|cold_state| cold_state.drain.as_ref()) else {
            return Time::NEVER;
        };
        let may_start = match (self.phase, self.role) {
            (ConnPhase::Finishing, _) => true,
            // A relay starts to drain only after the upstream's EOF has been forwarded to the client.
            (ConnPhase::Open, role) if self.is_linked => {
                role == ConnRole::Accepted && self.send.fin() == FinState::Sent
            }
            (ConnPhase::Open, ConnRole::Dialled) if self.shutdown == LoopShutdownStage::DrainingAccepted => {
                false
            }
            (phase, _) => phase == ConnPhase::Open && self.is_established(),
        };
        if may_start { drain.deadline(self.silence_period()) } else { Time::NEVER }
    }

    /// How long the peer must be silent for a drain to stop reading.
    fn silence_period(&self) -> Duration {
        let is_answered = self.recv.exchange() == ExchangeState::Answered && !self.recv.has_min_input_len();
        if self.is_open() && self.has_request() {
            Duration::MAX
        } else if (is_answered || self.role == ConnRole::Dialled) && !self.is_linked {
            SILENCE_PERIOD
        } else {
            DRAIN_GRACE
        }
    }

    /// Handles expired deadlines. Call [`next_deadline`](Self::next_deadline) with the same `now` first.
    pub fn on_timeout(&mut self, now: Time, status: SocketStatus, buffers: &mut Buffers) {
        let wait = self.wait_reason();
        let is_overdue = now - self.cold_state_mut().timeouts.last_progress() >= self.timeout_for(wait);
        match wait {
            WaitReason::Write
            | WaitReason::Close
            | WaitReason::CloseReply
            | WaitReason::Linger
            | WaitReason::Delivery => self.on_socket_status(now, status, buffers),
            _ if !is_overdue => {}
            WaitReason::None => {}
            // `unread > 0`: restart the timeout, since the delay is local.
            WaitReason::Handshake | WaitReason::ShutdownHandshake | WaitReason::Frame
                if status.unread > 0 =>
            {
                self.record_activity(Activity::PROGRESS)
            }
            WaitReason::Resume if status.unread > 0 && !self.is_paused() => {
                self.record_activity(Activity::PROGRESS)
            }
            WaitReason::Handshake => self.abort(CloseReason::HandshakeTimeout, buffers),
            WaitReason::ShutdownHandshake => self.abort(CloseReason::Shutdown, buffers),
            WaitReason::Frame => self.fail(CloseReason::FrameTimeout),
            WaitReason::Resume => self.abort(CloseReason::CloseTimeout, buffers),
        }
        if self.is_open() {
            for kind in IdleKind::VARIANTS {
                self.check_idle(kind, now, status);
            }
        }
        if self.drain_deadline() <= now {
            let silence = self.silence_period();
            let grace = match (self.is_linked, self.has_closing_handshake()) {
                (true, _) => Duration::MAX,
                // No grace period is needed, since the closing handshake tells the peer which requests were
                // processed.
                (false, true) => Duration::ZERO,
                (false, false) => DRAIN_GRACE,
            };
            if let Some(drain) = self.drain_mut() {
                drain.on_deadline(now, status, silence, grace);
            }
        }
    }

    fn check_idle(&mut self, kind: IdleKind, now: Time, status: SocketStatus) {
        let has_queued_output = self.send_queue_len() > 0;
        let Some(cold_state) = &mut self.cold_state else { return };
        let timeouts = &mut cold_state.timeouts;
        let pauses = self.recv.pauses() - PauseReasons::HANDLER;
        if now < timeouts.idle_deadline(kind, &self.options) {
            return;
        }
        if kind != IdleKind::Write {
            if status.unread > 0
                || self.recv.has_pending_input()
                || !(pauses - PauseReasons::SEND_QUEUE).is_empty()
            {
                timeouts.postpone_idle(kind, now);
            } else if pauses == PauseReasons::SEND_QUEUE {
                // While reads are paused for backpressure, measure the period from the last send progress.
                timeouts.postpone_idle(kind, timeouts.last_progress());
            }
        }
        if timeouts.idle_deadline(kind, &self.options) <= now {
            timeouts.expire_idle(kind, now, status.unacknowledged, has_queued_output);
        }
    }

    /// Handles the result of [`Actions::CHECK_DELIVERY`](crate::stream::Actions::CHECK_DELIVERY), and each deadline
    /// of a wait for the peer to read.
    pub fn on_socket_status(&mut self, now: Time, status: SocketStatus, buffers: &mut Buffers) {
        let wait = self.wait_reason();
        let is_shutting_down = self.shutdown != LoopShutdownStage::NotStarted;
        // A shutdown does not wait for the acknowledgement of FIN, which counts as one byte.
        let is_delivered = status.unacknowledged <= usize::from(is_shutting_down && !self.needs_reset());
        if wait == WaitReason::Delivery && is_delivered {
            return self.stop_lingering(status, buffers);
        }
        let has_short_linger = is_shutting_down || self.options.is_task_owned;
        let cold_state = self.cold_state_mut();
        cold_state.timeouts.update(now, wait);
        cold_state.timeouts.on_unacknowledged(now, status.unacknowledged);
        let elapsed = now - cold_state.timeouts.last_progress();
        let is_silent = status.unread == 0 && now - status.last_input >= SILENCE_PERIOD;
        let has_lingered = (has_short_linger && elapsed >= SHORT_LINGER) || (is_shutting_down && is_silent);
        let is_write_timeout = elapsed >= self.timeout_for(WaitReason::Write) && status.unacknowledged > 1;
        match wait {
            WaitReason::Linger if is_delivered && has_lingered => self.stop_lingering(status, buffers),
            _ if elapsed < self.timeout_for(wait) => {}
            WaitReason::Write => self.abort(CloseReason::WriteTimeout, buffers),
            WaitReason::Close => self.abort(CloseReason::CloseTimeout, buffers),
            WaitReason::CloseReply if is_write_timeout => self.abort(CloseReason::WriteTimeout, buffers),
            WaitReason::CloseReply => self.skip_close_reply(),
            _ => {
                if is_write_timeout {
                    self.send.suppress_fin();
                }
                self.stop_lingering(status, buffers);
            }
        }
    }
}
