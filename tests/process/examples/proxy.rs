//! `proxy` between two plain sockets, and two loops that send to each other at once.

use std::io::{ErrorKind, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::mpsc::{Sender, channel};
use std::thread;
use std::time::Duration;

use ringloop::socket2::SockRef;
use ringloop::{Bytes, Conn, Handler};
use rustix::process::Signal;

use super::launch::*;
use crate::support::*;

/// A proxy, its client, and the upstream's end of that client's connection.
fn start_proxy(backend: ringloop::Backend) -> (Child, TcpStream, TcpStream) {
    let (listener, upstream) = bind_loopback_listener();
    let (proxy, address) = start_example("proxy", backend, &[&format!("localhost:{}", upstream.port())]);
    let client = connect(address);
    // An accepted socket inherits the timeout.
    SockRef::from(&listener).set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
    (proxy, client, listener.accept().unwrap().0)
}

fn read_peak_rss(process: &Child) -> usize {
    read_proc_value(&format!("/proc/{}/status", process.pid().as_raw_nonzero()), "VmHWM:") * KIB
}

/// Sends 1 GiB as 1,024 distinct blocks, and compares the received bytes.
fn assert_relays_one_gib(mut from: &TcpStream, mut to: &TcpStream, seed: u64) {
    let data = random_bytes(seed, MIB + 1024);
    let blocks = || data.windows(MIB).take(1024);
    thread::scope(|scope| {
        scope.spawn(move || blocks().for_each(|block| from.write_all(block).unwrap()));
        let mut received = vec![0; MIB];
        for block in blocks() {
            to.read_exact(&mut received).unwrap();
            assert!(received == block);
        }
    });
}

#[test]
fn a_missing_or_invalid_upstream_fails_at_startup() {
    for (arguments, cause) in
        [(&[ANY_PORT][..], "usage: proxy LISTEN UPSTREAM"), (&[ANY_PORT, "7000"], "\"7000\"")]
    {
        let output = example_command("proxy").args(arguments).output().unwrap();
        assert!(!output.status.success() && String::from_utf8(output.stderr).unwrap().contains(cause));
    }
}

on_both_backends!(
    fn one_gib_is_relayed_in_both_directions_with_bounded_memory(backend: Backend) {
        let (proxy, client, upstream) = start_proxy(backend);
        let before = read_peak_rss(&proxy);
        thread::scope(|scope| {
            scope.spawn(|| assert_relays_one_gib(&client, &upstream, 1));
            assert_relays_one_gib(&upstream, &client, 2);
        });
        assert!(read_peak_rss(&proxy) < before + 32 * MIB);
        client.shutdown(Shutdown::Write).unwrap();
        assert_eq!(read_to_end(&upstream), b"");
        assert_exits_on_signal(proxy, Signal::TERM);
    }

    fn either_side_may_stop_reading_and_half_close_first(backend: Backend) {
        for is_reversed in [false, true] {
            let (proxy, client, upstream) = start_proxy(backend);
            let (mut writer, mut reader) = if is_reversed { (upstream, client) } else { (client, upstream) };
            let before = read_peak_rss(&proxy);
            let chunk = vec![7; MIB];
            let mut written = 0;
            writer.set_write_timeout(Some(Duration::from_millis(200))).unwrap();
            while let Ok(length) = writer.write(&chunk) {
                written += length;
                assert!(written < 128 * MIB, "the proxy applied no backpressure within 128 MiB");
            }
            assert!(read_peak_rss(&proxy) < before + 32 * MIB);
            writer.shutdown(Shutdown::Write).unwrap();
            assert_eq!(read_to_end(&reader).len(), written);
            reader.write_all(b"after your EOF").unwrap();
            drop(reader);
            assert_eq!(read_to_end(&writer), b"after your EOF");
        }
    }

    fn a_download_in_progress_completes_after_sigterm(backend: Backend) {
        for half_closes in [false, true] {
            let (mut proxy, client, mut upstream) = start_proxy(backend);
            let address = client.peer_addr().unwrap();
            let file = random_bytes(1, 20 * MIB);
            upstream.write_all(b"head").unwrap();
            read_exactly(&client, 4);
            if half_closes {
                client.shutdown(Shutdown::Write).unwrap();
            }
            proxy.signal(Signal::TERM);
            // Test with a bind, since a connect would add a client.
            wait_until("the drain begins", || TcpListener::bind(address).is_ok());
            thread::scope(|scope| {
                let file = &file;
                scope.spawn(move || upstream.write_all(file));
                assert!(read_to_end(client) == *file);
            });
            assert_eq!(proxy.exit_status().code(), Some(0));
        }
    }

    fn an_upstream_reset_or_connect_failure_resets_the_client(backend: Backend) {
        let (_proxy, client, upstream) = start_proxy(backend);
        reset(upstream);
        assert_is_reset(&client);

        let (_not_listening, upstream) = reserve_refusing_port();
        let (_proxy, address) = start_example("proxy", backend, &[&upstream.to_string()]);
        let result = TcpStream::connect(address).and_then(|mut client| {
            client.set_read_timeout(Some(TEST_TIMEOUT))?;
            client.read_to_end(&mut Vec::new())
        });
        assert_eq!(result.unwrap_err().kind(), ErrorKind::ConnectionReset);
    }

    fn two_peers_that_send_each_other_a_hundred_mebibytes_at_once_do_not_deadlock(backend: Backend) {
        #[derive(Clone)]
        struct BulkSender {
            block: Bytes,
            received_len: usize,
            totals: Sender<usize>,
        }

        impl Handler for BulkSender {
            fn on_open(&mut self, conn: &mut Conn<'_>) {
                for _ in 0..100 {
                    _ = conn.write_shared(self.block.clone());
                }
                conn.shutdown_write();
            }

            fn on_data(&mut self, _: &mut Conn<'_>, data: &[u8]) -> usize {
                self.received_len += data.len();
                data.len()
            }

            fn on_eof(&mut self, _: &mut Conn<'_>, _: &[u8]) {
                self.totals.send(self.received_len).unwrap();
            }
        }

        let group = build_group(backend, 2);
        let (totals, total) = channel();
        let connector = BulkSender { block: vec![0; MIB].into(), received_len: 0, totals };
        let acceptor = connector.clone();
        let server = group.loops()[0].listen(ANY_PORT, move || acceptor.clone()).unwrap();
        group.loops()[1].connect(server.local_addr(), connector).unwrap();
        assert_eq!([receive_event(&total), receive_event(&total)], [100 * MIB; 2]);
    }
);
