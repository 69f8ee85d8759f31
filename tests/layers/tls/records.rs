//! Fragmented TLS records, and the per-connection buffering for them.

use std::cell::RefCell;
use std::io::{Read, Write};
use std::rc::Rc;
use std::sync::{Arc, OnceLock};

use ringloop::testing::{Peer, TestLoop};
use ringloop::{CloseReason, Options, local};
use rustls::crypto::{CipherSuiteCommon, CryptoProvider};
use rustls::version::{TLS12, TLS13};
use rustls::{ClientConfig, ClientConnection, ServerConfig, SupportedCipherSuite, Tls13CipherSuite};

use crate::support::pki::{Identity, client_builder, provider};
use crate::support::*;

fn new_session(config: &Arc<ClientConfig>) -> ClientConnection {
    let mut session = ClientConnection::new(config.clone(), "localhost".try_into().unwrap()).unwrap();
    session.set_buffer_limit(None);
    session
}

/// Sends all pending output of `session` in chunks of `chunk_size` bytes, and returns the plaintext
/// received.
fn exchange_records(session: &mut ClientConnection, peer: &Peer, chunk_size: usize) -> Vec<u8> {
    let mut plaintext = Vec::new();
    while session.wants_write() {
        let mut ciphertext = Vec::new();
        while session.write_tls(&mut ciphertext).unwrap() > 0 {}
        for chunk in ciphertext.chunks(chunk_size) {
            let mut reply = &peer.ask(chunk)[..];
            while !reply.is_empty() {
                session.read_tls(&mut reply).unwrap();
                session.process_new_packets().unwrap();
                session.reader().read_to_end(&mut plaintext).ok();
            }
        }
    }
    plaintext
}

#[test]
fn sni_and_data_are_received_for_any_record_and_read_size() {
    let test = TestLoop::new();
    let identity = Identity::new();
    for (max_fragment_size, chunk_size, length) in
        [(Some(32), 1, 100), (Some(32), 1000, 5000), (None, 7001, 100_000), (None, usize::MAX, 100_000)]
    {
        let mut config = identity.client_config();
        let data = random_bytes(1, length);
        config.max_fragment_size = max_fragment_size;
        let peer = test.accept_with(identity.server(), Echo);
        let mut session = new_session(&config.into());
        for _ in 0..2 {
            session.writer().write_all(&data).unwrap();
            assert!(exchange_records(&mut session, &peer, chunk_size) == data);
            session.refresh_traffic_keys().unwrap();
        }
        let info = peer.with_handler(|_: &mut Echo, conn| conn.tls_info()).unwrap();
        assert_eq!(info.server_name.as_deref(), Some("localhost"));
    }
}

#[test]
fn outbound_handshake_completes_with_short_records_and_reads() {
    let identity = Identity::new();
    for (seed, version) in (0..10).zip([&TLS12, &TLS13].into_iter().cycle()) {
        let test = TestLoop::new().scrambled(seed);
        let mut server = identity.server_config();
        server.max_fragment_size = Some(32);
        let client =
            client_builder(&[version]).with_root_certificates(identity.roots()).with_no_client_auth();
        let options = Options::new().tls_client(client, "localhost".try_into().unwrap());
        let sent = random_bytes(seed, 3000);
        let received = Rc::new(RefCell::new(Vec::new()));
        let log = received.clone();
        let id = local::connect_with(
            "host.test:443",
            options,
            on_data(move |_, data| log.borrow_mut().extend_from_slice(data)),
        );
        id.unwrap().with(|conn| conn.write(&sent));
        test.dialled("host.test:443").join(&test.accept_with(Options::new().tls_server(server), Echo));
        assert!(*received.borrow() == sent);
    }
}

