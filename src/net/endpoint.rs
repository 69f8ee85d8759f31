//! The types that can be passed to `listen` and `connect`.

use std::collections::HashSet;
use std::net::{
    IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV4, SocketAddrV6, TcpListener, TcpStream,
    ToSocketAddrs, UdpSocket,
};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::{fmt, io};

use socket2::{SockAddr, Socket};

use crate::error::Error;
pub(crate) use sealed::Target;
use sealed::{FromSockAddr, Sealed};

/// Where to listen or connect.
///
/// | Pass | For |
/// |---|---|
/// | `"host:port"`, a [`SocketAddr`], or a host and a port | TCP over IPv4 or IPv6. A listener takes all of a name's addresses |
/// | a `Vec` or a slice of [`SocketAddr`] | the first of them that works |
/// | a [`Path`] or [`PathBuf`] | a Unix stream socket |
/// | a [`TcpListener`] or [`UnixListener`] | listening on a socket that exists, as after socket activation |
/// | a [`TcpStream`] or [`UnixStream`] | adopting a connection that exists |
/// | a [`UdpSocket`](std::net::UdpSocket) | adopting a datagram socket that exists |
pub trait Endpoint: Sealed {
    /// The type of a listener's own address: [`SocketAddr`] for TCP, and [`PathBuf`] for Unix.
    type Address: FromSockAddr;
}

pub(super) mod sealed {
    use super::*;

    #[derive(Debug)]
    pub enum Target {
        Name { host: String, port: u16 },
        Ip(Vec<SocketAddr>),
        Unix(PathBuf),
        Existing(Socket),
    }

    pub trait Sealed {
        fn into_target(self) -> Result<Target, Error>;
    }

    pub trait FromSockAddr: Clone {
        fn from_sock_addr(address: &SockAddr) -> io::Result<Self>;
    }
}

impl FromSockAddr for SocketAddr {
    fn from_sock_addr(address: &SockAddr) -> io::Result<Self> {
        address.as_socket().ok_or_else(|| io::Error::new(io::ErrorKind::Unsupported, "not an IP socket"))
    }
}

impl FromSockAddr for PathBuf {
    /// An unnamed or abstract socket has the empty path.
    fn from_sock_addr(address: &SockAddr) -> io::Result<Self> {
        Ok(address.as_pathname().map(Path::to_owned).unwrap_or_default())
    }
}

macro_rules! endpoints {
    ($($($type:ty),+ => $address:ty, |$value:ident| $conversion:expr;)+) => {$($(
        impl Endpoint for $type {
            type Address = $address;
        }

        impl Sealed for $type {
            fn into_target(self) -> Result<Target, Error> {
                let $value = self;
                $conversion
            }
        }
    )+)+};
}

endpoints! {
    &str, String, &String => SocketAddr, |text| Target::parse(text.trim());
    (&str, u16), (String, u16) => SocketAddr, |pair| Target::from_host_and_port(pair.0.trim(), pair.1);
    Vec<SocketAddr>, &[SocketAddr] => SocketAddr, |list| Target::from_addresses(list.to_vec());
    SocketAddr => SocketAddr, |address| Target::from_addresses(vec![address]);
    &SocketAddr => SocketAddr, |address| Target::from_addresses(vec![*address]);
    SocketAddrV4, SocketAddrV6, (IpAddr, u16), (Ipv4Addr, u16), (Ipv6Addr, u16)
        => SocketAddr, |address| Target::from_addresses(vec![address.into()]);
    &Path, PathBuf, &PathBuf => PathBuf, |path| Ok(Target::Unix(path.to_path_buf()));
    TcpListener, TcpStream, UdpSocket => SocketAddr, |socket| Ok(Target::Existing(socket.into()));
    UnixListener, UnixStream => PathBuf, |socket| Ok(Target::Existing(socket.into()));
}

pub(super) fn no_address() -> io::Error {
    io::Error::new(io::ErrorKind::NotFound, "the name has no address")
}

fn invalid_address_error(text: &str) -> Error {
    Error::invalid(format_args!(
        "{text:?} is not an address: write HOST:PORT with a port up to 65535, such as 127.0.0.1:7000 or [::1]:7000"
    ))
}

impl Target {
    fn parse(text: &str) -> Result<Self, Error> {
        match text.rsplit_once(':').map(|(host, port)| (host, port.parse())) {
            Some((host, Ok(port))) => Self::from_host_and_port(host, port),
            _ => Err(invalid_address_error(text)),
        }
    }

    fn from_host_and_port(host_text: &str, port: u16) -> Result<Self, Error> {
        let host = host_text.strip_prefix('[').and_then(|host| host.strip_suffix(']')).unwrap_or(host_text);
        let ip = host.split_once('%').map_or(host, |(ip, _zone)| ip);
        if ip.parse::<IpAddr>().is_ok() {
            // This looks up no more than the interface of a zone, so it does not block.
            let addresses = (host, port).to_socket_addrs().map_err(|_| {
                Error::invalid(format_args!("the zone of {host_text:?} is not a network interface"))
            })?;
            return Self::from_addresses(addresses.collect());
        }
        if host.is_empty() || host.contains(|c: char| c == '/' || c.is_whitespace()) {
            return Err(invalid_address_error(&format!("{host_text}:{port}")));
        }
        Ok(Self::Name { host: host.to_owned(), port })
    }

    fn from_addresses(addresses: Vec<SocketAddr>) -> Result<Self, Error> {
        if addresses.is_empty() {
            return Err(Error::invalid("the list of addresses is empty"));
        }
        Ok(Self::Ip(addresses))
    }

    /// Blocks if this is a name.
    pub(crate) fn resolve(&self) -> io::Result<Vec<SockAddr>> {
        Ok(match self {
            Self::Name { host, port } => {
                let mut seen = HashSet::new();
                let mut addresses: Vec<_> = (host.as_str(), *port)
                    .to_socket_addrs()?
                    .filter(|&address| seen.insert(address))
                    .collect();
                // Put an address of the other family second, so that a connect falls back early if one family
                // is unreachable.
                if let Some(other) =
                    addresses.iter().position(|address| address.is_ipv4() != addresses[0].is_ipv4())
                {
                    addresses[1..=other].rotate_right(1);
                }
                addresses.into_iter().map(SockAddr::from).collect()
            }
            Self::Ip(addresses) => addresses.iter().map(|&address| address.into()).collect(),
            Self::Unix(path) => vec![SockAddr::unix(path)?],
            Self::Existing(_) => Vec::new(),
        })
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Name { host, port } => write!(f, "{}:{port}", host.escape_debug()),
            Self::Ip(addresses) => {
                addresses.iter().map(SocketAddr::to_string).collect::<Vec<_>>().join(" or ").fmt(f)
            }
            Self::Unix(path) => path.display().fmt(f),
            Self::Existing(_) => f.write_str("the given socket"),
        }
    }
}
