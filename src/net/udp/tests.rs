//! Cases that the public API cannot produce on loopback: a full socket send buffer, simulated with a pair of
//! Unix datagram sockets, and a name with several addresses.

use std::io::ErrorKind;
use std::net::{SocketAddr, UdpSocket};
use std::os::unix::net::UnixDatagram;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::Duration;

use socket2::Socket;

use super::driver::{OpenedSocket, UdpDriver};
use super::raw::RawSocket;
use super::{Datagram, DatagramHandler, Udp, UdpHandle};
use crate::{Backend, EventLoop, local};

const TIMEOUT: Duration = Duration::from_secs(60);
const ROUNDS: usize = 3;
const MAX_QUEUED: usize = 64 * 1024;

/// Sends numbered datagrams until `WouldBlock`, and then reports the total accepted.
struct Flood {
    accepted: u32,
    rounds: std::ops::Range<usize>,
    totals_sender: Sender<u32>,
    on_would_block: fn(&Udp),
}

impl DatagramHandler for Flood {
    fn on_open(&mut self, socket: &Udp) {
        self.on_writable(socket);
    }

    fn on_datagram(&mut self, _: &Udp, _: Datagram<'_>) {}

    fn on_writable(&mut self, socket: &Udp) {
        assert_eq!(socket.backlog(), 0);
        if self.rounds.next().is_none() {
            return;
        }
        let error = loop {
            match socket.send(&self.accepted.to_be_bytes()) {
                Ok(()) => self.accepted += 1,
                Err(error) => break error,
            }
        };
        assert_eq!(error.kind(), ErrorKind::WouldBlock);
        assert!((MAX_QUEUED - 100..=MAX_QUEUED).contains(&socket.backlog()));
        (self.on_would_block)(socket);
        self.totals_sender.send(self.accepted).ok();
    }
}

/// Runs `check` on each backend, with the peer socket of a `Flood` and the totals that it reports.
fn run_flood(on_would_block: fn(&Udp), check: impl Fn(&UnixDatagram, &Receiver<u32>)) {
    for backend in [Backend::Auto, Backend::Epoll] {
        let event_loop = EventLoop::builder().backend(backend).build().unwrap();
        let (local_socket, peer) = UnixDatagram::pair().unwrap();
        let (totals_sender, totals) = channel();
        peer.set_read_timeout(Some(TIMEOUT)).unwrap();
        let sockets = [Arc::from([RawSocket::new(Socket::from(local_socket), true).unwrap()])];
        let address = ([127, 0, 0, 1], 0).into();
        let handle = UdpHandle::new(&sockets, &[event_loop.remote().clone()], vec![address], Some(address));
        let [sockets] = sockets;
        let opened = OpenedSocket { sockets, loop_index: 0, handle, max_datagram: 4, max_queued: MAX_QUEUED };
        let handler = Flood { accepted: 0, rounds: 0..ROUNDS, totals_sender, on_would_block };
        event_loop.execute(|| _ = UdpDriver::start(opened, handler).unwrap()).unwrap();
        check(&peer, &totals);
    }
}

/// Receives the datagrams from number `first` up to the next reported total, which it returns.
fn receive_accepted(peer: &UnixDatagram, totals: &Receiver<u32>, first: u32) -> u32 {
    let accepted = totals.recv_timeout(TIMEOUT).unwrap();
    for expected in first..accepted {
        let mut number = [0; 4];
        while peer.recv(&mut number).is_err_and(|error| error.kind() == ErrorKind::Interrupted) {}
        assert_eq!(u32::from_be_bytes(number), expected);
    }
    accepted
}

#[test]
fn full_queue_returns_would_block_loses_nothing_and_calls_on_writable() {
    run_flood(
        |_| (),
        |peer, totals| _ = (0..ROUNDS).fold(0, |first, _| receive_accepted(peer, totals, first)),
    );
}

#[test]
fn close_and_shutdown_flush_the_send_queue() {
    for end in [Udp::close, |_: &Udp| local::event_loop().unwrap().shutdown_now()] {
        run_flood(end, |peer, totals| {
            receive_accepted(peer, totals, 0);
            assert_eq!(totals.recv_timeout(TIMEOUT), Err(std::sync::mpsc::RecvTimeoutError::Disconnected));
        });
    }
}

struct Echo;

impl DatagramHandler for Echo {
    fn on_datagram(&mut self, socket: &Udp, datagram: Datagram<'_>) {
        socket.send_to(datagram.data, datagram.from).unwrap();
    }
}

#[test]
fn one_handler_serves_several_addresses_and_a_close_frees_them_all() {
    for backend in [Backend::Auto, Backend::Epoll] {
        let event_loop = EventLoop::builder().backend(backend).build().unwrap();
        let bound =
            ["127.0.71.1:0", "[::1]:0", "127.0.71.2:0"].map(|address| UdpSocket::bind(address).unwrap());
        let addresses = bound.each_ref().map(|socket| socket.local_addr().unwrap());
        let sockets: Arc<[_]> = bound.map(|socket| RawSocket::new(socket.into(), true).unwrap()).into();
        let handle = UdpHandle::new(
            std::slice::from_ref(&sockets),
            &[event_loop.remote().clone()],
            addresses.into(),
            None,
        );
        let opened = OpenedSocket {
            sockets,
            loop_index: 0,
            handle: handle.clone(),
            max_datagram: 4,
            max_queued: MAX_QUEUED,
        };
        event_loop.execute(|| _ = UdpDriver::start(opened, Echo).unwrap()).unwrap();
        for address in addresses {
            let client = UdpSocket::bind(SocketAddr::new(address.ip(), 0)).unwrap();
            client.set_read_timeout(Some(TIMEOUT)).unwrap();
            // The client has sent nothing yet, so the socket is selected by address family.
            handle.send_to(b"new", client.local_addr().unwrap()).unwrap();
            assert_eq!(client.recv(&mut [0; 4]).unwrap(), 3);
            client.send_to(b"echo", address).unwrap();
            assert_eq!(client.recv_from(&mut [0; 4]).unwrap(), (4, address));
        }
        handle.close();
        UdpSocket::bind(addresses[0]).and(UdpSocket::bind(addresses[2])).unwrap();
    }
}
