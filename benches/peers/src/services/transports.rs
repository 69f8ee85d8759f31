//! A `Transport` for each service. Each reads back the bytes that were written to it.

use std::io::{self, Read, Write};
use std::mem;
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Context, Result};
use ringloop_load::connection::Transport;
use ringloop_load::tls;
use ringloop_load::workload::Workload;
use rustix::net::sockopt::{self, Timeout};

use super::{Endpoints, Service};

pub struct Connector<'a> {
    service: Service,
    workload: &'a Workload,
    timeout: Duration,
    /// The proxy's upstream.
    upstream: TcpListener,
    has_connected: AtomicBool,
    tls: tls::Client,
}

impl<'a> Connector<'a> {
    pub fn new(service: Service, workload: &'a Workload, timeout: Duration) -> Result<Self> {
        let upstream = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        sockopt::set_socket_timeout(&upstream, Timeout::Recv, Some(timeout))?;
        Ok(Self {
            service,
            workload,
            timeout,
            upstream,
            has_connected: false.into(),
            tls: tls::Client::new(&[])?,
        })
    }

    pub fn upstream(&self) -> io::Result<SocketAddr> {
        self.upstream.local_addr()
    }

    pub fn connect(&self, endpoints: &Endpoints) -> Result<Box<dyn Transport>> {
        let connect_client =
            || configure_socket(TcpStream::connect_timeout(&endpoints.address, self.timeout)?);
        let accept = || configure_socket(self.upstream.accept().context("the proxy did not connect")?.0);
        Ok(match self.service {
            Service::Tls => self.tls.wrap_transport(Box::new(connect_client()?))?,
            Service::Udp => {
                Box::new(DatagramTransport::connect(endpoints, self.workload.exchange.request_len())?)
            }
            Service::Unix => {
                let stream = UnixStream::connect(endpoints.socket_path())?;
                stream.set_nonblocking(true)?;
                Box::new(stream)
            }
            Service::Proxy => {
                if !self.has_connected.swap(true, Relaxed) {
                    // Discard the harness's readiness check, which the proxy has also relayed.
                    accept()?;
                }
                Box::new(ProxyTransport {
                    write_end: connect_client()?,
                    read_end: accept()?,
                    in_flight_bytes: 0,
                })
            }
            Service::Broadcast => Box::new(connect_client()?),
        })
    }
}

pub fn configure_socket(stream: TcpStream) -> Result<TcpStream> {
    stream.set_nodelay(true)?;
    stream.set_nonblocking(true)?;
    // Closing with RST leaves no socket in TIME_WAIT.
    sockopt::set_socket_linger(&stream, Some(Duration::ZERO))?;
    Ok(stream)
}

/// Splits writes into datagrams of `size` bytes.
struct DatagramTransport {
    socket: UdpSocket,
    size: usize,
}

impl DatagramTransport {
    fn connect(endpoints: &Endpoints, size: usize) -> io::Result<Self> {
        let socket = UdpSocket::bind((Ipv4Addr::LOCALHOST, 0))?;
        socket.connect(endpoints.address)?;
        socket.set_nonblocking(true)?;
        Ok(Self { socket, size })
    }
}

impl Transport for DatagramTransport {
    fn sockets(&self) -> Vec<BorrowedFd<'_>> {
        vec![self.socket.as_fd()]
    }

    fn short_read_drains(&self) -> bool {
        false
    }
}

impl Read for DatagramTransport {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.socket.recv(buffer)
    }
}

impl Write for DatagramTransport {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        self.socket.send(&data[..data.len().min(self.size)])
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Both ends of a proxied connection. They are swapped whenever `in_flight_bytes` reaches 0, to alternate the
/// direction like requests and replies.
struct ProxyTransport {
    write_end: TcpStream,
    read_end: TcpStream,
    in_flight_bytes: usize,
}

impl Transport for ProxyTransport {
    fn sockets(&self) -> Vec<BorrowedFd<'_>> {
        vec![self.write_end.as_fd(), self.read_end.as_fd()]
    }
}

impl Read for ProxyTransport {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.read_end.read(buffer)?;
        self.in_flight_bytes = self.in_flight_bytes.saturating_sub(length);
        if self.in_flight_bytes == 0 {
            mem::swap(&mut self.write_end, &mut self.read_end);
        }
        Ok(length)
    }
}

impl Write for ProxyTransport {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        self.write_end.write(data).inspect(|length| self.in_flight_bytes += length)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
