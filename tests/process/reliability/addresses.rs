//! Hostnames, address lists and IPv6 zones. Each test has its own network namespace and `/etc`.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::net::{SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::process::Command;
use std::sync::mpsc::{self, Sender};
use std::time::Duration;

use ringloop::socket2::TcpKeepalive;
use ringloop::{CloseReason, Conn, Handler, Options, local};

use crate::support::*;

fn run_ip(arguments: &str) {
    assert!(Command::new("ip").args(arguments.split(' ')).status().unwrap().success());
}

/// Resolves names from `hosts`, then from a loopback name server that never answers. Returns its socket.
fn configure_resolver(hosts: &str) -> UdpSocket {
    let resolver = "nameserver 127.0.0.1\noptions timeout:30 attempts:5\n";
    for (name, text) in [
        ("hosts", hosts),
        ("host.conf", "multi on\n"),
        ("nsswitch.conf", "hosts: files dns\n"),
        ("resolv.conf", resolver),
    ] {
        // `create_new` cannot overwrite the host's file if the test is not isolated.
        File::create_new(format!("/etc/{name}")).unwrap().write_all(text.as_bytes()).unwrap();
    }
    UdpSocket::bind("127.0.0.1:53").unwrap()
}

fn parse_address(text: &str) -> SocketAddr {
    text.parse().unwrap()
}

