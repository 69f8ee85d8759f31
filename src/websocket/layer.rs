//! The per-connection WebSocket state machine, from the opening handshake to the closing handshake.

use std::fmt;
use std::sync::Arc;

use http::HeaderMap;

use super::client::ClientHandshake;
use super::close::{CloseFrame, FrameError};
use super::decoder::FrameDecoder;
use super::frame::{self, EndpointRole, Opcode};
use super::server::{HandshakeOutcome, Request, Response, ServerHandshake};
use super::utf8;
use crate::{CloseReason, Inbound, Layer, LayerError, Message, MessageKind, Outbound};

/// The layer that a [`WebSocket`](super::WebSocket) creates for a connection.
pub struct WebSocketLayer {
    role: EndpointRole,
    state: WebSocketState,
    prefers_text: bool,
    decoder: FrameDecoder,
    /// Dropped after the handler's `on_open` returns.
    handshake: Option<Box<OpeningHandshake>>,
    protocol: Option<Arc<str>>,
    /// The Close frame to send. Overrides the one derived from the `CloseReason`.
    local_close: Option<Box<CloseFrame>>,
    peer_close: Option<Box<CloseFrame>>,
}

pub(super) enum OpeningHandshake {
    Server(ServerHandshake),
    Client(ClientHandshake),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum WebSocketState {
    /// The peer's HTTP head is incomplete.
    Handshaking,
    /// A server has a valid request, which its handler may still refuse.
    Requested,
    Refused,
    Open,
    /// The local Close frame has been written. The peer's frames are still decoded.
    CloseSent,
}

impl WebSocketLayer {
    pub(super) fn new(handshake: OpeningHandshake, prefers_text: bool) -> Self {
        Self {
            role: if matches!(handshake, OpeningHandshake::Server(_)) {
                EndpointRole::Server
            } else {
                EndpointRole::Client
            },
            state: WebSocketState::Handshaking,
            prefers_text,
            decoder: FrameDecoder::default(),
            handshake: Some(Box::new(handshake)),
            protocol: None,
            local_close: None,
            peer_close: None,
        }
    }

    pub(super) fn request(&self) -> Option<&Request> {
        let OpeningHandshake::Server(server) = self.handshake.as_deref()? else { return None };
        server.request()
    }

    pub(super) fn response_headers(&self) -> Option<&HeaderMap> {
        let OpeningHandshake::Client(client) = self.handshake.as_deref()? else { return None };
        Some(&client.accepted()?.headers)
    }

    pub(super) fn protocol(&self) -> Option<Arc<str>> {
        self.protocol.clone()
    }

    pub(super) fn peer_close(&self) -> Option<&CloseFrame> {
        self.peer_close.as_deref()
    }

    /// Does nothing if `local_close` is already set.
    pub(super) fn set_local_close(&mut self, frame: CloseFrame) {
        self.local_close.get_or_insert_with(|| Box::new(frame));
    }

    /// Returns whether the request was accepted.
    pub(super) fn respond(
        &mut self,
        response: &Response,
        outbound: &mut Outbound<'_>,
    ) -> Result<bool, String> {
        let (WebSocketState::Requested, Some(OpeningHandshake::Server(server))) =
            (self.state, self.handshake.as_deref())
        else {
            return Err("websocket_respond must be called once, in on_open and before any write".into());
        };
        self.state = WebSocketState::Refused;
        self.protocol = None;
        if let HandshakeOutcome::Accepted { protocol } = server.respond(response, outbound)? {
            self.state = WebSocketState::Open;
            self.protocol = protocol;
        }
        Ok(self.state == WebSocketState::Open)
    }

    /// Returns whether frames may be sent.
    #[inline]
    fn accept_by_default(&mut self, outbound: &mut Outbound<'_>) -> bool {
        self.state == WebSocketState::Open
            || (self.state == WebSocketState::Requested
                && self.respond(&Response::accept(), outbound) == Ok(true))
    }

    /// Returns whether the frame was sent.
    #[inline]
    pub(super) fn send_frame(&mut self, opcode: Opcode, payload: &[u8], outbound: &mut Outbound<'_>) -> bool {
        let is_open = self.accept_by_default(outbound);
        if is_open {
            frame::write_frame(self.role, opcode, payload, outbound);
        }
        is_open
    }

