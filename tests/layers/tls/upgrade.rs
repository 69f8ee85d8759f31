//! STARTTLS and certificate reloading.

use std::io::Write;
use std::process::{Command, Stdio};
use std::sync::{Arc, RwLock};

use ringloop::testing::TestLoop;
use ringloop::{CloseReason, Conn, Framing, Handler, Options, local};
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use rustls::{ClientConfig, ClientConnection, ServerConfig, StreamOwned};

use crate::support::pki::{self, Identity};
use crate::support::*;

const LINES: Framing = Framing::lines(1000).crlf();

/// A minimal SMTP server with STARTTLS.
struct SmtpServer(Arc<ServerConfig>);

impl Handler for SmtpServer {
    fn on_open(&mut self, conn: &mut Conn<'_>) {
        conn.write(b"220 ready\r\n");
    }

    fn on_data(&mut self, conn: &mut Conn<'_>, data: &[u8]) -> usize {
        let mut lines = LINES.frames(data);
        while let Some(line) = lines.next(conn) {
            match line {
                b"STARTTLS" => {
                    conn.write(b"220 go\r\n");
                    _ = conn.start_tls(self.0.clone());
                }
                b"QUIT" => conn.close(),
                _ if line.starts_with(b"EHLO") => _ = conn.write(b"250-localhost\r\n250 STARTTLS\r\n"),
                _ => _ = write!(conn, "250 secure={}\r\n", conn.tls_info().is_some()),
            }
        }
        lines.consumed()
    }
}

struct SmtpClient(Arc<ClientConfig>, Vec<String>);

impl Handler for SmtpClient {
    fn on_data(&mut self, conn: &mut Conn<'_>, data: &[u8]) -> usize {
        let mut lines = LINES.frames(data);
        while let Some(line) = lines.next(conn) {
            self.1.push(line.escape_ascii().to_string());
            if line == b"220 ready" {
                conn.write(b"NOOP\r\nSTARTTLS\r\n");
            } else if line == b"220 go" {
                conn.start_tls_client(self.0.clone(), "localhost".try_into().unwrap()).unwrap();
                conn.write(b"NOOP\r\n");
            }
        }
        lines.consumed()
    }
}

#[test]
fn both_ends_can_start_tls_however_the_bytes_are_split() {
    let identity = Identity::new();
    let server = Arc::new(identity.server_config());
    let client = Arc::new(identity.client_config());
    for seed in 0..10 {
        let test = TestLoop::new().scrambled(seed);
        local::connect("mail.test:25", SmtpClient(client.clone(), Vec::new())).unwrap();
        let dialled = test.dialled("mail.test:25");
        dialled.join(&test.accept(SmtpServer(server.clone())));
        let events = dialled.with_handler(|client: &mut SmtpClient, _| client.1.clone());
        assert_eq!(events, ["220 ready", "250 secure=false", "220 go", "250 secure=true"]);
    }
}

#[test]
fn plaintext_pipelined_after_starttls_is_rejected() {
    let test = TestLoop::new();
    let config = Arc::new(Identity::new().server_config());
    for chunks in
        [&["STARTTLS\r\nNOOP\r\n"][..], &["STARTTLS\r\nNO", "OP\r\n"], &["START", "TLS\r\nNOOP\r\n"]]
    {
        let peer = test.accept(SmtpServer(config.clone()));
        chunks.iter().for_each(|chunk| peer.send(chunk));
        let reply = peer.read();
        let alert = reply.strip_prefix(b"220 ready\r\n220 go\r\n").unwrap();
        assert_eq!((alert.len(), alert[0]), (7, 21));
        assert!(matches!(peer.close_reason(), Some(CloseReason::Protocol(_))), "{peer:?}");
    }
}

#[test]
fn handshake_timeout_starts_at_starttls() {
    let test = TestLoop::new();
    let peer = test.accept(SmtpServer(Identity::new().server_config().into()));
    test.advance(HOUR);
    peer.send("STARTTLS\r\n");
    test.advance(9999 * MILLISECOND);
    assert!(peer.close_reason().is_none());
    test.advance(MILLISECOND);
    assert!(matches!(peer.close_reason(), Some(CloseReason::HandshakeTimeout)), "{peer:?}");
}

#[derive(Debug)]
struct ReloadableResolver(RwLock<Arc<CertifiedKey>>);

impl ResolvesServerCert for ReloadableResolver {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        Some(self.0.read().unwrap().clone())
    }
}

on_both_backends!(
    fn a_rustls_client_starts_tls_after_a_command(backend: Backend) {
        let group = build_group(backend, 1);
        let identity = Identity::new();
        let config = Arc::new(identity.server_config());
        let mut socket =
            connect(group.listen(ANY_PORT, move || SmtpServer(config.clone())).unwrap().local_addr());
        socket.write_all(b"STARTTLS\r\n").unwrap();
        assert_eq!(read_exactly(&socket, 19), b"220 ready\r\n220 go\r\n");
        let session =
            ClientConnection::new(identity.client_config().into(), "localhost".try_into().unwrap()).unwrap();
        let mut client = StreamOwned::new(session, socket);
        client.write_all(b"NOOP\r\nQUIT\r\n").unwrap();
        assert_eq!(read_to_end(client), b"250 secure=true\r\n");
    }

    fn openssl_starts_tls_for_smtp(backend: Backend) {
        if !is_installed("openssl") {
            return;
        }
        let group = build_group(backend, 1);
        let config = Arc::new(Identity::new().server_config());
        let address = group.listen(ANY_PORT, move || SmtpServer(config.clone())).unwrap().local_addr();
        let mut openssl = Command::new("openssl");
        openssl.args(["s_client", "-quiet", "-starttls", "smtp", "-connect", &address.to_string()]);
        let mut client =
            openssl.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
        client.stdin.take().unwrap().write_all(b"NOOP\r\nQUIT\r\n").unwrap();
        let output = client.wait_with_output().unwrap();
        assert_eq!((&output.stdout[..], output.status.success()), (&b"250 secure=true\r\n"[..], true));
    }

    fn reloaded_certificate_applies_to_new_connections_only(backend: Backend) {
        let key = |identity: &Identity| {
            let key = pki::provider().key_provider.load_private_key(identity.key.clone_key()).unwrap();
            Arc::new(CertifiedKey::new(identity.chain(), key))
        };
        let group = build_group(backend, 1);
        let old = Identity::new();
        let new = Identity::new();
        let current = Arc::new(ReloadableResolver(key(&old).into()));
        let config = pki::server_builder().with_no_client_auth().with_cert_resolver(current.clone());
        // A second `tls_server` replaces the first.
        let options: Options = old.server().tls_server(config);
        let address = group.listen_with(ANY_PORT, options, || Echo).unwrap().local_addr();
        let mut existing_client = old.client(address);
        assert_echoes(&mut existing_client, b"before");
        *current.0.write().unwrap() = key(&new);
        assert_echoes(new.client(address), b"after");
        assert_echoes(existing_client, b"still");
    }
);
