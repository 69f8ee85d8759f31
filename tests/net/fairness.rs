//! A busy loop: who is served first, and how the rest is shared. Work is counted in bytes, callbacks
//! and turns, and a slow handler moves the test loop's clock.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use ringloop::testing::{Peer, TestLoop};
use ringloop::{Broadcast, BroadcastOptions, Conn, Handler, Idle, IdleKind, Options, local};

use crate::support::*;

const MICROSECOND: Duration = Duration::from_micros(1);

/// The most that a socket is read for at a time.
const READ: usize = 128 * KIB;

/// A loop with a client whose small requests have shown it to be light.
struct Busy {
    test: Rc<TestLoop>,
    quiet: Peer,
}

impl Busy {
    fn new() -> Self {
        let test = Rc::new(TestLoop::new());
        let quiet = test.accept(Echo);
        (0..4).for_each(|_| assert_eq!(quiet.ask("?"), "?"));
        Self { test, quiet }
    }

    fn accept<H: Handler>(&self, count: usize, handler: impl Fn() -> H) -> Vec<Peer> {
        self.test.together(|| (0..count).map(|_| self.test.accept(handler())).collect())
    }

    /// An echo that takes `time` for each call.
    fn slow_echo(&self, time: Duration) -> impl Handler + use<> {
        let test = Rc::downgrade(&self.test);
        on_data(move |conn, data| {
            test.upgrade().unwrap().stall(time);
            conn.write(data);
        })
    }

    /// Begins a load, and makes a quiet request in every third turn until `work` stops growing. Each
    /// must be answered in its own turn. Returns the most work in one turn.
    fn most_in_a_turn(&self, begin: impl FnOnce(), work: impl Fn() -> usize) -> usize {
        self.test.together(|| {
            begin();
            let mut most = 0;
            for round in 0.. {
                let before = work();
                for _ in 0..2 {
                    let before = work();
                    self.test.turn();
                    most = most.max(work() - before);
                }
                if work() == before && round > 2 {
                    break;
                }
                self.quiet.send("?");
                self.test.turn();
                assert_eq!(self.quiet.read(), "?", "in round {round}");
            }
            most
        })
    }

    fn sends(&self) -> usize {
        self.test.handle().metrics().sends as usize
    }

    fn bytes_sent(&self) -> usize {
        self.test.handle().metrics().bytes_sent as usize
    }
}

struct Subscriber(Vec<Broadcast>);

impl Handler for Subscriber {
    fn on_open(&mut self, conn: &mut Conn<'_>) {
        self.0.iter().for_each(|broadcast| assert!(broadcast.subscribe(conn)));
    }

    fn on_data(&mut self, conn: &mut Conn<'_>, data: &[u8]) -> usize {
        conn.write(data);
        data.len()
    }
}

/// Counts its end, and closes when it is idle.
struct Counted(Rc<Cell<usize>>);

impl Handler for Counted {
    fn on_data(&mut self, _: &mut Conn<'_>, data: &[u8]) -> usize {
        data.len()
    }

    fn on_idle(&mut self, conn: &mut Conn<'_>, _: Idle) {
        conn.close();
    }

    fn on_close(&mut self, _: &mut Conn<'_>, _: ringloop::CloseReason) {
        self.0.set(self.0.get() + 1);
    }
}

#[test]
fn a_request_waits_for_one_read_of_a_transfer() {
    let busy = Busy::new();
    let (loud, data) = (busy.accept(20, || Echo), random_bytes(1, 8 * READ));
    loud.iter().for_each(|peer| assert_eq!(peer.ask(&data[..READ]), data[..READ]));
    let most = busy.most_in_a_turn(|| loud.iter().for_each(|peer| peer.send(&data)), || busy.bytes_sent());
    assert_eq!(most, READ);
    loud.iter().for_each(|peer| assert!(peer.read() == data));
}

