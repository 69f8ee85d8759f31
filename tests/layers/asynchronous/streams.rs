//! Streams deliver all bytes in order, with bounded memory.

use std::io::{ErrorKind, IoSlice, Write};
use std::pin::pin;

use futures_util::future::join;
use ringloop::Options;
use ringloop::asynchronous::{AsyncReadExt, spawn_local};

use super::*;

async fn read_all(mut stream: impl AsyncReadExt + Unpin) -> Vec<u8> {
    let mut bytes = Vec::new();
    stream.read_to_end(&mut bytes).await.unwrap();
    bytes
}

on_both_backends!(
    fn a_task_echoes_bulk_data_on_each_loop_of_a_group(backend: Backend) {
        let group = build_group(backend, 2);
        let server = group.listen_async(ANY_PORT, echo).unwrap();
        for seed in 0..2 {
            let data = random_bytes(seed, 16 << 20);
            assert!(exchange(&connect(server.local_addr()), &data) == data);
        }
        assert!(group.loops().iter().all(|event_loop| event_loop.metrics().bytes_sent == 16 << 20));
    }

    fn write_file_is_ordered_between_writes_in_a_tokio_task(backend: Backend) {
        let contents = random_bytes(1, 5 << 20);
        run_on_loop(backend, async {
            let (mut client, server) = connect_pair().await;
            let file = create_temp_file(&contents);
            let send_task = tokio::spawn(async move {
                client.write_all(b"<").await?;
                assert_eq!(
                    client.write_file(file.clone(), ..6 << 20).await.unwrap_err().kind(),
                    io::ErrorKind::InvalidInput
                );
                client.write_file(file, 1..).await?;
                client.write_all(b">").await
            });
            assert!(read_all(server).await == [b"<", &contents[1..], b">"].concat());
            send_task.await.unwrap().unwrap();
        });
    }

    fn halves_work_from_different_tasks_and_dropping_the_writer_sends_eof(backend: Backend) {
        let data = random_bytes(3, 8 << 20);
        run_on_loop(backend, async {
            let (client, server) = connect_pair().await;
            let echo_task = spawn_local(echo(server)).unwrap();
            let (reader, mut writer) = client.into_split();
            let sent = data.clone();
            spawn_local(async move { writer.write_all(&sent).await.unwrap() }).unwrap();
            assert!(read_all(reader).await == data);
            echo_task.await.unwrap().unwrap();
        });
    }

    fn unix_sockets_carry_lines_and_vectored_writes(backend: Backend) {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("socket");
        run_on_loop(backend, async {
            let mut listener = Listener::bind(&path).unwrap();
            let mut client = Stream::connect(listener.local_addr()).await.unwrap();
            let slices = [&b"one\ntw"[..], b"", b"o\n"].map(IoSlice::new);
            assert_eq!(client.write_vectored(&slices).await.unwrap(), 8);
            drop(client);
            let mut lines = listener.accept().await.unwrap().lines();
            for expected in [Some("one"), Some("two"), None] {
                assert_eq!(lines.next_line().await.unwrap().as_deref(), expected);
            }
            drop(listener);
            assert!(!path.exists());
        });
    }

    fn reply_can_be_written_after_the_peers_eof(backend: Backend) {
        run_on_loop(backend, async {
            let (mut client, mut server) = connect_pair().await;
            assert_eq!(client.local_addr().unwrap(), server.peer_addr().unwrap());
            client.write_all(b"question").await.unwrap();
            client.shutdown().await.unwrap();
            assert_eq!(client.write(b"more").await.unwrap_err().kind(), ErrorKind::BrokenPipe);
            assert_eq!(read_all(&mut server).await, b"question");
            server.write_all(b"answer").await.unwrap();
            server.shutdown().await.unwrap();
            // Received data is still readable after the connection has closed.
            poll_until(|| metrics().connections == 0).await;
            assert_eq!(read_all(&mut client).await, b"answer");
            client.shutdown().await.unwrap();
        });
    }

    fn unread_stream_applies_backpressure_to_its_peer(backend: Backend) {
        let data = random_bytes(4, 48 << 20);
        run_on_loop(backend, async {
            let (mut writer, reader) = connect_pair().await;
            let mut write_future = pin!(async {
                writer.write_all(&data).await.unwrap();
                writer.shutdown().await.unwrap();
            });
            let mut sent = u64::MAX;
            while std::mem::replace(&mut sent, metrics().bytes_sent) != sent {
                assert!(timeout(Duration::from_millis(50), &mut write_future).await.is_err());
            }
            let Metrics { bytes_received, queued_output, .. } = metrics();
            assert!(bytes_received < 4 << 20 && queued_output < 1 << 20, "{bytes_received}, {queued_output}");
            assert!(join(write_future, read_all(reader)).await.1 == data);
        });
    }

    fn reading_continues_while_writes_are_blocked(backend: Backend) {
        run_on_loop(backend, async {
            let (mut client, mut server) = connect_pair().await;
            while let Ok(written) = timeout(Duration::from_millis(20), server.write(&[0; 1 << 16])).await {
                written.unwrap();
            }
            client.write_all(b"stop").await.unwrap();
            assert_eq!(server.fill_buf().await.unwrap(), b"stop");
        });
    }

    fn flush_waits_until_the_send_queue_is_empty(backend: Backend) {
        let options = Options::new()
            .water_marks(1 << 20, 2 << 20)
            .configure_socket(|socket| socket.set_send_buffer_size(16 << 10));
        run_on_loop(backend, async {
            let mut listener = Listener::bind(ANY_PORT).unwrap();
            let mut writer = Stream::connect_with(listener.local_addr(), options).await.unwrap();
            let read_task = spawn_local(read_all(listener.accept().await.unwrap())).unwrap();
            for _ in 0..2 {
                // The write fits below the water marks. The second iteration checks that `flush` left them
                // unchanged.
                poll_once(writer.write_all(&vec![1; 1 << 20])).await.unwrap().unwrap();
                assert!(writer.inspect(|conn| conn.backlog()).unwrap() > 0);
                writer.flush().await.unwrap();
                assert_eq!(writer.inspect(|conn| conn.backlog()).unwrap(), 0);
            }
            drop(writer);
            assert_eq!(read_task.await.unwrap().len(), 2 << 20);
        });
    }

    fn a_reset_fails_reads_writes_and_flushes(backend: Backend) {
        run_on_loop(backend, async {
            let (mut stream, peer) = connect_pair().await;
            peer.abort();
            assert_eq!(stream.read(&mut [0]).await.unwrap_err().kind(), ErrorKind::ConnectionReset);
            assert_eq!(stream.write(b"x").await.unwrap_err().kind(), ErrorKind::ConnectionReset);
            assert_eq!(stream.flush().await.unwrap_err().kind(), ErrorKind::ConnectionReset);
            stream.stopping().await.unwrap();
        });
    }

    fn unaccepted_clients_wait_in_the_listen_backlog(backend: Backend) {
        raise_open_files_limit();
        run_on_loop(backend, async {
            let mut listener = Listener::bind(ANY_PORT).unwrap();
            let mut clients = Vec::new();
            for number in 0..200 {
                clients.push(connect(listener.local_addr()));
                clients[number].write_all(&[number as u8]).unwrap();
                sleep(Duration::from_micros(100)).await;
            }
            assert!(metrics().connections < 100);
            let mut numbers = Vec::new();
            for _ in &clients {
                numbers.push(listener.accept().await.unwrap().read_u8().await.unwrap());
            }
            numbers.sort();
            assert!(numbers.into_iter().eq(0..200));
        });
    }

    fn a_panic_in_a_connections_task_closes_only_that_connection(backend: Backend) {
        let group = build_group(backend, 1);
        let serve = async |mut stream: Stream| {
            assert_ne!(stream.fill_buf().await?, b"panic");
            echo(stream).await
        };
        let server = group.listen_async(ANY_PORT, serve).unwrap();
        let other_client = connect(server.local_addr());
        let panicking_client = connect(server.local_addr());
        assert_echoes(&other_client, b"before");
        (&panicking_client).write_all(b"panic").unwrap();
        assert_is_reset(&panicking_client);
        assert_echoes(&other_client, b"after");
    }

    fn a_message_under_a_timeout_allocates_nothing(backend: Backend) {
        run_on_loop(backend, async {
            let (mut client, server) = connect_pair().await;
            spawn_local(echo(server)).unwrap();
            let mut count_batch_allocations = async || {
                let before = allocations::count();
                for number in 0..400 {
                    client.write_u32(number).await.unwrap();
                    client.flush().await.unwrap();
                    assert_eq!(timeout(TEST_TIMEOUT, client.read_u32()).await.unwrap().unwrap(), number);
                }
                allocations::count() - before
            };
            let mut counts = [0; allocations::STEADY_ROUNDS];
            for count in &mut counts {
                *count = count_batch_allocations().await;
            }
            assert!(counts.contains(&0), "{counts:?}");
        });
    }
);
