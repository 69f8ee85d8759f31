//! A signal either shuts a server down gracefully or has no effect, and child processes inherit no
//! descriptors.

use std::io::{ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::process::Command;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};
use std::{fs, thread};

use ringloop::{Backend, CloseReason, Conn, EventLoopGroup, Handler, Wait};
use rustix::process::{Signal, getpid, kill_process};
use signal_hook::consts::{SIGPIPE, SIGUSR1};

use super::fixtures::*;
use crate::support::*;

/// Echoes, and stays open during a shutdown until its client closes.
struct KeepOpenOnShutdown;

impl Handler for KeepOpenOnShutdown {
    fn on_data(&mut self, conn: &mut Conn<'_>, data: &[u8]) -> usize {
        Echo.on_data(conn, data)
    }

    fn on_shutdown(&mut self, conn: &mut Conn<'_>) {
        conn.write(b"leaving");
    }
}

/// Starts a server and sends it `signal`. Returns it with a client that keeps its one-hour shutdown pending.
fn start_draining_server(backend: Backend, signal: Signal) -> (Child, TcpStream) {
    let mut server = Child::spawn_closure(|| {
        let group = EventLoopGroup::builder()
            .backend(backend)
            .loops(2)
            .shutdown_timeout(LONG_TIMEOUT)
            .build()
            .unwrap();
        group.catch_signals().unwrap();
        group.next().schedule_at_fixed_rate(Duration::ZERO, Duration::from_millis(5), || ()).unwrap();
        println!("at {}", group.listen(ANY_PORT, || KeepOpenOnShutdown).unwrap().local_addr());
        group.run_until_signal().unwrap();
    });
    let client = connect(server.wait_for_line("at ").parse().unwrap());
    assert_echoes(&client, b"before");
    server.signal(signal);
    assert_eq!(read_exactly(&client, 7), b"leaving");
    assert_echoes(&client, b"still served");
    assert!(server.is_running());
    (server, client)
}

/// Keeps requests in flight until the server ends the connection. Returns the number of bytes received.
fn generate_load_until_closed(mut client: TcpStream) -> usize {
    let mut received = 0;
    let mut reply = [0; 8 * KIB];
    // A write may fail once the server has closed, but the bytes that it sent earlier must still be readable.
    let _ = client.write_all(&[1; 16 * KIB]);
    loop {
        match client.read(&mut reply) {
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Ok(0) | Err(_) => return received,
            Ok(length) => {
                received += length;
                let _ = client.write_all(&reply[..length]);
            }
        }
    }
}

/// Serves `address` under load until SIGTERM. Returns the address with its bound port.
fn serve_until_terminated(backend: Backend, address: SocketAddr) -> SocketAddr {
    static WRITTEN: AtomicUsize = AtomicUsize::new(0);
    let group = build_group(backend, 2);
    group.catch_signals().unwrap();
    let counting_echo = || {
        on_data(|conn, data| {
            if conn.write(data) {
                WRITTEN.fetch_add(data.len(), SeqCst);
            }
        })
    };
    let address = group.listen(address, counting_echo).unwrap().local_addr();
    let clients = [(); 3].map(|()| connect(address));
    wait_until("all clients are accepted", || group.metrics().connections == 3);
    let clients = clients.map(|client| thread::spawn(|| generate_load_until_closed(client)));
    wait_until("the server has echoed some bytes", || WRITTEN.load(SeqCst) > 0);

    kill_process(getpid(), Signal::TERM).unwrap();
    group.run_until_signal().unwrap();
    std::net::TcpListener::bind(address).unwrap();
    let received: usize = clients.into_iter().map(|client| client.join().unwrap()).sum();
    assert_eq!(received, WRITTEN.swap(0, SeqCst));
    address
}

