//! Values that the loops of one group share, one of each type.

use std::any::Any;
use std::sync::{Arc, Mutex};

use crate::sync::IgnorePoison;

#[derive(Clone, Default)]
pub(crate) struct GroupState(Arc<Mutex<Vec<Arc<dyn Any + Send + Sync>>>>);

impl GroupState {
    /// The value of type `T`, created on first use.
    pub fn get<T: Default + Send + Sync + 'static>(&self) -> Arc<T> {
        // Created outside the lock, since `default` is user code.
        let new = Arc::<T>::default();
        let mut values = self.0.lock().unpoisoned();
        values.iter().find_map(|value| value.clone().downcast().ok()).unwrap_or_else(|| {
            values.push(new.clone());
            new.clone()
        })
    }
}
