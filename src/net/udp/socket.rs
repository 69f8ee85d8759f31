//! The loop-local API of a UDP socket: sending, pausing and closing.

use std::cell::{Cell, RefCell};
use std::net::SocketAddr;
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use rustix::io::Errno;
use socket2::Socket;

use super::ecn::Ecn;
use super::handle::UdpHandle;
use super::queue::{DatagramHeader, DatagramQueue};
use super::raw::RawSocket;
use crate::clock::Time;
use crate::error::Error;
use crate::net::Watch;
use crate::selector::Interest;
use crate::task::Scheduler;

/// The maximum number of errors queued for `on_error`. Further ones are only counted.
const MAX_UNREPORTED_ERRORS: usize = 1024;
const WARNING_INTERVAL: Duration = Duration::from_secs(60);

/// A UDP socket, on its own loop. No method blocks.
///
/// Clones are cheap, and any handler, task or timer of the loop may keep one. Dropping them does not close
/// the socket. From other threads, use a [`UdpHandle`].
#[derive(Clone)]
pub struct Udp(Rc<UdpState>);

/// Flushes a socket's send queue, and runs its pending callbacks.
pub(super) trait ProcessPending {
    fn process(&self);
}

struct UdpState {
    scheduler: Rc<Scheduler>,
    handle: UdpHandle,
    driver: Weak<dyn ProcessPending>,
    /// One for each address. `None` once the socket has closed.
    sockets: RefCell<Option<Arc<[RawSocket]>>>,
    /// One for each of `sockets`.
    watches: RefCell<Vec<Watch>>,
    queue: RefCell<DatagramQueue>,
    ecn: Cell<Option<Ecn>>,
    /// The turn, the peer and the length of the last datagram that [`Udp::send_eagerly`] sent at once.
    last_eager: Cell<Option<(u64, Option<SocketAddr>, usize)>>,
    errors: RefCell<Vec<Error>>,
    dropped_error_count: Cell<usize>,
    next_warning: Cell<Time>,
    phase: Cell<UdpPhase>,
    send_state: Cell<UdpSendState>,
    /// The driver is running or already queued.
    is_scheduled: Cell<bool>,
}

#[derive(Clone, Copy, PartialEq)]
enum UdpPhase {
    Reading,
    Paused,
    Closing,
}

#[derive(Clone, Copy, PartialEq)]
enum UdpSendState {
    Ready,
    /// The send buffer of the socket at this index is full, and its watch waits for writability.
    Blocked(usize),
}

impl Udp {
    /// Queues a copy of `data` as one datagram for `to`. The sends of one turn go out in batches, in
    /// order. A failure after queuing goes to [`on_error`](crate::DatagramHandler::on_error).
    ///
    /// The source address is the one that `to` last sent to.
    ///
    /// # Errors
    /// [`WouldBlock`](io::ErrorKind::WouldBlock) if the [queue](crate::UdpOptions::max_queued) is
    /// full, and [`BrokenPipe`](io::ErrorKind::BrokenPipe) if the socket has closed. Also if `data`
    /// is longer than 65,535 bytes.
    #[inline]
    pub fn send_to(&self, data: &[u8], to: SocketAddr) -> io::Result<()> {
        self.enqueue(data, Some(to))
    }

    /// [`send_to`](Self::send_to) the peer that the socket is connected to.
    ///
    /// # Errors
    /// As for [`send_to`](Self::send_to), and if the socket is not connected.
    pub fn send(&self, data: &[u8]) -> io::Result<()> {
        self.peer_addr().ok_or(Errno::DESTADDRREQ)?;
        self.enqueue(data, None)
    }

    #[inline]
    fn enqueue(&self, data: &[u8], to: Option<SocketAddr>) -> io::Result<()> {
        if !self.is_open() {
            return Err(io::ErrorKind::BrokenPipe.into());
        }
        if self.0.queue.borrow().needs_flush_before(data.len()) {
            self.flush();
        }
        let header = DatagramHeader { to, route: self.0.handle.routes().get(to), ecn: self.0.ecn.get() };
        self.0.queue.borrow_mut().push(data, header)?;
        self.schedule();
        Ok(())
    }

