//! A fully inlined slab, so that values are constructed and dropped in place.
//!
//! `slab::Slab` copies values through the stack, and the resulting CPU stalls were a third of a timer's cost.
//! Slots are allocated in pages, so a value that outlives a burst retains only one page.

const PAGE_LEN: usize = 1024;

pub(super) struct PagedSlab<T> {
    pages: Vec<Vec<Option<T>>>,
    /// Every page before this index has `PAGE_LEN` slots.
    first_partial_page: usize,
    vacant: Vec<u32>,
    len: usize,
}

impl<T> PagedSlab<T> {
    pub fn new() -> Self {
        Self { pages: Vec::new(), first_partial_page: 0, vacant: Vec::new(), len: 0 }
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// One more than the highest slot.
    pub fn end(&self) -> usize {
        self.pages.last().map_or(0, |last| (self.pages.len() - 1) * PAGE_LEN + last.len())
    }

    pub fn capacity_in_bytes(&self) -> usize {
        self.pages.iter().map(Vec::capacity).sum::<usize>() * size_of::<Option<T>>()
    }

    /// Returns the slot's index. `make` runs last, so no unwind path needs a copy of the value on the stack.
    #[inline(always)]
    pub fn insert(&mut self, make: impl FnOnce() -> T) -> usize {
        let slot = self.vacant.pop().map_or_else(|| self.grow(), |slot| slot as usize);
        self.len += 1;
        let entry = &mut self.pages[slot / PAGE_LEN][slot % PAGE_LEN];
        // The previous value is `None`, so skip its drop glue.
        std::mem::forget(entry.replace(make()));
        slot
    }

    #[cold]
    fn grow(&mut self) -> usize {
        self.first_partial_page +=
            self.pages[self.first_partial_page..].iter().take_while(|page| page.len() == PAGE_LEN).count();
        assert!(
            self.first_partial_page < u32::MAX as usize / PAGE_LEN,
            "the timer count exceeds the range of a u32 slot index"
        );
        if self.first_partial_page == self.pages.len() {
            self.pages.push(Vec::new());
        }
        let page = &mut self.pages[self.first_partial_page];
        page.push(None);
        self.first_partial_page * PAGE_LEN + page.len() - 1
    }

    #[inline]
    pub fn get(&self, slot: usize) -> Option<&T> {
        self.pages.get(slot / PAGE_LEN)?.get(slot % PAGE_LEN)?.as_ref()
    }

    #[inline]
    pub fn get_mut(&mut self, slot: usize) -> Option<&mut T> {
        self.pages.get_mut(slot / PAGE_LEN)?.get_mut(slot % PAGE_LEN)?.as_mut()
    }

    #[inline(always)]
    pub fn remove(&mut self, slot: usize) -> Option<T> {
        self.get(slot)?;
        self.vacant.push(slot as u32);
        self.len -= 1;
        self.pages[slot / PAGE_LEN][slot % PAGE_LEN].take()
    }

    /// Frees the capacity after the last value of each page.
    pub fn shrink(&mut self) {
        self.first_partial_page = 0;
        self.vacant = Vec::new();
        // Reuse the lowest slots first, so that the next `shrink` can free the highest.
        for (number, page) in self.pages.iter_mut().enumerate().rev() {
            page.truncate(page.iter().rposition(Option::is_some).map_or(0, |last| last + 1));
            page.shrink_to_fit();
            let vacant = (0..page.len()).rev().filter(|&index| page[index].is_none());
            self.vacant.extend(vacant.map(|index| (number * PAGE_LEN + index) as u32));
        }
        self.pages.truncate(self.pages.iter().rposition(|page| !page.is_empty()).map_or(0, |last| last + 1));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slot_indices_are_stable_across_shrink_and_growth() {
        let mut slots = PagedSlab::new();
        (0..5 * PAGE_LEN).for_each(|number| assert_eq!(slots.insert(|| number), number));
        let retained = [3, 4 * PAGE_LEN + 1];
        (0..5 * PAGE_LEN).filter(|slot| !retained.contains(slot)).for_each(|slot| _ = slots.remove(slot));
        slots.shrink();
        assert_eq!(
            (slots.end(), slots.capacity_in_bytes()),
            (4 * PAGE_LEN + 2, 6 * size_of::<Option<usize>>())
        );
        let added = Vec::from_iter((0..6 * PAGE_LEN).map(|number| slots.insert(|| number)));
        assert!(added.iter().enumerate().all(|(number, &slot)| slots.get(slot) == Some(&number)));
        assert_eq!(retained.map(|slot| slots.get(slot).copied()), retained.map(Some));
        assert_eq!((slots.len(), slots.end()), (6 * PAGE_LEN + 2, 6 * PAGE_LEN + 2));
    }
}
