//! Blocking sockets that act as the peer.

use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::os::fd::AsFd;
use std::thread;
use std::time::Duration;

use ringloop::socket2::{Domain, SockRef, Socket, Type};

use super::{ANY_PORT, TEST_TIMEOUT};

/// A client whose reads and writes fail rather than hang.
pub fn connect(address: SocketAddr) -> TcpStream {
    let client = TcpStream::connect(address).unwrap();
    client.set_nodelay(true).unwrap();
    client.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
    client.set_write_timeout(Some(TEST_TIMEOUT)).unwrap();
    client
}

#[track_caller]
pub fn read_exactly(mut client: impl Read, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    client.read_exact(&mut bytes).unwrap();
    bytes
}

#[track_caller]
pub fn read_to_end(mut client: impl Read) -> Vec<u8> {
    let mut bytes = Vec::new();
    client.read_to_end(&mut bytes).unwrap();
    bytes
}

#[track_caller]
pub fn assert_echoes(mut client: impl Read + Write, message: &[u8]) {
    client.write_all(message).unwrap();
    assert_eq!(read_exactly(client, message.len()), message);
}

/// Sends `request` and EOF while reading the whole reply.
pub fn exchange(mut client: &TcpStream, request: &[u8]) -> Vec<u8> {
    thread::scope(|scope| {
        let reply = scope.spawn(move || read_to_end(client));
        client.write_all(request).unwrap();
        client.shutdown(Shutdown::Write).unwrap();
        reply.join().unwrap()
    })
}

/// The reset is sent when the socket closes, so at once if it is passed by value.
pub fn reset(client: impl AsFd) {
    SockRef::from(&client).set_linger(Some(Duration::ZERO)).unwrap();
}

#[track_caller]
pub fn assert_is_reset(client: &TcpStream) {
    read_until_reset(client);
}

#[track_caller]
pub fn read_until_reset(mut client: impl Read) -> Vec<u8> {
    let mut bytes = Vec::new();
    let outcome = client.read_to_end(&mut bytes);
    assert_eq!(outcome.map_err(|error| error.kind()), Err(io::ErrorKind::ConnectionReset));
    bytes
}

/// Reserves a loopback port that refuses connections, until the socket is dropped.
pub fn reserve_refusing_port() -> (Socket, SocketAddr) {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    socket.bind(&ANY_PORT.parse::<SocketAddr>().unwrap().into()).unwrap();
    let address = socket.local_addr().unwrap().as_socket().unwrap();
    (socket, address)
}

pub fn bind_loopback_listener() -> (TcpListener, SocketAddr) {
    let listener = TcpListener::bind(ANY_PORT).unwrap();
    let address = listener.local_addr().unwrap();
    (listener, address)
}

pub fn bind_std_udp(address: &str) -> (UdpSocket, SocketAddr) {
    let socket = UdpSocket::bind(address).unwrap();
    socket.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
    let address = socket.local_addr().unwrap();
    (socket, address)
}

pub fn connect_udp_client(server: SocketAddr) -> UdpSocket {
    let (client, _) = bind_std_udp(if server.is_ipv4() { ANY_PORT } else { "[::1]:0" });
    client.connect(server).unwrap();
    client
}

#[track_caller]
pub fn receive(socket: &UdpSocket) -> Vec<u8> {
    let mut buffer = vec![0; 1 << 16];
    loop {
        match socket.recv(&mut buffer) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            length => return buffer[..length.unwrap()].to_vec(),
        }
    }
}

#[expect(unsafe_code, reason = "no crate here wraps the options that need this")]
pub fn set_option(socket: impl AsFd, level: i32, name: i32, value: i32) -> std::io::Result<()> {
    let fd = std::os::fd::AsRawFd::as_raw_fd(&socket.as_fd());
    // SAFETY: the descriptor is open, and the kernel reads one `int` at the pointer.
    match unsafe { libc::setsockopt(fd, level, name, (&raw const value).cast(), 4) } {
        0 => Ok(()),
        _ => Err(std::io::Error::last_os_error()),
    }
}

/// Keeps a socket that is bound to an unspecified address off the network.
pub fn bind_to_loopback(socket: &Socket) -> std::io::Result<()> {
    socket.bind_device(Some(b"lo"))?;
    if socket.local_addr()?.is_ipv6() { socket.set_only_v6(false) } else { Ok(()) }
}