on_both_backends!(
    fn a_hostname_binds_all_its_addresses_and_a_list_only_the_first_available(backend: Backend) {
        run_in_private_network(|| {
            let _name_server =
                configure_resolver("127.0.0.1 localhost\n::1 localhost\n192.0.2.1 localhost\n");
            let group = build_group(backend, 2);
            for reuse_port in [false, true] {
                let server =
                    group.listen_with("localhost:0", Options::new().reuse_port(reuse_port), || Echo).unwrap();
                let port = server.local_addr().port();
                let addresses = ["127.0.0.1", "[::1]"].map(|host| parse_address(&format!("{host}:{port}")));
                addresses.into_iter().for_each(|address| assert_echoes(connect(address), b"either"));
                server.close();
                assert!(addresses.iter().all(|address| TcpStream::connect(address).is_err()));
            }

            let [absent, first, second] =
                ["192.0.2.1:7000", "[::1]:7000", "127.0.0.1:7000"].map(parse_address);
            assert_eq!(group.listen(vec![absent, first, second], || Echo).unwrap().local_addr(), first);
            assert!(TcpStream::connect(second).is_err());
            assert!(group.listen("localhost:7000", || Echo).is_err());
            TcpListener::bind(second).expect("a failed listen releases every address");
        });
    }

    fn a_connect_to_a_name_reaches_whichever_address_listens(backend: Backend) {
        run_in_private_network(|| {
            let _name_server = configure_resolver("127.0.0.1 localhost\n::1 localhost\n");
            let event_loop = build_loop(backend);
            for address in ["127.0.0.1:7000", "[::1]:7001"] {
                let port = event_loop.listen(address, || Echo).unwrap().local_addr().port();
                event_loop.connect(("localhost", port), Echo).unwrap().wait_connected().unwrap();
            }
        });
    }

    fn a_link_local_address_takes_its_zone_by_name_or_by_number(backend: Backend) {
        run_in_private_network(|| {
            run_ip("addr add fe80::1/64 dev lo");
            wait_until("the address is usable", || TcpListener::bind("[fe80::1%1]:0").is_ok());
            let event_loop = build_loop(backend);
            for zone in ["lo", "1"] {
                let bound = event_loop.listen(format!("[fe80::1%{zone}]:0"), || Echo).unwrap().local_addr();
                let host = format!("fe80::1%{zone}");
                let port = bound.port();
                for outbound in [
                    event_loop.connect(bound, Echo),
                    event_loop.connect(format!("[{host}]:{port}"), Echo),
                    event_loop.connect((host, port), Echo),
                ] {
                    outbound.unwrap().wait_connected().unwrap();
                }
            }
            let error = event_loop.connect("[fe80::1%absent]:1", Echo).unwrap_err();
            assert!(error.to_string().contains("not a network interface"), "{error}");
        });
    }

    fn a_connect_to_a_closed_port_never_self_connects(backend: Backend) {
        run_in_private_network(|| {
            fs::write("/proc/sys/net/ipv4/ip_local_port_range", "50000 50000").unwrap();
            let event_loop = build_loop(backend);
            for address in ["127.0.0.1:50000", "[::1]:50000", "0.0.0.0:50000"].map(parse_address) {
                reset(TcpStream::connect(address).expect("the kernel connects a plain socket to itself"));
                let error = event_loop.connect(address, Echo).unwrap().wait_connected().unwrap_err();
                assert_eq!(error.kind(), ringloop::ErrorKind::Io(ErrorKind::ConnectionRefused));
                wait_until("the port is free", || TcpListener::bind(address).is_ok());
            }
        });
    }

    fn an_unresponsive_name_server_delays_only_the_connects_that_need_it(backend: Backend) {
        run_in_private_network(|| {
            let name_server = configure_resolver("127.0.0.1 localhost\n");
            let event_loop = build_loop(backend);
            let port = event_loop.listen(ANY_PORT, || Echo).unwrap().local_addr().port();
            (0..200).for_each(|_| _ = event_loop.connect("upstream.test.:80", Echo).unwrap());
            receive(&name_server);
            event_loop.connect(("localhost", port), Echo).unwrap().wait_connected().unwrap();

            (0..100).for_each(|host| _ = event_loop.connect(format!("host{host}.test.:80"), Echo).unwrap());
            let (done_tx, done_rx) = mpsc::channel();
            call_on_loop(&event_loop, || {
                local::spawn_blocking(move || done_tx.send(()).unwrap(), drop).unwrap()
            });
            receive_event(&done_rx);

            let options = Options::new().connect_timeout(20 * MILLISECOND);
            let error = event_loop.connect_with("other.test.:80", options, Echo).unwrap().wait_connected();
            assert_eq!(error.unwrap_err().kind(), ringloop::ErrorKind::Io(ErrorKind::TimedOut));
            event_loop.shutdown_gracefully(Duration::ZERO, HOUR).unwrap();
            assert!(event_loop.await_termination(TEST_TIMEOUT).unwrap());
        });
    }

    fn keepalive_detects_a_dead_peer_even_while_reads_are_stopped(backend: Backend) {
        struct CloseReporter(Sender<CloseReason>);

        impl Handler for CloseReporter {
            fn on_data(&mut self, conn: &mut Conn<'_>, data: &[u8]) -> usize {
                if data == b"pause" {
                    conn.pause_reading();
                }
                Echo.on_data(conn, data)
            }

            fn on_eof(&mut self, conn: &mut Conn<'_>, _: &[u8]) {
                conn.write(b"seen");
            }

            fn on_close(&mut self, _: &mut Conn<'_>, reason: CloseReason) {
                self.0.send(reason).unwrap();
            }
        }

        run_in_private_network(|| {
            let event_loop = build_loop(backend);
            let (closed, reasons) = mpsc::channel();
            let second = Duration::from_secs(1);
            let keepalive = TcpKeepalive::new().with_time(second).with_interval(second).with_retries(1);
            let options = Options::new().configure_socket(move |socket| socket.set_tcp_keepalive(&keepalive));
            let server =
                event_loop.listen_with(ANY_PORT, options, move || CloseReporter(closed.clone())).unwrap();
            let [reading, paused, half_closed] = [(); 3].map(|()| connect(server.local_addr()));
            assert_echoes(&reading, b"hello");
            assert_echoes(&paused, b"pause");
            half_closed.shutdown(std::net::Shutdown::Write).unwrap();
            read_exactly(&half_closed, 4);
            // Keepalive does not run while a reply waits for a delayed ACK.
            for client in [&reading, &paused, &half_closed] {
                ringloop::socket2::SockRef::from(client).set_tcp_quickack(true).unwrap();
            }
            run_ip("link set lo down");
            (0..3).for_each(|_| assert_eq!(receive_event(&reasons).name(), "io"));
        });
    }
);
