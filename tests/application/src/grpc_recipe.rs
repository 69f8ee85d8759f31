//! Serves tonic's services with `Request::remote_addr` and `grpc-timeout`.

use std::net::SocketAddr;
use std::time::Duration;

use axum::extract::{ConnectInfo, Request};
use axum::middleware::{Next, from_fn};
use axum::response::Response;
use ringloop::{Error, EventLoopGroup, Server};
use tonic::Status;
use tonic::service::Routes;
use tonic::transport::server::TcpConnectInfo;

pub fn listen_grpc(group: &EventLoopGroup, address: &str, routes: Routes) -> Result<Server, Error> {
    let router = routes.into_axum_router().layer(from_fn(apply_grpc_context));
    group.listen_http(address, router.into_make_service_with_connect_info::<SocketAddr>())
}

async fn apply_grpc_context(peer: ConnectInfo<SocketAddr>, mut request: Request, next: Next) -> Response {
    request.extensions_mut().insert(TcpConnectInfo { local_addr: None, remote_addr: Some(peer.0) });
    let Some(timeout) = parse_grpc_timeout(&request) else { return next.run(request).await };
    let response = tokio::time::timeout(timeout, next.run(request)).await;
    response.unwrap_or_else(|_| Status::deadline_exceeded("grpc-timeout expired").into_http())
}

fn parse_grpc_timeout(request: &Request) -> Option<Duration> {
    let header = request.headers().get("grpc-timeout")?.to_str().ok()?;
    let (digits, suffix) = header.split_at(header.len().checked_sub(1)?);
    let unit = match suffix {
        "H" => Duration::from_hours(1),
        "M" => Duration::from_mins(1),
        "S" => Duration::from_secs(1),
        "m" => Duration::from_millis(1),
        "u" => Duration::from_micros(1),
        "n" => Duration::from_nanos(1),
        _ => return None,
    };
    unit.checked_mul(digits.parse().ok()?)
}
