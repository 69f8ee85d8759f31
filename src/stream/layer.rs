//! The trait for codecs between a connection's socket and its handler.

use std::any::Any;
use std::error::Error;

use super::inbound::Inbound;
use super::message::Message;
use super::outbound::Outbound;
use super::reason::CloseReason;

/// A layer's error. The connection closes with [`CloseReason::Protocol`], unless the error is itself a
/// `CloseReason`.
pub type LayerError = Box<dyn Error + Send + Sync>;

/// A codec between the peer's bytes and the handler's, such as TLS or compression. Only [`decode`](Self::decode)
/// and [`encode`](Self::encode) are required.
///
/// Layers form a stack. "Below" is towards the socket, and "above" is towards the handler. Add one with
/// [`Options::layer`](crate::Options::layer) or [`Conn::add_layer`](crate::Conn::add_layer).
///
/// A layer does no I/O. Inside its methods, a [`ConnId`](crate::ConnId) cannot access any connection; queue a task
/// for that. A panic in a layer resets only its own connection.
#[expect(unused_variables, reason = "the names document the arguments")]
pub trait Layer: Any {
    /// Decodes from the front of `data`, which is never empty, and returns how much it consumed.
    ///
    /// It is called again with the remainder while it consumes at least one byte and the handler consumes the
    /// decoded input. So decode one frame per call, and return 0 to wait for more input. Write protocol replies to
    /// `outbound`.
    ///
    /// # Errors
    /// An error ends the input, after what was decoded before it. The send queue is still encoded, and
    /// then [`close`](Self::close) is called.
    fn decode(
        &mut self,
        data: &[u8],
        inbound: &mut Inbound<'_>,
        outbound: &mut Outbound<'_>,
    ) -> Result<usize, LayerError>;

    /// Encodes all of `data`. It is called as the socket accepts bytes, so one call can cover many writes or part
    /// of one.
    ///
    /// # Errors
    /// An error drops what has not been encoded, and the connection ends in a reset.
    fn encode(&mut self, data: &[u8], outbound: &mut Outbound<'_>) -> Result<(), LayerError>;

    /// Called when the socket is connected. Write the first handshake message here.
    fn start(&mut self, outbound: &mut Outbound<'_>) {}

    /// While this is true, the handler's `on_open` is delayed, [`encode`](Self::encode) is not called, and
    /// [`Options::handshake_timeout`](crate::Options::handshake_timeout) applies.
    fn is_handshaking(&self) -> bool {
        false
    }

    /// Called after this layer's handshake and the handler's `on_open`, unless a layer above delays the latter.
    /// Input that follows the handshake is not decoded before this call, but writes may have been encoded.
    fn on_open(&mut self, outbound: &mut Outbound<'_>) {}

    /// Whether it has consumed part of a frame. A drain then waits for the remainder, and
    /// [`Options::frame_timeout`](crate::Options::frame_timeout) applies. Unconsumed input counts as a partial
    /// frame automatically.
    fn has_partial_input(&self) -> bool {
        false
    }

    /// The number of bytes of consumed input that it holds in its own buffers. They count against the
    /// [budget](crate::buffer_budget), as unconsumed input does automatically.
    fn buffered_bytes(&self) -> usize {
        0
    }

    /// Called when the stream below ends before this layer has [ended](Inbound::end) its own. Even if it returns
    /// `Ok`, EOF in the middle of a handshake or a frame is an error.
    ///
    /// # Errors
    /// A protocol that has a closing message returns [`CloseReason::Truncated`].
    fn on_eof(&mut self) -> Result<(), LayerError> {
        Ok(())
    }

    /// Whether the peer replies to the message that [`close`](Self::close) writes.
    ///
    /// EOF is then sent only once the input has [ended](Inbound::end), or after
    /// [`Options::close_timeout`](crate::Options::close_timeout). A drain closes such a connection between any two
    /// messages, since the handshake informs the peer.
    fn has_closing_handshake(&self) -> bool {
        false
    }

    /// Called after all output has been encoded and before EOF is sent. Write a close message here. It is not
    /// called for a connection that ends in a reset, nor during the layer's own handshake.
    fn close(&mut self, reason: &CloseReason, outbound: &mut Outbound<'_>) {}

    /// Whether it preserves message boundaries. This is called once.
    ///
    /// The handler above such a layer receives each message that it [ends](Inbound::end_message) in one call of
    /// [`on_message`](crate::Handler::on_message). Each [`Broadcast`](crate::Broadcast) message is passed to
    /// `encode` in a separate call.
    fn keeps_messages(&self) -> bool {
        false
    }

    /// Encodes what was given to [`Conn::write_message`](crate::Conn::write_message), if this layer
    /// [keeps messages](Self::keeps_messages).
    ///
    /// # Errors
    /// As for [`encode`](Self::encode), which is the default.
    fn encode_message(
        &mut self,
        message: Message<'_>,
        outbound: &mut Outbound<'_>,
    ) -> Result<(), LayerError> {
        self.encode(message.as_bytes(), outbound)
    }

    /// Lets a [`Broadcast`](crate::Broadcast) encode a message once. For layers of one type that keep messages and
    /// return the same key, `encode` must produce the same output and must not change their state.
    fn encoding_key(&self) -> Option<u32> {
        None
    }
}

/// Creates a layer for each connection. It is implemented for any `Fn() -> impl Layer`.
pub trait LayerFactory {
    /// The type of the layers.
    type Layer: Layer;

    /// Creates a layer for a new connection.
    ///
    /// # Errors
    /// An error closes that connection.
    fn make(&self) -> Result<Self::Layer, LayerError>;
}

impl<L: Layer, F: Fn() -> L> LayerFactory for F {
    type Layer = L;

    fn make(&self) -> Result<L, LayerError> {
        Ok(self())
    }
}
