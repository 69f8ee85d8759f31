//! A connection whose handshake the kernel has completed is served, however its listener closes.

use std::io::Write;
use std::net::{SocketAddr, TcpStream};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use ringloop::Server;

use super::manual_loop::*;

const STOP_FUNCTIONS: [fn(&ManualLoop, &Server); 2] =
    [|manual, _| manual.shutdown_gracefully(Duration::ZERO, HOUR).unwrap(), |_, server| server.close()];

fn connect_and_send_requests(address: SocketAddr, count: usize) -> Vec<TcpStream> {
    let clients: Vec<_> = (0..count).map(|_| connect(address)).collect();
    clients.iter().for_each(|mut client| client.write_all(b"?").unwrap());
    clients
}

#[track_caller]
fn assert_replies(clients: Vec<TcpStream>) {
    clients.into_iter().for_each(|client| assert_eq!(read_exactly(client, 1), b"?"));
}

on_both_backends!(
    fn each_waiting_client_is_served_by_the_old_server_or_its_successor(backend: Backend) {
        for (stop, limit) in STOP_FUNCTIONS.into_iter().flat_map(|stop| [(stop, usize::MAX), (stop, 3)]) {
            for turns in 0..3 {
                let old = ManualLoop::new(backend);
                let (listener, address) = bind_loopback_listener();
                let options = Options::new().max_connections(limit);
                let server = old.listen_with(listener.try_clone().unwrap(), options, || Echo).unwrap();
                old.run_until_idle();
                let clients = connect_and_send_requests(address, 100);
                (0..turns).for_each(|_| old.turn(Duration::ZERO));
                stop(&old, &server);
                let new = build_loop(backend);
                new.listen(listener, || Echo).unwrap();
                old.with_peer(|| assert_replies(clients));
            }
        }
    }

    fn the_backlog_is_served_when_its_listener_closes(backend: Backend) {
        for stop in STOP_FUNCTIONS {
            let manual = ManualLoop::new(backend);
            let server = manual.listen(ANY_PORT, || Echo).unwrap();
            manual.run_until_idle();
            let clients = connect_and_send_requests(server.local_addr(), 100);
            stop(&manual, &server);
            manual.with_peer(|| assert_replies(clients));
        }
    }

    fn the_backlog_of_a_unix_listener_is_served_too(backend: Backend) {
        let manual = ManualLoop::new(backend);
        let directory = tempfile::tempdir().unwrap();
        let server = manual.listen(directory.path().join("socket"), || Echo).unwrap();
        let clients = [(); 20].map(|()| UnixStream::connect(server.local_addr()).unwrap());
        clients.iter().for_each(|mut client| client.write_all(b"?").unwrap());
        manual.shutdown_gracefully(Duration::ZERO, HOUR).unwrap();
        assert_eq!(manual.with_peer(|| clients.map(read_to_end)), [b"?"; 20]);
    }

    fn the_backlog_of_every_loop_is_served_with_and_without_reuse_port(backend: Backend) {
        for (reuse_port, shuts_down) in [(false, false), (false, true), (true, false), (true, true)] {
            let group = build_group(backend, 2);
            let server = group.listen_with(ANY_PORT, Options::new().reuse_port(reuse_port), || Echo).unwrap();
            let block_guards: Vec<_> = group.loops().iter().map(block_loop).collect();
            let clients = connect_and_send_requests(server.local_addr(), 100);
            if shuts_down {
                begin_shutdown(&group);
            }
            drop(block_guards);
            server.close();
            assert_replies(clients);
        }
    }

    fn restarts_under_load_lose_no_request(backend: Backend) {
        let (listener, address) = bind_loopback_listener();
        let reply_count = AtomicUsize::new(0);
        thread::scope(|scope| {
            let clients = [(); 3].map(|()| {
                scope.spawn(|| {
                    for _ in 0..200 {
                        assert_replies(connect_and_send_requests(address, 1));
                        reply_count.fetch_add(1, SeqCst);
                    }
                })
            });
            let is_done = || clients.iter().all(|client| client.is_finished());
            while !is_done() {
                let group = build_group(backend, 2);
                let before = reply_count.load(SeqCst);
                group.listen(listener.try_clone().unwrap(), || Echo).unwrap();
                wait_until("the new group has sent more than 10 replies", || {
                    reply_count.load(SeqCst) > before + 10 || is_done()
                });
            }
        });
    }
);
