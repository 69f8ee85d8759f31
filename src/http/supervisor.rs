//! Decides, after each poll of hyper, whether a connection has reached a limit or should close.

use std::time::{Duration, Instant};

use super::http1::Position;
use super::limits::{DeadlineCheck, HttpLimits, Stopwatch, body_timeout_error, make_timeout_error};
use super::responses::Responses;
use super::service::BoxError;
use super::transport::{Protocol, Transport};
use crate::CloseReason;
use crate::asynchronous::StreamStatus;
use crate::extension::DRAIN_GRACE;

/// A close looks like a half-close, so after the client's FIN a request fails if it writes nothing for this long.
const HALF_CLOSE_TIMEOUT: Duration = Duration::from_secs(2);

/// hyper's buffers are kept between the HTTP/1 requests of a client whose next request comes within this period.
const REUSE_PERIOD: Duration = Duration::from_secs(1);

pub(super) enum SupervisorAction {
    /// Wait for an event, or until this time.
    Wait(Option<Instant>),
    /// The transport has an error for hyper.
    WakeHyper,
    /// Send GOAWAY: hyper finishes the HTTP/2 streams in progress, and accepts no more.
    GoAway,
    /// End hyper's HTTP/1 connection, which is between two requests, and keep the stream.
    ReleaseHyper,
    End(CloseMode),
}

pub(super) enum CloseMode {
    /// Every response is complete.
    Finished,
    /// The client caused the error. Its responses are complete, so it gets them and then FIN.
    ClientError(BoxError),
    /// A response is missing or truncated. The client gets the queued bytes, and then a reset.
    Failed(BoxError),
    /// The connection has closed already.
    Closed(CloseReason),
}

/// The phase of a connection's current request.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum RequestPhase {
    #[default]
    Idle,
    Head,
    /// The body of an HTTP/1 request.
    Body,
    Responding,
}

#[derive(Default)]
struct Stopwatches {
    head: Stopwatch,
    idle: Stopwatch,
    /// Since the last read, the last write, and either.
    read: Stopwatch,
    write: Stopwatch,
    inactivity: Stopwatch,
    /// Since the connection became quiescent, with hyper's buffers kept or after GOAWAY.
    quiescent: Stopwatch,
}

pub(super) struct Supervisor {
    stopwatches: Stopwatches,
    /// When the connection opened, or hyper's was last released.
    idle_since: Instant,
    next_check: Option<Instant>,
    phase: RequestPhase,
    has_had_request: bool,
    /// Whether the last request came within `REUSE_PERIOD` of the one before.
    is_reused: bool,
    has_sent_goaway: bool,
    has_body_timed_out: bool,
}

impl Supervisor {
    pub fn new(now: Instant) -> Self {
        Self {
            stopwatches: Stopwatches::default(),
            idle_since: now,
            next_check: None,
            phase: RequestPhase::Idle,
            has_had_request: false,
            is_reused: false,
            has_sent_goaway: false,
            has_body_timed_out: false,
        }
    }

    pub fn is_idle(&self) -> bool {
        self.phase == RequestPhase::Idle
    }

    /// The error for a connection that hyper ended normally after a body timeout.
    pub fn get_client_error(&self, limits: &HttpLimits) -> Option<BoxError> {
        self.has_body_timed_out.then(|| body_timeout_error(limits.body).into())
    }

    pub fn on_hyper_started(&mut self, now: Instant) {
        self.stopwatches.quiescent.restart();
        self.is_reused = self.has_had_request && now - self.idle_since < REUSE_PERIOD;
    }

