//! Changing an open connection's layers and handler.

use super::conn::Conn;
use super::handler::Handler;
use super::reactor::Reactor;
use crate::error::{Error, ErrorKind};
use crate::panic::catch_and_log_panic;
use crate::stream::{Connection, Layer, LayerFactory, Outbound};

/// After [`add_layer`](Self::add_layer) or [`set_handler`](Self::set_handler), return from `on_data`
/// with what has been consumed so far. [`is_paused`](Self::is_paused) is true until then, and a loop
/// over [`Frames`](crate::Frames) stops by itself.
impl Conn<'_> {
    /// Puts a layer from `factory` on top of the connection's layers.
    ///
    /// Earlier writes do not pass through it, and later ones wait for its handshake. Input that the
    /// handler leaves unconsumed becomes the layer's first input.
    ///
    /// # Errors
    /// If the connection is closed for writing or has had `on_eof`, or if `factory` fails. The connection is
    /// then closed, so that no data can bypass the layer.
    pub fn add_layer(&mut self, factory: impl LayerFactory) -> Result<(), Error> {
        let (kind, cause) = match factory.make() {
            Ok(layer) if self.get(Connection::may_add_layer) => {
                self.with(|conn| conn.add_layer(Box::new(layer)));
                return Ok(());
            }
            Ok(_) => (
                ErrorKind::Io(std::io::ErrorKind::BrokenPipe),
                "the connection is closed for writing or has received EOF".into(),
            ),
            Err(cause) => (ErrorKind::InvalidInput, cause),
        };
        let error = Error::new(kind, format_args!("cannot add a layer: {cause}"));
        self.close_with_error(cause);
        Err(error)
    }

    /// Runs `action` with the connection's topmost layer of type `L`, or returns `None` if it has none.
    /// What `action` writes follows what the handler has written, as far as that could be encoded.
    ///
    /// `action` may use any connection. While it runs the layer is removed from the stack, so writes are
    /// buffered above it, and a nested call does not find it. If `action` panics, the connection is reset.
    pub fn with_layer<L: Layer, T>(&self, action: impl FnOnce(&mut L, &mut Outbound<'_>) -> T) -> Option<T> {
        let mut layer = self.with(|conn| conn.state.detach_layer::<L>(&mut conn.io.buffers))?;
        let mut output = Box::default();
        let result = catch_and_log_panic("a layer", || layer.call(&mut output, action));
        let output = result.is_some().then_some(output);
        self.with(|conn| conn.state.reattach_layer(layer, output, &mut conn.io.buffers));
        result
    }

    /// Replaces the connection's handler with `handler`, as for a protocol upgrade.
    ///
    /// The callbacks begin again: `handler` gets `on_open` once every handshake is done, and then the
    /// input that was left unconsumed. The present handler is dropped when its callback returns, and
    /// gets no `on_close`. Its timers are cancelled and its [pause](Self::pause_reading) ends.
    pub fn set_handler(&mut self, handler: impl Handler) {
        if self.get(Connection::has_notified_close) {
            return;
        }
        self.table.visit_attachments(self.id, |attachment| attachment.on_new_handler());
        self.with(|conn| conn.state.on_new_handler());
        Reactor::in_task().handlers.set(self.id, Some(Box::new(handler)));
    }
}
