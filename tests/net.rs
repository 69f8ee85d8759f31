//! Connections, listeners and datagrams, on real sockets and on the test loop.

mod support;

mod net {
    mod defaults;
    mod echo;
    mod fairness;
    mod simulation;
    mod sockets;
    mod test_loop;
    mod udp;
    mod udp_lifecycle;
    mod udp_offload;
}
