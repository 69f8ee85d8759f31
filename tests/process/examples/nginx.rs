//! nginx as a reverse proxy between ringloop and its peer.

use std::fs;
use std::net::SocketAddr;
use std::path::Path;
use std::process::Command;

use ringloop::socket2::Socket;
use ringloop::{Conn, Handler, Options, ProxyProtocol};
use tempfile::TempDir;

use crate::support::*;

const NGINX: &str = "/usr/sbin/nginx";
/// From the Debian package libnginx-mod-stream.
const STREAM_MODULE: &str = "/usr/lib/nginx/modules/ngx_stream_module.so";

/// One nginx process with no workers, which is killed on drop.
struct Nginx {
    address: SocketAddr,
    _process: Child,
    _directory: TempDir,
    _reserved_port: Socket,
}

impl Nginx {
    /// `make_config` gets the address to listen on. Calls [`skip`] if nginx or one of `modules` is missing.
    fn start(modules: &[&str], make_config: impl FnOnce(SocketAddr) -> String) -> Option<Self> {
        if let Some(path) = [NGINX].iter().chain(modules).find(|path| !Path::new(path).is_file()) {
            skip(format_args!("{path} is missing"));
            return None;
        }
        // With `SO_REUSEADDR` on both sockets, nginx can bind a port that this one keeps from other tests.
        let (reserved_port, address) = reserve_refusing_port();
        reserved_port.set_reuse_address(true).unwrap();
        let directory = tempfile::tempdir().unwrap();
        let load_modules: String = modules.iter().map(|path| format!("load_module {path};")).collect();
        let config = format!(
            "{load_modules} daemon off; master_process off; pid nginx.pid; error_log stderr; events {{}} {}",
            make_config(address)
        );
        fs::write(directory.path().join("nginx.conf"), config).unwrap();
        let mut process =
            Child::spawn(Command::new(NGINX).args(["-c", "nginx.conf", "-p"]).arg(directory.path()));
        wait_until("nginx writes its pid file, which follows its listen calls", || {
            assert!(process.is_running(), "nginx exited at startup");
            directory.path().join("nginx.pid").exists()
        });
        Some(Self { address, _process: process, _directory: directory, _reserved_port: reserved_port })
    }
}

struct AddressReporter;

impl Handler for AddressReporter {
    fn on_open(&mut self, conn: &mut Conn<'_>) {
        conn.write(format!("{} {}", conn.peer_addr().unwrap(), conn.local_addr().unwrap()).as_bytes());
        conn.close();
    }
}

on_both_backends!(
    fn a_proxy_header_from_nginx_sets_the_addresses_also_if_their_families_differ(backend: Backend) {
        let event_loop = build_loop(backend);
        let options = Options::new().layer(ProxyProtocol::required());
        let upstream = event_loop.listen_with(ANY_PORT, options, || AddressReporter).unwrap().local_addr();
        let make_config = |address| {
            format!(
                "stream {{ server {{ listen {address} proxy_protocol; set_real_ip_from 127.0.0.1;
                    proxy_pass {upstream}; proxy_protocol on; }} }}"
            )
        };
        let Some(nginx) = Nginx::start(&[STREAM_MODULE], make_config) else { return };
        // nginx forwards the source of the header that it receives, with its own address as the destination.
        for (fields, source) in [
            ("TCP4 192.0.2.7 192.0.2.1", "192.0.2.7:4000"),
            ("TCP6 2001:db8::7 2001:db8::1", "[2001:db8::7]:4000"),
        ] {
            let mut client = connect(nginx.address);
            std::io::Write::write_all(&mut client, format!("PROXY {fields} 4000 443\r\n").as_bytes())
                .unwrap();
            assert_eq!(
                String::from_utf8(read_to_end(client)).unwrap(),
                format!("{source} {}", nginx.address)
            );
        }
    }
);

#[cfg(feature = "websocket")]
mod websocket {
    use std::net::TcpStream;
    use std::sync::mpsc::{self, Receiver, Sender};

    use ringloop::socket2::SockRef;
    use ringloop::websocket::WebSocket;
    use ringloop::{CloseReason, EventLoop};
    use tokio_tungstenite::tungstenite::{self, Message};

    use super::*;

