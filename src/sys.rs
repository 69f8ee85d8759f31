//! System calls that have no safe wrapper.
#![allow(unsafe_code)]

use std::mem::{self, MaybeUninit};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::{io, ptr};

use socket2::{SockAddr, SockAddrStorage};

/// Bytes in the socket send buffer: accepted by the kernel, and not yet acknowledged by the peer.
pub(crate) fn send_queue(socket: BorrowedFd<'_>) -> io::Result<usize> {
    get_queue_len(socket, false)
}

/// The bytes of [`send_queue`] that a TCP socket has not transmitted.
pub(crate) fn untransmitted_len(socket: BorrowedFd<'_>) -> io::Result<usize> {
    get_queue_len(socket, true)
}

fn get_queue_len(socket: BorrowedFd<'_>, only_untransmitted: bool) -> io::Result<usize> {
    let request = if only_untransmitted { libc::SIOCOUTQNSD as libc::Ioctl } else { libc::TIOCOUTQ };
    let mut bytes: libc::c_int = 0;
    // SAFETY: the descriptor is open while borrowed, and either request writes one `int` at the pointer.
    match unsafe { libc::ioctl(socket.as_raw_fd(), request, &raw mut bytes) } {
        0 => Ok(bytes as usize),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Receives at most `limit` bytes into the spare capacity of `bytes`, without blocking.
pub(crate) fn receive(
    socket: BorrowedFd<'_>,
    bytes: &mut bytes::BytesMut,
    limit: usize,
) -> rustix::io::Result<usize> {
    let spare = &mut bytes.spare_capacity_mut()[..limit];
    let length = rustix::net::recv(socket, spare, rustix::net::RecvFlags::DONTWAIT)?.0.0.len();
    // SAFETY: rustix has returned the first `length` bytes of the spare capacity as initialised.
    unsafe { bytes.set_len(bytes.len() + length) };
    Ok(length)
}

/// Reads at most `limit` bytes of `file` at `offset` with `RWF_NOWAIT`, so only those that are cached.
/// rustix's `preadv2` would need a buffer that is initialised.
pub(crate) fn read_nowait(file: BorrowedFd<'_>, offset: u64, limit: usize) -> rustix::io::Result<Vec<u8>> {
    let offset = offset.try_into().map_err(|_| rustix::io::Errno::OVERFLOW)?;
    let mut bytes = Vec::<u8>::with_capacity(limit);
    let vector = libc::iovec { iov_base: bytes.as_mut_ptr().cast(), iov_len: limit };
    // SAFETY: the descriptor is open while borrowed, and the one vector covers `limit` bytes of capacity.
    let length = unsafe { libc::preadv2(file.as_raw_fd(), &raw const vector, 1, offset, libc::RWF_NOWAIT) };
    let length = usize::try_from(length).map_err(|_| {
        rustix::io::Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(rustix::io::Errno::IO)
    })?;
    // SAFETY: the kernel has initialised the first `length` bytes, which is at most `limit`.
    unsafe { bytes.set_len(length) };
    Ok(bytes)
}

/// Whether every page of `length` bytes of `file` is in the page cache. It fails before Linux 6.5, and
/// on later kernels for a file that the process neither owns nor may write.
pub(crate) fn is_cached(file: BorrowedFd<'_>, offset: u64, length: u64) -> io::Result<bool> {
    // The libc crate has it for few targets.
    const SYS_CACHESTAT: libc::c_long = 451;
    let range = [offset, length];
    let mut counts = [0u64; 5];
    // SAFETY: the descriptor is open while borrowed. The call reads a `cachestat_range`, which is two
    // `u64`s, and writes a `cachestat`, which is five.
    if unsafe { libc::syscall(SYS_CACHESTAT, file.as_raw_fd(), range.as_ptr(), counts.as_mut_ptr(), 0) } != 0
    {
        return Err(io::Error::last_os_error());
    }
    let page = rustix::param::page_size() as u64;
    Ok(counts[0] >= (offset + length).div_ceil(page) - offset / page)
}

/// Runs `send`, a send of `length` bytes with no `MSG_NOSIGNAL` equivalent, and suppresses its SIGPIPE.
pub(crate) fn without_sigpipe(
    length: usize,
    send: impl FnOnce() -> rustix::io::Result<usize>,
) -> rustix::io::Result<usize> {
    let mut sigpipe = MaybeUninit::uninit();
    let mut old_mask = MaybeUninit::uninit();
    // SAFETY: `sigemptyset` initialises `sigpipe`, and `pthread_sigmask` fills in `old_mask`. None of these
    // can fail with a valid signal and a valid `how`.
    unsafe {
        libc::sigemptyset(sigpipe.as_mut_ptr());
        libc::sigaddset(sigpipe.as_mut_ptr(), libc::SIGPIPE);
        libc::pthread_sigmask(libc::SIG_BLOCK, sigpipe.as_ptr(), old_mask.as_mut_ptr());
    }
    let sent = send();
    // A partial send can also have raised SIGPIPE.
    if sent == Err(rustix::io::Errno::PIPE) || sent.is_ok_and(|sent| sent < length) {
        // SAFETY: the set is initialised, the info may be null, and zero is a valid `timespec`.
        unsafe { libc::sigtimedwait(sigpipe.as_ptr(), ptr::null_mut(), &mem::zeroed()) };
    }
    // SAFETY: `old_mask` was filled in above, and the old set may be null.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, old_mask.as_ptr(), ptr::null_mut()) };
    sent
}

/// The address that an IP socket was connected to. Unlike `getpeername`, this works after a reset.
pub(crate) fn get_last_peer_addr(socket: BorrowedFd<'_>) -> io::Result<SockAddr> {
    // `SO_PEERNAME` rejects a buffer that is longer than the address.
    let exact_length = socket2::SockRef::from(&socket).local_addr()?.len();
    let fill = |storage: *mut SockAddrStorage, length: *mut libc::socklen_t| {
        // SAFETY: `try_init` passes a valid pointer to the length.
        unsafe { length.write(exact_length) };
        // SAFETY: `storage` can hold any address, so it is valid for writes of `exact_length` bytes.
        match unsafe {
            libc::getsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, libc::SO_PEERNAME, storage.cast(), length)
        } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    };
    // SAFETY: when `fill` succeeds, the kernel has written an address of the length that it stored.
    unsafe { SockAddr::try_init(fill) }.map(|((), address)| address)
}

/// The process at the other end of a Unix socket, as of its `connect`. An HTTP request over such a socket has
/// one among its extensions: in axum, `Extension<UnixCredentials>`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct UnixCredentials {
    /// Its process id, unless that is outside this process's PID namespace.
    pub pid: Option<u32>,
    /// Its effective user id.
    pub uid: u32,
    /// Its effective group id.
    pub gid: u32,
}

