//! Chooses the loop that accepts on a listening socket while the socket's own loop is stalled.
//!
//! Only one loop watches a socket in normal service, so a new client wakes no other.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Mutex, Weak};

use crate::sync::IgnorePoison;
use crate::task::{Remote, State};

static FAILOVERS: Mutex<Vec<Weak<Failover>>> = Mutex::new(Vec::new());

/// The failover of one listening socket.
pub(super) struct Failover {
    pub owner: Arc<Remote>,
    /// The loops of its server, `owner` among them.
    pub loops: Vec<Arc<Remote>>,
    /// A duplicate for the substitutes, until `owner` closes its listener.
    socket: Mutex<Option<OwnedFd>>,
    substitute: Mutex<Option<Arc<Remote>>>,
    /// Runs on a loop that has become the substitute, or has ceased to be.
    on_change: Box<dyn Fn(Arc<Self>) + Send + Sync>,
}

impl Failover {
    pub fn new(
        socket: impl AsFd,
        owner: Arc<Remote>,
        loops: Vec<Arc<Remote>>,
        on_change: impl Fn(Arc<Self>) + Send + Sync + 'static,
    ) -> io::Result<Arc<Self>> {
        let socket = Mutex::new(Some(socket.as_fd().try_clone_to_owned()?));
        let on_change = Box::new(on_change);
        let failover = Arc::new(Self { owner, loops, socket, substitute: Mutex::default(), on_change });
        let mut all = FAILOVERS.lock().unpoisoned();
        all.retain(|other| other.strong_count() > 0);
        all.push(Arc::downgrade(&failover));
        drop(all);
        failover.clone().choose_substitute();
        Ok(failover)
    }

    /// Whether the calling thread's loop is to accept instead of the owner.
    pub fn is_substitute(&self) -> bool {
        self.substitute.lock().unpoisoned().as_ref().is_some_and(|substitute| substitute.is_current())
    }

    /// Returns `None` if the owner has closed its listener, or no descriptor is free.
    pub fn clone_socket(&self) -> Option<OwnedFd> {
        self.socket.lock().unpoisoned().as_ref()?.try_clone().ok()
    }

    pub fn close_socket(&self) {
        self.socket.lock().unpoisoned().take();
    }

    fn choose_substitute(self: Arc<Self>) {
        let is_running = |remote: &&Arc<Remote>| !remote.is_stalled() && remote.state() < State::ShuttingDown;
        let mut substitute = self.substitute.lock().unpoisoned();
        let chosen = self.loops.iter().find(is_running).filter(|_| self.owner.is_stalled()).cloned();
        let previous = std::mem::replace(&mut *substitute, chosen.clone());
        drop(substitute);
        if previous.as_ref().map(Arc::as_ptr) != chosen.as_ref().map(Arc::as_ptr) {
            for remote in previous.into_iter().chain(chosen) {
                let failover = self.clone();
                let _ = remote.post(move || (failover.on_change)(failover.clone()));
            }
        }
    }
}

/// Call this when [`Remote::is_stalled`] of `changed` has changed.
pub(crate) fn update_substitutes(changed: &Arc<Remote>) {
    let all: Vec<_> = FAILOVERS.lock().unpoisoned().iter().filter_map(Weak::upgrade).collect();
    all.into_iter()
        .filter(|failover| failover.loops.iter().any(|remote| Arc::ptr_eq(remote, changed)))
        .for_each(Failover::choose_substitute);
}
