//! The busy server on tokio's current-thread runtime.

use std::io;
use std::net::SocketAddr;

use anyhow::Result;
use ringloop::Bytes;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream, UdpSocket};
use tokio::runtime::Builder;
use tokio::sync::broadcast::Sender;
use tokio::time::timeout_at;
use tokio_rustls::TlsAcceptor;

use super::{Burst, BusyServerArgs, CHUNK_SIZE, DOWNLOAD_SIZE, MESSAGE_SIZE, compute_reply, idle_deadline};
use crate::servers::listen;
use crate::services::on_tokio::{BROADCAST_CAPACITY, deliver, echo, echo_datagrams, publish};

pub fn serve(args: &BusyServerArgs) -> Result<()> {
    Builder::new_current_thread().enable_all().build()?.block_on(async {
        match args.burst {
            Burst::Datagrams => drop(tokio::spawn(echo_datagrams(UdpSocket::bind(args.load_address).await?))),
            Burst::Handshakes => {
                let acceptor = TlsAcceptor::from(args.tls_config()?);
                spawn_acceptor(args.load_address, move |stream| {
                    let handshake = acceptor.accept(stream);
                    async { echo(handshake.await?).await }
                })?;
            }
            burst => {
                let broadcast_channel = Sender::new(BROADCAST_CAPACITY);
                let download = Bytes::from(vec![1; DOWNLOAD_SIZE]);
                spawn_acceptor(args.load_address, move |stream| {
                    serve_background_load(burst, stream, broadcast_channel.clone(), download.clone())
                })?;
            }
        }
        spawn_acceptor(args.probe_address, echo)?;
        std::future::pending().await
    })
}

fn spawn_acceptor<F>(address: SocketAddr, handle: impl Fn(TcpStream) -> F + Send + 'static) -> Result<()>
where
    F: Future<Output = io::Result<()>> + Send + 'static,
{
    let listener = listen(address)?;
    listener.set_nonblocking(true)?;
    let listener = TcpListener::from_std(listener)?;
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            tokio::spawn(handle(stream));
        }
    });
    Ok(())
}

async fn serve_background_load(
    burst: Burst,
    mut stream: TcpStream,
    broadcast_channel: Sender<Bytes>,
    download: Bytes,
) -> io::Result<()> {
    let messages = (burst == Burst::FanOut).then(|| broadcast_channel.subscribe());
    stream.write_all(&[0]).await?;
    if let Some(messages) = messages {
        let (reader, writer) = stream.into_split();
        tokio::spawn(publish(reader, broadcast_channel));
        return deliver(messages, writer).await;
    }
    match burst {
        Burst::Timeouts => _ = timeout_at(idle_deadline().into(), stream.read_u8()).await,
        Burst::Pipelines => {
            let mut input = Vec::with_capacity(CHUNK_SIZE);
            while stream.read_buf(&mut input).await? > 0 {
                let replies: Vec<u8> = input.chunks_exact(MESSAGE_SIZE).flat_map(compute_reply).collect();
                input.drain(..input.len() - input.len() % MESSAGE_SIZE);
                stream.write_all(&replies).await?;
            }
        }
        Burst::Downloads => {
            while stream.read_u8().await.is_ok() {
                stream.write_all(&download).await?;
            }
        }
        Burst::Uploads => {
            let mut reader = BufReader::with_capacity(CHUNK_SIZE, stream);
            while let length @ 1.. = reader.fill_buf().await?.len() {
                reader.consume(length);
            }
        }
        _ => _ = stream.read_u8().await,
    }
    Ok(())
}
