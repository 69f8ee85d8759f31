//! A download, an upload and an echo, each as a gRPC method and as a plain HTTP route.

use std::convert::Infallible;

use axum::Router;
use axum::body::{Body, Bytes};
use axum::extract::{Path, Request};
use axum::response::Response;
use axum::routing::post;
use futures_util::{StreamExt, TryStreamExt};
use tonic::server::Grpc;
use tonic::{Status, Streaming};
use tonic_prost::ProstCodec;
use tower::service_fn;

use crate::payload::{generate_chunks, verify_chunks};

type DownloadPath = Path<(usize, usize, usize)>;

pub fn build_router() -> Router {
    Router::new()
        .route("/http/download/{start}/{end}/{chunk_len}", post(download_over_http))
        .route("/http/upload/{start}", post(upload_over_http))
        .route("/http/echo", post(async |body: Body| body))
        .route("/grpc/download/{start}/{end}/{chunk_len}", post(download_over_grpc))
        .route("/grpc/upload/{start}", post(upload_over_grpc))
        .route("/grpc/echo", post(echo_over_grpc))
}

async fn download_over_http(Path((start, end, chunk_len)): DownloadPath) -> Body {
    Body::from_stream(generate_chunks(start..end, chunk_len).map(Ok::<_, Infallible>))
}

/// Replies with the length of the body, or with the error.
async fn upload_over_http(Path(start): Path<usize>, body: Body) -> String {
    let chunks = body.into_data_stream().map_err(|error| Status::from_error(error.into()));
    verify_chunks(start, chunks).await.map_or_else(|status| status.to_string(), |len| len.to_string())
}

async fn download_over_grpc(Path((start, end, chunk_len)): DownloadPath, request: Request) -> Response {
    let method = service_fn(|_: tonic::Request<()>| async move {
        Ok(tonic::Response::new(generate_chunks(start..end, chunk_len).map(Ok)))
    });
    Grpc::new(ProstCodec::default()).server_streaming(method, request).await.map(Body::new)
}

async fn upload_over_grpc(Path(start): Path<usize>, request: Request) -> Response {
    let method = service_fn(|request: tonic::Request<Streaming<Bytes>>| async move {
        Ok(tonic::Response::new(verify_chunks(start, request.into_inner()).await?.to_string()))
    });
    Grpc::new(ProstCodec::default()).client_streaming(method, request).await.map(Body::new)
}

async fn echo_over_grpc(request: Request) -> Response {
    let method = service_fn(|request: tonic::Request<Streaming<Bytes>>| async move {
        Ok(tonic::Response::new(request.into_inner()))
    });
    Grpc::new(ProstCodec::default()).streaming(method, request).await.map(Body::new)
}
