//! An ordinary axum application, and the two ways to serve it.

mod app;
mod grpc_recipe;
mod redis_server;
mod serve;

pub use app::{Services, router};
pub use grpc_recipe::listen_grpc;
pub use redis_server::RedisServer;
pub use serve::{Host, RunningServer};
