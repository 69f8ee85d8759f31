//! `recvmmsg`, `sendmmsg` and their control messages, which no safe wrapper offers.
#![allow(unsafe_code)]

use std::cell::LazyCell;
use std::mem::{self, MaybeUninit};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::num::NonZeroU16;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::time::{Duration, SystemTime};
use std::{io, ptr};

use arrayvec::ArrayVec;
use libc::c_int;
use socket2::{SockAddr, SockAddrStorage};

use super::ecn::Ecn;

/// The most messages that one call receives or sends. A message is one datagram, or with an offload several.
pub(super) const MESSAGES_PER_CALL: usize = 32;

pub(super) type MessageArray<T> = ArrayVec<T, MESSAGES_PER_CALL>;

/// The level and the name of an option or a control message.
pub(super) type OptionName = (c_int, c_int);
pub(super) const V4_DESTINATION: OptionName = (libc::IPPROTO_IP, libc::IP_PKTINFO);
pub(super) const V6_DESTINATION: OptionName = (libc::IPPROTO_IPV6, libc::IPV6_RECVPKTINFO);
pub(super) const V4_ERRORS: OptionName = (libc::IPPROTO_IP, libc::IP_RECVERR);
pub(super) const V6_ERRORS: OptionName = (libc::IPPROTO_IPV6, libc::IPV6_RECVERR);
pub(super) const V4_ECN: OptionName = (libc::IPPROTO_IP, libc::IP_RECVTOS);
pub(super) const V6_ECN: OptionName = (libc::IPPROTO_IPV6, libc::IPV6_RECVTCLASS);
pub(super) const TIMESTAMP: OptionName = (libc::SOL_SOCKET, libc::SO_TIMESTAMPNS);
pub(super) const GRO: OptionName = (libc::IPPROTO_UDP, libc::UDP_GRO);
pub(super) const GSO: OptionName = (libc::IPPROTO_UDP, libc::UDP_SEGMENT);
const V6_PACKET_INFO: OptionName = (libc::IPPROTO_IPV6, libc::IPV6_PKTINFO);
const V4_CLASS: OptionName = (libc::IPPROTO_IP, libc::IP_TOS);
const V6_CLASS: OptionName = (libc::IPPROTO_IPV6, libc::IPV6_TCLASS);

pub(super) fn enable(socket: BorrowedFd<'_>, (level, name): OptionName) -> io::Result<()> {
    let on: c_int = 1;
    // SAFETY: the descriptor is open while borrowed, and the kernel reads one `int` at the pointer.
    match unsafe {
        libc::setsockopt(socket.as_raw_fd(), level, name, (&raw const on).cast(), size_of_val(&on) as _)
    } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Enables an IPv4 option, and its IPv6 form if `is_ipv6`. An IPv6 socket may carry IPv4 too.
pub(super) fn enable_ip(
    socket: BorrowedFd<'_>,
    is_ipv6: bool,
    v4: OptionName,
    v6: OptionName,
) -> io::Result<()> {
    enable(socket, v4)?;
    if is_ipv6 { enable(socket, v6) } else { Ok(()) }
}

pub(super) fn get_option(socket: BorrowedFd<'_>, (level, name): OptionName) -> io::Result<c_int> {
    let mut value = 0;
    let mut length = size_of::<c_int>() as libc::socklen_t;
    // SAFETY: the descriptor is open while borrowed, and the kernel writes at most `length` bytes.
    match unsafe {
        libc::getsockopt(socket.as_raw_fd(), level, name, (&raw mut value).cast(), &raw mut length)
    } {
        0 => Ok(value),
        _ => Err(io::Error::last_os_error()),
    }
}

/// One of this host's addresses. Only a link-local one has an interface.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct LocalIp(IpAddr, u32);

/// The metadata of a received message.
#[derive(Clone, Copy, Default)]
pub(super) struct RecvMeta {
    /// The length on the wire, which may exceed the buffer's length.
    pub length: usize,
    /// If it is several datagrams, the length of each but the last.
    pub segment: Option<NonZeroU16>,
    /// The sender or, in the error queue, the destination that was not reached.
    pub peer: Option<SocketAddr>,
    /// The destination in the IP header, if `IP_PKTINFO` or its IPv6 form is enabled.
    pub destination: Option<IpAddr>,
    /// The source address for a reply. Set under the same condition as `destination`.
    pub reply_from: Option<LocalIp>,
    /// It was sent to a broadcast or a multicast address. Set under the same condition as `destination`.
    pub is_multi_destination: bool,
    pub ecn: Ecn,
    pub time: Option<SystemTime>,
    /// In the error queue, the error number of an ICMP message.
    pub icmp_error: Option<i32>,
}

/// A message to send.
#[derive(Clone, Copy)]
pub(super) struct Transmit<'a> {
    pub data: &'a [u8],
    /// The GSO segment length: the kernel splits `data` into datagrams of this length.
    pub segment: Option<NonZeroU16>,
    /// `None` selects the connected peer.
    pub to: Option<SocketAddr>,
    pub from: Option<LocalIp>,
    /// `None` keeps the socket's setting.
    pub ecn: Option<Ecn>,
}

