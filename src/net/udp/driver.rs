//! Drives a UDP socket on its loop: receives datagrams, runs the callbacks and closes the socket.
//!
//! 1. Callbacks are made only from the watches and from tasks of their own, so they never nest.
//! 2. The watches own the driver, and dropping it calls `on_close`. A close that cancels the watches
//!    immediately passes the driver to a task (1).
//! 3. No socket is read while `undelivered` has datagrams, so they stay in order.

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::{HashMap, VecDeque};
use std::io::ErrorKind;
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::handle::{CloseCallbacks, UdpHandle};
use super::handler::DatagramHandler;
use super::options::MAX_DATAGRAM_LEN;
use super::raw::RawSocket;
use super::received::{ReceivedMessage, UndeliveredMessages};
use super::routes::ReplyRoute;
use super::socket::{ProcessPending, Udp};
use super::sys::{MESSAGES_PER_CALL, RecvMeta};
use crate::clock::{Clock, Time};
use crate::counters::{Counters, Label};
use crate::error::Error;
use crate::net::{QUANTUM, Reactor, Schedule, Watch};
use crate::panic::catch_and_log_panic;
use crate::selector::{Interest, Readiness};
use crate::stream::DRAIN_GRACE;
use crate::sys;
use crate::task::Scheduler;
use crate::trim::{PAGE, Peak, Trim};

/// Not a power of two, so that the starts of the slots do not compete for the same cache sets.
const SLOT_BYTES: usize = MAX_DATAGRAM_LEN + 1 + 1024 + 64;
/// The most datagrams that a socket delivers before it yields. One `recvmmsg` call can return thousands.
const MAX_DATAGRAMS_PER_ROUND: usize = 64;

/// The limit on one round of delivery: `MAX_DATAGRAMS_PER_ROUND` datagrams, or one `QUANTUM` of time.
struct DeliveryBudget<'a> {
    clock: &'a Clock,
    deadline: Time,
    count: usize,
    is_exhausted: bool,
}

impl<'a> DeliveryBudget<'a> {
    fn new(clock: &'a Clock) -> Self {
        Self {
            clock,
            deadline: clock.now() + Duration::from_micros(QUANTUM.into()),
            count: 0,
            is_exhausted: false,
        }
    }

    /// Reading the clock can cost as much as a datagram, so it is read each time that the count doubles.
    fn count_datagram(&mut self) {
        self.count += 1;
        self.is_exhausted = self.count == MAX_DATAGRAMS_PER_ROUND
            || (self.count.is_power_of_two() && self.clock.now() >= self.deadline);
    }
}

/// An open socket that its loop has not registered yet.
pub(super) struct OpenedSocket {
    /// One for each address.
    pub sockets: Arc<[RawSocket]>,
    /// The index of its loop among those of `handle`.
    pub loop_index: usize,
    pub handle: UdpHandle,
    pub max_datagram: usize,
    pub max_queued: usize,
}

/// The state shared by the UDP sockets of one loop.
struct UdpLoopState {
    /// A slot for each message of a batch. Only the pages that datagrams reach become resident.
    buffer: RefCell<Vec<u8>>,
    /// The peak number of bytes by which a message has exceeded the first page of its slot.
    peak: RefCell<Peak>,
    /// The drivers that no drain has included yet, by [`UdpHandle::key`].
    undrained: RefCell<HashMap<usize, Weak<UdpDriver>>>,
    /// The deadlines of a drain's two phases. Each is set when its phase first needs it.
    receive_deadline: OnceCell<Instant>,
    send_deadline: OnceCell<Instant>,
}

impl UdpLoopState {
    fn get_or_create(scheduler: &Scheduler) -> Rc<Self> {
        scheduler.get().unwrap_or_else(|| {
            let mut buffer = vec![0; SLOT_BYTES * MESSAGES_PER_CALL];
            sys::release_pages(&mut buffer);
            let shared = Rc::new(Self {
                buffer: buffer.into(),
                peak: RefCell::default(),
                undrained: RefCell::default(),
                receive_deadline: OnceCell::new(),
                send_deadline: OnceCell::new(),
            });
            scheduler.add_trim(Rc::<Self>::downgrade(&shared));
            scheduler.insert(shared.clone());
            shared
        })
    }

    /// Drains `first` and the loop's other sockets together, so that a busy one cannot use up the others' time.
    fn drain(&self, first: &UdpDriver) {
        let others: Vec<_> = self.undrained.take().values().filter_map(Weak::upgrade).collect();
        let drivers: Vec<_> = others.iter().map(Rc::as_ref).chain([first]).collect();
        self.receive_remaining(&drivers);
        self.send_remaining(&drivers);
    }

    /// Delivers from the sockets in round-robin order, until all are empty or [`DRAIN_GRACE`] has passed.
    fn receive_remaining(&self, drivers: &[&UdpDriver]) {
        let mut nonempty = VecDeque::new();
        for &driver in drivers {
            nonempty.extend((0..driver.handle.routes().addresses().len()).map(|index| (driver, index)));
        }
        while let Some((driver, index)) = nonempty.pop_front() {
            if !driver.socket.is_reading() || get_time_left(&self.receive_deadline).is_none() {
                continue;
            }
            if driver.receive(index) != Readiness::Exhausted || !driver.undelivered.borrow().is_empty() {
                nonempty.push_back((driver, index));
            }
            driver.socket.retry_flush();
        }
    }

