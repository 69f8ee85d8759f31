//! The remote end of a simulated connection, with its own layers.

use std::any::Any;
use std::cell::RefCell;
use std::fmt;
use std::rc::Rc;

use bytes::Bytes;

use super::Peer;
use super::peer::get_reactor;
use super::sim_connection::PeerState;
use crate::stream::ConnRole;
use crate::{CloseReason, Conn, Handler, Message, MessageKind, Options};

/// A [`Peer`] that communicates through layers, such as TLS or WebSocket. Create one with
/// [`Peer::with_layers`].
///
/// It is a second connection of the test's loop, so it shows in the metrics and in the trace.
#[derive(Clone)]
pub struct LayeredPeer {
    peer: Peer,
    received: Rc<RefCell<ReceivedMessages>>,
}

#[derive(Default)]
struct ReceivedMessages {
    /// Input that is not a message counts as binary.
    messages: Vec<(MessageKind, Bytes)>,
    layer_state: Option<Box<dyn Any>>,
}

/// The default for a build in which no extension defines an inherent `LayeredPeer::save_layer_state`.
#[allow(dead_code, reason = "an inherent function takes precedence")]
trait SaveLayerState {
    /// Copies state out of the layers in `on_close`, after which they are dropped.
    fn save_layer_state(_: &Conn<'_>) -> Option<Box<dyn Any>> {
        None
    }
}

impl SaveLayerState for LayeredPeer {}

struct Recorder(Rc<RefCell<ReceivedMessages>>);

impl Handler for Recorder {
    fn on_data(&mut self, conn: &mut Conn<'_>, data: &[u8]) -> usize {
        self.on_message(conn, data.into());
        data.len()
    }

    fn on_message(&mut self, _: &mut Conn<'_>, message: Message<'_>) {
        self.0.borrow_mut().messages.push((message.kind(), Bytes::copy_from_slice(message.as_bytes())));
    }

    /// Ignored, since a real peer is not notified of this loop's shutdown.
    fn on_shutdown(&mut self, _: &mut Conn<'_>) {}

    fn on_close(&mut self, conn: &mut Conn<'_>, _: CloseReason) {
        self.0.borrow_mut().layer_state = LayeredPeer::save_layer_state(conn);
    }
}

impl Peer {
    /// Adds the layers of `options` to this peer. They are the counterpart of the handler's: a client's for
    /// an accepted connection, and a server's for a dial, which this accepts. Their handshakes run now.
    ///
    /// Whatever goes before them, such as a PROXY header, is [sent](Self::send) first. This peer is then
    /// [joined](Self::join) to the result, so its `stall`, `allow`, `resume`, `half_close`, `close` and `reset`
    /// act below the layers.
    ///
    /// # Panics
    /// If the options conflict, or this peer is joined already or has closed its side.
    #[track_caller]
    pub fn with_layers(&self, options: Options) -> LayeredPeer {
        self.assert_not_joined("with_layers");
        let received = Rc::<RefCell<ReceivedMessages>>::default();
        // With `ConnRole::Dialled`, it neither pauses reading for a full send queue nor delays the start of a
        // drain.
        let peer = Self::open(&self.runner, ConnRole::Dialled, options, Recorder(received.clone()));
        peer.connection.record("opened for the peer's layers");
        peer.join(self);
        LayeredPeer { peer, received }
    }
}

impl LayeredPeer {
    /// Sends one message: text for a `&str`, and binary for bytes. Where no layer keeps messages, it
    /// sends just the bytes.
    ///
    /// # Panics
    /// If the connection has begun to close, or the message exceeds `max_output`.
    #[track_caller]
    pub fn send<'a>(&self, message: impl Into<Message<'a>>) {
        let is_open = self
            .peer
            .connection
            .joined()
            .is_some_and(|connection| connection.socket.borrow().peer == PeerState::Open);
        assert!(is_open, "this peer has closed its side, and cannot send");
        let is_accepted = self.peer.with_handler(|_: &mut Recorder, conn| conn.write_message(message));
        assert!(
            is_accepted,
            "the LayeredPeer's connection is closed for writing, or has exceeded max_output"
        );
    }

    /// Takes the bytes received since the last read, concatenated.
    #[track_caller]
    pub fn read(&self) -> Bytes {
        self.take_messages().into_iter().flat_map(|(_, bytes)| bytes).collect()
    }

    /// [Sends](Self::send) `request`, and [reads](Self::read) the reply.
    #[track_caller]
    pub fn ask<'a>(&self, request: impl Into<Message<'a>>) -> Bytes {
        self.send(request);
        self.read()
    }

    /// Takes the messages that have arrived since the last read.
    ///
    /// # Panics
    /// If one of them is binary.
    #[track_caller]
    pub fn read_text(&self) -> Vec<String> {
        let messages = self.take_messages_of_kind(MessageKind::Text);
        messages.iter().map(|bytes| String::from_utf8_lossy(bytes).into_owned()).collect()
    }

    /// Takes the messages that have arrived since the last read.
    ///
    /// # Panics
    /// If one of them is text.
    #[track_caller]
    pub fn read_binary(&self) -> Vec<Bytes> {
        self.take_messages_of_kind(MessageKind::Binary)
    }

    #[track_caller]
    fn take_messages_of_kind(&self, kind: MessageKind) -> Vec<Bytes> {
        let messages = self.take_messages();
        assert!(
            messages.iter().all(|message| message.0 == kind),
            "not every message is {kind:?}: {messages:?}"
        );
        messages.into_iter().map(|(_, bytes)| bytes).collect()
    }

    #[track_caller]
    fn take_messages(&self) -> Vec<(MessageKind, Bytes)> {
        if self.peer.runner.is_running() {
            self.peer.runner.run_after_action();
        }
        std::mem::take(&mut self.received.borrow_mut().messages)
    }

    /// Sends each layer's closing message, and then EOF.
    #[track_caller]
    pub fn close(&self) {
        get_reactor().with(self.peer.id(), |conn| conn.state.close());
        self.peer.runner.run_after_action();
    }

    /// Why this end closed, once it has, as after a failed handshake. For the handler's end, use
    /// [`Peer::close_reason`].
    pub fn close_reason(&self) -> Option<&CloseReason> {
        self.peer.close_reason()
    }

    /// The result of `save_layer_state`, if the connection has closed and the result is a `T`.
    #[allow(dead_code, reason = "only optional extensions call it")]
    pub(crate) fn saved_layer_state<T: Any + Clone>(&self) -> Option<T> {
        self.received.borrow().layer_state.as_ref()?.downcast_ref().cloned()
    }
}

impl fmt::Debug for LayeredPeer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("LayeredPeer").field(&self.peer).finish()
    }
}
