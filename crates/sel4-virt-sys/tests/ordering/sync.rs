//! Loom's atomics cannot lie in a page, so each word of the page stands for one of them.

pub mod atomic {
    use std::cell::RefCell;

    pub use loom::sync::atomic::{Ordering, fence};

    const PAGE_WORDS: usize = 1024;

    thread_local! {
        /// All of a model's threads share this, as loom runs them on one.
        static PAGE: RefCell<Vec<loom::sync::atomic::AtomicU32>> = RefCell::default();
    }

    /// Starts an execution.
    pub fn clear_page() {
        PAGE.set((0..PAGE_WORDS).map(|_| 0.into()).collect());
    }

    #[derive(zerocopy::FromBytes)]
    #[repr(transparent)]
    pub struct AtomicU32(u32);

    impl AtomicU32 {
        fn index(&self) -> usize {
            std::ptr::from_ref(self).addr() / 4 % PAGE_WORDS
        }

        pub fn load(&self, order: Ordering) -> u32 {
            PAGE.with_borrow(|page| page[self.index()].load(order))
        }

        pub fn store(&self, value: u32, order: Ordering) {
            PAGE.with_borrow(|page| page[self.index()].store(value, order));
        }
    }
}