    pub fn check(
        &mut self,
        now: Instant,
        limits: &HttpLimits,
        status: &StreamStatus,
        transport: &mut Transport,
        responses: &Responses,
    ) -> SupervisorAction {
        self.record_activity(transport, responses);
        // This is a system call, so it is made only when something may be due.
        let is_due = self.next_check.is_some_and(|next| next <= now) || status.is_stopping || status.has_eof;
        let conn = is_due.then(|| transport.stream.conn_id());
        let (has_unread, has_unsent_output) = conn
            .and_then(|conn| conn.with(|conn| (conn.unread_len() > 0, !conn.is_flushed())))
            .unwrap_or_default();
        if has_unsent_output {
            // The client is still receiving, which `write_timeout` limits.
            let Stopwatches { idle, write, inactivity, .. } = &mut self.stopwatches;
            [idle, write, inactivity].into_iter().for_each(Stopwatch::restart);
        }
        let mut check = DeadlineCheck::new(now, has_unread && transport.is_awaiting_input);
        let has_input = has_unread || (status.has_input && (status.has_eof || status.is_stopping));
        let has_output = !transport.is_flushed || responses.has_queued_frames.get();
        let is_quiescent = self.is_idle()
            && transport.is_awaiting_input
            && !transport.is_releasing
            && !has_input
            && !has_output;

        let action = self
            .check_inactivity(&mut check, limits, status, transport)
            .or_else(|| self.check_input(&mut check, limits, transport, responses))
            .or_else(|| self.check_quiescent(&mut check, status, transport, is_quiescent));
        // An action skips the remaining checks, so the next one is due at once.
        self.next_check = if action.is_some() { Some(now) } else { check.next() };
        match action {
            Some(SupervisorAction::GoAway) => self.has_sent_goaway = true,
            Some(SupervisorAction::ReleaseHyper) => (self.idle_since, self.next_check) = (now, None),
            _ => {}
        }
        action.unwrap_or(SupervisorAction::Wait(self.next_check))
    }

    fn record_activity(&mut self, transport: &mut Transport, responses: &Responses) {
        self.phase = match transport.protocol {
            Protocol::Http1(Position::BetweenRequests | Position::Head(_) | Position::AfterHead)
            | Protocol::Http2
                if responses.is_any_in_progress() =>
            {
                RequestPhase::Responding
            }
            Protocol::Http1(Position::Head(_) | Position::AfterHead) | Protocol::Unknown(1..) => {
                RequestPhase::Head
            }
            Protocol::Http1(Position::BetweenRequests) | Protocol::Http2 => RequestPhase::Idle,
            Protocol::Unknown(0) | Protocol::Upgraded => RequestPhase::Idle,
            Protocol::Http1(_) => RequestPhase::Body,
        };
        let (events, stopwatches) = (std::mem::take(&mut transport.events), &mut self.stopwatches);
        self.has_had_request |= events.has_request;
        for (stopwatch, has_progress) in [
            (&mut stopwatches.head, events.has_request),
            (&mut stopwatches.idle, events.has_request),
            (&mut stopwatches.quiescent, events.has_request),
            (&mut stopwatches.read, events.has_read),
            (&mut stopwatches.write, events.has_written),
            (&mut stopwatches.inactivity, events.has_read || events.has_written),
        ] {
            if has_progress {
                stopwatch.restart();
            }
        }
    }

    /// Closes a connection that has nothing in progress.
    fn close_idle(&self, transport: &Transport) -> SupervisorAction {
        match transport.protocol {
            Protocol::Http2 => SupervisorAction::GoAway,
            // hyper finishes its output first, and the next check ends the connection.
            Protocol::Http1(_) if transport.has_hyper && !transport.is_releasing => {
                SupervisorAction::ReleaseHyper
            }
            _ => SupervisorAction::End(CloseMode::Finished),
        }
    }

    /// The limits on a connection that sends nothing. While a write waits, `write_timeout` applies instead.
    fn check_inactivity(
        &mut self,
        check: &mut DeadlineCheck,
        limits: &HttpLimits,
        status: &StreamStatus,
        transport: &Transport,
    ) -> Option<SupervisorAction> {
        let ([_, write_period, all_period], is_idle) = (limits.idle_periods, self.is_idle());
        let is_timed = transport.is_flushed && !(is_idle && self.has_sent_goaway);
        let is_half_closed = status.has_eof && !is_idle && HALF_CLOSE_TIMEOUT < all_period;
        let inactivity_timeout = if is_half_closed { HALF_CLOSE_TIMEOUT } else { all_period };
        let is_inactive = check.has_timed_out(&mut self.stopwatches.write, is_timed, write_period)
            || check.has_timed_out(&mut self.stopwatches.inactivity, is_timed, inactivity_timeout);
        is_inactive.then(|| match (is_idle, is_half_closed) {
            (true, _) => self.close_idle(transport),
            (false, true) => SupervisorAction::End(CloseMode::Failed(
                make_timeout_error(format!(
                    "the service wrote nothing for {HALF_CLOSE_TIMEOUT:?} after the client's EOF"
                ))
                .into(),
            )),
            (false, false) => {
                let message = format!(
                    "nothing was written within the period of Options::idle ({:?})",
                    write_period.min(all_period)
                );
                SupervisorAction::End(CloseMode::Failed(make_timeout_error(message).into()))
            }
        })
    }