    /// Sends the queues, until all are empty or [`DRAIN_GRACE`] has passed. It blocks, but the loop has no
    /// connection left to delay.
    fn send_remaining(&self, drivers: &[&UdpDriver]) {
        loop {
            let get_blocked = |driver: &&UdpDriver| driver.socket.retry_flush().zip(driver.socket.sockets());
            let blocked: Vec<_> = drivers.iter().filter_map(get_blocked).collect();
            if blocked.is_empty() {
                return;
            }
            let Some(Ok(timeout)) = get_time_left(&self.send_deadline).map(Timespec::try_from) else {
                return;
            };
            let mut poll_fds: Vec<_> = blocked
                .iter()
                .map(|(index, sockets)| PollFd::new(sockets[*index].socket(), PollFlags::OUT))
                .collect();
            let _ = poll(&mut poll_fds, Some(&timeout));
        }
    }
}

/// The time until `deadline`, which the first call sets to [`DRAIN_GRACE`] from now. `None` once it has passed.
fn get_time_left(deadline: &OnceCell<Instant>) -> Option<Duration> {
    deadline.get_or_init(|| Instant::now() + DRAIN_GRACE).checked_duration_since(Instant::now())
}

impl Trim for UdpLoopState {
    fn trim(&self) -> usize {
        let mut buffer = self.buffer.borrow_mut();
        if self.peak.borrow_mut().end_period(0, buffer.len()).is_some() {
            sys::release_pages(&mut buffer);
        }
        for driver in self.undrained.borrow().values().filter_map(Weak::upgrade) {
            driver.socket.queue().borrow_mut().trim();
        }
        0
    }
}

pub(super) struct UdpDriver {
    socket: Udp,
    handle: UdpHandle,
    loop_index: usize,
    handler: RefCell<Box<dyn DatagramHandler>>,
    label: Label,
    is_open_notified: Cell<bool>,
    max_datagram: usize,
    /// The messages to request per `recvmmsg` call: enough for one round, at the last call's datagrams per
    /// message.
    batch_size: Cell<usize>,
    undelivered: RefCell<UndeliveredMessages>,
    shared: Rc<UdpLoopState>,
    close_callbacks: Rc<CloseCallbacks>,
    counters: Arc<Counters>,
    clock: Clock,
}

impl UdpDriver {
    /// Registers the socket with this thread's loop.
    pub fn start<H: DatagramHandler>(opened: OpenedSocket, handler: H) -> Result<Udp, Error> {
        let OpenedSocket { sockets, loop_index, handle, max_datagram, max_queued } = opened;
        let scheduler = Scheduler::in_task();
        let driver = Rc::new_cyclic(|driver: &Weak<Self>| Self {
            socket: Udp::new(sockets.clone(), handle.clone(), max_queued, driver.clone()),
            handle,
            loop_index,
            handler: RefCell::new(Box::new(handler)),
            label: std::any::type_name::<H>,
            is_open_notified: Cell::new(false),
            max_datagram,
            batch_size: Cell::new(MESSAGES_PER_CALL),
            undelivered: RefCell::default(),
            shared: UdpLoopState::get_or_create(&scheduler),
            close_callbacks: scheduler.state(),
            counters: scheduler.remote.counters.clone(),
            clock: scheduler.remote.clock.clone(),
        });
        let socket = driver.socket.clone();
        for (index, raw) in sockets.iter().enumerate() {
            driver.add_watch(index, raw).inspect_err(|_| {
                socket.close();
                socket.cancel_watches();
            })?;
        }
        let closing = socket.clone();
        driver.close_callbacks.0.borrow_mut().insert(driver.handle.key(), Box::new(move || closing.close()));
        driver.shared.undrained.borrow_mut().insert(driver.handle.key(), Rc::downgrade(&driver));
        if driver.handle.is_closed() {
            socket.close()
        } else {
            socket.schedule()
        }
        Ok(socket)
    }

    fn add_watch(self: &Rc<Self>, index: usize, raw: &RawSocket) -> Result<(), Error> {
        let fd = raw.socket().try_clone().map_err(|error| Error::io("watch the UDP socket", error))?;
        let driver = self.clone();
        let callback = Box::new(move |ready| Some(driver.on_ready(index, ready)));
        self.socket.add_watch(Watch::add(
            &Reactor::in_task(),
            fd.into(),
            Interest::READABLE,
            self.label,
            Schedule::Datagrams,
            callback,
        )?);
        Ok(())
    }

    fn call_handler(&self, callback: impl FnOnce(&mut dyn DatagramHandler, &Udp)) {
        let mut handler = self.handler.borrow_mut();
        self.counters.enter_callback(self.label);
        if !self.is_open_notified.replace(true) {
            catch_and_log_panic("a datagram handler", || handler.on_open(&self.socket));
        }
        catch_and_log_panic("a datagram handler", || callback(&mut **handler, &self.socket));
    }

