//! A table of objects that a guest names by number.

use std::collections::BTreeMap;
use std::ops::{Deref, DerefMut};

use crate::state::{HandlesState, Restored, check};
use crate::{Errno, Result, require};

/// Handles count from 1. When the count wraps, it skips zero and those still in use.
#[derive(Clone)]
pub struct Handles<T> {
    objects: BTreeMap<u32, T>,
    last: u32,
}

impl<T> Default for Handles<T> {
    fn default() -> Self {
        Self { objects: BTreeMap::new(), last: 0 }
    }
}

impl<T> Handles<T> {
    /// Returns the object's handle, or ENOMEM if there are `limit` objects already.
    pub fn add(&mut self, object: T, limit: usize) -> Result<u32> {
        self.add_with(limit, |_| object)
    }

    /// The same, for an object that has to know its handle.
    pub fn add_with(&mut self, limit: usize, make: impl FnOnce(u32) -> T) -> Result<u32> {
        require(self.objects.len() < limit, Errno::NOMEM)?;
        loop {
            self.last = self.last.checked_add(1).unwrap_or(1);
            if !self.objects.contains_key(&self.last) {
                self.objects.insert(self.last, make(self.last));
                return Ok(self.last);
            }
        }
    }

    pub fn save<S>(&self, save: impl Fn(&T) -> S) -> HandlesState<S> {
        let objects = self.objects.iter().map(|(&handle, object)| (handle, save(object)));
        HandlesState { last: self.last, objects: objects.collect() }
    }

    pub fn restore<S>(
        saved: HandlesState<S>,
        limit: usize,
        mut restore: impl FnMut(u32, S) -> Restored<T>,
    ) -> Restored<Self> {
        check(saved.objects.len() <= limit, "a number of objects")?;
        let mut objects = BTreeMap::new();
        for (handle, state) in saved.objects {
            check(handle != 0 && !objects.contains_key(&handle), "a handle")?;
            objects.insert(handle, restore(handle, state)?);
        }
        Ok(Self { objects, last: saved.last })
    }
}

impl<T> Deref for Handles<T> {
    type Target = BTreeMap<u32, T>;

    fn deref(&self) -> &Self::Target {
        &self.objects
    }
}

impl<T> DerefMut for Handles<T> {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.objects
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wrapped_count_skips_zero_and_live_handles() {
        let mut handles = Handles::default();
        assert_eq!(handles.add((), 3), Ok(1));
        handles.last = u32::MAX - 1;
        assert_eq!(handles.add((), 3), Ok(u32::MAX));
        assert_eq!(handles.add((), 3), Ok(2));
        assert_eq!(handles.add((), 3), Err(Errno::NOMEM));
    }
}
