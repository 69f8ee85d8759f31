//! The services on tokio's current-thread runtime, with large buffers and few system calls.

use std::io;
use std::net::SocketAddr;

use anyhow::Result;
use ringloop::Bytes;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::net::{TcpStream, UdpSocket, UnixListener};
use tokio::runtime::Builder;
use tokio::sync::broadcast::{self, Receiver, Sender};
use tokio_rustls::TlsAcceptor;

use super::{Endpoints, MESSAGE_SIZE, Service, bind_readiness_port};
use crate::servers::BUFFER_SIZE;
use crate::servers::tokio::serve as serve_tcp;

/// The maximum number of messages by which a subscriber may lag.
pub const BROADCAST_CAPACITY: usize = 4096;

pub(super) fn serve(service: Service, endpoints: &Endpoints) -> Result<()> {
    let runtime = || Builder::new_current_thread().enable_io().build();
    match service {
        Service::Tls => {
            let acceptor = TlsAcceptor::from(ringloop_load::tls::build_self_signed_config()?);
            serve_tcp(endpoints.address, |stream| {
                // Without `BufReader`, rustls reads the socket 4 KiB at a time.
                let handshake = acceptor.accept(BufReader::with_capacity(BUFFER_SIZE, stream));
                async { echo(handshake.await?).await }
            })
        }
        Service::Udp => runtime()?.block_on(async {
            let socket = UdpSocket::bind(endpoints.address).await?;
            bind_readiness_port(endpoints)?;
            echo_datagrams(socket).await
        }),
        Service::Unix => runtime()?.block_on(echo_on_unix_socket(endpoints)),
        Service::Proxy => serve_tcp(endpoints.address, |stream| relay(stream, endpoints.upstream)),
        Service::Broadcast => {
            let broadcast_channel = broadcast::Sender::new(BROADCAST_CAPACITY);
            serve_tcp(endpoints.address, |stream| {
                let (reader, writer) = stream.into_split();
                tokio::spawn(publish(reader, broadcast_channel.clone()));
                deliver(broadcast_channel.subscribe(), writer)
            })
        }
    }
}

pub async fn echo(mut stream: impl AsyncRead + AsyncWrite + Unpin) -> io::Result<()> {
    let mut buffer = Vec::with_capacity(BUFFER_SIZE);
    while stream.read_buf(&mut buffer).await? > 0 {
        stream.write_all(&buffer).await?;
        stream.flush().await?;
        buffer.clear();
    }
    Ok(())
}

pub async fn echo_datagrams(socket: UdpSocket) -> Result<()> {
    let mut buffer = vec![0; BUFFER_SIZE];
    loop {
        let (length, from) = socket.recv_from(&mut buffer).await?;
        socket.send_to(&buffer[..length], from).await?;
    }
}

async fn echo_on_unix_socket(endpoints: &Endpoints) -> Result<()> {
    let listener = UnixListener::bind(endpoints.socket_path())?;
    bind_readiness_port(endpoints)?;
    loop {
        tokio::spawn(echo(listener.accept().await?.0));
    }
}

async fn relay(mut client: TcpStream, upstream: SocketAddr) -> io::Result<()> {
    let mut upstream = TcpStream::connect(upstream).await?;
    upstream.set_nodelay(true)?;
    tokio::io::copy_bidirectional_with_sizes(&mut client, &mut upstream, BUFFER_SIZE, BUFFER_SIZE).await?;
    Ok(())
}

pub async fn publish(reader: OwnedReadHalf, broadcast_channel: Sender<Bytes>) -> io::Result<()> {
    let mut reader = BufReader::new(reader);
    let mut message = [0; MESSAGE_SIZE];
    loop {
        reader.read_exact(&mut message).await?;
        broadcast_channel.send(Bytes::copy_from_slice(&message)).map_err(io::Error::other)?;
    }
}

/// Coalesces all queued messages into one write.
pub async fn deliver(mut messages: Receiver<Bytes>, mut writer: OwnedWriteHalf) -> io::Result<()> {
    let mut batch = Vec::new();
    loop {
        batch.extend_from_slice(&messages.recv().await.map_err(io::Error::other)?);
        while let Ok(message) = messages.try_recv() {
            batch.extend_from_slice(&message);
        }
        writer.write_all(&batch).await?;
        batch.clear();
    }
}
