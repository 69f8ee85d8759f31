//! Relays input, EOF and close between two connections.
//!
//! Short reads are copied, since those are sent in batches. After a large one between two plain sockets, the
//! selector splices into the loop's pipe. Bytes that the destination socket does not accept are copied to its
//! send queue, so the pipe is always left empty.

use std::sync::Arc;

use super::conn::Conn;
use super::conn_mut::ConnMut;
use super::id::ConnId;
use super::table::Table;
use crate::selector::Pipe;
use crate::stream::{CloseReason, Connection};

/// A read of this length starts splicing, and one of less than half of it stops it.
const SPLICE_THRESHOLD: usize = 32 * 1024;

impl Conn<'_> {
    /// Joins this connection to `other`, as a proxy does. Each is sent the other's input, beginning with what
    /// is unconsumed, and its EOF. If one closes so does the other, and if one fails or is aborted the other
    /// is reset. They are [linked](Self::link), so the slower one applies backpressure.
    ///
    /// Their handlers get no more `on_data`, `on_message` or `on_eof`. Between two connections with no
    /// layers, bulk bytes are not copied.
    ///
    /// Returns false, and does nothing, where `link` does.
    pub fn relay(&mut self, other: ConnId) -> bool {
        let is_linked = self.link(other);
        for id in [self.id, other].into_iter().filter(|_| is_linked) {
            self.table.with(id, |conn| conn.begin_relay());
        }
        is_linked
    }
}

pub(super) fn forward(table: &Table, from: ConnId, to: ConnId, data: &[u8]) {
    Conn::new(table, to).write(data);
    let is_plain = |id| table.get(id, |state| state.has_socket() && !state.has_layers()) == Some(true);
    if data.len() >= SPLICE_THRESHOLD
        && is_plain(from)
        && is_plain(to)
        && table.with(to, |conn| conn.make_nonblocking()) == Some(true)
    {
        table.with(from, start_splicing);
    }
}

fn start_splicing(conn: &mut ConnMut<'_>) {
    if conn.make_nonblocking() {
        conn.io.pipe = conn.io.pipe.take().or_else(|| Pipe::new().ok().map(Arc::new));
        conn.io.selector.splice_to(conn.socket, conn.io.pipe.as_ref());
    }
}

/// Empties the pipe of `length` bytes from `from`. Returns them if they must be delivered as ordinary input.
pub(super) fn on_spliced(table: &Table, from: ConnId, length: usize) -> Option<Vec<u8>> {
    let pipe = table.with(from, |conn| conn.io.pipe.clone())?.expect("the selector was given it");
    let to = table.relay_partner(from).filter(|_| table.get(from, Connection::may_splice_from) == Some(true));
    let is_sent = to.and_then(|to| table.with(to, |conn| send_from_pipe(conn, &pipe, length))) == Some(true);
    table.with(from, |conn| {
        // `forward` restarts splicing after the next read of at least `SPLICE_THRESHOLD` bytes.
        if !is_sent || length < SPLICE_THRESHOLD / 2 {
            conn.io.selector.splice_to(conn.socket, None);
        }
        if is_sent {
            conn.state.on_spliced(length);
        }
    });
    (!is_sent).then(|| pipe.take(length))
}

/// Returns false, and leaves the pipe as it is, if the bytes cannot go straight to the socket.
fn send_from_pipe(conn: &mut ConnMut<'_>, pipe: &Pipe, length: usize) -> bool {
    if conn.state.send_queue_len() > 0 {
        conn.flush();
    }
    if !(conn.state.may_splice_to() && conn.make_nonblocking()) {
        return false;
    }
    let Ok(socket) = conn.io.selector.fd(conn.socket) else { return false };
    conn.io.buffers.counters.system_calls.add(1);
    let sent = conn.on_sent(length, pipe.send(socket, length), length);
    conn.state.queue_unsent(&pipe.take(length - sent), &mut conn.io.buffers);
    true
}

/// Called when the connection linked to `conn` has closed. If `is_broken`, resets `conn`, so that its peer
/// does not see a normal EOF.
pub(super) fn on_partner_closed(conn: &mut ConnMut<'_>, is_broken: bool) {
    if is_broken { conn.state.fail(CloseReason::Aborted) } else { conn.state.close() }
}
