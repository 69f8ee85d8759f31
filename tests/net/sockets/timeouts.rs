//! Idle events, `write_timeout`, `close_timeout`, and connection timers.
//!
//! Machine load can only delay a timer, so these tests assert only lower bounds on elapsed time.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::rc::Rc;
use std::time::{Duration, Instant};

use ringloop::IdleKind::{self, All};
use ringloop::testing::TestLoop;
use ringloop::{ErrorKind, Status};

use super::manual_loop::*;

const PERIOD: Duration = Duration::from_millis(40);
const IDLE_KINDS: [IdleKind; 3] = [IdleKind::Read, IdleKind::Write, All];

fn make_idle_options(kinds: &[IdleKind]) -> Options {
    kinds.iter().fold(Options::new(), |options, &kind| options.idle(kind, PERIOD))
}

/// Reads `length` bytes in 64 KiB chunks, sleeping for `gap` before each.
fn read_slowly(mut client: &TcpStream, length: usize, gap: Duration) -> Vec<u8> {
    let mut received = vec![0; length];
    for chunk in received.chunks_mut(64 * KIB) {
        std::thread::sleep(gap);
        client.read_exact(chunk).unwrap();
    }
    received
}

/// Waits for an idle event of each kind, runs `activity`, and returns the kinds whose next event has `first`
/// set again.
fn find_restarted_kinds(
    manual: &ManualLoop,
    recorder: &RecordingHandler,
    activity: impl FnOnce(),
) -> Vec<IdleKind> {
    IDLE_KINDS.into_iter().for_each(|kind| manual.run_until_event(recorder, IdleTimeout(kind, true)));
    activity();
    let repeats = IDLE_KINDS.map(|kind| recorder.count(IdleTimeout(kind, false)));
    manual.run_until("every kind has repeated", || {
        IDLE_KINDS
            .into_iter()
            .zip(repeats)
            .all(|(kind, before)| recorder.count(IdleTimeout(kind, false)) > before)
    });
    IDLE_KINDS.into_iter().filter(|&kind| recorder.count(IdleTimeout(kind, true)) > 1).collect()
}

