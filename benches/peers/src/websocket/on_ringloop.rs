//! The WebSocket services as handlers, with default settings.

use std::net::SocketAddr;

use anyhow::Result;
use ringloop::websocket::WebSocket;
use ringloop::{Backend, Broadcast, Bytes, Conn, EventLoopGroup, Handler, Message, Options, Wait};

use super::WebSocketService;

struct WebSocketEcho;

impl Handler for WebSocketEcho {
    fn on_message(&mut self, conn: &mut Conn<'_>, message: Message<'_>) {
        conn.write_message(message);
    }
}

struct WebSocketSubscriber(Broadcast);

impl Handler for WebSocketSubscriber {
    fn on_open(&mut self, conn: &mut Conn<'_>) {
        self.0.subscribe(conn);
    }

    fn on_message(&mut self, conn: &mut Conn<'_>, message: Message<'_>) {
        self.0.publish_from(conn, Bytes::copy_from_slice(message.as_bytes()));
    }
}

/// Serves for as long as the returned group lives.
pub fn start(
    service: WebSocketService,
    address: SocketAddr,
    backend: Backend,
    wait: Wait,
) -> Result<EventLoopGroup> {
    let group = EventLoopGroup::builder().loops(1).backend(backend).wait(wait).build()?;
    let options = Options::new().layer(WebSocket::server());
    let broadcast_channel = Broadcast::new();
    match service {
        WebSocketService::Echo | WebSocketService::BulkEcho => {
            group.listen_with(address, options, || WebSocketEcho)?
        }
        WebSocketService::FanOut => {
            group.listen_with(address, options, move || WebSocketSubscriber(broadcast_channel.clone()))?
        }
    };
    Ok(group)
}