#[test]
fn transfers_take_longer_turns_once_nothing_light_has_come_for_a_second() {
    let busy = Busy::new();
    let (loud, data) = (busy.accept(40, || Echo), [1; 4 * KIB]);
    (0..8).for_each(|_| loud.iter().for_each(|peer| assert_eq!(peer.ask(data), data[..])));
    let served_in_a_turn = || {
        busy.test.together(|| {
            loud.iter().for_each(|peer| peer.send(data));
            let before = busy.sends();
            busy.test.turn();
            busy.sends() - before
        })
    };
    let beside_light = served_in_a_turn();
    busy.test.advance(1000 * MILLISECOND);
    let alone = served_in_a_turn();
    assert!(beside_light <= 6 && alone >= 5 * beside_light, "{beside_light} and {alone}");
    assert_eq!(busy.quiet.ask("?"), "?");
    assert_eq!(served_in_a_turn(), beside_light);
}

#[test]
fn a_request_waits_for_few_sends_of_a_download() {
    let busy = Busy::new();
    let data = ringloop::Bytes::from(random_bytes(2, 16 * READ));
    let loud = busy.accept(20, || Echo);
    let begin = || loud.iter().for_each(|peer| _ = peer.id().with(|conn| conn.write_shared(data.clone())));
    assert!(busy.most_in_a_turn(begin, || busy.bytes_sent()) <= 8 * READ);
    loud.iter().for_each(|peer| assert!(peer.read() == data));
}

#[test]
fn a_flush_and_an_abrupt_shutdown_still_send_all_that_fits() {
    let (busy, data) = (Busy::new(), ringloop::Bytes::from(vec![1; MIB]));
    busy.test.together(|| {
        let backlog = busy.quiet.id().with(|conn| {
            conn.write_shared(data.clone());
            conn.flush();
            conn.backlog()
        });
        assert_eq!(backlog, Some(0));
        busy.quiet.id().with(|conn| conn.write_shared(data.clone()));
        busy.test.handle().shutdown_now();
    });
    assert!(busy.quiet.read().len() == 2 * MIB && busy.quiet.saw_eof());
}

#[cfg(feature = "async")]
#[test]
fn a_request_waits_for_few_sends_of_a_stream_that_flushes_each_write() {
    use ringloop::asynchronous::{Stream, spawn_local};
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    let busy = Busy::new();
    let _task = spawn_local(async {
        let mut stream = Stream::connect("192.0.2.9:80").await.unwrap();
        stream.read_u8().await.unwrap();
        for _ in 0..200 {
            stream.write_all(&[1; 30_000]).await.unwrap();
            stream.flush().await.unwrap();
        }
    });
    let loud = busy.test.dialled("192.0.2.9:80");
    loud.accept();
    assert!(busy.most_in_a_turn(|| loud.send("!"), || busy.bytes_sent()) <= 3 * READ);
    assert_eq!(loud.read().len(), 200 * 30_000);
}

#[test]
fn a_request_waits_for_one_slow_call_even_of_clients_that_are_new() {
    let busy = Busy::new();
    let loud = busy.accept(300, || busy.slow_echo(2 * MILLISECOND));
    let elapsed = || busy.test.elapsed().as_millis() as usize;
    assert_eq!(busy.most_in_a_turn(|| loud.iter().for_each(|peer| peer.send("hello")), elapsed), 2);
    loud.iter().for_each(|peer| assert_eq!(peer.read(), "hello"));
}

#[test]
fn a_request_waits_for_few_of_a_fan_outs_sends_and_each_subscriber_sees_one_order() {
    let (busy, broadcasts) = (Busy::new(), vec![Broadcast::new(), Broadcast::new()]);
    let loud = busy.accept(1000, || Subscriber(broadcasts.clone()));
    let publish = |(index, message): (usize, &'static str)| {
        assert_eq!(broadcasts[index].publish(message).unwrap(), 1000)
    };
    let begin = || [(0, "a"), (0, "b"), (1, "c"), (0, "d")].into_iter().for_each(publish);
    assert!(busy.most_in_a_turn(begin, || busy.sends()) <= 32);
    loud.iter().for_each(|peer| assert_eq!(peer.read(), "abcd"));
}