    /// Sends immediately if possible, so that the caller receives any error. A datagram with the same
    /// destination and length as the previous one of this turn is queued instead, to be batched with those
    /// that follow.
    ///
    /// # Errors
    /// As for [`send_to`](Self::send_to), and the kernel's error for a datagram that was sent at once.
    pub fn send_eagerly(&self, data: &[u8], to: Option<SocketAddr>) -> io::Result<()> {
        let send_key = Some((self.0.scheduler.remote.counters.turns.get(), to, data.len()));
        if self.0.last_eager.get() != send_key {
            self.flush();
            if self.backlog() == 0 {
                let sent = self.0.handle.send_now(data, to, self.0.ecn.get());
                self.0.last_eager.set(if sent.is_ok() { send_key } else { None });
                if !sent.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock) {
                    return sent;
                }
            }
        }
        to.map_or_else(|| self.send(data), |to| self.send_to(data, to))
    }

    /// Marks the datagrams that are sent from now on, and keeps the socket's DSCP. It makes no system call,
    /// so it can change for each datagram. A [`UdpHandle`]'s sends are not marked.
    pub fn set_ecn(&self, ecn: Ecn) {
        self.0.ecn.set(Some(ecn));
    }

    /// Sends as much as the socket send buffer accepts now, instead of later in the turn.
    pub fn flush(&self) {
        let (Some(sockets), UdpSendState::Ready) = (self.sockets(), self.0.send_state.get()) else { return };
        let counters = &self.0.scheduler.remote.counters;
        let blocked = self.0.queue.borrow_mut().send(&sockets, counters, |error| self.report_error(error));
        if let Some(index) = blocked {
            self.0.send_state.set(UdpSendState::Blocked(index));
            self.update_interest();
        }
    }

    /// The bytes in the send queue, as [`UdpOptions::max_queued`](crate::UdpOptions::max_queued) counts them.
    pub fn backlog(&self) -> usize {
        self.0.queue.borrow().cost()
    }

    /// Leaves datagrams in the kernel's buffer, which drops new ones when it is full. None is delivered until
    /// [`resume_reading`](Self::resume_reading).
    pub fn pause_reading(&self) {
        self.set_phase(UdpPhase::Paused);
    }

    /// Ends a pause.
    pub fn resume_reading(&self) {
        self.set_phase(UdpPhase::Reading);
    }

    /// Stops receiving, sends what is queued, and then closes the socket. The address is free when this
    /// returns, unless a full socket send buffer delays the flush. `on_close` is called later.
    pub fn close(&self) {
        self.set_phase(UdpPhase::Closing);
        self.flush();
        if self.backlog() > 0 || self.sockets().is_none() {
            return;
        }
        // Dropping the driver calls the handler, so the last reference goes to a task.
        if let Some(driver) = self.0.driver.upgrade()
            && self.0.scheduler.post(move || drop(driver)).is_ok()
        {
            self.release();
        }
    }

    fn set_phase(&self, phase: UdpPhase) {
        if self.is_open() && self.0.phase.replace(phase) != phase {
            self.update_interest();
            self.schedule();
        }
    }

    /// Whether the socket has not begun to close.
    #[inline]
    pub fn is_open(&self) -> bool {
        self.0.phase.get() != UdpPhase::Closing
    }

    /// The address that it is bound to, with the port that the kernel picked for port 0. If a name resolved
    /// to several addresses, this is the first.
    pub fn local_addr(&self) -> SocketAddr {
        self.0.handle.local_addr()
    }

    /// The peer, if the socket is connected.
    pub fn peer_addr(&self) -> Option<SocketAddr> {
        self.0.handle.peer_addr()
    }

    /// Reads or sets any socket option, or joins or leaves a multicast group. If a name resolved to several
    /// addresses, it applies to the first; [`configure_socket`](crate::UdpOptions::configure_socket) applies
    /// to all.
    ///
    /// # Errors
    /// If the socket has closed, or `action` fails.
    pub fn with_socket<T>(&self, action: impl FnOnce(&Socket) -> io::Result<T>) -> io::Result<T> {
        action(self.sockets().ok_or(io::ErrorKind::BrokenPipe)?[0].socket())
    }

    /// A handle through which other threads can use this socket.
    pub fn handle(&self) -> UdpHandle {
        self.0.handle.clone()
    }

    /// The default `on_error`: logs one warning per `WARNING_INTERVAL`, and other errors at debug level.
    pub(super) fn log_error(&self, error: &Error) {
        let now = self.0.scheduler.remote.clock.now();
        if now < self.0.next_warning.get() {
            return log::debug!("{self:?}: {error}");
        }
        self.0.next_warning.set(now + WARNING_INTERVAL);
        log::warn!("{self:?}: {error}; the next minute's errors are logged at debug level");
    }
}

