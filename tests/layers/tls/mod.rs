//! The TLS layer, with handlers that are unaware of it.

mod failures;
mod records;
mod streams;
mod upgrade;

use std::net::SocketAddr;
use std::sync::mpsc::{self, Receiver, Sender};

use crate::support::*;
use ringloop::{CloseReason, Conn, ConnHandle, EventLoopGroup, Handler, Options, TlsInfo};

#[derive(Debug)]
enum TlsEvent {
    Open(TlsInfo, ConnHandle),
    Eof,
    Close(CloseReason),
}

/// An echo handler that sends its callbacks to a channel.
struct ReportingEcho(Sender<TlsEvent>);

impl Handler for ReportingEcho {
    fn on_open(&mut self, conn: &mut Conn<'_>) {
        self.0.send(TlsEvent::Open(conn.tls_info().unwrap(), conn.handle())).ok();
    }

    fn on_data(&mut self, conn: &mut Conn<'_>, data: &[u8]) -> usize {
        Echo.on_data(conn, data)
    }

    fn on_eof(&mut self, conn: &mut Conn<'_>, _: &[u8]) {
        self.0.send(TlsEvent::Eof).ok();
        conn.finish();
    }

    fn on_close(&mut self, _: &mut Conn<'_>, reason: CloseReason) {
        self.0.send(TlsEvent::Close(reason)).ok();
    }
}

fn start_server(group: &EventLoopGroup, options: Options) -> (SocketAddr, Receiver<TlsEvent>) {
    let (sender, events) = mpsc::channel();
    (
        group.listen_with(ANY_PORT, options, move || ReportingEcho(sender.clone())).unwrap().local_addr(),
        events,
    )
}

#[track_caller]
fn expect_open(events: &Receiver<TlsEvent>) -> (TlsInfo, ConnHandle) {
    match receive_event(events) {
        TlsEvent::Open(info, handle) => (info, handle),
        other => panic!("expected on_open, got {other:?}"),
    }
}

#[track_caller]
fn expect_close(events: &Receiver<TlsEvent>) -> CloseReason {
    match receive_event(events) {
        TlsEvent::Close(reason) => reason,
        other => panic!("expected on_close, got {other:?}"),
    }
}
