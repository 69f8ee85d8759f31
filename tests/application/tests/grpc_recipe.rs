//! The gRPC recipe of docs/recipes.md, against a tonic client on both backends.

use std::net::SocketAddr;
use std::time::Duration;

use application::listen_grpc;
use axum::Router;
use axum::body::Body;
use axum::extract::Request;
use axum::response::Response;
use axum::routing::post;
use hyper_util::rt::{TokioExecutor, TokioIo};
use ringloop::{Backend, EventLoopGroup};
use tokio::net::TcpStream;
use tonic::{Code, Status};
use tonic_prost::ProstCodec;
use tower::service_fn;

/// A unary method that sleeps for the requested milliseconds, and then returns `remote_addr`.
async fn get_remote_addr(request: Request) -> Response {
    let method = service_fn(|request: tonic::Request<u64>| async move {
        tokio::time::sleep(Duration::from_millis(*request.get_ref())).await;
        let address = request.remote_addr().ok_or_else(|| Status::internal("remote_addr is None"))?;
        Ok(tonic::Response::new(address.to_string()))
    });
    tonic::server::Grpc::new(ProstCodec::default()).unary(method, request).await.map(Body::new)
}

/// Calls the method on a new connection, and checks the address in the reply.
///
/// It uses no `Channel`, which would enforce `grpc-timeout` on the client's side.
async fn call_method(server: SocketAddr, delay_ms: u64, timeout: Option<&str>) -> Result<(), Code> {
    let socket = TcpStream::connect(server).await.unwrap();
    let expected = socket.local_addr().unwrap().to_string();
    let handshake = hyper::client::conn::http2::handshake(TokioExecutor::new(), TokioIo::new(socket));
    let (mut sender, connection) = handshake.await.unwrap();
    tokio::spawn(connection);
    let transport = service_fn(move |request| sender.send_request(request));
    let mut client = tonic::client::Grpc::with_origin(transport, "http://localhost".parse().unwrap());

    let mut request = tonic::Request::new(delay_ms);
    if let Some(timeout) = timeout {
        request.metadata_mut().insert("grpc-timeout", timeout.parse().unwrap());
    }
    let path = "/test.Peer/GetRemoteAddr".parse().unwrap();
    let call = client.unary(request, path, ProstCodec::<u64, String>::default());
    let response = tokio::time::timeout(Duration::from_secs(20), call).await.expect("the call timed out");
    assert_eq!(response.map_err(|status| status.code())?.into_inner(), expected);
    Ok(())
}

async fn check_recipe(backend: Backend) {
    let group = EventLoopGroup::builder().backend(backend).loops(1).build().unwrap();
    let routes = Router::new().route("/test.Peer/GetRemoteAddr", post(get_remote_addr)).into();
    let server = listen_grpc(&group, "127.0.0.1:0", routes).unwrap().local_addr();

    assert_eq!(call_method(server, 0, None).await, Ok(()));
    for timeout in ["0H", "0M", "0S", "20m", "20000u", "20000000n"] {
        assert_eq!(
            call_method(server, 60_000, Some(timeout)).await,
            Err(Code::DeadlineExceeded),
            "{timeout}"
        );
    }
    for timeout in ["99999999H", "1M", "10S", "10000m", "10000000u"] {
        assert_eq!(call_method(server, 20, Some(timeout)).await, Ok(()), "{timeout}");
    }
    // As in tonic's server, a malformed header is ignored.
    for timeout in ["", "m", "1", "1x", "-1m", "99999999999999999999H"] {
        assert_eq!(call_method(server, 20, Some(timeout)).await, Ok(()), "{timeout}");
    }
}

#[tokio::test]
async fn the_recipe_keeps_remote_addr_and_grpc_timeout_on_io_uring() {
    check_recipe(Backend::IoUring).await;
}

#[tokio::test]
async fn the_recipe_keeps_remote_addr_and_grpc_timeout_on_epoll() {
    check_recipe(Backend::Epoll).await;
}

#[test]
fn the_manual_shows_the_source_file() {
    let expected = format!("```rust,ignore\n{}```\n", include_str!("../src/grpc_recipe.rs"));
    let manual = include_str!("../../../docs/recipes.md");
    assert!(manual.contains(&expected), "the block in docs/recipes.md differs from src/grpc_recipe.rs");
}
