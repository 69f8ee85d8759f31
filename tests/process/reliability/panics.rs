//! A panic in user code affects only its own connection or task.

use std::io::Write;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Sender};
use std::time::Duration;

use ringloop::{Bytes, CloseReason, Conn, Handler, Idle, IdleKind, JoinError, Options};

use super::fixtures::*;
use crate::support::*;

/// Panics when dropped.
struct PanicsOnDrop;

impl Drop for PanicsOnDrop {
    fn drop(&mut self) {
        panic!("on purpose, in a destructor");
    }
}

impl AsRef<[u8]> for PanicsOnDrop {
    fn as_ref(&self) -> &[u8] {
        &[7; 4 * KIB]
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Callback {
    Open,
    Data,
    Writability,
    Idle,
    Timer,
    Deferred,
    BlockingWork,
    Eof,
    Shutdown,
    Close,
    Drop,
    SharedBytes,
}

/// Triggers `callback` and panics in it. Sends the `CloseReason` on `closed`.
struct PanickingHandler {
    callback: Callback,
    closed: Sender<CloseReason>,
}

impl PanickingHandler {
    fn panic_if_selected(&self, callback: Callback) {
        assert_ne!(self.callback, callback, "on purpose");
    }
}

impl Handler for PanickingHandler {
    fn on_open(&mut self, _: &mut Conn<'_>) {
        self.panic_if_selected(Callback::Open);
    }

    fn on_data(&mut self, conn: &mut Conn<'_>, data: &[u8]) -> usize {
        match self.callback {
            Callback::Writability => _ = conn.write(&vec![0; 16 * MIB]),
            Callback::Idle => {
                conn.set_options(conn.options().idle(IdleKind::Read, Duration::from_millis(1))).unwrap()
            }
            Callback::Timer => {
                _ = conn
                    .schedule(Duration::ZERO, |this: &mut Self, _| this.panic_if_selected(Callback::Timer))
            }
            Callback::Deferred => {
                conn.defer(|this: &mut Self, _, ()| this.panic_if_selected(Callback::Deferred)).send(())
            }
            Callback::BlockingWork => {
                conn.spawn_blocking(|| drop(PanicsOnDrop), |_: &mut Self, _, ()| {}).unwrap()
            }
            Callback::SharedBytes => _ = conn.write_shared(Bytes::from_owner(PanicsOnDrop)),
            _ => self.panic_if_selected(Callback::Data),
        }
        data.len()
    }

    fn on_writability(&mut self, _: &mut Conn<'_>, _: bool) {
        self.panic_if_selected(Callback::Writability);
    }

    fn on_idle(&mut self, _: &mut Conn<'_>, _: Idle) {
        self.panic_if_selected(Callback::Idle);
    }

    fn on_eof(&mut self, conn: &mut Conn<'_>, _: &[u8]) {
        self.panic_if_selected(Callback::Eof);
        if matches!(self.callback, Callback::Close | Callback::Drop | Callback::SharedBytes) {
            conn.close();
        }
    }

    fn on_shutdown(&mut self, _: &mut Conn<'_>) {
        self.panic_if_selected(Callback::Shutdown);
    }

    fn on_close(&mut self, _: &mut Conn<'_>, reason: CloseReason) {
        self.closed.send(reason).unwrap();
        self.panic_if_selected(Callback::Close);
    }
}

impl Drop for PanickingHandler {
    fn drop(&mut self) {
        self.panic_if_selected(Callback::Drop);
    }
}

on_both_backends!(
    fn a_panic_in_any_callback_or_destructor_ends_only_its_connection(backend: Backend) {
        use Callback::*;
        let event_loop = build_loop(backend);
        let other_client = connect(event_loop.listen(ANY_PORT, || Echo).unwrap().local_addr());
        let after_close = [Close, Drop, SharedBytes];
        let fatal = [Open, Data, Writability, Idle, Timer, Deferred, BlockingWork, Eof];
        for callback in fatal.into_iter().chain(after_close) {
            let (closed, reasons) = mpsc::channel();
            // Connect and write before listening, or one of those calls could consume the `ECONNRESET`.
            let (listener, address) = bind_loopback_listener();
            let mut client = connect(address);
            client.write_all(b"go").unwrap();
            if callback == Eof || after_close.contains(&callback) {
                client.shutdown(std::net::Shutdown::Write).unwrap();
            }
            event_loop
                .listen(listener, move || PanickingHandler { callback, closed: closed.clone() })
                .unwrap();
            if callback == Writability {
                wait_until("the reply is in the send queue", || event_loop.metrics().queued_output > 0);
            }
            let expected = if after_close.contains(&callback) {
                read_to_end(client);
                "peer"
            } else {
                read_until_reset(client);
                "panic"
            };
            assert_eq!(receive_event(&reasons).name(), expected, "{callback:?}");
            assert_echoes(&other_client, b"unharmed");
            assert_eq!(event_loop.metrics().connections, 1, "{callback:?}");
            assert!(reasons.try_recv().is_err(), "{callback:?} was closed twice");
        }
    }

    fn a_panic_during_shutdown_does_not_truncate_other_replies(backend: Backend) {
        let event_loop = build_loop(backend);
        let (closed, reasons) = mpsc::channel();
        let panicking = move || PanickingHandler { callback: Callback::Shutdown, closed: closed.clone() };
        let panicking_client = connect(event_loop.listen(ANY_PORT, panicking).unwrap().local_addr());
        let large_reply = || on_data(|conn, _| _ = conn.write(&vec![1; 16 * MIB]));
        let mut other_client = connect(event_loop.listen(ANY_PORT, large_reply).unwrap().local_addr());
        other_client.write_all(b"?").unwrap();
        wait_until("a reply is in the send queue", || {
            let metrics = event_loop.metrics();
            metrics.connections == 2 && metrics.queued_output > 0
        });
        event_loop.shutdown_gracefully(Duration::ZERO, TEST_TIMEOUT).unwrap();
        assert_eq!(receive_event(&reasons).name(), "panic");
        assert_eq!(
            (read_until_reset(panicking_client).len(), read_to_end(other_client).len()),
            (0, 16 * MIB)
        );
        assert!(event_loop.await_termination(TEST_TIMEOUT).unwrap());
    }

    fn a_panic_in_a_factory_resets_one_client_and_frees_its_slot(backend: Backend) {
        let event_loop = build_loop(backend);
        let is_first = AtomicBool::new(true);
        let factory = move || {
            assert!(!is_first.swap(false, Ordering::Relaxed), "on purpose");
            Echo
        };
        let (listener, address) = bind_loopback_listener();
        let first = connect(address);
        let server = event_loop.listen_with(listener, Options::new().max_connections(1), factory).unwrap();
        assert_eq!(read_until_reset(first), b"");
        assert_echoes(connect(server.local_addr()), b"the next is served");
    }

    fn a_panic_in_a_task_or_its_destructors_does_not_stop_the_loop(backend: Backend) {
        let event_loop = build_loop(backend);
        let server = event_loop.listen(ANY_PORT, || Echo).unwrap();
        let other_client = connect(server.local_addr());
        assert_echoes(&other_client, b"before");
        event_loop.execute(|| drop(PanicsOnDrop)).unwrap();
        event_loop.execute_tail(|| drop(PanicsOnDrop)).unwrap();
        event_loop.execute(|| std::panic::panic_any(PanicsOnDrop)).unwrap();
        let timer = event_loop.schedule(Duration::from_millis(1), || drop(PanicsOnDrop)).unwrap();
        assert!(matches!(timer.join(), Err(JoinError::Panicked(_))));
        assert_echoes(&other_client, b"unharmed");

        // Shutdown drops these two without running them.
        let in_timer = PanicsOnDrop;
        let in_factory = PanicsOnDrop;
        event_loop.schedule(LONG_TIMEOUT, move || drop(in_timer)).unwrap();
        event_loop
            .listen(ANY_PORT, move || {
                let _captured = &in_factory;
                Echo
            })
            .unwrap();
        let hook = event_loop.on_shutdown(|| "the hook ran").unwrap();
        drop((other_client, event_loop));
        assert_eq!(hook.join().unwrap(), "the hook ran");
    }
);
