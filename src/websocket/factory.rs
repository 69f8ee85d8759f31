//! The WebSocket configuration, which creates a layer for each connection.

use std::sync::Arc;

use super::client::{ClientHandshake, ClientTarget};
use super::layer::{OpeningHandshake, WebSocketLayer};
use super::server::ServerHandshake;
use super::settings::HandshakeSettings;
use crate::{LayerError, LayerFactory};

/// One side of the WebSocket protocol, for [`Options::layer`](crate::Options::layer) or
/// [`Conn::add_layer`](crate::Conn::add_layer).
///
/// An invalid host, path, subprotocol or header fails each connection before anything is sent, with an error
/// that names the value.
#[derive(Clone, Debug)]
#[must_use]
pub struct WebSocket {
    /// `None` for a server.
    target: Option<ClientTarget>,
    settings: Arc<HandshakeSettings>,
    prefers_text: bool,
}

impl WebSocket {
    /// Accepts every valid request, unless the handler [refuses](crate::Conn::websocket_respond) it.
    pub fn server() -> Self {
        Self { target: None, settings: Arc::default(), prefers_text: false }
    }

    /// Requests `path`, which may have a query, with `host` as the `Host` header. For
    /// `ws://example.com:8080/chat?room=1` those are `example.com:8080` and `/chat?room=1`.
    pub fn client(host: impl Into<String>, path: impl Into<String>) -> Self {
        Self { target: Some(ClientTarget { host: host.into(), path: path.into() }), ..Self::server() }
    }

    /// The subprotocols, in order of preference. A client offers them. A server selects the first that the
    /// client offers, or none, unless its handler selects one. Names are case-sensitive.
    pub fn protocols(mut self, protocols: impl IntoIterator<Item: AsRef<str>>) -> Self {
        let protocols = protocols.into_iter().map(|name| name.as_ref().into());
        Arc::make_mut(&mut self.settings).protocols = protocols.collect();
        self
    }

    /// Adds a header to a client's request, or to each of a server's responses. It must not be one
    /// that the handshake sets, or contain a control character.
    pub fn header(mut self, name: &str, value: impl AsRef<[u8]>) -> Self {
        Arc::make_mut(&mut self.settings).headers.add(name, value.as_ref());
        self
    }

    /// Sends plain writes and broadcasts as text messages. Invalid UTF-8 is still sent as binary.
    pub fn text(self) -> Self {
        Self { prefers_text: true, ..self }
    }
}

impl LayerFactory for WebSocket {
    type Layer = WebSocketLayer;

    fn make(&self) -> Result<WebSocketLayer, LayerError> {
        self.settings.headers.validate()?;
        let settings = self.settings.clone();
        let handshake = match &self.target {
            Some(target) => OpeningHandshake::Client(ClientHandshake::new(settings, target)?),
            None => OpeningHandshake::Server(ServerHandshake::new(settings)),
        };
        Ok(WebSocketLayer::new(handshake, self.prefers_text))
    }
}
