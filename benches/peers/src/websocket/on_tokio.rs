//! The WebSocket services on tokio's current-thread runtime.
//!
//! Every library gets the raw socket after a common handshake, so none needs an HTTP server. A subscriber
//! coalesces all queued messages into one write.

use std::io;
use std::net::SocketAddr;

use anyhow::{Result, bail};
use fastwebsockets::{FragmentCollector, FragmentCollectorRead, Frame, OpCode, Payload};
use futures_util::{Sink, SinkExt, Stream, StreamExt};
use ringloop::Bytes;
use sockudo_ws::handshake::{build_response, generate_accept_key, parse_request};
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufWriter};
use tokio::net::TcpStream;
use tokio::runtime::Builder;
use tokio::sync::broadcast::Sender;
use tokio_tungstenite::tungstenite::protocol::{self as tungstenite, WebSocketConfig};

use super::{FASTWEBSOCKETS, SOCKUDO, TUNGSTENITE, WebSocketService};
use crate::servers::tokio::serve_on;

/// The maximum number of messages by which a subscriber may lag.
const BROADCAST_CAPACITY: usize = 4096;

/// tungstenite zeroes its 128 KiB read buffer before each read, which is slow for small messages and makes it
/// resident. Only `BulkEcho` keeps that size.
const SMALL_READ_BUFFER: usize = 4096;

pub fn serve(service: WebSocketService, name: &str, address: SocketAddr) -> Result<()> {
    match (name, service) {
        (FASTWEBSOCKETS, WebSocketService::FanOut) => {
            serve_websockets(address, Sender::new(BROADCAST_CAPACITY), fan_out_frames)
        }
        (FASTWEBSOCKETS, _) => serve_websockets(address, (), |socket, ()| echo_frames(socket)),
        (SOCKUDO, WebSocketService::FanOut) => {
            serve_websockets(address, Sender::new(BROADCAST_CAPACITY), |socket, all| {
                fan_out(wrap_sockudo(socket), all)
            })
        }
        (SOCKUDO, _) => serve_websockets(address, (), |socket, ()| echo(wrap_sockudo(socket))),
        (TUNGSTENITE, WebSocketService::FanOut) => {
            serve_websockets(address, Sender::new(BROADCAST_CAPACITY), |socket, all| async {
                fan_out(wrap_tungstenite(socket, WebSocketService::FanOut).await, all).await
            })
        }
        (TUNGSTENITE, _) => serve_websockets(address, service, |socket, service| async move {
            echo(wrap_tungstenite(socket, service).await).await
        }),
        _ => bail!("unknown WebSocket server {name:?}"),
    }
}

fn serve_websockets<T, F>(address: SocketAddr, shared: T, handle: fn(TcpStream, T) -> F) -> Result<()>
where
    T: Clone + Send + 'static,
    F: Future<Output = Result<()>> + Send + 'static,
{
    serve_on(Builder::new_current_thread().enable_time(), address, |mut socket| {
        let shared = shared.clone();
        async move {
            handshake(&mut socket).await.map_err(io::Error::other)?;
            handle(socket, shared).await.map_err(io::Error::other)
        }
    })
}

async fn handshake(socket: &mut TcpStream) -> Result<()> {
    let mut head = Vec::with_capacity(1024);
    while socket.read_buf(&mut head).await? > 0 {
        if let Some((request, _)) = parse_request(&head)? {
            return Ok(socket
                .write_all(&build_response(&generate_accept_key(request.key), None, None))
                .await?);
        }
    }
    bail!("EOF before the end of the handshake request")
}

/// Disables pings and the idle timeout, which the other libraries do not have.
fn wrap_sockudo(socket: TcpStream) -> sockudo_ws::WebSocketStream<TcpStream> {
    let config = sockudo_ws::Config { auto_ping: false, idle_timeout: 0, ..Default::default() };
    sockudo_ws::WebSocketStream::server(socket, config)
}

async fn wrap_tungstenite(
    socket: TcpStream,
    service: WebSocketService,
) -> tokio_tungstenite::WebSocketStream<TcpStream> {
    let small = (service != WebSocketService::BulkEcho)
        .then(|| WebSocketConfig::default().read_buffer_size(SMALL_READ_BUFFER));
    tokio_tungstenite::WebSocketStream::from_raw_socket(socket, tungstenite::Role::Server, small).await
}

/// A library's socket as a stream and a sink of its messages. The client sends only binary ones.
trait MessageSocket<M, E>: Stream<Item = Result<M, E>> + Sink<M, Error = E> + Unpin {}

impl<M, E, S: Stream<Item = Result<M, E>> + Sink<M, Error = E> + Unpin> MessageSocket<M, E> for S {}

async fn echo<M, E>(mut socket: impl MessageSocket<M, E>) -> Result<()>
where
    anyhow::Error: From<E>,
{
    while let Some(message) = socket.next().await {
        socket.send(message?).await?;
    }
    Ok(())
}

async fn fan_out<M, E>(
    socket: impl MessageSocket<M, E> + Send + 'static,
    broadcast_channel: Sender<M>,
) -> Result<()>
where
    M: Clone + Send + Sync + 'static,
    E: std::error::Error + Send + Sync + 'static,
{
    let (mut writer, mut reader) = socket.split();
    let mut published = broadcast_channel.subscribe();
    tokio::spawn(async move {
        while let Some(Ok(message)) = reader.next().await {
            broadcast_channel.send(message).ok();
        }
    });
    loop {
        let mut next = Some(published.recv().await?);
        while let Some(message) = next {
            writer.feed(message).await?;
            next = published.try_recv().ok();
        }
        writer.flush().await?;
    }
}

async fn echo_frames(socket: TcpStream) -> Result<()> {
    let socket = fastwebsockets::WebSocket::after_handshake(socket, fastwebsockets::Role::Server);
    let mut socket = FragmentCollector::new(socket);
    loop {
        let frame = socket.read_frame().await?;
        socket.write_frame(frame).await?;
    }
}

async fn fan_out_frames(socket: TcpStream, broadcast_channel: Sender<Bytes>) -> Result<()> {
    let (reader, writer) = socket.into_split();
    let mut published = broadcast_channel.subscribe();
    let (reader, mut writer) =
        fastwebsockets::after_handshake_split(reader, BufWriter::new(writer), fastwebsockets::Role::Server);
    tokio::spawn(async move {
        let mut reader = FragmentCollectorRead::new(reader);
        while let Ok(frame) = reader.read_frame(&mut |_| async { io::Result::Ok(()) }).await {
            broadcast_channel.send(Bytes::copy_from_slice(&frame.payload)).ok();
        }
    });
    loop {
        let mut next = Some(published.recv().await?);
        while let Some(message) = next {
            writer.write_frame(Frame::new(true, OpCode::Binary, None, Payload::Borrowed(&message))).await?;
            next = published.try_recv().ok();
        }
        writer.flush().await?;
    }
}
