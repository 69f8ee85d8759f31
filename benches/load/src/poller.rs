//! Waits for the load generator's sockets, on edge-triggered epoll.

use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use anyhow::Result;
use rustix::buffer::spare_capacity;
use rustix::event::epoll::{self, Event, EventData, EventFlags};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;

use super::connection::Transport;

/// The maximum number of events per poll.
pub const EVENT_BATCH: usize = 128;

/// How the generator waits for replies.
#[derive(Clone, Copy, Debug)]
pub struct WaitConfig {
    /// Spinning excludes the generator's wake-up latency from the results, but needs a dedicated core.
    pub spin: bool,
    /// The maximum time without a reply while requests are in flight.
    pub timeout: Duration,
}

pub struct Poller {
    epoll: OwnedFd,
    spins: bool,
}

impl Poller {
    pub fn new(wait_config: WaitConfig) -> Result<Self> {
        Ok(Self { epoll: epoll::create(epoll::CreateFlags::CLOEXEC)?, spins: wait_config.spin })
    }

    pub fn register(&self, transport: &dyn Transport, index: usize) -> Result<()> {
        let interest = EventFlags::IN | EventFlags::OUT | EventFlags::RDHUP | EventFlags::ET;
        let key = EventData::new_u64(index as u64);
        Ok(transport
            .sockets()
            .iter()
            .try_for_each(|socket| epoll::add(&self.epoll, socket, key, interest))?)
    }

    /// Appends the ready events without blocking, up to the capacity of `events`.
    pub fn poll(&self, events: &mut Vec<Event>) -> Result<()> {
        let zero_timeout = Timespec::default();
        retry_on_intr(|| epoll::wait(&self.epoll, spare_capacity(events), Some(&zero_timeout)))?;
        Ok(())
    }

    /// Blocks until an event is ready or `until` passes. Returns at once if `spins` is set.
    pub fn wait(&self, until: Instant) -> Result<()> {
        if !self.spins {
            // Unlike epoll_wait, poll takes its timeout in nanoseconds on every kernel.
            let timeout = until.saturating_duration_since(Instant::now()).try_into()?;
            retry_on_intr(|| poll(&mut [PollFd::new(&self.epoll, PollFlags::IN)], Some(&timeout)))?;
        }
        Ok(())
    }
}
