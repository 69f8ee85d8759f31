//! Load that exceeds a turn, a ring or a buffer pool is served completely, in order and fairly.

use std::io::{Read, Write};
use std::net::SocketAddr;
use std::thread;

use ringloop::{Backend, Conn, EventLoopGroup, Handler, Options, local};
use rustix::process::Signal;

use super::fixtures::*;
use crate::support::*;

fn build_single_loop_group(backend: Backend, ring_buffers: u16) -> EventLoopGroup {
    EventLoopGroup::builder().backend(backend).loops(1).ring_buffers(ring_buffers).build().unwrap()
}

fn assert_serves_after_sigstop(backend: Backend, ring_buffers: u16) {
    let count = cap_client_count(9000, 1);
    let server = Child::spawn_closure(|| {
        let group = build_single_loop_group(backend, ring_buffers);
        println!("at {}", group.listen(ANY_PORT, || Echo).unwrap().local_addr());
        group.run_until_signal().unwrap();
    });
    let address: SocketAddr = server.wait_for_line("at ").parse().unwrap();
    let mut clients = Vec::new();
    for index in 0..count {
        clients.push(connect(address));
        // Keeps the listen backlog below the smallest common `somaxconn`.
        if index % 100 == 99 || index == count - 1 {
            assert_echoes(&clients[index], b"in");
        }
    }
    let message =
        |index: usize| random_bytes(index as u64, if index.is_multiple_of(100) { 20_000 } else { 16 });

    server.stop();
    for (index, mut client) in clients.iter().enumerate() {
        client.write_all(&message(index)).unwrap();
    }
    server.signal(Signal::CONT);
    for mut client in &clients {
        client.write_all(b"and then").unwrap();
    }
    for (index, client) in clients.into_iter().enumerate() {
        let expected = [&message(index)[..], b"and then"].concat();
        assert!(
            read_exactly(&client, expected.len()) == expected,
            "client {index} received unexpected bytes"
        );
        reset(client);
    }
}

/// Sends bytes generated from `seed`, checks a random prefix of the echo, and resets.
pub fn echo_and_reset(address: SocketAddr, seed: u64) {
    let mut random = fastrand::Rng::with_seed(seed);
    let length = 1 << random.u32(..16);
    let mut client = connect(address);
    let payload = random_bytes(seed, length);
    client.write_all(&payload).unwrap();
    let read_length = if random.bool() { random.usize(..=length) } else { 0 };
    assert!(
        read_exactly(&client, read_length) == payload[..read_length],
        "the client with seed {seed} received unexpected bytes"
    );
    reset(client);
}

/// Consumes one 8-byte message, and pauses reading until a task has echoed it.
struct SerialEcho;

impl Handler for SerialEcho {
    fn on_data(&mut self, conn: &mut Conn<'_>, data: &[u8]) -> usize {
        assert!(!conn.is_paused());
        let Some(&message) = data.first_chunk::<8>() else { return 0 };
        let id = conn.id();
        conn.pause_reading();
        let write_reply = move |conn: &mut Conn<'_>| {
            conn.write(&message);
            conn.resume_reading();
        };
        local::execute(move || _ = id.with(write_reply)).unwrap();
        message.len()
    }
}