#[test]
fn a_subscribers_reply_does_not_wait_for_its_place_in_the_fan_out() {
    let (busy, broadcast) = (Busy::new(), Broadcast::new());
    let loud = busy.accept(1000, || Subscriber(vec![broadcast.clone()]));
    busy.test.together(|| {
        broadcast.publish("news").unwrap();
        (0..3).for_each(|_| busy.test.turn());
        assert_eq!(loud[100].read(), "");
        loud[100].send("?");
        busy.test.turn();
        assert_eq!(loud[100].read(), "news?");
    });
    assert_eq!(loud[100].read(), "");
}

#[test]
fn a_subscriber_that_finishes_or_is_shut_down_during_a_fan_out_still_gets_the_message() {
    let (busy, broadcast) = (Busy::new(), Broadcast::new());
    let loud = busy.accept(1000, || Subscriber(vec![broadcast.clone()]));
    busy.test.together(|| {
        broadcast.publish("news").unwrap();
        loud[999].half_close();
    });
    assert!(loud[999].read() == "news" && loud[999].saw_eof());
    busy.test.together(|| {
        broadcast.publish(", bye").unwrap();
        busy.test.turn();
        busy.test.handle().shutdown_now();
    });
    loud[..999].iter().for_each(|peer| assert!(peer.read() == "news, bye" && peer.saw_eof()));
}

#[test]
fn a_broadcast_is_full_sooner_with_more_subscribers_and_is_no_queue_for_tasks() {
    let (busy, broadcast) =
        (Busy::new(), Broadcast::with_options(BroadcastOptions::new().max_pending(100_000)));
    let loud = busy.accept(999, || Subscriber(vec![broadcast.clone()]));
    busy.test.together(|| {
        assert_eq!((0..).take_while(|_| broadcast.publish("x").is_ok()).count(), 100);
        let task = busy.test.handle().submit(|| ()).unwrap();
        busy.test.turn();
        assert_eq!((task.status(), loud[500].read().len()), (ringloop::Status::Done, 0));
    });
    loud.iter().for_each(|peer| assert_eq!(peer.read().len(), 100));
}

#[test]
fn a_request_waits_for_few_of_a_tasks_writes_or_aborts() {
    let (busy, closed) = (Busy::new(), Rc::<Cell<usize>>::default());
    let loud = busy.accept(1000, || Counted(closed.clone()));
    let for_each = |action: fn(&mut Conn<'_>)| {
        let ids: Vec<_> = loud.iter().map(Peer::id).collect();
        move || local::execute(move || ids.into_iter().for_each(|id| _ = id.with(action))).unwrap()
    };
    assert!(busy.most_in_a_turn(for_each(|conn| _ = conn.write(b"x")), || busy.sends()) <= 32);
    loud.iter().for_each(|peer| assert_eq!(peer.read(), "x"));
    assert!(busy.most_in_a_turn(for_each(|conn| conn.abort()), || closed.get()) <= 64);
    assert_eq!(closed.get(), 1000);
}

#[test]
fn a_request_waits_for_few_closes() {
    let (busy, closed) = (Busy::new(), Rc::<Cell<usize>>::default());
    let loud = busy.accept(1000, || Counted(closed.clone()));
    assert!(busy.most_in_a_turn(|| loud.iter().for_each(Peer::close), || closed.get()) <= 16);
    assert_eq!(closed.get(), 1000);
}

