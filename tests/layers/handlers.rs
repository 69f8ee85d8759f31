//! Wrapping, replacing and accessing handlers, and per-connection callbacks and guards.

use std::cell::RefCell;
use std::collections::HashSet;
use std::rc::Rc;
use std::sync::mpsc;
use std::time::Duration;

use ringloop::testing::{Peer, TestLoop};
use ringloop::{CloseReason, Conn, Framing, Handler, Options};

use crate::support::layers::*;
use crate::support::*;

const SECOND: Duration = Duration::from_secs(1);

/// Writes its name every second, and echoes input through a deferred reply.
struct TimerEcho(&'static str);

impl Handler for TimerEcho {
    fn on_open(&mut self, conn: &mut Conn<'_>) {
        conn.schedule_repeating(SECOND, |this: &mut Self, conn| _ = conn.write(this.0.as_bytes())).unwrap();
    }

    fn on_data(&mut self, conn: &mut Conn<'_>, data: &[u8]) -> usize {
        conn.defer(|_: &mut Self, conn, data: Vec<u8>| _ = conn.write(&data)).send(data.to_vec());
        data.len()
    }
}

struct CountingWrapper<H>(H, usize);

impl<H: Handler> Handler for CountingWrapper<H> {
    fn on_open(&mut self, conn: &mut Conn<'_>) {
        self.0.on_open(conn);
    }

    fn on_data(&mut self, conn: &mut Conn<'_>, data: &[u8]) -> usize {
        self.1 += data.len();
        self.0.on_data(conn, data)
    }

    fn inner_handler(&mut self) -> Option<&mut dyn Handler> {
        Some(&mut self.0)
    }
}

#[test]
fn timers_and_replies_reach_a_boxed_and_wrapped_handler() {
    let test = TestLoop::new();
    let inner: Box<dyn Handler + Send> = Box::new(TimerEcho("tick"));
    let peer = test.accept(Box::new(CountingWrapper(inner, 0)) as Box<dyn Handler>);
    test.advance(SECOND);
    assert_eq!(peer.ask("abc"), "tickabc");
    assert_eq!(peer.with_handler(|counting: &mut CountingWrapper<Box<dyn Handler + Send>>, _| counting.1), 3);
}

#[test]
fn nested_wrapper_without_inner_handler_panics_at_schedule() {
    struct OpaqueWrapper(TimerEcho);
    impl Handler for OpaqueWrapper {
        fn on_open(&mut self, conn: &mut Conn<'_>) {
            self.0.on_open(conn);
        }
    }
    let test = TestLoop::new().allow_panics();
    assert!(test.accept(CountingWrapper(OpaqueWrapper(TimerEcho("")), 0)).saw_reset());
    let message = &test.take_panics()[0];
    assert!(
        ["TimerEcho", "OpaqueWrapper", "inner_handler", file!()].iter().all(|part| message.contains(part)),
        "{message}"
    );
}

/// Echoes lines, and calls its closure for the line `switch`.
struct SwitchingHandler<F>(F);

impl<F: FnMut(&mut Conn<'_>) + 'static> Handler for SwitchingHandler<F> {
    fn on_open(&mut self, conn: &mut Conn<'_>) {
        conn.schedule(SECOND, |_: &mut Self, conn| conn.abort());
    }

    fn on_data(&mut self, conn: &mut Conn<'_>, data: &[u8]) -> usize {
        let mut lines = Framing::lines(100).frames(data);
        while let Some(line) = lines.next(conn) {
            if line == b"switch" { self.0(conn) } else { _ = conn.write(line) }
        }
        lines.consumed()
    }

    fn on_close(&mut self, _: &mut Conn<'_>, reason: CloseReason) {
        panic!("on_close({reason}) was called on a replaced handler");
    }
}

type SharedEventLog = Rc<RefCell<Vec<String>>>;

struct CallbackRecorder(SharedEventLog);

impl CallbackRecorder {
    fn record(&self, event: impl ToString) {
        self.0.borrow_mut().push(event.to_string());
    }
}

impl Handler for CallbackRecorder {
    fn on_open(&mut self, _: &mut Conn<'_>) {
        self.record("open");
    }

    fn on_data(&mut self, _: &mut Conn<'_>, data: &[u8]) -> usize {
        self.record(data.escape_ascii());
        data.len()
    }

    fn on_writability(&mut self, _: &mut Conn<'_>, writable: bool) {
        self.record(format_args!("writable {writable}"));
    }

    fn on_eof(&mut self, _: &mut Conn<'_>, _: &[u8]) {
        self.record("eof");
    }

    fn on_shutdown(&mut self, conn: &mut Conn<'_>) {
        self.record("shutdown");
        conn.close();
    }

    fn on_close(&mut self, _: &mut Conn<'_>, reason: CloseReason) {
        self.record(reason.name());
    }
}

#[test]
fn set_handler_passes_on_unconsumed_input_and_cancels_old_timers() {
    let test = TestLoop::new();
    let peer = test.accept(SwitchingHandler(|conn: &mut Conn<'_>| {
        conn.pause_reading();
        conn.need(1000);
        conn.set_handler(TimerEcho("tick"));
        conn.schedule(SECOND / 2, |this: &mut TimerEcho, _| this.0 = "tock");
    }));
    assert_eq!(peer.ask("a\nswitch\nswitch\n"), "aswitch\n");
    test.advance(SECOND);
    assert_eq!(peer.read(), "tock");
}

#[test]
fn new_handler_gets_on_open_after_the_handshake_or_only_on_close_if_it_fails() {
    let test = TestLoop::new();
    for (packet_type, expected) in [(b'H', &["open", "hello"][..]), (b'x', &["protocol"])] {
        let events = SharedEventLog::default();
        let recorded = events.clone();
        let peer = test.accept(SwitchingHandler(move |conn: &mut Conn<'_>| {
            conn.add_layer(PacketLayer::default).unwrap();
            conn.set_handler(CallbackRecorder(recorded.clone()));
        }));
        peer.send("switch\n");
        assert!(events.borrow().is_empty());
        peer.send([PacketLayer::packet(packet_type, ""), PacketLayer::packet(b'B', "hello")].concat());
        assert_eq!(*events.borrow(), expected);
    }
}