on_both_backends!(
    fn an_idle_event_repeats_each_period_flags_the_first_and_closes_nothing(backend: Backend) {
        for kind in IDLE_KINDS {
            let manual = ManualLoop::new(backend);
            let recorder = RecordingHandler::echo();
            let start_time = Instant::now();
            let client = manual.accept(make_idle_options(&[kind]), &recorder);
            manual.run_until("three idle events are recorded", || recorder.events().len() >= 4);
            assert!(start_time.elapsed() >= 3 * PERIOD);
            assert_eq!(
                recorder.events()[..4],
                [Open, IdleTimeout(kind, true), IdleTimeout(kind, false), IdleTimeout(kind, false)]
            );
            manual.with_peer(|| assert_echoes(&client, b"still open"));
        }
    }

    fn reading_restarts_the_read_and_all_periods_only(backend: Backend) {
        let manual = ManualLoop::new(backend);
        let recorder = RecordingHandler::new();
        let mut client = manual.accept(make_idle_options(&IDLE_KINDS), &recorder);
        let restarted = find_restarted_kinds(&manual, &recorder, || {
            client.write_all(b"x").unwrap();
            manual.run_until_event(&recorder, Data);
        });
        assert_eq!(restarted, [IdleKind::Read, All]);
    }

    fn writing_restarts_the_write_and_all_periods_only(backend: Backend) {
        let manual = ManualLoop::new(backend);
        let recorder = RecordingHandler::new();
        let _client = manual.accept(make_idle_options(&IDLE_KINDS), &recorder);
        let restarted = find_restarted_kinds(&manual, &recorder, || {
            recorder.id().write(b"x");
            recorder.with(|conn| conn.flush());
        });
        assert_eq!(restarted, [IdleKind::Write, All]);
    }

    fn a_partial_write_is_activity_only_with_progress_is_activity(backend: Backend) {
        for (progress_is_activity, expected) in [(false, vec![]), (true, vec![IdleKind::Write, All])] {
            let manual = ManualLoop::new(backend);
            let recorder = RecordingHandler::new();
            let options = make_idle_options(&IDLE_KINDS)
                .pause_above(usize::MAX)
                .progress_is_activity(progress_is_activity);
            let _client = manual.accept(with_small_send_buffer(options), &recorder);
            assert_eq!(
                find_restarted_kinds(&manual, &recorder, || _ = recorder.id().write(&vec![0; OVERFLOW_LEN])),
                expected
            );
        }
    }

    fn activity_postpones_the_idle_event_by_a_full_period(backend: Backend) {
        let manual = ManualLoop::new(backend);
        let recorder = RecordingHandler::new();
        let _client = manual.accept(make_idle_options(&[IdleKind::Write]), &recorder);
        manual.run_for(PERIOD / 2);
        let events = recorder.count(IdleTimeout(IdleKind::Write, true));
        let activity_time = Instant::now();
        recorder.id().write(b"x");
        recorder.with(|conn| conn.flush());
        manual.run_until("the next write-idle event is recorded", || {
            recorder.count(IdleTimeout(IdleKind::Write, true)) > events
        });
        assert!(activity_time.elapsed() >= PERIOD);
    }

    fn activity_sets_no_timer(backend: Backend) {
        let manual = ManualLoop::new(backend);
        let recorder = RecordingHandler::echo();
        let client = manual.accept(Options::new().idle(All, 10 * TEST_TIMEOUT), &recorder);
        manual.with_peer(|| (0..200).for_each(|_| assert_echoes(&client, b"x")));
        assert_eq!((manual.metrics().pending_timers, manual.metrics().timers_fired), (1, 0));
        drop(client);
        manual.run_until_closed(&recorder);
        manual.run_until_idle();
        assert_eq!(manual.metrics().pending_timers, 0);
    }

    fn an_idle_time_of_zero_disables_the_event_and_the_minimum_is_one_millisecond(backend: Backend) {
        let manual = ManualLoop::new(backend);
        let recorder = RecordingHandler::new();
        let _client = manual.accept(make_idle_options(&[All]).idle(All, Duration::ZERO), &recorder);
        manual.run_until_idle();
        assert_eq!(recorder.events(), [Open]);

        let start_time = Instant::now();
        recorder.with(|conn| conn.set_options(Options::new().idle(All, Duration::from_nanos(1)))).unwrap();
        manual.run_until("ten idle events are recorded", || recorder.count(IdleTimeout(All, false)) >= 9);
        assert!(start_time.elapsed() >= Duration::from_millis(10));
    }

    fn idle_events_stop_with_the_close(backend: Backend) {
        let manual = ManualLoop::new(backend);
        let recorder = RecordingHandler::new().on(IdleTimeout(IdleKind::Read, true), |conn| conn.close());
        let _client = manual.accept(make_idle_options(&IDLE_KINDS), &recorder);
        manual.run_until_closed(&recorder);
        manual.run_until_idle();
        assert_eq!(recorder.events(), [Open, IdleTimeout(IdleKind::Read, true), Closed("local")]);
    }

    fn a_peer_that_does_not_read_is_reset_after_write_timeout(backend: Backend) {
        let manual = ManualLoop::new(backend);
        let recorder = RecordingHandler::new();
        let start_time = Instant::now();
        let (client, _) = manual.accept_with_full_send_queue(Options::new().write_timeout(PERIOD), &recorder);
        assert_eq!(manual.run_until_closed(&recorder).name(), "write_timeout");
        assert!(start_time.elapsed() >= PERIOD);
        manual.with_peer(|| assert_is_reset(&client));
    }

    fn a_close_resets_a_peer_that_does_not_read_after_close_timeout(backend: Backend) {
        let manual = ManualLoop::new(backend);
        let recorder = RecordingHandler::new();
        let (client, _) = manual.accept_with_full_send_queue(Options::new().close_timeout(PERIOD), &recorder);
        manual.run_for(2 * PERIOD);
        let start_time = Instant::now();
        recorder.with(|conn| conn.close());
        assert_eq!(manual.run_until_closed(&recorder).name(), "close_timeout");
        assert!(start_time.elapsed() >= PERIOD);
        manual.with_peer(|| assert_is_reset(&client));
    }

    fn both_timeouts_count_from_the_last_progress(backend: Backend) {
        let manual = ManualLoop::new(backend);
        let recorder = RecordingHandler::new();
        let timeout = Duration::from_secs(1);
        let (client, data) = manual.accept_with_full_send_queue(
            Options::new().write_timeout(timeout).close_timeout(timeout),
            &recorder,
        );
        recorder.with(|conn| conn.close());
        assert!(manual.with_peer(|| read_slowly(&client, data.len(), timeout / 20)) == data);
        assert_eq!(manual.run_until_closed(&recorder).name(), "local");
    }

    fn the_slot_of_a_peer_that_never_closes_is_released_after_close_timeout(backend: Backend) {
        let manual = ManualLoop::new(backend);
        let recorder = RecordingHandler::new().on(Open, |conn| conn.close());
        let options = Options::new().max_connections(1).close_timeout(PERIOD);
        let server = manual.listen_with(ANY_PORT, options, move || recorder.clone()).unwrap();
        let start_time = Instant::now();
        let clients = [(); 2].map(|()| connect(server.local_addr()));
        assert_eq!(manual.with_peer(|| clients.each_ref().map(read_to_end)), [b"", b""]);
        assert!(start_time.elapsed() >= PERIOD);
    }

    fn connection_timers_fire_in_order_unless_cancelled(backend: Backend) {
        let manual = ManualLoop::new(backend);
        let recorder = RecordingHandler::new();
        let _client = manual.accept(Options::new(), &recorder);
        recorder.with(|conn| {
            let now = Instant::now();
            conn.schedule(now + PERIOD, |this: &mut RecordingHandler, conn| {
                this.record_marker("second");
                conn.close();
            });
            conn.schedule(now + PERIOD / 2, |this: &mut RecordingHandler, _| this.record_marker("first"));
            assert!(
                conn.schedule(now, |this: &mut RecordingHandler, _| this.record_marker("cancelled")).cancel()
            );
        });
        manual.run_until_closed(&recorder);
        assert_eq!(recorder.events(), [Open, Marker("first"), Marker("second"), Closed("local")]);
    }

    fn closing_a_connection_cancels_its_timers_and_drops_their_closures(backend: Backend) {
        let manual = ManualLoop::new(backend);
        let recorder = RecordingHandler::new();
        let token = Rc::new(());
        let client = manual.accept(Options::new(), &recorder);
        let captured = token.clone();
        let timers = recorder.with(|conn| {
            let tick = |this: &mut RecordingHandler, _: &mut ringloop::Conn<'_>| this.record_marker("tick");
            assert_eq!(
                conn.schedule_repeating(Duration::ZERO, tick).unwrap_err().kind(),
                ErrorKind::InvalidInput
            );
            let distant = conn.schedule(10 * TEST_TIMEOUT, move |_: &mut RecordingHandler, _| drop(captured));
            [distant, conn.schedule_repeating(Duration::from_millis(1), tick).unwrap()]
        });
        manual.run_until("the timer has fired three times", || recorder.count(Marker("tick")) >= 3);
        drop(client);
        manual.run_until_closed(&recorder);
        manual.run_until_idle();
        assert_eq!(recorder.events().last(), Some(&Closed("peer")));
        assert_eq!(timers.map(|timer| timer.status()), [Status::Cancelled; 2]);
        assert_eq!((Rc::strong_count(&token), manual.metrics().pending_timers), (1, 0));
    }

    fn a_timer_for_another_type_of_handler_panics_at_the_call(backend: Backend) {
        let manual = ManualLoop::new(backend);
        let recorder = RecordingHandler::new().on(Open, |conn| _ = conn.schedule(HOUR, |_: &mut Echo, _| {}));
        let client = manual.accept(Options::new(), &recorder);
        assert_eq!(manual.run_until_closed(&recorder).name(), "panic");
        manual.with_peer(|| assert_is_reset(&client));
    }
);

#[test]
fn no_idle_event_comes_after_the_close_or_with_a_time_of_zero() {
    let test = TestLoop::new();
    let disabled = RecordingHandler::new();
    let closing = RecordingHandler::new().on(IdleTimeout(IdleKind::Read, true), |conn| conn.close());
    let _peers = [
        (make_idle_options(&IDLE_KINDS), &closing),
        (make_idle_options(&[All]).idle(All, Duration::ZERO), &disabled),
    ]
    .map(|(options, recorder)| test.accept_with(options, recorder.clone()));
    test.advance(HOUR);
    assert_eq!(closing.events(), [Open, IdleTimeout(IdleKind::Read, true), Closed("local")]);
    assert_eq!(disabled.events(), [Open]);
}

#[test]
fn write_timeout_does_not_apply_to_an_empty_send_queue() {
    let test = TestLoop::new();
    let client = test.accept_with(Options::new().write_timeout(PERIOD), Echo);
    for _ in 0..2 {
        test.advance(HOUR);
        assert_eq!(client.ask("spared"), "spared");
    }
}
