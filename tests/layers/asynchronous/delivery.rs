//! Written data, received data and accepted connections are delivered, or their loss is reported.

use std::io::{Read, Write};
use std::net::TcpStream;

use ringloop::Options;
use ringloop::asynchronous::{AsyncReadExt, UdpSocket, block_on};

use super::*;

fn small_send_buffer() -> Options {
    Options::new().configure_socket(|socket| socket.set_send_buffer_size(8 * KIB))
}

/// Connects, and writes more than the socket buffers can hold.
async fn fill_send_queue(address: std::net::SocketAddr) -> Stream {
    let mut stream =
        Stream::connect_with(address, small_send_buffer().water_marks(8 * MIB, 8 * MIB)).await.unwrap();
    stream.write_all(&vec![7; 4 * MIB]).await.unwrap();
    assert!(stream.inspect(|conn| conn.backlog()).unwrap() > 0);
    stream
}

/// Spawns a thread that waits for a message on the returned sender, accepts one client and passes it to
/// `peer`.
fn spawn_gated_peer<T: Send + 'static>(
    peer: impl FnOnce(TcpStream) -> T + Send + 'static,
) -> (std::net::SocketAddr, Sender<()>, thread::JoinHandle<T>) {
    let (listener, address) = bind_loopback_listener();
    let (start_peer, start_receiver) = channel();
    (
        address,
        start_peer,
        thread::spawn(move || {
            receive_event(&start_receiver);
            peer(listener.accept().unwrap().0)
        }),
    )
}

#[test]
fn block_on_reports_output_that_it_could_not_deliver() {
    let (address, start_peer, _) = spawn_gated_peer(reset);
    let error = block_on(async {
        let _stream = fill_send_queue(address).await;
        start_peer.send(()).unwrap();
    })
    .unwrap_err();
    assert!(error.to_string().starts_with("cannot deliver"), "{error}");
}

#[test]
fn block_on_reports_output_that_was_lost_in_the_kernel() {
    let (address, start_peer, _) = spawn_gated_peer(reset);
    let result = block_on(async {
        let mut stream = Stream::connect(address).await.unwrap();
        while stream.inspect(|conn| conn.backlog()).unwrap() == 0 && metrics().bytes_sent < MIB as u64 {
            stream.write_all(&[7; 64 * KIB]).await.unwrap();
        }
        stream.shutdown().await.unwrap();
        start_peer.send(()).unwrap();
    });
    assert!(result.unwrap_err().to_string().starts_with("cannot deliver"));
}

#[test]
fn block_on_reports_no_loss_for_bytes_that_the_peer_read_before_its_reset() {
    let (address, start_peer, peer) = spawn_gated_peer(|mut peer| {
        // After a few round trips the kernel delays its acknowledgements.
        for _ in 0..10 {
            read_exactly(&peer, 1);
            peer.write_all(b"?").unwrap();
        }
        read_exactly(&peer, 100);
        reset(peer);
    });
    let result = block_on(async {
        let mut stream = Stream::connect(address).await.unwrap();
        start_peer.send(()).unwrap();
        for _ in 0..10 {
            stream.write_all(b"!").await.unwrap();
            stream.read_u8().await.unwrap();
        }
        stream.write_all(&[7; 100]).await.unwrap();
        stream.flush().await.unwrap();
        peer.join().unwrap();
    });
    result.unwrap();
}

#[cfg(feature = "tls")]
#[test]
fn undelivered_close_notify_to_a_closed_peer_is_not_an_error() {
    let identity = pki::Identity::new();
    let (listener, address) = bind_loopback_listener();
    let session = rustls::ServerConnection::new(identity.server_config().into()).unwrap();
    let server = thread::spawn(move || {
        let mut peer = rustls::StreamOwned::new(session, listener.accept().unwrap().0);
        peer.write_all(b"all").unwrap();
        peer.conn.send_close_notify();
        peer.flush().unwrap();
    });
    let result = block_on(async {
        let mut stream = Stream::connect_with(address, identity.client_options()).await.unwrap();
        assert_eq!(stream.read_to_end(&mut Vec::new()).await.unwrap(), 3);
        server.join().unwrap();
    });
    result.unwrap();
}

