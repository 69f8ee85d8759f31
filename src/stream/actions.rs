//! The requests that a connection makes to its reactor.

bitflags::bitflags! {
    /// Each action is returned once per request, not at every poll.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub(crate) struct Actions: u16 {
        const START_RECV = 1;
        const STOP_RECV = 1 << 1;
        /// Call `on_writable` when the socket becomes writable.
        const POLL_WRITABLE = 1 << 2;
        /// Call `on_error` if the socket fails.
        const POLL_ERROR = 1 << 3;
        /// Call `poll_transmit` and `on_flush` at the next flush.
        const TRANSMIT = 1 << 4;
        /// Call `poll_event` when no callback is running.
        const DISPATCH = 1 << 5;
        /// Call `on_socket_status` now.
        const CHECK_DELIVERY = 1 << 6;
        const SEND_FIN = 1 << 7;
        /// Call `next_deadline` now.
        const SET_TIMER = 1 << 8;
    }
}
