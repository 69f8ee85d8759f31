//! The state that a selector shares with its loop.

use std::sync::Arc;

use super::eventfd::EventFd;
use crate::clock::Clock;
use crate::counters::Counters;
use crate::error::Error;

#[derive(Clone, Debug)]
pub(crate) struct Context {
    pub eventfd: Arc<EventFd>,
    pub clock: Clock,
    pub counters: Arc<Counters>,
}

impl Context {
    pub fn new(clock: Clock) -> Result<Self, Error> {
        let eventfd = EventFd::new().map_err(|error| Error::io("create an eventfd", error))?;
        Ok(Self { eventfd, clock, counters: Arc::default() })
    }
}