pub(crate) fn peer_credentials(socket: BorrowedFd<'_>) -> io::Result<UnixCredentials> {
    if !socket2::SockRef::from(&socket).local_addr()?.is_unix() {
        return Err(io::Error::new(io::ErrorKind::Unsupported, "only a Unix socket has peer credentials"));
    }
    let mut value = libc::ucred { pid: 0, uid: 0, gid: 0 };
    let mut length = size_of::<libc::ucred>() as libc::socklen_t;
    // SAFETY: the descriptor is open while borrowed, the kernel writes at most `length` bytes, and any bytes
    // are a valid `ucred`.
    match unsafe {
        libc::getsockopt(
            socket.as_raw_fd(),
            libc::SOL_SOCKET,
            libc::SO_PEERCRED,
            (&raw mut value).cast(),
            &raw mut length,
        )
    } {
        0 => Ok(UnixCredentials {
            pid: (value.pid != 0).then_some(value.pid.cast_unsigned()),
            uid: value.uid,
            gid: value.gid,
        }),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Counts the unused descriptor numbers below `limit`, up to `max_count`.
pub(crate) fn free_descriptors(limit: usize, max_count: usize) -> usize {
    let mut free = 0;
    let mut fds = (0..limit.min(libc::c_int::MAX as usize)).rev().peekable();
    // The kernel allocates the lowest free number first, so search downwards from `limit`.
    while free < max_count && fds.peek().is_some() {
        let entries = fds.by_ref().take(max_count.min(limit)).map(|fd| libc::pollfd {
            fd: fd as _,
            events: 0,
            revents: 0,
        });
        let mut entries: Vec<_> = entries.collect();
        // SAFETY: the pointer is valid for `entries.len()` entries. Polling changes no descriptor, and
        // reports a number that is not open as `POLLNVAL`.
        if unsafe { libc::poll(entries.as_mut_ptr(), entries.len() as _, 0) } < 0 {
            return max_count;
        }
        free += entries.iter().filter(|entry| entry.revents & libc::POLLNVAL != 0).count();
    }
    free.min(max_count)
}

/// Makes glibc's allocator release its free pages. By default it retains those between allocated blocks.
pub(crate) fn release_free_heap() {
    // SAFETY: `malloc_trim` takes no pointer, and touches only memory that is free.
    #[cfg(target_env = "gnu")]
    let _ = unsafe { libc::malloc_trim(0) };
}

/// Releases the whole pages inside `bytes` to the kernel. Their contents are lost.
pub(crate) fn release_pages(bytes: &mut [u8]) {
    let page = rustix::param::page_size();
    let Some(aligned) = bytes.get_mut(bytes.as_ptr().align_offset(page)..) else { return };
    let length = aligned.len() - aligned.len() % page;
    // SAFETY: the range lies inside a slice that is borrowed mutably. It stays mapped, and the call
    // only changes its bytes, of which every value is valid. A failure leaves it resident.
    unsafe { libc::madvise(aligned.as_mut_ptr().cast(), length, libc::MADV_DONTNEED) };
}

/// Registers `in_child` to run in the child after every `fork`.
pub(crate) fn at_fork(in_child: extern "C" fn()) {
    // SAFETY: `in_child` is a safe function that takes no arguments and lives as long as the process.
    let error = unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
    if error != 0 {
        log::warn!(
            "pthread_atfork failed, so forks will not be detected: {}",
            io::Error::from_raw_os_error(error)
        );
    }
}

pub(crate) trait OnSignal {
    /// Runs in a signal handler, so it must not lock, allocate or panic.
    fn on_signal(signal: libc::c_int);
}

/// An installed signal handler that chains to the previous one. Dropping this restores the previous action.
///
/// signal-hook is unsuitable, since it never uninstalls its handler.
pub(crate) struct CaughtSignal {
    signal: libc::c_int,
    installed_handler: libc::sighandler_t,
    previous: libc::sigaction,
}

/// The previous handler of a standard signal. At most one of the two addresses is non-zero.
struct PreviousHandler {
    plain: AtomicUsize,
    with_info: AtomicUsize,
    /// Prevents recursion: the previous handler may chain to ours, if it was installed while an earlier
    /// `CaughtSignal` existed.
    is_running: AtomicBool,
}

static PREVIOUS_HANDLERS: [PreviousHandler; 32] = [const {
    PreviousHandler {
        plain: AtomicUsize::new(0),
        with_info: AtomicUsize::new(0),
        is_running: AtomicBool::new(false),
    }
}; 32];

type PlainHandler = extern "C" fn(libc::c_int);
type InfoHandler = extern "C" fn(libc::c_int, *mut libc::siginfo_t, *mut libc::c_void);

impl CaughtSignal {
    pub fn new<H: OnSignal>(signal: libc::c_int) -> io::Result<Self> {
        let previous = swap_signal_action(signal, None)?;
        // `SIG_DFL` is zero already.
        let handler = if previous.sa_sigaction == libc::SIG_IGN { 0 } else { previous.sa_sigaction };
        let chained = &PREVIOUS_HANDLERS[signal as usize];
        let takes_info = previous.sa_flags & libc::SA_SIGINFO != 0;
        chained.plain.store(if takes_info { 0 } else { handler }, SeqCst);
        chained.with_info.store(if takes_info { handler } else { 0 }, SeqCst);
        let mut action = previous;
        action.sa_sigaction = handle_signal::<H> as InfoHandler as libc::sighandler_t;
        action.sa_flags = libc::SA_SIGINFO | libc::SA_RESTART | previous.sa_flags & libc::SA_ONSTACK;
        swap_signal_action(signal, Some(&action))?;
        Ok(Self { signal, installed_handler: action.sa_sigaction, previous })
    }

    pub fn was_ignored(&self) -> bool {
        self.previous.sa_sigaction == libc::SIG_IGN
    }
}

pub(crate) fn is_ignored(signal: libc::c_int) -> bool {
    swap_signal_action(signal, None).is_ok_and(|action| action.sa_sigaction == libc::SIG_IGN)
}

impl Drop for CaughtSignal {
    fn drop(&mut self) {
        // Keep a handler that the program has installed since.
        if swap_signal_action(self.signal, None)
            .is_ok_and(|current| current.sa_sigaction == self.installed_handler)
        {
            let _ = swap_signal_action(self.signal, Some(&self.previous));
        }
    }
}

extern "C" fn handle_signal<H: OnSignal>(
    signal: libc::c_int,
    info: *mut libc::siginfo_t,
    context: *mut libc::c_void,
) {
    let chained = &PREVIOUS_HANDLERS[signal as usize];
    if !chained.is_running.swap(true, SeqCst) {
        // SAFETY: `plain` holds zero, which is `None`, or the address of a handler that was installed without
        // `SA_SIGINFO`.
        let plain = unsafe { mem::transmute::<usize, Option<PlainHandler>>(chained.plain.load(SeqCst)) };
        // SAFETY: `with_info` holds zero, which is `None`, or the address of a handler that was installed
        // with `SA_SIGINFO`.
        let with_info =
            unsafe { mem::transmute::<usize, Option<InfoHandler>>(chained.with_info.load(SeqCst)) };
        if let Some(handler) = plain {
            handler(signal);
        } else if let Some(handler) = with_info {
            handler(signal, info, context);
        }
        chained.is_running.store(false, SeqCst);
    }
    H::on_signal(signal);
}

/// Returns the action of `signal`, and replaces it if there is a `new` one.
fn swap_signal_action(signal: libc::c_int, new: Option<&libc::sigaction>) -> io::Result<libc::sigaction> {
    // SAFETY: the struct holds only integers and an optional function pointer, for which zero is valid.
    let mut old: libc::sigaction = unsafe { mem::zeroed() };
    // SAFETY: both pointers are valid or null. The callers pass an action that the system gave them,
    // or one whose handler is `handle_signal` with `SA_SIGINFO`.
    match unsafe { libc::sigaction(signal, new.map_or(ptr::null(), ptr::from_ref), &raw mut old) } {
        0 => Ok(old),
        _ => Err(io::Error::last_os_error()),
    }
}
