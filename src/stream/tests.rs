//! Tests of `Connection` without a loop. The harness simulates the socket, the clock and the handler.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use arrayvec::ArrayVec;

use super::*;
use crate::clock::Time;

const SECOND: Duration = Duration::from_secs(1);

struct Harness {
    conn: Connection,
    buffers: Buffers,
    now: Time,
    status: SocketStatus,
    /// The actions requested since the last `was_requested`.
    actions: Actions,
}

impl Harness {
    fn new(options: Options) -> Self {
        let conn = Connection::new(ConnRole::Accepted, Arc::new(options), LoopShutdownStage::NotStarted);
        let mut harness = Self {
            conn,
            buffers: Buffers::default(),
            now: Time::ZERO,
            status: SocketStatus::default(),
            actions: Actions::empty(),
        };
        harness.conn.on_connected(&mut harness.buffers);
        assert_eq!(harness.dispatch_events(), "open");
        harness
    }

    fn apply_actions(&mut self) {
        loop {
            let actions = self.conn.poll_actions(&mut self.buffers);
            self.actions |= actions;
            if !actions.contains(Actions::CHECK_DELIVERY) {
                self.conn.next_deadline(self.now);
                return;
            }
            self.conn.on_socket_status(self.now, self.status, &mut self.buffers);
        }
    }

    fn was_requested(&mut self, action: Actions) -> bool {
        self.apply_actions();
        std::mem::replace(&mut self.actions, Actions::empty()).contains(action)
    }

    /// Dispatches the pending events and returns their names. Buffered input is consumed completely.
    fn dispatch_events(&mut self) -> String {
        let mut names = Vec::new();
        self.apply_actions();
        while let Some(event) = self.conn.poll_event(&mut self.buffers) {
            names.push(match event {
                ConnEvent::Open => "open".into(),
                ConnEvent::Data(input) => {
                    let length = input.bytes.len();
                    self.conn.on_consumed(
                        length,
                        &[],
                        Some(input),
                        SearchProgress::default(),
                        &mut self.buffers,
                    );
                    format!("data({length})")
                }
                ConnEvent::Eof(_) => "eof".into(),
                ConnEvent::Writability(writable) => format!("writable({writable})"),
                ConnEvent::Idle(idle) => format!("idle({})", idle.first),
                ConnEvent::Close(reason) => format!("close({})", reason.name()),
                ConnEvent::Free => break,
                ConnEvent::Message(..) | ConnEvent::Flushed(_) | ConnEvent::Shutdown | ConnEvent::Finish => {
                    "other".into()
                }
                ConnEvent::Drained => "drained".into(),
            });
            self.apply_actions();
        }
        self.conn.on_dispatched();
        self.apply_actions();
        names.join(" ")
    }

    /// Receives `length` bytes. If they are delivered directly, the handler consumes `consumed`.
    fn receive(&mut self, length: usize, consumed: usize) {
        let data = vec![0; length];
        if let RecvOutcome::Deliver = self.conn.on_received(&data, &mut self.buffers) {
            self.conn.on_consumed(consumed, &data, None, SearchProgress::default(), &mut self.buffers);
        }
        self.apply_actions();
    }

    fn write(&mut self, length: usize) {
        assert!(self.conn.admit_write(length, &mut self.buffers));
        self.conn.write(&mut self.buffers, |output, _| output.push_copy(&vec![0; length]));
        self.apply_actions();
    }

    /// Simulates a flush in which the socket accepts up to `capacity` bytes.
    fn flush(&mut self, capacity: usize) {
        self.conn.on_writable();
        let offered = self.conn.poll_transmit(&[], &mut ArrayVec::<_, SLICES_PER_SEND>::new());
        self.conn.on_sent(offered, offered.min(capacity), 0, &mut self.buffers);
        self.conn.on_dequeued();
        self.conn.on_flush();
        self.apply_actions();
    }

    fn advance(&mut self, time: Duration) {
        let end = self.now + time;
        while self.conn.next_deadline(self.now) <= end {
            self.now = self.now.max(self.conn.next_deadline(self.now));
            self.conn.on_timeout(self.now, self.status, &mut self.buffers);
            self.apply_actions();
        }
        self.now = end;
    }
}

