//! Datagrams arrive intact and in order, and every failure is reported.

use std::cell::OnceCell;
use std::io::ErrorKind::{AddrInUse, BrokenPipe, ConnectionRefused};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, UdpSocket};
use std::sync::mpsc::{Receiver, Sender, channel};

use crate::support::*;
use ringloop::socket2::{Domain, SockRef, Socket, Type};
use ringloop::{Datagram, DatagramHandler, Error, ErrorKind, Udp, UdpOptions, local};

/// Echoes datagrams. It panics on `panic`, and closes the socket after echoing `close`.
struct EchoDatagrams;

impl DatagramHandler for EchoDatagrams {
    fn on_datagram(&mut self, socket: &Udp, datagram: Datagram<'_>) {
        assert_ne!(datagram.data, b"panic");
        socket.send_to(datagram.data, datagram.from).unwrap();
        if datagram.data == b"close" {
            socket.close();
        }
    }
}

#[derive(Debug, PartialEq)]
enum UdpEvent {
    Open,
    Datagram(Vec<u8>),
    Truncated(Vec<u8>, usize),
    Failure(ErrorKind, String),
    Close,
}

#[derive(Clone)]
struct UdpEventRecorder(Sender<UdpEvent>);

impl DatagramHandler for UdpEventRecorder {
    fn on_open(&mut self, _: &Udp) {
        self.0.send(UdpEvent::Open).ok();
    }

    fn on_datagram(&mut self, _: &Udp, datagram: Datagram<'_>) {
        let data = datagram.data.to_vec();
        let length = datagram.full_length;
        self.0
            .send(if datagram.is_truncated() {
                UdpEvent::Truncated(data, length)
            } else {
                UdpEvent::Datagram(data)
            })
            .ok();
    }

    fn on_error(&mut self, _: &Udp, error: Error) {
        self.0.send(UdpEvent::Failure(error.kind(), error.to_string())).ok();
    }

    fn on_close(&mut self, _: &Udp) {
        self.0.send(UdpEvent::Close).ok();
    }
}

fn make_recorder() -> (UdpEventRecorder, Receiver<UdpEvent>) {
    let (sender, events) = channel();
    (UdpEventRecorder(sender), events)
}

fn datagram_event(data: &[u8]) -> UdpEvent {
    UdpEvent::Datagram(data.to_vec())
}

#[track_caller]
fn assert_echoes_datagram(client: &UdpSocket, data: &[u8]) {
    client.send(data).unwrap();
    assert!(receive(client) == data, "the echo of {} bytes differs", data.len());
}

fn make_loopback_options() -> UdpOptions {
    UdpOptions::new().configure_socket(bind_to_loopback)
}

/// Sends each datagram's source address on the channel, so that the test can reply later.
#[derive(Clone)]
struct SourceReporter(Sender<SocketAddr>);

impl DatagramHandler for SourceReporter {
    fn on_datagram(&mut self, socket: &Udp, datagram: Datagram<'_>) {
        local::state::<OnceCell<Udp>>().get_or_init(|| socket.clone());
        self.0.send(datagram.from).unwrap();
    }
}

/// Binds a port that answers with ICMP port unreachable, since the socket is connected to itself.
fn bind_refusing_socket() -> (UdpSocket, SocketAddr) {
    let (socket, address) = bind_std_udp(ANY_PORT);
    socket.connect(address).unwrap();
    (socket, address)
}

#[track_caller]
fn receive_with_sender(socket: &UdpSocket) -> (Vec<u8>, SocketAddr) {
    let (_, sender) = socket.peek_from(&mut []).unwrap();
    (receive(socket), sender)
}

