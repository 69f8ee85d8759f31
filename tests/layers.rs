//! Tests of the features on top of connections: layers, framing, broadcast and the async API.

mod support;

mod layers {
    #[cfg(feature = "async")]
    mod asynchronous;
    mod broadcast;
    mod framing;
    mod handlers;
    #[cfg(feature = "hyper")]
    mod http;
    mod layer_callbacks;
    mod proxy_protocol;
    mod stack;
    #[cfg(feature = "tls")]
    mod tls;
    #[cfg(feature = "websocket")]
    mod websocket;
}
