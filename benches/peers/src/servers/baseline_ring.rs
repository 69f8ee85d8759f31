//! A minimal echo server on io_uring: multishot accept, multishot receive into a
//! buffer ring, and each buffer sent back as it is. It has no backpressure.
//!
//! 1. The buffers and their ring are leaked, so they outlive every request.
//! 2. A buffer belongs to the kernel from `BufferRing::provide` until a completion returns its id. This
//!    program never reads or writes its bytes.
//! 3. A connection has one send in flight, and is closed after its last completion.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::os::fd::{AsRawFd, RawFd};
use std::{io, ptr};

use anyhow::Result;
use io_uring::types::{BufRingEntry, Fd};
use io_uring::{IoUring, cqueue, opcode, squeue};
use rustix::io::Errno;
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous};
use rustix::net::SendFlags;

use super::IdleMode;

const BUFFER_COUNT: u16 = 512;
const BUFFER_SIZE: usize = super::BUFFER_SIZE;
const BUFFER_GROUP: u16 = 0;

/// A request's kind is in the high half of its user data, and its descriptor in the low half.
const ACCEPT: u64 = 0;
const RECEIVE: u64 = 1;
const SEND: u64 = 2;
const CLOSE: u64 = 3;

struct RingServer {
    ring: IoUring,
    buffers: BufferRing,
    connections_by_fd: Vec<Connection>,
    /// Connections whose receive ended with `ENOBUFS`.
    starved: Vec<RawFd>,
}

#[derive(Default)]
struct Connection {
    unsent: VecDeque<Chunk>,
    is_recv_closed: bool,
}

#[derive(Clone, Copy)]
struct Chunk {
    buffer: u16,
    start: u32,
    end: u32,
}

pub fn serve(address: SocketAddr, idle_mode: IdleMode) -> Result<()> {
    let listener = super::listen(address)?;
    let ring = IoUring::builder()
        .setup_single_issuer()
        .setup_defer_taskrun()
        .setup_taskrun_flag()
        .setup_cqsize(16_384)
        .build(1024)?;
    let buffers = BufferRing::register(&ring)?;
    let mut server = RingServer { ring, buffers, connections_by_fd: Vec::new(), starved: Vec::new() };
    server.accept(listener.as_raw_fd())?;
    let mut completions = Vec::new();
    loop {
        server.enter(idle_mode)?;
        completions.extend(server.ring.completion());
        for completion in completions.drain(..) {
            server.handle_completion(&completion)?;
        }
    }
}

impl RingServer {
    fn enter(&mut self, idle_mode: IdleMode) -> io::Result<()> {
        let entered = match idle_mode {
            IdleMode::Sleep => self.ring.submit_and_wait(1),
            IdleMode::Spin if self.needs_enter() => self.ring.submit(),
            IdleMode::Spin => Ok(0),
        };
        match entered {
            Err(error) if error.kind() != io::ErrorKind::Interrupted => Err(error),
            _ => Ok(()),
        }
    }

    fn needs_enter(&mut self) -> bool {
        let queue = self.ring.submission();
        !queue.is_empty() || queue.taskrun() || queue.cq_overflow()
    }

    fn handle_completion(&mut self, completion: &cqueue::Entry) -> io::Result<()> {
        let fd = completion.user_data() as RawFd;
        let result = completion.result();
        match completion.user_data() >> 32 {
            ACCEPT if result < 0 => Err(io::Error::from_raw_os_error(-result)),
            ACCEPT => {
                if !cqueue::more(completion.flags()) {
                    self.accept(fd)?;
                }
                let len = self.connections_by_fd.len().max(result as usize + 1);
                self.connections_by_fd.resize_with(len, Connection::default);
                self.connections_by_fd[result as usize].is_recv_closed = false;
                self.receive(result)
            }
            RECEIVE => self.on_received(fd, result, completion.flags()),
            SEND => self.on_sent(fd, result),
            _ => Ok(()),
        }
    }

    fn on_received(&mut self, fd: RawFd, result: i32, flags: u32) -> io::Result<()> {
        if result == -Errno::NOBUFS.raw_os_error() {
            self.starved.push(fd);
            return self.rearm_starved();
        }
        let connection = &mut self.connections_by_fd[fd as usize];
        let was_sending = !connection.unsent.is_empty();
        connection.is_recv_closed = result <= 0;
        if let Some(buffer) = cqueue::buffer_select(flags) {
            self.buffers.available -= 1;
            connection.unsent.push_back(Chunk { buffer, start: 0, end: result.max(0) as u32 });
        }
        if result > 0 && !cqueue::more(flags) {
            self.receive(fd)?;
        }
        if was_sending { Ok(()) } else { self.send_or_close(fd) }
    }