/// The control messages of both IP versions fit, with space for others that a user has enabled.
type ReceivedControl = [libc::size_t; 48];

/// Receives queued messages, one message into each buffer. It never blocks. `flags` is zero, or
/// `MSG_ERRQUEUE`.
pub(super) fn receive_messages<'a>(
    socket: BorrowedFd<'_>,
    buffers: impl Iterator<Item = &'a mut [u8]>,
    flags: c_int,
) -> io::Result<MessageArray<RecvMeta>> {
    let mut controls = [const { MaybeUninit::<ReceivedControl>::uninit() }; MESSAGES_PER_CALL];
    let mut parts: MessageArray<_> = buffers
        .take(MESSAGES_PER_CALL)
        .map(|buffer| (io_vector(buffer.as_mut_ptr(), buffer.len()), SockAddrStorage::zeroed()))
        .collect();
    let mut headers: MessageArray<_> = (parts.iter_mut().zip(&mut controls))
        .map(|((vector, address), control)| {
            let capacity = address.size_of();
            message_header(vector, (ptr::from_mut(address).cast(), capacity), control)
        })
        .collect();
    let count = headers.len() as _;
    let flags = (flags | libc::MSG_DONTWAIT | libc::MSG_TRUNC) as _;
    // SAFETY: the descriptor is open while borrowed. Each of the `count` headers points at its own vector and
    // address storage in `parts` and its own buffer in `controls`, and each vector at a buffer that is
    // borrowed mutably for the whole call. The kernel writes no more than the lengths given.
    let count =
        unsafe { libc::recvmmsg(socket.as_raw_fd(), headers.as_mut_ptr(), count, flags, ptr::null_mut()) };
    let count = usize::try_from(count).map_err(|_| io::Error::last_os_error())?;
    let metas = headers[..count].iter().zip(parts).map(|(header, (_, address))| {
        // SAFETY: the kernel has put an address of this length in the storage, which was all zeros.
        let peer = unsafe { SockAddr::new(address, header.msg_hdr.msg_namelen) }.as_socket();
        let mut meta = RecvMeta { length: header.msg_len as usize, peer, ..RecvMeta::default() };
        // SAFETY: the kernel has filled this header, and `controls` is alive and has not been touched.
        unsafe { meta.read_controls(&header.msg_hdr) };
        meta
    });
    Ok(metas.collect())
}

impl RecvMeta {
    /// How many datagrams it holds.
    pub fn count(&self) -> usize {
        self.segment.map_or(1, |segment| self.length.div_ceil(segment.get().into()))
    }

    /// On a dual-stack socket this follows the IPv6 form, whose destination is kept because it has the same
    /// address family as `peer`.
    fn set_v4_info(&mut self, info: libc::in_pktinfo) {
        let destination = Ipv4Addr::from(u32::from_be(info.ipi_addr.s_addr));
        self.destination.get_or_insert(destination.into());
        // `ipi_spec_dst` is a local address, so only a unicast has it as its destination.
        let is_nonlocal = ![0, info.ipi_addr.s_addr].contains(&info.ipi_spec_dst.s_addr);
        self.is_multi_destination = is_nonlocal || destination.is_multicast() || destination.is_broadcast();
        self.reply_from = LocalIp::from_v4(info);
    }

