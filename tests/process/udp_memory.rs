//! UDP allocates nothing per datagram, and releases its buffer pages after a burst.

use std::net::UdpSocket;

use crate::support::*;
use ringloop::{Datagram, DatagramHandler, EventLoop, Udp, UdpOptions};

struct AckHandler;

impl DatagramHandler for AckHandler {
    fn on_datagram(&mut self, socket: &Udp, datagram: Datagram<'_>) {
        socket.send_to(&datagram.data[..1], datagram.from).unwrap();
    }
}

fn start_server_and_connect(event_loop: &EventLoop) -> UdpSocket {
    let options = UdpOptions::new().configure_socket(|socket| socket.set_recv_buffer_size(1024 * KIB));
    let server = event_loop.bind_udp_with(ANY_PORT, options, || AckHandler).unwrap();
    connect_udp_client(server.local_addr())
}

/// Sends `count` datagrams while the loop is blocked, so that it receives them as one burst.
fn send_burst(event_loop: &EventLoop, client: &UdpSocket, count: usize, data: &[u8]) {
    let block_guard = block_loop(event_loop);
    (0..count).for_each(|_| _ = client.send(data).unwrap());
    drop(block_guard);
    (0..count).for_each(|_| assert_eq!(client.recv(&mut [0; 2]).unwrap(), 1));
}

fn read_resident_bytes() -> usize {
    read_proc_value("/proc/self/smaps_rollup", "Anonymous:") * KIB
}

on_both_backends!(
    fn a_datagram_costs_no_allocation(backend: Backend) {
        let event_loop = build_loop(backend);
        let client = start_server_and_connect(&event_loop);
        let allocations_after = |datagrams| {
            (0..datagrams).for_each(|_| _ = client.send(b"ping").and(client.recv(&mut [0])).unwrap());
            call_on_loop(&event_loop, allocations::count)
        };
        let count_allocations = |datagrams| {
            allocations::min_over_rounds(|| {
                let before = allocations_after(0);
                allocations_after(datagrams) - before
            })
        };
        // `call_on_loop` allocates too, which the round with no datagrams measures.
        assert_eq!(count_allocations(200), count_allocations(0));
    }

    fn idle_sockets_retain_little_memory_after_large_datagrams(backend: Backend) {
        run_in_child(|| {
            let event_loop = build_loop(backend);
            let large = vec![1; 60 * KIB];
            send_burst(&event_loop, &start_server_and_connect(&event_loop), 1, b"small");
            let before = read_resident_bytes();
            let clients: Vec<_> = (0..20).map(|_| start_server_and_connect(&event_loop)).collect();
            clients.iter().for_each(|client| send_burst(&event_loop, client, 1, b"small"));
            let idle = read_resident_bytes();
            assert!(idle < before + 256 * KIB, "20 sockets took {} bytes", idle - before);
            send_burst(&event_loop, &clients[0], 5, &large);
            // A round that exceeds its quantum copies the remaining datagrams, and the allocator may keep those
            // pages. The 300 KiB in the loop's own buffer must be released in either case.
            let limit = (idle + 128 * KIB).max(read_resident_bytes() - 200 * KIB);
            wait_until("the pages are released", || read_resident_bytes() < limit);
        });
    }
);
