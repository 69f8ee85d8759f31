#![doc = include_str!("../../docs/websocket.md")]

mod client;
mod close;
mod decoder;
mod factory;
mod frame;
mod head;
mod layer;
#[cfg(not(ringloop_boundary))]
mod methods;
mod server;
mod settings;
mod utf8;

pub use client::Refused;
pub use close::CloseFrame;
pub use factory::WebSocket;
pub use http;
pub use layer::WebSocketLayer;
pub use server::{Request, Response};