on_both_backends!(
    fn a_wildcard_socket_replies_from_the_destination_address_of_each_request(backend: Backend) {
        let event_loop = build_loop(backend);
        for wildcard in ["0.0.0.0:0", "[::]:0"] {
            let server =
                event_loop.bind_udp_with(wildcard, make_loopback_options(), || EchoDatagrams).unwrap();
            let port = server.local_addr().port();
            let (client, _) = bind_std_udp(ANY_PORT);
            let destinations = [2, 1, 3].map(|host| SocketAddr::from(([127, 0, 0, host], port)));
            let block_guard = block_loop(&event_loop);
            destinations.iter().for_each(|address| _ = client.send_to(b"?", address).unwrap());
            drop(block_guard);
            assert_eq!(destinations.map(|_| receive_with_sender(&client).1), destinations);
            if server.local_addr().is_ipv6() {
                assert_echoes_datagram(&connect_udp_client((Ipv6Addr::LOCALHOST, port).into()), b"over IPv6");
            }
        }
    }

    fn a_deferred_reply_is_sent_from_the_destination_address_of_its_request(backend: Backend) {
        let event_loop = build_loop(backend);
        let (sender, senders) = channel();
        let server = event_loop
            .bind_udp_with("0.0.0.0:0", make_loopback_options(), || SourceReporter(sender))
            .unwrap();
        let clients =
            [2, 3].map(|host| connect_udp_client(([127, 0, 0, host], server.local_addr().port()).into()));
        clients.iter().for_each(|client| _ = client.send(b"?").unwrap());
        for (client, to) in clients.iter().zip([receive_event(&senders), receive_event(&senders)]) {
            server.send_to(b"handle", to).unwrap();
            call_on_loop(&event_loop, move || {
                local::state::<OnceCell<Udp>>().get().unwrap().send_to(b"task", to).unwrap()
            });
            assert_eq!([receive(client), receive(client)], [&b"handle"[..], b"task"]);
        }
    }

    fn a_handle_replies_from_the_correct_source_address_for_every_loop(backend: Backend) {
        let group = build_group(backend, 2);
        let (sender, senders) = channel();
        let options = make_loopback_options().reuse_port(true);
        let server =
            group.bind_udp_with("0.0.0.0:0", options, move || SourceReporter(sender.clone())).unwrap();
        let (client, _) = bind_std_udp(ANY_PORT);
        for host in 1..=32 {
            let destination = SocketAddr::from(([127, 0, 0, host], server.local_addr().port()));
            client.send_to(b"?", destination).unwrap();
            server.send_to(b"!", receive_event(&senders)).unwrap();
            assert_eq!(receive_with_sender(&client).1, destination);
        }
    }

    fn a_datagram_queued_before_adoption_is_answered_from_its_destination(backend: Backend) {
        let socket = Socket::new(Domain::IPV4, Type::DGRAM, None).unwrap();
        socket.bind_device(Some(b"lo")).unwrap();
        socket.bind(&SocketAddr::from(([0; 4], 0)).into()).unwrap();
        let socket = UdpSocket::from(socket);
        let client = connect_udp_client(([127, 0, 0, 2], socket.local_addr().unwrap().port()).into());
        client.send(b"early").unwrap();
        let event_loop = build_loop(backend);
        event_loop.bind_udp(socket, || EchoDatagrams).unwrap();
        assert_eq!(receive(&client), b"early");
    }

    fn a_broadcast_or_a_multicast_is_answered_from_a_unicast_address(backend: Backend) {
        const GROUP: Ipv4Addr = Ipv4Addr::new(239, 255, 70, 3);
        let event_loop = build_loop(backend);
        let (client, _) = bind_std_udp(ANY_PORT);
        client.set_broadcast(true).and(client.set_multicast_ttl_v4(0)).unwrap();
        SockRef::from(&client).set_multicast_if_v4(&Ipv4Addr::LOCALHOST).unwrap();
        for wildcard in ["0.0.0.0:0", "[::]:0"] {
            let options = make_loopback_options().join_multicast_v4(GROUP, Ipv4Addr::LOCALHOST);
            let port =
                event_loop.bind_udp_with(wildcard, options, || EchoDatagrams).unwrap().local_addr().port();
            for destination in [Ipv4Addr::new(127, 255, 255, 255), GROUP] {
                client.send_to(b"?", (destination, port)).unwrap();
                assert_eq!(receive_with_sender(&client).1, (Ipv4Addr::LOCALHOST, port).into());
            }
        }
    }

    fn the_error_queue_is_reported_once_and_leaves_the_loop_idle(backend: Backend) {
        let event_loop = build_loop(backend);
        let (recorder, events) = make_recorder();
        let options = UdpOptions::new()
            .configure_socket(|socket| set_option(socket, libc::IPPROTO_IP, libc::IP_RECVERR, 1));
        let socket = event_loop.bind_udp_with(ANY_PORT, options, || recorder).unwrap();
        let (_bound_socket, refusing) = bind_refusing_socket();
        let (peer, listening) = bind_std_udp(ANY_PORT);
        assert_eq!(receive_event(&events), UdpEvent::Open);
        let block_guard = block_loop(&event_loop);
        socket.send_to(b"refused", refusing).and(socket.send_to(b"welcome", listening)).unwrap();
        drop(block_guard);
        assert_eq!(receive(&peer), b"welcome");
        let UdpEvent::Failure(ErrorKind::Io(ConnectionRefused), message) = receive_event(&events) else {
            panic!("expected a ConnectionRefused error")
        };
        assert!(message.contains(&refusing.to_string()), "{message}");
        let before = event_loop.metrics().turns;
        let timer = event_loop.schedule(50 * MILLISECOND, || local::event_loop().unwrap().metrics().turns);
        assert!(timer.unwrap().join().unwrap() - before < 10, "the loop spins");
        assert!(events.try_recv().is_err());
    }

    fn every_refusal_in_a_batch_is_reported(backend: Backend) {
        let event_loop = build_loop(backend);
        let (recorder, events) = make_recorder();
        let (_bound_socket, refusing) = bind_refusing_socket();
        let handle = call_on_loop(&event_loop, move || {
            let socket = local::connect_udp(refusing, recorder).unwrap();
            // GSO would coalesce equal lengths into one packet, which causes only one ICMP error.
            (0..10).for_each(|length| socket.send(&[0; 10][..length]).unwrap());
            socket.handle()
        });
        (0..10).for_each(|_| handle.send(b"anyone?").unwrap());
        handle.close();
        let is_refusal =
            |event: &UdpEvent| matches!(event, UdpEvent::Failure(ErrorKind::Io(ConnectionRefused), _));
        assert_eq!(events.iter().filter(is_refusal).count(), 20);
    }

    fn errors_over_the_limit_are_summarised_in_one_final_error(backend: Backend) {
        let event_loop = build_loop(backend);
        let (recorder, events) = make_recorder();
        call_on_loop(&event_loop, move || {
            let socket = local::bind_udp(ANY_PORT, recorder).unwrap();
            (0..1100).for_each(|_| socket.send_to(b"to port zero", ANY_PORT.parse().unwrap()).unwrap());
            socket.close();
        });
        let events: Vec<_> = events.iter().collect();
        let [UdpEvent::Open, individual_errors @ .., UdpEvent::Failure(_, last), UdpEvent::Close] =
            &events[..]
        else {
            panic!("the events are out of order")
        };
        assert!(last.contains(&format!("{} more datagrams", 1100 - individual_errors.len())), "{last}");
    }

    fn datagrams_that_arrived_before_a_shutdown_are_answered(backend: Backend) {
        let event_loop = build_loop(backend);
        let client = call_on_loop(&event_loop, || {
            let client = connect_udp_client(local::bind_udp(ANY_PORT, EchoDatagrams).unwrap().local_addr());
            (0..200).for_each(|number| _ = client.send(&[number]).unwrap());
            local::event_loop().unwrap().shutdown_now();
            client
        });
        (0..200).for_each(|number| assert_eq!(receive(&client), [number]));
    }

    fn sockets_can_be_opened_through_every_api_until_termination(backend: Backend) {
        let group = build_group(backend, 1);
        let event_loop = group.next();
        // The graceful shutdown lasts until this blocking job returns.
        let (release, released) = channel::<()>();
        call_on_loop(event_loop, || local::spawn_blocking(move || released.recv(), drop).unwrap());
        group.shutdown_gracefully(std::time::Duration::ZERO, TEST_TIMEOUT).unwrap();

        let (peer, to) = bind_std_udp(ANY_PORT);
        let addresses = [
            group.bind_udp(ANY_PORT, || EchoDatagrams).unwrap().local_addr(),
            event_loop.connect_udp(to, EchoDatagrams).unwrap().local_addr(),
            call_on_loop(event_loop, || local::bind_udp(ANY_PORT, EchoDatagrams).unwrap().local_addr()),
        ];
        for address in addresses {
            peer.send_to(b"ping", address).unwrap();
            assert_eq!(receive(&peer), b"ping");
        }

        drop(release);
        assert!(group.await_termination(TEST_TIMEOUT).unwrap());
        assert_eq!(group.bind_udp(ANY_PORT, || EchoDatagrams).unwrap_err().kind(), ErrorKind::ShutDown);
    }

    fn a_socket_closed_before_its_loop_registers_it_still_closes(backend: Backend) {
        let event_loop = build_loop(backend);
        let (recorder, events) = make_recorder();
        call_on_loop(&event_loop, || {
            local::event_loop().unwrap().bind_udp(ANY_PORT, || recorder).unwrap().close()
        });
        assert_eq!([receive_event(&events), receive_event(&events)], [UdpEvent::Open, UdpEvent::Close]);
    }

    fn datagrams_of_every_size_are_echoed_over_ipv4_and_ipv6(backend: Backend) {
        let group = build_group(backend, 1);
        for (address, max_len) in [(ANY_PORT, 65_507), ("[::1]:0", 65_527)] {
            let client = connect_udp_client(group.bind_udp(address, || EchoDatagrams).unwrap().local_addr());
            for length in [0, 1, 0, 1472, 4097, max_len, 2] {
                assert_echoes_datagram(&client, &random_bytes(length as u64, length));
            }
        }
    }

    fn a_burst_is_served_in_order_in_batches_and_over_several_turns(backend: Backend) {
        let event_loop = build_loop(backend);
        let client =
            connect_udp_client(event_loop.bind_udp(ANY_PORT, || EchoDatagrams).unwrap().local_addr());
        let block_guard = block_loop(&event_loop);
        let before = event_loop.metrics();
        (0..200u8).for_each(|number| _ = client.send(&[number]).unwrap());
        drop(block_guard);
        (0..200).for_each(|number| assert_eq!(receive(&client), [number]));
        let after = call_on_loop(&event_loop, || local::event_loop().unwrap().metrics());
        assert!(
            after.turns - before.turns >= 200 / 64,
            "one socket received more than 64 datagrams per turn"
        );
        assert!(after.system_calls - before.system_calls < 200, "the calls were not batched");
    }

    fn a_datagram_over_max_datagram_is_truncated_and_flagged(backend: Backend) {
        let event_loop = build_loop(backend);
        let (recorder, events) = make_recorder();
        let server =
            event_loop.bind_udp_with(ANY_PORT, UdpOptions::new().max_datagram(4), || recorder).unwrap();
        let client = connect_udp_client(server.local_addr());
        client.send(b"four").and(client.send(b"eleven more")).unwrap();
        let expected = [UdpEvent::Open, datagram_event(b"four"), UdpEvent::Truncated(b"elev".to_vec(), 11)];
        assert_eq!([(); 3].map(|()| receive_event(&events)), expected);
    }

    fn a_connected_socket_receives_only_from_its_peer(backend: Backend) {
        let event_loop = build_loop(backend);
        let (recorder, events) = make_recorder();
        let (peer, peer_address) = bind_std_udp(ANY_PORT);
        let handle = event_loop.connect_udp(peer_address, recorder).unwrap();
        assert_eq!(handle.peer_addr(), Some(peer_address));
        handle.send(b"from another thread").unwrap();
        assert_eq!(receive(&peer), b"from another thread");
        bind_std_udp(ANY_PORT).0.send_to(b"stranger", handle.local_addr()).unwrap();
        peer.send_to(b"peer", handle.local_addr()).unwrap();
        assert_eq!(
            [receive_event(&events), receive_event(&events)],
            [UdpEvent::Open, datagram_event(b"peer")]
        );
    }

    fn port_unreachable_is_reported_and_the_socket_stays_usable(backend: Backend) {
        let event_loop = build_loop(backend);
        let (recorder, events) = make_recorder();
        let (peer, peer_address) = bind_refusing_socket();
        let handle = call_on_loop(&event_loop, move || {
            let socket = local::connect_udp(peer_address, recorder).unwrap();
            socket.send(b"anyone?").unwrap();
            socket.handle()
        });
        assert_eq!(receive_event(&events), UdpEvent::Open);
        assert!(matches!(receive_event(&events), UdpEvent::Failure(ErrorKind::Io(ConnectionRefused), _)));
        peer.connect(handle.local_addr()).and(peer.send(b"now")).unwrap();
        assert_eq!(receive_event(&events), datagram_event(b"now"));
    }

    fn an_error_for_an_earlier_datagram_does_not_drop_the_next_one(backend: Backend) {
        let event_loop = build_loop(backend);
        let (recorder, _events) = make_recorder();
        let (peer, peer_address) = bind_refusing_socket();
        let peer = call_on_loop(&event_loop, move || {
            let socket = local::connect_udp(peer_address, recorder).unwrap();
            socket.send(b"refused").unwrap();
            socket.flush();
            peer.connect(socket.local_addr()).unwrap();
            socket.send(b"welcome").unwrap();
            socket.flush();
            peer
        });
        assert_eq!(receive(&peer), b"welcome");
    }

    fn an_unsendable_datagram_is_reported_and_the_rest_of_its_batch_is_sent(backend: Backend) {
        let event_loop = build_loop(backend);
        let (recorder, events) = make_recorder();
        let (peer, to) = bind_std_udp(ANY_PORT);
        call_on_loop(&event_loop, move || {
            let socket = local::bind_udp(ANY_PORT, recorder).unwrap();
            assert!(socket.send(b"to nobody").is_err());
            assert!(socket.send_to(&[0; 65_536], to).is_err());
            [&b"before"[..], &[0; 65_508], b"after"]
                .iter()
                .for_each(|data| socket.send_to(data, to).unwrap());
        });
        assert_eq!([receive(&peer), receive(&peer)], [&b"before"[..], b"after"]);
        assert_eq!(receive_event(&events), UdpEvent::Open);
        let UdpEvent::Failure(_, message) = receive_event(&events) else { panic!("no failure was reported") };
        assert!(message.contains(&format!("65508 bytes to {to}")), "{message}");
    }

    fn an_adopted_socket_sends_without_a_bind_and_receives_the_reply(backend: Backend) {
        let event_loop = build_loop(backend);
        let (recorder, events) = make_recorder();
        let server = event_loop.bind_udp(bind_std_udp(ANY_PORT).0, || EchoDatagrams).unwrap();
        let unbound = UdpSocket::from(Socket::new(Domain::IPV4, Type::DGRAM, None).unwrap());
        let client = event_loop.bind_udp(unbound, || recorder).unwrap();
        assert_ne!(client.local_addr().port(), 0);
        client.send_to(b"hello", server.local_addr()).unwrap();
        assert_eq!(
            [receive_event(&events), receive_event(&events)],
            [UdpEvent::Open, datagram_event(b"hello")]
        );
    }

    fn invalid_addresses_are_named_in_the_error(backend: Backend) {
        let event_loop = build_loop(backend);
        let (_bound_socket, used_address) = bind_std_udp(ANY_PORT);
        let error = event_loop.bind_udp(used_address, || EchoDatagrams).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Io(AddrInUse));
        assert!(error.to_string().contains(&used_address.to_string()), "{error}");
        let error = event_loop.connect_udp("no-port", EchoDatagrams).unwrap_err();
        assert!(error.kind() == ErrorKind::InvalidInput && error.to_string().contains("no-port"), "{error}");
        let error = event_loop.bind_udp(TcpListener::bind(ANY_PORT).unwrap(), || EchoDatagrams).unwrap_err();
        assert!(error.to_string().contains("not a datagram socket"), "{error}");
        let options = UdpOptions::new().join_multicast_v4(Ipv4Addr::LOCALHOST, Ipv4Addr::LOCALHOST);
        let error = event_loop.bind_udp_with(ANY_PORT, options, || EchoDatagrams).unwrap_err();
        assert!(error.to_string().contains("multicast group 127.0.0.1"), "{error}");
    }

    fn a_hostname_is_resolved_off_the_loop_and_rejected_on_it(backend: Backend) {
        let event_loop = build_loop(backend);
        assert_echoes_datagram(
            &connect_udp_client(event_loop.bind_udp("localhost:0", || EchoDatagrams).unwrap().local_addr()),
            b"named",
        );
        let error = call_on_loop(&event_loop, || local::bind_udp("localhost:0", EchoDatagrams).unwrap_err());
        assert_eq!(error.kind(), ErrorKind::WrongThread);
        assert_eq!(local::bind_udp(ANY_PORT, EchoDatagrams).unwrap_err().kind(), ErrorKind::WrongThread);
    }

    fn multicast_reaches_each_member_once_until_it_leaves(backend: Backend) {
        const GROUP: Ipv4Addr = Ipv4Addr::new(239, 255, 70, 1);
        let group = build_group(backend, 2);
        let options = UdpOptions::new().reuse_port(true).join_multicast_v4(GROUP, Ipv4Addr::LOCALHOST);
        let (first, first_events) = make_recorder();
        let (second, second_events) = make_recorder();
        let address =
            group.bind_udp_with((GROUP, 0), options.clone(), move || first.clone()).unwrap().local_addr();
        let (sender, _) = bind_std_udp(ANY_PORT);
        SockRef::from(&sender).set_multicast_if_v4(&Ipv4Addr::LOCALHOST).unwrap();
        sender.set_multicast_ttl_v4(0).unwrap();
        call_on_loop(group.next(), move || {
            let member = local::bind_udp_with(address, options, second).unwrap();
            let publish = |data: &[u8]| sender.send_to(data, address).unwrap();
            publish(b"one");
            member.with_socket(|socket| socket.leave_multicast_v4(&GROUP, &Ipv4Addr::LOCALHOST)).unwrap();
            publish(b"two");
            member.with_socket(|socket| socket.join_multicast_v4(&GROUP, &Ipv4Addr::LOCALHOST)).unwrap();
            publish(b"three");
        });
        assert_eq!(
            [(); 4].map(|()| receive_event(&first_events)),
            [UdpEvent::Open, datagram_event(b"one"), datagram_event(b"two"), datagram_event(b"three")]
        );
        assert_eq!(
            [(); 3].map(|()| receive_event(&second_events)),
            [UdpEvent::Open, datagram_event(b"one"), datagram_event(b"three")]
        );
    }

    fn reuse_port_distributes_datagrams_to_every_loop(backend: Backend) {
        let group = build_group(backend, 2);
        let server =
            group.bind_udp_with(ANY_PORT, UdpOptions::new().reuse_port(true), || EchoDatagrams).unwrap();
        (0..64).for_each(|_| assert_echoes_datagram(&connect_udp_client(server.local_addr()), b"dealt"));
        assert!(group.loops().iter().all(|event_loop| event_loop.metrics().bytes_received > 0));
        server.close();
        assert_eq!(server.send_to(b"late", server.local_addr()).unwrap_err().kind(), BrokenPipe);
    }

    fn datagrams_wait_in_the_kernel_during_a_pause(backend: Backend) {
        let event_loop = build_loop(backend);
        let (recorder, events) = make_recorder();
        let address = call_on_loop(&event_loop, move || {
            let socket = local::bind_udp(ANY_PORT, recorder).unwrap();
            socket.pause_reading();
            local::state::<OnceCell<Udp>>().get_or_init(|| socket).local_addr()
        });
        connect_udp_client(address).send(b"patient").unwrap();
        assert_echoes_datagram(
            &connect_udp_client(event_loop.bind_udp(ANY_PORT, || EchoDatagrams).unwrap().local_addr()),
            b"later",
        );
        assert_eq!(events.try_iter().collect::<Vec<_>>(), [UdpEvent::Open]);
        call_on_loop(&event_loop, || local::state::<OnceCell<Udp>>().get().unwrap().resume_reading());
        assert_eq!(receive_event(&events), datagram_event(b"patient"));
    }

    fn any_option_can_be_set_and_read(backend: Backend) {
        let ttl = call_on_loop(&build_loop(backend), || {
            let options = UdpOptions::new().configure_socket(|socket| socket.set_ttl_v4(7));
            local::bind_udp_with(ANY_PORT, options, EchoDatagrams)
                .unwrap()
                .with_socket(Socket::ttl_v4)
                .unwrap()
        });
        assert_eq!(ttl, 7);
    }

    fn a_panic_drops_only_one_datagram(backend: Backend) {
        let event_loop = build_loop(backend);
        let client =
            connect_udp_client(event_loop.bind_udp(ANY_PORT, || EchoDatagrams).unwrap().local_addr());
        client.send(b"panic").unwrap();
        assert_echoes_datagram(&client, b"still served");
    }

    fn close_flushes_the_send_queue_and_stops_receiving(backend: Backend) {
        let event_loop = build_loop(backend);
        let server = event_loop.bind_udp(ANY_PORT, || EchoDatagrams).unwrap();
        let client = connect_udp_client(server.local_addr());
        let block_guard = block_loop(&event_loop);
        client.send(b"close").and(client.send(b"unheard")).unwrap();
        drop(block_guard);
        assert_eq!(receive(&client), b"close");
        call_on_loop(&event_loop, || ());
        assert_eq!(event_loop.metrics().bytes_sent, 5);
        assert_eq!(server.send_to(b"late", client.local_addr().unwrap()).unwrap_err().kind(), BrokenPipe);
    }

    fn a_handle_closes_the_socket_once_and_frees_its_port(backend: Backend) {
        let event_loop = build_loop(backend);
        let (recorder, events) = make_recorder();
        // A dedicated loopback address, so that no other test can bind the port while it is free.
        let server = event_loop.bind_udp("127.0.70.1:0", || recorder).unwrap();
        server.close();
        UdpSocket::bind(server.local_addr()).unwrap();
        server.close();
        assert_eq!(events.iter().collect::<Vec<_>>(), [UdpEvent::Open, UdpEvent::Close]);
    }

    fn the_send_queue_is_flushed_before_a_shutdown(backend: Backend) {
        let event_loop = build_loop(backend);
        let (recorder, events) = make_recorder();
        let (peer, to) = bind_std_udp(ANY_PORT);
        call_on_loop(&event_loop, move || {
            let socket = local::bind_udp(ANY_PORT, recorder).unwrap();
            local::event_loop().unwrap().shutdown_now();
            (0..40).for_each(|number| socket.send_to(&[number], to).unwrap());
        });
        (0..40).for_each(|number| assert_eq!(receive(&peer), [number]));
        assert_eq!(events.iter().collect::<Vec<_>>(), [UdpEvent::Open, UdpEvent::Close]);
    }
);