#[test]
fn a_request_and_a_timer_wait_for_few_timeouts() {
    let (busy, closed) = (Busy::new(), Rc::<Cell<usize>>::default());
    let accept =
        |_| busy.test.accept_with(Options::new().idle(IdleKind::Read, HOUR), Counted(closed.clone()));
    let _loud: Vec<_> = busy.test.together(|| (0..1000).map(accept).collect());
    let (closed_then, seen) = (closed.clone(), Rc::new(Cell::new(usize::MAX)));
    let seen_by_timer = seen.clone();
    local::schedule(HOUR + MICROSECOND, move || seen_by_timer.set(closed_then.get())).unwrap();
    assert!(busy.most_in_a_turn(|| busy.test.stall(2 * HOUR), || closed.get()) <= 16);
    assert!(closed.get() == 1000 && seen.get() <= 16, "the timer saw {} closes", seen.get());
}

#[test]
fn a_new_client_goes_ahead_of_transfers() {
    let busy = Busy::new();
    let (loud, data) = (busy.accept(50, || Echo), vec![1; 4 * READ]);
    loud.iter().for_each(|peer| _ = peer.ask(&data));
    busy.test.together(|| {
        loud.iter().for_each(|peer| peer.send(&data));
        busy.test.turn();
        let (newcomer, before) = (busy.test.accept(Echo), busy.bytes_sent());
        newcomer.send("hello");
        while newcomer.read().is_empty() {
            busy.test.turn();
        }
        assert!(busy.bytes_sent() - before < 2 * READ);
    });
}

/// Keeps every peer's request of its size waiting for 2,000 turns. Returns how many each had answered.
fn saturate(busy: &Busy, peers: &[(&Peer, usize)]) -> Vec<usize> {
    let (mut answered, data) = (vec![0; peers.len()], vec![1; READ]);
    busy.test.together(|| {
        peers.iter().for_each(|(peer, size)| peer.send(&data[..*size]));
        for _ in 0..2000 {
            busy.test.turn();
            for ((peer, size), answered) in peers.iter().zip(&mut answered) {
                if !peer.read().is_empty() {
                    *answered += 1;
                    peer.send(&data[..*size]);
                }
            }
        }
    });
    answered
}

#[test]
fn heavy_connections_get_equal_shares_of_time() {
    let busy = Busy::new();
    let bulk = busy.accept(8, || Echo);
    let slow = [80, 80, 240].map(|micros| busy.test.accept(busy.slow_echo(micros * MICROSECOND)));
    let peers: Vec<_> =
        bulk.iter().map(|peer| (peer, READ)).chain(slow.iter().map(|peer| (peer, 8 * KIB))).collect();
    let answered = saturate(&busy, &peers);
    let (bulk, slow) = answered.split_at(8);
    assert!(bulk[0] > 100 && bulk.iter().all(|count| count.abs_diff(bulk[0]) <= 1), "{answered:?}");
    assert!(slow[0].abs_diff(slow[1]) <= 1 && (2 * slow[2]..4 * slow[2]).contains(&slow[0]), "{answered:?}");
}

#[test]
fn light_connections_that_could_fill_the_loop_starve_neither_each_other_nor_the_heavy() {
    let busy = Busy::new();
    let all = busy.accept(302, || Echo);
    let peers: Vec<_> =
        all.iter().enumerate().map(|(index, peer)| (peer, if index < 2 { READ } else { 1 })).collect();
    let answered = saturate(&busy, &peers);
    let (least, most) = (answered[2..].iter().min().unwrap(), answered[2..].iter().max().unwrap());
    assert!(*least > 100 && most - least <= least / 100, "from {least} to {most}");
    assert!(answered[0] > 100 && answered[0].abs_diff(answered[1]) <= 1, "{:?}", &answered[..2]);
}

#[test]
fn equal_small_requests_get_full_batches() {
    let busy = Busy::new();
    let peers = busy.accept(400, || Echo);
    let answered = saturate(&busy, &Vec::from_iter(peers.iter().map(|peer| (peer, 1))));
    assert!(answered.iter().sum::<usize>() >= 2000 * 250, "{answered:?}");
}