#[test]
fn fin_follows_the_send_queue_and_the_socket_stays_open_until_it_is_acknowledged() {
    let mut harness = Harness::new(Options::new());
    harness.conn.on_eof(&mut harness.buffers);
    harness.write(100);
    harness.conn.close();
    harness.flush(99);
    assert!(!harness.was_requested(Actions::SEND_FIN));
    harness.status.unacknowledged = 100;
    harness.flush(1);
    assert!(harness.was_requested(Actions::SEND_FIN));
    assert_eq!((harness.dispatch_events().as_str(), harness.conn.is_closed()), ("close(local)", false));
    harness.status.unacknowledged = 0;
    harness.advance(SECOND);
    assert!(harness.conn.is_closed() && !harness.conn.needs_reset());
}

#[test]
fn a_failure_overrides_a_close_that_has_not_been_flushed() {
    let mut harness = Harness::new(Options::new());
    harness.write(100);
    harness.conn.close();
    harness.conn.fail(CloseReason::Panic);
    harness.flush(100);
    assert_eq!(
        (harness.dispatch_events().as_str(), harness.buffers.counters.undelivered_bytes.get()),
        ("close(panic)", 0)
    );
    assert!(harness.conn.needs_reset() && !harness.was_requested(Actions::SEND_FIN));
}

#[test]
fn high_water_mark_pauses_reads_and_receiving_stops_only_when_bytes_arrive() {
    let mut harness = Harness::new(Options::new().water_marks(10, 20));
    harness.write(21);
    assert!(harness.conn.is_paused() && !harness.was_requested(Actions::STOP_RECV));
    harness.receive(5, 5);
    assert!(harness.was_requested(Actions::STOP_RECV));
    harness.flush(11);
    assert_eq!(harness.dispatch_events(), "writable(false)");
    harness.flush(1);
    assert!(
        !harness.was_requested(Actions::START_RECV),
        "buffered input must be delivered before receiving restarts"
    );
    assert_eq!(harness.dispatch_events(), "data(5) writable(true)");
    assert!(harness.was_requested(Actions::START_RECV));
}

#[test]
fn input_is_delivered_before_an_error_and_eof_after_econnreset_is_not_reported() {
    for (errno, end) in [(libc::EPIPE, "data(5) eof close(io)"), (libc::ECONNRESET, "data(5) close(io)")] {
        let mut harness = Harness::new(Options::new());
        harness.conn.set_paused(PauseReasons::HANDLER, true);
        harness.conn.on_error(io::Error::from_raw_os_error(errno), &mut harness.buffers);
        harness.receive(5, 5);
        harness.conn.on_eof(&mut harness.buffers);
        assert_eq!(harness.dispatch_events(), "");
        harness.conn.set_paused(PauseReasons::HANDLER, false);
        assert_eq!(harness.dispatch_events(), end);
    }
}

#[test]
fn unread_input_postpones_an_idle_event() {
    let mut harness = Harness::new(Options::new().idle(IdleKind::Read, SECOND));
    harness.status.unread = 1;
    harness.advance(SECOND);
    assert_eq!(harness.dispatch_events(), "");
    harness.status.unread = 0;
    harness.advance(SECOND);
    assert_eq!(harness.dispatch_events(), "idle(true)");
}

#[test]
fn acknowledgements_restart_the_write_timeout() {
    let mut harness = Harness::new(Options::new().write_timeout(8 * SECOND));
    harness.status.unacknowledged = 100;
    harness.write(10);
    harness.flush(0);
    harness.advance(7 * SECOND);
    harness.status.unacknowledged = 99;
    harness.advance(8 * SECOND);
    assert_eq!(harness.dispatch_events(), "");
    harness.advance(SECOND);
    assert_eq!(harness.dispatch_events(), "close(write_timeout)");
}

#[test]
fn a_drain_waits_for_the_rest_of_a_request_its_reply_and_its_writer() {
    let mut harness = Harness::new(Options::new().water_marks(0, 10));
    harness.receive(5, 0);
    harness.conn.drain();
    harness.advance(SECOND);
    assert_eq!((harness.dispatch_events().as_str(), harness.conn.is_open()), ("", true));
    harness.conn.add_guard(GuardKind::Reply);
    harness.receive(5, 0);
    assert_eq!(harness.dispatch_events(), "data(10)");
    harness.write(11);
    harness.advance(SECOND);
    harness.conn.remove_guard(GuardKind::Reply);
    assert_eq!(harness.dispatch_events(), "writable(false) drained");
    assert!(!harness.conn.is_open() && harness.conn.accepts_writes());
    harness.flush(11);
    assert_eq!(
        (harness.dispatch_events().as_str(), harness.conn.accepts_writes()),
        ("writable(true)", false)
    );
}
