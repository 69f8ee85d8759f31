//! A stall of the loop does not make the timeouts of responsive peers expire.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::ops::ControlFlow;
use std::os::unix::net::UnixStream;
use std::thread;
use std::time::Duration;

use ringloop::{ConnId, IdleKind, Interest, local};
use rustix::net::{RecvFlags, recv};

use super::manual_loop::*;

/// Long enough for a peer to respond on a loaded machine.
const TIMEOUT: Duration = Duration::from_millis(500);

/// Makes the loop run `before`, sleep longer than [`TIMEOUT`] and run `after`, between its poll and its
/// timers.
fn schedule_stall(before: impl FnOnce() + 'static, after: impl FnOnce() + 'static) {
    let (source, mut trigger) = UnixStream::pair().unwrap();
    let mut steps = Some((before, after));
    trigger.write_all(b"x").unwrap();
    let callback = move |_: &mut UnixStream, _| {
        let (before, after) = steps.take().unwrap();
        before();
        thread::sleep(TIMEOUT + TIMEOUT / 4);
        after();
        ControlFlow::Break(())
    };
    local::watch(source, Interest::READABLE, callback).unwrap();
}

fn has_unread_input(id: ConnId) -> bool {
    let flags = RecvFlags::PEEK | RecvFlags::DONTWAIT;
    id.with(|conn| conn.with_socket(|socket| Ok(recv(socket, &mut [0], flags)?)).is_ok()).unwrap()
}

on_both_backends!(
    fn clients_with_unread_heartbeats_are_not_idle(backend: Backend) {
        let manual = ManualLoop::from_builder(loop_builder(backend).ring_buffers(4));
        let recorders = [(); 50].map(|()| RecordingHandler::new());
        let clients = recorders.each_ref().map(|recorder| manual.accept(Options::new(), recorder));
        let ids = recorders.each_ref().map(RecordingHandler::id);
        let options = Options::new().idle(IdleKind::Read, TIMEOUT);
        let (idle_client, active_clients) = clients.split_first().unwrap();
        let active_clients: Vec<_> =
            active_clients.iter().map(|client| client.try_clone().unwrap()).collect();
        schedule_stall(
            move || ids.iter().for_each(|id| _ = id.with(|conn| conn.set_options(options.clone()).unwrap())),
            move || {
                active_clients.iter().for_each(|mut client| client.write_all(b"alive").unwrap());
                // A busy kernel may deliver over loopback after the write has returned.
                ids[1..].iter().for_each(|&id| wait_until("the heartbeat arrives", || has_unread_input(id)));
            },
        );
        for recorder in &recorders[1..] {
            manual.run_until_event(recorder, Data);
            assert_eq!(recorder.events()[..2], [Open, Data]);
        }
        manual.run_until_event(&recorders[0], IdleTimeout(IdleKind::Read, true));
        reset(idle_client);
    }

    fn a_peer_that_reads_during_a_stall_triggers_no_write_or_close_timeout(backend: Backend) {
        let manual = ManualLoop::new(backend);
        let recorders = [RecordingHandler::new(), RecordingHandler::new()];
        let clients = recorders
            .each_ref()
            .map(|recorder| manual.accept_with_full_send_queue(Options::new(), recorder).0);
        manual.run_until_idle();
        let [writing, closing] = recorders.each_ref().map(RecordingHandler::id);
        let mut client_clones = clients.each_ref().map(|client| client.try_clone().unwrap());
        let start_timeouts = move || {
            writing.with(|conn| conn.set_options(Options::new().write_timeout(TIMEOUT)).unwrap());
            closing.with(|conn| {
                conn.set_options(Options::new().close_timeout(TIMEOUT)).unwrap();
                conn.close();
            });
        };
        let (lengths_tx, lengths_rx) = std::sync::mpsc::channel();
        schedule_stall(start_timeouts, move || {
            let read_all = |client: &mut TcpStream| {
                let mut received = Vec::new();
                client.set_read_timeout(Some(50 * MILLISECOND)).unwrap();
                client.read_to_end(&mut received).unwrap_err();
                client.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
                received.len()
            };
            lengths_tx.send(client_clones.each_mut().map(read_all)).unwrap();
        });
        let mut read_lengths = None;
        manual.run_until("the stall is over", || {
            lengths_rx.try_recv().map(|read| read_lengths = Some(read)).is_ok()
        });
        manual.with_peer(|| {
            thread::scope(|scope| {
                for (client, read_length) in clients.iter().zip(read_lengths.unwrap()) {
                    scope.spawn(move || read_exactly(client, OVERFLOW_LEN - read_length));
                }
            })
        });
    }

    fn a_connect_started_just_before_a_stall_does_not_time_out(backend: Backend) {
        let manual = ManualLoop::new(backend);
        let (_listener, address) = bind_loopback_listener();
        let recorders = [RecordingHandler::new(), RecordingHandler::new()];
        let [by_address, by_name] = recorders.clone();
        let options = Options::new().connect_timeout(TIMEOUT);
        let start_connects = move || {
            local::connect_with(address, options.clone(), by_address).unwrap();
            local::connect_with(("localhost", address.port()), options, by_name).unwrap();
        };
        schedule_stall(start_connects, || ());
        manual.run_until("both connects have completed", || {
            recorders.iter().all(|recorder| !recorder.events().is_empty())
        });
        assert_eq!(recorders.each_ref().map(RecordingHandler::events), [[Open], [Open]]);
    }
);

#[cfg(feature = "tls")]
on_both_backends!(
    fn a_handshake_delayed_by_a_stall_does_not_time_out(backend: Backend) {
        // During the stall, the ClientHello is either in the socket receive buffer, or read and not yet
        // answered.
        for is_read_first in [false, true] {
            let manual = ManualLoop::new(backend);
            let identity = pki::Identity::new();
            let server = manual.listen_with(ANY_PORT, identity.server().handshake_timeout(TIMEOUT), || Echo);
            let mut client = identity.client(server.unwrap().local_addr());
            let mut hello = Vec::new();
            client.conn.write_tls(&mut hello).unwrap();
            manual.run_until("the client is accepted", || manual.metrics().connections == 1);
            let mut socket = client.sock.try_clone().unwrap();
            let mut send_hello = move || socket.write_all(&hello).unwrap();
            if is_read_first {
                send_hello();
                schedule_stall(|| (), || ());
            } else {
                schedule_stall(|| (), send_hello);
            }
            manual.with_peer(|| assert_echoes(&mut client, b"in time"));
        }
    }
);
