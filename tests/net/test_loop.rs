//! The public API of `TestLoop`.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::io::{ErrorKind, Write};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::Rc;
use std::thread;
use std::time::Duration;

use crate::support::{ANY_PORT, Echo, random_bytes};
use ringloop::testing::{Peer, TestLoop, for_each_seed};
use ringloop::{CloseReason, Conn, EventLoop, Handler, Idle, IdleKind, Options, Refusal, State, local};

const SECOND: Duration = Duration::from_secs(1);
const NANOSECOND: Duration = Duration::from_nanos(1);

/// Boxed, so that a test can name its handler's type.
type BoxedOnData = crate::support::OnData<Box<dyn FnMut(&mut Conn<'_>, &[u8])>>;

fn on_data(callback: impl FnMut(&mut Conn<'_>, &[u8]) + 'static) -> BoxedOnData {
    crate::support::on_data(Box::new(callback))
}

fn expect_panic<T>(test: impl FnOnce() -> T) -> String {
    let payload = catch_unwind(AssertUnwindSafe(test)).err().expect("expected a panic");
    payload
        .downcast_ref::<&str>()
        .map_or_else(|| payload.downcast_ref::<String>().unwrap().clone(), |text| (*text).into())
}

#[test]
fn an_hour_of_idle_events_fires_at_exact_virtual_times() {
    struct Heartbeat(u32);

    impl Handler for Heartbeat {
        fn on_data(&mut self, _: &mut Conn<'_>, data: &[u8]) -> usize {
            data.len()
        }

        fn on_idle(&mut self, conn: &mut Conn<'_>, _: Idle) {
            self.0 += 1;
            conn.write(b".");
        }
    }

    let test = TestLoop::new();
    let client = test.accept_with(Options::new().idle(IdleKind::Read, SECOND), Heartbeat(0));
    test.advance(3600 * SECOND - NANOSECOND);
    assert_eq!(client.read().len(), 3599);
    test.advance(NANOSECOND);
    assert_eq!(client.with_handler(|handler: &mut Heartbeat, _| handler.0), 3600);
    assert_eq!(test.elapsed(), 3600 * SECOND);
    // The clock jumps to each deadline: an event costs one turn, plus one idle turn.
    assert!(test.handle().metrics().turns < 3 * 3600);
}

#[test]
fn the_clock_equals_the_deadline_in_each_timer_callback() {
    let test = TestLoop::new();
    let start = local::now();
    let times = Rc::new(RefCell::new(Vec::new()));
    for seconds in [30, 10, 20] {
        let times = times.clone();
        local::schedule(start + seconds * SECOND, move || times.borrow_mut().push(local::now() - start))
            .unwrap();
    }
    let never = local::schedule(Duration::MAX, || ()).unwrap();
    test.advance(Duration::MAX);
    assert_eq!(*times.borrow(), [10 * SECOND, 20 * SECOND, 30 * SECOND]);
    assert!(never.cancel());
}

#[test]
fn scrambling_splits_input_and_output_and_loses_nothing() {
    let mut reads = BTreeSet::new();
    let mut traces = BTreeSet::new();
    let run = |seed| {
        let test = TestLoop::new().scrambled(seed);
        let lengths = Rc::new(RefCell::new(Vec::new()));
        let recorded = lengths.clone();
        let client = test.accept(on_data(move |conn, data| {
            recorded.borrow_mut().push(data.len());
            conn.write(data);
        }));
        assert_eq!(client.ask("abcd"), "abcd");
        let split = lengths.take();
        let large = random_bytes(seed, 300_000);
        assert!(client.ask(&large) == large);
        (split, test.trace())
    };
    for seed in 0..100 {
        let (split, trace) = run(seed);
        assert_eq!(trace, run(seed).1);
        reads.insert(split);
        traces.insert(trace);
    }
    assert_eq!((reads.len(), traces.len()), (8, 100), "four bytes split in eight ways");
}

#[test]
fn a_failure_names_its_seed() {
    let failure = expect_panic(|| for_each_seed(50, |seed| assert!(seed != 7, "unlucky")));
    assert_eq!(failure, "seed 7 failed; repeat it with RINGLOOP_SEED=7\nunlucky");
}

#[test]
fn the_trace_records_each_network_event() {
    let test = TestLoop::new();
    let client = test.accept(Echo);
    test.advance(2 * SECOND);
    client.send("hi\n");
    client.half_close();
    let expected = "0ns #1 accepted\n2s #1 read \"hi\\n\"\n2s #1 sent \"hi\\n\"\n2s #1 read EOF\n2s #1 closed: peer\n2s #1 sent EOF\n";
    assert_eq!(test.trace(), expected);
}

#[test]
fn a_stalled_peer_gets_backpressure_on_its_sends() {
    let test = TestLoop::new();
    let client = test.accept_with(Options::new().water_marks(2, 4), Echo);
    client.stall();
    ["12345", "67", "890"].into_iter().for_each(|chunk| client.send(chunk));
    assert_eq!((client.read().len(), client.unsent()), (0, 3));
    client.allow(2);
    assert_eq!(client.read(), "12");
    client.resume();
    assert_eq!(client.read(), "34567890");
}

#[test]
fn each_close_mode_is_visible_to_the_handler_and_the_peer() {
    let test = TestLoop::new();
    let crashed = test.accept(Echo);
    crashed.reset();
    assert!(
        matches!(crashed.close_reason(), Some(CloseReason::Io(error)) if error.kind() == ErrorKind::ConnectionReset)
    );

    let aborted = test.accept(on_data(|conn, _| conn.abort()));
    aborted.send("x");
    assert!(aborted.saw_reset() && !aborted.saw_eof());
    assert_eq!(test.open_sockets(), 0);

    let refused = test.accept(on_data(|conn, _| conn.close_with_error("bad magic")));
    assert!(refused.close_reason().is_none());
    refused.send("x");
    assert_eq!(refused.close_reason().unwrap().to_string(), "protocol error: bad magic");
    assert!(refused.saw_eof() && test.open_sockets() == 1);
    refused.close();
    assert!(!refused.saw_reset() && test.open_sockets() == 0);
}

#[test]
fn a_write_to_a_closed_peer_is_discarded_and_causes_a_reset() {
    struct KeepOpenOnEof;

    impl Handler for KeepOpenOnEof {
        fn on_data(&mut self, _: &mut Conn<'_>, data: &[u8]) -> usize {
            data.len()
        }

        fn on_eof(&mut self, _: &mut Conn<'_>, _: &[u8]) {}
    }

    let test = TestLoop::new();
    let client = test.accept(KeepOpenOnEof);
    client.close();
    assert!(client.close_reason().is_none());
    assert!(client.id().write(b"lost"));
    assert!(client.read().is_empty());
    test.settle();
    assert!(
        matches!(client.close_reason(), Some(CloseReason::Io(error)) if error.kind() == ErrorKind::BrokenPipe)
    );
}

#[test]
fn a_panic_anywhere_in_the_code_under_test_fails_the_test() {
    struct PanicsOnClose;

    impl Handler for PanicsOnClose {
        fn on_data(&mut self, _: &mut Conn<'_>, _: &[u8]) -> usize {
            0
        }

        fn on_close(&mut self, _: &mut Conn<'_>, _: CloseReason) {
            panic!("boom")
        }
    }

    let panic_sources: [fn(&TestLoop); 5] = [
        |test| test.accept(on_data(|_, _| panic!("boom"))).send("x"),
        |_| local::execute(|| panic!("boom")).unwrap(),
        |test| test.together(|| drop(local::schedule(Duration::ZERO, || -> u8 { panic!("boom") }))),
        |test| test.together(|| local::spawn_blocking(|| -> u8 { panic!("boom") }, drop).unwrap()),
        |test| drop(test.accept(PanicsOnClose)),
    ];
    for cause_panic in panic_sources {
        assert_eq!(expect_panic(|| cause_panic(&TestLoop::new())), "the code under test panicked: boom");
    }
}

#[test]
fn an_allowed_panic_closes_its_connection_only() {
    let test = TestLoop::new().allow_panics();
    let panicking_client = test.accept(on_data(|_, _| panic!("boom")));
    let other_client = test.accept(Echo);
    panicking_client.send("x");
    assert!(matches!(panicking_client.close_reason(), Some(CloseReason::Panic)));
    assert_eq!(other_client.ask("fine"), "fine");
    assert_eq!(test.take_panics(), ["boom"]);
}

#[test]
fn blocking_work_runs_off_the_loop_and_can_be_held() {
    let test = TestLoop::new();
    let client = test.accept(on_data(|conn, _| {
        let reply = |_: &mut BoxedOnData, conn: &mut Conn<'_>, on_loop| write!(conn, "{on_loop}").unwrap();
        conn.spawn_blocking(|| local::event_loop().is_some(), reply).unwrap();
    }));
    assert_eq!(client.ask("x"), "false");
    test.hold_blocking_work(true);
    client.send("x");
    client.half_close();
    assert!(client.read().is_empty() && !client.saw_eof());
    test.hold_blocking_work(false);
    assert!(client.read() == "false" && client.saw_eof());
}

#[test]
fn blocking_work_may_wait_for_the_loop() {
    let test = TestLoop::new();
    let handle = test.handle().clone();
    let result = Rc::new(Cell::new(0));
    let recorded = result.clone();
    local::spawn_blocking(
        move || handle.submit(|| 42).unwrap().join().unwrap(),
        move |value| recorded.set(value.unwrap()),
    )
    .unwrap();
    test.settle();
    assert_eq!(result.get(), 42);
}

#[test]
fn a_reply_from_another_thread_can_be_waited_for() {
    let test = TestLoop::new();
    let client = test.accept(on_data(|conn, _| {
        let reply = conn.defer(|_: &mut BoxedOnData, conn, text: &str| _ = conn.write(text.as_bytes()));
        thread::spawn(move || reply.send("late"));
    }));
    client.send("x");
    client.half_close();
    test.run_until(|| client.saw_eof());
    assert_eq!(client.read(), "late");
}

#[test]
fn an_outbound_connect_is_accepted_refused_or_times_out() {
    let test = TestLoop::new();
    for target in ["up.test:1", "down.test:2", "192.0.2.9:3"] {
        local::connect(target, Echo).unwrap().write(b"early");
    }
    assert_eq!(test.dials(), ["up.test:1", "down.test:2", "192.0.2.9:3"]);
    let [up, down, silent] = ["up.test:1", "down.test:2", "192.0.2.9:3"].map(|target| test.dialled(target));
    assert!(up.read().is_empty());
    up.accept();
    assert_eq!(up.ask("!"), "early!");
    down.refuse();
    test.advance(30 * SECOND);
    let kinds = [&down, &silent].map(|peer| match peer.close_reason() {
        Some(CloseReason::ConnectFailed(error)) => error.kind(),
        other => panic!("{other:?}"),
    });
    assert_eq!(kinds, [ErrorKind::ConnectionRefused, ErrorKind::TimedOut]);
}

#[test]
fn joined_handlers_exchange_data() {
    for_each_seed(10, |seed| {
        let test = TestLoop::new().scrambled(seed);
        let request = random_bytes(seed, 1 << 20);
        let reply = Rc::new(RefCell::new(Vec::new()));
        let recorded = reply.clone();
        let id = local::connect(
            "echo.test:7",
            on_data(move |_, data| recorded.borrow_mut().extend_from_slice(data)),
        );
        id.unwrap().with(|conn| conn.write(&request) && conn.shutdown_write());
        test.dialled("echo.test:7").join(&test.accept(Echo));
        assert!(*reply.borrow() == request);
        assert_eq!(test.open_sockets(), 0);
    });
}

/// Returns a peer whose handler appends its input to the returned buffer.
fn accept_recorder(test: &TestLoop) -> (Peer, Rc<RefCell<Vec<u8>>>) {
    let input = Rc::<RefCell<Vec<u8>>>::default();
    let recorded = input.clone();
    (test.accept(on_data(move |_, data| recorded.borrow_mut().extend_from_slice(data))), input)
}

#[test]
fn a_stall_limits_one_direction_of_joined_peers_whether_it_precedes_or_follows_the_join() {
    for_each_seed(20, |seed| {
        let test = TestLoop::new().scrambled(seed);
        let data = random_bytes(seed, 1 << 20);
        let [(writer, writer_input), (reader, reader_input)] = [(); 2].map(|()| accept_recorder(&test));
        writer.set_send_buffer(if seed % 4 < 2 { 0 } else { 4096 });
        if seed % 2 == 0 {
            writer.stall();
            writer.join(&reader);
        } else {
            writer.join(&reader);
            writer.stall();
        }
        reader.with_handler(|_: &mut BoxedOnData, conn| conn.write(b"reverse"));
        assert_eq!(*writer_input.borrow(), b"reverse");
        writer.with_handler(|_: &mut BoxedOnData, conn| conn.write(&data) && conn.shutdown_write());
        assert!(reader_input.borrow().is_empty());
        for expected_length in [300_000, 600_000] {
            writer.allow(300_000);
            assert_eq!(reader_input.borrow().len(), expected_length);
        }
        writer.resume();
        assert!(*reader_input.borrow() == data);
        assert_eq!(test.open_sockets(), 0);
    });
}

#[test]
fn a_close_or_a_reset_of_a_joined_peer_reaches_both_handlers() {
    let test = TestLoop::new();
    for (disconnect, expected_reason) in [(Peer::close as fn(&Peer), "peer"), (Peer::reset, "io")] {
        let [paused, other] = [(); 2].map(|()| test.accept(Echo));
        paused.join(&other);
        paused.id().with(|conn| conn.pause_reading());
        disconnect(&paused);
        assert_eq!(other.close_reason().map(CloseReason::name), Some(expected_reason));
        paused.id().with(|conn| conn.resume_reading());
        test.settle();
        assert_eq!(paused.close_reason().map(CloseReason::name), Some(expected_reason));
    }
}

#[test]
fn a_joined_handler_gets_injected_input_and_nothing_after_an_injected_eof() {
    let test = TestLoop::new();
    let [(reader, input), (writer, _)] = [(); 2].map(|()| accept_recorder(&test));
    reader.join(&writer);
    writer.with_handler(|_: &mut BoxedOnData, conn| conn.write(b"relayed, "));
    test.together(|| {
        reader.send("injected");
        reader.half_close();
        writer.id().write(b", late");
    });
    assert_eq!(*input.borrow(), b"relayed, injected");
    assert!(reader.saw_eof() && !reader.saw_reset());
}

#[test]
fn an_unsupported_call_on_a_joined_peer_panics() {
    let test = TestLoop::new();
    let [joined, other, below_layers, unjoined] = [(); 4].map(|()| test.accept(Echo));
    joined.join(&other);
    let layered = below_layers.with_layers(Options::new());
    for peer in [&joined, &other, &below_layers] {
        assert!(expect_panic(|| peer.read()).starts_with("Peer::read cannot follow"));
        assert!(expect_panic(|| peer.ask("?")).starts_with("Peer::ask cannot follow"));
        assert!(expect_panic(|| unjoined.join(peer)).starts_with("Peer::join cannot follow"));
        assert!(expect_panic(|| peer.with_layers(Options::new())).starts_with("Peer::with_layers cannot"));
        assert!(expect_panic(|| peer.refuse()).contains("no dial to answer"));
    }
    test.together(|| {
        below_layers.half_close();
        assert!(expect_panic(|| layered.send("late")).contains("has closed its side"));
    });
}

#[test]
fn a_stall_below_layers_delays_what_the_layered_peer_reads() {
    let test = TestLoop::new();
    let peer = test.accept(Echo);
    let layered = peer.with_layers(Options::new());
    peer.stall();
    assert_eq!(layered.ask("abcdef"), "");
    peer.allow(2);
    assert_eq!(layered.read(), "ab");
    peer.resume();
    assert_eq!(layered.read(), "cdef");
}

#[test]
fn a_send_buffer_delivers_before_eof_and_is_discarded_by_a_reset() {
    let test = TestLoop::new();
    let [closed, aborted] = [(); 2].map(|()| test.accept(Echo));
    for peer in [&closed, &aborted] {
        peer.set_send_buffer(4);
        peer.stall();
        assert_eq!(peer.ask("abcdef"), "");
        assert_eq!(peer.id().with(|conn| conn.backlog()), Some(2));
        peer.allow(3);
        assert_eq!(peer.read(), "abc");
    }
    closed.id().with(|conn| conn.close());
    aborted.id().with(|conn| conn.abort());
    test.settle();
    assert!(closed.close_reason().is_some() && !closed.saw_eof());
    closed.resume();
    aborted.resume();
    assert!(closed.read() == "def" && closed.saw_eof());
    assert!(aborted.read() == "" && aborted.saw_reset() && !aborted.saw_eof());
}

#[test]
fn handlers_see_addresses() {
    let test = TestLoop::new();
    let make_handler = || {
        on_data(|conn, _| {
            write!(conn, "{} {}", conn.peer_addr().unwrap(), conn.local_addr().unwrap()).unwrap()
        })
    };
    let default_address = test.accept(make_handler());
    let custom_address = test.accept(make_handler());
    custom_address.set_address("[2001:db8::1]:5".parse().unwrap());
    assert_eq!(default_address.ask("?"), "192.0.2.2:10001 192.0.2.1:7000");
    assert_eq!(custom_address.ask("?"), "[2001:db8::1]:5 192.0.2.1:7000");
}

#[test]
fn actions_inside_together_arrive_in_one_read() {
    let test = TestLoop::new();
    let client = test.accept(on_data(|conn, data| write!(conn, "{};", data.len()).unwrap()));
    test.together(|| (0..3).for_each(|_| client.send("ab")));
    assert_eq!(client.read(), "6;");
}

#[test]
fn a_timer_may_act_as_a_peer() {
    let test = TestLoop::new();
    let client = test.accept(Echo);
    let timer_client = client.clone();
    local::schedule(SECOND, move || timer_client.send("tick")).unwrap();
    test.advance(SECOND);
    assert_eq!(client.read(), "tick");
}

#[test]
fn shutdown_waits_for_a_stalled_peer_until_its_timeout() {
    let test = TestLoop::new();
    let idle = test.accept(Echo);
    let stalled = test.accept(Echo);
    idle.send("done");
    test.advance(SECOND);
    stalled.stall();
    stalled.send("stuck");
    test.shut_down();
    test.advance(SECOND);
    assert!(matches!(idle.close_reason(), Some(CloseReason::Shutdown)));
    test.advance(8 * SECOND - NANOSECOND);
    assert_eq!(test.handle().state(), State::ShuttingDown);
    test.advance(NANOSECOND);
    assert!(stalled.saw_reset() && test.handle().state() == State::Terminated);
}

#[test]
fn dropping_the_test_loop_completes_a_shutdown_and_frees_the_thread() {
    let test = TestLoop::new();
    let client = test.accept(Echo);
    client.send("kept");
    client.stall();
    client.send("stuck");
    test.shut_down();
    drop(test);
    assert!(client.read() == "kept" && client.saw_reset() && local::event_loop().is_none());
}

#[test]
fn with_settings_applies_queue_capacity() {
    let test = TestLoop::with_settings(EventLoop::builder().queue_capacity(1));
    local::execute(|| ()).unwrap();
    assert_eq!(local::execute(|| ()).unwrap_err().reason(), Refusal::Full);
    test.turn();
    local::execute(|| ()).unwrap();
}

#[test]
fn misuse_of_the_test_loop_panics_with_an_explanation() {
    fn resubmit_task() {
        local::execute(resubmit_task).ok();
    }

    let assert_panic_contains = |expected: &str, misuse: fn(TestLoop)| {
        let failure = expect_panic(|| misuse(TestLoop::new()));
        assert!(failure.contains(expected), "{failure}");
    };
    assert_panic_contains("runs a loop already", |_test| drop(TestLoop::new()));
    assert_panic_contains("keep it in a variable", |test| {
        let client = test.accept(Echo);
        drop(test);
        client.send("x");
    });
    assert_panic_contains("cannot listen", |test| drop(test.handle().listen(ANY_PORT, || Echo)));
    assert_panic_contains("the dials are [\"a.test:1\"]", |test| {
        local::connect("a.test:1", Echo).unwrap();
        test.dialled("b.test:1");
    });
    assert_panic_contains("must accept the dial", |test| {
        local::connect("a.test:1", Echo).unwrap();
        test.dialled("a.test:1").send("x");
    });
    assert_panic_contains("the connection's handler is a net::support::Echo", |test| {
        test.accept(Echo).with_handler(|_: &mut BoxedOnData, _| ());
    });
    assert_panic_contains("still busy", |test| test.together(resubmit_task));
}
