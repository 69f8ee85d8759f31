//! A TLS failure closes only its own connection, and the close reason names the cause.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use ringloop::{CloseReason, Options};
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;

use super::{ReportingEcho, expect_close, expect_open, start_server};
use crate::support::pki::{Identity, server_builder};
use crate::support::*;

/// The first byte of a TLS record that holds an alert.
const ALERT: u8 = 21;

on_both_backends!(
    fn non_tls_input_gets_an_alert_and_does_not_affect_other_clients(backend: Backend) {
        let group = build_group(backend, 1);
        let identity = Identity::new();
        let (address, events) = start_server(&group, identity.server());
        let mut valid_client = identity.client(address);
        assert_echoes(&mut valid_client, b"before");
        expect_open(&events);

        let mut invalid_client = connect(address);
        invalid_client.write_all(b"GET / HTTP/1.1\r\n\r\n").unwrap();
        assert_eq!(read_to_end(&invalid_client)[0], ALERT);
        assert!(matches!(expect_close(&events), CloseReason::Protocol(_)));
        assert_echoes(&mut valid_client, b"after");
    }

    fn a_stalled_or_abandoned_handshake_is_closed(backend: Backend) {
        let group = build_group(backend, 1);
        let identity = Identity::new();
        let (address, events) =
            start_server(&group, identity.server().handshake_timeout(Duration::from_millis(20)));
        let _silent = connect(address);
        assert!(matches!(expect_close(&events), CloseReason::HandshakeTimeout));

        let (address, events) = start_server(&group, identity.server());
        drop(connect(address));
        assert!(expect_close(&events).to_string().contains("during the TLS handshake"));
    }

    fn stalled_outbound_handshake_does_not_spin(backend: Backend) {
        let event_loop = build_loop(backend);
        let silent = TcpListener::bind(ANY_PORT).unwrap();
        let options = Identity::new().client_options().handshake_timeout(Duration::from_millis(200));
        let (sender, events) = mpsc::channel();
        let client =
            event_loop.connect_with(silent.local_addr().unwrap(), options, ReportingEcho(sender)).unwrap();
        client.write(b"waits for the handshake");
        assert!(matches!(expect_close(&events), CloseReason::HandshakeTimeout));
        assert!(event_loop.metrics().turns < 30);
    }

    fn an_untrusted_server_fails_the_connect(backend: Backend) {
        let group = build_group(backend, 1);
        let (address, _events) = start_server(&group, Identity::new().server());
        let (sender, events) = mpsc::channel();
        let client = group
            .next()
            .connect_with(address, Identity::new().client_options(), ReportingEcho(sender))
            .unwrap();
        client.write(b"secret");
        assert!(client.wait_connected().unwrap_err().to_string().contains("certificate"));
        assert!(expect_close(&events).to_string().contains("certificate"));
    }

    fn fin_without_close_notify_is_truncation_and_not_eof(backend: Backend) {
        let group = build_group(backend, 1);
        let identity = Identity::new();
        let (address, events) = start_server(&group, identity.server());
        let mut client = identity.client(address);
        assert_echoes(&mut client, b"hello");
        client.sock.shutdown(Shutdown::Write).unwrap();
        expect_open(&events);
        assert!(matches!(expect_close(&events), CloseReason::Truncated));
    }

    fn a_forged_record_ends_the_stream(backend: Backend) {
        let group = build_group(backend, 1);
        let identity = Identity::new();
        let (address, events) = start_server(&group, identity.server());
        let mut client = identity.client(address);
        assert_echoes(&mut client, b"hello");
        client.sock.write_all(&[&[23, 3, 3, 0, 32][..], &[0; 32]].concat()).unwrap();
        expect_open(&events);
        assert!(expect_close(&events).to_string().contains("decrypt"));
        assert!(client.read(&mut [0]).unwrap_err().to_string().contains("BadRecordMac"));
    }

    fn panic_in_the_certificate_resolver_closes_only_its_connection(backend: Backend) {
        #[derive(Debug)]
        struct PanickingResolver;

        impl ResolvesServerCert for PanickingResolver {
            fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
                panic!("injected panic")
            }
        }

        let group = build_group(backend, 1);
        let identity = Identity::new();
        let config = server_builder().with_no_client_auth().with_cert_resolver(Arc::new(PanickingResolver));
        let (address, events) = start_server(&group, Options::new().tls_server(config));
        assert!(identity.client(address).read(&mut [0]).is_err());
        assert!(matches!(expect_close(&events), CloseReason::Panic));
        let (address, _events) = start_server(&group, identity.server());
        assert_echoes(identity.client(address), b"still serving");
    }
);