    /// The limits on a client that sends nothing. They run only while hyper is reading.
    fn check_input(
        &mut self,
        check: &mut DeadlineCheck,
        limits: &HttpLimits,
        transport: &mut Transport,
        responses: &Responses,
    ) -> Option<SupervisorAction> {
        let awaited = transport.is_awaiting_input.then_some(self.phase);
        let is_new = awaited == Some(RequestPhase::Idle) && !self.has_had_request;
        // An HTTP/2 client may connect ahead of its first request, so that is no error.
        let awaits_head =
            awaited == Some(RequestPhase::Head) || (is_new && transport.protocol != Protocol::Http2);
        let awaits_body = awaited == Some(RequestPhase::Body);
        let read_limit = if awaits_body { limits.body } else { limits.idle_periods[0] };
        let stopwatches = &mut self.stopwatches;
        let has_read_timed_out =
            check.has_timed_out(&mut stopwatches.read, awaits_head || awaits_body, read_limit);
        if has_read_timed_out && awaits_body {
            // Only the body fails, so a service that is not waiting for it can still answer.
            transport.read_error = Some(body_timeout_error(limits.body));
            self.has_body_timed_out = true;
            stopwatches.read.restart();
            return Some(SupervisorAction::WakeHyper);
        }
        if has_read_timed_out || check.has_timed_out(&mut stopwatches.head, awaits_head, limits.head) {
            let close_mode =
                if responses.is_any_in_progress() { CloseMode::Failed } else { CloseMode::ClientError };
            let limit = if has_read_timed_out { read_limit } else { limits.head };
            let message = format!("request headers not received within header_read_timeout ({limit:?})");
            return Some(SupervisorAction::End(close_mode(make_timeout_error(message).into())));
        }
        let is_idle = awaited == Some(RequestPhase::Idle)
            && !awaits_head
            && transport.is_flushed
            && !self.has_sent_goaway;
        let idle_limit = if is_new { limits.idle.min(limits.head) } else { limits.idle };
        check.has_timed_out(&mut stopwatches.idle, is_idle, idle_limit).then(|| self.close_idle(transport))
    }

    /// Ends a connection that has no work in progress, and frees an idle one's buffers.
    fn check_quiescent(
        &mut self,
        check: &mut DeadlineCheck,
        status: &StreamStatus,
        transport: &Transport,
        is_quiescent: bool,
    ) -> Option<SupervisorAction> {
        let is_http2 = transport.protocol == Protocol::Http2;
        if is_quiescent && status.has_eof {
            return Some(SupervisorAction::End(CloseMode::Finished));
        }
        if self.has_sent_goaway {
            // hyper waits without a limit for the client to answer its GOAWAY.
            return check
                .has_elapsed(&mut self.stopwatches.quiescent, is_quiescent, DRAIN_GRACE)
                .then_some(SupervisorAction::End(CloseMode::Finished));
        }
        if status.is_stopping && (is_http2 || is_quiescent) {
            // As in a drain, a new client has time for its first request. An HTTP/1 response in progress closes
            // the connection by its `Connection` header.
            let may_close = self.has_had_request
                || check.has_elapsed(&mut Stopwatch::started_at(self.idle_since), true, DRAIN_GRACE);
            return may_close.then(|| self.close_idle(transport));
        }
        if !(is_quiescent && transport.has_hyper && matches!(transport.protocol, Protocol::Http1(_))) {
            return None;
        }
        let is_kept = self.is_reused && !transport.has_large_input;
        (!is_kept || check.has_elapsed(&mut self.stopwatches.quiescent, true, REUSE_PERIOD))
            .then_some(SupervisorAction::ReleaseHyper)
    }
}
