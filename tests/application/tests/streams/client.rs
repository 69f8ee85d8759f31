//! A client whose calls all share one HTTP/2 connection.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::ops::Range;

use axum::body::{Body, Bytes};
use axum::http::{Request, StatusCode};
use futures_util::stream::{self, BoxStream};
use futures_util::{Stream, StreamExt, TryStreamExt};
use hyper::client::conn::http2::{Builder, SendRequest};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::net::TcpStream;
use tonic::Status;
use tonic::client::Grpc;
use tonic::transport::{Channel, Endpoint};
use tonic_prost::ProstCodec;

const STREAM_WINDOW: u32 = 256 * 1024;
/// Larger than the windows of all streams together, so that an unread stream cannot block another.
const CONNECTION_WINDOW: u32 = 16 * STREAM_WINDOW;

pub type Chunks = BoxStream<'static, Result<Bytes, Status>>;

#[derive(Clone, Copy)]
pub enum Protocol {
    Grpc,
    Http2,
}

#[derive(Clone)]
pub enum Client {
    Grpc(Grpc<Channel>),
    Http2(SendRequest<Body>),
}

impl Client {
    pub async fn connect(protocol: Protocol, address: SocketAddr) -> Self {
        match protocol {
            Protocol::Grpc => {
                let endpoint = Endpoint::try_from(format!("http://{address}"))
                    .unwrap()
                    .initial_stream_window_size(STREAM_WINDOW)
                    .initial_connection_window_size(CONNECTION_WINDOW);
                Self::Grpc(Grpc::new(endpoint.connect().await.unwrap()))
            }
            Protocol::Http2 => {
                let socket = TcpStream::connect(address).await.unwrap();
                socket.set_nodelay(true).unwrap();
                let handshake = Builder::new(TokioExecutor::new())
                    .initial_stream_window_size(STREAM_WINDOW)
                    .initial_connection_window_size(CONNECTION_WINDOW)
                    .handshake(TokioIo::new(socket));
                let (sender, connection) = handshake.await.unwrap();
                tokio::spawn(connection);
                Self::Http2(sender)
            }
        }
    }

    /// Returns when the response headers have arrived.
    pub async fn start_download(&self, range: Range<usize>, chunk_len: usize) -> Chunks {
        let path = format!("download/{}/{}/{chunk_len}", range.start, range.end);
        // The empty chunk is gRPC's request message.
        self.start_call(&path, stream::iter([Bytes::new()])).await
    }

    /// Returns the number of bytes that the server has verified against the data at `start`.
    pub async fn upload_chunks(
        &self,
        start: usize,
        chunks: impl Stream<Item = Bytes> + Send + 'static,
    ) -> usize {
        let response = self.start_call(&format!("upload/{start}"), chunks).await;
        let reply = String::from_utf8(response.try_collect::<Vec<_>>().await.unwrap().concat()).unwrap();
        reply.parse().unwrap_or_else(|_| panic!("the upload failed: {reply}"))
    }

    /// Returns when the response headers have arrived.
    pub async fn start_echo(&self, chunks: impl Stream<Item = Bytes> + Send + 'static) -> Chunks {
        self.start_call("echo", chunks).await
    }

    async fn start_call(&self, path: &str, chunks: impl Stream<Item = Bytes> + Send + 'static) -> Chunks {
        match self.clone() {
            // All four kinds of method have the same wire format, and so have `String` and `Bytes`.
            Self::Grpc(mut grpc) => {
                grpc.ready().await.unwrap();
                let path = format!("/grpc/{path}").parse().unwrap();
                let response = grpc.streaming(tonic::Request::new(chunks), path, ProstCodec::default()).await;
                response.unwrap().into_inner().boxed()
            }
            Self::Http2(mut sender) => {
                let body = Body::from_stream(chunks.map(Ok::<_, Infallible>));
                let request = Request::post(format!("http://localhost/http/{path}")).body(body).unwrap();
                let response = sender.send_request(request).await.unwrap();
                assert_eq!(response.status(), StatusCode::OK);
                let chunks = Body::new(response.into_body()).into_data_stream();
                chunks.map_err(|error| Status::from_error(error.into())).boxed()
            }
        }
    }
}