on_both_backends!(
    fn a_local_loop_sends_everything_before_block_on_returns(backend: Backend) {
        let (address, start_peer, peer) = spawn_gated_peer(|peer| read_to_end(peer).len());
        let mut event_loop = loop_builder(backend).build_local().unwrap();
        event_loop
            .block_on(async {
                let _stream = fill_send_queue(address).await;
                start_peer.send(()).unwrap();
            })
            .unwrap();
        assert_eq!(peer.join().unwrap(), 4 * MIB);
    }

    fn error_from_the_block_on_future_resets_its_streams(backend: Backend) {
        let (address, start_peer, peer) = spawn_gated_peer(read_until_reset);
        let mut event_loop = loop_builder(backend).build_local().unwrap();
        let cause = String::from("on purpose");
        let result = event_loop.block_on(async {
            let mut stream = Stream::connect(address).await.unwrap();
            stream.write_all(b"half").await.unwrap();
            Err::<Vec<u8>, &str>(&cause)
        });
        start_peer.send(()).unwrap();
        assert_eq!(result.unwrap(), Err("on purpose"));
        drop(event_loop);
        assert_eq!(peer.join().unwrap(), b"half");
    }

    fn a_local_loop_reports_output_that_was_lost(backend: Backend) {
        let (address, start_peer, _) = spawn_gated_peer(reset);
        let mut event_loop = loop_builder(backend).build_local().unwrap();
        assert!(
            event_loop
                .block_on(async {
                    let _stream = fill_send_queue(address).await;
                    start_peer.send(()).unwrap();
                })
                .is_err()
        );
    }

    fn received_input_is_readable_after_a_write_error(backend: Backend) {
        const SIZE: usize = 200_000;
        let options = Options::new().configure_socket(|socket| socket.set_recv_buffer_size(MIB));
        let (address, start_peer, peer) = spawn_gated_peer(|mut peer| peer.write_all(&[7; SIZE]).unwrap());
        run_on_loop(backend, async {
            let mut stream = Stream::connect_with(address, options).await.unwrap();
            start_peer.send(()).unwrap();
            poll_until(|| peer.is_finished() && metrics().bytes_received >= 128 * KIB as u64).await;
            while stream.write(b"ping").await.is_ok() {
                sleep(MILLISECOND).await;
            }
            let mut received = Vec::new();
            _ = stream.read_to_end(&mut received).await;
            assert_eq!(received.len(), SIZE);
        });
    }

    fn pending_write_fails_on_reset_while_input_is_unread(backend: Backend) {
        let (address, start_peer, _) = spawn_gated_peer(|mut peer| {
            peer.set_write_timeout(Some(100 * MILLISECOND)).unwrap();
            while peer.write(&[7; 64 * KIB]).is_ok() {}
            reset(peer);
        });
        let options = Options::new().close_timeout(Duration::ZERO);
        run_on_loop(backend, async {
            let mut stream = Stream::connect_with(address, options).await.unwrap();
            start_peer.send(()).unwrap();
            let error = stream.write_all(&vec![7; 64 * MIB]).await.unwrap_err();
            assert_eq!(error.kind(), io::ErrorKind::ConnectionReset);
        });
    }

    fn errors_keep_their_os_code(backend: Backend) {
        run_on_loop(backend, async {
            let (_port, address) = reserve_refusing_port();
            let error = Stream::connect(address).await.unwrap_err();
            let source = std::error::Error::source(&error).unwrap().downcast_ref::<io::Error>().unwrap();
            assert_eq!(source.raw_os_error(), Some(libc::ECONNREFUSED));
            let (mut stream, peer) = connect_pair().await;
            peer.abort();
            assert_eq!(stream.read_u8().await.unwrap_err().raw_os_error(), Some(libc::ECONNRESET));
            assert_eq!(stream.write_u8(0).await.unwrap_err().raw_os_error(), Some(libc::ECONNRESET));
        });
    }

    fn each_udp_error_is_returned_by_a_send_or_a_receive(backend: Backend) {
        run_on_loop(backend, async {
            // A socket connected to another peer triggers ICMP port unreachable, and keeps its port
            // reserved.
            let (_other, other_address) = bind_std_udp(ANY_PORT);
            let refusing_socket = connect_udp_client(other_address);
            let socket = UdpSocket::connect(refusing_socket.local_addr().unwrap()).unwrap();
            let mut error_count = 0;
            for _ in 0..3 {
                while socket.send(b"anyone?").await.is_err() {
                    error_count += 1;
                }
                sleep(5 * MILLISECOND).await;
            }
            for _ in error_count..3 {
                assert_eq!(socket.recv(&mut [0]).await.unwrap_err().raw_os_error(), Some(libc::ECONNREFUSED));
            }
        });
    }

    fn burst_of_unaccepted_clients_stays_in_the_listen_backlog(backend: Backend) {
        raise_open_files_limit();
        run_on_loop(backend, async {
            let mut listener = Listener::bind(ANY_PORT).unwrap();
            sleep(MILLISECOND).await;
            let clients: Vec<_> = (0..500).map(|_| connect(listener.local_addr())).collect();
            poll_until(|| metrics().connections >= 64).await;
            for _ in 0..20 {
                sleep(Duration::from_micros(100)).await;
            }
            assert!(metrics().connections <= 130, "{}", metrics().connections);
            for _ in &clients {
                listener.accept().await.unwrap().abort();
            }
        });
    }

    fn a_queued_client_can_be_accepted_during_a_shutdown(backend: Backend) {
        let group = build_group(backend, 1);
        let mut listener = call_on_loop(group.next(), || Listener::bind(ANY_PORT)).unwrap();
        let mut client = connect(listener.local_addr());
        client.write_all(b"ping").unwrap();
        wait_until("the loop has the request", || group.metrics().bytes_received == 4);
        begin_shutdown(&group);
        let serve = async move {
            sleep(10 * MILLISECOND).await;
            echo(listener.accept().await?).await
        };
        group.next().spawn(serve).unwrap();
        assert_eq!(read_to_end(&client), b"ping");
    }

    fn client_accepted_just_before_shutdown_has_its_first_request_served(backend: Backend) {
        let group = build_group(backend, 1);
        let serve = async |mut stream: Stream| {
            local::event_loop().unwrap().shutdown_gracefully(Duration::ZERO, TEST_TIMEOUT)?;
            stream.stopping().await?;
            stream.write_all(b"late").await?;
            echo(stream).await
        };
        let mut client = connect(group.listen_async(ANY_PORT, serve).unwrap().local_addr());
        assert_eq!(read_exactly(&client, 4), b"late");
        client.write_all(b"first").unwrap();
        assert_eq!(read_to_end(&client), b"first");
    }

    fn continuously_pipelining_client_gets_complete_replies_and_a_reset_at_shutdown(backend: Backend) {
        let group = build_group(backend, 1);
        let serve = async |mut stream: Stream| loop {
            let mut request = [0; 7];
            stream.read_exact(&mut request).await?;
            stream.write_all(&request).await?;
        };
        let client = connect(group.listen_async(ANY_PORT, serve).unwrap().local_addr());
        let mut writer = client.try_clone().unwrap();
        let writer_thread = thread::spawn(move || {
            loop {
                if let Err(error) = writer.write_all(&[7; 1000]) {
                    return error.kind();
                }
            }
        });
        read_exactly(&client, 7000);
        begin_shutdown(&group);
        let mut replies = Vec::new();
        let read_error =
            std::io::Read::read_to_end(&mut &client, &mut replies).err().map(|error| error.kind());
        assert_eq!(replies.len() % 7, 0);
        // The kernel reports a reset to one caller. After FIN it would be a broken pipe.
        assert!([read_error, writer_thread.join().ok()].contains(&Some(io::ErrorKind::ConnectionReset)));
    }

    fn relay_continues_during_shutdown_until_one_side_closes(backend: Backend) {
        let group = build_group(backend, 1);
        let (upstream, address) = bind_loopback_listener();
        let relay = move |mut client: Stream| async move {
            let mut upstream = Stream::connect(address).await?;
            tokio::io::copy_bidirectional(&mut client, &mut upstream).await.map(drop)
        };
        let mut client = connect(group.listen_async(ANY_PORT, relay).unwrap().local_addr());
        let mut upstream = upstream.accept().unwrap().0;
        client.write_all(b"?").unwrap();
        upstream.read_exact(&mut [0]).unwrap();
        upstream.write_all(b"first").unwrap();
        assert_eq!(read_exactly(&client, 5), b"first");
        begin_shutdown(&group);
        // Exceeds the 500 ms that a shutdown waits for an idle stream.
        group.next().spawn(async { sleep(700 * MILLISECOND).await }).unwrap().join().unwrap();
        upstream.write_all(b"second").unwrap();
        drop(upstream);
        assert_eq!(read_to_end(&client), b"second");
        assert!(group.await_termination(TEST_TIMEOUT).unwrap());
    }
);

#[cfg(feature = "tls")]
on_both_backends!(
    fn shutdown_has_sent_close_notify_when_it_returns(backend: Backend) {
        let identity = pki::Identity::new();
        let (listener, address) = bind_loopback_listener();
        let session = rustls::ServerConnection::new(identity.server_config().into()).unwrap();
        let (sender, received) = channel();
        thread::spawn(move || {
            sender.send(read_to_end(rustls::StreamOwned::new(session, listener.accept().unwrap().0)))
        });
        run_on_loop(backend, async {
            let mut stream = Stream::connect_with(address, identity.client_options()).await.unwrap();
            stream.write_all(b"upload").await.unwrap();
            stream.shutdown().await.unwrap();
            // This blocks the loop, so nothing more is sent.
            assert_eq!(receive_event(&received), b"upload");
        });
    }
);
