//! Small ring-3 programs in real stubs, with the test playing the guest's kernel.

mod containment;
mod guest;
mod mappings;
