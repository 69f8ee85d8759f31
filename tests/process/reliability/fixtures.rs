//! Servers and clients that several of these tests use.

use std::io::{ErrorKind, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpStream};
use std::ops::Deref;
use std::time::{Duration, Instant};

use ringloop::{Backend, EventLoop, EventLoopGroup, LocalLoop};

use crate::support::*;

/// The smallest `ring_buffers`: two buffers, two submission entries and sixteen completion entries.
pub const MIN_RING_BUFFERS: u16 = 2;
pub const DEFAULT_RING_BUFFERS: u16 = 256;

/// A timeout longer than any test.
pub const LONG_TIMEOUT: Duration = Duration::from_secs(3600);

/// A loop that runs one turn per call of `turn`, so that turns can be counted exactly.
pub struct SteppedLoop(LocalLoop);

impl SteppedLoop {
    pub fn new(backend: Backend, ring_buffers: u16) -> Self {
        Self(loop_builder(backend).ring_buffers(ring_buffers).build_local().unwrap())
    }

    pub fn turn(&mut self) {
        assert!(self.0.turn(Duration::from_millis(20)).unwrap());
    }

    /// Runs turns until `condition` is true, and returns their number.
    #[track_caller]
    pub fn turn_until(&mut self, description: &str, mut condition: impl FnMut(&EventLoop) -> bool) -> usize {
        let deadline = Instant::now() + TEST_TIMEOUT;
        let mut turns = 0;
        while !condition(self) {
            assert!(
                Instant::now() < deadline,
                "timed out after {TEST_TIMEOUT:?} waiting until {description}"
            );
            self.turn();
            turns += 1;
        }
        turns
    }

    /// Connects `count` clients, and runs turns until the loop has accepted them all.
    pub fn admit(&mut self, address: SocketAddr, count: usize) -> Vec<TcpStream> {
        let expected = self.metrics().connections + count as u64;
        let clients = (0..count).map(|_| connect(address)).collect();
        self.turn_until("all clients are accepted", |stepped| stepped.metrics().connections == expected);
        self.turn();
        clients
    }
}

impl Deref for SteppedLoop {
    type Target = EventLoop;

    fn deref(&self) -> &EventLoop {
        self.0.handle()
    }
}

impl Drop for SteppedLoop {
    fn drop(&mut self) {
        self.shutdown_now();
    }
}

/// Whether a read would return without blocking.
pub fn is_readable(client: &TcpStream) -> bool {
    let flags = rustix::net::RecvFlags::PEEK | rustix::net::RecvFlags::DONTWAIT;
    rustix::net::recv(client, &mut [0], flags) != Err(rustix::io::Errno::AGAIN)
}

/// Writes until the socket send buffer is full, and returns the number of bytes written.
pub fn fill_send_buffer(mut client: &TcpStream) -> usize {
    client.set_nonblocking(true).unwrap();
    let mut written = 0;
    loop {
        match client.write(&[b'.'; 64 * KIB]) {
            Ok(length) => written += length,
            Err(error) if error.kind() == ErrorKind::WouldBlock => break,
            Err(error) => panic!("{error}"),
        }
    }
    client.set_nonblocking(false).unwrap();
    written
}

/// A listener that no loop serves yet.
pub fn bind_std_listener(backlog: i32) -> std::net::TcpListener {
    let (socket, _) = reserve_refusing_port();
    socket.listen(backlog).unwrap();
    socket.into()
}

/// Returns port 0 on a loopback address derived from the PID, so that no other test can take the port between
/// two binds.
pub fn make_private_address() -> SocketAddr {
    (Ipv4Addr::from(0x7F40_0000 | std::process::id()), 0).into()
}

/// Connections are dispatched round-robin, so this reaches every loop.
#[track_caller]
pub fn assert_every_loop_serves(group: &EventLoopGroup) {
    let server = group.listen(ANY_PORT, || Echo).unwrap();
    let clients: Vec<_> = group.loops().iter().map(|_| connect(server.local_addr())).collect();
    clients.iter().for_each(|client| assert_echoes(client, b"alive"));
    assert!(group.loops().iter().all(|event_loop| event_loop.metrics().bytes_received == 5));
}
