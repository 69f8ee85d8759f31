//! The callback trait of a stream connection.

use std::any::{Any, TypeId, type_name};

use super::conn::Conn;
use crate::counters::Label;
use crate::stream::{CloseReason, Idle, Message};

/// The logic of one connection. Write [`on_data`](Self::on_data), or [`on_message`](Self::on_message)
/// above a layer that has messages. The rest is optional.
///
/// Callbacks run on the connection's loop, one at a time, and never inside one another.
/// [`on_open`](Self::on_open) is first, and [`on_close`](Self::on_close) is last and comes exactly
/// once. A panic in any of them resets this connection and nothing else. Only a closure given to a
/// connection that is still being established, as by [`Conn::schedule`], can run before `on_open`.
#[expect(unused_variables, reason = "the names document the arguments")]
pub trait Handler: Any {
    /// The connection is established.
    fn on_open(&mut self, conn: &mut Conn<'_>) {}

    /// Bytes have arrived. Returns how many it consumed.
    ///
    /// The rest is kept, and is delivered again at the front of the next read, or when reading resumes after
    /// a pause. The default closes the connection with an error.
    fn on_data(&mut self, conn: &mut Conn<'_>, data: &[u8]) -> usize {
        conn.close_with_error(format!("bytes arrived, and {} has no on_data", type_name::<Self>()));
        data.len()
    }

    /// A whole message has arrived through a message-oriented layer, such as WebSocket.
    ///
    /// The default adds its bytes to the stream that [`on_data`](Self::on_data) receives.
    fn on_message(&mut self, conn: &mut Conn<'_>, message: Message<'_>) {
        conn.wants_bytes = true;
    }

    /// The peer has finished sending. `unconsumed` is what [`on_data`](Self::on_data) left.
    ///
    /// The default is [`Conn::drain`]. If input is unconsumed, that ends in a reset, with the reason
    /// [`CloseReason::Truncated`]. Override it to use that input, or to keep writing to a half-closed peer.
    fn on_eof(&mut self, conn: &mut Conn<'_>, unconsumed: &[u8]) {
        if unconsumed.is_empty() {
            conn.drain();
        } else {
            conn.with(|conn| conn.state.drain_truncated());
        }
    }

    /// The send queue has risen above the high-water mark, or fallen back below the low one.
    fn on_writability(&mut self, conn: &mut Conn<'_>, writable: bool) {}

    /// One of the idle timeouts set in [`Options`](crate::Options) has elapsed.
    fn on_idle(&mut self, conn: &mut Conn<'_>, idle: Idle) {}

    /// The loop is shutting down, and waits for this connection to close. At its timeout, one that
    /// has not is reset.
    ///
    /// The default is [`Conn::drain`].
    fn on_shutdown(&mut self, conn: &mut Conn<'_>) {
        conn.drain();
    }

    /// A [drain](Conn::drain) has stopped reading before the peer's EOF. The connection closes when its last
    /// [`OutputGuard`](crate::OutputGuard) is dropped, so this is where a wait for more input ends.
    fn on_drained(&mut self, conn: &mut Conn<'_>) {}

    /// The connection has closed. If its connect or a handshake failed, this is the only callback.
    fn on_close(&mut self, conn: &mut Conn<'_>, reason: CloseReason) {}

    /// The handler that this one wraps, if it does. The inner handler's closures, as for [`Conn::schedule`]
    /// and [`Conn::defer`], find it through this.
    fn inner_handler(&mut self) -> Option<&mut dyn Handler> {
        None
    }
}

macro_rules! forward_to_boxed {
    ($($boxed:ty),+) => {$(
        impl Handler for Box<$boxed> {
            fn on_open(&mut self, conn: &mut Conn<'_>) {
                (**self).on_open(conn);
            }

            fn on_data(&mut self, conn: &mut Conn<'_>, data: &[u8]) -> usize {
                (**self).on_data(conn, data)
            }

            fn on_message(&mut self, conn: &mut Conn<'_>, message: Message<'_>) {
                (**self).on_message(conn, message);
            }

            fn on_eof(&mut self, conn: &mut Conn<'_>, unconsumed: &[u8]) {
                (**self).on_eof(conn, unconsumed);
            }

            fn on_writability(&mut self, conn: &mut Conn<'_>, writable: bool) {
                (**self).on_writability(conn, writable);
            }

            fn on_idle(&mut self, conn: &mut Conn<'_>, idle: Idle) {
                (**self).on_idle(conn, idle);
            }

            fn on_shutdown(&mut self, conn: &mut Conn<'_>) {
                (**self).on_shutdown(conn);
            }

            fn on_drained(&mut self, conn: &mut Conn<'_>) {
                (**self).on_drained(conn);
            }

            fn on_close(&mut self, conn: &mut Conn<'_>, reason: CloseReason) {
                (**self).on_close(conn, reason);
            }

            fn inner_handler(&mut self) -> Option<&mut dyn Handler> {
                Some(&mut **self)
            }
        }
    )+};
}

forward_to_boxed!(dyn Handler, dyn Handler + Send, dyn Handler + Send + Sync);

/// The outermost `H` among `handler` and those that it wraps.
pub(super) fn find<H: Handler>(handler: &mut dyn Handler) -> Option<&mut H> {
    if (&*handler as &dyn Any).is::<H>() {
        (handler as &mut dyn Any).downcast_mut()
    } else {
        find(handler.inner_handler()?)
    }
}

/// A handler whose type has been erased.
pub(crate) trait DynHandler: Handler {
    fn handler_type(&self) -> HandlerType;
}

impl<H: Handler> DynHandler for H {
    fn handler_type(&self) -> HandlerType {
        HandlerType { id: TypeId::of::<H>, name: type_name::<H> }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct HandlerType {
    id: fn() -> TypeId,
    pub name: Label,
}

impl HandlerType {
    pub fn is<H: Handler>(self) -> bool {
        (self.id)() == TypeId::of::<H>()
    }
}