    fn on_ready(&self, index: usize, ready: Interest) -> Readiness {
        self.socket.set_scheduled(true);
        if ready.contains(Interest::WRITABLE) {
            self.socket.unblock();
        }
        let readiness =
            if ready.contains(Interest::READABLE) { self.receive(index) } else { Readiness::Unknown };
        self.process();
        readiness
    }

    /// Delivers one round of datagrams from `undelivered`, or if that is empty from the socket at `index`.
    fn receive(&self, index: usize) -> Readiness {
        let mut undelivered = self.undelivered.borrow_mut();
        let mut budget = DeliveryBudget::new(&self.clock);
        if !undelivered.is_empty() {
            undelivered.deliver_each(|message| self.deliver(message, &mut budget));
            return Readiness::Unknown;
        }
        let Some(sockets) = self.socket.sockets() else { return Readiness::Exhausted };
        let mut buffer = self.shared.buffer.borrow_mut();
        let batch_size = self.batch_size.get();
        self.counters.system_calls.add(1);
        let slots = buffer.chunks_mut(SLOT_BYTES).take(batch_size);
        let Some(metas) = sockets[index].receive(slots, |error| self.socket.report_error(error)) else {
            return Readiness::Unknown;
        };
        // A handler that closes the socket must find its port free.
        drop(sockets);
        if let Some(largest) = metas.iter().map(RecvMeta::count).max() {
            self.batch_size.set((MAX_DATAGRAMS_PER_ROUND / largest.max(1)).clamp(1, MESSAGES_PER_CALL));
        }
        for (meta, slot) in metas.iter().zip(buffer.chunks(SLOT_BYTES)) {
            if meta.length > PAGE {
                self.shared.peak.borrow_mut().record(meta.length - PAGE);
            }
            if meta.is_multi_destination && !self.handle.delivers_broadcasts(self.loop_index) {
                continue;
            }
            let mut message = ReceivedMessage::new(index, *meta, slot);
            if undelivered.is_empty() {
                self.deliver(&mut message, &mut budget);
            }
            undelivered.push_remainder(&message);
        }
        if metas.len() == batch_size { Readiness::Unknown } else { Readiness::Exhausted }
    }

    /// Delivers the datagrams of `message` until the socket is paused or closed, or `budget` is exhausted.
    fn deliver(&self, message: &mut ReceivedMessage<'_>, budget: &mut DeliveryBudget<'_>) {
        let routes = self.handle.routes();
        if let Some(from) = message.meta.peer {
            routes.set(from, ReplyRoute::new(message.socket, message.meta.reply_from));
        }
        // `on_open` may pause or close the socket.
        self.notify_open();
        let bound = routes.addresses()[message.socket];
        while !budget.is_exhausted
            && self.socket.is_reading()
            && let Some(datagram) = message.pop(bound, self.max_datagram)
        {
            self.counters.bytes_received.add(datagram.data.len());
            self.call_handler(|handler, socket| handler.on_datagram(socket, datagram));
            budget.count_datagram();
        }
    }

    fn notify_open(&self) {
        if !self.is_open_notified.get() {
            self.call_handler(|_, _| ());
        }
    }

    fn notify_errors(&self) {
        for error in self.socket.take_errors() {
            self.call_handler(|handler, socket| handler.on_error(socket, error));
        }
    }

    /// Discards and reports what a drain has left in the send queue.
    fn discard_unsent(&self) {
        let mut queue = self.socket.queue().borrow_mut();
        if let count @ 1.. = queue.len() {
            queue.remove(count);
            let action = format!("send {count} queued datagrams before the shutdown");
            self.socket.report_error(Error::io(action, ErrorKind::TimedOut));
        }
    }
}

impl ProcessPending for UdpDriver {
    /// Datagrams that the callbacks send are flushed by the next call.
    fn process(&self) {
        self.notify_open();
        let socket = &self.socket;
        socket.flush();
        socket.set_scheduled(false);
        for raw in socket.sockets().as_deref().unwrap_or_default() {
            raw.check_errors(|error| socket.report_error(error));
        }
        self.notify_errors();
        if socket.is_reading() && !self.undelivered.borrow().is_empty() {
            socket.mark_readable();
        }
        if socket.backlog() > 0 {
            return;
        }
        if !socket.is_open() {
            socket.cancel_watches();
        } else if socket.queue().borrow_mut().take_rejected_flag() {
            self.call_handler(|handler, socket| handler.on_writable(socket));
        }
    }
}

impl Drop for UdpDriver {
    fn drop(&mut self) {
        self.socket.cancel_watches();
        self.shared.undrained.borrow_mut().remove(&self.handle.key());
        // Only a shutdown drops the driver of a socket that is open or has a queue.
        if self.socket.is_open() || self.socket.backlog() > 0 {
            self.shared.drain(self);
        }
        self.socket.close();
        self.discard_unsent();
        self.socket.release();
        self.close_callbacks.0.borrow_mut().remove(&self.handle.key());
        self.notify_errors();
        self.call_handler(|handler, socket| handler.on_close(socket));
    }
}