on_both_backends!(
    fn nine_thousand_requests_to_a_stopped_server_are_all_answered(backend: Backend) {
        run_in_child(|| assert_serves_after_sigstop(backend, DEFAULT_RING_BUFFERS));
    }

    fn nine_thousand_requests_are_all_answered_by_the_smallest_ring(backend: Backend) {
        run_in_child(|| assert_serves_after_sigstop(backend, MIN_RING_BUFFERS));
    }

    /// The number of turns depends on measured time, so `net::fairness` checks it on a virtual clock.
    fn four_floods_neither_starve_a_new_client_nor_make_a_turn_read_without_bound(backend: Backend) {
        for ring_buffers in [DEFAULT_RING_BUFFERS, MIN_RING_BUFFERS] {
            let mut stepped = SteppedLoop::new(backend, ring_buffers);
            let pong = || on_data(|conn, data| _ = data == b"ping" && conn.write(b"pong"));
            let address = stepped.listen(ANY_PORT, pong).unwrap().local_addr();
            let floods = stepped.admit(address, 4);
            // The first new client competes with the floods' initial burst, and the others with their steady
            // state.
            let mut new_clients = Vec::new();
            for _ in 0..5 {
                let mut new_client = connect(address);
                new_client.write_all(b"ping").unwrap();
                let mut received = stepped.metrics().bytes_received;
                stepped.turn_until("the new client is answered", |stepped| {
                    let previous = std::mem::replace(&mut received, stepped.metrics().bytes_received);
                    assert!(
                        received - previous <= 2 * MIB as u64,
                        "one turn read {} bytes",
                        received - previous
                    );
                    floods.iter().for_each(|flood| _ = fill_send_buffer(flood));
                    is_readable(&new_client)
                });
                assert_eq!(read_exactly(&new_client, 4), b"pong");
                new_clients.push(new_client);
            }
        }
    }

    fn clients_that_reconnect_and_reset_get_only_their_own_bytes_and_leak_nothing(backend: Backend) {
        run_in_child(|| {
            for ring_buffers in [DEFAULT_RING_BUFFERS, 8] {
                let group = build_single_loop_group(backend, ring_buffers);
                let options = Options::new().configure_socket(|socket| socket.set_send_buffer_size(8 * KIB));
                let address = group.listen_with(ANY_PORT, options, || Echo).unwrap().local_addr();
                let persistent_client = connect(address);
                assert_echoes(&persistent_client, b"before");
                let before = count_descriptors();
                thread::scope(|scope| {
                    for first in (0..1000).step_by(250) {
                        scope.spawn(move || {
                            (first..first + 250).for_each(|seed| echo_and_reset(address, seed))
                        });
                    }
                });
                // Clients are accepted in order, so the backlog is empty once this one is served.
                assert_echoes(connect(address), b"last");
                wait_until("all connections have closed", || {
                    group.metrics().connections == 1 && count_descriptors() == before
                });
                assert_eq!(group.metrics().queued_output, 0);

                // If the pool had leaked its buffers, every read would count an exhaustion.
                let exhaustions = group.metrics().buffer_exhaustions;
                (0..20).for_each(|_| assert_echoes(&persistent_client, b"after"));
                assert_eq!(group.metrics().buffer_exhaustions, exhaustions);
            }
        });
    }

    fn pausing_around_every_message_of_a_stream_loses_nothing(backend: Backend) {
        for ring_buffers in [DEFAULT_RING_BUFFERS, MIN_RING_BUFFERS] {
            let group = build_single_loop_group(backend, ring_buffers);
            let server = group.listen(ANY_PORT, || SerialEcho).unwrap();
            let data = random_bytes(1, 160 * KIB);
            assert!(exchange(&connect(server.local_addr()), &data) == data);
        }
    }

    /// The same bound on both backends keeps their throughput similar without a timing.
    fn pausing_around_every_request_costs_few_turns_and_system_calls(backend: Backend) {
        const REQUEST_COUNT: u64 = 500;
        let mut stepped = SteppedLoop::new(backend, DEFAULT_RING_BUFFERS);
        let address = stepped.listen(ANY_PORT, || SerialEcho).unwrap().local_addr();
        let mut client = stepped.admit(address, 1).remove(0);
        let before = stepped.metrics();
        for number in 0..REQUEST_COUNT {
            client.write_all(&number.to_le_bytes()).unwrap();
            stepped.turn_until("the reply is readable", |_| is_readable(&client));
            assert_eq!(read_exactly(&client, 8), number.to_le_bytes());
        }
        let after = stepped.metrics();
        let turns = after.turns - before.turns;
        let calls = after.system_calls - before.system_calls;
        assert!(
            turns <= 2 * REQUEST_COUNT && calls <= 4 * REQUEST_COUNT,
            "{turns} turns, {calls} system calls"
        );
    }

    fn pausing_and_resuming_within_a_turn_keeps_a_stream_intact(backend: Backend) {
        let group = build_single_loop_group(backend, 8);
        let pause_and_resume = || {
            on_data(|conn, data| {
                conn.pause_reading();
                conn.resume_reading();
                conn.write(data);
                conn.pause_reading();
                let id = conn.id();
                local::execute_tail(move || _ = id.with(|conn| conn.resume_reading())).unwrap();
            })
        };
        let data = random_bytes(2, 4 * MIB);
        assert!(
            exchange(&connect(group.listen(ANY_PORT, pause_and_resume).unwrap().local_addr()), &data) == data
        );
    }

    fn streams_stay_intact_with_two_shared_buffers_and_partial_sends(backend: Backend) {
        let group = build_single_loop_group(backend, MIN_RING_BUFFERS);
        let options = Options::new().configure_socket(|socket| socket.set_send_buffer_size(64 * KIB));
        let address = group.listen_with(ANY_PORT, options, || Echo).unwrap().local_addr();
        thread::scope(|scope| {
            for data in (0..8).map(|seed| random_bytes(seed, MIB)) {
                scope.spawn(move || assert!(exchange(&connect(address), &data) == data));
            }
        });
    }

    fn a_burst_of_accepts_and_aborts_that_overflows_the_smallest_ring_loses_nothing(backend: Backend) {
        run_in_child(|| {
            let mut stepped = SteppedLoop::new(backend, MIN_RING_BUFFERS);
            let address = stepped.listen(ANY_PORT, || on_data(|conn, _| conn.abort())).unwrap().local_addr();
            stepped.turn();
            let before = count_descriptors();
            let clients = stepped.admit(address, 100);
            clients.iter().for_each(|mut client| client.write_all(b"go").unwrap());
            stepped.turn_until("all server sockets are closed", |_| {
                count_descriptors() == before + clients.len()
            });
            for mut client in clients {
                assert_eq!(client.read(&mut [0]).unwrap_err().kind(), std::io::ErrorKind::ConnectionReset);
            }
        });
    }

    fn a_hundred_ready_sockets_take_a_turn_for_each_quantum(backend: Backend) {
        let mut stepped = SteppedLoop::new(backend, DEFAULT_RING_BUFFERS);
        let address = stepped.listen(ANY_PORT, || Echo).unwrap().local_addr();
        let clients = stepped.admit(address, 100);
        let count_extra_turns = |round: u64| {
            clients.iter().for_each(|mut client| client.write_all(b"now").unwrap());
            let io_time_before = stepped.metrics().io_time;
            let turns = stepped
                .turn_until("all replies are sent", |stepped| stepped.metrics().bytes_sent == round * 300);
            // A slower machine needs more quanta, of 250 µs each.
            let full_quanta = (stepped.metrics().io_time - io_time_before).as_micros() / 250;
            (turns as u128).saturating_sub(full_quanta)
        };
        let extra_turns = (1..=20).map(count_extra_turns).min().unwrap();
        assert!(extra_turns <= 2, "expected at most 2 turns besides the full quanta, got {extra_turns}");
    }
);
