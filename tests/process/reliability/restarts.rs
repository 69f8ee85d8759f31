//! A killed server's addresses are free once its process has been reaped.

use std::net::{SocketAddr, TcpListener, UdpSocket};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use ringloop::{Datagram, DatagramHandler, Udp};
use rustix::process::{Signal, WaitId, WaitIdOptions, waitid};

use crate::support::*;

/// A dedicated loopback address, so that no other test can bind the ports while they are free.
const PRIVATE_ADDRESS: &str = "127.0.73.1:0";

struct DatagramEcho;

impl DatagramHandler for DatagramEcho {
    fn on_datagram(&mut self, socket: &Udp, datagram: Datagram<'_>) {
        socket.send_to(datagram.data, datagram.from).unwrap();
    }
}

on_both_backends!(
    fn tcp_udp_and_unix_addresses_are_free_after_sigkill(backend: Backend) {
        let server = Child::spawn_closure(|| {
            let group = build_group(backend, 2);
            let directory = tempfile::tempdir().unwrap();
            println!("tcp {}", group.listen(PRIVATE_ADDRESS, || Echo).unwrap().local_addr());
            println!("udp {}", group.bind_udp(PRIVATE_ADDRESS, || DatagramEcho).unwrap().local_addr());
            let path = group.listen(directory.path().join("socket"), || Echo).unwrap().local_addr();
            println!("unix {}", path.display());
            group.await_termination(TEST_TIMEOUT).unwrap();
        });
        let tcp_address: SocketAddr = server.wait_for_line("tcp ").parse().unwrap();
        let udp_address: SocketAddr = server.wait_for_line("udp ").parse().unwrap();
        let path = PathBuf::from(server.wait_for_line("unix "));
        let datagram_client = connect_udp_client(udp_address);
        datagram_client.send(b"udp").unwrap();
        assert_eq!(receive(&datagram_client), b"udp");
        assert_echoes(UnixStream::connect(&path).unwrap(), b"unix");
        let open_client = connect(tcp_address);
        assert_echoes(&open_client, b"tcp");
        let successor = build_loop(backend);
        assert!(successor.listen(tcp_address, || Echo).is_err(), "a live server lost its port");
        assert!(successor.listen(&path, || Echo).is_err(), "a live server lost its path");

        server.signal(Signal::KILL);
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
        rustix::io::retry_on_intr(|| waitid(WaitId::Pid(server.pid()), options)).unwrap();
        // Plain sockets, since the successor need not be a ringloop program.
        TcpListener::bind(tcp_address).unwrap();
        UdpSocket::bind(udp_address).unwrap();
        successor.listen(&path, || Echo).unwrap();
        assert_echoes(UnixStream::connect(&path).unwrap(), b"successor");
        std::fs::remove_dir_all(path.parent().unwrap()).unwrap();
    }
);
