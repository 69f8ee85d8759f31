//! An echo server returns every byte in order, for various client behaviours.

use std::io::{ErrorKind, Write};
use std::net::Shutdown;
use std::time::Duration;

use crate::support::*;
use ringloop::{Conn, Handler, Options};

on_both_backends!(
    fn sixty_four_mebibytes_pass_through_a_small_send_buffer(backend: Backend) {
        let group = build_group(backend, 1);
        let options = Options::new().configure_socket(|socket| socket.set_send_buffer_size(64 * 1024));
        let server = group.listen_with(ANY_PORT, options, || Echo).unwrap();
        let data = random_bytes(1, 64 << 20);
        assert!(exchange(&connect(server.local_addr()), &data) == data);
    }

    fn data_that_arrives_with_fin_is_echoed_before_eof(backend: Backend) {
        let group = build_group(backend, 1);
        let server = group.listen(ANY_PORT, || Echo).unwrap();
        for length in [1, 4095, 4096, 4097, 40_000] {
            // While the listener is paused, the data and the FIN both arrive before the first read.
            server.pause();
            let mut client = connect(server.local_addr());
            let data = random_bytes(2, length);
            client.write_all(&data).unwrap();
            client.shutdown(Shutdown::Write).unwrap();
            server.resume();
            assert_eq!(read_to_end(&client), data);
        }
    }

    fn a_thousand_clients_each_get_only_their_own_bytes(backend: Backend) {
        raise_open_files_limit();
        let group = build_group(backend, 2);
        let server = group.listen(ANY_PORT, || Echo).unwrap();
        let clients: Vec<_> = (0..1000).map(|_| connect(server.local_addr())).collect();
        for round in 0..3 {
            let message = |index: usize| random_bytes((round * 1000 + index) as u64, 1 + index * 7);
            for (index, mut client) in clients.iter().enumerate() {
                client.write_all(&message(index)).unwrap();
            }
            for (index, client) in clients.iter().enumerate() {
                assert_eq!(read_exactly(client, message(index).len()), message(index));
            }
        }
        let connection_counts: Vec<_> =
            group.loops().iter().map(|event_loop| event_loop.metrics().connections).collect();
        assert_eq!(connection_counts, [500, 500]);
    }

    fn a_client_that_never_reads_uses_bounded_memory_and_others_are_served(backend: Backend) {
        let group = build_group(backend, 1);
        let server = group.listen(ANY_PORT, || Echo).unwrap();
        let mut non_reader = connect(server.local_addr());
        let chunk = [7; 64 * 1024];
        non_reader.set_write_timeout(Some(Duration::from_millis(100))).unwrap();
        let mut written = 0;
        wait_until("the server stops reading", || {
            let result = non_reader.write(&chunk).map(|length| written += length);
            assert!(written < 256 << 20, "no backpressure after {written} bytes");
            result.is_err_and(|error| error.kind() == ErrorKind::WouldBlock) && group.metrics().pauses > 0
        });
        let metrics = group.metrics();
        let buffered_len = metrics.bytes_received - metrics.bytes_sent;
        assert!(buffered_len < 2 << 20, "the server buffers {buffered_len} bytes");

        assert_echoes(connect(server.local_addr()), b"still served");
        non_reader.shutdown(Shutdown::Write).unwrap();
        assert_eq!(read_to_end(&non_reader).len(), written);
    }

    fn unconsumed_input_is_redelivered_with_the_next_read(backend: Backend) {
        /// Reverses each block of 1000 bytes.
        struct BlockReverser;

        impl Handler for BlockReverser {
            fn on_data(&mut self, conn: &mut Conn<'_>, data: &[u8]) -> usize {
                for block in data.as_chunks::<1000>().0 {
                    conn.write(&block.iter().rev().copied().collect::<Vec<_>>());
                }
                data.len() - data.len() % 1000
            }
        }

        let group = build_group(backend, 1);
        let server = group.listen(ANY_PORT, || BlockReverser).unwrap();
        let data = random_bytes(3, 3_000_000);
        let expected: Vec<_> = data.chunks(1000).flat_map(|block| block.iter().rev().copied()).collect();
        assert!(exchange(&connect(server.local_addr()), &data) == expected);
    }

    fn ipv6_works_as_ipv4_does(backend: Backend) {
        let group = build_group(backend, 1);
        let server = group.listen("[::1]:0", || Echo).unwrap();
        assert!(server.local_addr().is_ipv6());
        assert_echoes(connect(server.local_addr()), b"six");
    }
);
