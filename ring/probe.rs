//! Probes whether io_uring works on this kernel, and which of its features are reliable.

use std::io::{self, IoSlice};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use socket2::Socket;

use super::queues::{Queues, RingFeatures};
use super::selector::Ring;
use super::setup_error::{SetupError, label_error};
use crate::clock::{Clock, Time};
use crate::selector::{BufferOrigin, Context, Event, Kind, Outgoing, READ_SIZE, Selector, SocketId, Token};

/// The byte is sent before the receive starts, so only a faulty kernel reaches this timeout.
const TRANSFER_TIMEOUT: Duration = Duration::from_secs(5);

/// Loopback delivers within the sending call, unless a firewall drops the packet.
const LOOPBACK_TIMEOUT: Duration = Duration::from_millis(100);

/// Tries the newest feature set first, and drops one feature after each `EINVAL`.
pub(super) fn detect_features(context: &Context) -> Result<RingFeatures, SetupError> {
    let mut result = Err(SetupError("the feature probe", io::ErrorKind::Unsupported.into()));
    for (no_sq_array, multishot_byte_limit) in [(true, true), (true, false), (false, false)] {
        result =
            probe_features(RingFeatures { no_sq_array, multishot_byte_limit, multishot_recv: true }, context);
        if !matches!(&result, Err(SetupError(_, error)) if Errno::from_io_error(error) == Some(Errno::INVAL))
        {
            break;
        }
    }
    result
}

fn probe_features(supported: RingFeatures, context: &Context) -> Result<RingFeatures, SetupError> {
    let mut ring = Ring::new(Queues::new(2, supported, context.counters.clone())?, context.clone())?;
    label_error("enabling the ring with io_uring_register", ring.start())?;
    label_error("passing a byte through io_uring_enter", transfer_byte(&mut ring, &context.clock))?;
    // Without loopback the probe cannot run. Single-shot receives are correct on every kernel.
    Ok(RingFeatures {
        multishot_recv: reports_reset_after_data(&mut ring, &context.clock).unwrap_or(false),
        ..supported
    })
}

fn send_byte(ring: &mut Ring, socket: SocketId) -> io::Result<usize> {
    let mut batch = [Outgoing { socket, slices: 0..1, sent: Ok(0) }];
    ring.send(&[IoSlice::new(b"?")], &mut batch);
    Ok(batch[0].sent?)
}

fn transfer_byte(ring: &mut Ring, clock: &Clock) -> io::Result<()> {
    let (local, remote) = UnixStream::pair()?;
    // Registered as TCP, so that it uses the multishot receive under test.
    let reader = ring.add(local.into(), Kind::TcpStream, Token::Connection(0))?;
    let socket = ring.add(remote.into(), Kind::TcpStream, Token::Connection(1))?;
    let sent = send_byte(ring, socket);
    // If the ring has a fatal error, this returns it.
    ring.select(Time::ZERO)?;
    sent?;

    ring.start_recv(reader);
    let deadline = clock.now() + TRANSFER_TIMEOUT;
    while clock.now() < deadline {
        ring.select(deadline)?;
        match ring.next_due().and_then(|ready| ring.next_completion(ready.socket, READ_SIZE)) {
            Some((_, Event::Received(buffer)))
                if buffer.origin != BufferOrigin::Direct && *buffer == *b"?" =>
            {
                ring.recycle(buffer);
                ring.close(reader);
                ring.close(socket);
                return Ok(());
            }
            Some((_, Event::ReceiveFailed(error))) => return Err(error),
            Some((_, event)) => {
                return Err(io::Error::other(format!("expected one byte in a pool buffer, got {event:?}")));
            }
            None => {}
        }
    }
    Err(io::ErrorKind::TimedOut.into())
}

/// Whether an armed multishot receive reports a reset that arrives together with data. From Linux
/// 6.5 until commit a68ed2df7213, it reports the data and then waits for ever.
fn reports_reset_after_data(ring: &mut Ring, clock: &Clock) -> io::Result<bool> {
    let (local, remote) = create_loopback_pair(ring, clock)?;
    let socket = ring.add(local.into(), Kind::TcpStream, Token::Connection(0))?;
    let remote = ring.add(remote.into(), Kind::TcpStream, Token::Connection(1))?;
    ring.start_recv(socket);
    ring.select(Time::ZERO)?;

    send_byte(ring, remote)?;
    ring.reset_on_close(remote);
    ring.close(remote);
    // Do not enter the ring until both the data and the RST have arrived. A poll with no events waits for
    // `POLLERR`.
    let timeout = Timespec::try_from(LOOPBACK_TIMEOUT).map_err(io::Error::other)?;
    let fd = ring.fd(socket)?;
    if rustix::io::retry_on_intr(|| poll(&mut [PollFd::new(&fd, PollFlags::empty())], Some(&timeout)))? == 0 {
        return Err(io::ErrorKind::TimedOut.into());
    }

    while ring.select(Time::ZERO)? {
        while ring.next_due().is_some() {}
        while let Some((_, event)) = ring.next_completion(socket, READ_SIZE) {
            match event {
                Event::Received(buffer) => ring.recycle(buffer),
                event => return Ok(matches!(event, Event::ReceiveFailed(_))),
            }
        }
    }
    Ok(false)
}

fn create_loopback_pair(ring: &mut Ring, clock: &Clock) -> io::Result<(Socket, TcpStream)> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    listener.set_nonblocking(true)?;
    let remote = TcpStream::connect_timeout(&listener.local_addr()?, LOOPBACK_TIMEOUT)?;
    let listener = ring.add(listener.into(), Kind::Listener, Token::UNSET)?;
    ring.start_accept(listener);
    let deadline = clock.now() + LOOPBACK_TIMEOUT;
    let mut event = None;
    while event.is_none() && clock.now() < deadline {
        ring.select(deadline)?;
        event = ring.next_due().and_then(|ready| ring.next_completion(ready.socket, READ_SIZE));
    }
    ring.close_listener(listener, 0);
    let Some((_, Event::Accepted(local))) = event else { return Err(io::ErrorKind::TimedOut.into()) };
    let local = Socket::from(local?);
    if local.peer_addr()?.as_socket() != Some(remote.local_addr()?) {
        return Err(io::Error::other("another client connected first"));
    }
    Ok((local, remote))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// An error here would silently turn multishot receives off on every kernel.
    #[test]
    fn the_reset_probe_reaches_a_result() {
        let context = Context::new(Clock::monotonic()).unwrap();
        let Ok(features) = detect_features(&context) else {
            return eprintln!("SKIPPED: io_uring is not available");
        };
        let features = RingFeatures { multishot_recv: true, ..features };
        let Ok(mut ring) = Queues::new(2, features, context.counters.clone())
            .and_then(|queues| Ring::new(queues, context.clone()))
        else {
            panic!("the probe has just created such a ring");
        };
        ring.start().unwrap();
        reports_reset_after_data(&mut ring, &context.clock).unwrap();
    }
}
