//! Successful TLS connections.

use std::io::{ErrorKind, Write};
use std::sync::mpsc::{self, Sender};
use std::time::Duration;

use ringloop::{Broadcast, Bytes, CloseReason, Conn, Handler, Options};
use rustls::ALL_VERSIONS;
use rustls::server::WebPkiClientVerifier;
use rustls::version::{TLS12, TLS13};

use super::{TlsEvent, expect_close, expect_open, start_server};
use crate::support::pki::{Identity, client_builder, client_with, provider, server_builder};
use crate::support::*;

/// Sends all received bytes and the close reason to a channel in `on_close`.
struct InputCollector(Vec<u8>, Sender<(Vec<u8>, CloseReason)>);

impl Handler for InputCollector {
    fn on_data(&mut self, _: &mut Conn<'_>, data: &[u8]) -> usize {
        self.0.extend_from_slice(data);
        data.len()
    }

    fn on_close(&mut self, _: &mut Conn<'_>, reason: CloseReason) {
        self.1.send((std::mem::take(&mut self.0), reason)).unwrap();
    }
}

on_both_backends!(
    fn tls_1_2_and_1_3_echo_and_end_with_close_notify(backend: Backend) {
        let group = build_group(backend, 1);
        let identity = Identity::new();
        let (address, events) = start_server(&group, identity.server());
        for version in [&TLS12, &TLS13] {
            let config = client_builder(&[version]);
            let mut client =
                client_with(config.with_root_certificates(identity.roots()).with_no_client_auth(), address);
            for length in [1, 2048, 16_385, 40_000] {
                assert_echoes(&mut client, &random_bytes(1, length));
            }
            assert_eq!(expect_open(&events).0.version, version.version);

            client.write_all(b"last").unwrap();
            client.conn.send_close_notify();
            client.flush().unwrap();
            // rustls fails this read if the server's close_notify is missing.
            assert_eq!(read_to_end(&mut client), b"last");
            assert!(matches!(receive_event(&events), TlsEvent::Eof));
            assert!(matches!(expect_close(&events), CloseReason::Peer));
        }
    }

    fn outbound_connection_sends_data_written_before_the_handshake(backend: Backend) {
        let group = build_group(backend, 2);
        let identity = Identity::new();
        let options = identity.server().configure_socket(|socket| socket.set_send_buffer_size(64 * 1024));
        let server = group.listen_with(ANY_PORT, options, || Echo).unwrap();
        let (done, result) = mpsc::channel();
        let data = Bytes::from(random_bytes(2, 8 << 20));
        let client = group.loops()[1]
            .connect_with(server.local_addr(), identity.client_options(), InputCollector(Vec::new(), done))
            .unwrap();
        assert!(client.write(&data[..100]) && client.write_shared(data.slice(100..)));
        client.shutdown_write();
        let (received, reason) = receive_event(&result);
        assert!(matches!(reason, CloseReason::Peer), "{reason}");
        assert!(received == data);
        wait_until("no output is queued", || group.metrics().queued_output == 0);
    }

    fn alpn_sni_and_the_client_certificate_reach_the_handler(backend: Backend) {
        let group = build_group(backend, 1);
        let server = Identity::new();
        let user = Identity::new();
        let verifier = WebPkiClientVerifier::builder_with_provider(user.roots(), provider()).build().unwrap();
        let config = server_builder().with_client_cert_verifier(verifier);
        let mut config = config.with_single_cert(server.chain(), server.key.clone_key()).unwrap();
        config.alpn_protocols = vec![b"echo/2".into(), b"echo/1".into()];
        let (address, events) = start_server(&group, Options::new().tls_server(config));

        let config = client_builder(ALL_VERSIONS).with_root_certificates(server.roots());
        let mut config = config.with_client_auth_cert(user.chain(), user.key.clone_key()).unwrap();
        config.alpn_protocols = vec![b"echo/1".into()];
        let mut client = client_with(config, address);
        assert_echoes(&mut client, b"hello");
        let (info, _) = expect_open(&events);
        assert_eq!(info.alpn_protocol.as_deref(), Some(&b"echo/1"[..]));
        assert_eq!(info.server_name.as_deref(), Some("localhost"));
        assert_eq!(info.peer_certificates, user.chain());

        let mut anonymous = server.client(address);
        anonymous.write_all(b"hello").ok();
        assert!(expect_close(&events).to_string().contains("no certificates"));
    }

    fn writes_by_id_handle_and_broadcast_are_encrypted(backend: Backend) {
        struct IndirectWriter(Broadcast);

        impl Handler for IndirectWriter {
            fn on_data(&mut self, conn: &mut Conn<'_>, data: &[u8]) -> usize {
                self.0.subscribe(conn);
                let id = conn.id();
                let handle = conn.handle();
                ringloop::local::execute(move || {
                    id.write(b"by id, ");
                    std::thread::spawn(move || handle.write(b"by handle, "));
                })
                .unwrap();
                data.len()
            }
        }

        let group = build_group(backend, 1);
        let identity = Identity::new();
        let broadcast = Broadcast::new();
        let shared = broadcast.clone();
        let server =
            group.listen_with(ANY_PORT, identity.server(), move || IndirectWriter(shared.clone())).unwrap();
        let mut client = identity.client(server.local_addr());
        client.write_all(b"?").unwrap();
        assert_eq!(read_exactly(&mut client, 18), b"by id, by handle, ");
        let message = random_bytes(3, 50_000);
        broadcast.publish(message.clone()).unwrap();
        assert!(read_exactly(&mut client, message.len()) == message);
    }

    fn a_client_that_never_reads_is_paused(backend: Backend) {
        let group = build_group(backend, 1);
        let identity = Identity::new();
        let (address, _events) = start_server(&group, identity.server());
        let mut client = identity.client(address);
        assert_echoes(&mut client, b"hello");
        client.sock.set_write_timeout(Some(Duration::from_millis(100))).unwrap();
        wait_until("the server stops reading", || {
            let result = client.write(&[7; 64 * 1024]).and_then(|_| client.flush());
            assert!(group.metrics().queued_output < 2 << 20);
            result.is_err_and(|error| error.kind() == ErrorKind::WouldBlock) && group.metrics().pauses > 0
        });
    }

    fn a_shutdown_sends_close_notify_and_does_not_wait_for_handshakes(backend: Backend) {
        let group = build_group(backend, 1);
        let identity = Identity::new();
        let (address, _events) = start_server(&group, identity.server().handshake_timeout(Duration::ZERO));
        let _silent = connect(address);
        let mut client = identity.client(address);
        assert_echoes(&mut client, b"hello");
        group.shutdown_gracefully(Duration::ZERO, 2 * TEST_TIMEOUT).unwrap();
        assert_eq!(read_to_end(&mut client), b"");
        assert!(group.await_termination(TEST_TIMEOUT).unwrap());
    }
);
