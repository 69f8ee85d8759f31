//! The methods that WebSocket adds to [`Conn`] and [`LayeredPeer`].

use std::any::Any;
use std::sync::Arc;

use http::HeaderMap;

use super::close::CloseFrame;
use super::frame::Opcode;
use super::layer::WebSocketLayer;
use super::server::{Request, Response};
use crate::Conn;
use crate::testing::LayeredPeer;

/// For a connection that has a [`WebSocket`](super::WebSocket) layer.
impl Conn<'_> {
    /// The client's request. Available on a server during `on_open`.
    pub fn websocket_request(&self) -> Option<Request> {
        self.with_layer(|layer: &mut WebSocketLayer, _| layer.request().cloned())?
    }

    /// Responds to the client's request. Call it in `on_open`, before any write.
    ///
    /// An invalid `response` closes the connection, with the cause in a
    /// [`CloseReason::Protocol`](crate::CloseReason::Protocol). The client receives status 500, unless a
    /// response was already sent.
    pub fn websocket_respond(&mut self, response: Response) {
        match self.with_layer(|layer: &mut WebSocketLayer, outbound| layer.respond(&response, outbound)) {
            Some(Ok(true)) => {}
            Some(Ok(false)) => self.close(),
            Some(Err(error)) => self.close_with_error(error),
            None => self.close_with_error("websocket_respond requires a connection with a WebSocket layer"),
        }
    }

    /// The headers of the server's response. Available on a client during `on_open`.
    pub fn websocket_response_headers(&self) -> Option<HeaderMap> {
        self.with_layer(|layer: &mut WebSocketLayer, _| layer.response_headers().cloned())?
    }

    /// The negotiated subprotocol.
    pub fn websocket_protocol(&self) -> Option<Arc<str>> {
        self.with_layer(|layer: &mut WebSocketLayer, _| layer.protocol())?
    }

    /// Sends a ping, and returns whether it was written. The pong counts as a read for
    /// [`Options::idle`](crate::Options::idle).
    pub fn websocket_ping(&mut self) -> bool {
        self.with_layer(|layer: &mut WebSocketLayer, outbound| layer.send_frame(Opcode::Ping, &[], outbound))
            == Some(true)
    }

    /// [Closes](Self::close) with this `code` and `reason` in the Close frame. `reason` is truncated to 123
    /// bytes, and [`CloseFrame::NO_CODE`] sends an empty frame.
    ///
    /// If the protocol does not allow `code`, the peer receives 1011 and `on_close` receives an error.
    pub fn websocket_close(&mut self, code: u16, reason: &str) {
        let is_valid = CloseFrame::is_valid_code(code) || code == CloseFrame::NO_CODE;
        if self.is_open() {
            let frame = CloseFrame::new(if is_valid { code } else { CloseFrame::INTERNAL_ERROR }, reason);
            self.with_layer(|layer: &mut WebSocketLayer, _| layer.set_local_close(frame));
        }
        if is_valid {
            self.close();
        } else {
            self.close_with_error(format!("invalid WebSocket close code {code}; use 4000 to 4999"));
        }
    }

    /// The peer's Close frame, if one was received. Available in `on_eof` and `on_close`.
    pub fn websocket_peer_close(&self) -> Option<CloseFrame> {
        self.with_layer(|layer: &mut WebSocketLayer, _| layer.peer_close().cloned())?
    }
}

impl LayeredPeer {
    /// The Close frame that the handler's side sent, once the connection has closed.
    pub fn websocket_peer_close(&self) -> Option<CloseFrame> {
        self.saved_layer_state()
    }

    /// Takes precedence over the default in `SaveLayerState`.
    pub(crate) fn save_layer_state(conn: &Conn<'_>) -> Option<Box<dyn Any>> {
        Some(Box::new(conn.websocket_peer_close()?))
    }
}
