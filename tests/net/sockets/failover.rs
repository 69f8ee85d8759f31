//! New clients of a group while one of its loops is stalled.

use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::mpsc::Sender;

use ringloop::{EventLoop, EventLoopGroup, Options};

use crate::support::*;

/// Blocks `event_loop` until the result is dropped. Returns once the watchdog has detected the stall.
fn stall_loop(event_loop: &EventLoop) -> Sender<()> {
    let stall_count = event_loop.metrics().stalls;
    let release = block_loop(event_loop);
    wait_until("the stall is counted", || event_loop.metrics().stalls > stall_count);
    release
}

/// Each client stays connected, so that the stalled loop has the fewest connections.
fn connect_served_clients(address: SocketAddr) -> Vec<TcpStream> {
    let connect_client = |_| {
        let client = connect(address);
        assert_echoes(&client, b"hello");
        client
    };
    (0..20).map(connect_client).collect()
}

/// Waits until every loop has opened its listener.
fn wait_for_loops(group: &EventLoopGroup) {
    group.loops().iter().for_each(|event_loop| call_on_loop(event_loop, || ()));
}

on_both_backends!(
    fn new_clients_are_served_whichever_loop_is_stalled(backend: Backend) {
        for reuse_port in [false, true] {
            let group = build_group(backend, 2);
            let options = Options::new().reuse_port(reuse_port);
            let address = group.listen_with(ANY_PORT, options, || Echo).unwrap().local_addr();
            for event_loop in group.loops() {
                wait_for_loops(&group);
                let _release = stall_loop(event_loop);
                connect_served_clients(address);
            }
        }
    }

    fn a_loop_gets_clients_again_after_its_stall(backend: Backend) {
        let group = build_group(backend, 2);
        let address = group.listen(ANY_PORT, || Echo).unwrap().local_addr();
        let release = stall_loop(&group.loops()[0]);
        let mut clients = connect_served_clients(address);
        assert_eq!(group.loops()[0].metrics().connections, 0);
        drop(release);
        wait_until("the first loop has a connection", || {
            clients.push(connect(address));
            assert_echoes(clients.last().unwrap(), b"hello");
            group.loops()[0].metrics().connections > 0
        });
    }

    fn the_failover_listener_honours_a_pause_and_frees_the_port_on_close(backend: Backend) {
        let group = build_group(backend, 2);
        // A dedicated loopback address, so that no other test can bind the port while it is free.
        let server = group.listen("127.0.72.1:0", || Echo).unwrap();
        let address = server.local_addr();
        let failover_loop = &group.loops()[1];
        let release = stall_loop(&group.loops()[0]);
        let _clients = connect_served_clients(address);
        server.pause();
        assert_no_spin(failover_loop);
        let waiting_client = connect(address);
        assert_no_spin(failover_loop);
        assert_eq!(failover_loop.metrics().connections, 20);
        server.resume();
        assert_echoes(&waiting_client, b"resumed");
        drop(release);
        server.close();
        TcpListener::bind(address).unwrap();
    }
);
