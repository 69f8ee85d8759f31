//! Records what the library logs.

use std::sync::Mutex;

use log::{LevelFilter, Log, Metadata, Record};

/// The messages that contain some text.
pub struct LogRecorder {
    text: &'static str,
    messages: Mutex<Vec<String>>,
}

impl LogRecorder {
    pub const fn containing(text: &'static str) -> Self {
        Self { text, messages: Mutex::new(Vec::new()) }
    }

    /// Installs itself as the process's logger, unless it is installed already.
    pub fn listen(&'static self, level: LevelFilter) {
        assert!(log::set_logger(self).is_ok() || std::ptr::addr_eq(log::logger(), self));
        log::set_max_level(level);
    }

    pub fn count(&self) -> usize {
        self.messages.lock().unwrap().len()
    }

    pub fn take(&self) -> Vec<String> {
        std::mem::take(&mut self.messages.lock().unwrap())
    }
}

impl Log for LogRecorder {
    fn enabled(&self, _: &Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &Record<'_>) {
        let message = record.args().to_string();
        if message.contains(self.text) {
            self.messages.lock().unwrap().push(message);
        }
    }

    fn flush(&self) {}
}
