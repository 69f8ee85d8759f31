//! Libraries written for tokio's traits work unchanged, and wakers work across runtimes.

use std::sync::Arc;

use futures_util::future::join;
use futures_util::{SinkExt, StreamExt};
use ringloop::asynchronous::{AsyncReadExt, spawn_local};
use rustls::pki_types::ServerName;
use rustls::{ClientConfig, ServerConfig};
use tokio::sync::{mpsc, oneshot};
use tokio_rustls::{TlsAcceptor, TlsConnector};
use tokio_util::codec::{Framed, LengthDelimitedCodec};

use super::*;

fn tls_configs() -> (Arc<ServerConfig>, Arc<ClientConfig>) {
    let identity = pki::Identity::new();
    (identity.server_config().into(), identity.client_config().into())
}

fn localhost() -> ServerName<'static> {
    "localhost".try_into().unwrap()
}

/// Sends `data` and EOF while reading the whole reply.
async fn exchange_async(stream: impl AsyncReadExt + AsyncWriteExt, data: &[u8]) -> Vec<u8> {
    let (mut reader, mut writer) = tokio::io::split(stream);
    let mut reply = Vec::new();
    let send = async { writer.write_all(data).await.and(writer.shutdown().await) };
    let (sent, received) = join(send, reader.read_to_end(&mut reply)).await;
    sent.and(received).unwrap();
    reply
}

on_both_backends!(
    fn tokio_rustls_runs_on_both_ends_and_rejects_an_invalid_handshake(backend: Backend) {
        let (server_config, client_config) = tls_configs();
        let group = build_group(backend, 1);
        let acceptor = TlsAcceptor::from(server_config);
        let server = group.listen_async(ANY_PORT, move |stream| {
            let handshake = acceptor.accept(stream);
            async move {
                let (mut reader, mut writer) = tokio::io::split(handshake.await?);
                tokio::io::copy(&mut reader, &mut writer).await?;
                writer.shutdown().await
            }
        });
        let address = server.unwrap().local_addr();
        let data = random_bytes(5, 4 << 20);
        run_on_loop(backend, async {
            let stream = Stream::connect(address).await.unwrap();
            let tls_stream = TlsConnector::from(client_config).connect(localhost(), stream).await.unwrap();
            let mut non_tls_client = Stream::connect(address).await.unwrap();
            non_tls_client.write_all(b"this is not TLS").await.unwrap();
            let mut alert = Vec::new();
            let end = non_tls_client.read_to_end(&mut alert).await.unwrap_err();
            assert_eq!((alert[0], end.kind()), (21, io::ErrorKind::ConnectionReset));
            assert!(exchange_async(tls_stream, &data).await == data);
        });
    }

    fn framed_carries_frames_of_every_size(backend: Backend) {
        let frames: Vec<_> = (0..21).map(|power| random_bytes(power, (1 << power) - 1)).collect();
        run_on_loop(backend, async {
            let (client, server) = connect_pair().await;
            spawn_local(echo(server)).unwrap();
            let (mut sink, source) = Framed::new(client, LengthDelimitedCodec::new()).split();
            let send = async {
                for frame in &frames {
                    sink.send(ringloop::Bytes::from(frame.clone())).await.unwrap();
                }
                sink.close().await.unwrap();
            };
            let ((), received) = join(send, source.map(Result::unwrap).collect::<Vec<_>>()).await;
            assert!(received == frames);
        });
    }

    fn channels_and_join_handles_work_between_a_loop_and_a_tokio_runtime(backend: Backend) {
        let event_loop = build_loop(backend);
        let (requests, mut receiver) = mpsc::channel::<(u32, oneshot::Sender<u32>)>(1);
        let doubling_task = event_loop.spawn(async move {
            let mut served = 0;
            while let Some((number, reply)) = receiver.recv().await {
                reply.send(2 * number).unwrap();
                served += 1;
            }
            served
        });
        tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(async {
            for number in 0..2000 {
                let (reply, doubled) = oneshot::channel();
                requests.send((number, reply)).await.unwrap();
                assert_eq!(doubled.await.unwrap(), 2 * number);
            }
            drop(requests);
            assert_eq!(doubling_task.unwrap().await.unwrap(), 2000);
        });
    }

    fn a_loop_awaits_a_task_of_a_tokio_runtime(backend: Backend) {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
        let tokio = runtime.handle().clone();
        let (stop, stopped) = oneshot::channel::<()>();
        let driver = thread::spawn(move || runtime.block_on(stopped));
        let task = tokio.spawn(async {
            tokio::time::sleep(Duration::from_millis(2)).await;
            7
        });
        assert_eq!(run_on_loop(backend, task).unwrap(), 7);
        stop.send(()).unwrap();
        driver.join().unwrap().unwrap();
    }
);

#[cfg(feature = "tls")]
on_both_backends!(
    fn tls_options_encrypt_a_stream(backend: Backend) {
        let (server_config, client_config) = tls_configs();
        let group = build_group(backend, 1);
        let options = ringloop::Options::new().tls_server(server_config);
        let address = group.listen_async_with(ANY_PORT, options, echo).unwrap().local_addr();
        let data = random_bytes(6, 4 << 20);
        run_on_loop(backend, async {
            let options = ringloop::Options::new().tls_client(client_config.clone(), localhost());
            let native_stream = Stream::connect_with(address, options).await.unwrap();
            assert!(exchange_async(native_stream, &data).await == data);
            let stream = Stream::connect(address).await.unwrap();
            let tokio_rustls_stream =
                TlsConnector::from(client_config).connect(localhost(), stream).await.unwrap();
            assert!(exchange_async(tokio_rustls_stream, &data).await == data);
        });
    }
);