on_both_backends!(
    fn after_a_signal_the_wait_ends_as_soon_as_the_connections_close(backend: Backend) {
        let (server, client) = start_draining_server(backend, Signal::TERM);
        drop(client);
        server.finish();
    }

    fn a_second_signal_ends_the_wait(backend: Backend) {
        let (server, client) = start_draining_server(backend, Signal::INT);
        // A repeat within 250 ms would count as the same signal.
        thread::sleep(Duration::from_millis(300));
        server.signal(Signal::INT);
        assert_is_reset(&client);
        server.finish();
    }

    fn sigterm_under_load_delivers_every_reply_and_frees_the_port(backend: Backend) {
        // Each round lasts the shutdown's grace period, since the clients never stop sending.
        run_in_child(|| {
            _ = (0..10).fold(make_private_address(), |address, _| serve_until_terminated(backend, address))
        });
    }

    fn frequent_signals_do_not_affect_clients_or_timers(backend: Backend) {
        run_in_child(|| {
            let was_signalled = Arc::new(AtomicBool::new(false));
            signal_hook::flag::register(SIGUSR1, was_signalled.clone()).unwrap();
            let event_loop = loop_builder(backend).wait(Wait::Sleep).build().unwrap();
            let address = event_loop.listen(ANY_PORT, || Echo).unwrap().local_addr();
            // A signal sent to a thread ID is delivered to that thread unless it blocks the signal.
            let loop_thread = event_loop.submit(rustix::thread::gettid).unwrap().join().unwrap();
            let clients = thread::spawn({
                let event_loop = event_loop.clone();
                move || {
                    for data in (0..20).map(|seed| random_bytes(seed, 200 * KIB)) {
                        let deadline = Instant::now() + Duration::from_millis(2);
                        assert!(
                            event_loop.schedule(deadline, Instant::now).unwrap().join().unwrap() >= deadline
                        );
                        assert!(exchange(&connect(address), &data) == data);
                    }
                }
            });
            while !clients.is_finished() {
                kill_process(loop_thread, Signal::USR1).unwrap();
                thread::sleep(Duration::from_micros(20));
            }
            clients.join().unwrap();
            assert!(was_signalled.load(SeqCst));
        });
    }

    fn writing_to_a_closed_peer_raises_no_sigpipe(backend: Backend) {
        struct WriteAfterEof(mpsc::Sender<CloseReason>);

        impl Handler for WriteAfterEof {
            fn on_data(&mut self, _: &mut Conn<'_>, data: &[u8]) -> usize {
                data.len()
            }

            fn on_eof(&mut self, conn: &mut Conn<'_>, _: &[u8]) {
                let write_message = |_: &mut Self, conn: &mut Conn<'_>| _ = conn.write(b"anyone there?");
                conn.schedule_repeating(Duration::from_millis(1), write_message).unwrap();
            }

            fn on_close(&mut self, _: &mut Conn<'_>, reason: CloseReason) {
                self.0.send(reason).unwrap();
            }
        }

        run_in_child(|| {
            signal_hook::flag::register_conditional_default(SIGPIPE, Arc::new(AtomicBool::new(true)))
                .unwrap();
            let group = build_group(backend, 1);
            let (closed, reasons) = mpsc::channel();
            drop(connect(
                group.listen(ANY_PORT, move || WriteAfterEof(closed.clone())).unwrap().local_addr(),
            ));
            let reason = receive_event(&reasons);
            let CloseReason::Io(error) = reason else { panic!("{reason}") };
            assert_eq!(error.kind(), ErrorKind::BrokenPipe);
        });
    }

    fn a_process_spawned_while_serving_inherits_no_descriptor(backend: Backend) {
        run_in_child(|| {
            let inherited = count_descriptors();
            let event_loop = build_loop(backend);
            let server = event_loop.listen(make_private_address(), || Echo).unwrap();
            let client = connect(server.local_addr());
            assert_echoes(&client, b"before");
            event_loop.connect(server.local_addr(), Echo).unwrap().wait_connected().unwrap();

            let spawn = || Child::spawn(Command::new("sleep").arg("600"));
            let mut sleep_process = event_loop.submit(spawn).unwrap().join().unwrap();
            // `inherited` includes the descriptor that was used to list `/proc/self/fd`.
            let fd_directory = format!("/proc/{}/fd", sleep_process.pid().as_raw_pid());
            wait_until("the child holds no descriptor of the loop", || {
                fs::read_dir(&fd_directory).unwrap().count() < inherited
            });
            assert_eq!(exchange(&client, b"after"), b"after");
            server.close();
            std::net::TcpListener::bind(server.local_addr()).unwrap();
            assert!(sleep_process.is_running());
        });
    }
);
