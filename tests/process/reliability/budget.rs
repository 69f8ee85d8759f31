//! Tests of the process-wide buffer budget.

use std::io::{Read, Write};
use std::net::TcpStream;
#[cfg(feature = "hyper")]
use std::sync::{Arc, atomic::AtomicUsize, atomic::Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use ringloop::testing::{Peer, TestLoop};
use ringloop::{
    Broadcast, Bytes, Conn, EventLoop, Handler, Options, buffer_budget, buffer_usage, set_buffer_budget,
};
use rustix::process::Resource;

use super::fixtures::is_readable;
use super::process::set_soft_limit;
use crate::support::*;

const BUDGET: usize = 16 * MIB;
const SECOND: Duration = Duration::from_secs(1);

/// Consumes its input only when it ends in a newline, and then replies `ok`.
struct LineAcknowledger;

impl Handler for LineAcknowledger {
    fn on_data(&mut self, conn: &mut Conn<'_>, data: &[u8]) -> usize {
        if data.ends_with(b"\n") && conn.write(b"ok") { data.len() } else { 0 }
    }
}

fn with_budget(test: impl FnOnce()) {
    run_in_child(|| {
        set_buffer_budget(BUDGET);
        test();
    });
}

fn is_open(peer: &Peer) -> bool {
    let reason = peer.close_reason().map(|reason| reason.name());
    assert!(reason.is_none() || (reason == Some("memory_limit") && peer.saw_reset()), "{reason:?}");
    reason.is_none()
}

/// Returns a stalled client with `payload` in its send queue.
fn start_download(test: &TestLoop, payload: impl Into<Bytes>) -> Peer {
    let peer = test.accept(LineAcknowledger);
    peer.stall();
    peer.id().with(|conn| conn.write_shared(payload.into()));
    peer
}

/// Replies to each input with a new allocation of `length` bytes.
fn reply_with(length: usize) -> impl Handler {
    on_data(move |conn, _| _ = conn.write_shared(vec![0; length].into()))
}

fn add_stalled_subscribers(test: &TestLoop, broadcast: &Broadcast, count: usize) -> Vec<Peer> {
    let subscribe = |_| {
        let peer = test.accept(LineAcknowledger);
        peer.id().with(|conn| broadcast.subscribe(conn));
        peer.stall();
        peer
    };
    (0..count).map(subscribe).collect()
}

#[test]
fn the_default_budget_is_a_share_of_the_address_space_limit() {
    run_in_child(|| {
        set_soft_limit(Resource::As, 1024 * MIB as u64);
        assert!((MIB..=256 * MIB).contains(&buffer_budget()));
    });
}

#[test]
fn the_default_budget_is_a_share_of_the_data_limit() {
    run_in_child(|| {
        set_soft_limit(Resource::Data, 1024 * MIB as u64);
        assert!((MIB..=256 * MIB).contains(&buffer_budget()));
    });
}

#[test]
fn clients_within_connection_limits_cannot_exceed_the_budget_and_small_requests_are_served() {
    const CHUNK_LEN: usize = 64 * KIB;
    let methods: [(_, fn(&Peer)); 5] = [
        ("input", |peer| peer.send([0; CHUNK_LEN])),
        ("output", |peer| _ = peer.id().write(&[0; CHUNK_LEN])),
        ("shared output", |peer| _ = peer.id().with(|conn| conn.write_shared(vec![0; CHUNK_LEN].into()))),
        ("a handle", |peer| _ = peer.id().with(|conn| conn.handle().write(&[0; CHUNK_LEN]))),
        ("a handle, shared", |peer| {
            _ = peer.id().with(|conn| conn.handle().write_shared(vec![0; CHUNK_LEN].into()))
        }),
    ];
    with_budget(|| {
        for (method, add_chunk) in methods {
            let test = TestLoop::new();
            let small = test.accept(LineAcknowledger);
            let large = [(); 30].map(|()| test.accept(LineAcknowledger));
            large.iter().for_each(Peer::stall);
            for round in 1..=40 {
                small.send("half a ");
                large.iter().filter(|peer| is_open(peer)).for_each(add_chunk);
                test.advance(SECOND / 5);
                let open = large.iter().filter(|peer| is_open(peer));
                let held: usize = open.map(|peer| round * CHUNK_LEN - peer.unsent()).sum();
                assert!(held <= BUDGET, "{method}: {held} bytes are held");
                assert_eq!(small.ask("request\n"), "ok", "{method}");
            }
            let is_closed_or_paused = |peer| !is_open(peer) || peer.unsent() > 0;
            assert!(large.iter().any(is_open) && large.iter().any(is_closed_or_paused), "{method}");
        }
    });
}

#[test]
fn uploads_of_twice_the_budget_are_throttled_and_all_finish() {
    const CHUNK_LEN: usize = 32 * KIB;
    with_budget(|| {
        let test = TestLoop::new();
        let small = b"request\n";
        let mut uploads: Vec<_> = (0..32).map(|_| (test.accept(LineAcknowledger), 0)).collect();
        while !uploads.is_empty() {
            uploads.retain_mut(|(peer, sent)| {
                if peer.unsent() == 0 && *sent <= MIB {
                    peer.send(if *sent < MIB { &[0; CHUNK_LEN][..] } else { b"\n" });
                    *sent += CHUNK_LEN;
                }
                assert!(is_open(peer) && buffer_usage() <= BUDGET);
                peer.read().is_empty()
            });
            test.advance(SECOND / 100);
            assert!(test.elapsed() < 5 * SECOND, "{} uploads are not done", uploads.len());
        }
        assert_eq!(test.accept(LineAcknowledger).ask(small), "ok");
    });
}

#[test]
fn an_older_endless_stream_does_not_starve_uploads() {
    /// Always leaves up to 32 KiB unconsumed.
    struct PartialConsumer;

    impl Handler for PartialConsumer {
        fn on_data(&mut self, _: &mut Conn<'_>, data: &[u8]) -> usize {
            data.len().saturating_sub(32 * KIB)
        }
    }

    with_budget(|| {
        let test = TestLoop::new();
        let stream = test.accept(PartialConsumer);
        stream.send([0; 64 * KIB]);
        let mut uploads = Vec::from([(); 7].map(|()| test.accept(LineAcknowledger)));
        uploads.iter().for_each(|peer| peer.send(vec![0; 2 * MIB - 128 * KIB]));
        test.advance(SECOND / 10);
        uploads.iter().for_each(|peer| peer.send([&vec![0; MIB][..], b"\n"].concat()));
        while !uploads.is_empty() {
            stream.send([0; 64 * KIB]);
            test.advance(SECOND / 10);
            uploads.retain(|peer| peer.read().is_empty());
            assert!(test.elapsed() < 5 * SECOND, "{} uploads are not done", uploads.len());
        }
        test.advance(SECOND);
        assert!(is_open(&stream) && stream.unsent() == 0);
    });
}

#[test]
fn when_uploads_cannot_all_finish_the_newest_are_closed() {
    with_budget(|| {
        let test = TestLoop::new();
        let uploads = [(); 12].map(|()| test.accept(LineAcknowledger));
        uploads.iter().for_each(|peer| peer.send(vec![0; MIB]));
        for _ in 0..14 * 8 {
            uploads.iter().filter(|peer| is_open(peer)).for_each(|peer| peer.send([0; 128 * KIB]));
            test.advance(SECOND / 100);
            assert!(buffer_usage() <= BUDGET / 2 * 3 + BUDGET / 32);
        }
        assert_eq!(uploads[0].ask("\n"), "ok");
        assert!(uploads.is_sorted_by_key(|peer| !is_open(peer)) && !is_open(&uploads[11]));
    });
}

#[test]
fn stalled_downloads_are_closed_together_and_a_slow_reader_stays_open() {
    with_budget(|| {
        let test = TestLoop::new();
        let slow = start_download(&test, vec![0; 2 * MIB]);
        let stalled: Vec<_> = (0..32).map(|_| start_download(&test, vec![0; MIB / 2])).collect();
        let new_client = test.accept(LineAcknowledger);
        assert_eq!(new_client.ask("request\n"), "", "a new request was admitted under memory pressure");
        for tick in 1..=25 {
            slow.allow(KIB);
            test.advance(SECOND / 10);
            assert!(tick >= 20 || stalled.iter().all(is_open));
        }
        assert_eq!(new_client.read(), "ok");
        assert_eq!(stalled.iter().filter(|peer| is_open(peer)).count(), 23);
        slow.resume();
        assert_eq!(slow.read().len(), 2 * MIB);
    });
}

#[test]
fn a_stalled_connection_stays_open_while_nothing_waits_for_memory() {
    with_budget(|| {
        let test = TestLoop::new();
        let stalled: Vec<_> = (0..26).map(|_| start_download(&test, vec![0; MIB / 2])).collect();
        test.advance(10 * SECOND);
        assert!(stalled.iter().all(is_open));
        assert_eq!(test.accept(LineAcknowledger).ask("request\n"), "ok");
    });
}

#[test]
fn requests_for_more_than_the_budget_wait_and_are_all_answered() {
    with_budget(|| {
        let test = TestLoop::new();
        let mut clients: Vec<_> = (0..100).map(|_| (test.accept(reply_with(MIB)), 0)).collect();
        clients.iter().for_each(|(peer, _)| peer.stall());
        test.together(|| clients.iter().for_each(|(peer, _)| peer.send("?")));
        while !clients.is_empty() {
            clients.retain_mut(|(peer, received)| {
                assert!(is_open(peer) && buffer_usage() <= BUDGET + MIB);
                peer.allow(128 * KIB);
                *received += peer.read().len();
                *received < MIB
            });
            test.advance(SECOND / 100);
            assert!(test.elapsed() < 5 * SECOND, "{} clients have an incomplete reply", clients.len());
        }
    });
}

#[test]
fn one_task_that_writes_to_many_connections_cannot_pass_the_limit() {
    with_budget(|| {
        let test = TestLoop::new();
        let peers: Vec<_> = (0..100).map(|_| test.accept(LineAcknowledger)).collect();
        peers.iter().for_each(Peer::stall);
        test.together(|| {
            for peer in &peers {
                peer.id().with(|conn| conn.write_shared(vec![0; MIB].into()));
                assert!(buffer_usage() <= BUDGET / 2 * 3 + 2 * MIB);
            }
        });
        assert!(is_open(&peers[0]) && !is_open(&peers[99]));
    });
}

/// 100 clients that ask at once for 1 MiB each, which the service allocates after `delay`. Returns them, and the
/// highest usage that the service saw.
#[cfg(feature = "hyper")]
fn request_over_http(test: &TestLoop, delay: Duration) -> (Vec<Peer>, Arc<AtomicUsize>) {
    let peak = Arc::<AtomicUsize>::default();
    let service_peak = peak.clone();
    let respond = async move || {
        if !delay.is_zero() {
            ringloop::asynchronous::sleep(delay).await;
        }
        service_peak.fetch_max(buffer_usage(), Relaxed);
        vec![7; MIB]
    };
    let router = axum::Router::new().route("/", axum::routing::get(respond));
    let accept = |_| {
        let router = router.clone();
        let peer = test.accept_async(move |stream| ringloop::http::Http::new().serve(stream, router));
        peer.stall();
        peer
    };
    let peers: Vec<_> = (0..100).map(accept).collect();
    test.together(|| peers.iter().for_each(|peer| peer.send("GET / HTTP/1.1\r\nHost: h\r\n\r\n")));
    (peers, peak)
}

#[cfg(feature = "hyper")]
#[test]
fn http_requests_for_more_than_the_budget_wait_and_are_all_answered() {
    with_budget(|| {
        let test = TestLoop::new();
        let (peers, peak) = request_over_http(&test, Duration::ZERO);
        let mut clients: Vec<_> = peers.into_iter().map(|peer| (peer, 0)).collect();
        while !clients.is_empty() {
            clients.retain_mut(|(peer, received)| {
                assert!(is_open(peer));
                peer.allow(256 * KIB);
                *received += peer.read().len();
                *received < MIB
            });
            test.advance(SECOND / 100);
            assert!(test.elapsed() < 5 * SECOND, "{} clients have no whole reply", clients.len());
        }
        assert!(peak.load(Relaxed) <= BUDGET + 2 * MIB);
    });
}

#[cfg(feature = "hyper")]
#[test]
fn http_responses_that_are_ready_together_cannot_pass_the_limit() {
    with_budget(|| {
        let test = TestLoop::new();
        let (peers, peak) = request_over_http(&test, SECOND);
        test.advance(SECOND + SECOND / 10);
        assert!((BUDGET..=BUDGET / 2 * 3 + 4 * MIB).contains(&peak.load(Relaxed)), "{peak:?}");
        assert!(peers.iter().any(is_open));
    });
}

#[test]
fn one_reply_larger_than_the_budget_is_delivered_while_others_are_served() {
    with_budget(|| {
        let test = TestLoop::new();
        let download = start_download(&test, vec![0; 2 * BUDGET]);
        let mut received = 0;
        while received < 2 * BUDGET {
            assert!(is_open(&download));
            assert_eq!(test.accept(LineAcknowledger).ask("request\n"), "ok");
            download.allow(MIB);
            received += download.read().len();
            test.advance(SECOND / 2);
        }
    });
}

#[test]
fn ranges_of_a_payload_that_the_application_retains_are_not_charged() {
    with_budget(|| {
        let test = TestLoop::new();
        let cached = Bytes::from(vec![0; 2 * BUDGET]);
        let ranges = (0..20).map(|index| cached.slice(index * KIB..BUDGET + index * 4 * KIB));
        let mut downloads: Vec<_> = ranges.map(|range| start_download(&test, range)).collect();
        test.advance(10 * SECOND);
        assert!(downloads.iter().all(is_open) && buffer_usage() < MIB);
        assert_eq!(test.accept(LineAcknowledger).ask("request\n"), "ok");

        // Once the application drops the payload, closing the last connection that references it frees it.
        drop(cached);
        downloads.drain(1..).for_each(|peer| peer.reset());
        test.advance(SECOND);
        assert!(!is_open(&downloads[0]));
    });
}

#[test]
fn a_payload_with_other_owners_counts_when_the_process_is_near_its_limit() {
    run_in_child(|| {
        set_soft_limit(Resource::Data, 512 * MIB as u64);
        let test = TestLoop::new();
        // `Bytes::is_unique` is false for `from_owner`, although each payload has only one owner.
        let start = |_| {
            let peer = start_download(&test, Bytes::from_owner(vec![0; 8 * MIB]));
            test.advance(SECOND / 2);
            peer
        };
        let downloads: Vec<_> = (0..100).map(start).collect();
        assert!(!downloads.iter().all(is_open));
    });
}

#[test]
fn overlapping_ranges_count_once_on_all_loops() {
    with_budget(|| {
        let payload = Bytes::from(vec![0; 600 * KIB]);
        let queue_ranges = |first: usize| {
            let test = TestLoop::new();
            let ranges = (first..first + 50).map(|index| payload.slice(index * KIB..(index + 500) * KIB));
            let downloads: Vec<_> = ranges.map(|range| start_download(&test, range)).collect();
            (test, downloads)
        };
        let _local_downloads = queue_ranges(0);
        let usage = thread::scope(|scope| {
            let measure = || {
                let _remote_downloads = queue_ranges(50);
                buffer_usage()
            };
            scope.spawn(measure).join().unwrap()
        });
        assert!((599 * KIB..700 * KIB).contains(&usage), "{usage}");
    });
}

#[test]
fn the_sent_part_of_a_payload_counts_until_all_of_it_is_sent() {
    with_budget(|| {
        let test = TestLoop::new();
        let peer = test.accept(reply_with(4 * MIB));
        peer.allow(4 * MIB - 1);
        peer.send("?");
        assert!(buffer_usage() >= 4 * MIB);
        peer.resume();
        assert!(buffer_usage() < MIB);
    });
}

#[test]
fn untouched_capacity_does_not_count() {
    with_budget(|| {
        let test = TestLoop::new();
        test.accept(LineAcknowledger).send(vec![0; 5 * MIB]);
        assert!((5 * MIB..5 * MIB + 128 * KIB).contains(&buffer_usage()), "{}", buffer_usage());
    });
}

#[test]
fn many_small_partial_requests_neither_exceed_the_budget_nor_block_a_complete_request() {
    const PARTIAL_REQUEST_LEN: usize = 16_000;
    with_budget(|| {
        let test = TestLoop::new();
        let clients: Vec<_> = (0..2000).map(|_| test.accept(LineAcknowledger)).collect();
        for batch in clients.chunks(50) {
            test.together(|| batch.iter().for_each(|peer| peer.send([0; PARTIAL_REQUEST_LEN])));
        }
        test.advance(5 * SECOND);
        let held: usize =
            clients.iter().filter(|peer| is_open(peer)).map(|peer| PARTIAL_REQUEST_LEN - peer.unsent()).sum();
        assert!(held <= BUDGET, "{held} bytes are held");
        assert_eq!(test.accept(Echo).ask([7; 20 * KIB]).len(), 20 * KIB);
    });
}

#[test]
fn a_payload_that_many_subscribers_hold_counts_once() {
    with_budget(|| {
        let test = TestLoop::new();
        let broadcast = Broadcast::new();
        let subscribers = add_stalled_subscribers(&test, &broadcast, 500);
        for _ in 0..64 {
            broadcast.publish(vec![7; 64 * KIB]).unwrap();
            test.advance(SECOND / 10);
        }
        assert!(subscribers.iter().all(is_open));
        subscribers[0].resume();
        assert_eq!(subscribers[0].read().len(), 4 * MIB);
    });
}

#[test]
fn stalled_subscribers_are_closed_at_the_budget_and_a_reading_one_receives_every_message() {
    with_budget(|| {
        // A small message is copied for each subscriber, and a larger one costs each a reference.
        for length in [200, 2 * KIB] {
            let test = TestLoop::new();
            let broadcast = Broadcast::new();
            let subscribers = add_stalled_subscribers(&test, &broadcast, 200);
            let before = allocations::live_bytes();
            let reading = &subscribers[0];
            reading.resume();
            for _ in 0..100 {
                (0..15).for_each(|_| _ = broadcast.publish(Bytes::from(vec![7; length])).unwrap());
                test.advance(SECOND / 100);
                assert_eq!(reading.read().len(), 15 * length);
                let growth = allocations::live_bytes() - before;
                assert!(growth < 2 * BUDGET as isize, "messages of {length} bytes took {growth}");
            }
            assert!(is_open(reading) && (length > 200 || !subscribers.iter().all(is_open)));
        }
    });
}

/// Returns a client that has read the first byte of a reply of `length` bytes.
fn request_reply(event_loop: &EventLoop, length: usize) -> TcpStream {
    let options = Options::new().configure_socket(|socket| socket.set_send_buffer_size(64 * KIB));
    let mut client =
        connect(event_loop.listen_with(ANY_PORT, options, move || reply_with(length)).unwrap().local_addr());
    client.write_all(b"?").unwrap();
    read_exactly(&client, 1);
    client
}

on_both_backends!(
    fn a_stalled_connection_is_closed_when_another_loop_exhausts_the_budget(backend: Backend) {
        with_budget(|| {
            let idle_loop = build_loop(backend);
            let busy_loop = build_loop(backend);
            let stalled = [(); 2].map(|()| request_reply(&idle_loop, 5 * MIB));
            let read_slowly = |mut client: TcpStream| {
                let mut buffer = [0; KIB];
                wait_until("a stalled connection is closed", || {
                    client.read_exact(&mut buffer).unwrap();
                    idle_loop.metrics().connections < 2
                });
                client
            };
            let readers = thread::scope(|scope| {
                let start_reader = |()| {
                    let client = request_reply(&busy_loop, 7 * MIB);
                    scope.spawn(|| read_slowly(client))
                };
                [(); 2].map(start_reader).map(|reader| reader.join().unwrap())
            });
            assert_eq!(busy_loop.metrics().connections, 2);
            drop((stalled, readers));
        });
    }

    fn a_full_budget_stops_accepts_and_long_reads(backend: Backend) {
        with_budget(|| {
            let event_loop = build_loop(backend);
            let address = event_loop.listen(ANY_PORT, || Echo).unwrap().local_addr();
            let admitted: Vec<_> = (0..10).map(|_| connect(address)).collect();
            wait_until("all clients are accepted", || event_loop.metrics().connections == 10);
            let reservation = ringloop::extension::MemoryReservation::new(BUDGET);
            admitted.iter().for_each(|mut client| client.write_all(&[7; 60 * KIB]).unwrap());
            wait_until("all connections are paused", || event_loop.metrics().pauses >= 10);
            let late_clients: Vec<_> = (0..10).map(|_| connect(address)).collect();
            assert_no_spin(&event_loop);
            let metrics = event_loop.metrics();
            assert!(
                metrics.bytes_received <= 10 * 16 * KIB as u64,
                "{} bytes were read",
                metrics.bytes_received
            );
            assert!(metrics.connections < 20 && !admitted.iter().any(is_readable));

            drop(reservation);
            admitted.iter().for_each(|client| _ = read_exactly(client, 60 * KIB));
            late_clients.iter().for_each(|client| assert_echoes(client, b"late"));
        });
    }

    fn publishers_of_many_topics_share_one_backpressure_limit_and_lose_no_message(backend: Backend) {
        with_budget(|| {
            let event_loop = build_loop(backend);
            let topics = Vec::from_iter((0..100).map(|_| Broadcast::new()));
            let subscribed = topics.clone();
            let make_handler = move || {
                let topics = subscribed.clone();
                on_data(move |conn, _| topics.iter().for_each(|topic| _ = topic.subscribe(conn)))
            };
            let mut client = connect(event_loop.listen(ANY_PORT, make_handler).unwrap().local_addr());
            client.write_all(b"?").unwrap();
            wait_until("the client has subscribed", || topics[99].subscribers() == 1);
            let held = block_loop(&event_loop);
            let count = topics.iter().cycle().take_while(|topic| topic.publish(vec![7; 200]).is_ok()).count();
            assert!((BUDGET / 8..BUDGET / 7).contains(&buffer_usage()), "{}", buffer_usage());
            thread::scope(|scope| {
                scope.spawn(|| {
                    (0..count).for_each(|_| _ = topics[0].publish_when_room(vec![7; 200]).unwrap())
                });
                drop(held);
                read_exactly(&client, 2 * count * 200);
            });
        });
    }
);
