//! Has `cargo test` compile and run the code in the README and the manual. The pages on async and
//! WebSocket are their modules' own documentation.

macro_rules! pages {
    ($($(#[$condition:meta])? $name:ident = $path:literal;)+) => {$(
        $(#[$condition])?
        #[doc = include_str!($path)]
        mod $name {}
    )+};
}

pages! {
    readme = "../README.md";
    connections = "../docs/connections.md";
    layers = "../docs/layers.md";
    messages = "../docs/messages.md";
    observing = "../docs/observing.md";
    operations = "../docs/operations.md";
    #[cfg(all(feature = "hyper", feature = "test-util", feature = "tls", feature = "websocket"))]
    recipes = "../docs/recipes.md";
    testing = "../docs/testing.md";
    #[cfg(feature = "tls")]
    tls = "../docs/tls.md";
}