#[test]
fn traffic_key_is_updated_at_its_confidentiality_limit() {
    let test = TestLoop::new();
    let identity = Identity::new();
    let default_provider = provider();
    let suite = default_provider.cipher_suites[0].tls13().unwrap();
    let common = CipherSuiteCommon { confidentiality_limit: 8, ..suite.common };
    static LOW_LIMIT_SUITE: OnceLock<Tls13CipherSuite> = OnceLock::new();
    let cipher_suites = vec![SupportedCipherSuite::Tls13(
        LOW_LIMIT_SUITE.get_or_init(|| Tls13CipherSuite { common, ..*suite }),
    )];
    let server = ServerConfig::builder_with_provider(
        CryptoProvider { cipher_suites, ..(*default_provider).clone() }.into(),
    )
    .with_protocol_versions(&[&TLS13])
    .unwrap()
    .with_no_client_auth()
    .with_single_cert(identity.chain(), identity.key.clone_key());
    let peer = test.accept_with(Options::new().tls_server(server.unwrap()), Echo);
    let mut session = new_session(&identity.client_config().into());
    for length in [1, 40_000, 20_000].repeat(10) {
        let data = random_bytes(1, length);
        session.writer().write_all(&data).unwrap();
        assert!(exchange_records(&mut session, &peer, usize::MAX) == data);
    }
}

#[test]
fn client_hello_after_a_warning_alert_is_rejected() {
    let test = TestLoop::new();
    let identity = Identity::new();
    let mut ciphertext = vec![21, 3, 3, 0, 2, 1, 90];
    new_session(&identity.client_config().into()).write_tls(&mut ciphertext).unwrap();
    let peer = test.accept_with(identity.server(), Echo);
    peer.send(ciphertext);
    assert!(matches!(peer.close_reason(), Some(CloseReason::Protocol(_))));
}

#[test]
fn rejected_early_data_is_skipped() {
    let test = TestLoop::new();
    let identity = Identity::new();
    let mut client = identity.client_config();
    client.enable_early_data = true;
    let client = Arc::new(client);
    // The second server rejects the first server's session ticket.
    for is_resuming in [false, true] {
        let mut server = identity.server_config();
        let mut session = new_session(&client);
        // rustls counts rejected early data against this limit on each read until a record decrypts: twice
        // here.
        server.max_early_data_size = 20_000;
        let early = session.early_data().map(|mut early| early.write_all(&[0; 9000]).unwrap());
        assert_eq!(early.is_some(), is_resuming);
        let peer = test.accept_with(Options::new().tls_server(server), Echo);
        session.writer().write_all(b"late").unwrap();
        assert_eq!(exchange_records(&mut session, &peer, usize::MAX), b"late");
    }
}

#[test]
fn buffering_of_a_client_hello_in_one_byte_records_is_bounded() {
    let test = TestLoop::new();
    let peer = test.accept_with(Identity::new().server(), Echo);
    let hello = [1, 0, 0xff, 0].into_iter().chain([0; 20_000]);
    peer.send(Vec::from_iter(hello.flat_map(|byte| [22, 3, 1, 0, 1, byte])));
    assert!(matches!(peer.close_reason(), Some(CloseReason::Protocol(_))));
}

#[test]
fn an_idle_connection_keeps_no_buffer() {
    const COUNT: usize = 20;
    let test = TestLoop::new();
    let identity = Identity::new();
    let options = identity.server();
    let client = Arc::new(identity.client_config());
    let open_idle_connection = || {
        let peer = test.accept_with(options.clone(), Echo);
        let mut session = new_session(&client);
        session.writer().write_all(&[0; 20_000]).unwrap();
        assert_eq!(exchange_records(&mut session, &peer, 7001).len(), 20_000);
        peer
    };
    let peers = [(); COUNT].map(|()| open_idle_connection());
    let before = allocations::thread_live_bytes();
    peers.iter().for_each(Peer::reset);
    let bytes_per_connection = (before - allocations::thread_live_bytes()) as usize / COUNT;
    // The rustls state is about 4 KiB, and a retained buffer would add another 4 KiB.
    assert!((1024..6144).contains(&bytes_per_connection), "{bytes_per_connection} bytes");
}
