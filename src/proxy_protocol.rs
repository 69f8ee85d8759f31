//! HAProxy's PROXY protocol, with which a load balancer passes on the original client's address.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use ppp::{PartialResult, v2};

use crate::{Inbound, Layer, LayerError, LayerFactory, Outbound};

const V1_PREFIX: &[u8] = b"PROXY ";
/// The maximum length of a version 1 header, including its CRLF.
const MAX_V1_HEADER_LEN: usize = 107;
/// Version 2 with the LOCAL command, which marks a connection that the load balancer originated.
const V2_LOCAL_COMMAND: u8 = 0x20;

/// A layer that reads a PROXY header of version 1 or 2, and makes the addresses in it the connection's
/// [`peer_addr`](crate::Conn::peer_addr) and `local_addr`. It must be the first layer.
///
/// ```
/// use ringloop::testing::TestLoop;
/// use ringloop::{Conn, Handler, Options, ProxyProtocol};
///
/// struct Greeter;
///
/// impl Handler for Greeter {
///     fn on_open(&mut self, conn: &mut Conn<'_>) {
///         conn.write(format!("hello, {}", conn.peer_addr().unwrap()).as_bytes());
///     }
/// }
///
/// let test = TestLoop::new();
/// let balancer = test.accept_with(Options::new().layer(ProxyProtocol::required()), Greeter);
/// assert_eq!(balancer.ask("PROXY TCP4 192.0.2.7 192.0.2.1 50123 443\r\n"), "hello, 192.0.2.7:50123");
/// ```
///
/// Any client can spoof an address, so allow only the load balancer to reach the port.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct ProxyProtocol;

impl ProxyProtocol {
    /// Closes a connection that does not begin with a header. There is no optional form, since a
    /// client that connects directly could then forge one.
    ///
    /// A header with no IP addresses, such as a health check's, keeps the socket's addresses.
    #[must_use]
    pub fn required() -> Self {
        Self
    }
}

impl LayerFactory for ProxyProtocol {
    type Layer = Self;

    fn make(&self) -> Result<Self, LayerError> {
        Ok(*self)
    }
}

impl Layer for ProxyProtocol {
    fn decode(
        &mut self,
        data: &[u8],
        inbound: &mut Inbound<'_>,
        _: &mut Outbound<'_>,
    ) -> Result<usize, LayerError> {
        let matches_prefix = |prefix: &[u8]| data.starts_with(prefix) || prefix.starts_with(data);
        let header = if matches_prefix(V1_PREFIX) {
            ProxyHeader::parse_v1(data).map_err(|error| format!("bad PROXY header of version 1: {error}"))?
        } else if matches_prefix(v2::PROTOCOL_PREFIX) {
            ProxyHeader::parse_v2(data).map_err(|error| format!("bad PROXY header of version 2: {error}"))?
        } else {
            return Err("the connection does not begin with a PROXY header".into());
        };
        let Some(ProxyHeader { length, addresses }) = header else { return Ok(0) };
        if let Some((peer, local)) = addresses {
            inbound.set_addresses(peer, local);
        }
        inbound.remove_layer();
        Ok(length)
    }

    fn encode(&mut self, data: &[u8], outbound: &mut Outbound<'_>) -> Result<(), LayerError> {
        outbound.write(data);
        Ok(())
    }

    /// Always true, since the layer removes itself once it has parsed the header.
    fn is_handshaking(&self) -> bool {
        true
    }
}

struct ProxyHeader {
    length: usize,
    /// The source and destination addresses.
    addresses: Option<(SocketAddr, SocketAddr)>,
}

/// Converts a `v2::IPv4` or `v2::IPv6` to the `addresses` of a [`ProxyHeader`].
macro_rules! to_address_pair {
    ($ip:expr) => {
        Some((
            ($ip.source_address, $ip.source_port).into(),
            ($ip.destination_address, $ip.destination_port).into(),
        ))
    };
}