    fn set_v6_info(&mut self, info: libc::in6_pktinfo) {
        let destination = Ipv6Addr::from(info.ipi6_addr.s6_addr);
        self.destination = Some(destination.into());
        self.is_multi_destination |= destination.is_multicast();
        self.reply_from = LocalIp::from_v6(info);
    }

    /// # Safety
    /// `header` must describe control messages that the kernel has written, in aligned, live memory.
    unsafe fn read_controls(&mut self, header: &libc::msghdr) {
        // SAFETY: this and `CMSG_NXTHDR` give null, or a message within the length that the kernel set.
        let mut message = unsafe { libc::CMSG_FIRSTHDR(header) };
        while !message.is_null() {
            // SAFETY: the kernel wrote this message. Each kind holds the type that it is read as.
            unsafe {
                match ((*message).cmsg_level, (*message).cmsg_type) {
                    V4_DESTINATION => {
                        if let Some(info) = read_payload(message) {
                            self.set_v4_info(info);
                        }
                    }
                    V6_PACKET_INFO => {
                        if let Some(info) = read_payload(message) {
                            self.set_v6_info(info);
                        }
                    }
                    V4_CLASS => self.ecn = Ecn::from_traffic_class(read_payload(message).unwrap_or(0)),
                    V6_CLASS => {
                        self.ecn = Ecn::from_traffic_class(read_payload::<c_int>(message).unwrap_or(0) as u8)
                    }
                    GRO => self.segment = read_payload(message).and_then(segment_length),
                    TIMESTAMP => self.time = read_payload(message).and_then(system_time),
                    V4_ERRORS | V6_ERRORS => self.icmp_error = read_payload(message).and_then(icmp_error),
                    _ => {}
                }
                message = libc::CMSG_NXTHDR(header, message);
            }
        }
    }
}

/// Returns `None` for a truncated control message.
///
/// # Safety
/// `message` must point to a control message that the kernel has written, of a kind that holds a `T`.
unsafe fn read_payload<T>(message: *const libc::cmsghdr) -> Option<T> {
    // SAFETY: the kernel wrote `cmsg_len` bytes, and the read is made only if they cover a `T`.
    unsafe {
        let is_complete = (*message).cmsg_len >= libc::CMSG_LEN(size_of::<T>() as _) as _;
        is_complete.then(|| libc::CMSG_DATA(message).cast::<T>().read_unaligned())
    }
}

fn system_time(time: libc::timespec) -> Option<SystemTime> {
    SystemTime::UNIX_EPOCH.checked_add(Duration::new(time.tv_sec.try_into().ok()?, time.tv_nsec as u32))
}

fn segment_length(length: c_int) -> Option<NonZeroU16> {
    NonZeroU16::new(length.try_into().ok()?)
}

fn icmp_error(error: libc::sock_extended_err) -> Option<i32> {
    matches!(error.ee_origin, libc::SO_EE_ORIGIN_ICMP | libc::SO_EE_ORIGIN_ICMP6)
        .then_some(error.ee_errno as i32)
}

impl LocalIp {
    fn from_v4(info: libc::in_pktinfo) -> Option<Self> {
        // The first is a local address even for a broadcast or a multicast. It is zero for a datagram
        // that arrived before the option was set.
        let address = if info.ipi_spec_dst.s_addr != 0 { info.ipi_spec_dst } else { info.ipi_addr };
        let ip = Ipv4Addr::from(u32::from_be(address.s_addr));
        (!ip.is_multicast() && !ip.is_broadcast()).then_some(Self(ip.into(), 0))
    }

    fn from_v6(info: libc::in6_pktinfo) -> Option<Self> {
        let ip = Ipv6Addr::from(info.ipi6_addr.s6_addr);
        let interface = if ip.is_unicast_link_local() { info.ipi6_ifindex } else { 0 };
        (!ip.is_multicast()).then_some(Self(ip.to_canonical(), interface))
    }
}

/// Control messages to send, laid out as `CMSG_NXTHDR` and `CMSG_DATA` have them.
#[derive(Default)]
struct SentControl {
    /// A source, a segment length and both traffic classes fit.
    words: [libc::size_t; 14],
    used_words: usize,
}

