//! `Conn::spawn`: a future that a handler runs for its connection.

use std::io::Write;
use std::net::Shutdown;
use std::rc::Rc;

use ringloop::testing::TestLoop;
use ringloop::{CloseReason, Conn, Handler};

use super::*;

/// Echoes its input after `delay`. If the input is `!`, the future panics instead.
struct DelayedEcho {
    delay: Duration,
    notifier: Option<DropNotifier>,
}

fn new_delayed_echo(delay: Duration) -> (DelayedEcho, Receiver<ThreadId>) {
    let (notifier, dropped) = drop_notifier();
    (DelayedEcho { delay, notifier: Some(notifier) }, dropped)
}

impl Handler for DelayedEcho {
    fn on_data(&mut self, conn: &mut Conn<'_>, data: &[u8]) -> usize {
        let request = Rc::new(data.to_vec());
        let delay = self.delay;
        let notifier = self.notifier.take();
        let reply = async move {
            let _notifier = notifier;
            tokio::time::sleep(delay).await;
            assert_ne!(*request, b"!", "on purpose");
            request
        };
        conn.spawn(reply, |_: &mut Self, conn, reply| _ = conn.write(&reply));
        data.len()
    }
}

on_both_backends!(
    fn half_closed_client_receives_the_futures_reply(backend: Backend) {
        let group = build_group(backend, 1);
        let mut client =
            connect(group.listen(ANY_PORT, || new_delayed_echo(MILLISECOND).0).unwrap().local_addr());
        client.write_all(b"?").and(client.shutdown(Shutdown::Write)).unwrap();
        assert_eq!(io::read_to_string(client).unwrap(), "?");
    }
);

#[cfg(feature = "test-util")]
#[test]
fn shutdown_waits_for_the_future() {
    let test = TestLoop::new();
    let client = test.accept(new_delayed_echo(Duration::from_secs(5)).0);
    client.send("?");
    test.shut_down();
    test.advance(Duration::from_secs(4));
    assert!(!client.saw_eof());
    test.advance(Duration::from_secs(1));
    assert_eq!(client.read(), "?");
    assert!(client.saw_eof());
}

#[test]
fn a_close_drops_the_future() {
    let test = TestLoop::new();
    let (handler, dropped) = new_delayed_echo(HOUR);
    let client = test.accept(handler);
    client.send("?");
    assert!(dropped.try_recv().is_err());
    client.reset();
    assert!(dropped.try_recv().is_ok());
}

#[cfg(feature = "test-util")]
#[test]
fn a_panic_resets_the_connection() {
    let test = TestLoop::new().allow_panics();
    let client = test.accept(new_delayed_echo(HOUR).0);
    client.send("!");
    test.advance(HOUR);
    assert!(client.saw_reset() && matches!(client.close_reason(), Some(CloseReason::Panic)));
    assert_eq!(test.take_panics().len(), 1);
}
