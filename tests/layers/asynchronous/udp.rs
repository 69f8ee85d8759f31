//! Datagram boundaries and source addresses are preserved, and a cancelled receive loses no datagram.

use std::io::ErrorKind;
use std::rc::Rc;

use ringloop::asynchronous::{UdpSocket, spawn_local};

use super::*;

fn bind_udp_pair() -> (UdpSocket, UdpSocket) {
    let server = UdpSocket::bind(ANY_PORT).unwrap();
    (UdpSocket::connect(server.local_addr()).unwrap(), server)
}

on_both_backends!(
    fn a_port_can_be_bound_again_as_soon_as_its_socket_or_listener_is_dropped(backend: Backend) {
        run_on_loop(backend, async {
            // A dedicated loopback address, so that no other test can bind these ports in between.
            let mut socket = UdpSocket::bind("127.0.72.1:0").unwrap();
            let mut listener = Listener::bind("127.0.72.1:0").unwrap();
            let udp_address = socket.local_addr();
            let tcp_address = listener.local_addr();
            let client = UdpSocket::connect(udp_address).unwrap();
            for _ in 0..10 {
                drop((socket, listener));
                socket = UdpSocket::bind(udp_address).unwrap();
                listener = Listener::bind(tcp_address).unwrap();
                client.send(b"?").await.unwrap();
                assert_eq!(socket.recv(&mut [0; 2]).await.unwrap(), 1);
                let _stream = Stream::connect(tcp_address).await.unwrap();
                listener.accept().await.unwrap();
            }
        });
    }

    fn consecutive_sends_are_batched_and_arrive_as_separate_datagrams_with_ecn(backend: Backend) {
        run_on_loop(backend, async {
            let (client, server) = bind_udp_pair();
            let metrics = || ringloop::local::event_loop().unwrap().metrics();
            let before = metrics();
            client.set_ecn(ringloop::Ecn::Ect0).unwrap();
            for number in 0..20 {
                client.send(&[number; 100]).await.unwrap();
            }
            assert_eq!(metrics().sends, before.sends, "the send queue was flushed before the batch ended");
            // This datagram has a different size, so it is not batched and `send` returns its error.
            assert!(client.send(&[0; 65_508]).await.is_err());
            assert_eq!(metrics().system_calls - before.system_calls, 1);
            for number in 0..20 {
                let mut buffer = [0; 10];
                let datagram = server.recv_datagram(&mut buffer).await.unwrap();
                assert_eq!((datagram.data, datagram.full_length), (&[number; 10][..], 100));
                assert_eq!((datagram.to, datagram.ecn), (server.local_addr(), ringloop::Ecn::Ect0));
            }
        });
    }

    fn reply_source_is_the_requests_destination_despite_read_ahead(backend: Backend) {
        run_on_loop(backend, async {
            let options =
                ringloop::UdpOptions::new().configure_socket(|socket| socket.bind_device(Some(b"lo")));
            let server = UdpSocket::bind_with("0.0.0.0:0", options).unwrap();
            let client = UdpSocket::bind(ANY_PORT).unwrap();
            let destinations = [2, 1, 3].map(|host| ([127, 0, 0, host], server.local_addr().port()).into());
            for address in destinations {
                client.send_to(b"?", address).await.unwrap();
            }
            for address in destinations {
                let (_, from) = server.recv_from(&mut [0]).await.unwrap();
                server.send_to(b"!", from).await.unwrap();
                assert_eq!(client.recv_from(&mut [0]).await.unwrap(), (1, address));
            }
        });
    }

    fn datagrams_of_every_size_are_echoed_by_a_task_on_another_loop(backend: Backend) {
        let other_loop = build_loop(backend);
        let server = other_loop.submit(|| UdpSocket::bind(ANY_PORT)).unwrap().join().unwrap().unwrap();
        let address = server.local_addr();
        let echo = async move {
            let mut buffer = vec![0; 1 << 16];
            while let Ok((length, from)) = server.recv_from(&mut buffer).await {
                server.send_to(&buffer[..length], from).await.unwrap();
            }
        };
        other_loop.spawn(echo).unwrap();
        run_on_loop(backend, async {
            let client = UdpSocket::connect(address).unwrap();
            let mut buffer = vec![0; 1 << 16];
            for length in [0, 1, 1472, 9000, 65_507] {
                let data = random_bytes(7, length);
                client.send(&data).await.unwrap();
                assert_eq!(client.recv_from(&mut buffer).await.unwrap(), (length, address));
                assert!(buffer[..length] == data);
            }
        });
    }

    fn short_buffer_truncates_one_datagram_and_not_the_next(backend: Backend) {
        run_on_loop(backend, async {
            let (client, server) = bind_udp_pair();
            let mut buffer = [0; 4];
            client.send(b"far too long").await.unwrap();
            client.send(b"next").await.unwrap();
            for expected in [b"far ", b"next"] {
                assert_eq!((server.recv(&mut buffer).await.unwrap(), &buffer), (4, expected));
            }
        });
    }

    fn tasks_that_share_a_socket_and_time_out_lose_no_datagram(backend: Backend) {
        run_on_loop(backend, async {
            let (client, server) = bind_udp_pair();
            let server = Rc::new(server);
            let (sender, mut receiver) = tokio::sync::mpsc::unbounded_channel();
            for micros in [20, 50, 60_000_000] {
                let server = server.clone();
                let sender = sender.clone();
                let receive = async move {
                    let limit = Duration::from_micros(micros);
                    let mut buffer = [0; 4];
                    loop {
                        if let Ok(Ok(4)) = timeout(limit, server.recv(&mut buffer)).await {
                            sender.send(u32::from_be_bytes(buffer)).unwrap();
                        }
                    }
                };
                spawn_local(receive).unwrap();
            }
            for number in 0..3000_u32 {
                client.send(&number.to_be_bytes()).await.unwrap();
                assert_eq!(receiver.recv().await, Some(number));
            }
        });
    }

    fn a_socket_that_is_not_read_leaves_datagrams_in_the_kernel(backend: Backend) {
        run_on_loop(backend, async {
            let (client, server) = bind_udp_pair();
            for number in 0..20 {
                client.send(&[number; 8192]).await.unwrap();
                sleep(Duration::from_micros(200)).await;
            }
            assert_eq!(metrics().bytes_received, 16 * 8192);
            for number in 0..20 {
                let mut buffer = [0];
                assert_eq!((server.recv(&mut buffer).await.unwrap(), buffer), (1, [number]));
            }
        });
    }

    fn errors_reach_the_caller_and_leave_the_socket_open(backend: Backend) {
        run_on_loop(backend, async {
            let (client, server) = bind_udp_pair();
            assert!(client.send(&[0; 65_508]).await.is_err() && server.send(b"to whom?").await.is_err());
            client.send(b"fits").await.unwrap();
            assert_eq!(server.recv(&mut [0; 8]).await.unwrap(), 4);
            // A socket connected to another peer triggers ICMP port unreachable, and keeps its port
            // reserved.
            let other_client = UdpSocket::connect(client.local_addr()).unwrap();
            other_client.send(b"anyone?").await.unwrap();
            assert_eq!(other_client.recv(&mut [0]).await.unwrap_err().kind(), ErrorKind::ConnectionRefused);
        });
    }

    fn socket_used_on_another_loop_returns_an_error_and_frees_its_port_on_drop(backend: Backend) {
        let other_loop = build_loop(backend);
        run_on_loop(backend, async {
            let socket = UdpSocket::bind(ANY_PORT).unwrap();
            let address = socket.local_addr();
            let error = other_loop.spawn(async move { socket.recv(&mut [0]).await }).unwrap().await.unwrap();
            assert!(error.unwrap_err().to_string().contains("used on another thread"));
            poll_until(|| std::net::UdpSocket::bind(address).is_ok()).await;
        });
    }
);