#[test]
fn a_backlog_of_slow_tasks_leaves_transfers_their_ratio() {
    let busy = Busy::new();
    let loud = busy.accept(10, || busy.slow_echo(400 * MICROSECOND));
    busy.test.together(|| {
        for _ in 0..64 * 3 {
            let test = Rc::downgrade(&busy.test);
            local::execute(move || test.upgrade().unwrap().stall(100 * MICROSECOND)).unwrap();
        }
        busy.test.turn();
        loud.iter().for_each(|peer| peer.send("?"));
        busy.test.turn();
        loud.iter().for_each(|peer| assert_eq!(peer.read(), "?"));
    });
}

#[test]
fn turns_are_counted_by_their_length() {
    let busy = Busy::new();
    for micros in [100, 128, 129, 10_000_000] {
        busy.test.accept(busy.slow_echo(micros * MICROSECOND)).send("?");
    }
    let metrics = busy.test.handle().metrics();
    let slow: Vec<_> = metrics.turn_times().skip(1).filter(|&(_, count)| count > 0).collect();
    assert_eq!(slow, [(128 * MICROSECOND, 2), (256 * MICROSECOND, 1), (Duration::MAX, 1)]);
    assert_eq!(metrics.turn_times().map(|(_, count)| count).sum::<u64>(), metrics.turns);
}

#[cfg(feature = "async")]
#[test]
fn a_streams_task_is_charged_to_its_connection_and_yields_to_light_ones() {
    use ringloop::asynchronous::{Stream, spawn_local, yield_now};
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    let busy = Busy::new();
    let dial = |_| {
        let test = Rc::downgrade(&busy.test);
        let task = spawn_local(async move {
            let mut stream = Stream::connect("192.0.2.9:80").await.unwrap();
            while let Ok(request) = stream.read_u8().await {
                test.upgrade().unwrap().stall(MILLISECOND);
                stream.write_u8(request).await.unwrap();
                yield_now().await;
            }
        });
        let peer = busy.test.dialled("192.0.2.9:80");
        peer.accept();
        (0..3).for_each(|_| assert_eq!(peer.ask("!"), "!"));
        (peer, task)
    };
    let loud: Vec<_> = (0..20).map(dial).collect();
    let begin = || loud.iter().for_each(|(peer, _)| peer.send("pipelined"));
    assert_eq!(busy.most_in_a_turn(begin, || busy.test.elapsed().as_millis() as usize), 1);
    loud.iter().for_each(|(peer, _)| assert_eq!(peer.read(), "pipelined"));
}

/// A group in which no loop counts as stalled, so that only connection counts choose a client's loop.
fn build_unwatched_group(backend: ringloop::Backend, loop_count: usize) -> ringloop::EventLoopGroup {
    let builder = ringloop::EventLoopGroup::builder().backend(backend).loops(loop_count);
    builder.stall_threshold(Duration::ZERO).build().unwrap()
}

on_both_backends!(
    fn lasting_connections_are_spread_when_short_ones_come_between_them(backend: Backend) {
        let group = build_unwatched_group(backend, 2);
        let address = group.listen(ANY_PORT, || Echo).unwrap().local_addr();
        let mut lasting = Vec::new();
        for count in 0..20 {
            assert_echoes(connect(address), b"short");
            wait_until("it has closed", || group.metrics().connections == count);
            lasting.push(connect(address));
            assert_echoes(&lasting[count as usize], b"lasting");
        }
        assert!(group.loops().iter().all(|event_loop| event_loop.metrics().connections == 10));
    }

    fn a_burst_of_clients_is_spread_over_loops_that_have_yet_to_open_any(backend: Backend) {
        let group = build_unwatched_group(backend, 3);
        let address = group.listen(ANY_PORT, || Echo).unwrap().local_addr();
        let held = block_loop(&group.loops()[1]);
        let _clients: Vec<_> = (0..30).map(|_| connect(address)).collect();
        wait_until("the others have theirs", || group.metrics().connections >= 19);
        drop(held);
        wait_until("all are open", || group.metrics().connections == 30);
        assert!(group.loops().iter().all(|event_loop| event_loop.metrics().connections.abs_diff(10) <= 1));
    }
);
