//! Loop-local state: at most one visible value of each type.

use std::any::{Any, TypeId};
use std::cell::{Cell, RefCell};
use std::mem;
use std::rc::Rc;

use crate::panic::discard;

/// The maximum number of values that destructors may create during `clear`. Further ones are leaked, since a
/// destructor that recreates its own type would prevent termination.
const MAX_LATE_VALUES: usize = 64;

struct TypeMapEntry {
    type_id: TypeId,
    /// The order of creation.
    serial: usize,
    value: Rc<dyn Any>,
}

/// There are few entries, so a linear search is faster than a hash map.
#[derive(Default)]
pub(super) struct TypeMap {
    entries: RefCell<Vec<TypeMapEntry>>,
    next_serial: Cell<usize>,
}

impl TypeMap {
    #[inline]
    pub fn get<T: 'static>(&self) -> Option<Rc<T>> {
        let entries = self.entries.borrow();
        entries.iter().find(|entry| entry.type_id == TypeId::of::<T>())?.value.clone().downcast().ok()
    }

    /// Inserts `value` at the front, where it shadows any earlier value of its type.
    pub fn push_front<T: 'static>(&self, value: Rc<T>) {
        self.entries.borrow_mut().insert(0, self.make_entry(value));
    }

    /// Appends `T::default()`.
    #[cold]
    pub fn push_default<T: Default + 'static>(&self) -> Rc<T> {
        let value = Rc::<T>::default();
        self.entries.borrow_mut().push(self.make_entry(value.clone()));
        value
    }

    fn make_entry<T: 'static>(&self, value: Rc<T>) -> TypeMapEntry {
        let serial = self.next_serial.replace(self.next_serial.get() + 1);
        TypeMapEntry { type_id: TypeId::of::<T>(), serial, value }
    }

    /// Drops the values in reverse order of creation, and calls `before_each` before each drop.
    pub fn clear(&self, before_each: impl Fn()) {
        let limit = self.next_serial.get() + MAX_LATE_VALUES;
        loop {
            before_each();
            match self.pop_latest() {
                Some(entry) if entry.serial < limit => discard(entry),
                Some(entry) => mem::forget(entry),
                None => return,
            }
        }
    }

    fn pop_latest(&self) -> Option<TypeMapEntry> {
        let mut entries = self.entries.borrow_mut();
        let latest = (0..entries.len()).max_by_key(|&index| entries[index].serial)?;
        Some(entries.remove(latest))
    }
}