#[test]
fn set_handler_replays_writability_eof_and_shutdown() {
    let test = TestLoop::new();
    let events = SharedEventLog::default();
    let peer =
        test.accept_with(Options::new().pause_above(usize::MAX), CallbackRecorder(SharedEventLog::default()));
    peer.stall();
    peer.id().write(&[0; 100 * KIB]);
    peer.half_close();
    test.together(|| {
        test.shut_down();
        peer.id().with(|conn| conn.set_handler(CallbackRecorder(events.clone())));
    });
    peer.resume();
    assert_eq!(*events.borrow(), ["open", "writable false", "eof", "shutdown", "shutdown"]);
}

#[test]
fn conn_id_execute_runs_in_order_and_before_the_close_at_eof() {
    let test = TestLoop::new();
    let target = test.accept(CountingWrapper(TimerEcho("name"), 0));
    let id = target.id();
    let sender = test.accept(on_data(move |_, data| {
        for &byte in data {
            assert!(id.execute(move |handler: &mut TimerEcho, conn| _ =
                conn.write(&[handler.0.as_bytes(), &[byte]].concat())));
        }
        assert!(
            id.execute(|_: &mut Echo, _| panic!("the task ran although the connection has no Echo handler"))
        );
    }));
    test.together(|| {
        sender.send("12");
        target.half_close();
    });
    assert_eq!((target.read(), target.saw_eof()), ("name1name2".into(), true));
    assert!(!id.execute(|_: &mut TimerEcho, _| ()));
}

#[test]
fn conn_id_and_conn_handle_reject_execute_in_the_same_states() {
    let test = TestLoop::new();
    let peer = test.accept(Echo);
    let handle = peer.with_handler(|_: &mut Echo, conn| conn.handle());
    let accepted = || [peer.id().execute(|_: &mut Echo, _| ()), handle.execute(|_: &mut Echo, _| ())];
    handle.shutdown_write();
    test.settle();
    assert_eq!(accepted(), [true; 2]);
    peer.close();
    assert_eq!(accepted(), [false; 2]);
}

#[test]
fn reading_resumes_when_all_pause_guards_are_dropped() {
    let test = TestLoop::new();
    let peer = test.accept(Echo);
    let guards = peer.id().with(|conn| [conn.pause_guard(), conn.pause_guard()]).unwrap();
    peer.send("held");
    for guard in guards {
        peer.id().with(|conn| conn.resume_reading());
        assert_eq!(peer.read(), "");
        drop(guard);
    }
    assert_eq!(peer.read(), "held");
    let guard_after_close = peer.id().with(|conn| {
        let guard = conn.pause_guard();
        conn.abort();
        guard
    });
    test.settle();
    drop(guard_after_close);
}

fn write_and_record_flush(peer: &Peer, length: usize, events: &SharedEventLog) {
    let events = events.clone();
    peer.id().with(|conn| {
        conn.write(&vec![0; length]);
        conn.when_flushed(move |_: &mut Echo, _, result| {
            events.borrow_mut().push(format!("{length} {}", result.is_ok()))
        });
    });
}

