//! Small ring-3 programs in real stubs, with the test playing the guest's kernel.

#[cfg(test)]
mod containment;
pub mod guest;
#[cfg(test)]
mod mappings;