impl SentControl {
    fn push<T: Copy>(&mut self, (level, kind): OptionName, value: T) {
        let length = size_of::<libc::cmsghdr>() + size_of::<T>();
        let buffer = &mut self.words[self.used_words..][..length.div_ceil(size_of::<libc::size_t>())];
        self.used_words += buffer.len();
        let header = buffer.as_mut_ptr().cast::<libc::cmsghdr>();
        // SAFETY: `buffer` is zeroed, aligned for a header, and long enough for one with a `T` behind it.
        // No `T` here has padding, so the words stay initialised.
        unsafe {
            (*header).cmsg_level = level;
            (*header).cmsg_type = kind;
            (*header).cmsg_len = length as _;
            header.add(1).cast::<T>().write_unaligned(value);
        }
    }

    fn push_source(&mut self, LocalIp(ip, interface): LocalIp) {
        match ip {
            IpAddr::V4(ip) => {
                let [ipi_spec_dst, ipi_addr] =
                    [ip.to_bits().to_be(), 0].map(|s_addr| libc::in_addr { s_addr });
                self.push(V4_DESTINATION, libc::in_pktinfo { ipi_ifindex: 0, ipi_spec_dst, ipi_addr });
            }
            IpAddr::V6(ip) => {
                let ipi6_addr = libc::in6_addr { s6_addr: ip.octets() };
                self.push(V6_PACKET_INFO, libc::in6_pktinfo { ipi6_addr, ipi6_ifindex: interface });
            }
        }
    }
}

/// Sends a prefix of `messages` in order, and returns its length. It never blocks. An error means that none
/// was sent.
pub(super) fn send_messages(socket: BorrowedFd<'_>, messages: &[Transmit<'_>]) -> io::Result<usize> {
    // An ECN control message replaces the whole traffic class, so it has to repeat the socket's DSCP.
    let classes =
        LazyCell::new(|| [V4_CLASS, V6_CLASS].map(|name| (name, get_option(socket, name).unwrap_or(0))));
    let mut parts = MessageArray::new();
    for &Transmit { data, segment, to, from, ecn } in messages.iter().take(MESSAGES_PER_CALL) {
        let mut control = SentControl::default();
        if let Some(from) = from {
            control.push_source(from);
        }
        if let Some(segment) = segment {
            control.push(GSO, segment.get());
        }
        if let Some(ecn) = ecn {
            // The kernel skips the one that is for the other IP version.
            classes.iter().for_each(|&(name, class)| control.push(name, c_int::from(ecn.mark(class as u8))));
        }
        parts.push((io_vector(data.as_ptr().cast_mut(), data.len()), to.map(SockAddr::from), control));
    }
    let mut headers: MessageArray<_> = parts
        .iter_mut()
        .map(|(vector, to, control)| {
            let address =
                to.as_ref().map_or((ptr::null_mut(), 0), |to| (to.as_ptr().cast_mut().cast(), to.len()));
            message_header(vector, address, &mut control.words[..control.used_words])
        })
        .collect();
    let count = headers.len() as _;
    let flags = (libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL) as _;
    // SAFETY: the descriptor is open while borrowed. Each of the `count` headers points at a vector,
    // an address and control messages in `parts`, and each vector at bytes that are borrowed for the
    // whole call. The kernel writes only to the headers.
    let count = unsafe { libc::sendmmsg(socket.as_raw_fd(), headers.as_mut_ptr(), count, flags) };
    usize::try_from(count).map_err(|_| io::Error::last_os_error())
}

fn io_vector(start: *mut u8, length: usize) -> libc::iovec {
    libc::iovec { iov_base: start.cast(), iov_len: length }
}

fn message_header<C: ?Sized>(
    vector: &mut libc::iovec,
    address: (*mut libc::c_void, libc::socklen_t),
    control: &mut C,
) -> libc::mmsghdr {
    // SAFETY: the header holds only integers and raw pointers, for which zero is a valid value.
    let mut header: libc::mmsghdr = unsafe { mem::zeroed() };
    (header.msg_hdr.msg_name, header.msg_hdr.msg_namelen) = address;
    header.msg_hdr.msg_iov = vector;
    header.msg_hdr.msg_iovlen = 1;
    header.msg_hdr.msg_controllen = size_of_val(control) as _;
    header.msg_hdr.msg_control = ptr::from_mut(control).cast();
    header
}
