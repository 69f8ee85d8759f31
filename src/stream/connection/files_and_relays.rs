//! File transfers and relays, whose bytes the reactor moves without passing them to the handler.

use std::iter;

use bytes::Bytes;

use super::Connection;
use crate::stream::file::{FileAccess, FilePart};
use crate::stream::recv::PauseReasons;
use crate::stream::send_queue::SendQueue;
use crate::stream::timeouts::Activity;

impl Connection {
    /// Returns the next file to send or read, if the socket is writable, and whether its bytes bypass the layers.
    /// After sending them, call [`on_sent`](Self::on_sent).
    #[inline]
    pub fn poll_file(&mut self) -> Option<(&mut FilePart, bool)> {
        let is_direct = self.send.wire().has_files();
        let is_next = (is_direct || self.has_layers())
            && self.send_queues().find(|send_queue| send_queue.has_files())?.front_file()?.access
                != FileAccess::ReadPending;
        if !(is_next && self.has_socket() && self.send.may_send()) {
            return None;
        }
        Some((self.send_queue_with_file()?.first_file()?, is_direct))
    }

    /// Replaces the start of the file that [`poll_file`](Self::poll_file) returned with `bytes`.
    pub fn on_file_read(&mut self, bytes: Bytes, access: FileAccess) {
        if let Some(send_queue) = self.send_queue_with_file() {
            if let Some(part) = send_queue.first_file() {
                part.access = access;
            }
            send_queue.on_file_read(bytes);
        }
    }

    fn send_queue_with_file(&mut self) -> Option<&mut SendQueue> {
        let layers = self.layers.iter_mut().flat_map(|layers| layers.send_queues_mut());
        iter::once(self.send.wire_mut()).chain(layers).find(|send_queue| send_queue.has_files())
    }

    /// Whether received bytes can currently be spliced to another socket.
    pub fn may_splice_from(&self) -> bool {
        self.is_open() && !self.has_layers() && self.recv.is_steady() && self.recv.buffered_len() == 0
    }

    /// Whether bytes can currently be spliced to this socket.
    pub fn may_splice_to(&self) -> bool {
        self.is_established()
            && !self.has_layers()
            && self.accepts_writes()
            && self.send_queue_len() == 0
            && self.send.may_send()
    }

    /// Records that `length` bytes were received and spliced to the linked connection.
    pub fn on_spliced(&mut self, length: usize) {
        self.record_activity(Activity::READ);
        self.recv.on_message();
        if let Some(drain) = self.drain_mut() {
            drain.on_received(length);
            drain.on_consumed(length);
        }
    }

    /// Redirects input and EOF to the linked connection, and clears the handler's pause and `min_input_len`.
    pub fn on_relay(&mut self) {
        self.recv.on_new_handler();
        self.recv.set_paused(PauseReasons::UPGRADE, true);
    }
}
