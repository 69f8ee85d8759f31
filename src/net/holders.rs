//! The connections of a loop that hold memory between turns, so that nothing has to visit the idle ones.

use super::id::ConnId;

#[derive(Default)]
pub(super) struct Holders {
    /// In the order that they began to hold memory. Some may hold none by now, or have closed.
    ids: Vec<ConnId>,
    /// By slot: whether its current connection is in `ids`.
    is_listed: Vec<bool>,
}

impl Holders {
    #[inline]
    pub fn insert(&mut self, id: ConnId) {
        if self.is_listed.get(id.slot as usize) != Some(&true) {
            self.push(id);
        }
    }

    fn push(&mut self, id: ConnId) {
        self.is_listed.resize(self.is_listed.len().max(id.slot as usize + 1), false);
        self.is_listed[id.slot as usize] = true;
        self.ids.push(id);
    }

    /// The connection in `slot` has closed.
    pub fn free_slot(&mut self, slot: u32) {
        if let Some(is_listed) = self.is_listed.get_mut(slot as usize) {
            *is_listed = false;
        }
    }

    /// Drops those for which `is_holder` returns false, or `None` for a closed one. Returns the others.
    pub fn retain(&mut self, mut is_holder: impl FnMut(ConnId) -> Option<bool>) -> &[ConnId] {
        self.ids.retain(|&id| {
            let is_holder = is_holder(id);
            if is_holder == Some(false) {
                self.is_listed[id.slot as usize] = false;
            }
            is_holder == Some(true)
        });
        &self.ids
    }

    /// No slot from `slot_count` on is in use.
    pub fn shrink_to(&mut self, slot_count: usize) {
        self.ids.shrink_to_fit();
        self.is_listed.truncate(slot_count);
        self.is_listed.shrink_to_fit();
    }
}
