//! One blocking client for TCP, TLS and Unix sockets.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpStream};
use std::os::unix::net::UnixStream;

use ringloop::{EventLoop, Handler, Options};

use crate::support::*;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Transport {
    Tcp,
    #[cfg(feature = "tls")]
    Tls,
    Unix,
}

pub const TRANSPORTS: &[Transport] = &[
    Transport::Tcp,
    #[cfg(feature = "tls")]
    Transport::Tls,
    Transport::Unix,
];

/// The transports that can be reset, and that keep unsent bytes in the socket send buffer.
pub const TCP_TRANSPORTS: &[Transport] = TRANSPORTS.split_last().unwrap().1;

/// With TLS, a read fails if the stream ends without `close_notify`.
pub trait BlockingClient: Read + Write + Send {
    fn half_close(&mut self);
}

impl BlockingClient for TcpStream {
    fn half_close(&mut self) {
        self.shutdown(Shutdown::Write).unwrap();
    }
}

impl BlockingClient for UnixStream {
    fn half_close(&mut self) {
        self.shutdown(Shutdown::Write).unwrap();
    }
}

impl BlockingClient for pki::Client {
    fn half_close(&mut self) {
        self.conn.send_close_notify();
        self.flush().unwrap();
        self.sock.half_close();
    }
}

impl Transport {
    /// Listens, and returns a connected client. Its first read or write performs the TLS handshake.
    pub fn serve<H: Handler>(
        self,
        event_loop: &EventLoop,
        options: Options,
        factory: impl Fn() -> H + Send + Sync + 'static,
    ) -> Box<dyn BlockingClient> {
        eprintln!("over {self:?}");
        match self {
            Self::Tcp => {
                Box::new(connect(event_loop.listen_with(ANY_PORT, options, factory).unwrap().local_addr()))
            }
            #[cfg(feature = "tls")]
            Self::Tls => {
                let identity = pki::Identity::new();
                let options = options.tls_server(identity.server_config());
                Box::new(
                    identity.client(event_loop.listen_with(ANY_PORT, options, factory).unwrap().local_addr()),
                )
            }
            Self::Unix => {
                let directory = tempfile::tempdir().unwrap();
                let server =
                    event_loop.listen_with(directory.path().join("socket"), options, factory).unwrap();
                let client = UnixStream::connect(server.local_addr()).unwrap();
                client.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
                Box::new(client)
            }
        }
    }
}