    const MESSAGE_COUNT: u64 = 32;
    const MESSAGE_SIZE: usize = 16 * KIB;
    const CLOSE_CODE: u16 = 4001;

    fn start_proxy(upstream: SocketAddr) -> Option<Nginx> {
        let temp_paths = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
            .map(|module| format!("{module}_temp_path {module};"))
            .concat();
        Nginx::start(&[], |address| {
            format!(
                "http {{ access_log off; {temp_paths} server {{ listen {address}; location / {{
                    proxy_pass http://{upstream}; proxy_http_version 1.1;
                    proxy_set_header Upgrade $http_upgrade; proxy_set_header Connection upgrade; }} }} }}"
            )
        })
    }

    /// Writes every message and closes, all in `on_open`.
    struct ClosingWriter(Sender<CloseReason>);

    impl Handler for ClosingWriter {
        fn on_open(&mut self, conn: &mut Conn<'_>) {
            for index in 0..MESSAGE_COUNT {
                conn.write_message(&random_bytes(index, MESSAGE_SIZE)[..]);
            }
            conn.websocket_close(CLOSE_CODE, "done");
        }

        fn on_close(&mut self, _: &mut Conn<'_>, reason: CloseReason) {
            _ = self.0.send(reason);
        }
    }

    /// Keeps most of the messages in nginx's send buffer, which a reset discards.
    fn limit_receive_buffer(socket: TcpStream) -> TcpStream {
        SockRef::from(&socket).set_recv_buffer_size(4 * MESSAGE_SIZE).unwrap();
        socket
    }

    /// Reads each message only after a heartbeat has passed through nginx to `event_loop`.
    fn assert_slow_reader_gets_all_messages(
        mut reader: tungstenite::WebSocket<TcpStream>,
        event_loop: &EventLoop,
        close_reasons: &Receiver<CloseReason>,
    ) {
        for index in 0..MESSAGE_COUNT {
            let received_before = event_loop.metrics().bytes_received;
            reader.send(Message::text("heartbeat")).unwrap();
            wait_until("the heartbeat arrives", || {
                let error = reader.get_ref().take_error().unwrap();
                assert!(error.is_none(), "nginx closed the tunnel before message {index}: {error:?}");
                event_loop.metrics().bytes_received > received_before
            });
            assert!(reader.read().unwrap() == Message::binary(random_bytes(index, MESSAGE_SIZE)));
        }
        let Message::Close(Some(frame)) = reader.read().unwrap() else { panic!("expected a Close frame") };
        assert_eq!((frame.code.into(), frame.reason.as_str()), (CLOSE_CODE, "done"));
        // This sends the reply to the Close frame. A server then reports the end as an error.
        _ = reader.flush();
        drop(reader);
        let reason = receive_event(close_reasons);
        assert!(!reason.is_error(), "{reason}");
    }

    on_both_backends!(
        fn a_slow_client_gets_every_message_and_the_code_of_a_server_that_closes(backend: Backend) {
            let event_loop = build_loop(backend);
            let (sender, close_reasons) = mpsc::channel();
            let options = Options::new().layer(WebSocket::server());
            let server = event_loop.listen_with(ANY_PORT, options, move || ClosingWriter(sender.clone()));
            let Some(nginx) = start_proxy(server.unwrap().local_addr()) else { return };
            let socket = limit_receive_buffer(connect(nginx.address));
            let client = tungstenite::client("ws://localhost/", socket).unwrap().0;
            assert_slow_reader_gets_all_messages(client, &event_loop, &close_reasons);
        }

        fn a_slow_server_gets_every_message_and_the_code_of_a_client_that_closes(backend: Backend) {
            let event_loop = build_loop(backend);
            let (sender, close_reasons) = mpsc::channel();
            let (listener, upstream) = bind_loopback_listener();
            // An accepted socket inherits this, and it also bounds `accept`.
            SockRef::from(&listener).set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
            let Some(nginx) = start_proxy(upstream) else { return };
            let options = Options::new().layer(WebSocket::client("localhost", "/"));
            event_loop.connect_with(nginx.address, options, ClosingWriter(sender)).unwrap();
            let server = tungstenite::accept(limit_receive_buffer(listener.accept().unwrap().0)).unwrap();
            assert_slow_reader_gets_all_messages(server, &event_loop, &close_reasons);
        }
    );
}