/// Parses the fields between `PROXY ` and CRLF. Returns `None` for `UNKNOWN`.
///
/// The protocol field gives the family of the source only. With `set_real_ip_from`, nginx writes the
/// original client as the source and its own listener, of any family, as the destination.
fn parse_v1_addresses(text: &str) -> Result<Option<(SocketAddr, SocketAddr)>, String> {
    let fields: Vec<_> = text.split(' ').collect();
    let unspecified_ip: IpAddr = match fields[0] {
        "TCP4" => Ipv4Addr::UNSPECIFIED.into(),
        "TCP6" => Ipv6Addr::UNSPECIFIED.into(),
        "UNKNOWN" => return Ok(None),
        protocol => return Err(format!("invalid protocol {protocol:?}; expected TCP4, TCP6 or UNKNOWN")),
    };
    let [protocol, source, destination, source_port, destination_port] = fields[..] else {
        return Err(format!("expected 2 addresses and 2 ports, found {} fields", fields.len() - 1));
    };
    let source_ip = match source.parse::<IpAddr>() {
        Ok(ip) if ip.is_ipv4() == unspecified_ip.is_ipv4() => ip,
        _ => return Err(format!("invalid {protocol} address for the source: {source:?}")),
    };
    let destination_ip = match destination.parse() {
        Ok(ip) => ip,
        Err(_) if destination.starts_with("unix:") => unspecified_ip,
        Err(_) => return Err(format!("invalid address for the destination: {destination:?}")),
    };
    let source = SocketAddr::new(source_ip, parse_port(source_port, "source")?);
    let destination = SocketAddr::new(destination_ip, parse_port(destination_port, "destination")?);
    Ok(Some((source, destination)))
}

/// The specification allows no sign and no leading zero.
fn parse_port(text: &str, field_name: &str) -> Result<u16, String> {
    match text.parse() {
        Ok(port) if text == "0" || !text.starts_with(['+', '0']) => Ok(port),
        _ => Err(format!("invalid port for the {field_name}: {text:?}")),
    }
}

impl ProxyHeader {
    /// Returns `None` if the header is incomplete.
    fn parse_v1(data: &[u8]) -> Result<Option<Self>, LayerError> {
        let Some(end) = memchr::memchr(b'\n', &data[..data.len().min(MAX_V1_HEADER_LEN)]) else {
            let too_long = || format!("no CRLF within {MAX_V1_HEADER_LEN} bytes").into();
            return if data.len() < MAX_V1_HEADER_LEN { Ok(None) } else { Err(too_long()) };
        };
        let line = &data[..=end];
        if memchr::memchr(b'\r', line) != Some(end - 1) {
            return Err("the line does not end in exactly one CRLF".into());
        }
        let addresses = parse_v1_addresses(&String::from_utf8_lossy(&line[V1_PREFIX.len()..end - 1]))?;
        Ok(Some(Self { length: line.len(), addresses }))
    }

    /// Returns `None` if the header is incomplete.
    fn parse_v2(data: &[u8]) -> Result<Option<Self>, LayerError> {
        // `v2::Header` validates the address family, which must be ignored for the LOCAL command.
        if let Some(&[V2_LOCAL_COMMAND, _, high, low, ref rest @ ..]) = data.get(v2::PROTOCOL_PREFIX.len()..)
        {
            let after_header = rest.get(u16::from_be_bytes([high, low]).into()..);
            return Ok(after_header
                .map(|after_header| Self { length: data.len() - after_header.len(), addresses: None }));
        }
        let header = match v2::Header::try_from(data) {
            Err(error) if error.is_incomplete() => return Ok(None),
            header => header?,
        };
        let has_protocol = header.protocol != v2::Protocol::Unspecified;
        let addresses = match header.addresses {
            v2::Addresses::IPv4(ip) if has_protocol => to_address_pair!(ip),
            v2::Addresses::IPv6(ip) if has_protocol => to_address_pair!(ip),
            _ => None,
        };
        Ok(Some(Self { length: header.len(), addresses }))
    }
}