/// Methods for the driver.
impl Udp {
    pub(super) fn new(
        sockets: Arc<[RawSocket]>,
        handle: UdpHandle,
        max_queued: usize,
        driver: Weak<dyn ProcessPending>,
    ) -> Self {
        Self(Rc::new(UdpState {
            scheduler: Scheduler::in_task(),
            handle,
            driver,
            sockets: RefCell::new(Some(sockets)),
            watches: RefCell::default(),
            queue: RefCell::new(DatagramQueue::new(max_queued)),
            ecn: Cell::new(None),
            last_eager: Cell::new(None),
            errors: RefCell::default(),
            dropped_error_count: Cell::new(0),
            next_warning: Cell::new(Time::ZERO),
            phase: Cell::new(UdpPhase::Reading),
            send_state: Cell::new(UdpSendState::Ready),
            is_scheduled: Cell::new(false),
        }))
    }

    pub(super) fn sockets(&self) -> Option<Arc<[RawSocket]>> {
        self.0.sockets.borrow().clone()
    }

    pub(super) fn queue(&self) -> &RefCell<DatagramQueue> {
        &self.0.queue
    }

    pub(super) fn is_reading(&self) -> bool {
        self.0.phase.get() == UdpPhase::Reading
    }

    pub(super) fn add_watch(&self, watch: Watch) {
        self.0.watches.borrow_mut().push(watch);
    }

    /// Marks the socket readable, so that the driver is scheduled again without a new event.
    pub(super) fn mark_readable(&self) {
        if let Some(watch) = self.0.watches.borrow().first() {
            watch.raise_readable();
        }
    }

    pub(super) fn cancel_watches(&self) {
        for watch in self.0.watches.take() {
            watch.cancel();
        }
    }

    /// Collects the last errors, and closes the descriptors.
    pub(super) fn release(&self) {
        self.cancel_watches();
        for raw in self.0.sockets.take().as_deref().unwrap_or_default() {
            raw.read_error_queue(|error| self.report_error(error));
        }
    }

    #[inline]
    pub(super) fn schedule(&self) {
        if !self.0.is_scheduled.replace(true) {
            self.post_process();
        }
    }

    fn post_process(&self) {
        let driver = self.0.driver.clone();
        // If `post` fails, the loop is about to cancel the watches, which also flushes the queue.
        let _ = self.0.scheduler.post(move || {
            if let Some(driver) = driver.upgrade() {
                driver.process();
            }
        });
    }

    pub(super) fn set_scheduled(&self, is_scheduled: bool) {
        self.0.is_scheduled.set(is_scheduled);
    }

    /// Clears `UdpSendState::Blocked` and the writable interest.
    pub(super) fn unblock(&self) {
        if self.0.send_state.replace(UdpSendState::Ready) != UdpSendState::Ready {
            self.update_interest();
        }
    }

    /// Flushes even in `UdpSendState::Blocked`. Returns the index of a socket whose send buffer is still full.
    pub(super) fn retry_flush(&self) -> Option<usize> {
        self.unblock();
        self.flush();
        let UdpSendState::Blocked(index) = self.0.send_state.get() else { return None };
        Some(index)
    }

    pub(super) fn report_error(&self, error: Error) {
        let mut errors = self.0.errors.borrow_mut();
        if errors.len() < MAX_UNREPORTED_ERRORS {
            errors.push(error);
        } else {
            self.0.dropped_error_count.update(|count| count + 1);
        }
    }

    pub(super) fn take_errors(&self) -> Vec<Error> {
        let mut errors = self.0.errors.take();
        if let count @ 1.. = self.0.dropped_error_count.take() {
            errors.push(Error::io(format_args!("deliver {count} more datagrams"), io::ErrorKind::Other));
        }
        errors
    }

    fn update_interest(&self) {
        for (index, watch) in self.0.watches.borrow().iter().enumerate() {
            let mut interest = Interest::empty();
            interest.set(Interest::READABLE, self.is_reading());
            interest.set(Interest::WRITABLE, self.0.send_state.get() == UdpSendState::Blocked(index));
            watch.set_interest(interest);
        }
    }
}

impl fmt::Debug for Udp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Udp").field(&self.local_addr()).finish()
    }
}
