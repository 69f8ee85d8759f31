//! UDP sockets that share a port, close, or drain at a shutdown.

use std::net::{Ipv4Addr, SocketAddr, UdpSocket};
use std::os::unix::net::UnixDatagram;
use std::sync::mpsc::channel;

use ringloop::socket2::SockRef;
use ringloop::{Datagram, DatagramHandler, Interest, Udp, UdpOptions, local};

use crate::support::*;

/// A handler that implements `on_datagram` with a closure.
struct OnDatagram<F>(F);

fn on_datagram<F: FnMut(&Udp, Datagram<'_>) + 'static>(callback: F) -> OnDatagram<F> {
    OnDatagram(callback)
}

impl<F: FnMut(&Udp, Datagram<'_>) + 'static> DatagramHandler for OnDatagram<F> {
    fn on_datagram(&mut self, socket: &Udp, datagram: Datagram<'_>) {
        self.0(socket, datagram);
    }
}

fn create_echo() -> impl DatagramHandler {
    on_datagram(|socket, datagram| socket.send_to(datagram.data, datagram.from).unwrap())
}

const BROADCAST: Ipv4Addr = Ipv4Addr::new(127, 255, 255, 255);
const MULTICAST: Ipv4Addr = Ipv4Addr::new(239, 255, 70, 9);

/// Its broadcasts and multicasts stay on loopback.
fn create_broadcast_client() -> UdpSocket {
    let (client, _) = bind_std_udp(ANY_PORT);
    client.set_broadcast(true).unwrap();
    client.set_multicast_ttl_v4(0).unwrap();
    SockRef::from(&client).set_multicast_if_v4(&Ipv4Addr::LOCALHOST).unwrap();
    client
}

on_both_backends!(
    fn reuse_port_delivers_each_broadcast_multicast_and_unicast_once(backend: Backend) {
        let all_destinations = [BROADCAST, MULTICAST, Ipv4Addr::LOCALHOST, Ipv4Addr::new(127, 0, 0, 2)];
        for (address, destinations) in [
            ("0.0.0.0:0", &all_destinations[..]),
            ("[::]:0", &all_destinations),
            ("127.255.255.255:0", &[BROADCAST]),
            ("239.255.70.9:0", &[MULTICAST]),
        ] {
            let group = build_group(backend, 3);
            let (sender, deliveries) = channel();
            let options = UdpOptions::new().reuse_port(true).configure_socket(|socket| {
                bind_to_loopback(socket)?;
                socket.join_multicast_v4(&MULTICAST, &Ipv4Addr::LOCALHOST)
            });
            let factory = move || {
                let sender = sender.clone();
                on_datagram(move |_, datagram| sender.send(datagram.data[0]).unwrap())
            };
            let port = group.bind_udp_with(address, options, factory).unwrap().local_addr().port();
            // Each client has its own source port, so the unicasts reach every loop.
            for (number, &destination) in (0..40).zip(destinations.iter().cycle()) {
                create_broadcast_client().send_to(&[number], (destination, port)).unwrap();
            }
            let mut numbers: Vec<_> = (0..40).map(|_| receive_event(&deliveries)).collect();
            // The drain delivers any duplicate that is still in a socket.
            begin_shutdown(&group);
            assert!(group.await_termination(TEST_TIMEOUT).unwrap());
            numbers.extend(deliveries.try_iter());
            numbers.sort_unstable();
            assert_eq!(numbers, Vec::from_iter(0..40), "bound to {address}");
        }
    }

    fn the_next_loop_delivers_broadcasts_after_the_first_has_closed_its_socket(backend: Backend) {
        let group = build_group(backend, 2);
        let client = create_broadcast_client();
        let options = UdpOptions::new().reuse_port(true).configure_socket(bind_to_loopback);
        let (closed_tx, closed_rx) = channel();
        let first_thread = call_on_loop(&group.loops()[0], || std::thread::current().id());
        let factory = move || {
            let closed_tx = closed_tx.clone();
            let is_first_loop = std::thread::current().id() == first_thread;
            on_datagram(move |socket, datagram| {
                if datagram.data == b"close" && is_first_loop {
                    socket.close();
                    closed_tx.send(()).unwrap();
                } else if datagram.data == b"ping" {
                    socket.send_to(b"pong", datagram.from).unwrap();
                }
            })
        };
        let port = group.bind_udp_with("0.0.0.0:0", options, factory).unwrap().local_addr().port();
        client.send_to(b"close", (BROADCAST, port)).unwrap();
        receive_event(&closed_rx);
        client.send_to(b"ping", (BROADCAST, port)).unwrap();
        assert_eq!(receive(&client), b"pong");
    }

    fn close_sends_the_queue_and_frees_the_port_before_it_returns(backend: Backend) {
        let event_loop = build_loop(backend);
        let (sender, results) = channel();
        let handler = on_datagram(move |socket, datagram| {
            socket.send_to(b"last reply", datagram.from).unwrap();
            socket.close();
            sender.send(local::bind_udp(socket.local_addr(), create_echo()).map(drop)).unwrap();
        });
        // A dedicated loopback address, so that no other test can bind the port while it is free.
        let client =
            connect_udp_client(event_loop.bind_udp("127.0.74.1:0", || handler).unwrap().local_addr());
        client.send(b"close").unwrap();
        receive_event(&results).unwrap();
        assert_eq!(receive(&client), b"last reply");
        client.send(b"successor").unwrap();
        assert_eq!(receive(&client), b"successor");
    }

    fn sockets_that_never_empty_neither_prevent_a_shutdown_nor_starve_another(backend: Backend) {
        let event_loop = build_loop(backend);
        let client = call_on_loop(&event_loop, || {
            // Each socket echoes to itself. The lengths differ so that GSO does not coalesce the datagrams.
            let start_flood = || {
                let socket = local::bind_udp(ANY_PORT, create_echo()).unwrap();
                (0..100).for_each(|length| socket.send_to(&[0; 100][..length], socket.local_addr()).unwrap());
                socket.flush();
            };
            start_flood();
            let address: SocketAddr = local::bind_udp(ANY_PORT, create_echo()).unwrap().local_addr();
            start_flood();
            let client = connect_udp_client(address);
            (0..150).for_each(|number| _ = client.send(&[number]).unwrap());
            local::event_loop().unwrap().shutdown_now();
            client
        });
        (0..150).for_each(|number| assert_eq!(receive(&client), [number]));
        assert!(event_loop.await_termination(TEST_TIMEOUT).unwrap());
    }

    fn a_full_datagram_socket_is_reported_writable_once_its_peer_has_read(backend: Backend) {
        let event_loop = build_loop(backend);
        let (sender, events) = channel();
        let (socket, peer) = UnixDatagram::pair().unwrap();
        socket.set_nonblocking(true).unwrap();
        let datagram_count = std::iter::from_fn(|| socket.send(b"?").ok()).count();
        call_on_loop(&event_loop, || {
            local::watch(socket, Interest::WRITABLE, move |socket, _| {
                while socket.send(b"?").is_ok() {}
                sender.send(()).unwrap();
                std::ops::ControlFlow::Continue(())
            })
            .unwrap();
        });
        assert_no_spin(&event_loop);
        assert!(events.try_recv().is_err());
        (0..datagram_count).for_each(|_| _ = peer.recv(&mut [0]).unwrap());
        receive_event(&events);
    }
);
