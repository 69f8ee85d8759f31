//! Starting a server, and the handle that controls it.

use std::net::SocketAddr;
use std::sync::Arc;
use std::{fmt, io};

use socket2::{SockAddr, Socket, Type};

use super::accept_limit::{AcceptLimit, grow_descriptor_table};
use super::bind::{SocketFile, adopt, bind_all, configure, kind_of};
use super::endpoint::sealed::FromSockAddr;
use super::endpoint::{Endpoint, Target};
use super::failover::Failover;
use super::handler::Handler;
use super::listener::{Listener, Service};
use crate::error::Error;
use crate::stream::Options;
use crate::task::{Refusal, Remote, State, run_on_each};

/// A listening socket. Any thread may use it, and dropping it does not close the socket.
///
/// `A` is the type of its address: [`SocketAddr`] for TCP, and [`PathBuf`](std::path::PathBuf) for a
/// Unix socket.
#[derive(Clone)]
pub struct Server<A = SocketAddr> {
    address: A,
    limit: Arc<AcceptLimit>,
}

impl<A: Clone> Server<A> {
    /// The address that it is bound to, with the port that the kernel picked for port 0. If a name resolved
    /// to several addresses, this is the first.
    pub fn local_addr(&self) -> A {
        self.address.clone()
    }

    /// Leaves new clients waiting in the listen backlog.
    pub fn pause(&self) {
        self.limit.set_paused(true);
    }

    /// Ends a pause.
    pub fn resume(&self) {
        self.limit.set_paused(false);
    }

    /// Stops listening. Existing connections stay open, and clients that have been accepted are served.
    ///
    /// The address is free when this returns, unless it is called on one loop for another's listener, or
    /// inside a [`Layer`](crate::Layer) callback.
    pub fn close(&self) {
        let limit = self.limit.clone();
        limit.close();
        run_on_each(&self.limit.get_loops(), move || Listener::for_each(&limit, Listener::close));
    }
}

impl<A: fmt::Debug> fmt::Debug for Server<A> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Server").field(&self.address).finish()
    }
}

impl<A> Server<A> {
    /// Binds `endpoint` now, and registers its listeners with `loops`.
    pub(crate) fn start<H: Handler>(
        loops: &[Arc<Remote>],
        endpoint: impl Endpoint<Address = A>,
        options: Options,
        factory: impl Fn() -> H + Send + Sync + 'static,
    ) -> Result<Self, Error>
    where
        A: FromSockAddr,
    {
        loops[0].check_process()?;
        let target = endpoint.into_target()?;
        let options = options.validate()?;
        if loops[0].state() >= State::ShuttingDown {
            return Err(Refusal::ShutDown.into());
        }
        let name = target.to_string();
        let is_adopted = matches!(target, Target::Existing(_));
        let to_error = |error| Error::io(format_args!("listen on {name}"), error);
        let (sockets, mut file) = listen(target, &options, loops.len()).map_err(to_error)?;
        grow_descriptor_table(&sockets[0][0]);
        let address = sockets[0][0].local_addr().map_err(to_error)?;
        let owner_count = sockets[0].len();
        let limit = AcceptLimit::new(options.max_connections, loops[..owner_count].to_vec(), |limit| {
            Listener::for_each(limit, Listener::update)
        });
        let server = Self { address: A::from_sock_addr(&address).map_err(to_error)?, limit: limit.clone() };
        let bound_name = address.as_socket().map_or(name.clone(), |address| address.to_string());
        let factory = Box::new(move || Box::new(factory()) as _);
        let service = Arc::new(Service {
            name: bound_name,
            kind: kind_of(&address),
            is_adopted,
            options,
            limit,
            factory,
        });

        for (socket, owner) in sockets.into_iter().flat_map(|copies| copies.into_iter().zip(loops)) {
            // With a listener on each loop, it is the kernel that distributes the clients.
            let targets = if owner_count > 1 { vec![owner.clone()] } else { loops.to_vec() };
            let service = service.clone();
            let substitute_service = service.clone();
            let file = file.take();
            let on_change = move |failover| Listener::update_substitute(&substitute_service, failover);
            let failover =
                (loops.len() > 1).then(|| Failover::new(&socket, owner.clone(), loops.to_vec(), on_change));
            let failover = failover.transpose().map_err(to_error).inspect_err(|_| server.close())?;
            owner
                .run_on_owner(move || Listener::add(socket.into(), service, targets, file, failover))
                .inspect_err(|_| server.close())?;
        }
        Ok(server)
    }
}

/// For each address, one listening socket or, with `SO_REUSEPORT`, one for each loop.
fn listen(
    target: Target,
    options: &Options,
    loops: usize,
) -> io::Result<(Vec<Vec<Socket>>, Option<SocketFile>)> {
    // The kernel lowers this to `net.core.somaxconn`.
    let backlog = options.backlog.and_then(|backlog| backlog.try_into().ok()).unwrap_or(i32::MAX);
    let bind = |address: &SockAddr| {
        let socket = Socket::new(address.domain(), Type::STREAM.nonblocking(), None)?;
        // Without `SO_REUSEADDR`, `TIME_WAIT` connections of an earlier run block the port for a minute.
        socket.set_reuse_address(!address.is_unix())?;
        configure(&socket, kind_of(address), options)?;
        socket.bind(address)?;
        socket.listen(backlog)?;
        Ok(socket)
    };
    match target {
        Target::Existing(socket) if socket.is_listener()? => {
            adopt(&socket, Type::STREAM)?;
            configure(&socket, kind_of(&socket.local_addr()?), options)?;
            if options.backlog.is_some() {
                socket.listen(backlog)?;
            }
            Ok((vec![vec![socket]], None))
        }
        Target::Existing(_) => {
            Err(io::Error::new(io::ErrorKind::InvalidInput, "it is not a listening socket"))
        }
        Target::Unix(ref path) => {
            SocketFile::remove_if_abandoned(path)?;
            Ok((bind_all(&target, 1, bind)?, SocketFile::new(path)))
        }
        Target::Name { .. } | Target::Ip(_) => {
            Ok((bind_all(&target, if options.reuse_port { loops } else { 1 }, bind)?, None))
        }
    }
}