    fn on_sent(&mut self, fd: RawFd, result: i32) -> io::Result<()> {
        let unsent = &mut self.connections_by_fd[fd as usize].unsent;
        let chunk = &mut unsent[0];
        chunk.start = u32::try_from(result).map_or(chunk.end, |sent| chunk.start + sent);
        if chunk.start == chunk.end {
            self.buffers.provide(chunk.buffer);
            unsent.pop_front();
            self.rearm_starved()?;
        }
        self.send_or_close(fd)
    }

    fn rearm_starved(&mut self) -> io::Result<()> {
        while self.buffers.available > 0
            && let Some(fd) = self.starved.pop()
        {
            self.receive(fd)?;
        }
        Ok(())
    }

    fn send_or_close(&mut self, fd: RawFd) -> io::Result<()> {
        let connection = &self.connections_by_fd[fd as usize];
        match connection.unsent.front() {
            Some(&Chunk { buffer, start, end }) => {
                let bytes = self.buffers.address(buffer).wrapping_add(start as usize);
                let send = opcode::Send::new(Fd(fd), bytes, end - start);
                self.push(SEND, fd, send.flags(SendFlags::NOSIGNAL.bits() as i32).build())
            }
            None if connection.is_recv_closed => self.push(CLOSE, fd, opcode::Close::new(Fd(fd)).build()),
            None => Ok(()),
        }
    }

    fn accept(&mut self, listener: RawFd) -> io::Result<()> {
        self.push(ACCEPT, listener, opcode::AcceptMulti::new(Fd(listener)).build())
    }

    fn receive(&mut self, fd: RawFd) -> io::Result<()> {
        self.push(RECEIVE, fd, opcode::RecvMulti::new(Fd(fd), BUFFER_GROUP).build())
    }

    fn push(&mut self, kind: u64, fd: RawFd, request: squeue::Entry) -> io::Result<()> {
        let request = request.user_data(kind << 32 | fd as u64);
        // SAFETY: requests point only at buffers, which are never freed (1).
        while unsafe { self.ring.submission().push(&request) }.is_err() {
            self.ring.submit()?;
        }
        Ok(())
    }
}

struct BufferRing {
    entries: *mut BufRingEntry,
    bytes: *mut u8,
    tail: u16,
    /// Buffers provided to the kernel and not yet returned by a completion.
    available: u16,
}

impl BufferRing {
    fn register(ring: &IoUring) -> io::Result<Self> {
        let count = usize::from(BUFFER_COUNT);
        let entries = leak_pages(count * size_of::<BufRingEntry>())?.cast();
        let mut buffers = Self { entries, bytes: leak_pages(count * BUFFER_SIZE)?, tail: 0, available: 0 };
        // SAFETY: the entries are page-aligned, `BUFFER_COUNT` long and never unmapped (1).
        unsafe {
            ring.submitter().register_buf_ring_with_flags(entries as u64, BUFFER_COUNT, BUFFER_GROUP, 0)
        }?;
        (0..BUFFER_COUNT).for_each(|buffer| buffers.provide(buffer));
        Ok(buffers)
    }

    fn address(&self, buffer: u16) -> *mut u8 {
        self.bytes.wrapping_add(usize::from(buffer) * BUFFER_SIZE)
    }

    fn provide(&mut self, buffer: u16) {
        // SAFETY: the index is inside the mapping, and the kernel reads the ring only while this
        // thread is inside `io_uring_enter`.
        let entry = unsafe { &mut *self.entries.add(usize::from(self.tail % BUFFER_COUNT)) };
        entry.set_addr(self.address(buffer) as u64);
        entry.set_len(BUFFER_SIZE as u32);
        entry.set_bid(buffer);
        self.tail = self.tail.wrapping_add(1);
        self.available += 1;
        // SAFETY: `entries` is the registered ring, and the one new entry was filled in above.
        unsafe { BufRingEntry::publish_tail(self.entries, self.tail) };
    }
}

fn leak_pages(len: usize) -> io::Result<*mut u8> {
    let protection = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: with a null address the kernel picks memory that nothing else uses.
    Ok(unsafe { mmap_anonymous(ptr::null_mut(), len, protection, MapFlags::PRIVATE) }?.cast())
}