#[test]
fn when_flushed_completes_at_its_last_byte_regardless_of_later_writes() {
    let flip = || XorLayer { bits: 1, step: KIB, keeps_messages: false };
    for options in [Options::new(), Options::new().layer(flip), Options::new().layer(flip).layer(flip)] {
        let test = TestLoop::new();
        let events = SharedEventLog::default();
        let peer = test.accept_with(options, Echo);
        peer.stall();
        [0, 10, 500 * KIB, 20, 30]
            .into_iter()
            .for_each(|length| write_and_record_flush(&peer, length, &events));
        for (bytes, expected) in
            [(9, &["0 true"][..]), (1, &["10 true"]), (500 * KIB - 1, &[]), (21, &["512000 true", "20 true"])]
        {
            peer.allow(bytes);
            assert_eq!(events.take(), expected);
        }
        peer.reset();
        assert_eq!(events.take(), ["30 false"]);
    }
}

#[test]
fn writes_from_when_flushed_continue_after_the_peers_half_close() {
    struct CountdownWriter(u8);
    impl CountdownWriter {
        fn write_next(&mut self, conn: &mut Conn<'_>, _: std::io::Result<()>) {
            if self.0 > 0 {
                self.0 -= 1;
                conn.write(&[self.0]);
                conn.when_flushed(Self::write_next);
            }
        }
    }
    impl Handler for CountdownWriter {
        fn on_open(&mut self, conn: &mut Conn<'_>) {
            self.write_next(conn, Ok(()));
        }
    }
    let test = TestLoop::new();
    let peer = test.together(|| {
        let peer = test.accept(CountdownWriter(100));
        peer.half_close();
        peer
    });
    assert_eq!((peer.read().len(), peer.saw_eof()), (100, true));
}

#[test]
fn abort_with_error_resets_and_sets_the_close_reason() {
    let test = TestLoop::new();
    let peer = test.accept(on_data(|conn, _| {
        conn.write(b"dropped");
        conn.abort_with_error("taken over");
    }));
    assert_eq!((peer.ask("?"), peer.saw_reset()), ("".into(), true));
    assert_eq!(peer.close_reason().unwrap().to_string(), "protocol error: taken over");
}

on_both_backends!(
    fn conn_handle_execute_is_ordered_with_the_handles_writes(backend: Backend) {
        let event_loop = build_loop(backend);
        let (listener, address) = bind_loopback_listener();
        let handle = event_loop.connect(address, CountingWrapper(Echo, 0)).unwrap();
        handle.wait_connected().unwrap();
        let block_guard = block_loop(&event_loop);
        for _ in 0..3 {
            handle.write(b"a");
            assert!(handle.execute(|counting: &mut CountingWrapper<Echo>, conn| {
                counting.1 += 1;
                conn.write(counting.1.to_string().as_bytes());
            }));
        }
        handle.execute(|_: &mut Echo, conn| conn.add_layer(|| RunLengthLayer).unwrap());
        handle.write(b"zz");
        drop(block_guard);
        let server = listener.accept().unwrap().0;
        assert_eq!(read_exactly(&server, 11), [&b"a1a2a3"[..], &RunLengthLayer::run(2, b'z')].concat());
    }

    fn writes_queued_after_a_closing_task_are_delivered(backend: Backend) {
        let event_loop = build_loop(backend);
        let (listener, address) = bind_loopback_listener();
        let handle = event_loop.connect(address, Echo).unwrap();
        handle.wait_connected().unwrap();
        let block_guard = block_loop(&event_loop);
        for _ in 0..2 {
            assert!(handle.execute(|_: &mut Echo, conn| conn.close()) && handle.write(b"accepted "));
        }
        drop(block_guard);
        assert_eq!(read_to_end(listener.accept().unwrap().0), b"accepted accepted ");
    }

    fn handles_of_the_same_connection_are_equal(backend: Backend) {
        let group = build_group(backend, 1);
        let (sender, handles) = mpsc::channel();
        let factory = move || {
            let sender = sender.clone();
            on_data(move |conn, _| {
                [conn.handle(), conn.handle()].into_iter().for_each(|handle| sender.send(handle).unwrap())
            })
        };
        let address = group.listen(ANY_PORT, factory).unwrap().local_addr();
        (0..2).for_each(|_| _ = exchange(&connect(address), b"?"));
        let handles = [(); 4].map(|()| receive_event(&handles));
        assert!(handles[0] == handles[1] && handles[1] != handles[2]);
        #[expect(clippy::mutable_key_type, reason = "the hash is of the address")]
        let distinct = HashSet::from(handles);
        assert_eq!(distinct.len(), 2);
    }
);
