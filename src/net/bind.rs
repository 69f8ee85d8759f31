//! Creates, binds and adopts stream and datagram sockets.

use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io};

use socket2::{SockAddr, Socket, TcpKeepalive, Type};

use super::endpoint::{Target, no_address};
use crate::selector::Kind;
use crate::stream::Options;

/// Detects a dead peer two minutes after its last packet.
const KEEPALIVE: TcpKeepalive = TcpKeepalive::new()
    .with_time(Duration::from_secs(60))
    .with_interval(Duration::from_secs(10))
    .with_retries(6);

/// The maximum attempts to find an ephemeral port that is free on all of a name's addresses.
const PORT_ATTEMPTS: usize = 8;

pub(super) fn kind_of(address: &SockAddr) -> Kind {
    if address.is_unix() { Kind::UnixStream } else { Kind::TcpStream }
}

/// Sets a stream socket's options. It runs user code.
pub(super) fn configure(socket: &Socket, kind: Kind, options: &Options) -> io::Result<()> {
    if kind == Kind::TcpStream {
        socket.set_tcp_nodelay(options.nodelay)?;
        // An adopted socket that has keepalive enabled keeps its own intervals.
        if !socket.keepalive()? {
            socket.set_tcp_keepalive(&KEEPALIVE)?;
        }
        if options.reuse_port {
            socket.set_reuse_port(true)?;
        }
    } else if options.reuse_port {
        return Err(io::Error::new(
            io::ErrorKind::InvalidInput,
            "reuse_port is not supported on a Unix socket",
        ));
    }
    options.socket_hook.as_ref().map_or(Ok(()), |hook| hook(socket))
}

/// Checks that an existing socket has the `expected` type, and sets `O_NONBLOCK` and `FD_CLOEXEC`.
pub(crate) fn adopt(socket: &Socket, expected: Type) -> io::Result<()> {
    if socket.r#type()? != expected {
        let name = if expected == Type::STREAM { "stream" } else { "datagram" };
        return Err(io::Error::new(io::ErrorKind::InvalidInput, format!("it is not a {name} socket")));
    }
    socket.set_nonblocking(true)?;
    socket.set_cloexec(true)
}

/// Binds every address of a name that this machine has, all on one port, or the first of a list that
/// works. Returns `copies` sockets for each address, which needs `SO_REUSEPORT`.
pub(crate) fn bind_all(
    target: &Target,
    copies: usize,
    bind: impl Fn(&SockAddr) -> io::Result<Socket>,
) -> io::Result<Vec<Vec<Socket>>> {
    let addresses = target.resolve()?;
    let is_name = matches!(target, Target::Name { .. });
    let mut attempts = if matches!(target, Target::Name { port: 0, .. }) { PORT_ATTEMPTS } else { 1 };
    loop {
        attempts -= 1;
        match bind_each(&addresses, is_name, copies, &bind) {
            Err(error) if error.kind() == io::ErrorKind::AddrInUse && attempts > 0 => {}
            result => return result,
        }
    }
}

fn bind_each(
    addresses: &[SockAddr],
    bind_every_address: bool,
    copies: usize,
    bind: impl Fn(&SockAddr) -> io::Result<Socket>,
) -> io::Result<Vec<Vec<Socket>>> {
    let mut bound = Vec::new();
    let mut port = None;
    let mut last_error = no_address();
    for address in addresses {
        let address = match (address.as_socket(), port) {
            (Some(mut address), Some(port)) => {
                address.set_port(port);
                address.into()
            }
            _ => address.clone(),
        };
        match bind(&address) {
            Ok(first) => {
                let address = first.local_addr()?;
                port = address.as_socket().map(|address| address.port());
                bound.push(
                    [Ok(first)]
                        .into_iter()
                        .chain((1..copies).map(|_| bind(&address)))
                        .collect::<io::Result<_>>()?,
                );
            }
            // Fail, or a second server would silently bind the same name's other address.
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => return Err(error),
            Err(error) => last_error = error,
        }
        if !bind_every_address && !bound.is_empty() {
            break;
        }
    }
    if bound.is_empty() { Err(last_error) } else { Ok(bound) }
}

/// Removes a Unix socket's file when its listener closes, unless the path now refers to another inode.
pub(super) struct SocketFile {
    path: PathBuf,
    device_and_inode: (u64, u64),
}

impl SocketFile {
    pub fn new(path: &Path) -> Option<Self> {
        Some(Self {
            device_and_inode: Self::get_device_and_inode(path)?,
            path: std::path::absolute(path).ok()?,
        })
    }

    /// Removes the file of a socket that nobody listens on, as a crashed server leaves behind.
    pub fn remove_if_abandoned(path: &Path) -> io::Result<()> {
        let address = SockAddr::unix(path)?;
        if fs::symlink_metadata(path).is_ok_and(|file| file.file_type().is_socket()) {
            let probe = Socket::new(address.domain(), Type::STREAM.nonblocking(), None)?;
            if probe.connect(&address).is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused) {
                fs::remove_file(path)?;
            }
        }
        Ok(())
    }

    fn get_device_and_inode(path: &Path) -> Option<(u64, u64)> {
        fs::symlink_metadata(path).ok().map(|file| (file.dev(), file.ino()))
    }
}

impl Drop for SocketFile {
    fn drop(&mut self) {
        if Self::get_device_and_inode(&self.path) == Some(self.device_and_inode) {
            let _ = fs::remove_file(&self.path);
        }
    }
}