    #[cold]
    fn read_head(&mut self, data: &[u8], outbound: &mut Outbound<'_>) -> Result<usize, LayerError> {
        let length = match self.handshake.as_deref_mut() {
            Some(OpeningHandshake::Server(server)) => server.read_request(data, outbound)?.inspect(|_| {
                self.state = WebSocketState::Requested;
                self.protocol = server.default_protocol();
            }),
            Some(OpeningHandshake::Client(client)) => client.read_response(data)?.inspect(|_| {
                if let Some(accepted) = client.accepted() {
                    self.state = WebSocketState::Open;
                    self.protocol = accepted.protocol.clone();
                }
            }),
            None => None,
        };
        Ok(length.unwrap_or(0))
    }

    #[inline]
    fn read_frame(
        &mut self,
        data: &[u8],
        inbound: &mut Inbound<'_>,
        outbound: &mut Outbound<'_>,
    ) -> Result<usize, FrameError> {
        let is_inside_message = self.decoder.is_inside_message();
        self.decoder.decode(data, self.role, inbound, |opcode, payload, inbound| {
            match opcode {
                Opcode::Ping if self.state == WebSocketState::Open => {
                    frame::write_frame(self.role, Opcode::Pong, payload, outbound);
                }
                Opcode::Close => {
                    let code = self.peer_close.insert(Box::new(CloseFrame::parse(payload)?)).code;
                    if is_inside_message {
                        return Err(FrameError::ClosedInsideMessage(code));
                    }
                    inbound.end();
                }
                _ => {}
            }
            Ok(())
        })
    }
}

impl Layer for WebSocketLayer {
    fn start(&mut self, outbound: &mut Outbound<'_>) {
        if let Some(OpeningHandshake::Client(client)) = self.handshake.as_deref() {
            client.write_request(outbound);
        }
    }

    fn is_handshaking(&self) -> bool {
        self.state == WebSocketState::Handshaking
    }

    fn on_open(&mut self, outbound: &mut Outbound<'_>) {
        self.accept_by_default(outbound);
        self.handshake = None;
    }

    fn decode(
        &mut self,
        data: &[u8],
        inbound: &mut Inbound<'_>,
        outbound: &mut Outbound<'_>,
    ) -> Result<usize, LayerError> {
        match self.state {
            WebSocketState::Handshaking => self.read_head(data, outbound),
            WebSocketState::Requested => Ok(0),
            WebSocketState::Refused => Ok(data.len()),
            WebSocketState::Open | WebSocketState::CloseSent => {
                self.read_frame(data, inbound, outbound).map_err(|error| {
                    self.set_local_close(error.to_close_frame());
                    error.into_error()
                })
            }
        }
    }

    fn has_partial_input(&self) -> bool {
        self.decoder.is_inside_message()
    }

    fn on_eof(&mut self) -> Result<(), LayerError> {
        match self.state {
            WebSocketState::Handshaking | WebSocketState::Refused => Ok(()),
            _ => Err(CloseReason::Truncated.into()),
        }
    }

    fn has_closing_handshake(&self) -> bool {
        matches!(self.state, WebSocketState::Open | WebSocketState::CloseSent)
    }

    fn keeps_messages(&self) -> bool {
        true
    }

    fn encode(&mut self, data: &[u8], outbound: &mut Outbound<'_>) -> Result<(), LayerError> {
        let is_text = self.prefers_text && utf8::is_valid(data);
        self.send_frame(if is_text { Opcode::Text } else { Opcode::Binary }, data, outbound);
        Ok(())
    }

    fn encode_message(
        &mut self,
        message: Message<'_>,
        outbound: &mut Outbound<'_>,
    ) -> Result<(), LayerError> {
        let opcode = match message.kind() {
            MessageKind::Text => Opcode::Text,
            MessageKind::Binary => Opcode::Binary,
        };
        self.send_frame(opcode, message.as_bytes(), outbound);
        Ok(())
    }

    /// `None` for a client, which masks each frame with a new key, and for a server that has not written its
    /// response yet.
    fn encoding_key(&self) -> Option<u32> {
        (self.role == EndpointRole::Server && self.state == WebSocketState::Open)
            .then_some(self.prefers_text.into())
    }

    fn close(&mut self, reason: &CloseReason, outbound: &mut Outbound<'_>) {
        let frame = match (self.local_close.take(), self.peer_close()) {
            (Some(local), _) => *local,
            (None, Some(peer)) if !reason.is_error() => CloseFrame::new(peer.code, ""),
            _ => CloseFrame::for_reason(reason),
        };
        if self.send_frame(Opcode::Close, &frame.encode_payload(), outbound) {
            self.state = WebSocketState::CloseSent;
        }
    }
}

impl fmt::Debug for WebSocketLayer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("WebSocketLayer");
        fields.field("role", &self.role).field("state", &self.state).finish_non_exhaustive()
    }
}
