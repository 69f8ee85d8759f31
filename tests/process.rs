//! Tests that start a program, or that change or measure a whole process.
//!
//! Those that use signals, limits, the logger, descriptor counts or resident memory run `run_in_child`.

mod support;

mod process {
    #[cfg(feature = "cli")]
    mod cli;
    mod examples;
    #[cfg(feature = "cli")]
    mod faulty_server;
    mod queue_costs;
    mod reliability;
    mod udp_memory;
}
